"""Finds an engine for each job, and decides what becomes of a turn whose engine is lost.

A job carries every token so far, so its turn can go on anywhere. The danger is a request that kills engines.
It resumes at the token where it killed, and so kills again at once. The turns that an engine died under are
therefore *suspects*, and each has a *trial*: it resumes while no other suspect runs on its new engine, until
it is past that token.

If that engine dies too, the suspect is *accused*. The other turns that were there are then tried first, since
one of them may be a second killer. If none is, the accused is convicted.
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
from wholeturn.service.pool import POLL_S, Outage, Pool, PoolMember
from wholeturn.service.quarantine import Fingerprint, Quarantine
from wholeturn.service.routing import Router

logger = logging.getLogger(__name__)

_REST_S = 0.2
_SETTLE_S = 0.2  # before a trial, since engines that are stopped together do not die in the same instant
_RETRIAL_WITHIN_S = 5.0  # at a random time, so as not to meet the trials of an unrelated front end
_NEWCOMERS_WAIT_S = 5.0
_PROMPT_S = 1.0  # within which a trial starts on an engine with room, and a refusal comes
_IN_FLIGHT_S = 0.02  # vLLM's scheduler is a step ahead of its server, or several if they are this quick


class Failover:
    """Routes jobs, and tries suspects."""

    def __init__(self, pool: Pool, quarantine: Quarantine, limits: Limits) -> None:
        self._pool = pool
        self._quarantine = quarantine
        self._limits = limits
        self._router = Router()
        self._now = asyncio.get_running_loop().time
        self._suspects: set[Choice] = set()
        self._accused: dict[Fingerprint, Choice] = {}
        self._trials_began: float | None = None

    @asynccontextmanager
    async def routed(self, choice: Choice, job: Job) -> AsyncIterator[tuple[PoolMember, Job]]:
        """Wait for an engine that may run the job, and count it in that engine's load."""
        choice.routed = False
        if suspicion := choice.suspicion:
            await asyncio.sleep(_SETTLE_S)
            await self._await_verdict(choice, suspicion)
            if len(suspicion.deaths) > 1:
                await asyncio.sleep(random.Random(choice.nonce).uniform(0, _RETRIAL_WITHIN_S))
        elif choice.member is None:
            await self._let_trials_pass(choice)
        while True:
            while self._is_copy(choice):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            member, rank = await self._choose(choice)
            member.loads[rank or 0] += 1
            try:
                async with suspicion.trial if suspicion else AsyncExitStack() as stack:
                    if suspicion:
                        trial = aclosing(self._quarantine.trial(member.name))
                        await anext(await stack.enter_async_context(trial))
                    if member in self._pool.usable() and not self._is_copy(choice):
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
            suspicion.passed = suspicion.passed or self._now()
            if self._now() - suspicion.passed >= suspicion.in_flight_s:
                self.dismiss(choice)
                await suspicion.trial.aclose()

    def dismiss(self, choice: Choice) -> None:
        """It has been cleared, or has ended. One that ends while it is accused is convicted."""
        if choice.suspicion and self._accused.get(fingerprint := choice.request.fingerprint) is choice:
            logger.error("This request keeps killing the engine, and is refused from now on")
            self._quarantine.convict(fingerprint)
            for death in choice.suspicion.deaths:
                death.explained = True
            del self._accused[fingerprint]
        choice.suspicion = None
        self._suspects.discard(choice)

    def lost(self, choice: Choice, job: Job, error: WholeturnError) -> bool:
        """The engine failed the job. Raises if the turn must end, and else says if it has lost its engine."""
        assert choice.member
        member, now, limits = choice.member, self._now(), self._limits
        member.resting_until = now + _REST_S
        turned_away = (
            isinstance(error, EngineAway) and not choice.job_started and now - choice.heard < _PROMPT_S
        )
        if turned_away or isinstance(error, EngineBusy):
            choice.stranded = choice.stranded or now
            if now - choice.stranded > limits.queue_timeout_s:
                raise error
            return choice.job_started
        if member.outage is None or member.outage.noticed < max(choice.began, now - _PROMPT_S):
            member.outage = Outage(now, reported=isinstance(error, EngineCrashed))
        choice.stranded = now
        choice.outages.append(member.outage)
        if not isinstance(error, EngineAway):
            self._suspect(choice, job, error)
        # A killer's kills are bounded, and do not use up its neighbours' moves.
        if (moves := sum(not outage.repeated for outage in choice.outages)) > limits.max_moves:
            raise EngineUnavailable(f"{error}. The request has lost {moves} engines (--max-moves)")
        return True

    def _suspect(self, choice: Choice, job: Job, error: WholeturnError) -> None:
        deaths = [*(choice.suspicion.deaths if choice.suspicion else ()), choice.outages[-1]]
        unsent = job.stride - 1 if choice.job_started else 0
        in_flight_s = _IN_FLIGHT_S if isinstance(error, EngineCrashed | EngineStalled) else 0
        choice.suspicion = Suspicion(deaths, unsent, in_flight_s)
        self._suspects.add(choice)
        self._trials_began = None
        # A request kills in the same way each time, so a crash and a lost machine do not add up.
        alike = [death for death in deaths if death.reported == deaths[-1].reported]
        if len(alike) >= self._limits.max_crashes:
            self._accused.setdefault(choice.request.fingerprint, choice)
            for death in alike:
                death.repeated = True

    async def _await_verdict(self, choice: Choice, suspicion: Suspicion) -> None:
        """Return unless the turn is accused, and no other is found to have caused its last death."""
        fingerprint, death = choice.request.fingerprint, suspicion.deaths[-1]

        def may_explain_it(other: Choice) -> bool:
            assert other.suspicion
            deaths, is_accused = other.suspicion.deaths, other in self._accused.values()
            return death in deaths[: -1 if is_accused else None] and not self._is_copy(other)

        if self._accused.get(fingerprint) is choice:
            while not death.explained and any(map(may_explain_it, self._suspects)):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            if not death.explained:
                raise CrashesEngine.of("This request")
            del self._accused[fingerprint], suspicion.deaths[-1]

    def _is_copy(self, choice: Choice) -> bool:
        """Another choice of an accused request, or the same request again, waits for the verdict."""
        return self._accused.get(choice.request.fingerprint, choice) is not choice

    async def _let_trials_pass(self, choice: Choice) -> None:
        """New turns would stand in the engines' queues ahead of each trial, so they wait for a while.

        They wait on while trials are slow to start, which means that the engines are full.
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
