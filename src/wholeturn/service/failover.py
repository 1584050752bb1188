"""Finds an engine for each job, and decides what becomes of a turn whose engine is lost.

A job carries every token so far, so its turn can go on anywhere. The danger is a request that kills engines,
which `suspects.py` finds.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

from wholeturn.core.errors import EngineUnavailable, WholeturnError
from wholeturn.core.job import Job
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineAway, EngineBusy, EngineCrashed
from wholeturn.service.choice import Choice
from wholeturn.service.clock import loop_time
from wholeturn.service.pool import POLL_S, Outage, Pool, PoolMember
from wholeturn.service.routing import Router
from wholeturn.service.suspects import Suspects

_REST_S = 0.2
_NEWCOMERS_WAIT_S = 5.0
_AT_ONCE_S = 1.0  # within which a trial starts on an engine with room, and a refusal comes


class Failover:
    """Routes jobs, and moves turns."""

    def __init__(self, pool: Pool, suspects: Suspects, limits: Limits) -> None:
        self._pool = pool
        self._suspects = suspects
        self._limits = limits
        self._router = Router()
        self._trials_began: float | None = None

    @asynccontextmanager
    async def routed(self, choice: Choice, job: Job) -> AsyncIterator[tuple[PoolMember, Job]]:
        """Wait for an engine that may run the job, and count it in that engine's load."""
        suspects = self._suspects
        choice.routed, job = False, suspects.short_of_earlier_death(choice, job)
        if suspicion := suspects.open.get(choice):
            await suspects.await_trial(choice)
        elif choice.member is None:
            await self._let_trials_pass(choice)
        while True:
            while suspects.is_copy(choice):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            member, rank = await self._choose(choice)
            member.loads[rank or 0] += 1
            try:
                async with suspicion.trial if suspicion else nullcontext():
                    if suspicion:
                        await suspects.begin_trial(suspicion, member)
                    if member in self._pool.usable() and not suspects.is_copy(choice):
                        choice.routed = True
                        yield member, replace(job, rank=rank, session=choice.submission.lineage.session)
                        return
            finally:
                member.loads[rank or 0] -= 1

    def lost(self, choice: Choice, job: Job, error: WholeturnError) -> bool:
        """The engine failed the job. Raises if the turn must end, and else says if it has lost its engine."""
        assert choice.member
        member, now, limits = choice.member, loop_time(), self._limits
        member.resting_until = now + _REST_S
        turned_away = (
            isinstance(error, EngineAway) and not choice.job_started and now - choice.heard < _AT_ONCE_S
        )
        if turned_away or isinstance(error, EngineBusy):
            choice.stranded_at = choice.stranded_at or now
            if now - choice.stranded_at > limits.queue_timeout_s:
                raise error
            return choice.job_started
        if member.outage is None or member.outage.noticed < max(choice.began, now - _AT_ONCE_S):
            member.outage = Outage(now, reported=isinstance(error, EngineCrashed))
        choice.stranded_at = now
        choice.outages.append(member.outage)
        if not isinstance(error, EngineAway):
            self._suspects.add(choice, job, error)
            self._trials_began = None
        # A killer's kills are bounded, and do not use up its neighbours' moves.
        if (moves := sum(not outage.repeated for outage in choice.outages)) > limits.max_moves:
            raise EngineUnavailable(f"{error}. The request has lost {moves} engines (--max-moves)")
        return True

    async def _let_trials_pass(self, choice: Choice) -> None:
        """New turns would stand in the engines' queues ahead of each trial, so they wait for a while.

        They wait on while trials are slow to start, which means that the engines are full.
        """
        while self._suspects.open and loop_time() < choice.submission.prepared + self._limits.queue_timeout_s:
            await self._pool.wait()
            now = loop_time()
            slow = any(each.alarm and now - each.heard > _AT_ONCE_S for each in self._suspects.open)
            self._trials_began = now if slow else self._trials_began or now
            if now - self._trials_began > _NEWCOMERS_WAIT_S:
                return
            await asyncio.sleep(POLL_S)

    async def _choose(self, choice: Choice) -> tuple[PoolMember, int | None]:
        """An engine and its rank. Full engines, and those that have failed this turn, are the last resort."""
        usable = await self._pool.wait()
        sound = [member for member in usable if member not in choice.faulty] or usable
        caches, loads = {}, {}
        for member in [each for each in sound if each is choice.member or each.has_room] or sound:
            ranks = member.info.ranks if member.info else 1
            for rank in range(ranks):
                caches[name := f"{member.name} {rank}"] = member, rank if ranks > 1 else None
                loads[name] = member.loads[rank]
        choice.cache = self._router.choose(choice.submission.lineage, loads, choice.cache)
        choice.member = caches[choice.cache][0]
        return caches[choice.cache]
