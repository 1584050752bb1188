"""What every engine owes the service, whatever its model says."""

import asyncio
import os
import signal
import socket
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace

import llguidance
import psutil
import pytest
import pytest_asyncio

from tests.support import llama
from tests.support import sglang as sglang_rig
from tests.support.commands import running, status_of
from tests.support.engines import resumed, until_holding
from tests.support.models import SMOLLM2, compiler_for, smollm2
from tests.support.scripted import Script
from tests.support.vllm import xargs
from wholeturn.core.errors import EngineUnavailable, GenerationFault, RequestError
from wholeturn.core.job import Job, MaskRules
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines.http import Upstream
from wholeturn.engines.llama import LlamaLaunch
from wholeturn.engines.local import LocalEngine, LocalOptions
from wholeturn.engines.remote import RemoteEngine

pytestmark = pytest.mark.asyncio(loop_scope="session")

TALK = Script("Once upon a time, there was", loop=" a very long story")


@dataclass
class Bench:
    engine: object
    model: object
    fields: dict
    process: object  # finds the process that runs the model
    metric: str = "vllm:kv_cache_usage_perc{"
    start_again: object = None  # where we do not supervise it

    def job(self, lark=None, tokens=24, generated=(), logprobs=None, **rules):
        grammar = lark and llguidance.LLMatcher.grammar_from_lark(lark)
        return Job(
            os.urandom(8).hex(),
            tuple(self.encode("Tell me a long story.\n")),
            tuple(generated),
            tokens,
            MaskRules(self.model.end_ids, grammar, **rules),
            replace(self.model.sampling, temperature=0.0, logprobs=logprobs),
            engine_fields=self.fields,
        )

    def endless_job(self):
        return self.job(tokens=1500, min_tokens=1500)

    def encode(self, text):
        return self.model.vocabulary.encode(text)

    async def tokens(self, job):
        return [token async for step in resumed(self.engine, job) for token in step.tokens]

    async def text(self, job):
        *tokens, end = await self.tokens(job)
        assert end in self.model.end_ids
        return self.model.vocabulary.spell(tokens).decode()


async def until(condition):
    async with asyncio.timeout(240):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def local():
    engine = LocalEngine(
        ModelSource(SMOLLM2), smollm2().vocabulary, LocalOptions(max_model_len=2048), Limits()
    )
    await engine.start()
    yield Bench(engine, smollm2(), {}, lambda: engine._instance.child.pid)
    await engine.stop()


def server_of(engine):
    return lambda: psutil.Process(engine._instance._process.reaper.pid).children()[0].pid


def scripted(service):
    engine, model = service.engine, service.model
    return Bench(engine, model, {"vllm_xargs": xargs(model, TALK, step_s=0.002)}, server_of(engine))


@pytest.fixture(scope="module")
def vllm(glm_service):
    return scripted(glm_service)


@pytest.fixture(scope="module")
def vllm_without_hook(glm_service_without_hook):
    return scripted(glm_service_without_hook)


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def llama_server():
    launch = LlamaLaunch(llama.PROGRAM, ("--threads", "1"), str(llama.smollm2_gguf()))
    engine = RemoteEngine(launch, smollm2().tokenizer, compiler_for(smollm2()), Limits())
    await engine.start()
    yield Bench(engine, smollm2(), {}, server_of(engine), "llamacpp:requests_processing ")
    await engine.stop()


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def sglang():
    """Someone else runs it, and starts it again."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        server, commands = sglang_rig.Server(SMOLLM2, free.getsockname()[1]), []
    with ExitStack() as stack:

        def start():
            stack.close()
            commands.append(stack.enter_context(running(*server.command)))

        start()
        commands[0].wait_for(lambda: status_of(f"{server.url}/health") == 200)
        engine = RemoteEngine(Upstream(server.url), smollm2().tokenizer, compiler_for(smollm2()), Limits())
        await engine.start()
        yield Bench(
            engine, smollm2(), {}, lambda: commands[-1].process.pid, "sglang:num_running_reqs{", start
        )
        await engine.stop()


@pytest.fixture(
    params=[
        *("local", "vllm", "vllm_without_hook"),
        pytest.param("llama_server", marks=llama.needs_llama),
        pytest.param("sglang", marks=[sglang_rig.needs_sglang, pytest.mark.slow]),
    ]
)
def bench(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 9])
async def test_it_gives_exactly_the_tokens_asked_for(bench, count):
    assert len(await bench.tokens(bench.job(tokens=count, min_tokens=count + 1))) == count


async def test_a_prompt_is_scored_as_its_tokens_were_when_they_were_written(local):
    bench = local  # the scripted vLLM has no scores to compare, and llama-server gives none for a prompt
    job = bench.job(tokens=6, logprobs=2, min_tokens=0)
    steps = [step async for step in resumed(bench.engine, job)]
    tokens = tuple(token for step in steps for token in step.tokens)
    written = [score for step in steps for score in step.scores]
    long = replace(job, prompt=job.prompt + tokens * 30, max_new_tokens=1, prompt_logprobs=2)
    for _ in range(2):  # the second finds its prompt in the cache
        (step,) = [step async for step in bench.engine.generate(long)]
        read = step.prompt_scores[len(job.prompt) - 1 :][: len(tokens)]
        assert len(step.prompt_scores) == len(long.prompt) - 1 and {score.rank for score in read} == {1}
        assert [each.logprob for each in read] == pytest.approx([each.logprob for each in written], abs=0.05)


async def test_masks_that_allow_everything_change_nothing(bench):
    free = await bench.tokens(bench.job(tokens=8))
    assert await bench.tokens(bench.job("start: /(.|\\n)*/", tokens=8)) == free


async def test_the_grammar_holds_and_an_end_token_follows(bench):
    assert await bench.text(bench.job('start: "naïve 東京 " ("yes" | "no")')) in (
        "naïve 東京 yes",
        "naïve 東京 no",
    )


async def test_it_resumes_inside_the_grammar(bench):
    job = bench.job('start: "alpha beta" /[0-9]/ " gamma"', generated=bench.encode("alpha beta7"))
    assert await bench.text(job) == " gamma"


async def test_it_resumes_inside_a_character(bench):
    first, *rest = bench.encode("𝄞")
    assert rest
    assert (await bench.tokens(bench.job('start: "𝄞"', generated=[first])))[:-1] == rest


async def test_a_ban_holds_for_one_step(bench):
    digits = tuple(bench.encode("012345678"))
    nine = bench.encode("9")[0]
    job = bench.job('start: "a" /[0-9]/ /[0-1]/', generated=bench.encode("a"), banned=digits)
    first, second, _ = await bench.tokens(job)
    assert first == nine and second in digits


async def test_a_ban_needs_no_grammar(bench):
    (favourite,) = await bench.tokens(bench.job(tokens=1))
    assert await bench.tokens(bench.job(tokens=1, banned=(favourite,))) != [favourite]


async def test_wishes_hold_but_yield_to_the_grammar(bench):
    allowed = tuple(bench.encode("12"))
    assert set(await bench.tokens(bench.job(tokens=6, allowed_ids=allowed))) <= set(allowed)
    favourite = tuple(await bench.tokens(bench.job(tokens=2)))
    assert tuple(await bench.tokens(bench.job(tokens=2, bad_words=(favourite,)))) != favourite
    wishes = {"allowed_ids": allowed, "min_tokens": 9, "bad_words": (tuple(bench.encode("x")),)}
    assert await bench.text(bench.job('start: "x"', **wishes)) == "x"


@pytest.mark.parametrize("alternatives", [0, 3])
async def test_each_token_has_a_score(bench, alternatives):
    steps = [step async for step in bench.engine.generate(bench.job(tokens=9, logprobs=alternatives))]
    scored = [pair for step in steps if step.tokens for pair in zip(step.tokens, step.scores, strict=True)]
    assert len(scored) == 9
    for token, score in scored:
        logprobs = [logprob for _, logprob in score.alternatives]
        assert score.logprob <= 0 and len(logprobs) == alternatives and logprobs == sorted(logprobs)[::-1]
        assert score.alternatives[:1] in ((), ((token, pytest.approx(score.logprob)),))


async def test_it_scores_a_prompt_if_it_says_so(bench):
    if "prompt_logprobs" not in bench.engine._instance.info.fields or bench.fields:
        pytest.skip("it cannot, or its model is scripted")
    job = bench.job(tokens=4, logprobs=1)
    steps = [step async for step in bench.engine.generate(job) if step.tokens]
    tokens, scores = (sum((getattr(step, name) for step in steps), ()) for name in ("tokens", "scores"))
    scoring = replace(bench.job(tokens=1), prompt=job.prompt + tokens, prompt_logprobs=1)
    (again,) = [step.prompt_scores async for step in bench.engine.generate(scoring) if step.prompt_scores]
    assert len(again) == len(scoring.prompt) - 1 and [score.rank for score in again[-4:]] == [1] * 4
    assert [score.logprob for score in again[-4:]] == pytest.approx([s.logprob for s in scores], abs=0.01)


async def test_a_seed_repeats_a_sample_and_a_tenant_keeps_its_prompt(bench):
    if bench.fields:
        pytest.skip("its model is scripted")

    async def ask(tenant):
        job = bench.job(tokens=6, min_tokens=7)
        sampling = replace(job.sampling, temperature=1.0, seed=5)
        job = replace(job, prompt=job.prompt * 12, sampling=sampling, tenant=tenant)
        steps = [step async for step in bench.engine.generate(job)]
        return sum((step.tokens for step in steps), ()), max(step.cached_tokens for step in steps)

    (first, _), (second, cached) = await ask("one"), await ask("another")
    assert (first, cached) == (second, 0)


async def test_a_failing_job_leaves_its_neighbours_alone(bench):
    good = [bench.job(f'start: "neighbour {n}"') for n in range(6)]
    broken = replace(good[0], id="broken", rules=replace(good[0].rules, grammar="start: nowhere"))
    off_grammar = bench.job('start: "a"', generated=bench.encode("b"))
    no_way_on = bench.job("start: /[01]/", banned=tuple(bench.encode("01")))
    results = await asyncio.gather(
        *map(bench.text, [broken, off_grammar, no_way_on, *good]), return_exceptions=True
    )
    assert all(isinstance(result, GenerationFault | RequestError) for result in results[:3]), results
    assert results[3:] == [f"neighbour {n}" for n in range(6)]
    assert bench.engine.status().healthy


async def test_closing_a_job_frees_it(bench):
    async with aclosing(bench.engine.generate(bench.endless_job())) as steps:
        await anext(steps)
        await until_holding(bench.engine, 1)
    assert await until_holding(bench.engine, 0) == 0


async def test_it_has_metrics_of_its_own(bench):
    assert f"\n{bench.metric}" in await bench.engine.metrics()


async def test_thousands_of_tokens_can_be_banned(bench):
    free = await bench.tokens(job := bench.job(tokens=6, min_tokens=7))
    banned = dict.fromkeys([*range(100, 5000), *free], -100.0)
    job = replace(job, id="banning", sampling=replace(job.sampling, logit_bias=banned))
    assert len(tokens := await bench.tokens(job)) == 6 and banned.keys().isdisjoint(tokens)


async def test_a_draw_among_many_tokens_that_the_model_does_not_want(bench):
    tokens = await bench.tokens(bench.job("start: /[A-Z]+/", tokens=3, min_tokens=4))
    assert len(tokens) == 3 and bench.model.vocabulary.spell(tokens).isupper()


async def test_its_death_ends_every_job_and_it_comes_back(bench, request):
    if request.node.callspec.id.startswith("vllm"):
        pytest.skip("it takes half a minute to come back, and vllm/test_glm.py kills it under open turns")
    restarts = bench.engine.status().restarts
    streams = [bench.engine.generate(bench.endless_job()) for _ in range(3)]
    await asyncio.gather(*map(anext, streams))
    victim = psutil.Process(bench.process())
    family = victim.children(recursive=True)
    victim.send_signal(signal.SIGKILL)
    for steps in streams:
        with pytest.raises(EngineUnavailable):
            async for _ in steps:
                pass
    assert not bench.engine.status().healthy
    with pytest.raises(EngineUnavailable):
        await bench.tokens(bench.job())

    if bench.start_again:
        bench.start_again()
    await until(lambda: bench.engine.status().healthy)
    assert bench.engine.status().restarts == restarts + 1
    assert await bench.text(bench.job('start: "back"')) == "back"
    assert not [process for process in family if process.is_running() and process.status() != "zombie"]
