"""What Ray's front ends share: stored responses, the quarantine and the metrics.

Turns go on without it. While Ray starts it again, each front end keeps a quarantine of its own.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from cachetools import TTLCache
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from wholeturn.api.store import StoreUnavailable, open_store
from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.http import StoreOptions
from wholeturn.core.limits import Limits
from wholeturn.core.link import methods
from wholeturn.service.exposition import MetricsHub, MetricsPage, Report
from wholeturn.service.quarantine import Fingerprint, Quarantine

LOST = (RayError, RayServeException, TimeoutError)
PAGE_EVERY_S = 4.0
_ANSWER_TIMEOUT_S, _STORE_TIMEOUT_S = 3.0, 15.0
_REPLICAS_KEPT = 4096


class Coordinator:
    """The deployment."""

    def __init__(self, store: StoreOptions, limits: Limits) -> None:
        self._store = open_store(store)
        self._quarantine = Quarantine(limits)
        self._functions = methods(self._quarantine) | methods(MetricsHub())
        self._pages: TTLCache[str, str] = TTLCache(_REPLICAS_KEPT, 3 * PAGE_EVERY_S)

    async def run(self, *arguments: Any) -> Any:
        assert self._store
        return await self._store(*arguments)

    async def call(self, name: str, *arguments: Any) -> Any:
        result = self._functions[name](*arguments)
        return await result if asyncio.iscoroutine(result) else result

    async def trial(self, engine: str) -> AsyncGenerator[None, None]:
        async with contextlib.aclosing(self._quarantine.trial(engine)) as held:
            async for _ in held:
                yield

    async def put_page(self, replica: str, metrics: str) -> None:
        self._pages[replica] = metrics

    async def pages(self) -> str:
        page = MetricsPage()
        for replica, metrics in self._pages.items():
            page.add(metrics, f'replica="{replica}"')
        return str(page)


async def ask(method: Any, *arguments: Any) -> Any:
    try:
        return await asyncio.wait_for(method.remote(*arguments), _ANSWER_TIMEOUT_S)
    except LOST:
        raise EngineUnavailable("The deployment wholeturn-store does not answer") from None


async def ask_store(coordinator: Any, *arguments: Any) -> Any:
    """Ray would hold the call, and with it a finished answer, until it has replaced a lost coordinator."""
    try:
        return await asyncio.wait_for(coordinator.run.remote(*arguments), _STORE_TIMEOUT_S)
    except LOST:
        raise StoreUnavailable("The store of responses, in wholeturn-store, cannot be used now.") from None


class SharedQuarantine(Quarantine):
    """The coordinator's quarantine, over one of our own."""

    def __init__(self, coordinator: Any, limits: Limits) -> None:
        super().__init__(limits)
        self._coordinator = coordinator

    async def trial(self, engine: str) -> AsyncGenerator[None, None]:
        async with contextlib.aclosing(super().trial(engine)) as ours:
            await anext(ours)
            theirs = self._coordinator.options(stream=True).trial.remote(engine)
            try:
                with contextlib.suppress(*LOST):
                    await anext(theirs)
                yield
            finally:
                theirs.cancel()

    def convict(self, fingerprint: Fingerprint) -> None:
        super().convict(fingerprint)
        self._coordinator.call.remote("convict", fingerprint)

    def served(self, fingerprint: Fingerprint) -> None:
        if fingerprint.settings not in self._served:
            self._coordinator.call.remote("served", fingerprint)
        super().served(fingerprint)

    async def refusal(self, fingerprint: Fingerprint) -> str | None:
        with contextlib.suppress(EngineUnavailable):
            subject: str | None = await ask(self._coordinator.call, "refusal", fingerprint)
            return subject
        return await super().refusal(fingerprint)


class SharedHub(MetricsHub):
    """The coordinator's hub."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator

    async def beat(self, name: str, report: Report) -> None:
        await ask(self._coordinator.call, "beat", name, report)

    async def gather(self) -> Report:
        report: Report = await ask(self._coordinator.call, "gather")
        return report
