"""Submits an exchange and carries its events to the client, streamed or whole.

However the handler ends, the reply is closed. A stream that has begun always gets an ending.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wholeturn.api.encoding import Encoder, Exchange, Heading, Passage, fold
from wholeturn.api.errors import typed
from wholeturn.core.request import Request
from wholeturn.service.reply import Reply

if TYPE_CHECKING:
    from wholeturn.service import Service

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
_KEEP_ALIVE = ": keep-alive\n\n"


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Response(text.encode(errors="replace"), status, headers, "application/json")


class Delivery(Response):
    """The response to an exchange. It is admitted before any header is sent, so a refusal has its status."""

    def __init__(self, service: "Service", exchange: Exchange) -> None:
        super().__init__()
        self._service = service
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(receive, self._deliver(scope, receive, send))

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        async with await _submit(self._service, exchange.requests) as reply:
            warnings = (*exchange.warnings, *reply.warnings)
            heading = Heading(
                exchange.requests[0].id,
                int(time.time()),
                reply.model,
                reply.prompt_tokens,
                reply.choices,
                warnings,
            )
            encoder = exchange.encoder(heading)
            if exchange.stream:
                await _stream(reply, encoder, send, self._service.limits.keep_alive_s)
                return
            passages: dict[int, Passage] = {}
            while events := await reply.read():
                if failure := fold(events, passages):
                    raise failure
        await json_response(encoder.whole(passages))(scope, receive, send)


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


async def _stream(reply: Reply, encoder: Encoder, send: Send, keep_alive_s: float) -> None:
    async def write(text: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    opening = encoder.start()
    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    await write(opening)
    try:
        ending = await _relay(reply, encoder, write, keep_alive_s)
    except OSError:
        return  # how some ASGI servers say that the client has left
    except Exception as error:  # The status line is gone, so only the stream itself can say it.
        ending = encoder.abort(typed(error))
    reply.close()  # now, not after a slow reader has taken the ending
    await write(ending, more=False)


async def _relay(
    reply: Reply, encoder: Encoder, write: Callable[[str], Awaitable[None]], keep_alive_s: float
) -> str:
    """Write each batch of events at once, and return the text that ends the stream."""
    clock = asyncio.get_running_loop().time
    written_at = clock()
    while True:
        try:
            async with asyncio.timeout_at(written_at + keep_alive_s):
                events = await reply.read()
        except TimeoutError:
            text = _KEEP_ALIVE
        else:
            if not events:
                return encoder.finish()
            passages: dict[int, Passage] = {}
            failure = fold(events, passages)
            text = "".join([encoder.feed(index, passage) for index, passage in passages.items()])
            if failure:
                return text + encoder.abort(failure)
        if text:
            await write(text)
            written_at = clock()


async def _submit(service: "Service", requests: Sequence[Request]) -> Reply:
    """One reply for all requests, with their choices numbered in order. If one is refused, none runs on."""
    if len(requests) == 1:
        return await service.submit(requests[0])
    parts: list[Reply] = []
    try:
        for request in requests:
            parts.append(await service.submit(request))
    except BaseException:
        for part in parts:
            part.close()
        raise
    merged = Reply(
        parts[0].model,
        sum(part.prompt_tokens for part in parts),
        sum(part.choices for part in parts),
        tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )

    async def forward(part: Reply, first_index: int) -> None:
        while events := await part.read():
            for index, event in events:
                merged.put(first_index + index, event)

    for at, part in enumerate(parts):
        merged.on_close(part.close)
        merged.on_close(asyncio.create_task(forward(part, at * part.choices)).cancel)
    return merged
