"""The faults that were reported on vLLM 0.24.0: cured through wholeturn, and there on the same server alone.

Run them with scripts/test-vllm-0.24.
"""

import asyncio
import subprocess

import httpx
import pytest

from tests.support import vllm
from tests.support.chats import chat, function, json_format
from tests.support.commands import running, serve, wait_for
from tests.support.scripted import Script
from wholeturn.engines.vllm.wire import SCHEDULER_CLASS

pytestmark = [pytest.mark.slow, vllm.needs_vllm]

STRING = {"type": "string"}
REQUIRED = {"tools": [function("say", text=STRING)], "tool_choice": "required", "max_tokens": 200}
CALL = "<tool_call>say<arg_key>text</arg_key><arg_value>hello</arg_value></tool_call>"
LARK = 'start: "Answer: " value\nvalue: %json {"type": "array", "items": {"type": "integer"}}'


@pytest.fixture(scope="module", params=[True, False], ids=["hook", "no hook"])
def servers(request, glm_folder, tmp_path_factory):
    asking = [vllm.PYTHON, "-c", "import importlib.metadata as m; print(m.version('vllm'))"]
    if subprocess.check_output(asking, text=True).strip() != "0.24.0":
        pytest.skip("run scripts/test-vllm-0.24")
    path = tmp_path_factory.mktemp("vllm") / "socket"
    words = [vllm.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", glm_folder, *vllm.SCRIPTED_FLAGS]
    words += ["--uds", path, "--reasoning-parser", "glm45", "--enable-auto-tool-choice"]
    words += ["--tool-call-parser", "glm47", *["--scheduler-cls", SCHEDULER_CLASS] * request.param]
    with (
        running(*words, environment=vllm.SCRIPTED) as alone,
        serve(glm_folder, f"--upstream=unix:{path}") as ours,
    ):
        alone.wait_for(lambda: "Application startup complete" in alone.log)
        assert ours.url and ("with the hook" in ours.log) == request.param
        yield alone, path, ours


@pytest.fixture
async def clients(servers):
    _, path, ours = servers
    transport = httpx.AsyncHTTPTransport(uds=str(path))
    async with (
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as alone,
        httpx.AsyncClient(base_url=ours.url) as through_us,
    ):
        yield alone, through_us


async def test_the_end_of_reasoning_inside_a_draft_window(servers, clients, glm):
    async def sweep(http):
        scripts = (vllm.xargs(glm, Script(f"{' so' * words}</think>Sure!{CALL}")) for words in range(8))
        return [await chat(http, vllm_xargs=script, **REQUIRED) for script in scripts]

    alone, through_us = clients
    assert [answer.calls for answer in await sweep(through_us)] == [[("say", {"text": "hello"})]] * 8
    assert 500 in [answer.status for answer in await sweep(alone)]
    assert "grammar rejected tokens" in servers[0].log


async def test_a_token_that_the_grammar_refuses(clients, glm):
    script = Script('{"text": "hello"}', fault="illegal", at=2, then=Script('{"text": "hello"}'))
    fields = {"response_format": json_format(text=STRING), "vllm_xargs": vllm.xargs(glm, script)}
    fields |= {"chat_template_kwargs": {"enable_thinking": False}}
    alone, through_us = [await chat(http, **fields) for http in clients]
    assert (alone.status, through_us.content) == (500, '{"text": "hello"}')


async def test_a_lark_grammar_after_a_tool_request(servers, clients, glm):
    async def both(http):
        await chat(http, vllm_xargs=vllm.xargs(glm, Script(f"</think>{CALL}")), **REQUIRED)
        script = vllm.xargs(glm, Script("</think>Answer: [1, 2]"))
        return await chat(http, vllm_xargs=script, structured_outputs={"grammar": LARK}, max_tokens=50)

    alone, through_us = clients
    assert (await both(through_us)).content == "Answer: [1, 2]"
    assert (await both(alone)).status == 500
    await asyncio.to_thread(wait_for, lambda: servers[0].process.poll() is not None, 60)
