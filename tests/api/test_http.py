"""What HTTP adds: keys, ids, limits, errors, keep-alive, and clients that leave."""

import asyncio
import json

import httpx
import pytest

from tests.api.fake import BODIES, HELLO, FakeService, client_of, listening, post
from wholeturn.api import bodies
from wholeturn.core.errors import Overloaded
from wholeturn.core.events import Finished, TextDelta
from wholeturn.core.logs import request_id
from wholeturn.protocol.body import MAX_DEPTH, MAX_SEPARATORS

CHAT = "/v1/chat/completions"
OPEN_PATHS = ["/health", "/ping", "/version", "/metrics"]


async def test_the_small_routes():
    service = FakeService()
    async with client_of(service) as client:
        cards = (await client.get("/v1/models")).json()["data"]
        assert [(card["id"], card["max_model_len"], card["root"], card["parent"]) for card in cards] == [
            ("org/tiny", 2048, "org/tiny", None),
            ("adapter", 2048, "org/tiny", "org/tiny"),
        ]
        assert "embeddings, pooling" in (await client.post("/v1/embeddings")).json()["error"]["message"]
        assert (await client.get("/v1/models/org/tiny")).json() == cards[0]
        assert (await client.get("/v1/models/other")).json()["error"]["code"] == "model_not_found"
        assert (await client.get("/metrics")).text == "wholeturn_up 1\n"
        assert (await client.get("/version")).json()["version"][0].isdigit()
        assert (await client.get("/health")).status_code == 200
        service.healthy = False
        assert [(await client.get(path)).status_code for path in ("/health", "/ping")] == [503, 503]


async def test_tokenize_and_detokenize():
    service = FakeService()
    answer = (await post(service, "/tokenize", prompt="hi", return_token_strs=True)).json()
    assert answer == {"count": 2, "max_model_len": 2048, "tokens": [104, 105], "token_strs": ["h", "i"]}
    await post(service, "/tokenize", messages=HELLO, add_generation_prompt=False)
    assert service.requests[0].prompt.source == "hi"
    assert not service.requests[1].prompt.add_generation_prompt
    assert (await post(service, "/detokenize", tokens=[104, 105])).json() == {"prompt": "hi"}
    assert (await post(service, "/detokenize", tokens=[], model="other")).status_code == 404


@pytest.mark.filterwarnings("error")
async def test_openapi_describes_the_bodies():
    async with client_of(FakeService()) as client:
        document = (await client.get("/openapi.json")).json()
    reference = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"][
        "$ref"
    ]
    assert "on_limit" in document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        (b"", None, "not valid JSON"),
        (b'{"messages": [', None, "line 1 column 15"),
        (b"[]", None, "JSON object"),
        (b'{"a": "\xff"}', None, "UTF-8"),
        (b'{"temperature": NaN}', "temperature", "finite"),
        (b'{"guided_json": {"maximum": 1e999}}', "guided_json.maximum", "finite"),
        (b'{"seed": ' + b"9" * 5000 + b"}", None, "digits"),
        (b'{"stop": ["a\\ud83c"]}', "stop[0]", "surrogate"),
        (b'{"metadata": {"\\udc00": 1}}', "metadata", "surrogate"),
        (b'{"tools": ' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", "tools", "nested"),
        (b"[" * 500_000, None, "nested"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_a_malformed_body_is_a_400_that_says_why(body, param, cause):
    async with client_of(FakeService()) as client:
        response = await client.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


async def test_a_large_body_with_a_byte_order_mark_and_no_content_type_is_read():
    service, text = FakeService(), "🌻" * 200_000
    async with client_of(service) as client:
        await client.post(
            CHAT, content=json.dumps({"messages": [{"role": "user", "content": text}]}).encode("utf-8-sig")
        )
    assert service.requests[0].prompt.messages[0].content == text


async def test_deeply_nested_parts_are_read_not_crashed_on():
    part = "a"
    for _ in range(MAX_DEPTH - 10):
        part = {"type": "thinking", "thinking": part}
    service = FakeService()
    await post(service, CHAT, messages=[{"role": "assistant", "content": part}])
    assert service.requests[0].prompt.messages[0].reasoning == "a"


async def test_the_body_limit_holds_with_and_without_a_declared_length():
    async def endless():
        while True:
            yield b" " * 64

    body = json.dumps(BODIES[CHAT]).encode()
    async with client_of(FakeService(max_body_bytes=100)) as client:
        assert (await client.post(CHAT, content=body.ljust(100))).status_code == 200
        for content in (body.ljust(101), endless()):
            response = await client.post(CHAT, content=content)
            assert response.status_code == 413
            assert "max_body_bytes" in response.json()["error"]["message"]


async def test_a_body_of_too_many_values_is_refused():
    async with client_of(FakeService()) as client:
        assert (await client.post(CHAT, content=b"[" + b"0," * MAX_SEPARATORS + b"0]")).status_code == 413


async def test_a_body_that_stops_arriving_is_a_408(monkeypatch):
    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(bodies, "_BODY_SILENCE_S", 0.01)
    async with client_of(FakeService()) as client:
        assert (await client.post(CHAT, content=stalled())).status_code == 408


async def test_404_and_405_have_each_vendors_shape_and_bounded_labels():
    service = FakeService()
    async with client_of(service) as client:
        assert (await client.get("/nothing")).json()["error"]["code"] == "not_found"
        assert (
            "'resp_1' was not found" in (await client.get("/v1/responses/resp_1")).json()["error"]["message"]
        )
        response = await client.request("BREW", CHAT)
        assert (response.headers["allow"], response.json()["error"]["code"]) == ("POST", "method_not_allowed")
        answer = (await client.post("/v1/messages/batches")).json()
        assert (answer["type"], answer["error"]["type"]) == ("error", "not_found_error")
        await client.get("/v1/models/adapter")
    assert service.counted == [
        ("other", "GET", 404),
        ("/v1/responses/{id}", "GET", 404),
        (CHAT, "other", 405),
        ("other", "POST", 404),
        ("/v1/models/{name:path}", "GET", 200),
    ]


@pytest.mark.parametrize("path", BODIES)
async def test_a_full_queue_is_a_429_with_retry_after_even_for_a_stream(path):
    response = await post(FakeService(refusal=Overloaded("Full.")), path, stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["type"] == "rate_limit_error"


async def test_an_unexpected_exception_is_a_typed_500_whose_text_stays_in_the_log(caplog):
    response = await post(FakeService(refusal=KeyError("private")), CHAT)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert "private" not in response.text and "private" in caplog.text
    assert response.headers["x-request-id"]


async def test_every_route_but_four_needs_the_key_before_its_body_is_read():
    async def untouched():
        pytest.fail("The body was read.")
        yield b""

    async with client_of(FakeService(), api_keys=("first", "second")) as client:
        for path in OPEN_PATHS:
            assert (await client.get(path)).status_code == 200
        for path in [
            *BODIES,
            "/tokenize",
            "/detokenize",
            "/v1/models",
            "/openapi.json",
            "/health/x",
        ]:
            assert (await client.post(path, content=untouched())).status_code == 401
        for headers, status in [
            ({"authorization": "Bearer first"}, 200),
            ({"authorization": "bearer second"}, 200),
            ({"x-api-key": "second", "authorization": "Bearer other"}, 200),
            ({"authorization": "Bearer firs"}, 401),
            ({"authorization": "Basic first"}, 401),
            ({"x-api-key": "fïrst".encode()}, 401),
        ]:
            assert (await client.get("/v1/models", headers=headers)).status_code == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
async def test_a_root_path_works_whether_or_not_the_proxy_strips_it(prefix):
    async with client_of(FakeService(), api_keys=("k",), root_path="/llm") as client:
        assert (await client.get(f"{prefix}/health")).status_code == 200
        assert (await client.post(f"{prefix}/v1/messages")).json()["type"] == "error"
        assert (await client.get(f"{prefix}/v1/models", headers={"x-api-key": "k"})).status_code == 200


async def test_only_allowed_origins_pass_a_preflight_and_it_needs_no_key():
    async with client_of(FakeService(), api_keys=("k",), allowed_origins=("http://app.test",)) as client:
        for origin, status in [("http://app.test", 200), ("http://other.test", 400)]:
            headers = {"origin": origin, "access-control-request-method": "POST"}
            assert (await client.options(CHAT, headers=headers)).status_code == status


async def test_a_clients_request_id_is_used_only_if_short_and_plain():
    class Logging(FakeService):
        async def submit(self, request):
            self.logged_as = request_id.get()
            return await super().submit(request)

    service = Logging()
    async with client_of(service) as client:
        for given, kept in [
            ("job-1", True),
            ("job-1", True),
            ("a b", False),
            ("%s", False),
            ("a" * 65, False),
        ]:
            response = await client.post(CHAT, json=BODIES[CHAT], headers={"x-request-id": given})
            assert response.headers["x-request-id"] == service.logged_as
            assert (service.logged_as == given) is kept
    assert len({request.id for request in service.requests}) == 5


@pytest.mark.parametrize("path", BODIES)
async def test_a_silent_stream_is_kept_alive(path):
    service = FakeService(script=(), keep_alive_s=0.01)
    async with (
        listening(service) as url,
        httpx.AsyncClient(base_url=url) as client,
        client.stream("POST", path, json=BODIES[path] | {"stream": True}) as response,
    ):
        lines = response.aiter_lines()
        while await anext(lines) != ": keep-alive":
            pass
        await anext(lines)
        event = await anext(lines)  # Codex, for one, does not count the comment
        names = {"/v1/responses": "event: response.in_progress", "/v1/messages": "event: ping"}
        assert event == names[path] if path in names else json.loads(event[6:])["choices"][0]["index"] == 0
        service.replies[0].put(0, TextDelta("late"))
        service.replies[0].put(0, Finished("stop", 1))
        assert '"late"' in "".join([line async for line in lines])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_client_that_leaves_frees_its_work(path, stream):
    service = FakeService(script=[TextDelta("endless")], keep_alive_s=600)
    async with listening(service) as url, httpx.AsyncClient(base_url=url) as client, asyncio.timeout(30):
        asking = asyncio.create_task(client.post(path, json=BODIES[path] | {"stream": stream}))
        await service.submitted.wait()
        assert service.open == 1
        asking.cancel()
        await service.idle.wait()
    assert service.counted == [(path, "POST", 200 if stream else 499)]


async def test_a_client_that_leaves_during_admission_cancels_it():
    class Slow(FakeService):
        async def submit(self, request):
            self.submitted.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.idle.set()

    service = Slow()
    async with listening(service) as url, httpx.AsyncClient(base_url=url) as client, asyncio.timeout(30):
        asking = asyncio.create_task(client.post(CHAT, json=BODIES[CHAT]))
        await service.submitted.wait()
        asking.cancel()
        await service.idle.wait()
    assert service.counted == [(CHAT, "POST", 499)]


async def test_a_handler_cancelled_by_its_host_frees_its_work():
    """Ray Serve cancels the task, where uvicorn sends a message."""
    service = FakeService(script=())
    asking = asyncio.create_task(post(service, CHAT, stream=True))
    await service.submitted.wait()
    asking.cancel()
    await asyncio.wait([asking])
    assert service.open == 0
