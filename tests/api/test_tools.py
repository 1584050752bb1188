"""Every kind of tool reaches the model, and its calls come back as the caller named it."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.fake import events_of
from tests.api.scripted import ASK, CHAT, RESPONSES, WRITE, calling, served
from tests.support.scripted import Script

EVENT = TypeAdapter(ResponseStreamEvent)
FIND = {"type": "function", "name": "find", "parameters": WRITE}
DOCS = {"type": "namespace", "name": "docs", "description": "The handbook.", "tools": [FIND]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": WRITE}
SUMS = 'start: sum\nsum: term ("+" term)*\nterm: /[0-9]/ | "(" sum ")"\n'


def custom(syntax, definition):
    return {
        "type": "custom",
        "name": "run",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


async def test_a_namespaced_call_comes_back_apart_and_is_read_back():
    tools = [DOCS, FIND, FIND | {"name": "docs__find"}]
    async with served(calling("docs__find", text="a")) as http:
        (call,) = Response.model_validate((await http.ask(RESPONSES, input="Go.", tools=tools)).json()).output
        assert (call.namespace, call.name) == ("docs", "find") and "The handbook." in http.prompt
        history = [
            *ASK,
            call.to_dict(),
            {"type": "function_call_output", "call_id": call.call_id, "output": "x"},
        ]
        answer = await http.ask(RESPONSES, calling("docs__find_", text="b"), input=history, tools=tools)
    assert '{"name": "docs__find", "arguments": {"text": "a"}}' in http.prompt
    assert (
        answer.json()["output"][0]["name"] == "docs__find" and "namespace" not in answer.json()["output"][0]
    )


async def test_a_search_loads_deferred_tools_and_a_hosted_one_shows_them_at_once():
    hidden = DOCS | {"tools": [FIND | {"defer_loading": True}]}
    async with served(calling("tool_search", text="a")) as http:
        (call,) = (await http.ask(RESPONSES, input="Go.", tools=[SEARCH, hidden])).json()["output"]
        assert (call["type"], call["arguments"], "docs__find" in http.prompt) == (
            "tool_search_call",
            {"text": "a"},
            False,
        )
        found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [hidden]}
        answer = await http.ask(
            RESPONSES, calling("docs__find", text="a"), input=[*ASK, call, found], tools=[SEARCH]
        )
        assert answer.json()["output"][0]["namespace"] == "docs"
        answer = await http.ask(RESPONSES, input="Go.", tools=[{"type": "tool_search"}, hidden])
        assert answer.json()["output"][0]["namespace"] == "docs"


@pytest.mark.parametrize("eager", [False, True])
async def test_a_custom_tools_text_is_sent_whole_and_as_text(eager):
    text, tools = 'say "é\\" 🌻\n' * 9, [{"type": "custom", "name": "run"}]
    async with served(calling("run", input=text)) as http:
        answer = await http.ask(RESPONSES, input="Go.", tools=tools, stream=True, stream_arguments=eager)
    events = [EVENT.validate_python(event) for event in events_of(answer)]
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert (deltas, events[-1].response.output[0].input) == ([text], text)


async def test_a_custom_tool_on_chat():
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-c]{3}"}}
    chosen = {"type": "custom", "custom": {"name": "run"}}
    tools = [{"type": "custom", "custom": {"name": "run", "format": grammar}}]
    async with served(calling("run", input="a b c d")) as http:
        answer = await http.ask(CHAT, messages=ASK, tools=tools, tool_choice=chosen, stream_arguments=True)
        message = ChatCompletion.model_validate(answer.json()).choices[0].message
        assert len(text := message.tool_calls[0].custom.input) == 3 and set(text) <= set("abc")
        await http.ask(
            CHAT, "Done", messages=[*ASK, message.to_dict(), {"role": "tool", "content": "x"}], tools=tools
        )
    assert json.dumps({"input": text}) in http.prompt


async def test_nesting_beyond_the_masks_is_judged_and_chosen_again():
    wrong, right = calling("run", input="(((((1+))))"), calling("run", input="(((((1+2)))))")
    async with served() as http:
        answer = await http.ask(
            RESPONSES, Script(wrong, then=Script(right)), input="Go.", tools=[custom("lark", SUMS)]
        )
    assert (answer.json()["output"][0]["input"], len(http.engine.jobs)) == ("(((((1+2)))))", 2)


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_bad_tool_costs_no_other_and_is_logged(choice, caplog):
    dangling = FIND | {"name": "loose", "parameters": {"properties": {"a": {"$ref": "#/$defs/A"}}}}
    empty = FIND | {"name": "empty", "parameters": {"properties": {"a": {"enum": []}}, "required": ["a"]}}
    tools = [
        FIND,
        FIND,
        FIND | {"parameters": {}},
        dangling,
        empty,
        custom("lark", "start: ("),
        {"type": "web_search"},
    ]
    async with served(calling("loose", a=[1])) as http:
        answer = (await http.ask(RESPONSES, input="Go.", tools=tools, tool_choice=choice)).json()
    assert (answer["output"][0]["arguments"], http.prompt.count('"find"')) == ('{"a": [1]}', 1)
    for word in ("web_search", "'empty'", "'run'", "'find'", "#/$defs/A"):
        assert word in " ".join(answer["warnings"]) and word in caplog.text


async def test_a_namespace_may_be_left_out_where_the_name_is_clear():
    past = {"type": "function_call", "call_id": "a", "name": "find", "arguments": "{}"}
    asked = {"input": [*ASK, past], "tool_choice": {"type": "function", "name": "find"}}
    async with served(calling("docs__find", text="a")) as http:
        (call,) = (await http.ask(RESPONSES, tools=[DOCS], **asked)).json()["output"]
        unclear = await http.ask(RESPONSES, tools=[DOCS, DOCS | {"name": "wiki"}], **asked)
    assert (call["namespace"], call["name"]) == ("docs", "find") and unclear.status_code == 400
    assert '{"name": "docs__find", "arguments": {}}' in http.prompt
