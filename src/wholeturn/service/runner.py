"""Runs turns against the engines, under their deadlines. This is where a fault becomes a terminal event."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

from wholeturn.core.errors import (
    Cancelled,
    CrashesEngine,
    EngineStalled,
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    WholeturnError,
)
from wholeturn.core.events import Event, Failed, Finished
from wholeturn.core.job import Job, Step
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineBusy, Preempted, Repair
from wholeturn.engines.threads import Offload, in_thread
from wholeturn.grammar.guide import Compiler
from wholeturn.service.admission import STARTS_WITHIN_S
from wholeturn.service.choice import Choice
from wholeturn.service.clock import loop_time
from wholeturn.service.constraint_cache import CacheEntry, ConstraintCache
from wholeturn.service.exposition import Load
from wholeturn.service.failover import Failover
from wholeturn.service.fair_queue import FairQueue
from wholeturn.service.metrics import Metrics
from wholeturn.service.pool import Pool, PoolMember
from wholeturn.service.reporting import report_ending
from wholeturn.service.shared_state import SharedState
from wholeturn.service.suspects import Suspects
from wholeturn.service.tasks import time_limit_s
from wholeturn.service.tuning import Tuner
from wholeturn.service.watchdog import JobForgotten
from wholeturn.turn.turn import Turn

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_LONG_TURN_TOKENS = 1024  # a trace of so many takes about 10 ms to finish
_SLOW_THREADS = 2  # more would only take the GIL from the event loop, and the pool's threads from quick work


class _Recalled(Exception):
    """The job still waits inside its engine, and gives its place to a choice with a smaller share."""


class Runner:
    """Gives each choice a place in an engine, and is the only one that starts its jobs."""

    def __init__(
        self,
        pool: Pool,
        compiler: Compiler,
        constraints: ConstraintCache,
        state: SharedState,
        limits: Limits,
        metrics: Metrics,
        offload: Offload,
    ) -> None:
        self.choices: dict[Choice, asyncio.Task[None]] = {}
        self._suspects = Suspects(state.quarantine, limits)
        self._failover = Failover(pool, self._suspects, limits)
        self._tuner = Tuner(limits)
        self._compiler = compiler
        self._constraints = constraints
        self._state = state
        self._limits = limits
        self._metrics = metrics
        self._offload = offload
        self._slow_work = FairQueue(_SLOW_THREADS)

    def launch(self, choice: Choice) -> None:
        task = self.choices[choice] = asyncio.create_task(self._run(choice))
        # A callback, not `finally`: a task that is cancelled before its first step never runs at all.
        task.add_done_callback(lambda _: self._settle(choice))
        choice.submission.reply.on_close(task.cancel)

    def interrupt(self, choice: Choice, error: WholeturnError) -> None:
        choice.error = error
        self.choices[choice].cancel()

    def load(self) -> Load:
        def place(choice: Choice) -> str:
            if choice.first_token is None:
                return "starting" if choice.alarm else "queued"
            return "queued" if choice.stranded_at else "running"

        return Load(**Counter(map(place, self.choices)))

    async def recall(self) -> NoReturn:
        """Take back the jobs that stand in a needier one's way."""
        while True:
            await asyncio.sleep(STARTS_WITHIN_S / 2)
            if any(choice.alarm and choice.first_token is None for choice in self.choices):
                with suppress(EngineUnavailable):
                    nonces = await self._state.admission.to_recall()
                    for choice in self.choices:
                        if choice.nonce in nonces and choice.first_token is None:
                            choice.interrupt_job(_Recalled())

    async def _run(self, choice: Choice) -> None:
        plan, queue_timeout_s = choice.submission.plan, self._limits.queue_timeout_s
        while not choice.ended:
            async with aclosing(self._state.admission.place(choice.submission.ticket, choice.nonce)) as place:
                try:
                    async with asyncio.timeout_at(choice.submission.prepared + queue_timeout_s):
                        await anext(place)
                except TimeoutError:
                    raise Overloaded(
                        f"No place came free in {queue_timeout_s:g} s (--queue-timeout-s)"
                    ) from None
                if (turn := choice.turn) is None:
                    turn = choice.turn = await self._new_turn(choice)
                    self._emit(choice, await self._work(choice, turn.begin))
                with suppress(_Recalled):
                    while not turn.done:
                        await (self._add_tools if turn.to_compile else self._run_job)(choice, turn)
        if (
            choice.turn is not None
            and choice.turn.illegal_tokens > self._limits.max_faults
            and plan.rules.grammar
        ):
            self._compiler.forget(plan.rules.grammar)  # its lexer may be full, and then refuses good tokens

    async def _new_turn(self, choice: Choice) -> Turn:
        plan, seed = choice.submission.plan, choice.submission.plan.sampling.seed

        def build() -> Turn:
            own_seed = None if seed is None else seed + choice.index
            return Turn(plan, self._compiler, self._limits, own_seed, choice.nonce)

        self._tuner.begin(choice)
        if (grammar := plan.rules.grammar) and not self._compiler.is_compiled(grammar):
            async with choice.submission.entry.compiling:  # once, however many choices come together
                if not self._compiler.is_compiled(grammar):
                    limit_s = 2 * time_limit_s(len(plan.compiled.answer.tools), self._limits)
                    return await self._off_loop(choice, build, limit_s)
        return build()

    async def _add_tools(self, choice: Choice, turn: Turn) -> None:
        """The model has named a tool that its grammar had deferred."""
        submission = choice.submission
        entry = await self._constraints.with_tools(
            submission.entry.spec, turn.to_compile, submission.ticket.tenant
        )
        limit_s = 2 * time_limit_s(len(submission.entry.spec.tools), self._limits)
        self._emit(choice, await self._off_loop(choice, partial(turn.compiled, entry.compiled), limit_s))

    async def _run_job(self, choice: Choice, turn: Turn) -> None:
        """Run one job to its end. If the turn is not done by then, the next job resumes it."""
        submission, faults = choice.submission, turn.resumes["fault"]
        if turn.to_render:
            turn.rendered(await submission.render(turn.to_render))
        job = replace(turn.next_job(), tenant=submission.ticket.tenant, trace_context=submission.span.context)
        try:
            async with (
                asyncio.timeout_at(submission.arrived + self._limits.request_timeout_s) as alarm,
                self._failover.routed(choice, job) as (member, job),
            ):
                choice.began = choice.heard = loop_time()
                choice.job_started, choice.interruption = False, None
                job = self._tuner.tune(choice, job, member, on_trial=choice in self._suspects.open)
                async with aclosing(member.engine.generate(job)) as steps:
                    await self._listen(choice, turn, member, steps, alarm)
            if turn.listening and choice.repairs > self._limits.max_repairs:
                self._emit(choice, await self._work(choice, partial(turn.expire, "invalid_output")))
            elif turn.listening and len(turn) == len(job.generated):
                raise GenerationFault("the engine ended the job before the turn had ended")
        except Exception as error:
            await self._recover(choice, turn, job, (choice.routed and choice.interruption) or error)
        if choice.member and turn.resumes["fault"] > faults:  # a bad GPU gives NaNs and still looks healthy
            choice.faulty.add(choice.member)

    async def _recover(self, choice: Choice, turn: Turn, job: Job, error: Exception) -> None:
        """Return if the turn has ended or can go on, and raise if it must fail."""
        match error:
            case Preempted():
                logger.debug("The engine dropped the job to make room")
            case TimeoutError():
                self._emit(choice, await self._work(choice, turn.expire))
            case GenerationFault():
                logger.warning("Generation fault: %s", error)
                self._emit(choice, turn.recover(error))
            case JobForgotten() if choice.was_forgotten:
                raise EngineStalled(error.message)
            case JobForgotten():
                choice.was_forgotten = True
            case EngineUnavailable() | EngineStalled() | EngineBusy() if choice.routed and choice.member:
                if self._failover.lost(choice, job, error):
                    where = f" ({choice.member.name})" if choice.member.name else ""
                    logger.info("%s%s: the turn will go on from token %d", error, where, len(turn))
                    turn.moved(error.message)
                    choice.submission.moves += 1
                    self._metrics.moves.inc()
            case _:
                raise error

    async def _listen(
        self,
        choice: Choice,
        turn: Turn,
        member: PoolMember,
        steps: AsyncIterator[Step],
        alarm: asyncio.Timeout,
    ) -> None:
        """Every token passes through this loop, so it sets no timer of its own for a step."""
        entry, deadline = choice.submission.entry, choice.submission.arrived + self._limits.request_timeout_s
        choice.alarm = alarm
        try:
            async for step in steps:
                if choice.interruption or choice.heard >= deadline:  # steps come too fast for the alarm
                    raise TimeoutError
                self._heard_from(choice, member, step)
                if choice in self._suspects.open:
                    await self._suspects.try_step(choice, step)
                feed = partial(turn.feed, step)
                if _needs_thread(choice):  # a thread cannot be interrupted, so the deadline waits for it
                    alarm.reschedule(None)
                    choice.alarm = None
                    self._emit(choice, await self._work(choice, feed, len(step.tokens)))
                    choice.alarm = alarm
                    alarm.reschedule(deadline)
                elif events := _charged(entry, feed, len(step.tokens)):
                    self._emit(choice, events)
                if not turn.listening or choice.repairs > self._limits.max_repairs:
                    return
        finally:
            choice.alarm = None
            member.freed = loop_time()

    def _heard_from(self, choice: Choice, member: PoolMember, step: Step) -> None:
        now, tokens, metrics, submission = loop_time(), len(step.tokens), self._metrics, choice.submission
        if choice.first_token is None and tokens:
            choice.first_token, submission.first_token = now, submission.first_token or now
            self._state.admission.started(choice.nonce)
            metrics.first_token.observe(now - submission.arrived)
            # An engine does not say when a job left its queue. That was no later than when another left it.
            metrics.queue_time.observe(max(choice.heard, member.freed) - submission.prepared)
        elif tokens:
            metrics.between_tokens.observe(token_s := (now - choice.heard) / tokens)
            if choice.job_started:
                self._tuner.timed(token_s)
        if isinstance(step, Repair):
            self._tuner.slipped(choice)
            metrics.repairs.inc()
        metrics.generation_tokens.inc(tokens)
        member.heard = choice.heard = now
        choice.job_started, choice.stranded_at = True, None

    async def _work(self, choice: Choice, work: Callable[[], list[Event]], tokens: int = 0) -> list[Event]:
        charged = partial(_charged, choice.submission.entry, work, tokens)
        if _needs_thread(choice):
            return await self._off_loop(choice, charged, self._limits.step_timeout_s)
        return charged()

    async def _off_loop(self, choice: Choice, work: Callable[[], _Result], timeout_s: float) -> _Result:
        ticket = choice.submission.ticket
        async with self._slow_work.place(ticket.tenant, ticket) if _needs_thread(choice) else nullcontext():
            return await in_thread(work, timeout_s, "Checking the output", self._offload)

    def _emit(self, choice: Choice, events: list[Event]) -> None:
        for event in events:
            choice.submission.reply.put(choice.index, event)
            if isinstance(event, Finished | Failed):
                choice.ended = True
                self._account(choice, event)

    def _settle(self, choice: Choice) -> None:
        """However the task ended, the choice has its one terminal event after this."""
        task = self.choices.pop(choice)
        self._suspects.dismiss(choice)
        self._state.admission.leave(choice.submission.ticket, 1)
        error = choice.error or Cancelled("The caller left") if task.cancelled() else task.exception()
        if not isinstance(error, WholeturnError | None):
            logger.error("A fault of ours ended this request", exc_info=error)
        if isinstance(error, CrashesEngine) and not task.cancelled():
            for twin in self.choices:  # its other choices, and copies of it, would kill again
                if twin.submission.fingerprint == choice.submission.fingerprint:
                    self.interrupt(twin, error)
        if not choice.ended:
            if not isinstance(error, WholeturnError):
                error = WholeturnError("An internal error ended the request")
            self._emit(choice, [Failed(error, len(choice.turn) if choice.turn is not None else 0)])

    def _account(self, choice: Choice, ending: Finished | Failed) -> None:
        now, tokens, submission = loop_time(), ending.completion_tokens, choice.submission
        self._metrics.count_ending(ending, submission.plan.prompt.length, choice.turn)
        self._metrics.latency.observe(now - submission.arrived)
        if choice.first_token is not None and tokens > 1:
            self._metrics.token_time.observe((now - choice.first_token) / (tokens - 1))
        if isinstance(ending, Finished):
            self._tuner.finished(choice)
            self._state.quarantine.served(submission.fingerprint)
        submission.endings.append(ending)
        if len(submission.endings) == submission.reply.choices:
            report_ending(submission, now)


def _needs_thread(choice: Choice) -> bool:
    """Most of a turn's work takes microseconds, but not a slow constraint, or a long turn's report."""
    if choice.submission.entry.slow:
        return True
    if choice.turn is None or len(choice.turn) <= _LONG_TURN_TOKENS:
        return False
    extras = choice.submission.plan.request.extras
    return extras.trace or extras.confidence or extras.sources


def _charged(entry: CacheEntry, work: Callable[[], list[Event]], tokens: int) -> list[Event]:
    if entry.compiled.grammar is None:
        return work()
    started = time.thread_time()
    events = work()
    entry.charge(time.thread_time() - started, tokens)
    return events
