"""Keeps a vLLM server behind the `Engine` protocol: our own, which we restart, or one that we attach to.

No job goes to a server until it has shown that it applies our masks, and none after it has failed.
"""

import asyncio
import contextlib
import json
import logging
import re
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from wholeturn.core.errors import (
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    RequestError,
    SetupError,
    TooSlow,
    WholeturnError,
)
from wholeturn.core.job import Job, MaskRules, Step
from wholeturn.core.limits import Limits
from wholeturn.core.request import Sampling
from wholeturn.engines import EngineInfo, EngineStatus
from wholeturn.engines.backoff import Backoff
from wholeturn.engines.vllm import Launch, Upstream, wire
from wholeturn.engines.vllm.client import FIELDS, Client, VllmError
from wholeturn.engines.vllm.process import Process
from wholeturn.model.mistral import MistralTokenizer
from wholeturn.model.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DEFAULT_SEQUENCES = 1024  # the largest of vLLM's defaults, which depend on the GPU
_POLL_S = 0.5
_HEALTH_TRIES, _HEALTH_RETRY_S = 3, 0.1
_ANSWER_TIMEOUT_S = 5.0
_MIN_RESTART_TIMEOUT_S = 600.0
_KV_USAGE = re.compile(r"^vllm:kv_cache_usage_perc\S* .*?(\S+)$", re.MULTILINE)


@dataclass(slots=True)
class _Server:
    """One life of a server, from its handshake to its failure."""

    client: Client
    process: Process | None
    failure: str | None = None
    failed: asyncio.Event = field(default_factory=asyncio.Event)
    doubted: bool = False  # a job has been silent for a while
    working_at: float = 0.0  # when it last showed that its model runs

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.failed.set()

    async def is_alive(self) -> bool:
        """A restart can take many minutes, so being busy or dropping one connection is not death."""
        for _ in range(_HEALTH_TRIES):
            if self.failure or (self.process and self.process.ended):
                break
            try:
                await self.client.get("/health", _ANSWER_TIMEOUT_S)
            except TimeoutError:
                pass  # the service notices if it stays silent
            except VllmError as error:
                if error.status != 429:
                    await asyncio.sleep(_HEALTH_RETRY_S)
                    continue
            return not self.failure
        self.fail("vLLM died" if self.process else "vLLM is out of reach")
        return False

    async def close(self) -> str:
        await self.client.close()
        return await self.process.end() if self.process else "upstream"


class VllmEngine:
    def __init__(self, target: Launch | Upstream, tokenizer: Tokenizer, limits: Limits) -> None:
        self._target = target
        self._vocabulary = tokenizer.vocabulary
        self._limits = limits
        self._setup = wire.Setup(
            version("wholeturn"),
            "mistral" if isinstance(tokenizer, MistralTokenizer) else "hf",
            wire.fingerprint(tokenizer.vocabulary),
            limits.grammar_cache_entries,
            limits.step_timeout_s,
        )
        self._server: _Server | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._jobs = 0
        self._kv_usage = 0.0  # as of the last call of `metrics`
        self._restarts = 0

    async def start(self) -> EngineInfo:
        started_s = time.monotonic()
        self._server, info = await self._connect()
        timeout_s = max(_MIN_RESTART_TIMEOUT_S, 4 * (time.monotonic() - started_s))
        self._supervisor = asyncio.create_task(self._supervise(self._server, timeout_s))
        return info

    async def stop(self) -> None:
        if server := self._server:
            server.fail("The engine is shutting down")
        if supervisor := self._supervisor:
            self._supervisor = None
            supervisor.cancel()
            await asyncio.wait([supervisor])
        if server:
            await server.close()

    def restart(self) -> None:
        if self._server:
            self._server.fail("vLLM stalled")

    def status(self) -> EngineStatus:
        healthy = self._server is not None and not self._server.failure
        return EngineStatus(healthy, self._jobs, self._kv_usage if self._jobs else 0.0, self._restarts)

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        server = self._server
        if server is None or server.failure:
            raise EngineUnavailable(
                "The engine is restarting" if self._supervisor else "The engine is stopped"
            )
        silence_s = self._limits.stall_timeout_s / 4
        self._jobs += 1
        try:
            while True:
                tokens: list[int] = []
                heard_at = time.monotonic()
                async with contextlib.aclosing(server.client.complete(job, silence_s)) as steps:
                    async for step in steps:
                        server.doubted |= not step.tokens
                        if step.tokens or server.working_at > heard_at:
                            tokens += step.tokens
                            heard_at = time.monotonic()
                            yield step
                if not tokens or tokens[-1] in job.rules.end_ids or len(tokens) >= job.max_new_tokens:
                    return
                # vLLM caps a request at the generation config's max_new_tokens; for us that is a default.
                job = replace(
                    job,
                    generated=job.generated + tuple(tokens),
                    max_new_tokens=job.max_new_tokens - len(tokens),
                    rules=replace(job.rules, banned=()),
                )
        except VllmError as error:
            raise await self._explain(server, error) from error
        finally:
            self._jobs -= 1

    async def metrics(self) -> str:
        if self._server is None or self._server.failure:
            return ""
        try:
            text = (await self._server.client.get("/metrics", _ANSWER_TIMEOUT_S)).decode()
        except (VllmError, TimeoutError):
            return ""
        self._kv_usage = max(map(float, _KV_USAGE.findall(text)), default=0.0)
        # The rest describes its own process and its private socket.
        own = (
            line for line in text.splitlines() if line.startswith(("vllm:", "# HELP vllm:", "# TYPE vllm:"))
        )
        return "".join(f"{line}\n" for line in own)

    async def _explain(self, server: _Server, error: VllmError) -> WholeturnError:
        message = str(error)
        if wire.TOO_SLOW in message:
            return TooSlow(f"{_after(wire.TOO_SLOW, message)} (--step-timeout-s): simplify the constraint")
        if wire.FAULT in message:
            return GenerationFault(_after(wire.FAULT, message))
        if wire.MISMATCH in message or error.status in (401, 403):
            server.fail("vLLM was replaced by one that cannot serve us")
        elif error.status in (400, 404, 413, 422):
            return RequestError(f"vLLM refused the request: {message}", error.param)
        if not await server.is_alive():
            return EngineUnavailable(f"{server.failure}: try again shortly")
        if error.status in (429, 503):
            return Overloaded(f"vLLM takes no more requests now: {message}")
        # vLLM drops a token that the grammar refuses, and says no more than "Internal server error".
        return GenerationFault(f"vLLM ended the job, as it does after an illegal token ({message})")

    async def _connect(self) -> tuple[_Server, EngineInfo]:
        if isinstance(target := self._target, Launch):
            logger.info("Starting vLLM")
            process = await Process.spawn(target)
            server = _Server(Client(process.url, None, self._setup), process)
        else:
            server = _Server(Client(target.url, target.api_key, self._setup), None)
        try:
            if server.process:
                await _until_listening(server.client, server.process)
            return server, await self._shake_hands(server.client)
        except BaseException:
            await server.close()
            raise

    async def _shake_hands(self, client: Client) -> EngineInfo:
        name = f"the vLLM at {self._target.url}" if isinstance(self._target, Upstream) else "vLLM"
        try:
            cards = json.loads(await client.get("/v1/models", self._limits.stall_timeout_s))["data"]
            max_model_len = int(cards[0]["max_model_len"])
            async with asyncio.timeout(self._limits.queue_timeout_s):
                masked = [await self._obeys_mask(client, letter) for letter in "qz"]
        except TimeoutError:
            raise SetupError(f"{name} did not answer in time") from None
        except (ValueError, LookupError, TypeError):
            raise SetupError(f"{name} does not list its models as vLLM does") from None
        except VllmError as error:
            if error.status in (401, 403):
                raise SetupError(f"{name} needs its key: give it with --upstream-api-key") from None
            raise SetupError(f"cannot use {name}: {_after(wire.MISMATCH, str(error))}") from None
        if not all(masked):
            raise SetupError(
                f"{name} does not apply our masks. Install wholeturn beside it, "
                f"and add to its command: --scheduler-cls {wire.SCHEDULER_CLASS}"
            )
        # Twice what it runs at once, so that it has the next job at hand and can rank jobs by priority.
        capacity = 2 * (self._target.max_num_seqs or _DEFAULT_SEQUENCES)
        return EngineInfo(max_model_len, capacity, tuple(c["id"] for c in cards if c.get("parent")), FIELDS)

    async def _obeys_mask(self, client: Client, letter: str) -> bool:
        """Left to itself, a greedy model could not give two different answers to one prompt."""
        wanted = self._vocabulary.encode(letter)[0]
        rules = MaskRules(end_ids=(), allowed_ids=(wanted,))
        job = Job(f"handshake-{letter}", tuple(self._vocabulary.encode("a")), (), 1, rules, Sampling(0.0))
        return [step.tokens async for step in client.complete(job)] == [(wanted,)]

    async def _supervise(self, server: _Server, restart_timeout_s: float) -> None:
        backoff = Backoff(longest_s=30.0 if server.process else 5.0)
        while True:
            started_s = time.monotonic()
            await self._watch(server)
            delay_s = backoff.delay_s(time.monotonic() - started_s)
            logger.error("%s (%s); next try in %g s", server.failure, await server.close(), delay_s)
            while server.failure:
                await asyncio.sleep(delay_s)
                try:
                    async with asyncio.timeout(restart_timeout_s):
                        server, _ = await self._connect()
                        self._server = server
                except (SetupError, OSError) as error:
                    delay_s = backoff.delay_s(0)
                    logger.error(
                        "vLLM is not back (%s); next try in %g s", str(error) or "timed out", delay_s
                    )
            self._restarts += 1
            logger.info("vLLM is back")

    async def _watch(self, server: _Server) -> None:
        """Return as soon as the server has failed."""
        polling = asyncio.create_task(self._poll(server))
        try:
            await server.failed.wait()
        finally:
            polling.cancel()

    async def _poll(self, server: _Server) -> None:
        while await server.is_alive():
            await asyncio.sleep(_POLL_S)
            if server.doubted:  # A long prefill and a preempted job are silent too, and are no stall.
                server.doubted, timeout_s = False, self._limits.stall_timeout_s / 4
                with contextlib.suppress(VllmError, TimeoutError):
                    await server.client.get(f"/health_generate?timeout_s={timeout_s}", timeout_s + 1)
                    server.working_at = time.monotonic()


async def _until_listening(client: Client, process: Process) -> None:
    while not process.ended:
        with contextlib.suppress(VllmError, TimeoutError):
            await client.get("/health", _ANSWER_TIMEOUT_S)
            return
        await asyncio.sleep(0.1)
    raise SetupError(f"vLLM ended while starting ({await process.end()}); its own messages are above")


def _after(mark: str, message: str) -> str:
    return message.rpartition(mark)[2].strip()
