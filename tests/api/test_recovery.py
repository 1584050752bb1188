"""What an agent is told when a call is long or cut, or the context is full."""

import json

import pytest

from tests.api.fake import BODIES, FakeService, events_of, post
from tests.api.scripted import ASK, CHAT, MESSAGES, RESPONSES, WRITE, WRITING, calling, served
from wholeturn.core.events import Closure, Finished

TEXT = " ".join(f"w{n}" for n in range(120))
LONG = calling("write", text=TEXT)


def argument_deltas(response):
    for event in events_of(response):
        match event:
            case {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]} if text:
                yield text
            case {"type": "response.function_call_arguments.delta", "delta": text} | {
                "delta": {"partial_json": text}
            }:
                yield text


@pytest.mark.parametrize("path", WRITING)
async def test_arguments_stream_when_asked_and_a_cut_call_cannot_be_parsed(path, caplog):
    async with served(LONG) as http:
        (whole,) = argument_deltas(await http.ask(path, **WRITING[path], stream=True))
        deltas = list(
            argument_deltas(await http.ask(path, **WRITING[path], stream=True, stream_arguments=True))
        )
        assert ("".join(deltas), len(deltas) > 10, json.loads(whole)) == (whole, True, {"text": TEXT})
        cut = await http.ask(path, **WRITING[path], stream=True, stream_arguments=True, max_tokens=99)
        held = await http.ask(path, **WRITING[path], stream=True, max_tokens=99, withheld_text=True)
    assert whole.startswith(part := "".join([*argument_deltas(cut)][:-1])) and 50 < len(part) < len(whole)
    assert '"cause":"max_tokens"' in cut.text and "arguments.done" not in cut.text
    assert not list(argument_deltas(held)) and '"text":"{\\"text\\": \\"w0 w1' in held.text
    assert "'write' was withheld as unfinished (max_tokens" in caplog.text


async def test_half_of_a_custom_tools_text_is_never_an_input():
    async with served(calling("run", input=TEXT)) as http:
        body = {"stream": True, "stream_arguments": True, "max_tokens": 99}
        answer, codex = [
            await http.ask(
                RESPONSES, None, agent, input="Go.", tools=[{"type": "custom", "name": "run"}], **body
            )
            for agent in ({}, {"user-agent": "codex_exec/0.177"})
        ]
        chat = await http.ask(
            CHAT, messages=ASK, tools=[{"type": "custom", "custom": {"name": "run"}}], **body
        )
    assert events_of(answer)[-1]["response"]["output"] == [] and "w1" not in answer.text + codex.text
    (item,) = events_of(codex)[-1]["response"]["output"]
    assert (item["status"], item["input"], "tool_calls" in chat.text) == ("incomplete", "", False)


@pytest.mark.parametrize(
    ("beta", "switch", "streams"),
    [(False, True, True), (True, None, True), (True, False, False), (False, None, False)],
)
async def test_anthropics_own_switches_stream_arguments(beta, switch, streams):
    tools = [{"name": "write", "input_schema": WRITE, "eager_input_streaming": switch}]
    headers = {"anthropic-beta": "other,fine-grained-tool-streaming-2025-05-14"} if beta else {}
    async with served(LONG) as http:
        deltas = list(
            argument_deltas(await http.ask(MESSAGES, None, headers, messages=ASK, tools=tools, stream=True))
        )
    assert (len(deltas) > 1, json.loads("".join(deltas))) == (streams, {"text": TEXT})


@pytest.mark.parametrize("path", WRITING)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("context_tokens", [50, 300])
async def test_a_full_context_is_told_in_the_words_that_clients_compact_on(path, stream, context_tokens):
    async with served(LONG, context_tokens) as http:
        answer = await http.ask(path, **WRITING[path], stream=stream)
    call_was_cut = context_tokens == 300
    assert answer.status_code == (200 if stream and call_was_cut else 400)
    assert '"code":"context_length_exceeded"' in answer.text and "prompt is too long" in answer.text
    assert ('"cause":"context"' in answer.text) == call_was_cut


@pytest.mark.parametrize(
    ("finished", "reason", "stop_reason"),
    [
        (Finished("length", 9), "max_output_tokens", "max_tokens"),
        (Finished("length", 2041), "context_length_exceeded", "model_context_window_exceeded"),
        (Finished("length", 9, closure=Closure("loop")), "loop", "max_tokens"),
        (
            Finished("length", 9, closure=Closure("invalid_output")),
            "invalid_output",
            "schema_enforcement_failed",
        ),
    ],
)
async def test_an_unfinished_turn_gives_its_true_reason(finished, reason, stop_reason):
    assert (await post(FakeService([finished]), RESPONSES)).json()["incomplete_details"] == {"reason": reason}
    assert (await post(FakeService([finished]), MESSAGES)).json()["stop_reason"] == stop_reason


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
async def test_cached_tokens_and_overruled_values_are_told(path, stream):
    service = FakeService([Finished("stop", 1, overruled=("/a",), cached_tokens=5)])
    text = (await post(service, path, stream=stream, stream_options={"include_usage": True})).text
    assert (
        '"input_tokens":2,"cache_read_input_tokens":5' if path == MESSAGES else '"cached_tokens":5'
    ) in text
    assert '"overruled":["/a"]' in text


@pytest.mark.parametrize("path", WRITING)
@pytest.mark.parametrize("stream", [False, True])
async def test_policy_and_extras_are_fields_of_every_api(path, stream):
    policy = {"json_layout": "any_order", "show_schema": False, "loop_tokens": 0, "stream_arguments": False}
    async with served(calling("write", text="Hi")) as http:
        body = WRITING[path] | policy | {"stream": stream}
        plain, told = (
            await http.ask(path, **body),
            await http.ask(path, **body, confidence=True, trace=True),
        )
        refused = await http.ask(path, **body | {"json_layout": "tidy"})
    assert '{"pointer":"/0/text","probability":' in told.text and '"trace":{"prompt":"' in told.text
    assert plain.status_code == 200 and "confidence" not in plain.text and '"trace"' not in plain.text
    assert refused.status_code == 400 and "json_layout" in refused.text


async def test_single_clients_get_the_form_that_they_recover_from():
    async def last(path, agent, **fields):
        body = WRITING[path] | fields | {"stream": True, "stream_arguments": True}
        return [
            e for e in events_of(await http.ask(path, None, {"user-agent": agent}, **body)) if e != "[DONE]"
        ][-1]

    async with served(LONG, 300) as http:
        codex, other = [await last(RESPONSES, agent, max_tokens=60) for agent in ("codex_exec/0.177", "curl")]
        opencode, plain = [
            (await last(CHAT, agent))["error"]["message"] for agent in ("opencode/1.19", "curl")
        ]
    assert (codex["type"], other["type"]) == ("response.completed", "response.incomplete")
    assert codex["response"]["status"] == "incomplete" and codex["response"]["closure"]["withheld"]
    assert json.loads(opencode)["error"] == {"code": "context_length_exceeded", "message": plain}
