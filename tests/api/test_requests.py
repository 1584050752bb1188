"""Requests as clients write them reach the service intact, or are refused by name."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.fake import BODIES, HELLO, FakeService, decoded, post
from tests.support.fuzz import SCALE
from wholeturn.api import chat, completions, messages, responses
from wholeturn.core.errors import RequestError
from wholeturn.core.request import (
    Chat,
    Constraint,
    Message,
    NamedTool,
    RawPrompt,
    Request,
    Sampling,
    Stopping,
    Tool,
    ToolCall,
)
from wholeturn.protocol.chat import ChatBody

CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}}
TOOLS = [
    {"type": "function", "function": {"name": "set_lamp", "description": "Switch.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ring"}},
]
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "x"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


def decode(**fields) -> Request:
    return chat.decode({"messages": HELLO} | fields, "id").requests[0]


def test_nulls_neutral_values_and_harmless_fields_change_nothing():
    plain = Request("id", Chat((Message("user", "Hello"),)), streamed=False)
    assert decode() == plain
    assert decode(**{name: None for name in ChatBody.model_fields if name != "messages"}) == plain
    neutral = {"tools": [], "stop": "", "best_of": 1, "use_beam_search": False, "modalities": ["text"]}
    harmless = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": True,
        "priority": 0,
        "vllm_xargs": {},
        "seed": -1,
    }
    assert decode(**neutral, **harmless, model="", response_format={"type": "text"}) == plain


def test_sampling_and_stopping_fields():
    sampling = {
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 4,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "seed": 0,
    }
    request = decode(
        **sampling,
        presence_penalty=1,
        frequency_penalty=-1,
        logit_bias={"5": 3, "6": -1000},
        logprobs=True,
        top_logprobs=2,
        stop="END",
        stop_token_ids=[9],
        include_stop_str_in_output=True,
        min_tokens=3,
        ignore_eos=True,
        bad_words=["no"],
        allowed_token_ids=[1, 2],
        max_tokens=5,
        max_completion_tokens=8,
        n=2,
        priority=-1,
        cache_salt="s",
        vllm_xargs={"a": 1},
    )
    assert request.sampling == Sampling(
        **sampling, presence_penalty=1, frequency_penalty=-1, logit_bias={5: 3, 6: -100}, logprobs=2
    )
    assert request.stopping == Stopping(("END",), frozenset({9}), True, 3, True, ("no",), (1, 2))
    assert (request.max_tokens, request.n) == (8, 2)
    assert request.engine_fields == {"priority": -1, "cache_salt": "s", "vllm_xargs": {"a": 1}}
    assert (decode(top_p=0).sampling.top_p, decode(top_p=0).sampling.top_k) == (1, 1)


def test_history_as_clients_write_it():
    calls = [
        {"id": "a", "type": "function", "function": {"name": "set_lamp", "arguments": {"room": "é"}}},
        {"id": "b", "function": {"name": "set_lamp", "arguments": '{"room": "por'}, "index": 1},
    ]
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, "brief"]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": calls, "audio": None},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "on"}]},
        {"role": "assistant", "content": "Done", "reasoning": "So", "tool_calls": None},
    ]
    made = (ToolCall("a", "set_lamp", '{"room": "é"}'), ToolCall("b", "set_lamp", '{"room": "por'))
    assert decode(messages=history).prompt.messages == (
        Message("system", "Be\nbrief"),
        Message("assistant", "", "Hm", made),
        Message("tool", "on", call_id="a"),
        Message("assistant", "Done", "So"),
    )


def test_tools_and_the_choice_among_them():
    ring = {"type": "function", "function": {"name": "ring"}}
    prompt = decode(tools=TOOLS, tool_choice=ring, parallel_tool_calls=False).prompt
    assert prompt.tools == (Tool("set_lamp", "Switch.", SCHEMA), Tool("ring"))
    assert (prompt.tool_choice, prompt.parallel_calls) == (NamedTool("ring"), False)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ring]}}
    prompt = decode(tools=TOOLS, tool_choice=allowed).prompt
    assert (prompt.tools, prompt.tool_choice) == ((Tool("ring"),), "required")


@pytest.mark.parametrize(
    ("fields", "kind", "source"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            "json",
            SCHEMA,
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, "json", {}),
        ({"response_format": {"type": "json_object"}}, "json", {"type": "object"}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "json", SCHEMA),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, "json", SCHEMA),
        ({"response_format": TAG}, "structural_tag", TAG),
        (
            {"structured_outputs": {"json": json.dumps(SCHEMA), "regex": None, "_backend": "x"}},
            "json",
            SCHEMA,
        ),
        ({"structured_outputs": {"json": False}}, "json", False),
        ({"structured_outputs": {"json_object": True}}, "json", {"type": "object"}),
        ({"structured_outputs": {"regex": ""}}, "regex", ""),
        ({"structured_outputs": {"choice": ["a", 2]}}, "choice", ["a", "2"]),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, "grammar", 'start: "a"'),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, "structural_tag", TAG),
        ({"guided_regex": "a+"}, "regex", "a+"),
        ({"guided_choice": ["a"]}, "choice", ["a"]),
        ({"guided_grammar": 'root ::= "a"'}, "grammar", 'root ::= "a"'),
    ],
)
def test_every_spelling_of_a_constraint(fields, kind, source):
    constraint = decode(**fields).constraint
    assert (constraint.kind, constraint.source) == (kind, source)
    assert constraint.param.split(".")[0] in fields


def test_disable_additional_properties_closes_schemas_and_leaves_data():
    data, opened = {"const": {"properties": {}}}, {"properties": {}, "additionalProperties": True}
    schema = {"properties": {"properties": {"items": SCHEMA}, "data": data, "open": opened}}
    options = {"json": schema, "disable_additional_properties": True, "whitespace_pattern": ""}
    closed = {"additionalProperties": False}
    expected = {
        "properties": {"properties": {"items": SCHEMA | closed}, "data": data, "open": opened}
    } | closed
    assert decode(structured_outputs=options).constraint == Constraint(
        "json", expected, "structured_outputs.json", ""
    )


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": False}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_reasoning_switches_reach_the_template(fields, thinks):
    assert decode(**fields).prompt.template_kwargs == {"enable_thinking": thinks}


def test_reasoning_budget_and_prefill():
    prompt = decode(thinking_token_budget=0, include_reasoning=False, continue_final_message=True).prompt
    assert (prompt.thinking_budget_tokens, prompt.include_reasoning) == (0, False)
    assert (prompt.continue_final_message, prompt.add_generation_prompt) == (True, False)
    assert decode(thinking_token_budget=-1).prompt.thinking_budget_tokens is None


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (CHAT, {"messages": None}, "messages", "required"),
        (CHAT, {"messages": []}, "messages", "empty"),
        (CHAT, {"messages": ["Hello"]}, "messages[0]", "object"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role", "robot"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": ["a", AUDIO]}]},
            "messages[0].content[1]",
            "input_audio",
        ),
        (CHAT, {"temperature": -1}, "temperature", "greater than or equal to 0"),
        (CHAT, {"temperature": "nan"}, "temperature", "finite"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "1"),
        (CHAT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens", "2"),
        (CHAT, {"seed": 2**63}, "seed", "less than"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias.the", "integer"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        (CHAT, {"on_limit": "cut"}, "on_limit", "truncate"),
        (CHAT, {"best_of": 3}, "best_of", "not supported"),
        (CHAT, {"use_beam_search": True}, "use_beam_search", "not supported"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
        ("/v1/responses", {"prompt_logprobs": 0}, "prompt_logprobs", "not supported"),
        (CHAT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "1 or more"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", "text only"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "use tools"),
        (CHAT, {"extra_body": {"guided_json": {}}}, "extra_body", "top level"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no function"),
        (CHAT, {"tools": TOOLS, "tool_choice": "ring"}, "tool_choice", "'ring'"),
        (CHAT, {"tools": [{"type": "custom", "name": "f"}]}, "tools[0].custom", "required"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "parameters": [1]}}]},
            "tools[0].function.parameters",
            "Schema",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            "response_format.json_schema.schema",
            "required",
        ),
        (CHAT, {"structured_outputs": {"json_schema": SCHEMA}}, "structured_outputs", "json_schema"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice", "empty"),
        (CHAT, {"guided_json": "{'a': 1}"}, "guided_json", "not valid JSON"),
        (CHAT, {"guided_json": SCHEMA, "guided_regex": "a"}, "guided_regex", "guided_json"),
        ("/v1/completions", {"suffix": "end"}, "suffix", "not supported"),
        ("/v1/completions", {"prompt": []}, "prompt", "non-empty"),
        ("/v1/completions", {"prompt": ["a", 1]}, "prompt[1]", "string"),
        ("/v1/completions", {"prompt": ["a"] * 33, "n": 2}, "prompt", "max_choices"),
        ("/v1/completions", {"max_tokens": 0}, "max_tokens", "unless echo"),
        ("/v1/responses", {"previous_response_id": "r"}, "previous_response_id", "not found"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "not found"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "input_image",
        ),
        ("/v1/responses", {"n": 2}, "n", "should be 1"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0]",
            "image",
        ),
        ("/v1/messages", {"mcp_servers": [{"name": "a"}]}, "mcp_servers", "not supported"),
        ("/v1/messages", {"stop_sequences": [1]}, "stop_sequences[0]", "string"),
        ("/tokenize", {}, "prompt", "messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]", "greater"),
    ],
)
async def test_a_refusal_names_the_field_and_the_cause(path, fields, param, cause):
    service = FakeService()
    response = await post(service, path, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(f"{param}: ")
    assert cause in error["message"].removeprefix(param)
    assert not service.requests


@pytest.mark.parametrize("path", BODIES)
async def test_on_limit_is_a_field_of_every_route(path):
    assert (await decoded(path, on_limit="accept")).on_limit == "accept"


async def test_completions_default_to_sixteen_tokens_of_free_text():
    request = await decoded("/v1/completions", prompt=[1, 2], add_special_tokens=False)
    assert (request.prompt, request.max_tokens) == (RawPrompt((1, 2), False), 16)
    assert (await decoded("/v1/completions", max_tokens=None)).max_tokens is None
    assert (await decoded("/v1/completions", guided_json=SCHEMA)).max_tokens is None


async def test_responses_items_become_turns():
    request = await decoded(
        "/v1/responses",
        instructions="Be brief",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "Lamp on"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "web_search_call", "action": {}, "output": 5},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "OK"}]},
            {"type": "function_call", "call_id": "a", "name": "set_lamp", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "on"},
        ],
        tools=[{"type": "function", "name": "set_lamp", "parameters": SCHEMA}, {"type": "web_search"}],
        tool_choice={"type": "function", "name": "set_lamp"},
        text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=9,
    )
    assert request.prompt.messages == (
        Message("system", "Be brief"),
        Message("user", "Lamp on"),
        Message("assistant", "OK", "Hm", (ToolCall("a", "set_lamp", "{}"),)),
        Message("tool", "on", call_id="a"),
    )
    assert request.prompt.tools == (Tool("set_lamp", None, SCHEMA),)
    assert (request.prompt.tool_choice, request.prompt.reasoning_effort) == (NamedTool("set_lamp"), "low")
    assert (request.constraint, request.max_tokens) == (Constraint("json", SCHEMA, "text.format"), 9)


async def test_messages_as_a_coding_agent_writes_them():
    cached = {"cache_control": {"type": "ephemeral"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "is_error": True,
        "content": [{"type": "text", "text": "no"}],
    }
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "web_search_tool_result", "content": [{"type": "web_search_result"}]},
        {"type": "tool_use", "id": "a", "name": "set_lamp", "input": {"on": True}},
    ]
    request = await decoded(
        "/v1/messages",
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: 1"},
            {"type": "text", "text": "Act", **cached},
        ],
        messages=[
            *HELLO,
            {"role": "assistant", "content": answer},
            {"role": "user", "content": [result, {"type": "text", "text": "Again", **cached}]},
        ],
        tools=[
            {"name": "set_lamp", "input_schema": SCHEMA},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 20},
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        stop_sequences=["END"],
        metadata={"user_id": "u"},
    )
    assert request.prompt == Chat(
        (
            Message("system", "Act"),
            Message("user", "Hello"),
            Message("assistant", "", "Hm", (ToolCall("a", "set_lamp", '{"on": true}'),)),
            Message("tool", "Error: no", call_id="a"),
            Message("user", "Again"),
        ),
        (Tool("set_lamp", None, SCHEMA),),
        "required",
        parallel_calls=False,
        template_kwargs={"enable_thinking": True},
        thinking_budget_tokens=20,
    )
    assert (request.constraint.source, request.stopping.strings) == (SCHEMA, ("END",))


async def test_messages_continue_a_final_assistant_message_and_think_only_when_asked():
    prompt = (
        await decoded("/v1/messages", messages=[*HELLO, {"role": "assistant", "content": "Well"}])
    ).prompt
    assert (prompt.continue_final_message, prompt.add_generation_prompt) == (True, False)
    assert prompt.template_kwargs == {"enable_thinking": False}


RICH_BODIES = [
    (
        chat.decode,
        {
            "messages": [
                {
                    "role": "assistant",
                    "content": [{"type": "thinking", "thinking": ["a"]}],
                    "tool_calls": TOOLS,
                }
            ],
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "structured_outputs": {"json": SCHEMA, "disable_additional_properties": True},
            "logit_bias": {"1": 1},
            "modalities": ["text"],
        },
    ),
    (
        lambda body, name: completions.decode(body, name, FakeService()),
        {"prompt": [[1], "a"], "logprobs": 1},
    ),
    (
        responses.decode,
        {
            "input": [
                {"type": "message", "role": "user", "content": "a"},
                {"type": "function_call", "name": "f"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
            "text": {"format": TAG},
        },
    ),
    (
        messages.decode,
        {
            "system": ["a"],
            "messages": [{"role": "user", "content": [{"type": "tool_result", "content": "a"}]}],
            "tools": [{"type": "custom", "name": "f", "input_schema": SCHEMA}],
            "thinking": {"type": "enabled", "budget_tokens": 1},
        },
    ),
]
ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from([0.5, "", "text", "user", "function", "{", 10**400]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "text", "name", "properties", "content"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@pytest.mark.parametrize(("exchange", "body"), RICH_BODIES)
@settings(max_examples=250 * SCALE, derandomize=True, deadline=None, database=None)
@given(data=st.data(), value=ANY_JSON)
def test_any_value_anywhere_is_decoded_or_refused_by_name(exchange, body, data, value):
    assert exchange(body, "id").requests
    body = copy.deepcopy(body)
    places = list(_places(body))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = value
    try:
        exchange(body, "id")
    except RequestError as error:
        assert error.param and error.param in error.message
