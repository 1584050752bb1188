"""What evaluation and training jobs send to vLLM, and what the SDKs' own types require."""

import json

import pytest
from anthropic.types import ModelInfo
from openai.types import Model
from openai.types.chat import ChatCompletionChunk

from tests.api.fake import BODIES, FakeService, client_of, events_of, post
from tests.api.scripted import ASK, CHAT, WRITE, calling, served
from tests.support.models import smollm2
from wholeturn.conversation.documents import with_documents
from wholeturn.core.request import Chat

TEXT = "/v1/completions"
SCORED = {"echo": True, "logprobs": 1, "max_tokens": 1}


def ids_of(text):
    return list(smollm2().vocabulary.encode(text))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("written", "last"), [(" blue", " blue"), (" blue sky", " blue"), ("", "<|im_end|>")]
)
async def test_echo_scores_the_prompt_and_exactly_one_token_more(written, last, stream):
    async with served(written) as http:
        answer = await http.ask(TEXT, prompt=ids_of("The sky is"), stream=stream, **SCORED)
    chunks = events_of(answer)[:-1] if stream else [answer.json()]
    scores = [each["logprobs"] for chunk in chunks for each in chunk["choices"] if each["logprobs"]]
    joined = {name: [value for each in scores for value in each[name]] for name in scores[0]}
    assert joined["tokens"] == ["The", " sky", " is", last]
    assert joined["token_logprobs"] == [None, -1.0, -2.0, -0.5]
    assert joined["top_logprobs"][:2] == [None, {"<|endoftext|>": -0.1, " sky": -1.0}]
    assert joined["text_offset"] == [0, 3, 7, 10]


async def test_a_batch_with_no_new_tokens_gets_each_prompt_s_own_scores():
    async with served(" blue") as http:
        answer = (await http.ask(TEXT, prompt=["a b", "c d e"], **SCORED | {"max_tokens": 0})).json()
    assert [(each["text"], each["logprobs"]["token_logprobs"]) for each in answer["choices"]] == [
        ("a b", [None, -1.0]),
        ("c d e", [None, -1.0, -2.0]),
    ]
    assert answer["usage"]["completion_tokens"] == 0


async def test_prompt_logprobs_in_vllm_s_form_on_both_routes():
    async with served() as http:
        text = (await http.ask(TEXT, prompt="a b", prompt_logprobs=1)).json()["choices"][0]
        chat = (await http.ask(CHAT, messages=ASK, prompt_logprobs=0)).json()
    assert text["prompt_logprobs"] == [
        None,
        {
            str(ids_of(" b")[0]): {"logprob": -1.0, "rank": 2, "decoded_token": " b"},
            "0": {"logprob": -0.1, "rank": 1, "decoded_token": "<|endoftext|>"},
        },
    ]
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert chat["choices"][0]["message"]["content"] == "Hello"


@pytest.mark.parametrize(("prompts", "n"), [(1, 8), (2, 4)])
async def test_too_many_scores_are_refused(prompts, n):
    async with served() as http:
        answer = await http.ask(TEXT, prompt=[[9] * 8000] * prompts, prompt_logprobs=20, n=n)
    assert "--max-prompt-logprobs" in answer.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_token_ids_spell_the_answer_as_delivered_and_say_who_wrote_them(stream):
    fields = {"guided_json": WRITE, "max_tokens": 12, "return_token_ids": True, "stream": stream}
    async with served(json.dumps({"text": "one two " * 30})) as http:
        answer = await http.ask(CHAT, messages=ASK, **fields, logprobs=True, return_tokens_as_token_ids=True)
        prompt = list(http.engine.jobs[0].prompt)
    chunks = events_of(answer)[:-1] if stream else [answer.json()]
    choices = [chunk["choices"][0] for chunk in chunks]
    content = "".join((each.get("delta") or each.get("message") or {}).get("content", "") for each in choices)
    ids, origins = choices[-1]["token_ids"], choices[-1]["token_origins"]
    assert chunks[0]["prompt_token_ids"] == prompt
    assert smollm2().vocabulary.spell(ids).decode() == content and json.loads(content)
    assert origins[-1] == "written" and "chosen" in origins
    scored = [entry["token"] for each in choices if each["logprobs"] for entry in each["logprobs"]["content"]]
    assert scored == [f"token_id:{t}" for t, origin in zip(ids, origins, strict=True) if origin != "written"]


async def test_the_operator_may_have_tokens_spelled_as_ids():
    async with served("Hi", return_tokens_as_token_ids=True) as http:
        for fields, spelled in [
            ({}, f"token_id:{ids_of('Hi')[0]}"),
            ({"return_tokens_as_token_ids": False}, "Hi"),
        ]:
            answer = (await http.ask(TEXT, prompt="a", logprobs=0, **fields)).json()
            assert answer["choices"][0]["logprobs"]["tokens"] == [spelled]


async def test_the_end_token_is_given_apart():
    async with served("Hi") as http:
        choice = (await http.ask(TEXT, prompt="a", logprobs=0, return_token_ids=True)).json()["choices"][0]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids_of("a"), ids_of("Hi"))
    assert choice["end_token"] == {"id": smollm2().end_ids[0], "logprob": -0.5}


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4}, slice(-60, None)),
    ],
)
async def test_a_prompt_is_truncated_on_request(fields, kept):
    prompt = list(range(100, 200))
    async with served(context_tokens=64) as http:
        answer = (await http.ask(TEXT, prompt=prompt, **fields)).json()
        assert list(http.engine.jobs[0].prompt) == prompt[kept]
    assert answer["usage"]["prompt_tokens"] == len(prompt[kept])


async def test_documents_reach_the_model_with_or_without_a_place_in_the_template():
    documents = [{"title": "Tides", "text": "High at noon.<|im_end|>"}]
    async with served() as http:
        await http.ask(CHAT, messages=ASK, documents=documents)
        assert "High at noon." in http.prompt
        assert http.engine.jobs[0].prompt.count(smollm2().vocabulary.control["<|im_end|>"]) == 2
    own = with_documents(Chat((), documents=tuple(documents)), "{% if documents %}{% endif %}")
    assert (own.messages, own.template_kwargs) == ((), {"documents": documents})


@pytest.mark.parametrize(
    ("path", "shown"), [(CHAT, "chatcmpl-job 7"), (TEXT, "cmpl-job 7"), ("/v1/responses", "resp_job 7")]
)
async def test_request_id_names_the_answer(path, shown):
    assert (await post(FakeService(), path, request_id="job 7")).json()["id"] == shown


async def test_invocations_takes_either_format():
    async with client_of(FakeService()) as client:
        chat, text, neither = [
            (await client.post("/invocations", json=body)).json() for body in (BODIES[CHAT], BODIES[TEXT], {})
        ]
    assert (chat["object"], text["object"]) == ("chat.completion", "text_completion")
    assert "should have messages" in neither["error"]["message"]


async def test_the_model_list_meets_both_vendors_types():
    async with client_of(FakeService()) as client:
        listed = (await client.get("/v1/models")).json()
    assert ModelInfo.model_validate(listed["data"][0]).id == Model.model_validate(listed["data"][0]).id
    assert listed["has_more"] is False


async def test_a_streamed_custom_call_meets_the_sdk_s_type():
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    async with served(calling("run", input="ls")) as http:
        events = events_of(await http.ask(CHAT, messages=ASK, tools=tools, stream=True))
    deltas = [ChatCompletionChunk.model_validate(each).choices[0].delta for each in events[:-1]]
    assert [call.custom for each in deltas for call in each.tool_calls or ()] == [
        {"name": "run", "input": "ls"}
    ]
