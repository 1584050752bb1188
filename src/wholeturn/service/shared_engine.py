"""One engine, shared by several front ends through their supervisor.

A front end reaches vLLM by itself, so those tokens never pass through the supervisor.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, cast

from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.link import Caller, Functions
from wholeturn.engines import Engine, EngineInfo, EngineStatus
from wholeturn.engines.http import Upstream

if TYPE_CHECKING:
    from wholeturn.engines.remote import RemoteEngine

_STATUS_POLL_S = 0.05


def engine_functions(engine: Engine) -> Functions:
    """What the supervisor answers to the classes below."""

    async def statuses() -> AsyncGenerator[EngineStatus, None]:
        sent = None
        while True:
            if (status := engine.status()) != sent:
                yield (sent := status)
            await asyncio.sleep(_STATUS_POLL_S)

    async def locate() -> tuple[Upstream, int]:
        while not engine.status().healthy:  # noqa: ASYNC110
            await asyncio.sleep(_STATUS_POLL_S)
        return cast("RemoteEngine", engine).address, engine.status().restarts

    def restart(restarts: int) -> None:
        if engine.status().restarts == restarts:
            engine.restart()

    passed_on = {name: getattr(engine, name) for name in ("generate", "expand", "is_working", "metrics")}
    return passed_on | {"statuses": statuses, "locate": locate, "restart": restart}


class SharedEngine:
    """The supervisor's embedded engine or llama-server, whose steps it passes on."""

    def __init__(self, supervisor: Caller) -> None:
        self._supervisor = supervisor
        self._status = EngineStatus(healthy=False)
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> EngineInfo:
        statuses = self._supervisor.stream("statuses")
        first: EngineStatus = await anext(statuses)
        self._status = first

        async def follow() -> None:
            async for self._status in statuses:
                pass

        self._following = asyncio.create_task(follow())
        assert first.info, "the supervisor starts its engine before any front end"
        return first.info

    async def stop(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.gather(self._following, return_exceptions=True)

    def restart(self) -> None:
        self._supervisor.tell("restart", self._status.restarts)

    def status(self) -> EngineStatus:
        return self._status

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        return self._supervisor.stream("generate", job)

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        return tuple(await self._supervisor.ask("expand", image))

    async def is_working(self, timeout_s: float) -> bool:
        return bool(await self._supervisor.ask("is_working", timeout_s))

    async def metrics(self) -> str:
        return str(await self._supervisor.ask("metrics"))
