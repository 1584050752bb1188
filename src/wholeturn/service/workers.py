"""Worker processes in lanes, so that a task waits only behind others of its own kind and size.

Size does not tell cost (`a{300000}|b` is short). So a task that outruns what its size suggests loses its
worker and starts again in the last lane, where it gets the whole time limit. That limit is in CPU time:
a worker that is killed or held up from outside is our fault, and its task is tried again.
"""

import asyncio
import logging
import pickle
import signal
from bisect import bisect
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar, cast

from wholeturn.core.errors import Overloaded, WholeturnError
from wholeturn.core.limits import MIB, Limits
from wholeturn.core.process import describe_exit
from wholeturn.model.loading import Model
from wholeturn.service.fair_queue import FairQueue
from wholeturn.service.fork_server import ForkServer, Worker
from wholeturn.service.tasks import (
    OUT_OF_MEMORY,
    PreparationFailed,
    WorkerLost,
    WorkerTask,
)

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")

# Generous guesses at a task's CPU time, and the guesses at which the next lane begins.
_TASK_S, _MIB_S, _NEW_TOOL_S = 0.2, 2.0, 0.025
_LANE_BOUNDS_S = (0.3, 1.0, 4.0)
_TASKS_PER_WORKER = 2000  # then it is replaced, so that nothing it leaks can add up
_TRIES = 3
_GRACE_S = 0.05  # for an abandoned task to end by itself, which saves its worker
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL)


@dataclass(slots=True)
class _Lane:
    """The workers for one kind and size of task."""

    places: FairQueue
    keeps_workers: bool  # a slow task leaves its worker large
    idle: list[tuple[str, Worker]] = field(default_factory=list)  # each with the tenant that it is kept for


@dataclass(frozen=True, slots=True)
class _PickledTask:
    task: bytes
    tenant: str
    owner: str  # only workers that were kept for this tenant may run it


class WorkerPool:
    """The `Workers` that are real processes."""

    def __init__(self, model: Model, limits: Limits, fork_server: ForkServer | None = None) -> None:
        self._limits = limits
        self._fork_server = fork_server or ForkServer(model, limits)
        self._lanes: dict[str, list[_Lane]] = defaultdict(  # by the kind of task
            lambda: [
                _Lane(FairQueue(limits.prepare_workers), keeps_workers=size < len(_LANE_BOUNDS_S))
                for size in range(len(_LANE_BOUNDS_S) + 1)
            ]
        )
        self._background_tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        await self._fork_server.start()

    async def stop(self) -> None:
        await self._fork_server.stop()
        for lane in chain(*self._lanes.values()):
            self._dismiss_idle(lane)
        while self._background_tasks:
            await asyncio.wait(self._background_tasks)

    async def do(self, task: WorkerTask[_Result], tenant: str = "") -> _Result:
        # What a worker has compiled is quick the next time, which would show another tenant's schemas.
        pickled = _PickledTask(pickle.dumps(task), tenant, tenant if task.kind == "schema" else "")
        lanes, size_s = self._lanes[task.kind], _MIB_S * len(pickled.task) / MIB
        guess_s, limit_s = _TASK_S + size_s + _NEW_TOOL_S * task.new_tools, task.limit_s(self._limits, size_s)
        answer = None
        if guess_s < min(_LANE_BOUNDS_S[-1], limit_s):
            answer = await self._within(guess_s, lanes[bisect(_LANE_BOUNDS_S, guess_s)], pickled)
        if (answer := answer or await self._within(limit_s, lanes[-1], pickled)) is None:
            raise WorkerLost(f"it was not ready within {limit_s:.3g} s (--prepare-timeout-s)")
        if isinstance(result := pickle.loads(answer), WholeturnError):
            raise result
        return cast(_Result, result)

    async def _within(self, cpu_s: float, lane: _Lane, pickled: _PickledTask) -> bytes | None:
        """The answer, or None if the task needs more CPU time."""
        crashed = False
        for tries in range(1, _TRIES + 1):
            answer = await self._in_lane(lane, pickled, cpu_s, wall_s=(2 * cpu_s + 1) * tries**2)
            if isinstance(answer, bytes):
                return answer
            if answer == -signal.SIGPROF:
                return None
            if answer == OUT_OF_MEMORY or (crashed and answer in _CRASHES):
                memory = (
                    f"needed over {self._limits.prepare_memory_bytes // MIB} MiB (--prepare-memory-bytes)"
                )
                raise WorkerLost(
                    f"it {memory}" if answer > 0 else f"it crashed its worker twice, or {memory}"
                )
            crashed = answer in _CRASHES
            cause = "it was held up, and got little CPU time" if answer is None else describe_exit(answer)
            logger.warning("A worker was lost (%s), at try %d of %d", cause, tries, _TRIES)
            self._dismiss_idle(lane)  # whatever took that one may have taken them too
        raise PreparationFailed(
            "The server lost its workers while it prepared the request: try again shortly"
        )

    async def _in_lane(
        self, lane: _Lane, pickled: _PickledTask, cpu_s: float, wall_s: float
    ) -> bytes | int | None:
        """The answer, or the worker's exit code, or None if it was held up."""
        place = AsyncExitStack()
        try:
            async with asyncio.timeout(self._limits.queue_timeout_s):
                await place.enter_async_context(lane.places.place(pickled.tenant))
        except TimeoutError:
            raise Overloaded(
                "No worker was free to prepare the request in time (--queue-timeout-s)"
            ) from None
        abandoned = asyncio.get_running_loop().create_future()

        async def ask() -> bytes | int | None:
            async with place:  # until the worker is free or gone
                return await self._ask(lane, pickled, cpu_s, wall_s, abandoned)

        asking = self._background(ask())
        try:
            return await asyncio.shield(asking)
        finally:
            abandoned.set_result(None)

    async def _ask(
        self, lane: _Lane, pickled: _PickledTask, cpu_s: float, wall_s: float, abandoned: asyncio.Future[None]
    ) -> bytes | int | None:
        if kept := next((each for each in reversed(lane.idle) if each[0] == pickled.owner), None):
            lane.idle.remove(kept)
        worker = kept[1] if kept else await self._fork_server.fork()
        answering = self._background(worker.ask(pickled.task, cpu_s))
        either: list[asyncio.Future[Any]] = [answering, abandoned]
        await asyncio.wait(either, timeout=wall_s, return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            await asyncio.wait([answering], timeout=_GRACE_S)
        if not answering.done():
            await self._fork_server.reap(worker)
            return None
        if (answer := answering.result()) is None:
            return await self._fork_server.reap(worker)
        if lane.keeps_workers and worker.tasks < _TASKS_PER_WORKER:
            lane.idle.append((pickled.owner, worker))
            self._dismiss_idle(lane, keep=2 * self._limits.prepare_workers)
        else:
            self._background(self._fork_server.reap(worker))
        return answer

    def _dismiss_idle(self, lane: _Lane, keep: int = 0) -> None:
        while len(lane.idle) > keep:
            self._background(self._fork_server.reap(lane.idle.pop(0)[1]))

    def _background(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """A task that runs to its end, whether or not anyone still waits for it."""
        self._background_tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background_tasks.remove)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task
