"""An engine as a Ray deployment, and all its replicas as one `Engine`. Ray routes each job by its session."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, NoReturn

from ray import serve

from wholeturn.assembly import engine_for
from wholeturn.assembly.flags import Options
from wholeturn.assembly.groups import AppFlags
from wholeturn.assembly.settings import read_settings
from wholeturn.core import logs
from wholeturn.core.errors import EngineUnavailable, WholeturnError
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.engines import EngineAway, EngineInfo, EngineStatus, Preempted
from wholeturn.model.loading import load_model
from wholeturn.ray.coordinator import LOST, PAGE_EVERY_S, ask
from wholeturn.service.fair_queue import FairQueue

logger = logging.getLogger(__name__)

_DOWN_AFTER_S, _POLL_S = 10.0, 1.0
_OTHER_SESSIONS = 12  # that are tried in turn, to reach another replica than one whose engine is down


class Replica:
    """The deployment. It watches its engine for stalls, since no front end knows which engine has its job."""

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, options: Options, app: AppFlags, coordinator: Any, cpus: int | None, replicas: int
    ) -> None:
        logs.configure(app.log_level, app.log_format)
        # Ray sets this to the CPUs that a replica has reserved, which by default is one.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ["OMP_NUM_THREADS"] = str(cpus or max(cores // replicas, 1))
        self._name = serve.get_replica_context().replica_tag
        self._settings = settings = read_settings(options, keyed=bool(app.api_key))
        engine, _ = await asyncio.to_thread(lambda: engine_for(settings, load_model(settings.source)))
        assert not callable(engine)
        self._engine = engine
        self._info = await engine.start()
        self._places = FairQueue(self._info.capacity)
        self._now = asyncio.get_running_loop().time
        self._jobs, self._heard = 0, self._now()
        self._background = [
            asyncio.create_task(self._watch()),
            asyncio.create_task(self._report(coordinator)),
        ]

    async def describe(self) -> tuple[str, EngineInfo, EngineStatus]:
        return self._name, self._info, self._engine.status()

    async def generate(self, job: Job) -> AsyncGenerator[Step | Exception | None, None]:
        """None says that the job was taken. Errors are yielded, since Ray would wrap them and log them."""
        try:
            if not self._engine.status().healthy:
                raise EngineAway("The engine is restarting")
            yield None
            # A turn that has begun does not queue again.
            place = contextlib.nullcontext() if job.generated else self._places.place(job.tenant, job.session)
            async with place, contextlib.aclosing(self._engine.generate(job)) as steps:
                self._jobs, self._heard = self._jobs + 1, self._heard if self._jobs else self._now()
                try:
                    async for step in steps:
                        self._heard = self._now()
                        yield step
                finally:
                    self._jobs -= 1
        except (WholeturnError, Preempted) as error:
            yield error

    async def expand(self, image: ImageFile) -> tuple[int, ...] | WholeturnError:
        try:
            return await self._engine.expand(image)
        except WholeturnError as error:
            return error

    async def check_health(self) -> None:
        if not self._engine.status().healthy:
            raise EngineUnavailable("The engine cannot generate")

    async def __del__(self) -> None:
        for task in getattr(self, "_background", ()):
            task.cancel()
        if engine := getattr(self, "_engine", None):
            await engine.stop()

    async def _watch(self) -> NoReturn:
        timeout_s = self._settings.limits.stall_timeout_s
        while True:
            await asyncio.sleep(min(timeout_s / 4, _POLL_S))
            silent = self._jobs and self._now() - self._heard > timeout_s / 4
            if silent and await self._engine.is_working(timeout_s / 4):
                self._heard = self._now()
            elif self._jobs and self._now() - self._heard > timeout_s:
                logger.error("The engine has stalled: restarting it")
                self._engine.restart()

    async def _report(self, coordinator: Any) -> NoReturn:
        while True:
            with contextlib.suppress(EngineUnavailable):
                await ask(coordinator.put_page, self._name, await self._engine.metrics())
            await asyncio.sleep(PAGE_EVERY_S)


class Replicas:
    """The `Engine` of a front end."""

    def __init__(self, handle: Any, coordinator: Any, count: int) -> None:
        self._handle = handle
        self._coordinator = coordinator
        self._count = count
        self._restarts: dict[str, int] = {}
        self._healthy_at = -math.inf
        self._polling: asyncio.Task[None] | None = None

    async def start(self) -> EngineInfo:
        while (info := await self._poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._polling = asyncio.create_task(self._keep_polling())
        return replace(info, capacity=info.capacity * self._count, fair=True)

    async def stop(self) -> None:
        if self._polling:
            self._polling.cancel()

    def restart(self) -> None:
        """Each replica sees to that."""

    def status(self) -> EngineStatus:
        healthy = asyncio.get_running_loop().time() - self._healthy_at < _DOWN_AFTER_S
        return EngineStatus(healthy, sum(self._restarts.values()))

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        for detour in range(_OTHER_SESSIONS):
            items = self._handle.options(stream=True, session_id=f"{job.session}-{detour}").generate.remote(
                job
            )
            taken = False
            try:
                if taken := await self._first_of(items) is None:
                    async for item in items:
                        if isinstance(item, Exception):
                            raise item
                        yield item
                    return
            except LOST as error:
                if taken:
                    raise EngineUnavailable("The engine's replica was lost") from None
                if isinstance(error, TimeoutError):
                    break
            finally:
                items.cancel()
        raise EngineAway("No replica has an engine that is up")

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        try:
            tokens: tuple[int, ...] | WholeturnError = await self._handle.expand.remote(image)
        except LOST:
            raise EngineUnavailable("The engine's replica was lost") from None
        if isinstance(tokens, WholeturnError):
            raise tokens
        return tokens

    async def is_working(self, timeout_s: float) -> bool:
        return self.status().healthy

    async def metrics(self) -> str:
        with contextlib.suppress(EngineUnavailable):
            return str(await ask(self._coordinator.pages))
        return ""

    async def _first_of(self, items: Any) -> object:
        """Ray holds a call until it has a replica for it, so the wait ends only if there is none."""
        first = asyncio.ensure_future(anext(items))
        try:
            while not (await asyncio.wait([first], timeout=_POLL_S))[0]:
                if not self.status().healthy:
                    raise TimeoutError
            return first.result()
        finally:
            first.cancel()

    async def _poll(self, session: str = "") -> EngineInfo | None:
        with contextlib.suppress(EngineUnavailable):
            name, info, status = await ask(self._handle.options(session_id=f"poll-{session}").describe)
            self._restarts[name] = status.restarts
            if status.healthy:
                self._healthy_at = asyncio.get_running_loop().time()
            return info if isinstance(info, EngineInfo) else None
        return None

    async def _keep_polling(self) -> None:
        for number in itertools.count():
            await asyncio.sleep(_POLL_S)
            await self._poll(str(number))
