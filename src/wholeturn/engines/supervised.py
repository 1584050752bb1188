"""An engine that is replaced when it fails. Jobs go only to an instance that is ready and has not failed."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator

from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.limits import Limits
from wholeturn.core.process import Backoff, supervise
from wholeturn.engines import EngineAway, EngineInfo, EngineStatus

ANSWER_TIMEOUT_S = 5.0  # for questions that need no step of the model
SHUTTING_DOWN = "The engine is shutting down"


class Instance(ABC):
    """One life of an engine's process or server. The methods that it shares with `Engine` mean the same."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info
        self.failure: str | None = None
        self.failed = asyncio.Event()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.failed.set()

    @abstractmethod
    async def watch(self) -> None:
        """Run while the instance lives, and call `fail` when it has died."""

    @abstractmethod
    async def close(self) -> str:
        """End its open jobs and its process, and say how that ended. Safe to repeat."""

    @abstractmethod
    def generate(self, job: Job) -> AsyncGenerator[Step, None]: ...

    @abstractmethod
    async def expand(self, image: ImageFile) -> tuple[int, ...]: ...

    @abstractmethod
    async def is_working(self, timeout_s: float) -> bool: ...

    @abstractmethod
    async def metrics(self) -> str: ...


class SupervisedEngine(ABC):
    """An `Engine` that passes each call to its current instance, and launches the next when that fails."""

    def __init__(
        self, limits: Limits, backoff: Backoff, log: logging.Logger, name: str = "The engine"
    ) -> None:
        self._name = name
        self._limits = limits
        self._backoff = backoff
        self._log = log
        self._instance: Instance | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._restarts = 0

    @abstractmethod
    async def _launch(self) -> Instance:
        """Return once a new instance can generate, or raise `SetupError` and leave no process."""

    async def start(self) -> EngineInfo:
        now = asyncio.get_running_loop().time
        began = now()
        first = self._instance = await self._launch()
        timeout_s = max(self._limits.restart_timeout_s, 4 * (now() - began))
        self._supervisor = asyncio.create_task(
            supervise(self._name, first, self._watch, self._relaunch, self._backoff, timeout_s, self._log)
        )
        return first.info

    async def stop(self) -> None:
        if self._instance:
            self._instance.fail(SHUTTING_DOWN)
        if supervisor := self._supervisor:
            self._supervisor = None
            supervisor.cancel()
            await asyncio.wait([supervisor])
        if self._instance:
            await self._instance.close()

    def restart(self) -> None:
        if self._instance:
            self._instance.fail("The engine stalled")

    def status(self) -> EngineStatus:
        if self._instance is None:
            return EngineStatus(healthy=False)
        return EngineStatus(not self._instance.failure, self._restarts, self._instance.info)

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        return self._live().generate(job)

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        return await self._live().expand(image)

    async def is_working(self, timeout_s: float) -> bool:
        with contextlib.suppress(EngineUnavailable, TimeoutError):
            return await self._live().is_working(timeout_s)
        return False

    async def metrics(self) -> str:
        with contextlib.suppress(EngineUnavailable, TimeoutError):
            return await asyncio.wait_for(self._live().metrics(), ANSWER_TIMEOUT_S)
        return ""

    def _live(self) -> Instance:
        if self._instance is None or self._instance.failure:
            raise EngineAway("The engine is restarting" if self._supervisor else "The engine is stopped")
        return self._instance

    async def _watch(self, instance: Instance) -> str:
        watching = asyncio.create_task(instance.watch())
        try:
            await instance.failed.wait()
        finally:
            watching.cancel()
        return f"{instance.failure} ({await instance.close()})"

    async def _relaunch(self) -> Instance:
        self._instance = await self._launch()
        self._restarts += 1
        return self._instance
