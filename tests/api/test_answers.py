"""Events on the wire, judged by the official SDKs' own types and stream readers."""

import math

import anthropic
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.fake import BODIES, FULL_TURN, HELLO, FakeService, events_of, listening, post
from wholeturn.core.errors import EngineStalled, GenerationFault, RequestError
from wholeturn.core.events import Closure, Failed, Finished, Logprobs, ScoredToken, TextDelta, WithheldCall

CHAT = "/v1/chat/completions"
CUT = (
    TextDelta('{"a": "x"}'),
    Finished("length", 9, closure=Closure("max_tokens", ("/a",), (), (WithheldCall("rm", "unfinished"),))),
)
CLOSURE = {
    "cause": "max_tokens",
    "cut": ["/a"],
    "filled": [],
    "withheld": [{"name": "rm", "reason": "unfinished"}],
    "reasoning_ended": False,
    "valid": True,
}
FAULT = Failed(GenerationFault("The model chose an illegal token."))
SCORED = (
    Logprobs((ScoredToken(b"Hi", -0.5, (ScoredToken(b"\xe5", -math.inf),)),)),
    TextDelta("Hi"),
    TextDelta("!"),
    Logprobs((ScoredToken(b"!", -1.0),)),
    Finished("stop", 2),
)
RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


async def test_chat_stream_equals_the_whole_response():
    async with (
        listening(FakeService(FULL_TURN)) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):
        ask = {"model": "org/tiny", "messages": HELLO, "n": 2}
        whole = await client.chat.completions.create(**ask)
        async with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
    for answer in (whole, streamed):
        assert [choice.index for choice in answer.choices] == [0, 1]
        assert (answer.usage.total_tokens, answer.usage.completion_tokens_details.reasoning_tokens) == (
            67,
            10,
        )
        for choice in answer.choices:
            message = choice.message
            assert (message.content, choice.finish_reason) == ("好的 \u2028🌻", "tool_calls")
            assert message.reasoning == message.reasoning_content == "The lamp is off."
            calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
            assert calls == [("call_a", "set_lamp", '{"on": true}'), ("call_b", "ring", "{}")]


@pytest.mark.parametrize("script", [FULL_TURN, CUT, SCORED])
async def test_everything_written_meets_the_sdk_types(script):
    async def both(path, **fields):
        service = FakeService(script)
        whole = (await post(service, path, **fields)).json()
        return whole, events_of(await post(service, path, stream=True, **fields))

    whole, events = await both(CHAT, logprobs=True, stream_options={"include_usage": True})
    ChatCompletion.model_validate(whole)
    assert events.pop() == "[DONE]"
    assert [ChatCompletionChunk.model_validate(event) for event in events][-1].choices == []

    tools = [{"type": "function", "name": "ring", "parameters": {}}]
    whole, events = await both("/v1/responses", tools=tools, top_logprobs=1)
    Response.model_validate(whole)
    numbers = [RESPONSES_EVENT.validate_python(event).sequence_number for event in events]
    assert numbers == list(range(len(events)))

    whole, events = await both("/v1/messages")
    anthropic.types.Message.model_validate(whole)
    assert [MESSAGES_EVENT.validate_python(event) for event in events][-1].type == "message_stop"


async def test_responses_stream_equals_the_whole_response():
    async with (
        listening(FakeService(FULL_TURN)) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):
        whole = await client.responses.create(model="org/tiny", input="Hello")
        async with client.responses.stream(model="org/tiny", input="Hello") as stream:
            deltas = [event.delta async for event in stream if event.type.endswith(".delta")]
            streamed = await stream.get_final_response()
    assert "".join(deltas) == 'The lamp is off.好的 \u2028🌻{"on": true}{}'
    for answer in (whole, streamed):
        thought, _, first, second = answer.output
        assert (thought.content[0].text, answer.output_text) == ("The lamp is off.", "好的 \u2028🌻")
        assert (first.call_id, first.arguments, second.name) == ("call_a", '{"on": true}', "ring")
        assert (answer.status, answer.usage.output_tokens_details.reasoning_tokens) == ("completed", 5)


async def test_messages_stream_equals_the_whole_response():
    async with (
        listening(FakeService(FULL_TURN), api_keys=("k",)) as url,
        anthropic.AsyncAnthropic(base_url=url, api_key="k") as client,
    ):
        ask = {"model": "org/tiny", "messages": HELLO}
        whole = await client.messages.create(**ask, max_tokens=50)
        async with client.messages.stream(**ask, max_tokens=50) as stream:
            streamed = await stream.get_final_message()
        assert (await client.messages.count_tokens(**ask)).input_tokens == 2
    for answer in (whole, streamed):
        thought, text, first, second = answer.content
        assert (thought.thinking, text.text) == ("The lamp is off.", "好的 \u2028🌻")
        assert (first.id, first.input, second.name, second.input) == ("call_a", {"on": True}, "ring", {})
        assert (answer.stop_reason, answer.usage.input_tokens, answer.usage.output_tokens) == (
            "tool_use",
            7,
            30,
        )


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_closure_sits_on_the_choice_and_on_the_last_chunk(path):
    choice = (await post(FakeService(CUT), path)).json()["choices"][0]
    *earlier, last, _ = events_of(await post(FakeService(CUT), path, stream=True))
    for ending in (choice, last["choices"][0]):
        assert (ending["finish_reason"], ending["closure"]) == ("length", CLOSURE)
    assert "closure" not in str(earlier)


async def test_responses_and_messages_say_unfinished_in_their_own_way():
    whole = (await post(FakeService(CUT), "/v1/responses")).json()
    last = events_of(await post(FakeService(CUT), "/v1/responses", stream=True))[-1]
    assert last["type"] == "response.incomplete"
    for response in (whole, last["response"]):
        assert (response["status"], response["closure"]) == ("incomplete", CLOSURE)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    whole = (await post(FakeService(CUT), "/v1/messages")).json()
    delta = events_of(await post(FakeService(CUT), "/v1/messages", stream=True))[-2]
    assert whole["stop_reason"] == delta["delta"]["stop_reason"] == "max_tokens"
    assert whole["closure"] == delta["closure"] == CLOSURE


async def test_messages_name_the_stop_sequence():
    answer = (await post(FakeService([Finished("stop", 1, stopped_by="END")]), "/v1/messages")).json()
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "END")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
async def test_closure_and_warnings_appear_only_when_there_are_any(path, stream):
    quiet = (await post(FakeService(), path, stream=stream)).text
    assert "closure" not in quiet and "warnings" not in quiet
    assert '"warnings":["Mind."]' in (await post(FakeService(warnings=("Mind.",)), path, stream=stream)).text


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
async def test_hosted_tools_are_left_out_with_a_warning(path):
    answer = (await post(FakeService(), path, tools=[{"type": "web_search", "name": "search"}])).json()
    assert "web_search" in answer["warnings"][0]


@pytest.mark.parametrize("script", [[FAULT], [TextDelta("a"), FAULT]])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_failed_stream_aborts_every_choice_then_sends_the_error(path, script):
    service = FakeService(script)
    *_, first, second, error, done = events_of(await post(service, path, stream=True, n=2))
    endings = [
        (chunk["choices"][0]["index"], chunk["choices"][0]["finish_reason"]) for chunk in (first, second)
    ]
    assert endings == [(0, "abort"), (1, "abort")]
    assert (error["error"]["code"], done, service.open) == ("generation_fault", "[DONE]", 0)


async def test_responses_and_messages_fail_in_their_own_way():
    service = FakeService([TextDelta("a"), FAULT])
    events = events_of(await post(service, "/v1/responses", stream=True))
    *_, error, failed = map(RESPONSES_EVENT.validate_python, events)
    assert (error.code, failed.type, failed.response.status) == (
        "generation_fault",
        "response.failed",
        "failed",
    )
    async with listening(service) as url, anthropic.AsyncAnthropic(base_url=url, api_key="-") as client:
        with pytest.raises(anthropic.APIStatusError, match="illegal token"):
            async with client.messages.stream(model="org/tiny", **BODIES["/v1/messages"]) as stream:
                await stream.get_final_message()


@pytest.mark.parametrize("path", BODIES)
async def test_a_failed_whole_response_has_the_errors_status(path):
    response = await post(FakeService([TextDelta("a"), Failed(EngineStalled("Stalled."))]), path)
    assert (response.status_code, response.json()["error"]["code"]) == (504, "engine_stalled")


async def test_a_fault_of_ours_in_a_stream_is_an_abort():
    *_, abort, error, _ = events_of(await post(FakeService([TextDelta(None)]), CHAT, stream=True))
    assert (abort["choices"][0]["finish_reason"], error["error"]["code"]) == ("abort", "internal_error")


async def test_logprobs():
    scores = (await post(FakeService(SCORED), CHAT, logprobs=True)).json()["choices"][0]["logprobs"][
        "content"
    ]
    assert scores[0]["top_logprobs"] == [{"token": "\ufffd", "logprob": -9999, "bytes": [0xE5]}]
    chunks = events_of(await post(FakeService(SCORED), CHAT, logprobs=True, stream=True))[:-1]
    parts = filter(None, (chunk["choices"][0]["logprobs"] for chunk in chunks))
    assert [score for part in parts for score in part["content"]] == scores

    answer = Completion.model_validate(
        (await post(FakeService(SCORED), "/v1/completions", logprobs=1)).json()
    )
    legacy = answer.choices[0].logprobs
    assert (legacy.tokens, legacy.token_logprobs, legacy.text_offset) == (["Hi", "!"], [-0.5, -1], [0, 2])

    part = (await post(FakeService(SCORED), "/v1/responses", top_logprobs=1)).json()["output"][0]["content"][
        0
    ]
    last = events_of(await post(FakeService(SCORED), "/v1/responses", top_logprobs=1, stream=True))[-1]
    assert part["logprobs"] == last["response"]["output"][0]["content"][0]["logprobs"] == scores


async def test_a_list_of_prompts_with_echo():
    service = FakeService()
    fields = {"prompt": ["A:", [66, 58]], "n": 2, "echo": True}
    expected = ["A:Hi there", "A:Hi there", "B:Hi there", "B:Hi there"]
    whole = (await post(service, "/v1/completions", **fields)).json()
    assert [choice["text"] for choice in whole["choices"]] == expected
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (14, 8)
    texts = [""] * 4
    for chunk in events_of(await post(service, "/v1/completions", **fields, stream=True))[:-1]:
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == expected
    assert (len({request.id for request in service.requests}), service.open) == (4, 0)


async def test_one_refused_prompt_frees_the_others():
    class RefusesTheSecond(FakeService):
        async def submit(self, request):
            reply = await super().submit(request)
            self.refusal = RequestError("Too long.", "prompt")
            return reply

    service = RefusesTheSecond(script=())
    response = await post(service, "/v1/completions", prompt=["a", "b"], stream=True)
    assert (response.status_code, len(service.requests), service.open) == (400, 1, 0)
