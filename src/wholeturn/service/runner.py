"""Runs turns against the engine, under their deadlines. This is where a fault becomes a terminal event."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from wholeturn.core.errors import (
    Cancelled,
    EngineStalled,
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    WholeturnError,
)
from wholeturn.core.events import Event, Failed, Finished
from wholeturn.core.job import Step
from wholeturn.core.limits import Limits
from wholeturn.engines import Engine, Preempted, Repair
from wholeturn.engines.threads import Offload, in_thread
from wholeturn.grammar.guide import Compiler
from wholeturn.planning.plan import Plan
from wholeturn.service.constraint_cache import CacheEntry
from wholeturn.service.metrics import Metrics
from wholeturn.service.quarantine import Fingerprint
from wholeturn.service.reply import Reply
from wholeturn.service.shared_state import SharedState
from wholeturn.service.tasks import time_limit_s
from wholeturn.turn.turn import Turn

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")

# Each step costs the engine's server and ours far more than a token does, so they are made fewer where
# nobody would notice: a constrained answer is sent on in pieces anyway, and a busy server lags anyway.
_WHOLE_STRIDE = 16
_ANSWER_STRIDE, _BUSY_ANSWER_STRIDE, _BUSY_ANSWERS = 8, 16, 32
_BUSY_STRIDE, _BUSY_CHOICES = 4, 128


@dataclass(eq=False, slots=True)
class Choice:
    """One of a request's `n` answers, from its admission to its terminal event."""

    plan: Plan
    entry: CacheEntry
    fingerprints: tuple[Fingerprint, ...]
    reply: Reply
    index: int
    nonce: str
    arrived: float
    turn: Turn | None = None
    ended: bool = False
    first_token: float | None = None
    heard: float = 0.0  # when its job began, or last gave a step
    job_started: bool = False
    waiting: bool = False  # for the engine
    repairs: int = 0
    error: WholeturnError | None = None  # why it was interrupted


class Runner:
    """Gives each choice a place in the engine, and is the only one that starts its jobs."""

    def __init__(
        self,
        engine: Engine,
        capacity: int,
        compiler: Compiler,
        state: SharedState,
        limits: Limits,
        metrics: Metrics,
        offload: Offload,
        load_changed: Callable[[], None],
    ) -> None:
        self.choices: dict[Choice, asyncio.Task[None]] = {}
        self.running = 0
        self._engine = engine
        self._places = asyncio.Semaphore(capacity)
        self._compiler = compiler
        self._state = state
        self._load_changed = load_changed
        self._limits = limits
        self._metrics = metrics
        self._offload = offload
        self._now = asyncio.get_running_loop().time
        self._engine_heard = self._now()

    def launch(self, choice: Choice) -> None:
        task = self.choices[choice] = asyncio.create_task(self._run(choice))
        # A callback, not `finally`: a task that is cancelled before its first step never runs at all.
        task.add_done_callback(lambda _: self._settle(choice))
        choice.reply.on_close(task.cancel)

    async def watch(self) -> None:
        """End the choices that the engine has left in silence, and restart it if it is silent to all."""
        limits, working_at = self._limits, float("-inf")
        while True:
            await asyncio.sleep(min(limits.stall_timeout_s / 4, 1.0))
            silent = [
                c for c in self.choices if c.waiting and self._now() - c.heard > limits.stall_timeout_s / 4
            ]
            if silent and await self._engine.is_working(limits.stall_timeout_s / 4):
                working_at = self._now()
            silence_s = await self._state.silence_s(self._now() - self._engine_heard)
            now, status, all_silent = self._now(), self._engine.status(), silence_s > limits.stall_timeout_s
            stalled = [
                choice
                for choice in self.choices
                # Until its first step, a job may be waiting its turn inside a busy engine.
                if choice.waiting
                and now - max(choice.heard, working_at)
                > limits.stall_timeout_s + (0 if choice.job_started or all_silent else limits.queue_timeout_s)
            ]
            for choice in stalled:
                silence = f"The engine was silent for over {limits.stall_timeout_s:g} s (--stall-timeout-s)"
                self.interrupt(choice, EngineStalled(silence))
            if stalled and all_silent:
                logger.error("The engine has stalled: restarting it")
                for choice in stalled:
                    self._state.blame(choice.fingerprints, status.restarts)
                self._engine_heard = now
                self._engine.restart()

    def interrupt(self, choice: Choice, error: WholeturnError) -> None:
        choice.error = error
        self.choices[choice].cancel()

    async def _run(self, choice: Choice) -> None:
        queued = self._now()
        try:
            async with asyncio.timeout(self._limits.queue_timeout_s):
                await self._places.acquire()
        except TimeoutError:
            raise Overloaded(
                f"No place came free in {self._limits.queue_timeout_s:g} s (--queue-timeout-s)"
            ) from None
        self.running += 1
        self._load_changed()
        try:
            self._metrics.queue_time.observe(self._now() - queued)
            turn = choice.turn = await self._new_turn(choice)
            self._emit(choice, await self._work(choice, turn.begin))
            while not turn.done:
                await self._run_job(choice, turn)
            self._state.clear(choice.fingerprints)
            if turn.illegal_tokens > self._limits.max_faults and choice.plan.rules.grammar:
                self._compiler.forget(choice.plan.rules.grammar)  # a worn-out lexer refuses good tokens too
        finally:
            self.running -= 1
            self._places.release()

    async def _new_turn(self, choice: Choice) -> Turn:
        plan, seed = choice.plan, choice.plan.sampling.seed

        def build() -> Turn:
            own_seed = None if seed is None else seed + choice.index
            return Turn(plan, self._compiler, self._limits, own_seed, choice.nonce)

        if (grammar := plan.rules.grammar) and not self._compiler.is_compiled(grammar):
            async with choice.entry.compiling:  # once, however many choices come together
                if not self._compiler.is_compiled(grammar):
                    limit_s = 2 * time_limit_s(len(plan.compiled.answer.tools), self._limits)
                    return await self._off_loop(build, limit_s)
        return build()

    async def _run_job(self, choice: Choice, turn: Turn) -> None:
        """Run one job to its end. If the turn is not done by then, the next job resumes it."""
        status = self._engine.status()
        job = replace(turn.next_job(), stride=self._stride(choice.plan))
        try:
            async with aclosing(self._engine.generate(job)) as steps:
                await self._listen(choice, turn, steps)
            if turn.listening and choice.repairs > self._limits.max_repairs:
                self._emit(choice, await self._work(choice, partial(turn.expire, "invalid_output")))
            elif turn.listening and len(turn) == len(job.generated):
                raise GenerationFault("the engine ended the job before the turn had ended")
        except Preempted:
            logger.debug("The engine dropped the job to make room")
        except TimeoutError:
            self._emit(choice, await self._work(choice, turn.expire))
        except GenerationFault as fault:
            logger.warning("Generation fault: %s", fault)
            self._emit(choice, turn.recover(fault))
        except EngineUnavailable:
            if status.healthy:
                self._state.blame(choice.fingerprints, status.restarts)
            raise

    async def _listen(self, choice: Choice, turn: Turn, steps: AsyncIterator[Step]) -> None:
        """Every token passes through this loop, so it sets no timer of its own for a step."""
        deadline = choice.arrived + self._limits.request_timeout_s
        choice.heard, choice.job_started, choice.waiting = self._now(), False, True
        try:
            async with asyncio.timeout_at(deadline) as alarm:
                async for step in steps:
                    self._heard_from(choice, len(step.tokens))
                    if isinstance(step, Repair):
                        choice.repairs += 1
                        self._metrics.repairs.inc()
                    feed = partial(turn.feed, step)
                    if choice.entry.slow:  # a thread cannot be interrupted, so the deadline waits for it
                        alarm.reschedule(None)
                        choice.waiting = False
                        self._emit(choice, await self._work(choice, feed, len(step.tokens)))
                        choice.waiting = True
                        alarm.reschedule(deadline)
                    elif events := _charged(choice.entry, feed, len(step.tokens)):
                        self._emit(choice, events)
                    if not turn.listening or choice.repairs > self._limits.max_repairs:
                        return
                    if choice.heard >= deadline:
                        raise TimeoutError
        finally:
            choice.waiting = False

    def _stride(self, plan: Plan) -> int:
        if not plan.request.streamed:
            return _WHOLE_STRIDE
        may_reason = plan.layout.reasoning_open and plan.prompt.start in ("open", "undecided")
        if not (plan.compiled.answer.free_text or may_reason):
            return _BUSY_ANSWER_STRIDE if self.running > _BUSY_ANSWERS else _ANSWER_STRIDE
        return _BUSY_STRIDE if self.running > _BUSY_CHOICES else 1

    def _heard_from(self, choice: Choice, tokens: int) -> None:
        now = self._engine_heard = self._now()
        if tokens and choice.first_token is None:
            choice.first_token = now
            self._metrics.first_token.observe(now - choice.arrived)
        elif tokens:
            self._metrics.between_tokens.observe((now - choice.heard) / tokens)
        self._metrics.generation_tokens.inc(tokens)
        choice.heard, choice.job_started = now, True

    async def _work(self, choice: Choice, work: Callable[[], list[Event]], tokens: int = 0) -> list[Event]:
        """Most of a turn's work takes microseconds. A constraint that has been slow gets a thread."""
        charged = partial(_charged, choice.entry, work, tokens)
        return await self._off_loop(charged, self._limits.step_timeout_s) if choice.entry.slow else charged()

    async def _off_loop(self, work: Callable[[], _Result], timeout_s: float) -> _Result:
        return await in_thread(work, timeout_s, "Checking the output", self._offload)

    def _emit(self, choice: Choice, events: list[Event]) -> None:
        for event in events:
            choice.reply.put(choice.index, event)
            if isinstance(event, Finished | Failed):
                choice.ended = True
                self._account(choice, event)

    def _settle(self, choice: Choice) -> None:
        """However the task ended, the choice has its one terminal event after this."""
        task = self.choices.pop(choice)
        self._load_changed()
        error = choice.error or Cancelled("The caller left") if task.cancelled() else task.exception()
        if not isinstance(error, WholeturnError | None):
            logger.error("A fault of ours ended this request", exc_info=error)
        if not choice.ended:
            typed = (
                error
                if isinstance(error, WholeturnError)
                else WholeturnError("An internal error ended the request")
            )
            self._emit(choice, [Failed(typed, len(choice.turn) if choice.turn is not None else 0)])

    def _account(self, choice: Choice, ending: Finished | Failed) -> None:
        now, tokens = self._now(), ending.completion_tokens
        self._metrics.count_ending(ending, choice.plan.prompt.length, choice.turn)
        self._metrics.latency.observe(now - choice.arrived)
        if choice.first_token is not None and tokens > 1:
            self._metrics.token_time.observe((now - choice.first_token) / (tokens - 1))
        if isinstance(ending, Failed):
            level = logging.INFO if isinstance(ending.error, Cancelled) else logging.WARNING
            logger.log(level, "Aborted after %d tokens: %s", tokens, ending.error)
        else:
            cause = f", closed for {ending.closure.cause}" if ending.closure else ""
            logger.debug(
                "Ended as %s%s: %d tokens in %.2f s", ending.reason, cause, tokens, now - choice.arrived
            )


def _charged(entry: CacheEntry, work: Callable[[], list[Event]], tokens: int) -> list[Event]:
    if entry.compiled.grammar is None:
        return work()
    started = time.thread_time()
    events = work()
    entry.charge(time.thread_time() - started, tokens)
    return events
