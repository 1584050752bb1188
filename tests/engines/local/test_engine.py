"""The real child process, with SmolLM2-135M."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import aclosing
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families

from tests.engines.local.fakes import PERSON_GRAMMAR
from tests.support.engines import until_holding
from tests.support.models import SMOLLM2, smollm2
from wholeturn.assembly import assemble_early
from wholeturn.assembly.flags import from_keywords
from wholeturn.assembly.settings import read_settings
from wholeturn.core.errors import EngineUnavailable, SetupError
from wholeturn.core.job import Job, MaskRules
from wholeturn.core.limits import Limits
from wholeturn.core.process import Backoff, spawn
from wholeturn.core.request import Sampling
from wholeturn.core.source import ModelSource
from wholeturn.engines import EngineInfo
from wholeturn.engines.local import LocalEngine, LocalOptions
from wholeturn.engines.local.engine import _Process

pytest.importorskip("torch")
on_shared_loop = pytest.mark.asyncio(loop_scope="module")


def make_engine(model=SMOLLM2, **options):
    return LocalEngine(ModelSource(model), lambda: smollm2().vocabulary, LocalOptions(**options), Limits())


def job(text="Extract as JSON: Maria Lopez is 34.", length=24, grammar=None, endless=False):
    prompt = smollm2().tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
    rules = MaskRules(smollm2().end_ids, grammar, min_tokens=length if endless else 0)
    return Job("job", tuple(prompt), (), length, rules, Sampling(temperature=0.0))


async def tokens_of(engine, one):
    return [token async for step in engine.generate(one) for token in step.tokens]


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110 - the engine offers only `status` to watch
            await asyncio.sleep(0.02)


def engine_processes():
    return {
        child
        for child in psutil.Process().children(recursive=True)
        if child.status() != psutil.STATUS_ZOMBIE and "wholeturn.engines.local" in child.cmdline()
    }


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    others = engine_processes()
    engine = make_engine(dtype="float32", max_num_seqs=2, max_model_len=2048)
    assert (await engine.start()).max_model_len == 2048
    engine.processes = lambda: engine_processes() - others
    yield engine
    await engine.stop()
    assert not engine.processes()
    with pytest.raises(EngineUnavailable):
        await tokens_of(engine, job())


@on_shared_loop
async def test_greedy_output_is_the_same_with_drafts_and_the_prefix_cache_on_and_off(engine):
    jobs = [
        job(grammar=PERSON_GRAMMAR),
        # Longer than a cache block on any CPU, so that its second run has one to share.
        job("Repeat this three times: " + "the rain in Spain stays mainly in the plain, " * 3),
    ]
    bare = make_engine(dtype="float32", drafts=False, enable_prefix_caching=False)
    await bare.start()
    try:
        expected = [await tokens_of(bare, one) for one in jobs]
    finally:
        await bare.stop()
    assert await asyncio.gather(*(tokens_of(engine, one) for one in jobs * 2)) == expected * 2
    assert smollm2().vocabulary.spell(expected[0]) == b'{"name": "Maria Lopez", "age": 34}<|im_end|>'
    families = text_string_to_metric_families(await engine.metrics())
    totals = {sample.name: sample.value for family in families for sample in family.samples}
    assert totals["vllm:spec_decode_num_accepted_tokens_total"] > 0
    assert 0 < totals["vllm:prefix_cache_hits_total"] < totals["vllm:prefix_cache_queries_total"]


@on_shared_loop
async def test_the_engine_vouches_for_a_waiting_job_and_closing_frees_everything(engine):
    streams = [engine.generate(job(length=2000, endless=True)) for _ in range(3)]
    for stream in streams[:2]:
        await anext(stream)
    waiting = asyncio.ensure_future(anext(streams[2]))
    assert await until_holding(engine, 3) > 0 and await engine.is_working(60) and not waiting.done()
    waiting.cancel()
    for stream in streams[:2]:
        await stream.aclose()
    assert await until_holding(engine, 0) == 0


@on_shared_loop
@pytest.mark.parametrize("fault", ["crash", "stall"])
async def test_open_jobs_end_with_an_error_and_the_engine_comes_back(engine, fault):
    expected, restarts = await tokens_of(engine, job(length=4)), engine.status().restarts
    (process,) = engine.processes()
    async with aclosing(engine.generate(job(length=2000, endless=True))) as stream:
        await anext(stream)
        process.send_signal(signal.SIGKILL if fault == "crash" else signal.SIGSTOP)
        if fault == "stall":
            engine.restart()
        with pytest.raises(EngineUnavailable, match="died" if fault == "crash" else "stalled"):
            async for _ in stream:
                pass
    assert not engine.status().healthy
    await until(lambda: engine.status().healthy)
    assert engine.status().restarts == restarts + 1 and not process.is_running()
    assert await tokens_of(engine, job(length=4)) == expected


@on_shared_loop
async def test_a_restart_that_takes_too_long_is_given_up(monkeypatch, caplog):
    class Dead(_Process):
        async def watch(self):
            self.fail("The engine died")

    async def launch():
        launches.append(None)
        if len(launches) > 1:
            await asyncio.Event().wait()
        return Dead(spawn(["true"]), Mock(), EngineInfo(1, 1))

    engine, launches = (
        LocalEngine(ModelSource(SMOLLM2), None, LocalOptions(), Limits(restart_timeout_s=0.05)),
        [],
    )
    monkeypatch.setattr(engine, "_launch", launch)
    await engine.start()
    async with asyncio.timeout(20):
        await until(lambda: "is not back (timed out)" in caplog.text)
    await engine.stop()


def test_the_child_needs_no_main_guard_is_out_of_reach_of_ctrl_c_and_dies_with_its_parent():
    script = """
        import asyncio, sys
        from wholeturn.core.limits import Limits
        from wholeturn.core.source import ModelSource
        from wholeturn.engines.local import LocalEngine, LocalOptions

        def vocabulary():
            print("torch" in sys.modules, flush=True)
            input()

        asyncio.run(LocalEngine(ModelSource(sys.argv[1]), vocabulary, LocalOptions(), Limits()).start())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), SMOLLM2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "False\n"
        (child,) = psutil.Process(parent.pid).children()
        assert os.getsid(child.pid) != os.getsid(parent.pid)
        parent.kill()
    asyncio.run(until(lambda: _has_ended(child)))


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_weights_load_beside_the_small_files_and_a_fault_in_those_leaves_no_process():
    before, loading = set(psutil.Process().children()), set()

    async def offload(work):
        loading.update(set(psutil.Process().children()) - before)
        return work()

    options = {"model": SMOLLM2, "engine": "local", "chat_template": "{{ 'nothing' }}"}
    with pytest.raises(SetupError, match="template"):
        await assemble_early(read_settings(from_keywords(options)), offload)
    assert len(loading) == 2 and all(map(_has_ended, loading))


async def test_a_fault_in_weights_that_load_early_is_told_at_the_start(tmp_path):
    engine = make_engine(str(tmp_path))
    await engine.preload()
    with pytest.raises(SetupError, match="as a causal language model"):
        await engine.start()


async def test_a_missing_torch_says_what_to_install(tmp_path: Path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match=r"needs torch.*`local` extra"):
        await make_engine(model_impl="transformers").start()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "fp8"}, "--dtype takes auto"),
        ({"max_num_seqs": 0}, "--max-num-seqs"),
        ({"quantization": "awq"}, "int8"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, words):
    with pytest.raises(SetupError, match=words):
        LocalOptions(**options)


def test_restarts_slow_down_only_while_the_engine_keeps_dying_young():
    backoff = Backoff()
    assert [backoff.delay_s(uptime_s) for uptime_s in (1, 1, 1, 1, 1, 1, 1, 600, 1)] == [
        0,
        1,
        2,
        4,
        8,
        16,
        30,
        0,
        1,
    ]
