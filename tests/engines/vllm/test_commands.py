"""`wholeturn serve` and the official vLLM as real processes."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support import vllm
from tests.support.chats import chat, function, json_format
from tests.support.commands import running, serve, status_of, wait_for
from tests.support.models import SMOLLM2
from tests.support.scripted import Script
from tests.support.vllm import PYTHON, xargs
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.settings import OURS
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm.wire import SCHEDULER_CLASS
from wholeturn.model.loading import load_model

pytestmark = vllm.needs_vllm

AS_TYPED = (
    "--tensor-parallel-size 2 --enable-auto-tool-choice --tool-call-parser mistral "
    "--reasoning-parser mistral --disable-log-stats --disable-uvicorn-access-log"
)
STRING = {"type": "string"}
REQUIRED = {"tools": [function("say", text=STRING)], "tool_choice": "required"}
THINKING = {"reasoning_effort": "high"}
CALL = '[TOOL_CALLS]say[ARGS]{"text": "héllo 東京 🎉"}'
HELLO = [("say", {"text": "héllo 東京 🎉"})]
KEY = {"authorization": "Bearer secret"}


def stock_vllm(*words, environment):
    return running(PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", *words, environment=environment)


def is_up(path):
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as client:
        try:
            return client.get("http://localhost/health").is_success
        except httpx.TransportError:
            return False


class TestMistral:
    """From a folder with a Tekken file, with three drafts a step and the synchronous scheduler."""

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        return vllm.tekken_folder(tmp_path_factory.mktemp("mistral"))

    @pytest.fixture(scope="class")
    @staticmethod
    def model(folder):
        return load_model(ModelSource(str(folder)))

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder):
        environment = vllm.SCRIPTED | {"RIG_SCRIPTED": "sync", "VLLM_API_KEY": "secret"}
        words = *vllm.SCRIPTED_FLAGS, "--guided-decoding-backend", "xgrammar", *AS_TYPED.split(), folder
        with serve(*words, python=PYTHON, environment=environment) as command:
            yield command

    @pytest.fixture
    async def ask(self, server, model):
        async with httpx.AsyncClient(base_url=server.url, headers=KEY) as http:

            def ask(script, step_s=0, **fields):
                script = Script(script) if isinstance(script, str) else script
                return chat(http, stream=True, vllm_xargs=xargs(model, script, step_s=step_s), **fields)

            yield ask

    def test_our_flags_guard_the_public_port_and_do_not_reach_vllm(self, server):
        assert status_of(f"{server.url}/v1/models") == 401
        assert "--guided-decoding-backend has no effect" in server.log
        keeper = next(process for process in server.family() if "--uds" in process.cmdline())
        assert "--tensor-parallel-size 2 --disable-log-stats --uds" in " ".join(keeper.cmdline())
        assert "VLLM_API_KEY" not in keeper.environ()

    @pytest.mark.parametrize("words", range(5))
    async def test_reasoning_may_end_at_any_place_in_a_draft_window(self, ask, words):
        answer = await ask(f"[THINK]Well{' so' * words}[/THINK]Sure!{CALL}", **REQUIRED, **THINKING)
        assert (answer.reasoning, answer.content, answer.calls) == (f"Well{' so' * words}", "", HELLO)

    async def test_a_stray_end_of_reasoning_is_masked(self, ask):
        answer = await ask(f"[/THINK]{CALL}", **REQUIRED)
        assert (answer.content, answer.calls, answer.closure) == ("", HELLO, None)

    @pytest.mark.parametrize("script", [{"text": "[THINK]Done.</s>"}, {"text": "[THINK]", "loop": " Hmm."}])
    async def test_a_model_that_never_ends_its_reasoning_still_calls(self, ask, script):
        answer = await ask(Script(**script, then=Script(CALL)), **REQUIRED, **THINKING)
        assert (answer.calls, answer.closure["reasoning_ended"]) == (
            HELLO,
            True,
        ) and answer.tokens < vllm.LOOP_ENDS_WITHIN

    async def test_loops_end(self, ask):
        calls = await ask(Script("", loop=CALL), **REQUIRED)
        value = await ask(Script(CALL[:-2], loop=" ha"), **REQUIRED)
        assert (calls.calls, value.calls, value.finish) == (HELLO, [], "length")
        assert calls.closure["cause"] == value.closure["cause"] == "loop"

    async def test_an_illegal_token_once_and_always(self, ask):
        once = await ask(Script(CALL, fault="illegal", at=4, then=Script(CALL)), **REQUIRED)
        always = await ask(Script(CALL, fault="illegal", at=4), **REQUIRED)
        assert (once.calls, always.finish, always.error) == (HELLO, "abort", "generation_fault")

    async def test_a_stop_string_inside_json_is_text(self, ask):
        answer = await ask('{"text": "the END"}', response_format=json_format(text=STRING), stop="END")
        assert answer.content == '{"text": "the END"}'

    async def test_a_lark_grammar_among_tool_requests(self, ask):
        lark = 'start: "Answer: " value\nvalue: %json {"type": "array", "items": {"type": "integer"}}'
        assert (await ask(CALL, **REQUIRED)).calls == HELLO
        grammar, broken, plain, *tools = await asyncio.gather(
            ask("Answer: [1, 2]", 0.02, structured_outputs={"grammar": lark}),
            ask("", structured_outputs={"grammar": "start: nowhere"}),
            ask("مرحبا 你好 🎉"),
            *(ask(CALL, **REQUIRED) for _ in range(4)),
        )
        assert (grammar.content, broken.status, plain.content) == ("Answer: [1, 2]", 400, "مرحبا 你好 🎉")
        assert [answer.calls for answer in tools] == [HELLO] * 4

    @pytest.mark.slow
    async def test_a_request_that_kills_the_engine_is_stopped(self, ask, server):
        answer = await ask(Script(CALL, fault="die", at=5), **REQUIRED)
        assert (answer.finish, answer.error) == ("abort", "crashes_engine")
        server.wait_for(lambda: status_of(f"{server.url}/health") == 200)
        assert (await ask(CALL, **REQUIRED)).calls == HELLO

    async def test_sigterm_drains_and_leaves_no_process(self, ask, server):
        assert len(server.family()) >= 4
        answer = asyncio.ensure_future(ask(CALL, 0.4, **REQUIRED))
        running_one = 'vllm:num_requests_running{engine="0",model_name="%s"} 1.0'
        page = f"{server.url}/metrics"
        wanted = running_one % server.process.args[-1]
        await asyncio.to_thread(wait_for, lambda: wanted in httpx.get(page).text, 30)
        server.process.send_signal(signal.SIGTERM)
        assert (await answer).calls == HELLO
        assert server.process.wait(60) == 0 and not server.family()


EXTREMES = {
    "temperature": [1e-300, 1e-5, 2],
    "top_p": [0, 1e-300, 1 - 1e-16],
    "top_k": [-1, 1, 2**31 - 1],
    "min_p": [1e-300, 1],
    "repetition_penalty": [5e-324, 1e-39, 1e39, 1.7e308],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "seed": [-(2**63), -2, 2**63 - 1],
    "priority": [-(2**63), 2**63 - 1],
    "top_logprobs": [0, 20],
    "cache_salt": ["\x00", "é" * 128, "x" * 100_000],
    "watermarking": [True, False],
    "vllm_xargs": [{"a": 2**64}, {"kv_cache_report_mode": [1]}, {"ec_transfer_params": 1}, {"": ""}],
    "logit_bias": [
        dict.fromkeys(range(count), bias) for count in (1024, 1025, 49152) for bias in (-100, -1, 100)
    ],
    "allowed_token_ids": [[49151], list(range(1025)), list(range(49152))],
    "stop_token_ids": [list(range(49152))],
    "bad_words": [[f"word number {n} " * 8 for n in range(1024)]],
    "min_tokens": [2],
    "max_tokens": [1],
}


async def sweep(http):
    """Each field that could reach vLLM's sampler, at its extremes. The engine must outlive them all."""

    async def attempt(name, value):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "temperature": 1}
        body |= {name: value, "logprobs": name == "top_logprobs", "n": 1 + (name == "seed")}
        response = await http.post("/v1/chat/completions", json=body, timeout=120)
        may_refuse = name in ("cache_salt", "vllm_xargs", "priority", "watermarking")
        if name == "logit_bias" and len(value) > 1024 and value[0] != -100:
            assert response.status_code == 400 and "at most 1024" in response.text
        else:
            assert response.status_code in (200, 400 if may_refuse else 200), (name, response.text)

    await asyncio.gather(*(attempt(name, value) for name, values in EXTREMES.items() for value in values))
    assert re.search(
        r"^wholeturn:engine_restarts_total\S+ 0\.0$", (await http.get("/metrics")).text, re.MULTILINE
    )


def test_a_vllm_that_lacks_the_hooks_interface_is_started_without_it(tmp_path):
    (package := tmp_path / "vllm/entrypoints/cli").mkdir(parents=True)
    (package / "main.py").write_text("import sys\ndef main(): print(*sys.argv[1:])")
    started = subprocess.run(
        [sys.executable, "-m", "wholeturn.engines.vllm.launcher", "serve", "M"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert started.stdout == "serve M\n" and "cannot take wholeturn's hook" in started.stderr


async def test_smollm2_through_an_upstream_with_a_key(tmp_path, glm_folder):
    path = tmp_path / "socket"
    words = SMOLLM2, *vllm.CPU_FLAGS, "--max-model-len", 1024, "--uds", path, "--api-key", "secret"
    attach = "--upstream", f"unix:{path}", "--upstream-api-key", "secret"
    with stock_vllm(*words, "--scheduler-cls", SCHEDULER_CLASS, environment=vllm.REAL_WEIGHTS) as upstream:
        upstream.wait_for(lambda: is_up(path))
        with serve(SMOLLM2, *attach) as server, serve(glm_folder, *attach) as wrong_tokenizer:
            async with httpx.AsyncClient(base_url=server.url) as http:
                answers = await asyncio.gather(
                    chat(http, **REQUIRED, on_limit="accept", max_tokens=32, seed=1),
                    chat(http, response_format=json_format(text=STRING), max_tokens=16, seed=1),
                    chat(
                        http,
                        messages=[{"role": "user", "content": "What is the capital of France?"}],
                        temperature=0,
                        max_tokens=12,
                    ),
                )
                await sweep(http)
            assert wrong_tokenizer.process.wait(60) == 2 and "is not the front end's" in wrong_tokenizer.log
    called, constrained, plain = answers
    assert called.calls[0][0] == "say" and isinstance(called.calls[0][1]["text"], str)
    assert isinstance(json.loads(constrained.content)["text"], str)
    assert "Paris" in plain.content


def test_our_tables_agree_with_vllms_parser():
    script = vllm.ROOT / "tests/engines/vllm/list_flags.py"
    listing = subprocess.run(
        [PYTHON, "-P", script], env=os.environ | vllm.REAL_WEIGHTS, capture_output=True, text=True, check=True
    )
    flags = json.loads(listing.stdout.splitlines()[-1])
    assert len(flags) > 300
    for flag, (values, front_end) in flags.items():
        words = {"none": [], "one": ["a"], "many": ["a", "b"]}[values]
        name = flag.removeprefix("--").removeprefix("no-")
        if name not in ("model", "config", "help") and flag != "-h":
            ends_list = ["--seed=0"] if values == "many" else []
            assert from_command_line([flag, *words, *ends_list, "MODEL"])["model"] == "MODEL", flag
        opposite = re.sub("^enable", "disable", name) if name.startswith("en") else re.sub("^dis", "en", name)
        if name in OURS or opposite in OURS:
            continue
        assert not front_end or name in ("lora-modules", "max-log-len", "log-error-stack"), (
            f"{flag} is unsorted"
        )
        assert not [ours for ours in OURS if ours.startswith(name)], f"{flag} looks like an abbreviation"


@pytest.mark.slow
async def test_smollm2_through_a_stock_upstream(tmp_path, glm_folder):
    path = tmp_path / "socket"
    words = SMOLLM2, *vllm.CPU_FLAGS, "--max-model-len", 1024, "--uds", path
    with stock_vllm(*words, environment=vllm.REAL_WEIGHTS) as upstream:
        upstream.wait_for(lambda: is_up(path))
        attach = "--upstream", f"unix:{path}"
        with serve(SMOLLM2, *attach) as server, serve(glm_folder, *attach) as wrong_tokenizer:
            async with httpx.AsyncClient(base_url=server.url) as http:
                answer = await chat(http, response_format=json_format(text=STRING), max_tokens=16, seed=1)
                unlikely = await chat(http, structured_outputs={"choice": ["@@ a", "%% b"]}, temperature=0)
                assert unlikely.content in ("@@ a", "%% b") and unlikely.closure is None
                await sweep(http)
            assert isinstance(json.loads(answer.content)["text"], str) and "without the hook" in server.log
            assert wrong_tokenizer.process.wait(60) == 2 and "is not the front end's" in wrong_tokenizer.log


@pytest.mark.slow
def test_a_flag_that_vllm_refuses_stops_us(glm_folder):
    with serve(glm_folder, "--not-a-flag", python=PYTHON, environment=vllm.SCRIPTED) as server:
        assert server.process.wait(240) == 2 and not server.family()
        assert "unrecognized arguments: --not-a-flag" in server.log


@pytest.mark.slow
async def test_a_stalled_vllm_is_replaced_and_does_not_outlive_us(glm_folder, glm):
    words = glm_folder, *vllm.SCRIPTED_FLAGS, "--stall-timeout-s", 3
    with serve(*words, python=PYTHON, environment=vllm.SCRIPTED) as server:
        async with httpx.AsyncClient(base_url=server.url) as http:
            stalled = await chat(http, vllm_xargs=xargs(glm, Script("Hm", fault="stall")))
            assert (stalled.status, stalled.error) == (400, "crashes_engine")
            server.wait_for(lambda: server.log.count("The engine is back") == 2)
            assert (await chat(http, vllm_xargs=xargs(glm, Script("</think>Hi")))).content == "Hi"
        assert len(server.family()) >= 4
        server.process.kill()
        wait_for(lambda: not server.family(), 30)
