"""Web pages cannot use a keyless server, and no client can hold a connection for ever."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn

from tests.api.fake import BODIES, HELLO, FakeService, client_of, listening
from tests.api.scripted import ASK, served
from tests.support.scripted import Script, scripted_service
from wholeturn.api import create_app
from wholeturn.assembly.groups import ListenFlags
from wholeturn.cli.lifetime import HttpServer
from wholeturn.cli.listening import server_config
from wholeturn.core.events import Finished, TextDelta
from wholeturn.turn.insight.tracing import Tracer

CHAT = "/v1/chat/completions"
ELSEWHERE = "https://elsewhere.example"


@pytest.mark.parametrize(
    ("headers", "options", "flag"),
    [
        ({}, {}, None),
        ({"origin": ELSEWHERE}, {}, "--allowed-origins"),
        ({"origin": "null"}, {}, "--allowed-origins"),
        ({"origin": "http://localhost:3000", "host": "localhost:8000"}, {}, "--allowed-origins"),
        ({"origin": "http://localhost:8000", "host": "localhost:8000"}, {}, None),
        ({"origin": ELSEWHERE, "sec-fetch-site": "same-origin"}, {}, None),
        ({"origin": ELSEWHERE}, {"allowed_origins": (ELSEWHERE,)}, None),
        ({"host": "[::1]:8000"}, {}, None),
        ({"host": "localhost.elsewhere.example"}, {}, "--allowed-hosts"),
        ({"host": "elsewhere.example", "origin": "http://elsewhere.example"}, {}, "--allowed-hosts"),
        ({"host": "LLM.example:80"}, {"allowed_hosts": ("llm.example",)}, None),
        ({"host": "llm.example", "origin": "app://editor", "x-api-key": "k"}, {"api_keys": ("k",)}, None),
    ],
)
async def test_a_foreign_origin_or_host_is_refused_by_its_flag(headers, options, flag):
    service = FakeService()
    async with (
        listening(service, **options) as url,
        httpx.AsyncClient(base_url=url, headers=headers) as client,
    ):
        answer = await client.post(CHAT, content=json.dumps({"messages": HELLO}))
        others = [(await client.get(path)).status_code for path in ("/v1/models", "/health", "/live")]
    status = 403 if flag else 200
    assert (answer.status_code, others, len(service.requests)) == (status, [status, 200, 200], not flag)
    assert (flag or "") in answer.text


async def test_each_key_is_a_tenant_on_every_route():
    service, counting = (
        FakeService(),
        {"/tokenize": {"prompt": "Hi"}, "/v1/messages/count_tokens": {"messages": HELLO}},
    )
    tenants = []
    async with client_of(service, api_keys=("first", "second")) as client:
        for headers in ({"x-api-key": "first"}, {"authorization": "Bearer first"}, {"x-api-key": "second"}):
            service.requests.clear()
            for path, body in (BODIES | counting).items():
                await client.post(path, json=body, headers=headers)
            (tenant,) = {request.tenant for request in service.requests}
            tenants.append(tenant)
    assert tenants[0] == tenants[1] != tenants[2] and all(tenants) and "first" not in tenants[0]


@asynccontextmanager
async def connected(service):
    """A socket with little buffer, and the real server that it is connected to."""
    server = uvicorn.Server(server_config(create_app(service), ListenFlags(), service.limits))
    listener = socket.create_server(("127.0.0.1", 0))
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup([listener])
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        client.connect(listener.getsockname())
        client.setblocking(False)
        await asyncio.sleep(0.05)
        yield client, server.server_state.connections
    await server.shutdown([listener])


def posting(**fields):
    body = json.dumps({"messages": HELLO} | fields)
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def until_dropped(connections):
    assert connections
    async with asyncio.timeout(20):
        while connections:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    "pieces", [[], [b"GET / HT"], [posting(), b"\r\n"], [posting(), b"GET / HTTP/1.1\r\nA:"]]
)
async def test_a_silent_or_half_sent_connection_is_closed(pieces):
    async with connected(FakeService(idle_connection_s=0.3)) as (client, connections):
        for piece in pieces:
            client.send(piece)
            await asyncio.sleep(0.1)
        await until_dropped(connections)


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nA: "])
async def test_a_head_with_no_end_is_refused(start):
    async with connected(FakeService()) as (client, connections):
        assert connections
        with pytest.raises(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(client, start + b"a" * (32 << 20))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_nobody_reads_is_dropped_and_a_slow_readers_is_not(stream):
    script = [*[TextDelta("x" * 1_000_000)] * 24, Finished("stop", 1)]
    async with connected(service := FakeService(script, unread_timeout_s=0.5)) as (client, connections):
        client.send(posting(stream=stream))
        await until_dropped(connections)
        await asyncio.wait_for(service.idle.wait(), 5)
    async with connected(FakeService(script, unread_timeout_s=0.5)) as (client, _):
        client.send(posting(stream=stream))
        data = bytearray()
        while (b"[DONE]" if stream else b"total_tokens") not in data[-2000:]:
            data += await asyncio.get_running_loop().sock_recv(client, 1 << 16) or pytest.fail("it was cut")
            await asyncio.sleep(0.002)


async def test_one_keys_large_bodies_do_not_hold_up_anothers():
    service, order = FakeService(), []
    body = {"messages": [{"role": "user", "content": "x" * 200_000}]}
    async with client_of(service, api_keys=("greedy", "modest")) as client:

        async def send(key):
            await client.post(CHAT, json=body, headers={"x-api-key": key})
            order.append(key)

        await asyncio.gather(*map(send, ["greedy"] * 30 + ["modest"]))
    assert order.index("modest") < 5


async def test_each_request_ends_with_one_line_in_the_log(caplog):
    caplog.set_level("INFO", "wholeturn")
    async with served() as http:
        await http.ask(CHAT, messages=ASK)
        await http.ask(CHAT, messages=ASK, temperature="secret")
        await http.ask(CHAT, Script('"ab"', fault="illegal"), messages=ASK, guided_regex="a+")
    endings = [record.fields["ending"] for record in caplog.records if hasattr(record, "fields")]
    assert endings == ["stop", "invalid_request", "generation_fault"] and "secret" not in caplog.text


async def test_a_request_that_is_still_arriving_when_the_port_closes_is_answered():
    listener, request = socket.create_server(("127.0.0.1", 0)), posting()
    async with scripted_service() as service:
        server = HttpServer(server_config(create_app(service), ListenFlags(), service.limits))
        async with server.serving(listener):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(request[:-1])
            while not server.server_state.tasks:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            draining = asyncio.create_task(server.drain(service, terminated=False))
            while listener.fileno() != -1:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            writer.write(request[-1:])
            assert b'"content":"Hello"' in await reader.read()
            await draining
            writer.close()


async def test_a_long_trace_is_finished_off_the_event_loop(monkeypatch):
    threads, trace = [], Tracer.trace
    monkeypatch.setattr(
        Tracer, "trace", lambda *given: threads.append(threading.get_ident()) or trace(*given)
    )
    async with served() as http:
        for count in (5, 400):
            answer = await http.ask(CHAT, " ".join(map(str, range(count))), messages=ASK, trace=True)
            assert answer.json()["choices"][0]["trace"]["tokens"]
    assert [thread == threading.get_ident() for thread in threads] == [True, False]
