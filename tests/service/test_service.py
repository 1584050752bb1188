"""Admission, deadlines and faults, with a scripted engine."""

import asyncio
import json
from dataclasses import replace

import pytest

from tests.support.asking import NOTE, answer, ask, collect, metric, numbered_tools
from tests.support.models import smollm2
from tests.support.scripted import Script, ScriptedEngine, scripted_service
from wholeturn.core import errors
from wholeturn.core.events import CallMade
from wholeturn.core.request import (
    Constraint,
    NamedTool,
    RawPrompt,
    Request,
    Sampling,
    Stopping,
    Tool,
)
from wholeturn.planning.tool_admission import ConstraintSpec

COUNTING = '{"text": "' + " ".join(map(str, range(2000)))


def by_prompt(**scripts):
    return lambda prompt: next((script for word, script in scripts.items() if word in prompt), Script())


@pytest.mark.parametrize(
    ("request_", "param", "message"),
    [
        (ask(model="other"), "model", "does not exist"),
        (ask(n=65), "n", "--max-choices"),
        (ask(stopping=Stopping(("x",) * 65)), "stop", "--max-stop-strings"),
        (ask(stopping=Stopping(("x" * 5000,))), "stop", "4096"),
        (ask(stopping=Stopping(bad_words=("x",) * 2000)), "bad_words", "1024"),
        (ask(sampling=Sampling(logit_bias={49152: 1})), "logit_bias", "49151"),
        (ask(engine_fields={"priority": 1}), "priority", "not supported"),
        (ask("word " * 9000), "messages", "maximum context length is 8192"),
        (ask(tools=(Tool("a"),), tool_choice=NamedTool("b")), "tool_choice", "'b'"),
        (ask(tools=(Tool('a"b'),), tool_choice="required"), "tools[0].function.name", "may hold only"),
        (ask(tools=tuple(Tool(f"t{n}") for n in range(2049))), "tools", "--max-tools"),
        (ask(tool_choice="required"), "tool_choice", "no tools"),
        (Request("test", RawPrompt((1, -1))), "prompt", "token -1"),
        (Request("test", RawPrompt("")), "prompt", "empty"),
    ],
)
async def test_a_refusal_names_the_field_and_the_cause(request_, param, message):
    async with scripted_service() as service:
        with pytest.raises(errors.RequestError, match=message) as refusal:
            await service.submit(request_)
        assert (refusal.value.param, service.open_choices) == (param, 0)


async def test_a_tool_that_cannot_be_served_is_left_out_of_the_prompt_and_named():
    async with scripted_service() as service:
        reply = await service.submit(ask(tools=(Tool("fine"), Tool("broken", None, False))))
        await collect(reply)
        prompt = service.detokenize(service.engine.jobs[0].prompt)
    assert ("fine" in prompt, "broken" in prompt, "'broken' was left out" in reply.warnings[0]) == (
        True,
        False,
        True,
    )


async def test_each_choice_has_its_own_seed_and_the_models_defaults():
    async with scripted_service() as service:
        await collect(await service.submit(ask(n=3, sampling=Sampling(seed=7, top_k=4))))
    assert [(j.sampling.seed, j.sampling.top_k, j.sampling.top_p) for j in service.engine.jobs] == [
        (seed, 4, 1.0) for seed in (7, 8, 9)
    ]


async def test_the_context_is_a_limit_like_any_other():
    engine = ScriptedEngine(smollm2(), Script(COUNTING), max_model_len=64)
    async with scripted_service(engine=engine) as service:
        reply = await service.submit(ask(constraint=NOTE, max_tokens=1000, policy={"show_schema": False}))
        outcome = await collect(reply)
    assert json.loads(outcome.text)["text"].startswith("0 1 2")
    assert (outcome.end.closure.cause, reply.prompt_tokens + outcome.end.completion_tokens) == ("context", 64)


async def test_a_deadline_closes_the_answer():
    engine = ScriptedEngine(smollm2(), Script(COUNTING, fault="stall", at=20))
    async with scripted_service(engine=engine, request_timeout_s=1.5) as service:
        outcome = await answer(service, ask(constraint=NOTE))
    assert COUNTING.startswith(json.dumps(json.loads(outcome.text))[:-2])
    assert (outcome.end.reason, outcome.end.closure.cause, engine.open) == ("length", "deadline", 0)


async def test_a_changed_tool_is_prepared_alone_and_a_changed_description_not_at_all():
    async with scripted_service() as service:
        tools, counts = numbered_tools(40), []
        renamed = (replace(tools[0], name="other", description="New"), *tools[:0:-1])
        for offered in (tools, (*tools[1:], *numbered_tools(1, 40)), renamed):
            await service.tokenize(ask(tools=offered))
            counts.append(await metric(service, "wholeturn:tools_prepared_total"))
        service.engine.script = Script('{"name": "other", "arguments": {"key0": "a"}}')
        outcome = await answer(
            service, ask(tools=renamed, tool_choice=NamedTool("other"), max_tokens=40, on_limit="accept")
        )
    assert counts == [40, 41, 41] and [e.call.name for e in outcome.events if isinstance(e, CallMade)] == [
        "other"
    ]


async def test_preparation_is_counted_while_anyone_waits_for_it_and_stops_when_nobody_does():
    async with scripted_service() as service:
        do, batches = service._workers.do, asyncio.Semaphore(2)

        async def rationed(task, tenant):
            await batches.acquire()
            return await do(task, tenant)

        service._workers.do = rationed
        first, second = (
            asyncio.create_task(service.submit(ask(tools=numbered_tools(100)))) for _ in range(2)
        )
        for leaving, left in ((None, 2), (first, 1), (second, 0)):
            if leaving:
                leaving.cancel()
            await asyncio.sleep(0.01)
            assert await metric(service, "vllm:num_requests_waiting") == left
        batches.release()
        await asyncio.sleep(0.01)
        assert await metric(service, "wholeturn:tools_prepared_total") == 32 and not batches.locked()


async def test_a_full_queue_is_refused_and_a_long_wait_ends():
    engine = ScriptedEngine(smollm2(), Script(fault="stall"), capacity=1)
    async with scripted_service(engine=engine, max_queue=1, queue_timeout_s=0.5) as service:
        _, waiting = await service.submit(ask()), await service.submit(ask())
        with pytest.raises(errors.Overloaded, match="--max-queue"):
            await service.submit(ask())
        assert "--queue-timeout-s" in (await collect(waiting)).end.error.message


@pytest.mark.parametrize("started", [False, True])
async def test_a_caller_who_leaves_frees_the_work(started):
    async with scripted_service(Script(fault="stall")) as service:
        async with await service.submit(ask()) as reply:
            while started and not service.engine.open:  # noqa: ASYNC110
                await asyncio.sleep(0)
        assert isinstance((await collect(reply)).end.error, errors.Cancelled)
        assert (service.engine.open, service.open_choices) == (0, 0)


async def test_a_reader_who_does_not_read_holds_no_place():
    async with scripted_service(engine=ScriptedEngine(smollm2(), Script(), capacity=1)) as service:
        unread = await service.submit(ask())
        assert (await answer(service, ask())).text == (await collect(unread)).text == "Hello"


async def test_shutting_down_ends_open_requests_and_refuses_new_ones():
    async with scripted_service(Script(fault="stall")) as service:
        slow = await service.submit(ask())
        await service.end_requests()
        assert isinstance((await collect(slow)).end.error, errors.EngineUnavailable)
        with pytest.raises(errors.EngineUnavailable):
            await service.submit(ask())


async def test_a_fault_of_ours_ends_one_request_with_a_typed_error():
    async with scripted_service(lambda prompt: 1 / 0 if "bug" in prompt else Script()) as service:
        broken, neighbour = await asyncio.gather(answer(service, ask("bug")), answer(service, ask()))
    assert (broken.end.error.code, neighbour.text) == ("internal_error", "Hello")


async def test_one_slow_step_is_forgotten_after_enough_quick_ones():
    async with scripted_service(Script(COUNTING)) as service:
        entry = await service._constraints.get(ConstraintSpec(True, NOTE))
    entry.heavy = False
    entry.charge(cpu_s=0.2, tokens=1)
    assert entry.slow
    entry.charge(cpu_s=0.05, tokens=1000)
    assert not entry.slow


async def test_slow_checking_leaves_the_event_loop_and_ends_its_own_request():
    async def stuck(work):
        work()
        while True:  # noqa: ASYNC110
            await asyncio.sleep(0)

    async with scripted_service(Script(COUNTING), step_timeout_s=0.05) as service:
        await answer(service, ask(constraint=NOTE, max_tokens=9))
        for entry in service._constraints._ready.values():
            entry.charge(cpu_s=1.0, tokens=1)
        service._runner._offload = stuck
        slow, plain = await asyncio.gather(
            answer(service, ask(constraint=NOTE)), answer(service, ask(max_tokens=3))
        )
    assert (type(slow.end.error), plain.end.reason) == (errors.TooSlow, "length")


async def test_the_cache_of_contracts_stays_within_its_size():
    async with scripted_service(plan_cache_bytes=400_000) as service:
        for n in range(8):
            await service.tokenize(ask(constraint=Constraint("choice", [str(n)])))
        assert len(service._constraints._ready) == 2


async def test_metrics_count_what_we_did():
    scripts = by_prompt(cut=Script(COUNTING), wrong=Script('{"text": "a"}', fault="illegal", at=1))
    async with scripted_service(scripts) as service:
        await answer(service, ask("cut", constraint=NOTE, max_tokens=12))
        await answer(service, ask("wrong", constraint=NOTE))
        expected = {
            'wholeturn:closures_total.*cause="max_tokens"': 1,
            'wholeturn:endings_total.*cause="generation_fault"': 1,
            "wholeturn:illegal_tokens_total": 4,
            'wholeturn:resumes_total.*reason="fault"': 3,
            'vllm:request_success_total.*finished_reason="abort"': 1,
            "vllm:time_to_first_token_seconds_count": 2,
            "vllm:num_requests_running": 0,
        }
        assert {name: await metric(service, name) for name in expected} == expected


async def test_metrics_count_the_values_that_were_not_the_models_first_choice():
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    scripts = by_prompt(twice=Script("[1, 1]", then=Script("12]")), once=Script("[1, 2]"))
    async with scripted_service(scripts) as service:
        for prompt in ("twice", "once"):
            await answer(service, ask(prompt, constraint=Constraint("json", unique)))
        assert await metric(service, "wholeturn:overruled_answers_total") == 1
        assert await metric(service, "wholeturn:overruled_values_total") == 1
