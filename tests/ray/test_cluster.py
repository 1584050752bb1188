"""A real Ray cluster, started with `serve run` and a config file from deploy/."""

import asyncio
import re
import secrets
import socket
import sys
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from tests.support import vllm
from tests.support.commands import running, status_of, wait_for
from tests.support.engines import total
from tests.support.images import part, saved, user
from tests.support.models import SMOLLM2, SMOLVLM
from tests.support.scripted import Script
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model

pytest.importorskip("ray")

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "OMP_NUM_THREADS": "1",
}
KEY = "a key"
TEXT = " ".join(map(str, range(1000, 1040)))


@contextmanager
def cluster(config, args, python=sys.executable, gpus=0, environment=None, deployments=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load((vllm.ROOT / "deploy" / config).read_bytes())
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    config["applications"][0]["args"] |= args | {"api_key": KEY}
    config["applications"][0]["deployments"] = list(deployments)
    environment = LOOPBACK | {"RAY_AUTH_TOKEN": secrets.token_hex()} | (environment or {})
    head_script = Path(__file__).with_name("head.py")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short: Ray's sockets go in it
        running(python, "-P", head_script, gpus, folder, environment=environment) as head,
    ):
        address = head.wait_for(lambda: re.search(r"^address (127\.0\.0\.1:\d+)$", head.log, re.MULTILINE))[1]
        (file := Path(folder, "config.yaml")).write_text(yaml.safe_dump(config))
        words = Path(python).with_name("serve"), "run", "--address", address, file
        with running(*words, environment=environment) as driver:
            url = f"http://127.0.0.1:{port}"
            driver.wait_for(
                lambda: status_of(f"{url}/health") == 200 and engines(url) == args.get("replicas", 2)
            )

            @contextmanager
            def updated(**changes):
                config["applications"][0]["args"] |= changes
                file.write_text(yaml.safe_dump(config))
                with running(*words, environment=environment):
                    yield

            yield url, head, updated


def engines(url):
    return httpx.get(f"{url}/metrics", timeout=60).text.count("\nvllm:kv_cache_usage_perc{")


def metric(url, name):
    return total(httpx.get(f"{url}/metrics", timeout=60).text, name)


def replica_processes(head):
    found = []
    for process in head.family():
        with suppress(psutil.Error):
            found += (
                [process]
                if re.search(r"ServeReplica:\S+:wholeturn(?!-)", " ".join(process.cmdline()))
                else []
            )
    return found


async def stream(client, number, fields, begun):
    text, tokens, messages = "", None, [{"role": "user", "content": f"Tell me story number {number}."}]
    fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(model="", messages=messages, **fields):
        new = "".join(choice.delta.content or "" for choice in chunk.choices)
        if new and not text:
            begun.release()
        text, tokens = text + new, chunk.usage and chunk.usage.completion_tokens
    return text, tokens


@asynccontextmanager
async def open_streams(url, fields, is_whole, count=12):
    """They have all begun before the block, and must all arrive after it."""
    begun = asyncio.Semaphore(0)
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client,
        asyncio.timeout(240),
    ):
        streams = [asyncio.create_task(stream(client, number, fields, begun)) for number in range(count)]
        for _ in range(count):
            await begun.acquire()
        yield
        assert all(is_whole(*ending) for ending in await asyncio.gather(*streams))


async def survives_losing_a_replica(url, head, fields, is_whole):
    assert await asyncio.to_thread(status_of, f"{url}/v1/models") == 401
    victim = replica_processes(head)[0]
    its_engine = victim.children(recursive=True)
    async with open_streams(url, fields, is_whole):
        victim.kill()
    assert metric(url, "wholeturn:moves_total") > 0
    wait_for(lambda: not set(its_engine) & set(head.family()), 30)
    wait_for(lambda: len(set(replica_processes(head)) - {victim}) == 2)


def at_least(tokens):
    return {"max_tokens": tokens, "extra_body": {"min_tokens": tokens}}, lambda _, count: count == tokens


async def test_sessions_stay_metrics_add_up_and_a_killed_replica_fails_nothing():
    with (
        cluster("smollm2.yaml", {"model": SMOLLM2, "max_model_len": 512}) as (url, head, _),
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client,
    ):
        for number in range(6):
            messages = [{"role": "user", "content": f"{number}: " + "Say it again. " * 8}]
            for turn in range(2):
                usage = client.chat.completions.create(model="", messages=messages, max_tokens=1).usage
                assert not turn or usage.prompt_tokens_details.cached_tokens >= 48
                messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Do."}]
        assert {metric(url, "wholeturn:endings_total") for _ in range(6)} == {12}
        await survives_losing_a_replica(url, head, *at_least(80))


@pytest.mark.slow
async def test_a_killed_engine_and_an_update_fail_nothing():
    args = {"model": SMOLLM2, "max_model_len": 512, "drain_timeout_s": 1, "num_cpus": 2}
    with cluster("smollm2.yaml", args) as (url, head, updated), ExitStack() as stack:
        engine, before = replica_processes(head)[0].children()[0], set(replica_processes(head))
        assert engine.environ()["OMP_NUM_THREADS"] == "2"
        async with open_streams(url, *at_least(80)):
            engine.kill()
        async with open_streams(url, *at_least(400), count=6):
            stack.enter_context(updated(max_model_len=600))
        wait_for(lambda: not before & set(replica_processes(head)) and status_of(f"{url}/health") == 200)
        async with open_streams(url, *at_least(2)):
            pass


@pytest.mark.slow
def test_the_autoscaler_counts_the_requests_that_wait():
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 3, "upscale_delay_s": 0}
    scaling |= {"look_back_period_s": 2, "metrics_interval_s": 1}
    deployments = [{"name": "wholeturn", "num_replicas": "auto", "autoscaling_config": scaling}]
    args = {"model": SMOLLM2, "max_model_len": 512, "replicas": 1, "max_num_seqs": 1}
    with cluster("smollm2.yaml", args, deployments=deployments) as (url, head, _):
        body = {"prompt": "Go", "n": 8, "max_tokens": 400, "min_tokens": 400, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, headers={"x-api-key": KEY}, timeout=60):
            wait_for(lambda: len(replica_processes(head)) == 2, 60)
            assert metric(url, "vllm:num_requests_running") < 3


@pytest.mark.slow
@vllm.needs_vllm
async def test_the_glm_config_does_the_same_on_vllm(tmp_path):
    folder = str(vllm.glm_folder(tmp_path))
    script = vllm.xargs(load_model(ModelSource(folder)), Script(f"</think>{TEXT}"), step_s=0.1)
    fields = {"max_tokens": 400, "extra_body": {"vllm_xargs": script}}
    args = {"model": folder, "dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 65536}
    args |= {"speculative_config": vllm.DRAFTS, "tensor_parallel_size": 2}
    with cluster("glm-5.2.yaml", args, vllm.PYTHON, 4, vllm.SCRIPTED) as (url, head, _):
        await survives_losing_a_replica(url, head, fields, lambda text, _: text == TEXT)


@pytest.mark.slow
def test_replicas_see_images_and_share_stored_responses():
    args = {"model": SMOLVLM, "max_model_len": 512, "mm_processor_kwargs": {"do_image_splitting": False}}
    with (
        cluster("smollm2.yaml", args) as (url, *_),
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client,
    ):
        ask = partial(client.responses.create, model="", temperature=0, max_output_tokens=16)
        for colour in ("red", "blue"):
            first = ask(input=[user(part(saved(colour), "/v1/responses"), "What colour is this image?")])
            second = ask(input="Name that colour again.", previous_response_id=first.id)
            assert (
                colour in first.output_text.lower() and second.usage.input_tokens > first.usage.total_tokens
            )
