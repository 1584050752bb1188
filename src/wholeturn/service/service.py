"""The one way in, for the wire formats and the library alike."""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Self

from wholeturn.core.errors import (
    CrashesEngine,
    EngineUnavailable,
    Overloaded,
    RequestError,
    UnknownModel,
    WholeturnError,
)
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, OnLimit, Request
from wholeturn.core.tenancy import TENANT, in_tenant_thread
from wholeturn.engines import Engine, EngineSource
from wholeturn.engines.threads import Offload
from wholeturn.grammar.guide import Compiler
from wholeturn.model.loading import Model
from wholeturn.planning.check import CheckReport
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.planning.schema_prompt import add_schema_to_prompt
from wholeturn.planning.truncation import truncated
from wholeturn.service.admission import Ticket
from wholeturn.service.choice import Choice, Submission
from wholeturn.service.clock import loop_time
from wholeturn.service.constraint_cache import CacheEntry, ConstraintCache
from wholeturn.service.control import Control
from wholeturn.service.exposition import BEAT_S, Load, MetricsHub, Report
from wholeturn.service.image_processor import ImageProcessor
from wholeturn.service.metrics import Metrics
from wholeturn.service.pool import Pool
from wholeturn.service.quarantine import Fingerprint
from wholeturn.service.refusals import check_prompt_logprobs, check_request, check_token_ids
from wholeturn.service.reply import Reply
from wholeturn.service.routing import Lineage
from wholeturn.service.runner import Runner
from wholeturn.service.shared_state import SharedState
from wholeturn.service.tasks import CheckTask, RenderTask, WorkerLost, Workers
from wholeturn.service.telemetry import Telemetry
from wholeturn.service.watchdog import watch_engines
from wholeturn.service.workers import WorkerPool

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Admitted:
    ticket: Ticket
    unlaunched: int  # choices; those that have been launched leave the queue by themselves


class Service:
    """Admits requests, prepares them, and runs their turns on one engine or several.

    Processes, threads and randomness can be passed in, and time is the event loop's, so a simulation runs
    this very code.
    """

    def __init__(
        self,
        model: Model,
        engine: Engine | EngineSource,
        names: Sequence[str],
        limits: Limits = Limits(),  # noqa: B008
        on_limit: OnLimit = "report",
        *,
        policy: Policy = Policy(),  # noqa: B008
        media: MediaOptions = MediaOptions(),  # noqa: B008
        state: SharedState | None = None,
        traces_endpoint: str | None = None,
        workers: Workers | None = None,
        compiler: Compiler | None = None,
        offload: Offload = in_tenant_thread,
        new_nonce: Callable[[], str] = lambda: uuid.uuid4().hex,
    ) -> None:
        self.model = model
        self.engine = engine
        self.limits = limits
        self._names = tuple(names)
        self._on_limit = on_limit
        self._policy = policy
        self._workers = workers or WorkerPool(model, limits)
        self._compiler = compiler
        self._offload = offload
        self._new_nonce = new_nonce
        self._state = state or SharedState.here(limits)
        self._metrics = Metrics(self._names[0])
        self._constraints = ConstraintCache(self._workers, limits, self._metrics)
        self._pool = Pool(engine, limits, self._resize)
        self.control = Control(self._pool)
        self._images = ImageProcessor(self._pool, self._workers, media, limits)
        self._telemetry = Telemetry(traces_endpoint)
        self._runner: Runner | None = None
        self._background: list[asyncio.Task[NoReturn]] = []
        self._numbers = itertools.count()
        self._preparing = 0
        self._ready = self._open = False

    @property
    def names(self) -> tuple[str, ...]:
        return self._names + self.control.adapters

    @property
    def max_model_len(self) -> int:
        return self._pool.info.max_model_len

    @property
    def capacity(self) -> int:
        return self._pool.info.capacity

    @property
    def healthy(self) -> bool:
        return self._ready and self._pool.healthy and self._state.reachable()

    @property
    def open_choices(self) -> int:
        return self._preparing + (len(self._runner.choices) if self._runner else 0)

    async def start(self) -> None:
        starting = [
            asyncio.ensure_future(self._pool.start()),
            compiler := asyncio.ensure_future(self._offload(self._make_compiler)),
            asyncio.ensure_future(self._workers.start()),
        ]
        try:
            await asyncio.gather(*starting)
        except BaseException:
            for task in starting:
                task.cancel()
            await asyncio.wait(starting)
            await self.stop()
            raise
        state, limits = self._state, self.limits
        runner = self._runner = Runner(
            self._pool, compiler.result(), self._constraints, state, limits, self._metrics, self._offload
        )
        loops = [
            watch_engines(self._pool, runner.choices, limits),
            runner.recall(),
            self.control.keep_adapters(),
        ]
        if state.hub:
            loops.append(self._send_reports(state.hub))
        self._background = [*map(asyncio.create_task, loops)]
        self._ready = self._open = True

    def turn_unready(self) -> None:
        """Have load balancers send no more requests. Those that come all the same are served."""
        self._ready = False

    async def end_requests(self) -> None:
        """Take no new requests, and end the open ones with an error."""
        self._ready = self._open = False
        if self._runner and (open_choices := dict(self._runner.choices)):
            for choice in open_choices:
                self._runner.interrupt(choice, EngineUnavailable("The server is shutting down"))
            await asyncio.wait(open_choices.values())

    async def stop(self) -> None:
        await self.end_requests()
        self._runner = None
        for task in self._background:
            task.cancel()
        await asyncio.gather(self._pool.stop(), self._workers.stop(), self._offload(self._telemetry.close))

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def submit(self, request: Request) -> Reply:
        """Admit a request, or raise the reason why not before anything has been sent."""
        arrived = loop_time()
        await self._check(request)
        if not self._open:
            raise EngineUnavailable("The server is shutting down")
        if not self._pool.expected:
            raise EngineUnavailable(
                "The engine is down, and is not expected back in time (--queue-timeout-s)"
            )
        async with self._admitted(request, request.n) as admitted:
            plan, entry = await self._plan(request)
            fingerprint = Fingerprint.of(plan, entry.spec)
            if subject := await self._state.quarantine.refusal(fingerprint):
                raise CrashesEngine.of(subject)
            return self._launch(plan, entry, admitted, fingerprint, arrived)

    async def _plan(self, request: Request) -> tuple[Plan, CacheEntry]:
        policy = replace(self._policy, **request.policy)
        entry, prompt = await self._prepare(request, policy)
        prompt = truncated(prompt, request, self.max_model_len)
        check_prompt_logprobs(request, prompt, self._pool.info, self.limits)
        adapter = None if request.model in self._names else request.model
        on_limit = request.on_limit or self._on_limit
        plan = Plan(
            request, self.model, entry.compiled, prompt, self.max_model_len, on_limit, adapter, policy
        )
        plan.check_budget()
        return plan, entry

    def _launch(
        self, plan: Plan, entry: CacheEntry, admitted: _Admitted, fingerprint: Fingerprint, arrived: float
    ) -> Reply:
        if self._runner is None:
            raise EngineUnavailable("The server is shutting down")
        request, prompt, now = plan.request, plan.prompt, loop_time()
        self._metrics.preparation.observe(now - arrived)
        self._metrics.prompt_tokens.inc(prompt.length)

        warnings = prompt.warnings + tuple(
            f"The tool {name!r} was left out: {reason}" for name, reason in entry.compiled.left_out
        )
        reply = Reply(request.model or self._names[0], prompt.length, request.n, warnings, (prompt.tokens,))
        lineage, span = Lineage.of(request), self._telemetry.begin(request.trace_context, now - arrived)
        submission = Submission(
            plan, entry, reply, admitted.ticket, fingerprint, lineage, span, arrived, now, self._prompt_of
        )
        for index in range(request.n):
            self._runner.launch(Choice(submission, index, self._new_nonce()))
            admitted.unlaunched -= 1
        return reply

    async def tokenize(self, request: Request) -> tuple[int, ...]:
        await self._check(request)
        async with self._admitted(request, 1):
            return (await self._prepare(request, replace(self._policy, **request.policy)))[1].tokens

    async def examine(self, request: Request) -> CheckReport:
        """What `wholeturn check` says of a chat request. It refuses whatever `submit` would."""
        assert isinstance(request.prompt, Chat)
        await self._check(request)
        async with self._admitted(request, 1):
            await self._plan(request)
            try:
                return await self._workers.do(CheckTask(request, len(request.prompt.tools)), request.tenant)
            except WorkerLost as lost:
                return CheckReport(error=f"It is too complex to describe: {lost}")

    async def require_model(self, name: str | None) -> None:
        if name and name not in self.names:
            await self.control.list_adapters()
        if name and name not in self.names:
            served = ", ".join(self.names)
            raise UnknownModel(f"The model {name[:200]!r} does not exist. This server has: {served}", "model")

    def detokenize(self, tokens: Sequence[int]) -> str:
        vocabulary = self.model.vocabulary
        check_token_ids("tokens", tuple(tokens), len(vocabulary.token_bytes))
        text = vocabulary.spell(tokens).decode(errors="replace")
        return text.removeprefix(" ") if vocabulary.adds_leading_space else text

    def token_strings(self, tokens: Sequence[int]) -> list[str]:
        return [
            self.model.vocabulary.token_bytes[token].decode(errors="backslashreplace") for token in tokens
        ]

    async def metrics(self) -> str:
        of_engines, report = await asyncio.gather(self._pool.metrics(), self._whole_report())
        return self._metrics.render(report, list(self._pool.members.values()), of_engines)

    async def total_choices(self) -> int:
        """The open choices of all front ends."""
        return sum((await self._whole_report()).load) if self._state.hub else self.open_choices

    def count_http(self, route: str, method: str, status: int) -> None:
        self._metrics.http.labels(route, method, f"{status // 100}xx").inc()

    def _make_compiler(self) -> Compiler:
        vocabulary, entries = self.model.vocabulary, self.limits.grammar_cache_entries
        return self._compiler or Compiler(vocabulary, entries, makes_masks=False)  # the engine has its own

    async def _check(self, request: Request) -> None:
        await self.require_model(request.model)
        check_request(request, len(self.model.vocabulary.token_bytes), self._pool.info, self.limits)

    @contextlib.asynccontextmanager
    async def _admitted(self, request: Request, choices: int) -> AsyncIterator[_Admitted]:
        """Hold places in the queue while a request is prepared."""
        TENANT.set(request.tenant)  # the tasks and threads of its turns inherit this
        name = request.batch or str(next(self._numbers))
        admitted = _Admitted(Ticket(request.tenant, self._state.front_end, name), choices)
        self._preparing += choices
        try:
            try:
                await self._state.admission.enter(admitted.ticket, choices)
            except Overloaded:
                admitted.unlaunched = 0
                raise
            yield admitted
        except RecursionError:
            raise RequestError("The request is nested too deeply to be prepared") from None
        finally:
            self._preparing -= choices
            if admitted.unlaunched:
                self._state.admission.leave(admitted.ticket, admitted.unlaunched)

    def _resize(self) -> None:
        self._state.admission.resize(self._pool.info.capacity, len(self._pool.members), self._pool.info.fair)

    def _report(self) -> Report:
        load = self._runner.load() if self._runner else Load()
        return Report(self._metrics.counts(), load._replace(preparing=self._preparing))

    async def _whole_report(self) -> Report:
        return await self._state.hub.gather() if self._state.hub else self._report()

    async def _send_reports(self, hub: MetricsHub) -> NoReturn:
        while True:
            try:
                await hub.beat(self._state.front_end, self._report())
            except EngineUnavailable:
                await asyncio.sleep(BEAT_S)

    async def _prepare(self, request: Request, policy: Policy) -> tuple[CacheEntry, Prompt]:
        entry = await self._constraints.for_request(request, policy.json_layout)
        left_out = {name for name, _ in entry.compiled.left_out}
        request, placeholder = add_schema_to_prompt(request, policy), self.model.image_placeholder
        chat = request.prompt
        if placeholder is None or not (isinstance(chat, Chat) and any(m.images for m in chat.messages)):
            return entry, await self._render(request, left_out)
        prepared_images = await self._images.prepare(chat, request.tenant)
        return entry, prepared_images.expand(
            await self._render(replace(request, prompt=prepared_images.chat), left_out), placeholder
        )

    async def _prompt_of(self, request: Request) -> Prompt | None:
        """None if it cannot be made. The turn that wants it then goes on with the prompt that it has."""
        try:
            return (await self._prepare(request, replace(self._policy, **request.policy)))[1]
        except WholeturnError as error:
            logger.warning("The model could not be told why a value did not fit: %s", error)
            return None

    async def _render(self, request: Request, left_out: set[str]) -> Prompt:
        source, param = request.prompt, "prompt"
        if isinstance(source, Chat):
            source, param = (
                replace(source, tools=tuple(t for t in source.tools if t.name not in left_out)),
                "messages",
            )
        try:
            needed = Request(request.id, source, stopping=request.stopping, tenant=request.tenant)
            return await self._workers.do(RenderTask(needed), request.tenant)
        except WorkerLost as error:
            self._metrics.preparation_kills.inc()
            raise WorkerLost(f"The prompt could not be made: {error}. Shorten it", param) from None
