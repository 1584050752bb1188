"""Asks a server for a chat completion and reads what comes back, however wrong it is."""

import asyncio
import json
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

Json = dict[str, Any]

_MAX_ANSWER_BYTES = 16 << 20


class ProbeFailure(Exception):
    """The server did something wrong. The message says what."""


@dataclass(slots=True)
class ReceivedCall:
    """A tool call as a server sent it, valid or not."""

    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Completion:
    """The first choice of a whole response or of a stream, or the error in its place."""

    status: int
    error: str = ""
    content: str = ""
    calls: dict[int, ReceivedCall] = field(default_factory=dict)
    finish_reason: str | None = None
    completion_tokens: int = 0
    declined: bool = False  # the server says that the model meant a value which the schema cannot hold

    def add(self, data: bytes) -> None:
        """Fold in a whole response or one chunk."""
        try:
            self._add(json.loads(data))
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            raise ProbeFailure(f"not a chat completion: {excerpt(data.decode(errors='replace'))}") from None

    def fail(self, body: Json) -> None:
        error = body.get("error") or body
        fields = error if isinstance(error, dict) else {}
        self.error = str(fields.get("message") or error)
        self.declined = fields.get("code") == "value_conflict"

    def _add(self, body: Json) -> None:
        if body.get("error"):
            self.fail(body)
        if body.get("usage"):
            self.completion_tokens = int(body["usage"].get("completion_tokens") or 0)
        for choice in (body.get("choices") or [])[:1]:
            message = choice.get("message") or choice.get("delta") or {}
            self.content += message.get("content") or ""
            self.declined |= (choice.get("closure") or {}).get("cause") == "conflict"
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            for position, part in enumerate(message.get("tool_calls") or []):
                call = self.calls.setdefault(part.get("index", position), ReceivedCall())
                function = part.get("function") or {}
                call.id = call.id or part.get("id") or ""
                call.name += function.get("name") or ""
                call.arguments += function.get("arguments") or ""


def excerpt(text: object) -> str:
    """A server's text, short and with its control characters escaped, so it is safe to print."""
    text = str(text)
    return repr(text if len(text) <= 120 else f"{text[:80]} … {text[-35:]}")


@dataclass(slots=True)
class Server:
    """The server under test, and the settings that go with every request to it."""

    http: aiohttp.ClientSession
    base: str
    timeout_s: float
    model: str = ""
    strict_tools: bool = False
    extra: Json = field(default_factory=dict)

    async def first_model(self) -> str:
        try:
            async with asyncio.timeout(self.timeout_s), self.http.get(f"{self.base}/models") as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ProbeFailure(f"no answer from {self.base}/models ({_described(error)})") from None
        try:
            return str(json.loads(text)["data"][0]["id"])
        except (ValueError, TypeError, LookupError):
            raise ProbeFailure(
                f"no model at {self.base}/models: HTTP {response.status} {excerpt(text)}"
            ) from None

    async def ask(self, request: Json) -> Completion:
        """Raises `ProbeFailure` for a hang or a broken connection or stream, but not for an error status."""
        try:
            # One deadline for it all: a server that trickles tokens for ever never trips a read timeout.
            async with (
                asyncio.timeout(self.timeout_s),
                self.http.post(f"{self.base}/chat/completions", json=self._body(request)) as response,
            ):
                if response.status == 200 and request.get("stream"):
                    return await _read_stream(response)
                return _read_whole(response.status, b"".join([part async for part in _bounded(response)]))
        except TimeoutError:
            raise ProbeFailure(f"no end within {self.timeout_s:g} s") from None
        except aiohttp.ClientError as error:
            raise ProbeFailure(f"the connection failed ({_described(error)})") from None

    def curl(self, request: Json) -> str:
        """A shell command that sends the same request. It names a variable in place of the key."""
        key = ' -H "Authorization: Bearer $API_KEY"' if "authorization" in self.http.headers else ""
        url, body = shlex.quote(f"{self.base}/chat/completions"), shlex.quote(json.dumps(self._body(request)))
        return f"curl -sSN -m {self.timeout_s:g} {url}{key} -H 'Content-Type: application/json' -d {body}"

    def _body(self, request: Json) -> Json:
        body = {"model": self.model, "temperature": 0, **self.extra, **request}
        if self.strict_tools and "tools" in body:
            body["tools"] = [
                tool | {"function": tool["function"] | {"strict": True}} for tool in body["tools"]
            ]
        return body


def _read_whole(status: int, data: bytes) -> Completion:
    answer = Completion(status)
    if status == 200:
        answer.add(data)
        return answer
    try:
        answer.fail(json.loads(data))
    except (ValueError, AttributeError, RecursionError):
        answer.error = data.decode(errors="replace")
    return answer


async def _read_stream(response: aiohttp.ClientResponse) -> Completion:
    answer, pending = Completion(200), b""
    async for part in _bounded(response):
        # Lines are split as bytes, because U+2028 and its kin do not end a line of an event stream.
        *lines, pending = (pending + part).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                return answer
            answer.add(line[5:])
    if answer.error or pending.split() == [b"data:", b"[DONE]"]:
        return answer
    raise ProbeFailure("the stream closed without [DONE]")


async def _bounded(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for part in response.content.iter_any():
        size += len(part)
        if size > _MAX_ANSWER_BYTES:
            raise ProbeFailure(f"no end within {_MAX_ANSWER_BYTES >> 20} MiB")
        yield part


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {excerpt(error)}" if str(error) else type(error).__name__
