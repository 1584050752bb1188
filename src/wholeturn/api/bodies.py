"""Receives and decodes the bodies of requests, so that a large or slow one holds up no other."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from starlette.requests import Request as HttpRequest

from wholeturn.api.encoding import DecodedRequest
from wholeturn.api.errors import BodyStalled
from wholeturn.api.gate import UNIQUE_ID
from wholeturn.core.errors import BodyTooLarge
from wholeturn.core.tenancy import TENANT, in_tenant_thread
from wholeturn.protocol.body import Json, parse_body, refusal
from wholeturn.service.clock import loop_time
from wholeturn.service.fair_queue import FairQueue

_Result = TypeVar("_Result")
_TRACE_HEADERS = ("traceparent", "tracestate")
_BODY_SILENCE_S = 60.0
_LEAST_BYTES_PER_S = 1024  # a body that trickles in more slowly counts as stalled
_LARGE_BYTES, _HUGE_BYTES = 128 << 10, 2 << 20


@dataclass(frozen=True, slots=True)
class Body:
    """A request's JSON, and what its headers add."""

    id: str
    json: Json
    size_bytes: int
    warnings: tuple[str, ...]
    trace_context: dict[str, str]


class BodyReader:
    """Works on large bodies in threads.

    Those compete with the event loop for the GIL, so bodies take turns, and keys share the turns fairly.
    Huge ones have a queue of their own, so that an agent's long history does not wait behind them.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._large, self._huge = FairQueue(1), FairQueue(1)

    async def read(self, http: HttpRequest) -> Body:
        data = await _receive(http, self._limit_bytes)
        warnings: list[str] = []
        parsed = await self.work(len(data), lambda: parse_body(data, warnings))
        given = {name: http.headers.get(name, "") for name in _TRACE_HEADERS}
        trace_context = {name: value for name, value in given.items() if value and value.isascii()}
        return Body(_answer_id(http, parsed), parsed, len(data), tuple(warnings), trace_context)

    async def decode(self, body: Body, decode: Callable[[Json, str], DecodedRequest]) -> DecodedRequest:
        decoded = await self.work(body.size_bytes, lambda: decode(body.json, body.id))
        batch = body.id if len(decoded.requests) > 1 else ""
        requests = tuple(
            replace(each, tenant=TENANT.get(), batch=batch, trace_context=body.trace_context)
            for each in decoded.requests
        )
        return replace(decoded, requests=requests, warnings=body.warnings + decoded.warnings)

    async def work(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        if size_bytes <= _LARGE_BYTES:
            return work()
        async with (self._huge if size_bytes > _HUGE_BYTES else self._large).place(TENANT.get()):
            return await in_tenant_thread(work)


def _answer_id(http: HttpRequest, body: Json) -> str:
    """As on vLLM, the field `request_id` names the answer, unless a header names the request."""
    given = body.get("request_id")
    if given and isinstance(given, str) and given.isprintable() and "x-request-id" not in http.headers:
        return given.removeprefix("resp_") if http.scope["path"].endswith("/responses") else given
    return str(http.scope[UNIQUE_ID])


async def _receive(http: HttpRequest, limit_bytes: int) -> bytes:
    if http.headers.get("content-encoding", "identity").lower() != "identity":
        raise refusal("", "has a Content-Encoding; send it uncompressed")
    too_large = BodyTooLarge(f"The request body is over the limit of {limit_bytes:,} bytes (max_body_bytes).")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit_bytes:
        raise too_large
    body, started_s = bytearray(), loop_time()
    try:
        async with asyncio.timeout(_BODY_SILENCE_S) as silence:
            async for chunk in http.stream():
                body += chunk
                if len(body) > limit_bytes:
                    raise too_large
                due_s = started_s + len(body) / _LEAST_BYTES_PER_S
                silence.reschedule(min(loop_time(), due_s) + _BODY_SILENCE_S)
    except TimeoutError:
        raise BodyStalled(
            f"The request body stopped arriving for {_BODY_SILENCE_S:g} s, or only trickled."
        ) from None
    return bytes(body)
