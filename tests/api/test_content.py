"""Parts that agents send back, and reasoning that travels with them."""

import asyncio
import json

import anthropic
import pytest

from tests.api.fake import FULL_TURN, HELLO, FakeService, client_of, decoded, events_of, listening, post
from tests.api.scripted import CHAT, MESSAGES, RESPONSES, served
from wholeturn.core.events import CallMade, Finished, Logprobs, ScoredToken, TextDelta
from wholeturn.core.request import ToolCall

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}


def result(*parts):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}


async def test_documents_are_text_and_what_cannot_be_read_leaves_a_note():
    found = {
        "type": "search_result",
        "source": "wiki/tide",
        "title": "Tides",
        "content": [{"type": "text", "text": "Twice"}],
    }
    note = {"type": "document", "context": "A memo", "source": {"type": "text", "data": "At noon"}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    history = [{"role": "user", "content": [note, pdf]}, CALL, result(found, IMAGE, {"type": "audio"})]
    async with served() as http:
        unanswerable = await http.ask(MESSAGES, messages=history[:1])
        assert unanswerable.json()["error"]["param"] == "messages[0].content[1]"
        beside = {"role": "user", "content": [*result("Read.")["content"], pdf]}
        assert (await http.ask(MESSAGES, messages=[*HELLO, CALL, beside])).status_code == 200
        warnings = (await http.ask(MESSAGES, messages=history)).json()["warnings"]
    for text in (
        "A memo\nAt noon\n[Left out: document",
        "Tides\nwiki/tide\nTwice\n[An image was here",
        "[Left out: audio",
    ):
        assert text in http.prompt
    places = sorted(warning.partition(":")[0] for warning in warnings)
    assert places == ["messages[0].content[1]", *(f"messages[2].content[0].content[{n}]" for n in (1, 2))]


async def test_a_text_model_refuses_a_new_image_by_name_but_not_an_old_one():
    shown = {"role": "user", "content": ["Look:", IMAGE]}
    async with served() as http:
        error = (await http.ask(CHAT, messages=[shown])).json()["error"]
        later = await http.ask(CHAT, messages=[shown, {"role": "assistant", "content": "Nice."}, *HELLO])
    assert (error["param"], "image" in error["message"]) == ("messages[0].content[1]", True)
    assert later.status_code == 200 and "Look:\n[An image was here" in http.prompt


async def test_half_a_character_in_a_history_is_mended_with_a_warning():
    service = FakeService()
    async with client_of(service) as client:
        answer = await client.post(
            CHAT, content=json.dumps({"messages": [{"role": "user", "content": "a\ud83c"}]})
        )
    assert service.requests[0].prompt.messages[0].content == "a\ufffd"
    assert "messages[0].content: holds a lone surrogate" in answer.json()["warnings"][0]


@pytest.mark.parametrize("field", ["reasoning", "text"])
async def test_a_reasoning_part_is_reasoning(field):
    parts = [{"type": "reasoning", field: "Hm"}, {"type": "redacted_thinking", "data": "x"}, "Yes"]
    (message,) = (await decoded(CHAT, messages=[{"role": "assistant", "content": parts}])).prompt.messages
    assert (message.reasoning, message.content) == ("Hm", "Yes")


async def test_omitted_thinking_is_hidden_and_kept_across_turns():
    service, ask = (
        FakeService(FULL_TURN),
        {"model": "", "max_tokens": 50, "thinking": {"type": "adaptive", "display": "omitted"}},
    )
    async with listening(service) as url, anthropic.AsyncAnthropic(base_url=url, api_key="-") as client:
        whole = await client.messages.create(messages=HELLO, **ask)
        async with client.messages.stream(messages=HELLO, **ask) as stream:
            assert "thinking" not in [event.type async for event in stream]
            assert (await stream.get_final_message()).content[0] == whole.content[0]
        await client.messages.create(
            messages=[*HELLO, {"role": "assistant", "content": whole.content}], **ask
        )
    chat = service.requests[-1].prompt
    assert (whole.content[0].thinking, chat.messages[1].reasoning, chat.include_reasoning) == (
        "",
        "The lamp is off.",
        True,
    )


async def test_between_tools_turns_thinking_off():
    assert (await decoded(MESSAGES, thinking={"type": "between_tools"})).prompt.template_kwargs == {
        "enable_thinking": False
    }


async def test_no_tokens_reads_the_prompt_and_answers_nothing():
    async with served() as http:
        body = {"output_format": {"type": "json_schema", "schema": {"required": ["a"], "type": "object"}}}
        answer = (await http.ask(MESSAGES, messages=HELLO, max_tokens=0, **body)).json()
    assert (answer["content"], answer["stop_reason"], answer["usage"]["output_tokens"]) == (
        [],
        "max_tokens",
        0,
    )
    assert "Hello" in http.prompt


async def test_reasoning_is_a_summary_when_asked_and_comes_back_sealed():
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "stream": True}
    events = events_of(await post(FakeService(FULL_TURN), RESPONSES, **asked))
    deltas = {event["type"] for event in events if "reasoning" in event["type"] and "delta" in event}
    item = events[-1]["response"]["output"][0]
    assert (deltas, item["summary"][0]["text"]) == (
        {"response.reasoning_summary_text.delta"},
        "The lamp is off.",
    )
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
    assert (await decoded(RESPONSES, input=[*HELLO, sealed])).prompt.messages[
        1
    ].reasoning == "The lamp is off."


async def test_text_after_a_call_keeps_its_place():
    script = (
        TextDelta("a"),
        CallMade(0, ToolCall("c", "ring", "{}")),
        TextDelta("b"),
        Finished("tool_calls", 9),
    )
    items = (await post(FakeService(script), RESPONSES)).json()["output"]
    blocks = (await post(FakeService(script), MESSAGES)).json()["content"]
    assert [each["type"] for each in items + blocks] == [
        "message",
        "function_call",
        "message",
        "text",
        "tool_use",
        "text",
    ]


async def test_many_scores_leave_the_event_loop_to_others():
    token = ScoredToken(b"a", -1.0, (ScoredToken(b"b", -2.0),) * 20)
    service, turns = FakeService([Logprobs((token,) * 1280), TextDelta("a"), Finished("stop", 1280)]), 0
    asking = asyncio.create_task(post(service, CHAT, n=4, logprobs=True, top_logprobs=20))
    while not asking.done():
        await asyncio.sleep(0)
        turns += 1
    assert (
        turns > 70
        and [len(each["logprobs"]["content"]) for each in asking.result().json()["choices"]] == [1280] * 4
    )


PAST_CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


@pytest.mark.parametrize(
    ("returned", "text"),
    [
        ({"degrees": 3, "town": "Tromsø"}, '{"degrees": 3, "town": "Tromsø"}'),
        ([{"type": "dir", "name": "src"}, 2], '{"type": "dir", "name": "src"}\n2'),
        ({"text": "Snow", "score": 1}, '{"text": "Snow", "score": 1}'),
        (False, "false"),
        ([{"type": "resource", "resource": {"uri": "tide://1", "text": "High"}}], "High"),
        ([{"type": "resource", "resource": {"blob": "AAAA" * 99}}], "[Left out: resource content"),
        ([AUDIO], "[Left out: input_audio content"),
    ],
)
async def test_a_result_may_be_whatever_the_function_returned(returned, text):
    bodies = {
        CHAT: {"messages": [{"role": "tool", "content": returned}]},
        RESPONSES: {"input": [{"type": "function_call_output", "output": returned}]},
        MESSAGES: {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": returned}]}]},
    }
    for path, body in bodies.items():
        (message,) = (await decoded(path, **body)).prompt.messages
        assert message.role == "tool" and message.content.startswith(text)


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")]
)
@pytest.mark.parametrize("part", [AUDIO, IMAGE, {"type": "input_file", "file_id": "f"}])
async def test_a_refused_attachment_does_not_end_the_session(path, field, part):
    attached = {"role": "user", "content": ["Hear this:", part]}
    async with served() as http:
        refused = await http.ask(path, **{field: [attached]})
        later = await http.ask(path, **{field: [attached, *HELLO]})
    assert refused.json()["error"]["param"] == f"{field}[0].content[1]"
    assert later.json()["warnings"][0].startswith(f"{field}[0].content[1]") and "Hear this:\n[" in http.prompt


@pytest.mark.parametrize(
    "history",
    [
        [CALL | {"content": [CALL["content"][0] | {"input": {"at": 1}}]}, result("Snow")],
        [CALL | {"tool_calls": [PAST_CALL]}, {"role": "tool", "tool_call_id": "a", "content": "Snow"}],
        [
            {"role": "assistant", "content": [None], "tool_calls": [{"id": 7, **PAST_CALL["function"]}]},
            {"role": "tool", "tool_call_id": 7, "content": "Snow", "tool_calls": {}},
        ],
    ],
)
async def test_calls_in_the_spellings_of_other_formats_are_read_on_chat(history):
    made, answer = (await decoded(CHAT, messages=history)).prompt.messages
    assert (made.content, [(call.name, call.arguments) for call in made.calls]) == (
        "",
        [("look", '{"at": 1}')],
    )
    assert (answer.role, answer.content, answer.call_id) == ("tool", "Snow", made.calls[0].id)


async def test_a_hosted_tool_on_chat_costs_no_other():
    tools = [{"type": "web_search"}, {"type": "function", "function": {"name": "look", "parameters": ""}}]
    async with served() as http:
        answer = (await http.ask(CHAT, messages=HELLO, tools=tools)).json()
    assert '"look"' in http.prompt and "web_search" in answer["warnings"][0]


async def test_a_task_from_another_agent_is_read():
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count"},
    ]
    (message,) = (
        await decoded(RESPONSES, input=[{"type": "agent_message", "content": parts}])
    ).prompt.messages
    assert (message.role, message.content) == ("user", "Task:\nCount")
