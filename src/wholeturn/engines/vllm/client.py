"""One vLLM server's HTTP interface, in our terms."""

import asyncio
import errno
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from wholeturn.core.errors import RequestError
from wholeturn.core.job import Job, Step, TokenScore
from wholeturn.engines.vllm import wire

FIELDS = frozenset({"priority", "cache_salt", "vllm_xargs", "watermarking"})

# vLLM's scheduler reads these from `vllm_xargs` too, and trusts their shape.
_INTERNAL_XARGS = ("kv_transfer_params", "ec_transfer_params")
_IDLE_CONNECTION_S = 2.0  # vLLM drops one after 5 s
_CONNECT_TIMEOUT_S = 10.0
_MESSAGE_CHARS = 500
_LOST = (aiohttp.ClientError, OSError)


class VllmError(Exception):
    """vLLM's answer to a request that failed. The status is None when there was no whole answer."""

    def __init__(self, message: str, status: int | None = None, param: str | None = None) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status = status
        self.param = param


class Client:
    def __init__(self, url: str, api_key: str | None, setup: wire.Setup) -> None:
        pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": _IDLE_CONNECTION_S}
        connector: aiohttp.BaseConnector
        if url.startswith("unix:"):
            connector, url = aiohttp.UnixConnector(url.removeprefix("unix:"), **pool), "http://localhost"
        else:
            connector = aiohttp.TCPConnector(**pool)
        self._url = url
        self._setup = setup
        self._streams: set[aiohttp.ClientResponse] = set()
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        """Open streams raise `VllmError`."""
        for stream in list(self._streams):
            stream.close()
        await self._session.close()

    async def get(self, path: str, timeout_s: float) -> bytes:
        """Raises `TimeoutError` when the server is there but slow."""
        async with asyncio.timeout(timeout_s):
            try:
                async with await self._send("GET", path) as response:
                    return await response.read()
            except _LOST as error:
                raise _lost(error) from error

    async def complete(self, job: Job, silence_s: float | None = None) -> AsyncGenerator[Step, None]:
        """Yield all tokens that have arrived as one step, and an empty step after each silence.

        Leaving early drops the connection, and vLLM then frees the request.
        """
        try:
            async with await self._send("POST", "/v1/completions", to_json(self._body(job))) as response:
                self._streams.add(response)
                try:
                    events = _Events(job.sampling.logprobs)
                    while not events.done:
                        try:
                            async with asyncio.timeout(silence_s):
                                data = await response.content.readany()
                        except TimeoutError:
                            yield Step()
                            continue
                        if (step := events.feed(data)).tokens:
                            yield step
                    if events.error:
                        raise events.error
                finally:
                    self._streams.discard(response)
        except _LOST as error:
            raise _lost(error) from error

    async def _send(self, method: str, path: str, body: bytes | None = None) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise VllmError("the connection is closed")
        response = await self._session.request(method, self._url + path, data=body, allow_redirects=False)
        if response.status == 200:
            return response
        async with response:
            text = await response.text(errors="replace")
        try:
            raise _error(from_json(text)["error"], response.status)
        except (ValueError, KeyError, TypeError):
            raise VllmError(text or f"HTTP {response.status}", response.status) from None

    def _body(self, job: Job) -> dict[str, Any]:
        """vLLM's stop rules and word filters ignore the grammar, so the caller's are in our masks instead."""
        sampling, theirs = job.sampling, job.engine_fields.get("vllm_xargs", {})
        if internal := next((name for name in _INTERNAL_XARGS if name in theirs), None):
            raise RequestError(f"vllm_xargs.{internal} is not supported: remove it", "vllm_xargs")
        xargs = {name: value for name, value in theirs.items() if name != wire.KEY}
        if job.rules.needs_masks:
            order = wire.Order(self._setup, job.rules, len(job.generated))
            xargs[wire.KEY] = wire.ORDER.dump_json(order).decode()
        body = {
            **job.engine_fields,
            "vllm_xargs": xargs or None,
            "model": job.adapter,
            "request_id": job.id,
            "prompt": job.prompt + job.generated,
            "stream": True,
            "return_token_ids": True,
            "max_tokens": job.max_new_tokens,
            "ignore_eos": True,  # the end tokens are ours to name
            "stop_token_ids": job.rules.end_ids,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": max(sampling.top_k or 0, 0),
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "seed": None if sampling.seed is None else (sampling.seed + 2**63) % 2**64 - 2**63,
            "logit_bias": dict(sampling.logit_bias) or None,
            "logprobs": sampling.logprobs,
            "return_tokens_as_token_ids": True,
        }
        return {name: value for name, value in body.items() if value is not None}


class _Events:
    """Reads vLLM's server-sent events, however they are split."""

    def __init__(self, alternatives: int | None) -> None:
        self.done = False
        self.error: VllmError | None = None
        self._alternatives = alternatives
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> Step:
        if not data:
            self.done, self.error = True, VllmError("the stream broke off")
        self._partial.append(data)
        if b"\n" not in data:
            return Step()
        *lines, rest = b"".join(self._partial).split(b"\n")
        self._partial = [rest] if rest else []
        tokens: list[int] = []
        scores: list[TokenScore] = []
        for line in lines:
            if line.startswith(b"data: [DONE]"):
                self.done = True
            elif line.startswith(b"data:") and not self.done:
                self._read(line[5:], tokens, scores)
        return Step(tuple(tokens), None if self._alternatives is None else tuple(scores))

    def _read(self, payload: bytes, tokens: list[int], scores: list[TokenScore]) -> None:
        try:
            event = from_json(payload)
            if "error" in event:
                self.done, self.error = True, _error(event["error"], 500)
            for choice in event.get("choices", ()):
                if new := choice["token_ids"]:
                    if self._alternatives is not None:
                        scores += self._scores(choice["logprobs"])
                    tokens += new
        except (ValueError, LookupError, TypeError) as error:
            self.done, self.error = True, VllmError(f"an event could not be read ({error!r})", 500)

    def _scores(self, logprobs: dict[str, Any]) -> list[TokenScore]:
        scores = []
        for own, others in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
            ranked = sorted(others.items(), key=lambda item: -item[1])[: self._alternatives]
            scores.append(
                TokenScore(own, tuple((int(name.removeprefix("token_id:")), p) for name, p in ranked))
            )
        return scores


def _lost(error: Exception) -> VllmError:
    crowded = isinstance(error, OSError) and error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE)
    return VllmError(str(error) or type(error).__name__, 429 if crowded else None)


def _error(error: Any, status: int) -> VllmError:
    if not isinstance(error, dict):
        return VllmError(str(error), status)
    code = error.get("code")
    return VllmError(str(error.get("message")), code if isinstance(code, int) else status, error.get("param"))
