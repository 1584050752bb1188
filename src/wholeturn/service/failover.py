"""Finds an engine for each job, and decides what becomes of a turn whose engine is lost.

A job carries every token so far, so its turn can go on anywhere. The danger is a request that kills engines.
It resumes at the token where it killed, and so kills again at once. The turns that an engine died under are
therefore *suspects*, and each has a *trial*: it resumes while no other suspect runs on its new engine, until
it is past that token. A second death then names its cause.
"""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace

from wholeturn.core.errors import CrashesEngine, EngineStalled, EngineUnavailable, WholeturnError
from wholeturn.core.job import Job, Step
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineAway, EngineBusy, EngineCrashed
from wholeturn.service.choice import Choice, Suspicion
from wholeturn.service.pool import POLL_S, Pool, PoolMember
from wholeturn.service.quarantine import Quarantine
from wholeturn.service.routing import Router

logger = logging.getLogger(__name__)

_REST_S = 0.2
_SETTLE_S = 0.2  # before a trial, since engines that are stopped together do not die in the same instant
_RETRIAL_WITHIN_S = 5.0  # at a random time, so as not to meet the trials of an unrelated front end
_NEWCOMERS_WAIT_S = 5.0
_PROMPT_S = 1.0  # within which a trial starts on an engine with room, and a refusal comes
_STEPS_IN_FLIGHT = 2  # what vLLM loses between its scheduler and its server when the scheduler dies


class Failover:
    """Routes jobs, and tries suspects."""

    def __init__(self, pool: Pool, quarantine: Quarantine, limits: Limits) -> None:
        self._pool = pool
        self._quarantine = quarantine
        self._limits = limits
        self._router = Router()
        self._now = asyncio.get_running_loop().time
        self._suspects: set[Choice] = set()
        self._trials_began: float | None = None

    @asynccontextmanager
    async def routed(self, choice: Choice, job: Job) -> AsyncIterator[tuple[PoolMember, Job]]:
        """Wait for an engine that may run the job, and count it in that engine's load."""
        choice.routed = False
        if suspicion := choice.suspicion:
            delay_s = (
                random.Random(choice.nonce).uniform(0, _RETRIAL_WITHIN_S) if suspicion.crashes > 1 else 0
            )
            await asyncio.sleep(_SETTLE_S + delay_s)
        elif choice.member is None:
            await self._let_trials_pass(choice)
        while True:
            member, rank = await self._choose(choice)
            member.loads[rank or 0] += 1
            try:
                async with suspicion.trial if suspicion else AsyncExitStack() as stack:
                    if suspicion:
                        trial = aclosing(self._quarantine.trial(member.name))
                        await anext(await stack.enter_async_context(trial))
                    if member in self._pool.usable():
                        choice.routed = True
                        yield member, replace(job, rank=rank, session=choice.request.lineage.session)
                        return
            finally:
                member.loads[rank or 0] -= 1

    async def try_step(self, choice: Choice, suspicion: Suspicion, step: Step) -> None:
        """Count a step of a suspect's trial, and clear it if that was the last."""
        if suspicion.tokens > 0:
            suspicion.tokens -= len(step.tokens)
        elif step.tokens:
            suspicion.steps -= 1
        if suspicion.steps < 0:
            self.dismiss(choice)
            await suspicion.trial.aclose()

    def dismiss(self, choice: Choice) -> None:
        choice.suspicion = None
        self._suspects.discard(choice)

    def lost(self, choice: Choice, job: Job, error: WholeturnError) -> bool:
        """The engine failed the job. Raises if the turn must end, and else says if it has lost its engine."""
        assert choice.member
        now, limits = self._now(), self._limits
        choice.member.resting_until = now + _REST_S
        turned_away = (
            isinstance(error, EngineAway) and not choice.job_started and now - choice.heard < _PROMPT_S
        )
        if turned_away or isinstance(error, EngineBusy):
            choice.stranded = choice.stranded or now
            if now - choice.stranded > limits.queue_timeout_s:
                raise error
            return choice.job_started
        choice.stranded = now
        if not isinstance(error, EngineAway):
            self._suspect(choice, job, error)
        choice.moves += 1
        if choice.moves > limits.max_moves:
            raise EngineUnavailable(f"{error}. The request has lost {choice.moves} engines (--max-moves)")
        return True

    def _suspect(self, choice: Choice, job: Job, error: WholeturnError) -> None:
        if suspicion := choice.suspicion:
            if suspicion.crashes + 1 >= self._limits.max_crashes:
                logger.error("This request keeps killing the engine, and is refused from now on")
                self._quarantine.convict(choice.request.fingerprint)
                raise CrashesEngine.of("This request")
            suspicion.crashes += 1
        unsent = job.stride - 1 if choice.job_started else 0
        in_flight = _STEPS_IN_FLIGHT if isinstance(error, EngineCrashed | EngineStalled) else 0
        choice.suspicion = Suspicion(suspicion.crashes if suspicion else 1, unsent, in_flight)
        self._suspects.add(choice)
        self._trials_began = None

    async def _let_trials_pass(self, choice: Choice) -> None:
        """A new turn may be a killer too, and would get a suspect convicted. So it waits for a while.

        It waits on while trials are slow to start, which means that the engines are full.
        """
        while self._suspects and self._now() < choice.request.prepared + self._limits.queue_timeout_s:
            await self._pool.wait()
            now = self._now()
            slow = any(each.alarm and now - each.heard > _PROMPT_S for each in self._suspects)
            self._trials_began = now if slow else self._trials_began or now
            if now - self._trials_began > _NEWCOMERS_WAIT_S:
                return
            await asyncio.sleep(POLL_S)

    async def _choose(self, choice: Choice) -> tuple[PoolMember, int | None]:
        caches, loads = {}, {}
        members = await self._pool.wait()
        with_room = [
            m for m in members if m is choice.member or (m.info and m.loads.total() < m.info.capacity)
        ]
        for member in with_room or members:
            ranks = member.info.ranks if member.info else 1
            for rank in range(ranks):
                caches[name := f"{member.name} {rank}"] = member, rank if ranks > 1 else None
                loads[name] = member.loads[rank]
        choice.cache = self._router.choose(choice.request.lineage, loads, choice.cache)
        choice.member = caches[choice.cache][0]
        return caches[choice.cache]
