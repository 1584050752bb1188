"""The official Anthropic SDK."""

import anthropic
import pytest
from pydantic import TypeAdapter

from tests.clients.weather import MAX_TOKENS, MESSAGES, Lookup, Report

TOOLS = [{"name": "lookup", "description": Lookup.__doc__, "input_schema": Lookup.model_json_schema()}]
ONE_CALL = {"type": "any", "disable_parallel_tool_use": True}
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def client(server_url):
    with anthropic.Anthropic(base_url=server_url, api_key="unused", max_retries=0) as client:
        yield client


def test_loop_of_call_result_and_typed_answer(client, model_name):
    ask = {"model": model_name, "max_tokens": MAX_TOKENS, "tools": TOOLS, "extra_body": GREEDY}
    with client.messages.stream(**ask, messages=MESSAGES, tool_choice=ONE_CALL) as stream:
        first = stream.get_final_message()
    [call] = first.content
    Lookup.model_validate(call.input)
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "rainy"}]}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    answer = client.messages.parse(
        **ask, messages=history, tool_choice={"type": "none"}, output_format=Report
    )
    assert isinstance(answer.parsed_output, Report)
    assert answer.stop_reason == "end_turn"


def test_streamed_events_meet_the_sdk_types_and_tokens_are_counted_alike(client, model_name):
    system = [{"type": "text", "text": "Answer at length.", "cache_control": {"type": "ephemeral"}}]
    ask = {"model": model_name, "system": system, "messages": MESSAGES}
    adapter = TypeAdapter(anthropic.types.RawMessageStreamEvent)
    stream = client.messages.create(**ask, max_tokens=3, stream=True, extra_body=GREEDY)
    start, *_, delta, _ = [adapter.validate_python(event.to_dict()) for event in stream]
    assert (delta.delta.stop_reason, delta.usage.output_tokens) == ("max_tokens", 3)
    assert client.messages.count_tokens(**ask).input_tokens == start.message.usage.input_tokens
