"""SmolVLM behind the real command, on each engine. A picture is one tile here, and 17 by default."""

import asyncio
import json
import resource

import httpx
import psutil
import pytest

from tests.support import vllm
from tests.support.commands import serve
from tests.support.models import SMOLVLM
from tests.support.pictures import CHAT, MESSAGES, RESPONSES, claiming, part, saved, user

ONE_TILE = "--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-model-len", 1024
ON_VLLM = "--engine", "vllm", *vllm.CPU_FLAGS, "--skip-mm-profiling"
QUESTION = {"type": "text", "text": "What colour is this picture?"}
COLOURS = ["red", "blue", "green"]


def shaped(**properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.fixture(
    scope="module", params=["local", pytest.param("vllm", marks=[pytest.mark.slow, vllm.needs_vllm])]
)
def server(request):
    if request.param == "vllm":
        command = serve(SMOLVLM, *ONE_TILE, *ON_VLLM, python=vllm.PYTHON, environment=vllm.REAL_WEIGHTS)
    else:
        command = serve(SMOLVLM, *ONE_TILE, "--dtype", "float32", "--api-server-count", 2)
    with command as running:
        yield running


@pytest.fixture
async def http(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=240) as client:
        yield client


async def ask(http, colour="red", **fields):
    body = {"messages": [user(part(saved(colour)), QUESTION)], "temperature": 0, "max_tokens": 24}
    answer = await http.post(CHAT, json=body | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()


def value(answer, index=0):
    return json.loads(answer["choices"][index]["message"]["content"])


async def test_pictures_sent_at_once_each_get_their_own_answer(http):
    schema = shaped(colour={"enum": COLOURS})
    for _ in range(2):
        answers = await asyncio.gather(*(ask(http, colour, **schema, n=2) for colour in COLOURS))
        assert [[value(each, n)["colour"] for each in answers] for n in (0, 1)] == [COLOURS] * 2
    assert all(each["usage"]["prompt_tokens"] > 64 for each in answers)


async def test_the_next_turn_finds_the_picture_in_the_cache(http):
    history = [user(part(saved()), QUESTION, "Think of the whole picture. " * 12)]
    await ask(http, messages=history, max_tokens=1)
    later = await ask(
        http, messages=[*history, {"role": "assistant", "content": "Red."}, user("Sure?")], max_tokens=1
    )
    assert later["usage"]["prompt_tokens_details"]["cached_tokens"] > 64


async def test_a_tight_budget_is_closed_and_scores_come_too(http):
    schema = shaped(description={"type": "string", "minLength": 5}, colour={"enum": COLOURS})
    answer = await ask(http, **schema, max_tokens=18, on_limit="accept", logprobs=True, top_logprobs=2)
    assert set(value(answer)) == {"description", "colour"} and answer["usage"]["completion_tokens"] <= 18
    assert answer["choices"][0]["closure"]["valid"]
    assert len(answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 2


async def test_the_other_apis_stream_and_call_tools(http):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": COLOURS}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    forced = {
        "tools": [{"name": "paint", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "paint"},
    }
    body = {"messages": [user(part(saved("blue"), MESSAGES), QUESTION)], "temperature": 0, "max_tokens": 60}
    called = (await http.post(MESSAGES, json=body | forced)).json()
    assert called["content"][0]["input"]["colour"] in COLOURS
    body = {
        "input": [user(part(saved("blue"), RESPONSES), QUESTION)],
        "temperature": 0,
        "max_output_tokens": 16,
    }
    assert "blue" in (await http.post(RESPONSES, json=body | {"stream": True})).text.lower()


async def test_a_picture_that_claims_to_be_vast_is_refused_beside_a_neighbour(http, server):
    for process in server.family():  # a gigabyte more for each; the picture would take ten
        if "worker_main" in " ".join(process.cmdline()):
            cap = min(process.memory_info().vms + (1 << 30), process.rlimit(psutil.RLIMIT_AS)[1] % 2**63)
            process.rlimit(resource.RLIMIT_AS, (cap, cap))
    vast = http.post(CHAT, json={"messages": [user(part(claiming(50_000, 50_000)))]})
    neighbour, refused = await asyncio.gather(ask(http), vast)
    assert refused.status_code == 400 and "--max-image-pixels" in refused.text
    assert "red" in neighbour["choices"][0]["message"]["content"].lower()
