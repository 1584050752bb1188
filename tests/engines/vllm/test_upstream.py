"""The engine against a small imitation of vLLM, for what the real one cannot be made to do on cue."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.models import smollm2
from wholeturn.core.errors import (
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    RequestError,
    SetupError,
    TooSlow,
)
from wholeturn.core.job import Job, MaskRules, Step
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineStatus
from wholeturn.engines.vllm import Upstream, wire
from wholeturn.engines.vllm.engine import VllmEngine

DONE = b"data: [DONE]\n\n"


def tokens(*ids, text=""):
    return b"data: %s\n\n" % json.dumps({"choices": [{"text": text, "token_ids": ids}]}).encode()


def error(code, message="no"):
    return b"data: %s\n\n" % json.dumps({"error": {"message": message, "code": code}}).encode()


class Imitation:
    """`pieces` are sent in turn. An event among them is waited for."""

    def __init__(self, path):
        self.url = f"unix:{path}"
        self.hooked = self.alive = self.working = True
        self.pieces, self.bodies, self.probes, self.hiccups = [], [], 0, 0

    async def handle(self, request):
        if request.headers.get("authorization") != "Bearer key":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m", "max_model_len": 99}]})
        if request.path == "/health_generate":
            self.probes += 1
            return web.Response(status=200 if self.working else 503)
        if request.path == "/health":
            if self.hiccups:
                self.hiccups -= 1
                return web.Response(status=502)
            return web.Response(status=200 if self.alive else 503)
        self.bodies.append(body := await request.json())
        pieces = self.pieces
        if body["request_id"].startswith("handshake"):
            allowed = json.loads(body["vllm_xargs"][wire.KEY])["rules"]["allowed_ids"]
            pieces = [tokens(*allowed if self.hooked else smollm2().vocabulary.encode("q")), DONE]
        await (response := web.StreamResponse()).prepare(request)
        for piece in pieces:
            await (piece.wait() if isinstance(piece, asyncio.Event) else response.write(piece))
            await asyncio.sleep(0)
        return response


@pytest.fixture
async def vllm(tmp_path):
    imitation = Imitation(tmp_path / "s")
    await (runner := web.ServerRunner(web.Server(imitation.handle), shutdown_timeout=0.01)).setup()
    await web.UnixSite(runner, tmp_path / "s").start()
    yield imitation
    await runner.cleanup()


def attach(url, key="key"):
    return VllmEngine(Upstream(url, key), smollm2().tokenizer, Limits(stall_timeout_s=2))


@pytest.fixture
async def engine(vllm):
    engine = attach(vllm.url)
    assert (await engine.start()).max_model_len == 99
    yield engine
    await engine.stop()


def job(**changes):
    return replace(Job("j", (5,), (), 9, MaskRules((2,)), smollm2().sampling), **changes)


async def run(engine, **changes):
    return [token async for step in engine.generate(job(**changes)) for token in step.tokens]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_start_up_says_what_to_change(vllm):
    with pytest.raises(SetupError, match="--upstream-api-key"):
        await attach(vllm.url, "wrong").start()
    with pytest.raises(SetupError, match="cannot use the vLLM at"):
        await attach(f"{vllm.url}-missing").start()
    vllm.hooked = False  # and by chance its model says the first token that we ask for
    with pytest.raises(SetupError, match=f"--scheduler-cls {wire.SCHEDULER_CLASS}"):
        await attach(vllm.url).start()


@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_events_may_be_split_anywhere_and_text_is_only_text(vllm, engine, size):
    stream = (
        tokens(7, 8, text='\n\ndata: [DONE]\n"error"') + b": keep-alive\n\n" + tokens() + tokens(2) + DONE
    )
    vllm.pieces = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert await run(engine) == [7, 8, 2]


async def test_fields_are_passed_on_but_not_a_callers_copy_of_ours(vllm, engine):
    vllm.pieces = [tokens(2), DONE]
    fields = {"priority": -1, "cache_salt": "s", "watermarking": True, "vllm_xargs": {"a": 1, wire.KEY: "x"}}
    await run(engine, engine_fields=fields, sampling=replace(smollm2().sampling, seed=2**63))
    assert vllm.bodies[-1].items() >= (fields | {"vllm_xargs": {"a": 1}, "seed": -(2**63)}).items()


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (error(500), GenerationFault),
        (b"", GenerationFault),
        (b"data: {broken\n\n", GenerationFault),
        (error(400), RequestError),
        (error(400, f"Invalid: {wire.FAULT} why"), GenerationFault),
        (error(400, f"Invalid: {wire.TOO_SLOW} why"), TooSlow),
        (error(503), Overloaded),
    ],
)
async def test_a_live_servers_error_is_typed_and_follows_the_tokens_before_it(vllm, engine, ending, kind):
    vllm.pieces = [tokens(7) + ending]
    steps = engine.generate(job())
    assert await anext(steps) == Step((7,))
    with pytest.raises(kind) as raised:
        await anext(steps)
    assert raised.type is kind and engine.status().healthy and engine.status().jobs == 0


async def test_one_failed_health_check_is_not_death(vllm, engine):
    vllm.hiccups, vllm.pieces = 2, [error(500)]
    with pytest.raises(GenerationFault):
        await run(engine)
    assert engine.status() == EngineStatus(healthy=True)


async def test_a_server_that_returns_must_prove_itself_again(vllm, engine):
    vllm.pieces = [tokens(7), asyncio.Event()]
    await anext(steps := engine.generate(job()))
    vllm.alive = vllm.hooked = False
    with pytest.raises(EngineUnavailable):
        async for _ in steps:
            pass
    vllm.alive, tries = True, len(vllm.bodies)
    await until(lambda: len(vllm.bodies) >= tries + 3)
    assert not engine.status().healthy
    vllm.hooked = True
    await until(lambda: engine.status().healthy)


async def test_a_silent_job_is_vouched_for_only_while_the_model_runs(vllm, engine):
    vllm.pieces, vllm.working = [asyncio.Event()], False
    step = asyncio.ensure_future(anext(steps := engine.generate(job())))
    await until(lambda: vllm.probes >= 2)
    assert not step.done()
    vllm.working = True
    assert await step == Step()
    await steps.aclose()


async def test_stopping_ends_open_jobs(vllm, engine):
    vllm.pieces = [asyncio.Event()]
    waiting = asyncio.ensure_future(run(engine))
    await until(lambda: vllm.bodies[-1]["request_id"] == "j")
    await engine.stop()
    with pytest.raises(EngineUnavailable, match="shutting down"):
        await waiting
