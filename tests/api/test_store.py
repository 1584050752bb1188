"""Stored responses: through the official client, and the bounds of the store."""

import sqlite3

import openai
import pytest

from tests.api.fake import FULL_TURN, FakeService, client_of, listening, post
from tests.api.scripted import served
from wholeturn.api.store import ResponseStore, StoreOptions, shared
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


async def test_front_ends_share_a_store_and_a_named_file_outlives_them(tmp_path):
    for options, lasts in ((StoreOptions(), False), (StoreOptions(str(tmp_path / "kept.sqlite")), True)):
        with shared(options) as common:
            async with (
                client_of(FakeService(), store=common) as one,
                client_of(FakeService(), store=common) as two,
            ):
                path = f"{RESPONSES}/{(await one.post(RESPONSES, json={'input': 'Hi'})).json()['id']}"
                assert (await two.get(path)).status_code == 200
        async with client_of(FakeService(), store=options) as later:
            assert (await later.get(path)).is_success == lasts


async def test_the_store_is_bounded_in_age_and_size_and_the_greediest_key_gives_way():
    now_s = 0
    store = ResponseStore(StoreOptions(store_bytes=50_000, store_age_s=100), lambda: now_s)
    assert await store.save("modest", "r", {"k": b"x"})
    for now_s in range(20):
        assert await store.save("greedy", f"r{now_s}", {f"k{now_s}": b"x" * 10_000})
        assert await store.load("greedy", ["k0"])
    assert set(await store.load("greedy", [f"k{n}" for n in range(20)])) == {"k0", "k17", "k18", "k19"}
    assert await store.load("modest", ["k"]) == {"k": b"x"}
    now_s = 101
    assert await store.load("modest", ["k"]) == {}


def test_a_file_that_is_not_our_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "text").write_text("Some notes, long enough to be no database.")
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE theirs (a)").connection.close()
    before = (tmp_path / "other").read_bytes()
    for name in ("text", "other", "no/folder"):
        with pytest.raises(SetupError, match="--store"):
            ResponseStore(StoreOptions(str(tmp_path / name)))
    assert (tmp_path / "other").read_bytes() == before


async def test_a_full_disk_does_not_cost_the_answer(monkeypatch):
    async def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(ResponseStore, "save", full)
    answer = (await post(FakeService(), RESPONSES)).json()
    assert (answer["status"], answer["store"], len(answer["warnings"])) == ("completed", False, 1)


async def test_counted_tokens_take_in_the_stored_conversation():
    async with served() as http:
        asked = {
            "input": "More.",
            "previous_response_id": (await http.ask(RESPONSES, input="Go.")).json()["id"],
        }
        counted = (await http.ask(f"{RESPONSES}/input_tokens", **asked)).json()
        usage = (await http.ask(RESPONSES, **asked)).json()["usage"]
    assert counted == {"object": "response.input_tokens", "input_tokens": usage["input_tokens"]}
