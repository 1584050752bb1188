"""A service that fills real `Reply`s from a script, and a way to call the app around it."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock

import httpx
import uvicorn

from wholeturn.api import HttpOptions, create_app
from wholeturn.core.events import CallMade, Finished, ReasoningDelta, TextDelta
from wholeturn.core.limits import Limits
from wholeturn.core.request import ToolCall
from wholeturn.service import Service
from wholeturn.service.reply import Reply

HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = (TextDelta("Hi"), TextDelta(" there"), Finished("stop", 2))
FULL_TURN = (
    ReasoningDelta("The lamp "),
    ReasoningDelta("is off."),
    TextDelta("好的 \u2028"),
    TextDelta("🌻"),
    CallMade(0, ToolCall("call_a", "set_lamp", '{"on": true}')),
    CallMade(1, ToolCall("call_b", "ring", "{}")),
    Finished("tool_calls", 30, reasoning_tokens=5),
)
# The smallest body of each generating route.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 50},
}


class FakeService:
    """Plays `script` on every choice, an event a loop turn. Without a terminal event, it never ends."""

    names = ("org/tiny", "adapter")
    max_model_len = 2048
    healthy = True
    control = AsyncMock(adapters=("adapter",))
    require_model = Service.require_model

    def __init__(self, script=PLAIN, *, refusal=None, warnings=(), **limits):
        self.script, self.refusal, self.warnings = script, refusal, warnings
        self.limits = Limits(**limits)
        self.requests, self.replies, self.counted = [], [], []
        self.open = 0
        self.submitted, self.idle = asyncio.Event(), asyncio.Event()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def submit(self, request):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        reply = Reply(self.names[0], 7, request.n, self.warnings)
        self.replies.append(reply)
        self.open += 1
        reply.on_close(asyncio.create_task(self._play(reply)).cancel)
        reply.on_close(self._closed)
        self.submitted.set()
        return reply

    async def _play(self, reply):
        for event in self.script:
            for index in reversed(range(reply.choices)):
                await asyncio.sleep(0)
                reply.put(index, event)

    def _closed(self):
        self.open -= 1
        if not self.open:
            self.idle.set()

    async def tokenize(self, request):
        self.requests.append(request)
        return (104, 105)

    def detokenize(self, ids):
        return bytes(ids).decode()

    def token_strings(self, ids):
        return [chr(token) for token in ids]

    async def metrics(self):
        return "wholeturn_up 1\n"

    def count_http(self, route, method, status):
        self.counted.append((route, method, status))


def client_of(service, **options) -> httpx.AsyncClient:
    app = create_app(service, HttpOptions(**options))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


async def post(service, path, **fields) -> httpx.Response:
    async with client_of(service) as client:
        return await client.post(path, json=BODIES.get(path, {}) | fields)


async def decoded(path, **fields):
    """The request that the service gets."""
    service = FakeService()
    response = await post(service, path, **fields)
    assert response.status_code == 200, response.text
    return service.requests[0]


def events_of(response) -> list:
    assert response.headers["content-type"].startswith("text/event-stream")
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


@asynccontextmanager
async def listening(service, **options) -> AsyncIterator[str]:
    """The app on a real loopback socket."""
    app = create_app(service, HttpOptions(**options))
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="off", ws="none"))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup()
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        await server.shutdown()
