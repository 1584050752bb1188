"""The parent's side of the embedded engine: it starts the child, routes its reports, and replaces it."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from wholeturn.core.errors import EngineUnavailable, SetupError, WholeturnError
from wholeturn.core.job import ImageFile, Job, Step, TokenScore
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.engines import EngineInfo, EngineStatus
from wholeturn.engines.backoff import Backoff
from wholeturn.engines.local import messages
from wholeturn.engines.local.messages import Abort, Add, Counters, Expand, Load, Report, Update
from wholeturn.engines.local.options import LocalOptions

logger = logging.getLogger(__name__)

_MIN_RESTART_TIMEOUT_S = 120.0
# By default an idle OpenMP thread spins for milliseconds, on a core that the server or its sibling needs.
_DEFAULT_ENVIRONMENT = {"GOMP_SPINCOUNT": "1000"}


class _Child:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process = process
        self.reader = reader
        self._writer = writer

    @classmethod
    async def spawn(cls) -> "_Child":
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "wholeturn.engines.local", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=2,  # the parent's stdout may be its answer
                env=_DEFAULT_ENVIRONMENT
                | os.environ
                | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which drains first
            )
        return cls(process, reader, writer)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.frame(message))

    def kill(self) -> None:
        if self.process.returncode is None:
            # Not `process.kill()`: it reaps a child that has just died, and asyncio then loses the status.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGKILL)
        self._writer.transport.abort()

    async def reap(self) -> str:
        """Make sure that it is gone, and say how it went."""
        self.kill()
        status = await self.process.wait()
        return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"


class _Mailbox:
    """One job's news. Steps that a slow reader has not taken yet merge into one."""

    def __init__(self) -> None:
        self.arrived = asyncio.Event()
        self.done = False
        self.error: WholeturnError | None = None
        self._tokens: list[int] = []
        self._scores: list[TokenScore] = []
        self._overruled: list[tuple[int, int]] = []
        self._cached_tokens = 0

    def put(self, update: Update) -> None:
        if update.step:
            self._tokens += update.step.tokens
            self._scores += update.step.scores or ()
            self._overruled += update.step.overruled
            self._cached_tokens = update.step.cached_tokens
        self.done, self.error = update.done, update.error
        self.arrived.set()

    def take(self) -> Step:
        step = Step(
            tuple(self._tokens), tuple(self._scores) or None, self._cached_tokens, tuple(self._overruled)
        )
        self._tokens, self._scores, self._overruled = [], [], []
        self.arrived.clear()
        return step


class LocalEngine:
    """Runs a transformers model in a child process, and restarts it when it dies.

    `vocabulary` may be a function of no arguments, which `start` calls on a thread. The weights can so be
    loading, by `preload`, before there is a tokenizer.
    """

    def __init__(
        self,
        source: ModelSource,
        vocabulary: Vocabulary | Callable[[], Vocabulary],
        options: LocalOptions,
        limits: Limits,
    ) -> None:
        self._load = Load(source, options, limits, logger.getEffectiveLevel())
        self._vocabulary = vocabulary
        self._child: _Child | None = None  # only while it can generate
        self._preloading: _Child | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._mailboxes: dict[int, _Mailbox] = {}
        self._keys = itertools.count()
        self._report = Report([], 0, 0.0, Counters())
        self._restarts = 0

    async def preload(self) -> None:
        """Have the weights begin to load, and return at once. `start` or `stop` must follow."""
        self._preloading = await self._spawn()

    async def start(self) -> EngineInfo:
        started_s = time.monotonic()
        self._child, max_model_len = await self._launch()
        # A restart must serve the context that callers were promised, whatever memory is free by then.
        options = dataclasses.replace(self._load.options, max_model_len=max_model_len)
        self._load = dataclasses.replace(self._load, options=options)
        restart_timeout_s = max(_MIN_RESTART_TIMEOUT_S, 4 * (time.monotonic() - started_s))
        self._supervisor = asyncio.create_task(self._supervise(self._child, restart_timeout_s))
        return EngineInfo(max_model_len, options.max_num_seqs, fields=frozenset({"cache_salt", "priority"}))

    async def stop(self) -> None:
        child, self._preloading = self._child or self._preloading, None
        self._fail_all("the engine is shutting down")
        if supervisor := self._supervisor:
            self._supervisor = None
            supervisor.cancel()
            await asyncio.wait([supervisor])
        if child:
            await child.reap()

    def restart(self) -> None:
        if child := self._child:
            self._fail_all("the engine stalled, and is restarting")
            child.kill()

    def status(self) -> EngineStatus:
        jobs = max(self._report.jobs, len(self._mailboxes))
        return EngineStatus(self._child is not None, jobs, self._report.kv_usage, self._restarts)

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        return self._steps(Add(next(self._keys), job))

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        async with contextlib.aclosing(self._steps(Expand(next(self._keys), image))) as steps:
            return tuple([token async for step in steps for token in step.tokens])

    async def _steps(self, order: Add | Expand) -> AsyncGenerator[Step, None]:
        if (child := self._child) is None:
            raise EngineUnavailable(
                "the engine is restarting" if self._supervisor else "the engine is stopped"
            )
        key, mailbox = order.key, _Mailbox()
        child.send(order)
        self._mailboxes[key] = mailbox
        try:
            while True:
                await mailbox.arrived.wait()
                done, step = mailbox.done, mailbox.take()
                if step.tokens or not done:
                    yield step
                if done:
                    break
            if mailbox.error:
                raise mailbox.error
        finally:
            if self._mailboxes.pop(key, None):
                child.send(Abort(key))

    async def metrics(self) -> str:
        return generate_latest(_Metrics(self._load.source.model, self._report)).decode()

    async def _spawn(self) -> _Child:
        child = await _Child.spawn()
        child.send(self._load)
        return child

    async def _launch(self) -> tuple[_Child, int]:
        child, self._preloading = self._preloading or await self._spawn(), None
        try:
            if callable(self._vocabulary):
                self._vocabulary = await asyncio.to_thread(self._vocabulary)
            child.send(self._vocabulary)
            try:
                answer = await messages.receive(child.reader)
            except (EOFError, OSError):
                raise SetupError(
                    f"the engine's process ended while loading the model ({await child.reap()}); "
                    "its own messages are above, and being killed usually means too little memory"
                ) from None
            if isinstance(answer, SetupError):
                raise answer
        except BaseException:
            await child.reap()
            raise
        return child, answer

    async def _supervise(self, child: _Child, restart_timeout_s: float) -> None:
        backoff = Backoff()
        while True:
            started_s = time.monotonic()
            try:
                while True:
                    report = await messages.receive(child.reader)
                    if self._child is child:
                        self._deliver(report)
            except (EOFError, OSError):
                self._fail_all("the engine died, and is restarting")
            finally:
                cause = await child.reap()
            logger.error("the engine's process ended (%s); restarting it", cause)
            delay_s = backoff.delay_s(time.monotonic() - started_s)
            while self._child is None:
                await asyncio.sleep(delay_s)
                try:
                    async with asyncio.timeout(restart_timeout_s):
                        self._child, _ = await self._launch()
                except (SetupError, OSError) as error:
                    delay_s = backoff.delay_s(0)
                    logger.error("the engine did not restart (%r); trying again in %g s", error, delay_s)
            child = self._child
            self._restarts += 1

    def _deliver(self, report: Report) -> None:
        self._report = report
        for update in report.updates:
            if mailbox := self._mailboxes.get(update.key):
                mailbox.put(update)
                if update.done:
                    del self._mailboxes[update.key]
        if report.heartbeat:
            for mailbox in self._mailboxes.values():
                mailbox.arrived.set()

    def _fail_all(self, reason: str) -> None:
        self._child = None
        updates = [Update(key, None, done=True, error=EngineUnavailable(reason)) for key in self._mailboxes]
        self._deliver(Report(updates, 0, 0.0, self._report.counters))


@dataclasses.dataclass(frozen=True, slots=True)
class _Metrics:
    model: str
    report: Report

    def collect(self) -> Iterator[Metric]:
        names, values = ["model_name", "engine"], [self.model, "0"]
        usage = GaugeMetricFamily("vllm:kv_cache_usage_perc", "Share of the KV cache in use.", labels=names)
        usage.add_metric(values, self.report.kv_usage)
        yield usage
        for field in dataclasses.fields(Counters):
            counter = CounterMetricFamily(f"vllm:{field.name}", field.metadata["help"], labels=names)
            counter.add_metric(values, getattr(self.report.counters, field.name))
            yield counter
