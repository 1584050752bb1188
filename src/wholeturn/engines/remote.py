"""An engine that is an HTTP server: one that we start and restart, or one that someone else runs."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from wholeturn.core.errors import (
    EngineUnavailable,
    GenerationFault,
    RequestError,
    SetupError,
    WholeturnError,
)
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.limits import Limits
from wholeturn.core.process import Backoff
from wholeturn.engines import (
    BAN,
    EngineAway,
    EngineBusy,
    EngineCrashed,
    EngineNotUp,
    EngineStatus,
    NoSuchRoute,
)
from wholeturn.engines.http import Launch, SharedUpstream, Upstream
from wholeturn.engines.http.checking import keeping_to_rules
from wholeturn.engines.http.client import Client, HandshakeContext
from wholeturn.engines.http.connection import UNREADABLE, Connection, Mismatch, ServerError
from wholeturn.engines.http.server_process import ServerProcess
from wholeturn.engines.llama.client import LlamaClient
from wholeturn.engines.sglang.client import SglangClient
from wholeturn.engines.supervised import ANSWER_TIMEOUT_S, SHUTTING_DOWN, Instance, SupervisedEngine
from wholeturn.engines.vllm.client import VllmClient
from wholeturn.grammar.guide import Compiler
from wholeturn.model.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_silent = logging.getLogger(f"{__name__}.shared")  # for a front end, whose supervisor logs the same events
_silent.disabled = True

_CLIENTS = (LlamaClient, SglangClient, VllmClient)  # the first that recognises a model card is taken
_TICK_S, _TICKS_PER_POLL, _IDLE_TICKS_PER_POLL = 0.5, 4, 10
_SILENT_POLLS = 3  # in a row, with no token between, before an upstream counts as out of reach
# What vLLM tells a client when its scheduler has died: in 0.24, and in 0.35.
_VLLM_DIED = ("EngineCore encountered an issue", "The server had an error while processing your request")
_WORKER_GONE = "Request failed: error sending request"  # vllm-router 0.1.17, where others answer 502
_SILENT = "The engine does not answer"
_HEALTH_TRIES, _HEALTH_RETRY_S = 3, 0.1


class _WrongServer(SetupError):
    """The server works, but it has another model, or is of a kind that we do not know."""


class _Server(Instance):
    """One life of a server, from its handshake to its failure. Its errors become typed ones here."""

    def __init__(
        self,
        address: Upstream,
        context: HandshakeContext,
        client: Client,
        compiler: Compiler,
        process: ServerProcess | None,
    ) -> None:
        super().__init__(client.info)
        self.address = address
        self._http = context.http
        self._limits = context.limits
        self._client = client
        self._compiler = compiler
        self._process = process
        self._heard = False  # a token, since the last poll
        self._jobs = self._silent_polls = 0

    async def watch(self) -> None:
        """Tokens show that the server lives, so it is asked only while none come, and seldom while idle."""
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_S)
            if self._process and self._process.ended:
                await self._is_alive()
            elif tick % _TICKS_PER_POLL == 0 and self._heard:
                self._heard, self._silent_polls = False, 0
            elif tick % (_TICKS_PER_POLL if self._jobs or self._silent_polls else _IDLE_TICKS_PER_POLL) == 0:
                await self._is_alive()
                if self._silent_polls >= _SILENT_POLLS and not (self._process or self._heard):
                    self.fail(_SILENT)

    async def close(self) -> str:
        await self._http.close()
        return await self._process.end() if self._process else self.address.ip or self.address.url

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        client = self._client
        job = _with_bans_as_rules(job) if len(job.sampling.logit_bias) > client.max_listed else job
        step = None
        self._jobs += 1
        try:
            async with contextlib.aclosing(
                keeping_to_rules(job, client, self._compiler, self._limits)
            ) as steps:
                async for step in steps:
                    self._heard = True
                    yield step
        except ServerError as error:
            explained = await self._explain(error)
            # A connection that broke after some tokens, with the server alive, only ends the job early.
            if not (step and error.status is None and isinstance(explained, GenerationFault)):
                raise explained from error
        finally:
            self._jobs -= 1

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        try:
            return await self._client.expand(image)
        except ServerError as error:
            raise await self._explain(error) from error

    async def control(self, route: str, body: Any) -> bytes:
        try:
            return await self._http.fetch(route, body)
        except ServerError as error:
            if error.status == 404 and str(error).lower().endswith(('"not found"}', "file not found")):
                raise NoSuchRoute.of(route) from None
            raise await self._explain(error) from error

    async def is_working(self, timeout_s: float) -> bool:
        with contextlib.suppress(ServerError):
            await self._client.check_working(timeout_s)
            return True
        return False

    async def metrics(self) -> str:
        with contextlib.suppress(ServerError):
            return await self._client.metrics()
        return ""

    async def _is_alive(self) -> bool:
        """A restart can take many minutes, so being busy or dropping one connection is not death."""
        for tries_left in reversed(range(_HEALTH_TRIES)):
            if self.failure or (self._process and self._process.ended):
                break
            try:
                await self._http.fetch("/health", timeout_s=ANSWER_TIMEOUT_S)
                self._silent_polls = 0
            except TimeoutError:
                self._silent_polls += 1
            except ServerError as error:
                if error.refused and error.status is None:  # nothing listens there
                    break
                if error.status not in (404, 429):  # a gateway may hide the route
                    await asyncio.sleep(_HEALTH_RETRY_S if tries_left else 0)
                    continue
            return not self.failure
        self.fail("The engine died")
        return False

    async def _explain(self, error: ServerError) -> WholeturnError:
        if error.status in (401, 403):
            self.fail("The engine was replaced by one that cannot serve us")
        elif error.status in (400, 404, 413, 422):
            return RequestError(f"The engine refused the request: {error}", error.param)
        if not await self._is_alive():
            if error.refused or error.status == 503 or self.failure in (_SILENT, SHUTTING_DOWN):
                return EngineAway(self.failure or "")
            return (EngineCrashed if error.status else EngineUnavailable)(self.failure or "")
        died = any(words in str(error) for words in _VLLM_DIED)
        if died and not error.refused:  # a router stays healthy when one of its workers dies
            return EngineCrashed("The engine died")
        if error.status in (429, 502, 503, 504) or died or _WORKER_GONE in str(error):
            return EngineBusy(f"The engine takes no more requests now: {error}")
        # vLLM drops a token that the grammar refuses, and says no more than "Internal server error".
        return GenerationFault(f"the engine ended the job early ({error})")


class RemoteEngine(SupervisedEngine):
    """An HTTP server as an `Engine`. After a failure, ours is restarted and another's is waited for."""

    def __init__(
        self,
        target: Launch | Upstream | SharedUpstream,
        tokenizer: Tokenizer,
        compiler: Compiler,
        limits: Limits,
        name: str = "The engine",
    ) -> None:
        backoff = Backoff() if isinstance(target, Launch) else Backoff(longest_s=2.0)
        super().__init__(limits, backoff, _silent if isinstance(target, SharedUpstream) else logger, name)
        self._target = target
        self._tokenizer = tokenizer
        self._compiler = compiler
        self._shared_restarts = 0

    @property
    def address(self) -> Upstream:
        assert isinstance(self._instance, _Server), "the engine has not started"
        return self._instance.address

    async def control(self, route: str, body: Any) -> bytes:
        server = self._live()
        assert isinstance(server, _Server)
        return await server.control(route, body)

    def restart(self) -> None:
        if isinstance(self._target, SharedUpstream):
            self._target.restart(self._shared_restarts)
        super().restart()

    def status(self) -> EngineStatus:
        own = super().status()
        return (
            replace(own, restarts=self._shared_restarts) if isinstance(self._target, SharedUpstream) else own
        )

    async def _launch(self) -> Instance:
        target = self._target
        if isinstance(target, Upstream):
            return await self._attach(target, f"the server at {target.url}")
        if isinstance(target, SharedUpstream):
            try:
                address, self._shared_restarts = await target.locate()
            except EngineUnavailable as error:
                raise SetupError(error.message) from None
            return await self._attach(address, "the engine")
        logger.info("Starting %s", target.name)
        async with contextlib.AsyncExitStack() as unless_ready:
            unless_ready.push_async_callback((process := ServerProcess(target)).end)
            await process.until_listening()
            try:
                server = await self._attach(
                    Upstream(process.url, None, target.max_num_seqs), target.name, process
                )
            except SetupError as error:
                if self._instance or isinstance(error, _WrongServer) or not (plain := target.without_hook()):
                    raise
                logger.warning("%s. Starting it again without the hook", error)
                self._target = plain
            else:
                unless_ready.pop_all()
                return server
        return await self._launch()

    async def _attach(self, address: Upstream, name: str, process: ServerProcess | None = None) -> _Server:
        http, limits = Connection(address.url, address.api_key, address.ip), self._limits
        context = HandshakeContext(http, self._tokenizer, limits, address.max_num_seqs, private=bool(process))
        try:
            client = await _handshake(context, name, limits.stall_timeout_s + limits.queue_timeout_s)
        except BaseException:
            await http.close()
            raise
        if client.masks:
            self._log.info("%s is %s, which applies our masks where they are needed", self._name, client.name)
        else:
            level = logging.WARNING if process and client.name.startswith("vLLM") else logging.INFO
            self._log.log(
                level, "%s is %s: tokens are checked, and illegal ones repaired", self._name, client.name
            )
        return _Server(address, context, client, self._compiler, process)


async def _handshake(context: HandshakeContext, name: str, timeout_s: float) -> Client:
    """A client whose server has generated a token, and has shown that it has our vocabulary."""
    try:
        async with asyncio.timeout(timeout_s):
            with contextlib.suppress(*UNREADABLE):
                cards = (await context.http.json("/v1/models", timeout_s=2 * ANSWER_TIMEOUT_S))["data"]
                for kind in _CLIENTS:
                    if kind.recognises(cards[0]):
                        return await kind.handshake(context, cards)
        raise Mismatch("it does not answer as vLLM, SGLang or llama-server does")
    except TimeoutError:
        raise EngineNotUp(f"{name} did not answer in time") from None
    except Mismatch as error:
        raise _WrongServer(f"cannot use {name}: {error}") from None
    except (ServerError, WholeturnError) as error:
        if error.status in (401, 403):
            raise SetupError(f"{name} needs its key: give it with --upstream-api-key") from None
        if error.status in (None, 429, 502, 503, 504):
            raise EngineNotUp(f"cannot use {name}: {error}") from None
        raise SetupError(f"cannot use {name}: {error}") from None


def _with_bans_as_rules(job: Job) -> Job:
    """A mask can ban any number of tokens, where a server's list of biases is short."""
    biases = job.sampling.logit_bias
    bans = tuple(token for token, bias in biases.items() if bias <= BAN)
    return replace(
        job,
        rules=replace(job.rules, excluded=job.rules.excluded + bans),
        sampling=replace(job.sampling, logit_bias={t: bias for t, bias in biases.items() if BAN < bias != 0}),
    )
