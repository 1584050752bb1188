"""A real model works through three calls, each of which needs the result of the one before."""

import json

import anthropic
import openai
import pytest

from tests.support.commands import serve

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-4.0-350m"
TASK = (
    "Where is the parcel of the customer Ada? First find her customer id, then her order id, "
    "then track the order. Call one tool at a time."
)
# name: (description, argument, the value that it must get, result)
STEPS = {
    "find_customer": ("Get a customer's id from their name.", "name", "Ada", {"customer_id": "C-417"}),
    "find_order": ("Get the order id of a customer id.", "customer_id", "C-417", {"order_id": "R-92"}),
    "track_order": ("Get the parcel's location from an order id.", "order_id", "R-92", {"city": "Tromsø"}),
}
TOOLS = [
    {
        "name": name,
        "description": description,
        "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
    }
    for name, (description, key, *_) in STEPS.items()
]
ASK = {"role": "user", "content": TASK}
MOST_TURNS = 6


@pytest.fixture(scope="module")
def url():
    with serve(MODEL, "--engine", "local", "--max-model-len", 4096) as server:
        yield server.url


def over_chat(url, run):
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [ASK]
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    for _ in range(MOST_TURNS):
        turn = client.chat.completions.create(
            model=MODEL, messages=messages, tools=tools, temperature=0, max_tokens=100
        )
        messages.append(message := turn.choices[0].message)
        for call in message.tool_calls or ():
            result = run(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls:
            break
    return message.content


def over_responses(url, run):
    client, news = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), {"input": [ASK]}
    tools = [{"type": "function", **tool} for tool in TOOLS]
    for _ in range(MOST_TURNS):
        turn = client.responses.create(model=MODEL, tools=tools, temperature=0, max_output_tokens=100, **news)
        results = [
            {
                "type": "function_call_output",
                "call_id": c.call_id,
                "output": run(c.name, json.loads(c.arguments)),
            }
            for c in turn.output
            if c.type == "function_call"
        ]
        if not results:
            break
        news = {"input": results, "previous_response_id": turn.id}
    return turn.output_text


def over_messages(url, run):
    client, messages = anthropic.Anthropic(base_url=url, api_key="-"), [ASK]
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in TOOLS
    ]
    for _ in range(MOST_TURNS):
        turn = client.messages.create(
            model=MODEL, messages=messages, tools=tools, max_tokens=100, extra_body={"temperature": 0}
        )
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": run(block.name, block.input)}
            for block in turn.content
            if block.type == "tool_use"
        ]
        if not results:
            break
        messages += [{"role": "assistant", "content": turn.content}, {"role": "user", "content": results}]
    return turn.content[0].text


@pytest.mark.parametrize("loop", [over_chat, over_responses, over_messages])
def test_three_calls_lead_to_the_answer(url, loop):
    calls = []

    def run(name, arguments):
        calls.append((name, arguments))
        return json.dumps(STEPS[name][3], ensure_ascii=False)

    answer = loop(url, run)
    assert calls == [(name, {key: value}) for name, (_, key, value, _) in STEPS.items()]
    assert "Tromsø" in answer
