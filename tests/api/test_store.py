"""Stored responses: through the official client, and the bounds of the store."""

import asyncio
import json
import sqlite3
from contextlib import closing

import httpx
import openai
import pytest

from tests.api.fake import FULL_TURN, FakeService, client_of, listening
from tests.api.scripted import served
from wholeturn.api import create_app
from wholeturn.api import store as store_module
from wholeturn.api.store import ResponseStore, StoreOptions
from wholeturn.core.errors import SetupError

RESPONSES = "/v1/responses"


async def test_a_conversation_is_continued_fetched_and_deleted_by_its_own_key_alone():
    service = FakeService(FULL_TURN)
    async with (
        listening(service, api_keys=("a", "b")) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="a") as client,
    ):
        first = await client.responses.create(model="", input="One", instructions="Forgotten")
        async with client.responses.stream(model="", input="Two", previous_response_id=first.id) as stream:
            second = await stream.get_final_response()
        assert await client.responses.retrieve(first.id) == first
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        await client.responses.create(model="", input=[{"role": "user", "content": "One"}, *references])
        assert service.requests[2].prompt.messages == service.requests[1].prompt.messages[:2]

        other = client.with_options(api_key="b", default_headers={"x-api-key": "wrong"})
        for forbidden in (
            other.responses.retrieve(first.id),
            other.responses.delete(first.id),
            other.responses.create(model="", input="Hi", previous_response_id=first.id),
            other.responses.create(model="", input=references),
        ):
            with pytest.raises(openai.APIStatusError, match="was not found"):
                await forbidden

        await client.responses.delete(first.id)
        for gone in (
            client.responses.retrieve(first.id),
            client.responses.create(model="", input=references),
        ):
            with pytest.raises(openai.APIStatusError, match="was not found"):
                await gone
        await client.responses.create(model="", input="Three", previous_response_id=second.id)
    messages = service.requests[-1].prompt.messages
    assert [message.content[:3] for message in messages] == ["One", "好的 ", "Two", "好的 ", "Thr"]
    assert (messages[1].reasoning, len(messages[1].calls)) == ("The lamp is off.", 2)


@pytest.mark.parametrize(
    ("options", "store", "said"),
    [
        (StoreOptions(), False, "store: false"),
        (StoreOptions("off"), True, "--store off"),
        (StoreOptions(store_bytes=99), True, "expired"),
    ],
)
async def test_a_response_that_is_not_kept_says_so(options, store, said):
    async with client_of(FakeService(), store=options) as client:
        answer = (await client.post(RESPONSES, json={"input": "Hi", "store": store})).json()
        fetched = await client.get(f"{RESPONSES}/{answer['id']}")
    assert (answer["store"], fetched.status_code, "warnings" in answer) == (False, 404, said == "expired")
    assert said in fetched.text


async def test_an_id_that_is_used_again_names_the_later_response():
    async with client_of(service := FakeService()) as client:
        for text in ("One", "Two"):
            assert (await client.post(RESPONSES, json={"input": text, "request_id": "job"})).json()["store"]
        await client.post(RESPONSES, json={"input": "Three", "previous_response_id": "resp_job"})
    assert service.requests[-1].prompt.messages[0].content == "Two"


async def test_a_named_file_outlives_the_server(tmp_path):
    for options, lasts in ((StoreOptions(), False), (StoreOptions(str(tmp_path / "kept.sqlite")), True)):
        async with client_of(FakeService(), store=options) as first:
            path = f"{RESPONSES}/{(await first.post(RESPONSES, json={'input': 'Hi'})).json()['id']}"
        async with client_of(FakeService(), store=options) as later:
            assert (await later.get(path)).is_success == lasts


async def save(store, owner, name, text="x"):
    given = json.dumps([{"role": "user", "content": name + text}]).encode()
    return await store.run("save", owner, name, b"{}", given, {f"item_{name}": b"{}"})


async def kept(store, owner, name):
    """Whether a response is there. Its parts must agree."""
    parts = [await store.run(part, owner, name) for part in ("response", "conversation")]
    (answer,) = set(map(bool, [*parts, await store.run("items", owner, [f"item_{name}"])]))
    return answer


async def test_the_store_is_bounded_in_age_and_size_and_the_greediest_key_gives_way():
    now_s = 0
    store = ResponseStore(StoreOptions(store_bytes=50_000, store_age_s=100), lambda: now_s)
    assert await save(store, "modest", "r")
    for now_s in range(20):
        assert await save(store, "greedy", f"r{now_s}", "x" * 10_000)
        assert await kept(store, "greedy", "r0")
    assert not await save(store, "greedy", "vast", "x" * 49_500)
    assert [n for n in range(20) if await kept(store, "greedy", f"r{n}")] == [0, 17, 18, 19]
    assert await kept(store, "modest", "r")
    now_s = 101
    assert not await kept(store, "modest", "r")


def bytes_in(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


async def test_deleted_text_leaves_the_disk_with_the_last_response_that_holds_it(tmp_path):
    async with client_of(FakeService(), store=StoreOptions(str(tmp_path / "store"))) as client:
        first = (await client.post(RESPONSES, json={"input": "hush " * 2000})).json()["id"]
        body = {"input": "More", "previous_response_id": first}
        second = (await client.post(RESPONSES, json=body)).json()["id"]
        await client.delete(f"{RESPONSES}/{first}")
        assert (await client.post(RESPONSES, json=body)).json()["error"][
            "code"
        ] == "previous_response_not_found"
        assert b"hush" in bytes_in(tmp_path)
        await client.delete(f"{RESPONSES}/{second}")
        assert b"hush" not in bytes_in(tmp_path)


async def test_an_idle_store_forgets_on_time(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_SWEEP_EVERY_S", 0.02)
    now_s = 0
    store = ResponseStore(StoreOptions(str(tmp_path / "store"), store_age_s=100), lambda: now_s)
    assert await save(store, "me", "r", "hush") and b"hush" in bytes_in(tmp_path)
    now_s = 101
    async with asyncio.timeout(20):
        while b"hush" in (tmp_path / "store").read_bytes():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("way", ["previous_response_id", "references", "sent again"])
async def test_a_conversation_takes_space_in_proportion_to_its_length(way, tmp_path):
    file, sizes, history, previous = tmp_path / "store", [], [], None
    async with client_of(FakeService(), store=StoreOptions(str(file))) as client:
        for turn in range(60):
            history.append({"role": "user", "content": f"{turn} " + "words " * 300})
            body = (
                {"input": history[-1:], way: previous}
                if way == "previous_response_id"
                else {"input": history}
            )
            answer = (await client.post(RESPONSES, json=body)).json()
            previous, said = answer["id"], {"role": "assistant", "content": "Hi there"}
            history.append({"id": answer["output"][0]["id"]} if way == "references" else said)
            sizes.append(file.stat().st_size)
    assert sizes[59] - sizes[29] < 1.3 * (sizes[29] - sizes[0])


async def test_a_locked_store_holds_up_nobody_else(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_WAIT_S", 1.0)
    async with client_of(FakeService(), store=StoreOptions(str(tmp_path / "store"))) as client:
        path = f"{RESPONSES}/{(await client.post(RESPONSES, json={'input': 'Hi'})).json()['id']}"
        with closing(sqlite3.connect(tmp_path / "store")) as other:
            other.execute("BEGIN IMMEDIATE")
            saving = asyncio.gather(*(client.post(RESPONSES, json={"input": "Hi"}) for _ in range(40)))
            await asyncio.sleep(0.2)
            assert (await client.post("/detokenize", json={"tokens": [104]})).is_success and not saving.done()
            assert {each.json()["store"] for each in await saving} == {False}
            assert (await client.get(path)).is_success
            assert (await client.delete(path)).json()["error"]["code"] == "store_unavailable"
        assert (await client.delete(path)).is_success


VERSION_1 = """
PRAGMA journal_mode = WAL; PRAGMA application_id = 1465143886; PRAGMA user_version = 1;
CREATE TABLE records (owner, key, response, made_s, used_s, size, body, UNIQUE (owner, key));
CREATE TABLE owners (owner PRIMARY KEY, size);
"""


async def test_a_file_of_version_1_opens_whole(tmp_path):
    one, two = ({"id": f"msg_{n}", "role": "assistant", "content": f"Answer {n}"} for n in (1, 2))
    talk = [{"role": "user", "content": "Ä"}, one, {"role": "user", "content": "B"}, two]
    records = {
        ("me", "r1"): {"item/msg_1": one, "conversation/r1": talk[:2], "response/r1": {"output": [one]}},
        ("me", "r2"): {"item/msg_2": two, "conversation/r2": talk, "response/r2": {"output": [two]}},
        ("you", "partly"): {"conversation/partly": talk[:1]},
    }
    with closing(sqlite3.connect(tmp_path / "store")) as old, old:
        old.executescript(VERSION_1)
        for (owner, name), bodies in records.items():
            rows = [(owner, key, name, json.dumps(body).encode()) for key, body in bodies.items()]
            old.executemany("INSERT INTO records VALUES (?, ?, ?, 5, 5, 9, ?)", rows)
    for _ in range(2):
        store = ResponseStore(StoreOptions(str(tmp_path / "store")), lambda: 10)
        for (owner, _), bodies in records.items():
            for key, body in bodies.items():
                kind, name = key.split("/")
                found = await (
                    store.run("items", owner, [name]) if kind == "item" else store.run(kind, owner, name)
                )
                assert json.loads(found[name] if kind == "item" else found) == body
    assert await store.run("conversation", "me", "partly") is None
    assert await store.run("delete", "you", "partly") and not await store.run("conversation", "you", "partly")


def test_a_file_that_is_not_our_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "text").write_text("Some notes, long enough to be no database.")
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE theirs (a)").connection.close()
    before = (tmp_path / "other").read_bytes()
    for name in ("text", "other", "no/folder"):
        with pytest.raises(SetupError, match="--store"):
            ResponseStore(StoreOptions(str(tmp_path / name)))
    assert (tmp_path / "other").read_bytes() == before


async def test_a_full_disk_costs_neither_the_answer_nor_what_is_stored(tmp_path):
    store = ResponseStore(StoreOptions(str(tmp_path / "store")))
    app = create_app(FakeService(), store=store.run)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        first = (await client.post(RESPONSES, json={"input": "Hi"})).json()
        store._database._execute("PRAGMA max_page_count = 1")
        body = {"input": "x" * 99_999, "previous_response_id": first["id"]}
        answer = (await client.post(RESPONSES, json=body)).json()
        assert (answer["status"], answer["store"], "full" in answer["warnings"][0]) == (
            "completed",
            False,
            True,
        )
        store._database._execute("PRAGMA query_only = ON")
        assert (await client.get(f"{RESPONSES}/{first['id']}")).json() == first


async def test_counted_tokens_take_in_the_stored_conversation():
    async with served() as http:
        asked = {
            "input": "More.",
            "previous_response_id": (await http.ask(RESPONSES, input="Go.")).json()["id"],
        }
        counted = (await http.ask(f"{RESPONSES}/input_tokens", **asked)).json()
        usage = (await http.ask(RESPONSES, **asked)).json()["usage"]
    assert counted == {"object": "response.input_tokens", "input_tokens": usage["input_tokens"]}
