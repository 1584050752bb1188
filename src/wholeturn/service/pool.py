"""The engines behind one service: which there are, and which can take a job now. Often there is one."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wholeturn.core.errors import EngineUnavailable, SetupError
from wholeturn.core.job import ImageFile
from wholeturn.core.limits import Limits
from wholeturn.engines import Engine, EngineInfo, EngineNotUp, EngineSource
from wholeturn.service.clock import loop_time

logger = logging.getLogger(__name__)

POLL_S = 0.05
_RETRY_S, _WRONG_SERVER_RETRY_S, _DISCOVERY_S = 1.0, 30.0, 2.0
_EXPAND_TRIES = 2


@dataclass(eq=False, slots=True)
class Outage:
    """One loss of an engine, shared by the turns that it held."""

    noticed: float
    reported: bool  # the engine's server lived to say that its model had died
    repeated: bool = False  # one of those turns has lost another engine at the same token
    explained: bool = False  # and has been convicted


@dataclass(eq=False, slots=True)
class PoolMember:
    """One engine, and what this front end knows of it."""

    name: str  # empty for a lone engine
    engine: Engine
    info: EngineInfo | None = None  # None until it has started
    start_s: float = 0.0  # how long that took
    retired: bool = False  # its address is gone, so it only finishes what it has
    loads: Counter[int] = field(default_factory=Counter)  # our choices, by rank
    outage: Outage | None = None  # the latest
    # Moments on the event loop's clock.
    heard: float = -math.inf  # it last gave a step
    working: float = -math.inf  # it last showed that its model runs
    freed: float = -math.inf  # a job last left it
    resting_until: float = -math.inf  # it failed a job, so it gets none for a moment

    @property
    def healthy(self) -> bool:
        return self.info is not None and self.engine.status().healthy

    @property
    def has_room(self) -> bool:
        return self.info is not None and self.loads.total() < self.info.capacity


class Pool:
    """Starts the engines, follows their addresses, and says what they can do together."""

    def __init__(self, engines: Engine | EngineSource, limits: Limits, changed: Callable[[], None]) -> None:
        self.members: dict[str, PoolMember] = {}
        self.info = EngineInfo(0, 0)
        self.is_prepared: Callable[[PoolMember], bool] = lambda _: True  # for jobs, once it is healthy
        self._source = engines if callable(engines) else None
        self._limits = limits
        self._changed = changed
        self._tasks: set[asyncio.Task[None]] = set()
        self._healthy_at = -math.inf
        if not callable(engines):
            self.members[""] = PoolMember("", engines)

    async def start(self) -> None:
        """Return once one engine can generate. Those that are not up yet join when they are."""
        self._first: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self._source is None:
            await self._join(self.members[""])
        else:
            self._spawn(self._discover(self._source))
            try:
                await asyncio.wait_for(self._first, self._limits.restart_timeout_s)
            except TimeoutError:
                raise SetupError(
                    f"no upstream answered within {self._limits.restart_timeout_s:g} s (--restart-timeout-s)"
                ) from None
        self._spawn(self._note_health())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(member.engine.stop() for member in self.members.values()))

    @property
    def healthy(self) -> bool:
        return any(member.healthy and not member.retired for member in self.members.values())

    @property
    def outage_s(self) -> float:
        """For how long no engine has been able to generate."""
        return 0.0 if self.healthy else loop_time() - self._healthy_at

    @property
    def expected(self) -> bool:
        """Whether a new request should get an engine within its time in the queue."""
        restart_s = min((member.start_s for member in self.members.values()), default=0.0)
        outage_s, patience_s = self.outage_s, self._limits.queue_timeout_s
        return self.healthy or max(outage_s, restart_s - outage_s) < patience_s

    @property
    def restarts(self) -> int:
        return sum(member.engine.status().restarts for member in self.members.values())

    def usable(self) -> list[PoolMember]:
        now = loop_time()
        up = (member for member in self.members.values() if member.healthy and not member.retired)
        return [member for member in up if member.resting_until <= now and self.is_prepared(member)]

    async def wait(self) -> list[PoolMember]:
        """The engines that can take a job, once there are any."""
        while not (members := self.usable()):
            if self.outage_s > (limit_s := self._limits.queue_timeout_s):
                raise EngineUnavailable(f"No engine was back within {limit_s:g} s (--queue-timeout-s)")
            await asyncio.sleep(POLL_S)
        self._follow_restarts()
        return members

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        for _ in range(_EXPAND_TRIES):
            member = min(await self.wait(), key=lambda each: each.loads.total())
            try:
                return await asyncio.wait_for(member.engine.expand(image), self._limits.stall_timeout_s)
            except EngineUnavailable as error:
                failure, member.resting_until = error, loop_time() + 2 * POLL_S
        raise failure

    def update(self, member: PoolMember, info: EngineInfo) -> None:
        if member.info != info:
            member.info = info
            self._combine()

    async def metrics(self) -> Mapping[str, str]:
        members = list(self.members.values())
        pages = await asyncio.gather(*(member.engine.metrics() for member in members))
        return {member.name: page for member, page in zip(members, pages, strict=True)}

    async def _discover(self, source: EngineSource) -> None:
        while True:
            found = await source()
            for name in found.keys() - self.members.keys():
                member = self.members[name] = PoolMember(name, found[name]())
                self._spawn(self._tend(member))
            # An engine whose address is gone serves on until a listed one can take its place.
            replaced = any(self.members[name].healthy for name in found)
            for name, member in self.members.items():
                member.retired = name not in found and (replaced or not member.healthy)
            await asyncio.sleep(_DISCOVERY_S)

    async def _tend(self, member: PoolMember) -> None:
        """One engine's time in the pool, from the wait for it to its last job."""
        said = None
        while member.info is None and not member.retired:
            try:
                await self._join(member)
            except SetupError as error:
                if not (isinstance(error, EngineNotUp) or self._first.done()):
                    raise
                if said != (said := str(error)):
                    logger.warning("Waiting for %s: %s", member.name, error)
                await asyncio.sleep(_RETRY_S if isinstance(error, EngineNotUp) else _WRONG_SERVER_RETRY_S)
        while not member.retired or member.loads.total():  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_S)
        logger.info("%s has left the pool", member.name)
        del self.members[member.name]
        self._combine()
        await member.engine.stop()

    async def _join(self, member: PoolMember) -> None:
        began = loop_time()
        member.info = await member.engine.start()
        member.start_s, member.heard, self._healthy_at = loop_time() - began, loop_time(), loop_time()
        self._combine()
        if not self._first.done():
            self._first.set_result(None)

    def _combine(self) -> None:
        """A job may move to any engine, so the pool can do only what each of them can."""
        if infos := [member.info for member in self.members.values() if member.info]:
            self.info = replace(
                infos[0],
                max_model_len=min(info.max_model_len for info in infos),
                capacity=sum(info.capacity for info in infos),
                adapters=tuple(a for a in infos[0].adapters if all(a in info.adapters for info in infos)),
                fields=frozenset.intersection(*(info.fields for info in infos)),
                vet=next((info.vet for info in infos if info.vet), None),
            )
            self._changed()

    def _follow_restarts(self) -> None:
        """An upgraded engine may have another context, or other ranks. `Control` follows its adapters."""
        for member in self.members.values():
            if member.info and (latest := member.engine.status().info):
                self.update(member, replace(latest, adapters=member.info.adapters))

    async def _note_health(self) -> None:
        while True:
            if self.healthy:
                self._healthy_at = loop_time()
            self._follow_restarts()
            await asyncio.sleep(min(_RETRY_S, self._limits.queue_timeout_s / 8))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            if self._first.done():
                logger.error("A fault of ours took an engine out of the pool", exc_info=error)
            else:
                self._first.set_exception(error)
