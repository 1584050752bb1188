"""The one way in, for the wire formats and the library alike."""

import asyncio
import contextlib
import logging
import os
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Self

from wholeturn.core.errors import EngineUnavailable, Overloaded, RequestError, UnknownModel
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, OnLimit, Request
from wholeturn.engines import Engine, EngineInfo
from wholeturn.engines.threads import Offload
from wholeturn.grammar.guide import Compiler
from wholeturn.model.loading import Model
from wholeturn.planning.check import CheckReport
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.planning.schema_prompt import add_schema_to_prompt
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.planning.truncation import truncated
from wholeturn.service.checks import check_prompt_logprobs, check_request, check_token_ids
from wholeturn.service.constraint_cache import CacheEntry, ConstraintCache
from wholeturn.service.image_processor import ImageProcessor
from wholeturn.service.metrics import Metrics
from wholeturn.service.quarantine import Fingerprint, fingerprints_of
from wholeturn.service.reply import Reply
from wholeturn.service.runner import Choice, Runner
from wholeturn.service.shared_state import Load, SharedState
from wholeturn.service.tasks import CheckTask, RenderTask, WorkerLost, Workers
from wholeturn.service.workers import WorkerPool

logger = logging.getLogger(__name__)


class Service:
    """Admits requests, prepares them, and runs their turns on an engine.

    Processes, threads and randomness can be passed in, and time is the event loop's, so a simulation runs
    this very code.
    """

    def __init__(
        self,
        model: Model,
        engine: Engine,
        names: Sequence[str],
        limits: Limits = Limits(),  # noqa: B008
        on_limit: OnLimit = "report",
        *,
        policy: Policy = Policy(),  # noqa: B008
        media: MediaOptions = MediaOptions(),  # noqa: B008
        state: SharedState | None = None,
        metrics: Metrics | None = None,
        workers: Workers | None = None,
        compiler: Compiler | None = None,
        offload: Offload = asyncio.to_thread,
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
        self._state = state or SharedState(limits)
        self._metrics = metrics or Metrics(self._names[0])
        self._constraints = ConstraintCache(self._workers, limits, self._metrics)
        self._images = ImageProcessor(engine, self._workers, media, limits)
        self._info = EngineInfo(0, 0)
        self._runner: Runner | None = None
        self._watchdog: asyncio.Task[None] | None = None
        self._preparing = 0
        self._draining = False

    @property
    def names(self) -> tuple[str, ...]:
        return self._names + self._info.adapters

    @property
    def max_model_len(self) -> int:
        return self._info.max_model_len

    @property
    def capacity(self) -> int:
        return self._info.capacity

    @property
    def healthy(self) -> bool:
        return self._runner is not None and not self._draining and self.engine.status().healthy

    @property
    def open_choices(self) -> int:
        return sum(self._load())

    async def start(self) -> None:
        starting = [
            engine := asyncio.ensure_future(self.engine.start()),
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
        self._info = engine.result()
        self._runner = Runner(
            self.engine,
            self._info.capacity,
            compiler.result(),
            self._state,
            self.limits,
            self._metrics,
            self._offload,
            self._report_load,
        )
        self._watchdog = asyncio.create_task(self._runner.watch())

    async def drain(self) -> None:
        """Take no new requests, and give the open ones time to finish."""
        self._draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.limits.drain_timeout_s):
                while self.open_choices:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        await self._end_open_choices()

    async def stop(self) -> None:
        self._draining = True
        await self._end_open_choices()
        self._runner = None
        if self._watchdog:
            self._watchdog.cancel()
        await asyncio.gather(self.engine.stop(), self._workers.stop())

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def submit(self, request: Request) -> Reply:
        """Admit a request, or raise the reason why not before anything has been sent."""
        arrived = asyncio.get_running_loop().time()
        self._check(request)
        if not self.healthy:
            raise EngineUnavailable(
                "The server is shutting down" if self._draining else "The engine is restarting"
            )
        async with self._admitted(request.n):
            plan, entry = await self._plan(request)
            fingerprints = fingerprints_of(plan, entry.param, entry.key)
            await self._refuse_suspects(fingerprints)
            return self._launch(plan, entry, fingerprints, arrived)

    async def _plan(self, request: Request) -> tuple[Plan, CacheEntry]:
        policy = replace(self._policy, **request.policy)
        entry, prompt = await self._prepare(request, policy)
        prompt = truncated(prompt, request, self.max_model_len)
        check_prompt_logprobs(request, prompt, self._info, self.limits)
        adapter = request.model if request.model in self._info.adapters else None
        on_limit = request.on_limit or self._on_limit
        plan = Plan(
            request, self.model, entry.compiled, prompt, self.max_model_len, on_limit, adapter, policy
        )
        plan.check_budget()
        return plan, entry

    def _launch(
        self, plan: Plan, entry: CacheEntry, fingerprints: tuple[Fingerprint, ...], arrived: float
    ) -> Reply:
        if self._runner is None:
            raise EngineUnavailable("The server is shutting down")
        request, prompt = plan.request, plan.prompt
        self._metrics.preparation.observe(asyncio.get_running_loop().time() - arrived)
        self._metrics.prompt_tokens.inc(prompt.length)

        warnings = prompt.warnings + tuple(
            f"The tool {name!r} was left out: {reason}" for name, reason in entry.compiled.left_out
        )
        reply = Reply(request.model or self._names[0], prompt.length, request.n, warnings)
        reply.prompts = (prompt.tokens,)
        for index in range(request.n):
            self._runner.launch(Choice(plan, entry, fingerprints, reply, index, self._new_nonce(), arrived))
        return reply

    async def tokenize(self, request: Request) -> tuple[int, ...]:
        self._check(request)
        async with self._admitted(1):
            return (await self._prepare(request, replace(self._policy, **request.policy)))[1].tokens

    async def examine(self, request: Request) -> CheckReport:
        """What `wholeturn check` says of a chat request. It refuses whatever `submit` would."""
        assert isinstance(request.prompt, Chat)
        self._check(request)
        async with self._admitted(1):
            await self._plan(request)
            try:
                return await self._workers.do(CheckTask(request, len(request.prompt.tools)))
            except WorkerLost as lost:
                return CheckReport(error=f"It is too complex to describe: {lost}")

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
        of_engine = await self.engine.metrics()
        self._report_load()
        return self._metrics.render(await self._state.total(), self.engine.status(), of_engine)

    def count_http(self, route: str, method: str, status: int) -> None:
        self._metrics.http.labels(route, method, f"{status // 100}xx").inc()

    def _make_compiler(self) -> Compiler:
        return self._compiler or Compiler(self.model.vocabulary, self.limits.grammar_cache_entries)

    def _check(self, request: Request) -> None:
        if request.model and request.model not in self.names:
            served = ", ".join(self.names)
            raise UnknownModel(
                f"The model {request.model[:200]!r} does not exist. This server has: {served}", "model"
            )
        check_request(request, len(self.model.vocabulary.token_bytes), self._info, self.limits)

    @contextlib.asynccontextmanager
    async def _admitted(self, choices: int) -> AsyncIterator[None]:
        """Hold places in the queue while a request is prepared."""
        self._preparing += choices
        try:
            self._report_load()
            if sum(await self._state.total()) > self._info.capacity + self.limits.max_queue:
                raise Overloaded(
                    f"The queue is full, at {self.limits.max_queue} (--max-queue): try again shortly"
                )
            yield
        except RecursionError:
            raise RequestError("The request is nested too deeply to be prepared") from None
        finally:
            self._preparing -= choices
            self._report_load()

    def _load(self) -> Load:
        if self._runner is None:
            return Load(self._preparing)
        return Load(self._preparing, len(self._runner.choices) - self._runner.running, self._runner.running)

    def _report_load(self) -> None:
        self._state.report(os.getpid(), self._load())

    async def _refuse_suspects(self, fingerprints: tuple[Fingerprint, ...]) -> None:
        if fingerprint := await self._state.quarantined(fingerprints):
            subject = f"This {fingerprint.param}" if fingerprint.param else "This request"
            raise RequestError(
                f"{subject} is refused: it was in use each of the last {self.limits.max_crashes} times "
                "that the engine crashed (--max-crashes)",
                fingerprint.param,
            )

    async def _prepare(self, request: Request, policy: Policy) -> tuple[CacheEntry, Prompt]:
        entry = await self._constraints.get(ConstraintSpec.of(request, policy.json_layout))
        left_out = {name for name, _ in entry.compiled.left_out}
        request, placeholder = add_schema_to_prompt(request, policy), self.model.image_placeholder
        chat = request.prompt
        if placeholder is None or not (isinstance(chat, Chat) and any(m.images for m in chat.messages)):
            return entry, await self._render(request, left_out)
        prepared_images = await self._images.prepare(chat)
        return entry, prepared_images.expand(
            await self._render(replace(request, prompt=prepared_images.chat), left_out), placeholder
        )

    async def _render(self, request: Request, left_out: set[str]) -> Prompt:
        source, param = request.prompt, "prompt"
        if isinstance(source, Chat):
            source, param = (
                replace(source, tools=tuple(t for t in source.tools if t.name not in left_out)),
                "messages",
            )
        try:
            return await self._workers.do(RenderTask(Request(request.id, source, stopping=request.stopping)))
        except WorkerLost as error:
            self._metrics.preparation_kills.inc()
            raise WorkerLost(f"The prompt could not be made: {error}. Shorten it", param) from None

    async def _end_open_choices(self) -> None:
        if self._runner and (open_choices := dict(self._runner.choices)):
            for choice in open_choices:
                self._runner.interrupt(choice, EngineUnavailable("The server is shutting down"))
            await asyncio.wait(open_choices.values())
