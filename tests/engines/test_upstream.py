"""The engine against a small imitation of vLLM, for what the real one cannot be made to do on cue."""

import asyncio
import json
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.models import compiler_for, smollm2, stand_in_folder
from wholeturn.core.errors import (
    EngineUnavailable,
    GenerationFault,
    Overloaded,
    RequestError,
    SetupError,
)
from wholeturn.core.job import Job, MaskRules, Step
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines import EngineBusy, EngineCrashed, EngineStatus, remote
from wholeturn.engines.http import Upstream
from wholeturn.engines.http.discovery import Discovery
from wholeturn.engines.remote import RemoteEngine
from wholeturn.engines.vllm import wire
from wholeturn.model.tokenizer import load_tokenizer

KEY = "s3cret"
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
        self.drops_kept, self.used = False, set()  # connections that have carried a job
        self.too_old, self.headers, self.polls = False, [], 0
        self.shift = 0  # of its vocabulary against ours
        self.pieces, self.bodies, self.probes, self.hiccups = [], [], 0, 0

    async def handle(self, request):
        if (given := request.headers.get("authorization")) != f"Bearer {KEY}":
            return web.json_response({"error": f"{given} is not a key"}, status=401)
        if request.path == "/detokenize":
            ids = [token - self.shift * (token > 30_000) for token in (await request.json())["tokens"]]
            words = smollm2().vocabulary
            known = [token for token in ids if token < len(words.token_bytes)]  # as tokenizers' decode does
            return web.json_response({"prompt": words.spell(known).decode(errors="replace")})
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m", "max_model_len": 99}]})
        if request.path == "/health_generate":
            self.probes += 1
            return web.Response(status=200 if self.working else 503)
        if request.path == "/metrics":
            ranks = (f'vllm:num_requests_running{{engine="{rank}"}} 0.0\n' for rank in range(2))
            return web.Response(text="".join(ranks))
        if request.path == "/is_sleeping":
            return web.json_response({"detail": "Not Found"}, status=404)
        if request.path == "/health":
            self.polls += 1
            if self.hiccups:
                self.hiccups -= 1
                return web.Response(status=502)
            return web.Response(status=200 if self.alive else 503)
        if self.drops_kept and request.transport in self.used:
            request.transport.abort()
        self.used.add(request.transport)
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        pieces = self.pieces
        if body["request_id"].startswith("handshake"):
            said = smollm2().vocabulary.encode("q")
            if self.hooked and "vllm_xargs" in body:
                said = json.loads(body["vllm_xargs"][wire.KEY])["rules"]["allowed_ids"]
            pieces = [error(400) if "logprobs" in body else tokens(*said), DONE]  # as with --max-logprobs 0
            pieces = [b'data: {"choices": [{"text": "a"}]}\n\n', DONE] if self.too_old else pieces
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


def attach(url, key=KEY):
    return RemoteEngine(
        Upstream(url, key), smollm2().tokenizer, compiler_for(smollm2()), Limits(stall_timeout_s=2)
    )


@pytest.fixture
async def engine(vllm):
    engine = attach(vllm.url)
    info = await engine.start()
    assert (info.max_model_len, info.ranks) == (99, 2)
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
    with pytest.raises(SetupError, match="cannot use the server at"):
        await attach(f"{vllm.url}-missing").start()
    vllm.too_old = True
    with pytest.raises(SetupError, match=r"from 0\.10\.2 on"):
        await attach(vllm.url).start()
    vllm.too_old, vllm.hooked, vllm.shift = False, False, 1
    with pytest.raises(SetupError, match="vocabulary is not the front end's: token 30001 is"):
        await attach(vllm.url).start()


async def test_an_upstream_that_lacks_our_added_tokens_is_refused(vllm, tmp_path):
    vllm.hooked = False
    tuned = load_tokenizer(ModelSource(str(stand_in_folder(tmp_path / "tuned", "hermes", ""))))
    engine = RemoteEngine(Upstream(vllm.url, KEY), tuned, compiler_for(smollm2()), Limits())
    with pytest.raises(SetupError, match=r"token 49152 is '' there and '<\w+>' here"):
        await engine.start()


@pytest.mark.parametrize(
    ("hooked", "found"), [(True, "vLLM with the hook"), (False, "vLLM without the hook")]
)
async def test_it_says_what_it_found(vllm, caplog, hooked, found):
    vllm.hooked = hooked  # without it, the model by chance says the first token that we ask for
    with caplog.at_level("INFO", "wholeturn"):
        await (engine := attach(vllm.url)).start()
    await engine.stop()
    assert found in caplog.text


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_the_key_stays_out_of_errors(vllm, engine, status):
    vllm.pieces = [error(status, f"{'x' * 495}{KEY} and again {KEY}"), DONE]
    with pytest.raises((RequestError, Overloaded, GenerationFault)) as raised:
        await run(engine)
    assert "xxx" in str(raised.value) and KEY[:3] not in f"{raised.value} {raised.value.__cause__}"


async def test_vllm_is_never_sent_more_biases_than_its_worker_has_room_for(vllm, engine):
    vllm.pieces = [tokens(2), DONE]
    biases = dict.fromkeys(range(10, 3000), -100.0) | {5: 1.5}
    await run(engine, sampling=replace(smollm2().sampling, logit_bias=biases))
    rules = json.loads(vllm.bodies[-1]["vllm_xargs"][wire.KEY])["rules"]
    assert (vllm.bodies[-1]["logit_bias"], rules["excluded"]) == ({"5": 1.5}, list(range(10, 3000)))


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
        (b"data: {broken\n\n", GenerationFault),
        (error(400), RequestError),
        (error(500, "EngineCore encountered an issue. See stack trace"), EngineCrashed),  # through a router
        (error(500, "The server had an error while processing your request."), EngineCrashed),
        (error(500, "Request failed: error sending request for url"), EngineBusy),
        (error(502), EngineBusy),
        (error(503), EngineBusy),
        (error(429), EngineBusy),
    ],
)
async def test_a_live_servers_error_is_typed_and_follows_the_tokens_before_it(vllm, engine, ending, kind):
    vllm.pieces = [tokens(7) + ending]
    steps = engine.generate(job())
    assert await anext(steps) == Step((7,))
    with pytest.raises(kind) as raised:
        await anext(steps)
    assert raised.type is kind and engine.status().healthy


@pytest.mark.parametrize("scores_prompt", [False, True])
async def test_a_job_names_its_tenant_rank_session_and_trace(vllm, engine, scores_prompt):
    scored = b'{"choices": [{"token_ids": [2], "prompt_logprobs": [null]}]}'
    vllm.pieces = [scored] if scores_prompt else [tokens(2), DONE]
    for tenant in "ab":
        await run(
            engine,
            tenant=tenant,
            engine_fields={"cache_salt": "s"},
            rank=1,
            session="c",
            trace_context={"traceparent": "t"},
            prompt_logprobs=0 if scores_prompt else None,
        )
    assert len({"s", vllm.bodies[-1]["cache_salt"], vllm.bodies[-2]["cache_salt"]}) == 3
    names = "x-data-parallel-rank", "x-session-id", "traceparent"
    assert [vllm.headers[-1][name] for name in names] == list("1ct")


async def test_a_resumed_job_keeps_its_penalties_and_does_not_repeat_its_random_numbers(vllm, engine):
    vllm.pieces = [tokens(2), DONE]
    engine._instance._client._takes_biases = True
    sampling = replace(smollm2().sampling, presence_penalty=0.5, frequency_penalty=0.25, seed=1)
    await run(engine, generated=(7, 8, 7), sampling=sampling)
    assert vllm.bodies[-1]["logit_bias"] == {"7": -1.0, "8": -0.75} and vllm.bodies[-1]["seed"] != 1


async def test_each_address_of_a_name_is_a_server_and_a_failed_look_up_changes_nothing(monkeypatch):
    records, servers = [], Discovery([Upstream("http://engines:1")]).servers

    def look_up(*_):
        if not records:
            raise socket.gaierror
        return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, 0, 0, "", (ip, 0)) for ip in records]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    one, two = "127.0.0.1", "127.0.0.2"
    for records[:], found in (
        ([one, "::1"], [None]),
        ([two, one], [one, two]),
        ([], [one, two]),
        ([two], [two]),
    ):
        assert [server.ip for server in (await servers()).values()] == found


async def test_one_address_of_a_name_is_reached_under_that_name(vllm):
    await (runner := web.ServerRunner(web.Server(vllm.handle), shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    host = f"engines.invalid:{runner.addresses[0][1]}"
    upstream = Upstream(f"http://{host}", KEY, ip="127.0.0.1")
    await (engine := RemoteEngine(upstream, smollm2().tokenizer, compiler_for(smollm2()), Limits())).start()
    await engine.stop()
    await runner.cleanup()
    assert vllm.headers[-1]["host"] == host


async def test_a_server_is_not_polled_while_its_tokens_flow(vllm, engine, monkeypatch):
    ticks, sleep = asyncio.Queue(), asyncio.sleep
    monkeypatch.setattr(remote, "asyncio", SimpleNamespace(sleep=lambda _: ticks.get()))
    gates = [asyncio.Event() for _ in range(40)]
    vllm.pieces = [piece for gate in gates for piece in (tokens(7), gate)]
    steps, watching = engine.generate(job()), asyncio.create_task(engine._instance.watch())
    for gate in gates:
        await anext(steps)
        ticks.put_nowait(None)
        await sleep(0)
        gate.set()
    assert vllm.polls == 0
    for _ in range(8):
        ticks.put_nowait(None)
    await until(lambda: vllm.polls)
    watching.cancel()


async def test_a_stream_that_is_cut_only_ends_its_job_early(vllm, engine):
    vllm.pieces = [tokens(7)]
    assert await run(engine) == [7] and engine.status().healthy


async def test_a_kept_connection_that_the_server_has_closed_costs_nothing(vllm, engine):
    vllm.pieces, vllm.drops_kept = [tokens(7, 2), DONE], True
    assert [await run(engine) for _ in range(4)] == [[7, 2]] * 4


async def test_one_failed_health_check_is_not_death(vllm, engine):
    vllm.hiccups, vllm.pieces = 2, [error(500)]
    with pytest.raises(GenerationFault):
        await run(engine)
    assert engine.status() == EngineStatus(healthy=True)


async def test_a_server_that_returns_must_prove_itself_again(vllm, engine):
    vllm.pieces = [tokens(7), asyncio.Event()]
    await anext(steps := engine.generate(job()))
    vllm.alive, vllm.hooked, vllm.shift = False, False, 1
    with pytest.raises(EngineUnavailable):
        async for _ in steps:
            pass
    vllm.alive, tries = True, len(vllm.bodies)
    await until(lambda: len(vllm.bodies) >= tries + 3)
    assert not engine.status().healthy
    vllm.shift = 0  # it has lost the hook, which is no reason to stay away
    await until(lambda: engine.status().healthy)


async def test_it_counts_as_working_only_while_the_model_runs(vllm, engine):
    assert await engine.is_working(1)
    vllm.working = False
    assert not await engine.is_working(1)


async def test_stopping_ends_open_jobs(vllm, engine):
    vllm.pieces = [asyncio.Event()]
    waiting = asyncio.ensure_future(run(engine))
    await until(lambda: vllm.bodies[-1]["request_id"] == "j")
    await engine.stop()
    with pytest.raises(EngineUnavailable, match="shutting down"):
        await waiting
