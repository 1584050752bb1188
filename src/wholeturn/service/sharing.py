"""One engine and one set of books, shared by several front ends through their supervisor.

A front end reaches an engine's HTTP server by itself, so those tokens never pass through the supervisor.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any

from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.link import Caller
from wholeturn.engines import Engine, EngineInfo, EngineStatus
from wholeturn.engines.http import Upstream
from wholeturn.service.quarantine import Fingerprint
from wholeturn.service.shared_state import Load, LocalLedger

_STATUS_POLL_S = 0.05
_LEDGER = ("report", "admit", "total", "blame", "clear", "quarantined", "silence_s")


def shared_functions(
    engine: Engine, info: EngineInfo, address: Callable[[], Upstream] | None, ledger: LocalLedger
) -> dict[str, Callable[..., Any]]:
    """What the supervisor answers to the classes below."""

    async def statuses() -> AsyncGenerator[EngineStatus, None]:
        told = None
        while True:
            if (status := engine.status()) != told:
                yield (told := status)
            await asyncio.sleep(_STATUS_POLL_S)

    async def locate() -> tuple[Upstream, int]:
        assert address
        while not engine.status().healthy:  # noqa: ASYNC110
            await asyncio.sleep(_STATUS_POLL_S)
        return address(), engine.status().restarts

    def restart(restarts: int) -> None:
        if engine.status().restarts == restarts:
            engine.restart()

    return {name: getattr(ledger, name) for name in _LEDGER} | {
        "info": lambda: info,
        "statuses": statuses,
        "locate": locate,
        "restart": restart,
        "generate": engine.generate,
        "expand": engine.expand,
        "metrics": engine.metrics,
    }


class SharedLedger:
    def __init__(self, supervisor: Caller) -> None:
        self._supervisor = supervisor

    def report(self, load: Load) -> None:
        self._supervisor.tell("report", load)

    async def admit(self, load: Load, room: int) -> bool:
        return bool(await self._supervisor.ask("admit", load, room))

    async def total(self) -> Load:
        return Load(*await self._supervisor.ask("total"))

    def blame(self, fingerprints: tuple[Fingerprint, ...], crash: int) -> None:
        self._supervisor.tell("blame", fingerprints, crash)

    def clear(self, fingerprints: tuple[Fingerprint, ...]) -> None:
        self._supervisor.tell("clear", fingerprints)

    async def quarantined(self, fingerprints: tuple[Fingerprint, ...]) -> Fingerprint | None:
        fingerprint: Fingerprint | None = await self._supervisor.ask("quarantined", fingerprints)
        return fingerprint

    async def silence_s(self, own_s: float) -> float:
        return float(await self._supervisor.ask("silence_s", own_s))


class SharedServer:
    """The supervisor's HTTP engine, as `RemoteEngine` borrows it."""

    def __init__(self, supervisor: Caller) -> None:
        self._supervisor = supervisor

    async def locate(self) -> tuple[Upstream, int]:
        address, restarts = await self._supervisor.ask("locate")
        return address, restarts

    def restart(self, restarts: int) -> None:
        self._supervisor.tell("restart", restarts)


class SharedEngine:
    """The supervisor's embedded engine, whose steps it passes on."""

    def __init__(self, supervisor: Caller) -> None:
        self._supervisor = supervisor
        self._status = EngineStatus(healthy=False)
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> EngineInfo:
        statuses = self._supervisor.stream("statuses")
        self._status = await anext(statuses)

        async def follow() -> None:
            async for self._status in statuses:
                pass

        self._following = asyncio.create_task(follow())
        info: EngineInfo = await self._supervisor.ask("info")
        return info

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

    async def metrics(self) -> str:
        return str(await self._supervisor.ask("metrics"))
