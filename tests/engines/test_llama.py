"""`wholeturn serve` and a real llama-server, with SmolLM2 at four bits."""

import asyncio
import json
import re

import httpx
import pytest

import wholeturn
from tests.support import llama
from tests.support.chats import chat, function, json_format
from tests.support.commands import running, serve, status_of, wait_for
from tests.support.models import SMOLLM2, smollm2
from wholeturn.engines.llama.characters import Characters

pytestmark = llama.needs_llama

STRING = {"type": "string"}
CITY = {"response_format": json_format(city=STRING), "max_tokens": 24}


@pytest.fixture(scope="module")
def server():
    words = llama.smollm2_gguf(), "--threads", 1, "--max-model-len", 511
    with serve(*words, environment={"PATH": llama.PATH}) as command:
        yield command


@pytest.fixture
async def http(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=240) as client:
        yield client


async def test_a_gguf_file_is_served_from_one_command(server, http):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    called, constrained, plain = await asyncio.gather(
        chat(
            http,
            tools=[function("say", text=STRING)],
            tool_choice="required",
            on_limit="accept",
            max_tokens=32,
        ),
        chat(http, stream=True, **CITY),
        chat(http, messages=question, temperature=0, max_tokens=12),
    )
    assert called.calls[0][0] == "say" and isinstance(json.loads(constrained.content)["city"], str)
    assert "Paris" in plain.content
    assert "The engine is llama-server" in server.log and "other tokens" not in server.log


@pytest.mark.parametrize("temperature", [0, 1])
async def test_characters_of_several_tokens_arrive_whole(http, temperature):
    body = {"prompt": "🎉🎉🎉🎉🎉🎉🎉🎉", "max_tokens": 10, "temperature": 0, "logprobs": 1}
    free = (await http.post("/v1/completions", json=body)).json()
    assert (free["choices"][0]["text"], free["usage"]["completion_tokens"]) == ("🎉🎉🎉", 10)
    drawn = await chat(http, structured_outputs={"regex": "[😀-🙏]{3}"}, temperature=temperature)
    assert re.fullmatch("[😀-🙏]{3}", drawn.content) and drawn.closure is None


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 1, "presence_penalty": 1},
        {"frequency_penalty": 1, "repetition_penalty": 1.05},
        {"repetition_penalty": 1.05, "allowed_token_ids": smollm2().vocabulary.encode(" sat on the mat dog")},
    ],
)
async def test_penalties_do_not_ban_the_words_of_the_prompt(http, fields):
    body = {"prompt": "The cat sat on the mat. " * 30 + "The cat", "max_tokens": 4, "temperature": 0}
    answer = (await http.post("/v1/completions", json=body | fields)).json()
    assert answer["choices"][0]["text"] == " sat on the mat"


def test_tokens_that_were_kept_back_are_worked_out():
    words = smollm2().vocabulary
    for text in ("🎉", " 🎉", "𝄞", "鬱"):
        *kept, last = words.encode(text)
        assert kept and Characters(words).kept_back(text, last, len(kept)) == kept
    assert Characters(words).kept_back("\ufffd", words.encode("a")[0], 1) is None


async def test_requests_that_would_overflow_a_shared_context_take_turns(http):
    async def complete(number):
        body = {"prompt": [number + 100] * 270, "max_tokens": 4, "min_tokens": 4}
        return (await http.post("/v1/completions", json=body)).json()["usage"]["completion_tokens"]

    assert await asyncio.gather(*map(complete, range(2))) == [4, 4]


async def test_the_context_can_be_filled_to_its_end(http):
    body = {"prompt": [100] * 505, "max_tokens": 100, "min_tokens": 100}
    usage = (await http.post("/v1/completions", json=body)).json()["usage"]
    assert usage["total_tokens"] == 511


async def test_a_key_reuses_its_own_prompts_and_no_others():
    words = llama.smollm2_gguf(), "--threads", 1, "--max-model-len", 511, "--temp", 0, "--api-key", "a", "b"
    with serve(*words, environment={"PATH": llama.PATH}) as server:

        def complete(key):
            body, headers = (
                {"prompt": "The cat sat on the mat. " * 9 + "The cat", "max_tokens": 4},
                {"x-api-key": key},
            )
            answer = httpx.post(
                f"{server.url}/v1/completions", json=body, headers=headers, timeout=240
            ).json()
            return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        texts, reused = zip(*map(complete, "abab"), strict=True)
    assert set(texts) == {" sat on the mat"} and reused == (False, False, True, True)


def test_the_library_takes_a_gguf_file(monkeypatch):
    monkeypatch.setenv("PATH", llama.PATH)
    with wholeturn.load(str(llama.smollm2_gguf()), threads=1, max_model_len=511) as llm:
        assert llm.ask("Is snow cold?", output=bool).value in (True, False)


async def test_an_upstream_is_recognised_and_serving_goes_on_after_its_restart(tmp_path, glm_folder):
    path = tmp_path / "engine.sock"
    words = (
        llama.PROGRAM,
        "-m",
        llama.smollm2_gguf(),
        "--host",
        path,
        "--api-key",
        "s3cret",
        "-t",
        1,
        "-c",
        4096,
    )
    attach = "--upstream", f"unix:{path}", "--upstream-api-key", "s3cret"
    with running(*words) as upstream:
        upstream.wait_for(lambda: "listening" in upstream.log)
        with serve(SMOLLM2, *attach) as server, serve(glm_folder, *attach) as other_model:
            assert other_model.process.wait(120) == 2 and "is not the front end's" in other_model.log
            async with httpx.AsyncClient(base_url=server.url, timeout=240) as http:
                long = asyncio.create_task(chat(http, stream=True, min_tokens=80, max_tokens=80))
                await asyncio.to_thread(wait_for, lambda: upstream.log.count("processing task") >= 2)
                upstream.process.kill()
                await asyncio.to_thread(wait_for, lambda: status_of(f"{server.url}/health") == 503)
                path.unlink()
                with running(*words):
                    assert ((await long).finish, (await long).tokens) == ("length", 80)
                    assert "city" in json.loads((await chat(http, **CITY)).content)
            assert "is llama-server" in server.log and "s3cret" not in server.log + other_model.log
