"""Submits a request and carries its events to the client, streamed or whole.

However the handler ends, the reply is closed. A stream that has begun always gets an ending.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wholeturn.api import quirks
from wholeturn.api.cut_calls import CutCalls
from wholeturn.api.encoding import DecodedRequest, Encoder, EventBatch, ResponseMeta, fold
from wholeturn.api.errors import CallOutgrewContext, typed
from wholeturn.core.events import CallMade, Finished
from wholeturn.core.request import Request
from wholeturn.core.tenancy import in_tenant_thread
from wholeturn.service import Service
from wholeturn.service.refusals import check_logprob_count
from wholeturn.service.reply import Reply

logger = logging.getLogger(__name__)

ADMITTED = "wholeturn.admitted"  # in the scope of a request whose ending the service will log
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
_KEEP_ALIVE = b": keep-alive\n\n"
_SCORES_AT_ONCE = 64  # with 20 alternatives each, a few milliseconds of the event loop
_MAX_WARNINGS = 64


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Response(text.encode(errors="replace"), status, headers, "application/json")


def log_warnings(warnings: Iterable[str]) -> tuple[str, ...]:
    """Log the distinct warnings, since agents do not show them, and return those to send."""
    distinct = list(dict.fromkeys(warnings))
    if len(distinct) > _MAX_WARNINGS:
        distinct[_MAX_WARNINGS:] = [f"There are {len(distinct) - _MAX_WARNINGS} more warnings."]
    for warning in distinct:
        escaped = json.dumps(warning, ensure_ascii=False)[1:-1]  # so that a caller's text stays on one line
        logger.warning("%s", escaped)
    return tuple(distinct)


class Delivery(Response):
    """The HTTP response to a request, which is admitted before any header is sent."""

    def __init__(self, service: Service, decoded: DecodedRequest) -> None:
        super().__init__()
        self._service = service
        self._decoded = decoded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(receive, self._deliver(scope, receive, send))

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        decoded, service = self._decoded, self._service
        async with await _submit(service, decoded.requests) as reply:
            scope[ADMITTED] = True
            meta = ResponseMeta(
                decoded.requests[0].id,
                int(time.time()),
                reply.model,
                decoded.stream,
                reply.prompt_tokens,
                service.max_model_len,
                reply.choices,
                log_warnings((*decoded.warnings, *reply.warnings)),
                decoded.places,
                reply.prompts,
            )
            encoder = decoded.encoder(meta)
            if decoded.stream:
                stream = _Stream(encoder, send, Headers(scope=scope))
                await stream.carry(reply, meta, decoded.held_tools, service.limits.keep_alive_s)
                return
            await _relay(reply, meta, encoder, _discard, CutCalls(is_held=lambda _: True))
        await Response(await encoder.finish(), media_type="application/json")(scope, receive, send)


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it as soon as the client leaves. The body has been read."""

    async def client_left() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    worker, watcher = asyncio.create_task(work), asyncio.create_task(client_left())
    try:
        await asyncio.wait((worker, watcher), return_when=asyncio.FIRST_COMPLETED)
    finally:
        worker.cancel()
        watcher.cancel()
        await asyncio.gather(worker, watcher, return_exceptions=True)
    if not worker.cancelled():
        worker.result()


class _Stream:
    def __init__(self, encoder: Encoder, send: Send, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self._encoder = encoder
        self._send = send
        self._written_s = time.monotonic()
        self._blocked = False  # by a slow reader

    async def carry(
        self, reply: Reply, meta: ResponseMeta, held_tools: frozenset[str], keep_alive_s: float
    ) -> None:
        cut_calls = CutCalls(held_tools.__contains__, quirks.needs_to_see_cut_calls(self._headers))
        opening = self._encoder.start()
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await self._write(opening)
        # A task of its own, because a timeout around each read would cost more than the token does.
        heartbeat = asyncio.create_task(self._keep_alive(keep_alive_s))
        try:
            try:
                await _relay(reply, meta, self._encoder, self._write, cut_calls)
            finally:
                heartbeat.cancel()
                reply.close()  # now, not after a slow reader has taken the ending
            ending = await self._encoder.finish()
        except OSError:
            return  # how some ASGI servers say that the client has left
        except Exception as error:  # The status line is gone, so only the stream itself can say it.
            ending = self._encoder.abort(quirks.in_stream(typed(error), self._headers))
        await self._send({"type": "http.response.body", "body": ending, "more_body": False})

    async def _write(self, data: bytes) -> None:
        self._blocked = True
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._blocked, self._written_s = False, time.monotonic()

    async def _keep_alive(self, period_s: float) -> None:
        with suppress(OSError):
            while True:
                left_s = period_s if self._blocked else self._written_s + period_s - time.monotonic()
                if left_s > 0:
                    await asyncio.sleep(left_s)
                else:
                    await self._write(_KEEP_ALIVE + self._encoder.alive())


async def _discard(data: bytes) -> None:
    """A whole response is written at its end."""


async def _relay(
    reply: Reply,
    meta: ResponseMeta,
    encoder: Encoder,
    write: Callable[[bytes], Awaitable[None]],
    cut_calls: CutCalls,
) -> None:
    """Feed the encoder each batch of events, until the last. Raises the failure, if there is one."""
    called = False
    while events := await reply.read():
        batches, failure = fold(cut_calls.spoil(events))
        data = b""
        for index, batch in batches.items():
            if batch.prompt_scores:  # a long prompt's take seconds to write out
                first, batch.prompt_scores = EventBatch(prompt_scores=batch.prompt_scores), None
                await write(await in_tenant_thread(partial(encoder.feed, index, first)))
            while len(batch.scores) > _SCORES_AT_ONCE:
                early, batch.scores[:_SCORES_AT_ONCE] = batch.scores[:_SCORES_AT_ONCE], []
                await write(encoder.feed(index, EventBatch(scores=early)))
                await asyncio.sleep(0)
            data += encoder.feed(index, batch)
            called = called or CallMade in map(type, batch.parts)
            if batch.finished:
                _log_withheld(batch.finished)
                if meta.choices == 1 and not called:
                    failure = failure or _overflow(batch.finished, meta)
        if data:
            await write(data)
        if failure:
            raise failure


def _log_withheld(finished: Finished) -> None:
    if closure := finished.closure:
        for call in closure.withheld:
            name, tokens = repr(call.name) if call.name else "a tool", finished.completion_tokens
            logger.warning(
                "A call of %s was withheld as %s (%s, %d tokens)", name, call.reason, closure.cause, tokens
            )


def _overflow(finished: Finished, meta: ResponseMeta) -> CallOutgrewContext | None:
    closure = finished.closure
    if not (closure and closure.cause == "context" and closure.withheld and finished.reason == "length"):
        return None
    needs_tokens = finished.completion_tokens + 1
    error = CallOutgrewContext.of(meta.prompt_tokens, meta.context_tokens, "messages", needs_tokens)
    error.closure = closure
    return error


async def _submit(service: Service, requests: Sequence[Request]) -> Reply:
    """One reply for all requests. If one is refused, none runs on."""
    if len(requests) == 1:
        return await service.submit(requests[0])
    parts: list[Reply] = []
    try:
        for request in requests:
            parts.append(await service.submit(request))
            check_logprob_count(request, sum(part.prompt_tokens for part in parts), service.limits)
    except BaseException:
        for part in parts:
            part.close()
        raise
    return Reply.merged(parts)
