"""Keeps an HTTP server behind the `Engine` protocol: our own, which we restart, or one that we attach to.

No job goes to a server until it has been greeted, and none after it has failed.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace

from wholeturn.core.errors import (
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    RequestError,
    SetupError,
    WholeturnError,
)
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.limits import Limits
from wholeturn.engines import BAN, EngineInfo, EngineStatus
from wholeturn.engines.backoff import Backoff
from wholeturn.engines.http import Launch, SharedUpstream, Upstream
from wholeturn.engines.http.checking import CheckedJob
from wholeturn.engines.http.client import Client, HandshakeContext
from wholeturn.engines.http.connection import UNREADABLE, Connection, Mismatch, ServerError
from wholeturn.engines.http.server_process import ServerProcess
from wholeturn.engines.llama.client import LlamaClient
from wholeturn.engines.vllm.client import VllmClient
from wholeturn.grammar.guide import Compiler
from wholeturn.model.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_POLL_S = 0.5
_HEALTH_TRIES, _HEALTH_RETRY_S = 3, 0.1
_ANSWER_TIMEOUT_S = 5.0
_KV_USAGE = re.compile(r"^vllm:kv_cache_usage_perc\S* .*?(\S+)$", re.MULTILINE)


@dataclass(slots=True)
class _Server:
    """One life of a server, from its greeting to its failure."""

    address: Upstream
    http: Connection
    client: Client
    process: ServerProcess | None
    failure: str | None = None
    failed: asyncio.Event = field(default_factory=asyncio.Event)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.failed.set()

    async def is_alive(self) -> bool:
        """A restart can take many minutes, so being busy or dropping one connection is not death."""
        for _ in range(_HEALTH_TRIES):
            if self.failure or (self.process and self.process.ended):
                break
            try:
                await self.http.fetch("/health", timeout_s=_ANSWER_TIMEOUT_S)
            except TimeoutError:
                pass  # the service notices if it stays silent
            except ServerError as error:
                if error.status not in (404, 429):  # a gateway may hide the route
                    await asyncio.sleep(_HEALTH_RETRY_S)
                    continue
            return not self.failure
        self.fail("The engine died" if self.process else "The engine is out of reach")
        return False

    async def close(self) -> str:
        await self.http.close()
        return await self.process.end() if self.process else self.address.url


class RemoteEngine:
    def __init__(
        self,
        target: Launch | Upstream | SharedUpstream,
        tokenizer: Tokenizer,
        compiler: Compiler,
        limits: Limits,
    ) -> None:
        self._target = target
        self._tokenizer = tokenizer
        self._compiler = compiler
        self._limits = limits
        self._server: _Server | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._heard: dict[object, float] = {}  # when each open job began, or last gave a step
        self._working_at = float("-inf")
        self._kv_usage = 0.0  # as of the last call of `metrics`
        self._restarts = 0
        self._borrowed = not isinstance(target, Launch | Upstream)
        self._log = logging.getLogger(f"{__name__}.borrowed") if self._borrowed else logger
        self._log.disabled = self._borrowed  # its supervisor says it all, once

    @property
    def address(self) -> Upstream:
        assert self._server, "the engine has not started"
        return self._server.address

    async def start(self) -> EngineInfo:
        started = _now()
        server = self._server = await self._connect()
        timeout_s = max(self._limits.restart_timeout_s, 4 * (_now() - started))
        self._supervisor = asyncio.create_task(self._supervise(server, timeout_s))
        return server.client.info

    async def stop(self) -> None:
        if self._server:
            self._server.fail("The engine is shutting down")
        if supervisor := self._supervisor:
            self._supervisor = None
            supervisor.cancel()
            await asyncio.wait([supervisor])
        if self._server:
            await self._server.close()

    def restart(self) -> None:
        if not isinstance(self._target, Launch | Upstream):
            self._target.restart(self._restarts)
        if self._server:
            self._server.fail("The engine stalled")

    def status(self) -> EngineStatus:
        healthy, jobs = self._server is not None and not self._server.failure, len(self._heard)
        return EngineStatus(healthy, jobs, self._kv_usage if jobs else 0.0, self._restarts, self._working_at)

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        server = self._live_server()
        client, key, now = server.client, object(), asyncio.get_running_loop().time
        job = _with_bans_as_rules(job) if len(job.sampling.logit_bias) > client.max_listed else job
        self._heard[key] = now()
        try:
            while True:
                tokens: list[int] = []
                if job.rules.needs_masks and not client.masks:
                    steps = CheckedJob(job, client, self._compiler, self._limits).steps()
                else:
                    steps = client.complete(job)
                async with contextlib.aclosing(steps):
                    async for step in steps:
                        tokens += step.tokens
                        self._heard[key] = now()
                        yield step
                if not tokens or tokens[-1] in job.rules.end_ids or len(tokens) >= job.max_new_tokens:
                    return
                # A server may have a cap or an end token of its own. The job's are the ones that count.
                job = replace(
                    job,
                    generated=job.generated + tuple(tokens),
                    max_new_tokens=job.max_new_tokens - len(tokens),
                    rules=replace(job.rules, banned=()),
                )
        except ServerError as error:
            raise await _explain(server, error) from error
        finally:
            del self._heard[key]

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        server = self._live_server()
        try:
            return await server.client.expand(image)
        except ServerError as error:
            raise await _explain(server, error) from error

    def _live_server(self) -> _Server:
        if self._server is None or self._server.failure:
            raise EngineUnavailable(
                "The engine is restarting" if self._supervisor else "The engine is stopped"
            )
        return self._server

    async def metrics(self) -> str:
        if self._server is None or self._server.failure:
            return ""
        try:
            text = await self._server.client.metrics(_ANSWER_TIMEOUT_S)
        except (ServerError, TimeoutError):
            return ""
        self._kv_usage = max(map(float, _KV_USAGE.findall(text)), default=0.0)
        return text

    async def _connect(self) -> _Server:
        target = self._target
        if isinstance(target, Upstream):
            return await self._handshake(target, None, f"the server at {target.url}")
        if not isinstance(target, Launch):
            address, self._restarts = await target.locate()
            return await self._handshake(address, None, "the engine")
        logger.info("Starting %s", target.name)
        process = await ServerProcess.spawn(target)
        try:
            await _until_listening(process, target.name)
            try:
                return await self._handshake(
                    Upstream(process.url, None, target.max_num_seqs), process, target.name
                )
            except SetupError as error:
                if (
                    self._server
                    or (without_hook := target.without_hook()) is None
                    or isinstance(error, _Unsuitable)
                ):
                    raise
                logger.warning("%s. Starting it again without the hook", error)
                self._target = without_hook
        except BaseException:
            await process.end()
            raise
        await process.end()
        return await self._connect()

    async def _handshake(self, address: Upstream, process: ServerProcess | None, name: str) -> _Server:
        http = Connection(address.url, address.api_key)
        try:
            try:
                async with asyncio.timeout(self._limits.stall_timeout_s + self._limits.queue_timeout_s):
                    client = await handshake(
                        HandshakeContext(http, self._tokenizer, self._limits, address.max_num_seqs)
                    )
            except TimeoutError:
                raise SetupError(f"{name} did not answer in time") from None
            except Mismatch as error:
                raise _Unsuitable(f"cannot use {name}: {error}") from None
            except (ServerError, WholeturnError) as error:
                if error.status in (401, 403):
                    raise SetupError(f"{name} needs its key: give it with --upstream-api-key") from None
                raise SetupError(f"cannot use {name}: {error}") from None
        except BaseException:
            await http.close()
            raise
        if client.masks:
            self._log.info("The engine is %s, which applies our masks", client.name)
        else:
            level = logging.WARNING if process and client.name.startswith("vLLM") else logging.INFO
            self._log.log(
                level, "The engine is %s: tokens are checked, and illegal ones repaired", client.name
            )
        return _Server(address, http, client, process)

    async def _supervise(self, server: _Server, restart_timeout_s: float) -> None:
        backoff = Backoff(longest_s=30.0 if server.process else 1.0 if self._borrowed else 5.0)
        while True:
            started = _now()
            await self._watch(server)
            delay_s = backoff.delay_s(_now() - started)
            self._log.error("%s (%s); next try in %g s", server.failure, await server.close(), delay_s)
            while server.failure:
                await asyncio.sleep(delay_s)
                try:
                    async with asyncio.timeout(restart_timeout_s):
                        server = self._server = await self._connect()
                except (SetupError, OSError) as error:
                    delay_s = backoff.delay_s(0)
                    reason = str(error) or "timed out"
                    self._log.error("The engine is not back (%s); next try in %g s", reason, delay_s)
            self._restarts += not self._borrowed
            self._log.info("The engine is back")

    async def _watch(self, server: _Server) -> None:
        """Return as soon as the server has failed."""
        checks = [asyncio.create_task(check(server)) for check in (self._poll, self._vouch)]
        try:
            await server.failed.wait()
        finally:
            for check in checks:
                check.cancel()

    async def _poll(self, server: _Server) -> None:
        while await server.is_alive():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _vouch(self, server: _Server) -> None:
        """While a job is silent, ask whether the model still runs."""
        patience_s = self._limits.stall_timeout_s / 4
        while True:
            await asyncio.sleep(patience_s / 2)
            if self._heard and _now() - min(self._heard.values()) > patience_s:
                with contextlib.suppress(ServerError, TimeoutError):
                    await server.client.check_working(patience_s)
                    self._working_at = _now()


class _Unsuitable(SetupError):
    """The server works, and has another model."""


def _with_bans_as_rules(job: Job) -> Job:
    """A mask can ban any number of tokens, where a server's list of biases is short."""
    biases = job.sampling.logit_bias
    bans = tuple(token for token, bias in biases.items() if bias <= BAN)
    return replace(
        job,
        rules=replace(job.rules, excluded=job.rules.excluded + bans),
        sampling=replace(job.sampling, logit_bias={t: bias for t, bias in biases.items() if BAN < bias != 0}),
    )


async def _explain(server: _Server, error: ServerError) -> WholeturnError:
    if isinstance(error, Mismatch) or error.status in (401, 403):
        server.fail("The engine was replaced by one that cannot serve us")
    elif error.status in (400, 404, 413, 422):
        return RequestError(f"The engine refused the request: {error}", error.param)
    if not await server.is_alive():
        return EngineUnavailable(f"{server.failure}: try again shortly")
    if error.status in (429, 503):
        return Overloaded(f"The engine takes no more requests now: {error}")
    # vLLM drops a token that the grammar refuses, and says no more than "Internal server error".
    return GenerationFault(f"the engine ended the job early ({error})")


async def _until_listening(process: ServerProcess, name: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((http := Connection(process.url, None)).close)
        while not process.ended:
            with contextlib.suppress(ServerError, TimeoutError):
                await http.fetch("/health", timeout_s=_ANSWER_TIMEOUT_S)
                return
            await asyncio.sleep(0.1)
    raise SetupError(f"{name} ended while starting ({await process.end()}); its own messages are above")


def _now() -> float:
    return asyncio.get_running_loop().time()


async def handshake(context: HandshakeContext) -> Client:
    """A client whose server has generated a token, and has shown that it has our vocabulary."""
    with contextlib.suppress(*UNREADABLE):
        cards = (await context.http.json("/v1/models"))["data"]
        for kind in (LlamaClient, VllmClient):
            if kind.recognises(cards[0]):
                return await kind.handshake(context, cards)
    raise Mismatch("it does not answer as vLLM or llama-server does")
