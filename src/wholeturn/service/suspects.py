"""Finds the request that kills engines, at its second kill.

Such a request resumes at the token where it killed, and so kills again at once. The turns that an engine died
under are therefore *suspects*, and each has a *trial*: it resumes while no other suspect runs on its new
engine, until it is past that token.

If that engine dies too, the suspect is *accused*. The other turns that were there are then tried first, since
one of them may be a second killer. If none is, the accused is convicted.
"""

import asyncio
import logging
import random
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace

from cachetools import TTLCache

from wholeturn.core.errors import CrashesEngine, EngineStalled, WholeturnError
from wholeturn.core.job import Job, Step
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineCrashed
from wholeturn.service.choice import Choice
from wholeturn.service.clock import loop_time
from wholeturn.service.pool import POLL_S, Outage, PoolMember
from wholeturn.service.quarantine import Fingerprint, Quarantine

logger = logging.getLogger(__name__)

_UNTRIED_KEPT = 4096
_SETTLE_S = 0.1  # before a trial, since engines that are stopped together do not die in the same instant
_NOTICED_S = 0.2  # by then each turn under an engine has learned of its death
_RETRIAL_WITHIN_S = 5.0  # at a random time, so as not to meet the trials of an unrelated front end
_IN_FLIGHT_S = 0.02  # vLLM's scheduler is a step ahead of its server, or several if they are this quick


@dataclass(eq=False, slots=True)
class Suspicion:
    """An engine died under this turn. It is cleared once it has passed the point that it may have reached."""

    deaths: list[Outage]  # at this point of the turn
    position: int  # the tokens that had come
    tokens: int  # that the engine may have written, and not yet sent
    in_flight_s: float  # for how long it may have gone on beyond those
    passed: float | None = None  # when the trial gave the first token beyond those
    trial: AsyncExitStack = field(default_factory=AsyncExitStack)  # holds the engine's lock for suspects


class Suspects:
    """One front end's suspects, from an engine's death to their verdict."""

    def __init__(self, quarantine: Quarantine, limits: Limits) -> None:
        self.open: dict[Choice, Suspicion] = {}
        self._quarantine = quarantine
        self._max_crashes = limits.max_crashes
        self._accused: dict[Fingerprint, Choice] = {}
        self._untried = TTLCache[Fingerprint, Suspicion](_UNTRIED_KEPT, limits.crash_life_s, loop_time)

    def add(self, choice: Choice, job: Job, error: WholeturnError) -> None:
        """The choice's latest outage was a death."""
        deaths = [*(self.open[choice].deaths if choice in self.open else ()), choice.outages[-1]]
        unsent = job.stride - 1 if choice.job_started else 0
        in_flight_s = _IN_FLIGHT_S if isinstance(error, EngineCrashed | EngineStalled) else 0
        self.open[choice] = Suspicion(deaths, len(choice.turn or ()), unsent, in_flight_s)
        # A request kills in the same way each time, so a crash and a lost machine do not add up.
        alike = [death for death in deaths if death.reported == deaths[-1].reported]
        if len(alike) >= self._max_crashes:
            self._accused.setdefault(choice.submission.fingerprint, choice)
            for death in alike:
                death.repeated = True

    def short_of_earlier_death(self, choice: Choice, job: Job) -> Job:
        """The job, ended before the token at which an engine died under an earlier copy of its request.

        That copy may have left untried, as when a restart took too long. This one then has the trial.
        """
        if choice in self.open or not (old := self._untried.get(choice.submission.fingerprint)):
            return job
        if (safe := old.position - len(job.generated)) > 0:
            return replace(job, max_new_tokens=min(job.max_new_tokens, safe))
        self.open[choice] = self._untried.pop(choice.submission.fingerprint)
        return job

    async def await_trial(self, choice: Choice) -> None:
        """Raises if the suspect is accused, and no other is found to have caused its last death."""
        deaths = self.open[choice].deaths

        def may_be_the_cause(other: Choice) -> bool:
            theirs = self.open[other].deaths
            theirs = theirs[:-1] if other in self._accused.values() else theirs
            return deaths[-1] in theirs and not self.is_copy(other)

        await asyncio.sleep(_SETTLE_S)
        if self._accused.get(choice.submission.fingerprint) is choice:
            await asyncio.sleep(_NOTICED_S)
            while not deaths[-1].explained and any(map(may_be_the_cause, self.open)):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            if not deaths[-1].explained:
                raise CrashesEngine.of("This request")
            del self._accused[choice.submission.fingerprint], deaths[-1]
        if len(deaths) > 1:
            await asyncio.sleep(random.Random(choice.nonce).uniform(0, _RETRIAL_WITHIN_S))

    def is_copy(self, choice: Choice) -> bool:
        """Another choice of an accused request, or the same request again. It must wait for the verdict."""
        return self._accused.get(choice.submission.fingerprint, choice) is not choice

    async def begin_trial(self, suspicion: Suspicion, member: PoolMember) -> None:
        """Wait for the engine's lock for suspects, which `suspicion.trial` then holds."""
        await anext(await suspicion.trial.enter_async_context(aclosing(self._quarantine.trial(member.name))))

    async def try_step(self, choice: Choice, step: Step) -> None:
        """Count a step of a suspect's trial, and clear it if that was the last."""
        suspicion = self.open[choice]
        if suspicion.tokens > 0:
            suspicion.tokens -= len(step.tokens)
        elif step.tokens:
            suspicion.passed = suspicion.passed or loop_time()
            if loop_time() - suspicion.passed >= suspicion.in_flight_s:
                await self.open.pop(choice).trial.aclose()

    def dismiss(self, choice: Choice) -> None:
        """It has left. The accused is then convicted, and another suspect is tried if it is sent again."""
        fingerprint, suspicion = choice.submission.fingerprint, self.open.pop(choice, None)
        if suspicion and self._accused.get(fingerprint) is choice:
            logger.error("This request keeps killing the engine, and is refused from now on")
            self._quarantine.convict(fingerprint)
            for death in suspicion.deaths:
                death.explained = True
            del self._accused[fingerprint]
        elif suspicion and not choice.ended:
            self._untried[fingerprint] = suspicion
