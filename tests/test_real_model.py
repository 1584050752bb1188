"""The reported faults, on SmolLM2-135M through the real server and the `openai` client."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import httpx
import jsonschema
import openai
import pytest

from benchmarks.fidelity import copying
from tests.support.commands import wait_for
from tests.support.engines import total
from tests.support.models import SMOLLM2


def function(name, description, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    function("reply", "Send a reply to the user.", message={"type": "string"}),
    function("search", "Search the web.", query={"type": "string"}),
    function("add", "Add two numbers.", a={"type": "number"}, b={"type": "number"}),
    function("remind", "Set a reminder.", text={"type": "string"}, minutes={"type": "integer", "minimum": 1}),
]
COLOUR = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "blue"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["colour", "count"],
    "additionalProperties": False,
}
AS_COLOUR = {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOUR}}


@pytest.fixture
def ask(server_url):
    client = openai.OpenAI(base_url=f"{server_url}/v1", api_key="none", max_retries=0)
    return lambda text, **options: client.chat.completions.create(
        model=SMOLLM2, messages=[{"role": "user", "content": text}], **options
    )


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(call) for call in calls]


def assert_valid_calls(message):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    for call in message.tool_calls or ():
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


@pytest.mark.parametrize("on_limit", ["report", "accept"])
@pytest.mark.parametrize("tools", [1, 4])
def test_say_hello_with_a_required_call_always_ends(ask, tools, on_limit):
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "on_limit": on_limit}
    # Sampled, this model can ramble in a string until the context is full, which takes minutes.
    options = {"tools": TOOLS[:tools], "tool_choice": "required", "max_tokens": 200, "extra_body": extra}
    for future in at_once(*(lambda seed=seed: ask("Say hello", seed=seed, **options) for seed in range(8))):
        (choice,) = future.result().choices
        assert_valid_calls(choice.message)
        if on_limit == "accept":
            assert choice.message.tool_calls and choice.finish_reason == "tool_calls"
        else:
            assert choice.finish_reason == "tool_calls" or (
                choice.finish_reason == "length" and choice.closure
            )


@pytest.fixture
def token_zero(real_service, server_url, monkeypatch):
    """Makes the engine say token 0, against the mask, in the first jobs of the request with seed 13."""
    generate, left = real_service.engine.generate, [0]

    async def faulty(job):
        async with aclosing(generate(job)) as steps:
            async for step in steps:
                if job.sampling.seed == 13 and step.tokens and left[0]:
                    left[0] -= 1
                    step = replace(step, tokens=(*step.tokens[:1], 0))
                yield step

    monkeypatch.setattr(real_service.engine, "generate", faulty)
    return left


def test_one_illegal_token_leaves_the_answer_as_it_would_have_been(ask, token_zero):
    token_zero[0] = 1
    faulted, clean = (ask("Pick a colour.", response_format=AS_COLOUR, seed=13).choices[0] for _ in range(2))
    jsonschema.validate(json.loads(faulted.message.content), COLOUR)
    assert (token_zero, faulted.finish_reason, faulted.message.content) == (
        [0],
        "stop",
        clean.message.content,
    )


def test_endless_illegal_tokens_abort_that_request_alone(ask, token_zero, server_url):
    token_zero[0] = 1000
    reasons = []

    def read_stream():
        for chunk in ask("Pick a colour.", response_format=AS_COLOUR, seed=13, stream=True):
            reasons.extend(choice.finish_reason for choice in chunk.choices if choice.finish_reason)

    stream, whole, neighbour = at_once(
        read_stream,
        lambda: ask("Pick a colour.", response_format=AS_COLOUR, seed=13),
        lambda: ask("Pick a colour.", response_format=AS_COLOUR, seed=1),
    )
    assert reasons == ["abort"] and "token 0" in str(stream.exception())
    assert whole.exception().status_code == 500 and "token 0" in str(whole.exception())
    jsonschema.validate(json.loads(neighbour.result().choices[0].message.content), COLOUR)
    held = "vllm:num_requests_running|vllm:num_requests_waiting|vllm:kv_cache_usage_perc"
    wait_for(lambda: total(httpx.get(f"{server_url}/metrics").text, held) == 0, 30)


def test_a_broken_grammar_is_refused_and_its_neighbours_are_served(ask):
    def with_grammar(grammar):
        return lambda: ask(
            "Pick a colour.", max_tokens=40, extra_body={"structured_outputs": {"grammar": grammar}}
        )

    tool, lark, broken, plain = at_once(
        lambda: ask(
            "Add 2 and 3.",
            tools=TOOLS,
            tool_choice="required",
            max_tokens=60,
            extra_body={"on_limit": "accept"},
        ),
        with_grammar(f'start: "Answer: " body\nbody: %json {json.dumps(COLOUR)}'),
        with_grammar('start: "Answer: " missing_rule'),
        lambda: ask("Say hello", max_tokens=8, temperature=0),
    )
    assert broken.exception().status_code == 400 and "missing_rule" in str(broken.exception())
    assert tool.result().choices[0].message.tool_calls
    assert_valid_calls(tool.result().choices[0].message)
    jsonschema.validate(json.loads(lark.result().choices[0].message.content.removeprefix("Answer: ")), COLOUR)
    assert "hello" in plain.result().choices[0].message.content.lower()


@pytest.mark.parametrize("script", ["[一-龥]", "[ء-ي]", "[😀-🙏]"])
@pytest.mark.parametrize("constrained", [True, False])
def test_other_scripts_stream_unbroken_and_equal_the_whole_response(ask, real_service, script, constrained):
    sample = {"[一-龥]": "你好世界，龘", "[ء-ي]": "مرحبا بالعالم", "[😀-🙏]": "😀🙏😎"}[script]
    # With no grammar, the model is held to the sample's own tokens, most of which split a character.
    extra = (
        {"structured_outputs": {"regex": script + "{6,}"}}
        if constrained
        else {"allowed_token_ids": real_service.model.vocabulary.encode(sample)}
    )
    options = {"max_tokens": 31, "seed": 5, "extra_body": extra}
    whole = ask(f"Repeat: {sample}", **options).choices[0].message.content
    deltas = [
        c.choices[0].delta.content or ""
        for c in ask(f"Repeat: {sample}", stream=True, **options)
        if c.choices
    ]
    assert "".join(deltas) == whole
    assert not whole.isascii() and "\ufffd" not in whole


def test_the_reported_cases_pass_streamed_and_whole(shared, server_url):
    command = [sys.executable, shared / "cases/run_cases.py", server_url, shared / "cases/cases.jsonl"]
    assert (
        "38 of 38 cases pass" in subprocess.run(command, capture_output=True, text=True, check=False).stdout
    )


@pytest.mark.parametrize("row", ["phone_first", "escapes", "exponent", "indented"])
def test_the_masks_leave_what_the_model_meant(server_url, row):
    with httpx.Client(base_url=server_url, timeout=300) as http:
        tasks = [copying.ROWS[row](n, random.Random(n)) for n in range(2)]
        answers = at_once(*(partial(copying.fields_right, http, task, {}) for task in tasks))
    assert [got for rights, got in (answer.result() for answer in answers) if not all(rights)] == []


@pytest.mark.parametrize(("kind", "overruled"), [("string", None), ("integer", ["/city"])])
def test_a_fact_is_overruled_only_by_force_and_that_is_reported_unasked(server_url, kind, overruled):
    schema = {"type": "object", "properties": {"city": {"type": kind}}, "required": ["city"]}
    body = {
        "messages": [{"role": "user", "content": 'Copy this JSON exactly:\n{"city": "Oslo"}'}],
        "structured_outputs": {"json": schema | {"additionalProperties": False}},
        "show_schema": False,
        "temperature": 0,
        "max_tokens": 20,
    }
    url = f"{server_url}/v1/chat/completions"
    assert httpx.post(url, json=body, timeout=300).status_code == (422 if overruled else 200)
    forced = httpx.post(url, json=body | {"on_conflict": "force"}, timeout=300).json()
    assert forced["choices"][0].get("overruled") == overruled


def test_health_and_tokens(server_url):
    with httpx.Client(base_url=server_url) as http:
        assert http.get("/health").status_code == 200
        tokens = http.post("/tokenize", json={"prompt": "héllo 世界"}).json()["tokens"]
        assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "héllo 世界"
