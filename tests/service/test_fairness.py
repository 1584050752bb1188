"""No key shuts out another, or learns of it."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

from tests.service.virtual import STEP_S, Machine, now, on_virtual_clock, serving
from tests.support.asking import NOTE, answer, ask, metric, numbered_tools
from tests.support.scripted import Script, scripted_service
from wholeturn.core import errors
from wholeturn.core.request import Constraint
from wholeturn.core.tenancy import TENANT, in_tenant_thread
from wholeturn.model.tool_schemas import SchemaInliner
from wholeturn.regex import parser
from wholeturn.service.constraint_cache import CacheEntry
from wholeturn.service.fair_queue import FairQueue

PLACE_S = 40 * STEP_S  # for which a choice holds its place


async def flood(service, requests, tenant="greedy"):
    """Until the queue is full. Returns the replies."""
    replies = []
    with contextlib.suppress(errors.Overloaded):
        for _ in range(requests):
            replies.append(await service.submit(ask(n=64, tenant=tenant)))
    return replies


@pytest.mark.parametrize("known", [True, False], ids=["its size is known", "its size is not known"])
@pytest.mark.parametrize(("requests", "tenant"), [(40, "modest"), (1, "greedy")])
@on_virtual_clock
async def test_a_small_request_waits_for_one_place_beside_a_flood(known, requests, tenant):
    machine = Machine(places=2)
    machine.info = type(machine.info)(8192, 2 if known else 256)
    async with serving(machine) as service:
        assert len(await flood(service, requests)) in ((1,) if requests == 1 else (16, 20))
        for _ in range(10):
            await asyncio.sleep(0.4)
            began = now()
            assert (await answer(service, ask(max_tokens=1, tenant=tenant))).end.reason == "length"
            assert now() - began < PLACE_S + 0.4


@on_virtual_clock
async def test_a_full_queue_takes_small_requests_of_the_same_key_but_stays_bounded():
    machine = Machine()
    machine.info = type(machine.info)(8192, 1)
    async with serving(machine, max_queue=127) as service:
        await flood(service, 9)
        with pytest.raises(errors.Overloaded):
            for _ in range(256):
                await service.submit(ask(tenant="greedy"))
        assert 128 < service.open_choices <= 256


@on_virtual_clock
async def test_choices_that_wait_inside_an_engine_count_as_waiting():
    async with serving(Machine(places=1)) as service:
        reply = await service.submit(ask(n=16))
        await asyncio.sleep(PLACE_S / 2)
        assert [await metric(service, f"vllm:num_requests_{name}") for name in ("running", "waiting")] == [
            1,
            15,
        ]
        while await reply.read():
            pass
        waited_s = await metric(service, "vllm:request_queue_time_seconds_sum")
        assert waited_s == pytest.approx(sum(range(16)) * PLACE_S, rel=0.1)


@pytest.mark.parametrize("also_slow", [False, True])
@on_virtual_clock
async def test_one_keys_slow_checks_do_not_fill_the_threads(monkeypatch, also_slow):
    threads, digits = asyncio.Semaphore(5), Constraint("regex", "[0-9 ]+")

    async def on_a_thread(work):
        async with threads:
            await asyncio.sleep(1 if TENANT.get() == "greedy" else 0)
            return work()

    monkeypatch.setattr(CacheEntry, "slow", property(lambda _: also_slow or TENANT.get() == "greedy"))
    async with serving(Machine()) as service:
        service._runner._offload = on_a_thread
        await service.submit(ask(n=63, constraint=digits, tenant="greedy"))
        await asyncio.sleep(2)
        began, request = now(), ask(constraint=Constraint("regex", "[0-8]+"), max_tokens=1, tenant="modest")
        assert (await answer(service, request)).text == "1"
        assert now() - began < (4 if also_slow else 0.5)


async def test_one_keys_work_does_not_take_anothers_threads():
    async def work(tenant, what):
        TENANT.set(tenant)
        return await in_tenant_thread(what)

    release = threading.Event()
    blocked = asyncio.gather(*(work("greedy", release.wait) for _ in range(64)))
    try:
        assert await asyncio.wait_for(asyncio.create_task(work("modest", TENANT.get)), 20) == "modest"
    finally:
        release.set()
        await blocked


async def test_equals_take_turns_and_a_waiter_may_leave():
    queue, order = FairQueue(1), []

    async def take(tenant):
        async with queue.place(tenant):
            order.append(tenant)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(take(tenant)) for tenant in "aaaabbcc"]
    await asyncio.sleep(0)
    tasks[-1].cancel()
    await asyncio.wait(tasks)
    assert ("".join(order), queue.held, queue.waiting()) == ("abcabaa", 0, [])


async def test_keys_share_nothing_that_is_cached_and_each_reuses_its_own():
    async with scripted_service() as service:
        do, rendered_for = service._workers.do, []

        async def spy(task, tenant=""):
            rendered_for.extend([task.request.tenant] if task.kind == "prompt" else [])
            return await do(task, tenant)

        service._workers.do, prepared = spy, []
        for tenant in "aba":
            await answer(service, ask(tools=numbered_tools(3), constraint=NOTE, max_tokens=20, tenant=tenant))
            prepared.append(await metric(service, "wholeturn:tools_prepared_total"))
    firsts = [job for job in service.engine.jobs if not job.generated]
    for part in ("cache_salt", "session"):
        first, second, third = (getattr(job, part) for job in firsts)
        assert first == third != second
    assert firsts[0].rules.grammar == firsts[2].rules.grammar != firsts[1].rules.grammar
    assert (prepared, rendered_for) == ([3, 6, 6], list("aba"))


async def test_a_pattern_is_read_anew_for_each_key(monkeypatch):
    schema, read, original = {"type": "string", "pattern": "^secret-[0-9]{3}$"}, [], parser._Parser
    monkeypatch.setattr(parser, "_Parser", lambda source: read.append(source) or original(source))
    async with scripted_service(Script('"secret-123"'), isolated=True) as service:
        counts = []
        for tenant in "aba":
            await answer(service, ask(constraint=Constraint("json", schema), tenant=tenant))
            counts.append(read.count(schema["pattern"]))
    assert counts == [1, 2, 2]


def test_a_parameter_is_tried_on_the_template_anew_for_each_key():
    tried_for = []
    inliner = SchemaInliner(lambda schema: tried_for.append(TENANT.get()) or str(schema))

    def rewrite(tenant):
        TENANT.set(tenant)
        inliner.rewrite({"properties": {"word": {"enum": ["secret"]}}})

    for tenant in "aba":
        contextvars.copy_context().run(rewrite, tenant)
    assert tried_for == ["a", "b"]
