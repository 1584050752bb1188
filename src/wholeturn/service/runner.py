"""Runs turns against the engine, under their deadlines. This is where a fault becomes a terminal event."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from wholeturn.core.errors import (
    Cancelled,
    EngineStalled,
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    TooSlow,
    WholeturnError,
)
from wholeturn.core.events import Event, Failed, Finished
from wholeturn.core.limits import Limits
from wholeturn.engines import Engine
from wholeturn.grammar.guide import Compiler
from wholeturn.service.contracts import Contracts, Entry
from wholeturn.service.metrics import Metrics
from wholeturn.service.reply import Reply
from wholeturn.turn.plan import Plan
from wholeturn.turn.turn import Turn

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
Offload = Callable[[Callable[[], Any]], Awaitable[Any]]


@dataclass(eq=False, slots=True)
class Choice:
    plan: Plan
    entry: Entry
    reply: Reply
    index: int
    nonce: str
    arrived: float
    turn: Turn | None = None
    ended: bool = False
    first_token: float | None = None
    heard: float = 0.0  # when its job began, or last gave a step
    job_started: bool = False
    alarm: asyncio.Timeout | None = None  # set while it waits for the engine
    error: WholeturnError | None = None  # why it was interrupted


class Runner:
    def __init__(
        self,
        engine: Engine,
        capacity: int,
        compiler: Compiler,
        contracts: Contracts,
        limits: Limits,
        metrics: Metrics,
        offload: Offload,
    ) -> None:
        self.choices: dict[Choice, asyncio.Task[None]] = {}
        self.running = 0
        self._engine = engine
        self._places = asyncio.Semaphore(capacity)
        self._compiler = compiler
        self._contracts = contracts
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
        limits = self._limits
        while True:
            await asyncio.sleep(min(limits.stall_timeout_s / 4, 1.0))
            now = self._now()
            all_silent = now - self._engine_heard > limits.stall_timeout_s
            stalled = [
                choice
                for choice in self.choices
                # Until its first step, a job may be waiting its turn inside a busy engine.
                if choice.alarm
                and now - choice.heard
                > limits.stall_timeout_s + (0 if choice.job_started or all_silent else limits.queue_timeout_s)
            ]
            for choice in stalled:
                silence = f"The engine was silent for over {limits.stall_timeout_s:g} s (--stall-timeout-s)"
                self.interrupt(choice, EngineStalled(silence))
            if stalled and all_silent:
                logger.error("The engine has stalled: restarting it")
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
        try:
            self._metrics.queue_time.observe(self._now() - queued)
            turn = choice.turn = await self._new_turn(choice)
            self._emit(choice, await self._work(choice, turn.begin))
            while not turn.done:
                await self._run_job(choice, turn)
            self._contracts.clear_of_blame(choice.entry)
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

        if plan.rules.grammar is None or self._compiler.is_compiled(plan.rules.grammar):
            return build()
        return await self._off_loop(build, 2 * self._limits.prepare_timeout_s)

    async def _run_job(self, choice: Choice, turn: Turn) -> None:
        status = self._engine.status()
        deadline = choice.arrived + self._limits.request_timeout_s
        choice.heard, choice.job_started = self._now(), False
        try:
            async with aclosing(self._engine.generate(turn.next_job())) as steps:
                while turn.listening:
                    try:
                        async with asyncio.timeout_at(deadline) as choice.alarm:
                            step = await anext(steps, None)
                    finally:
                        choice.alarm = None
                    if step is None:
                        raise GenerationFault("the engine ended the job before the turn had ended")
                    self._heard_from(choice, len(step.tokens))
                    self._emit(choice, await self._work(choice, partial(turn.feed, step), len(step.tokens)))
                    if turn.listening and choice.heard >= deadline:
                        raise TimeoutError
        except TimeoutError:
            self._emit(choice, await self._work(choice, turn.expire))
        except GenerationFault as fault:
            logger.warning("Generation fault: %s", fault)
            self._emit(choice, turn.recover(fault))
        except EngineUnavailable:
            if status.healthy:
                self._contracts.blame(choice.entry, status.restarts)
            raise

    def _heard_from(self, choice: Choice, tokens: int) -> None:
        now = self._engine_heard = self._now()
        if tokens and choice.first_token is None:
            choice.first_token = now
            self._metrics.first_token.observe(now - choice.arrived)
        elif tokens:
            self._metrics.between_tokens.observe(now - choice.heard)
        self._metrics.generation_tokens.inc(tokens)
        choice.heard, choice.job_started = now, True

    async def _work(self, choice: Choice, work: Callable[[], list[Event]], tokens: int = 0) -> list[Event]:
        """Most of a turn's work takes microseconds. A constraint that has been slow gets a thread."""

        def charged() -> list[Event]:
            started = time.thread_time()
            events = work()
            choice.entry.charge(time.thread_time() - started, tokens)
            return events

        if choice.entry.contract.grammar is None:
            return work()
        return await self._off_loop(charged, self._limits.step_timeout_s) if choice.entry.slow else charged()

    async def _off_loop(self, work: Callable[[], _Result], timeout_s: float) -> _Result:
        try:
            async with asyncio.timeout(timeout_s):
                result: _Result = await self._offload(work)
                return result
        except TimeoutError:
            raise TooSlow(f"Checking the output took over {timeout_s:g} s: simplify the constraint") from None

    def _emit(self, choice: Choice, events: list[Event]) -> None:
        for event in events:
            choice.reply.put(choice.index, event)
            if isinstance(event, Finished | Failed):
                choice.ended = True
                self._account(choice, event)

    def _settle(self, choice: Choice) -> None:
        """However the task ended, the choice has its one terminal event after this."""
        task = self.choices.pop(choice)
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
        self._metrics.count_ending(ending, len(choice.plan.prompt.tokens), choice.turn)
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
