"""SmolVLM on each engine. To be quick, an image is one tile here; by default it is 17."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import httpx
import pytest

from tests.support import vllm
from tests.support.commands import serve
from tests.support.images import CHAT, MESSAGES, RESPONSES, claiming, part, saved, user
from tests.support.models import SMOLVLM, smolvlm
from tests.support.server import serving
from wholeturn.assembly import service_for
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.settings import read_settings
from wholeturn.engines.vllm import VllmLaunch

ONE_TILE = "--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-model-len", "1024"
ON_VLLM = *vllm.CPU_FLAGS, "--skip-mm-profiling"
SLOW_VLLM = pytest.param("vllm", marks=[pytest.mark.slow, vllm.needs_vllm])
QUESTION = {"type": "text", "text": "What colour is this image?"}
COLOURS = ["red", "blue", "green"]


def shaped(**properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.fixture(scope="module", params=["local", SLOW_VLLM])
def service(request):
    words = [SMOLVLM, *ONE_TILE, "--engine", "local", "--prepare-memory-bytes", "256M"]
    settings = read_settings(from_command_line(words))
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "vllm":
            settings = replace(
                settings, engine=VllmLaunch((SMOLVLM, *ONE_TILE, *ON_VLLM), python=vllm.PYTHON, images=True)
            )
            for name, value in vllm.REAL_WEIGHTS.items():
                patch.setenv(name, value)
        yield service_for(settings, smolvlm())


@pytest.fixture(scope="module")
def url(service):
    with serving(service) as url:
        yield url


@pytest.fixture
async def http(url):
    async with httpx.AsyncClient(base_url=url, timeout=240) as client:
        yield client


async def ask(http, colour="red", **fields):
    body = {"messages": [user(part(saved(colour)), QUESTION)], "temperature": 0, "max_tokens": 24}
    answer = await http.post(CHAT, json=body | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()


def value(answer, index=0):
    return json.loads(answer["choices"][index]["message"]["content"])


async def test_images_sent_at_once_each_get_their_own_answer(http):
    schema = shaped(colour={"enum": COLOURS})
    for _ in range(2):
        answers = await asyncio.gather(*(ask(http, colour, **schema, n=2) for colour in COLOURS))
        assert [[value(each, n)["colour"] for each in answers] for n in (0, 1)] == [COLOURS] * 2
    assert all(each["usage"]["prompt_tokens"] > 64 for each in answers)


async def test_the_next_turn_finds_the_image_in_the_cache(http):
    history = [user(part(saved()), QUESTION, "Think of the whole image. " * 12)]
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


async def test_an_answer_resumes_after_an_illegal_token(http, service, monkeypatch):
    generate, jobs = service.engine.generate, []

    async def faulty(job):
        jobs.append(job)
        async with aclosing(generate(job)) as steps:
            async for step in steps:
                spoilt = step.tokens and len(jobs) == 1
                yield replace(step, tokens=(step.tokens[0], 0)) if spoilt else step

    monkeypatch.setattr(service.engine, "generate", faulty)
    assert value(await ask(http, "blue", **shaped(colour={"enum": COLOURS}))) == {"colour": "blue"}
    assert len(jobs) == 2 and jobs[1].generated and jobs[1].images == jobs[0].images


async def test_an_image_that_claims_to_be_vast_is_refused_beside_a_neighbour(http):
    vast = http.post(CHAT, json={"messages": [user(part(claiming(50_000, 50_000)))]})
    neighbour, refused = await asyncio.gather(ask(http), vast)
    assert refused.status_code == 400 and "--max-image-pixels" in refused.text
    assert "red" in neighbour["choices"][0]["message"]["content"].lower()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", SLOW_VLLM])
async def test_the_command_needs_no_flag_for_images(engine):
    rig = {"python": vllm.PYTHON, "environment": vllm.REAL_WEIGHTS} if engine == "vllm" else {}
    with serve(SMOLVLM, *((*ONE_TILE, *ON_VLLM, "--api-server-count", 2) if rig else ()), **rig) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=900) as http:
            schema = shaped(colour={"enum": COLOURS})
            answers = await asyncio.gather(*(ask(http, colour, **schema) for colour in COLOURS))
    assert [value(each)["colour"] for each in answers] == COLOURS
