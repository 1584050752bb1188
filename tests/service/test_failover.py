"""An engine's death costs a pause, and a request that kills engines is stopped."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest

from tests.service.virtual import RESTART_S, STEP_S, TEXT, Machine, answers, now, on_virtual_clock, serving
from tests.support.asking import answer, ask, metric
from tests.support.models import smollm2
from wholeturn.core import errors
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Extras
from wholeturn.core.request import Chat, Message, RawPrompt, Request, Sampling
from wholeturn.engines import EngineAway, EngineCrashed
from wholeturn.service.control import LOAD_ADAPTER
from wholeturn.service.shared_state import SharedState

TURN_S = 41 * STEP_S


def crowd(count, **options):
    return [ask(f"Number {number}", streamed=number % 2 == 0, **options) for number in range(count)]


def killer(text="Kill", at=7, **options):
    return ask(text, engine_fields={"poison": at}, streamed=False, **options)


@pytest.mark.parametrize(("count", "pause_s"), [(1, RESTART_S + 2), (2, 2)])
@on_virtual_clock
async def test_open_turns_outlive_their_engine(count, pause_s):
    async with serving(machines := [Machine() for _ in range(count)]) as service:
        undisturbed, began = await answer(service, ask()), now()
        waiting = await answers(service, crowd(24))
        await asyncio.sleep(TURN_S / 2)
        machines[0].restart()
        assert [outcome.whole for outcome in await waiting] == [undisturbed.whole] * 24
        assert now() - began < TURN_S + pause_s
        assert await metric(service, "wholeturn:moves_total") >= 24 // count - 3


@on_virtual_clock
async def test_the_trace_the_log_and_the_metrics_show_a_move(caplog):
    caplog.set_level("INFO", "wholeturn")
    async with serving(machines := [Machine(), Machine()]) as service:
        waiting = await answers(service, [ask(extras=Extras(trace=True))])
        await asyncio.sleep(TURN_S / 2)
        next(machine for machine in machines if machine.jobs).restart()
        ((outcome,), page) = await waiting, await service.metrics()
    assert "The engine was lost" in str(outcome.end.trace) and "will go on from token" in caplog.text
    assert caplog.records[-1].fields.items() >= {"ending": "stop", "moves": 1, "choices": 1}.items()
    healthy = [line[-3:] for line in page.splitlines() if line.startswith("wholeturn:engine_healthy")]
    assert sorted(healthy) == ["0.0", "1.0"]
    assert (page.count("vllm:kv_cache_usage_perc{upstream="), page.count("TYPE vllm:kv_cache")) == (2, 1)


@on_virtual_clock
async def test_a_stalled_engine_is_restarted_and_its_turns_go_on():
    async with serving(machine := Machine(), stall_timeout_s=5) as service:
        waiting = await answers(service, crowd(4))
        await asyncio.sleep(TURN_S / 2)
        machine.hung = True
        assert ({outcome.text for outcome in await waiting}, machine.restarts) == ({TEXT}, 1)


@on_virtual_clock
async def test_the_wait_is_bounded_and_new_requests_wait_only_while_there_is_hope():
    async with serving(machine := Machine(), queue_timeout_s=60) as service:
        machine.restart()
        assert not service.healthy and (await answer(service, ask())).text == TEXT
        waiting, began = await answers(service, crowd(2)), now()
        await asyncio.sleep(TURN_S / 2)
        machine.restart(after_s=3600)
        assert {outcome.end.error.code for outcome in await waiting} == {"engine_unavailable"}
        assert 59 < now() - began < 62
        with pytest.raises(errors.EngineUnavailable, match="not expected back"):
            await service.submit(ask())


@pytest.mark.parametrize("at", [0, 1, 7, 30])
@pytest.mark.parametrize("count", [1, 3])
@on_virtual_clock
async def test_a_killer_is_stopped_at_its_second_kill_and_its_neighbours_are_answered(count, at):
    async with serving(machines := [Machine() for _ in range(count)]) as service:
        *before, guilty, last = await (await answers(service, [*crowd(62), killer(at=at), ask()]))
        assert isinstance(guilty.end.error, errors.CrashesEngine)
        assert {outcome.text for outcome in (*before, last)} == {TEXT}
        with pytest.raises(errors.CrashesEngine, match="--max-crashes"):
            await service.submit(killer(at=at))
        assert sum(machine.kills for machine in machines) == 2


@pytest.mark.parametrize("count", [1, 3])
@on_virtual_clock
async def test_a_killer_that_strikes_during_a_trial_gets_no_other_convicted(count):
    killers = [killer(f"Kill {at}", at) for at in (1, 9, 15, 22, 30, 38)]
    async with serving(machines := [Machine() for _ in range(count)]) as service:
        outcomes = await (await answers(service, [*killers, *crowd(58)]))
    assert {outcome.end.error.code for outcome in outcomes[:6]} == {"crashes_engine"}
    assert {outcome.text for outcome in outcomes[6:]} == {TEXT}
    assert sum(machine.kills for machine in machines) <= 2 * len(killers) + 1


@on_virtual_clock
async def test_a_crash_and_a_lost_machine_do_not_add_up():
    async with serving(machine := Machine()) as service:
        waiting = await answers(service, [ask()])
        for jobs, error in enumerate([EngineCrashed, errors.EngineUnavailable]):
            while len(machine.jobs) == jobs:  # noqa: ASYNC110
                await asyncio.sleep(STEP_S / 4)
            machine.restart(error)
        assert (await waiting)[0].text == TEXT


@on_virtual_clock
async def test_a_killer_that_leaves_before_its_verdict_is_remembered():
    async with serving(machine := Machine()) as service:
        waiting, reply = await answers(service, crowd(4)), await service.submit(killer())
        while machine.kills < 2:  # noqa: ASYNC110
            await asyncio.sleep(1)
        reply.close()
        await waiting
        with pytest.raises(errors.CrashesEngine):
            await service.submit(killer())


@pytest.mark.parametrize("at", [0, 30])
@on_virtual_clock
async def test_a_killer_that_outwaits_a_long_restart_by_retrying_is_stopped_too(at):
    async with serving(machine := Machine(), queue_timeout_s=RESTART_S / 2) as service:
        for code in ("engine_unavailable", "crashes_engine"):
            assert (await answer(service, killer(at=at))).end.error.code == code
            await asyncio.sleep(RESTART_S)
        assert machine.kills == 2


@on_virtual_clock
async def test_a_killers_other_choices_are_stopped_with_it():
    async with serving(machine := Machine()) as service:
        reply = await service.submit(killer(n=8))
        while await reply.read():
            pass
        assert machine.kills == 2


@on_virtual_clock
async def test_front_ends_try_their_suspects_under_one_lock():
    machine, state = Machine(), SharedState.here(Limits())
    async with serving(machine, state) as one, serving(machine, replace(state, front_end="2")) as other:
        innocent, guilty = await answers(one, crowd(8)), await answers(other, [killer()])
        assert {outcome.text for outcome in await innocent} == {TEXT}
        assert isinstance((await guilty)[0].end.error, errors.CrashesEngine)
        with pytest.raises(errors.CrashesEngine):
            await one.submit(killer())


@pytest.mark.parametrize("error", [errors.EngineUnavailable, EngineAway])
@on_virtual_clock
async def test_deaths_from_outside_ban_nobody_but_are_not_outlived_for_ever(error):
    async with serving(machine := Machine(), max_moves=4) as service:
        for deaths, text in ((4, TEXT), (5, None)):
            waiting = await answers(service, [request := ask(max_tokens=900)])
            for _ in range(deaths):
                jobs = len(machine.jobs)
                while len(machine.jobs) == jobs and not waiting.done():  # noqa: ASYNC110
                    await asyncio.sleep(STEP_S)
                await asyncio.sleep(4 * STEP_S)
                machine.restart(error)
            (outcome,) = await waiting
            assert outcome.text == text if text else "--max-moves" in outcome.end.error.message
        assert (await answer(service, request)).text == TEXT


@on_virtual_clock
async def test_settings_are_refused_after_three_killers_for_that_key_and_for_a_time():
    async with serving(Machine(), crash_life_s=600) as service:
        for number in range(3):
            outcome = await answer(service, killer(f"Kill {number}", sampling=Sampling(seed=number)))
            assert isinstance(outcome.end.error, errors.CrashesEngine)
        with pytest.raises(errors.CrashesEngine, match="these settings"):
            await service.submit(killer("Another"))
        (await service.submit(killer("Kill 0", tenant="other"))).close()
        await asyncio.sleep(600)
        (await service.submit(killer("Another"))).close()


@on_virtual_clock
async def test_plain_settings_are_never_blamed_for_their_prompts():
    machine = Machine()
    generate, poison = machine.generate, smollm2().vocabulary.encode(" poison")[0]
    machine.generate = lambda job: generate(
        replace(job, engine_fields={"poison": 3} if poison in job.prompt else {})
    )
    async with serving(machine) as service:
        for number in range(3):
            outcome = await answer(service, ask(f"Some poison {number}", max_tokens=900))
            assert isinstance(outcome.end.error, errors.CrashesEngine)
        assert (await answer(service, ask(max_tokens=900))).text == TEXT


@on_virtual_clock
async def test_a_request_that_killed_by_scoring_its_prompt_is_served_without_that():
    machine = Machine()
    machine.info, generate = replace(machine.info, fields=frozenset({"prompt_logprobs"})), machine.generate
    machine.generate = lambda job: generate(
        replace(job, engine_fields={"poison": 0} if job.prompt_logprobs else {})
    )
    async with serving(machine) as service:
        outcome = await answer(service, ask(extras=Extras(prompt_logprobs=5)))
        assert isinstance(outcome.end.error, errors.CrashesEngine)
        assert (await answer(service, ask())).text == TEXT


@on_virtual_clock
async def test_an_engine_that_looks_healthy_and_fails_each_job_fails_no_request():
    async def fail(job):
        raise errors.GenerationFault("NaN")
        yield

    async with serving(machines := [Machine(), Machine()]) as service:
        machines[0].generate = fail
        assert {outcome.text for outcome in await (await answers(service, crowd(12)))} == {TEXT}


@on_virtual_clock
async def test_an_engine_may_come_back_with_other_settings():
    async with serving(machine := Machine(ranks=4)) as service:
        waiting = await answers(service, crowd(8))
        await asyncio.sleep(TURN_S / 2)
        machine.restart()
        machine.info, machine.jobs = replace(machine.info, ranks=1, max_model_len=16384), []
        assert {outcome.text for outcome in await waiting} == {TEXT}
        assert ({job.rank for job in machine.jobs}, service.max_model_len) == ({None}, 16384)


@on_virtual_clock
async def test_each_engine_is_restarted_in_turn_under_load_and_no_request_fails():
    async with serving(machines := [Machine() for _ in range(3)]) as service:
        waiting = []
        for machine in machines:
            machine.restart(after_s=2)
            for _ in range(10):
                waiting.append(await answers(service, crowd(6)))
                await asyncio.sleep(0.3)
        assert {outcome.text for batch in waiting for outcome in await batch} == {TEXT}


@on_virtual_clock
async def test_an_engine_whose_address_is_gone_serves_until_another_is_up():
    async with serving(machines := [leaving := Machine()]) as service:
        machines[0] = (late := Machine(up=False))
        await asyncio.sleep(10)
        assert service.healthy and (await answer(service, ask())).text == TEXT
        late.up = True
        await asyncio.sleep(10)
        assert service.healthy and not leaving.up


@on_virtual_clock
async def test_an_adapter_is_served_while_an_engine_that_joins_still_loads_it():
    def with_adapters(load_s):
        machine, cards = Machine(), []

        async def control(route, body):
            if body:
                await asyncio.sleep(load_s)
                cards.append({"id": body["lora_name"], "parent": "m"})
            return json.dumps({"data": cards}).encode()

        machine.control = control
        return machine

    async with serving(machines := [with_adapters(0)]) as service:
        await service.control.call(LOAD_ADAPTER, {"lora_name": "pirate"})
        machines.append(with_adapters(10))
        await asyncio.sleep(5)
        assert (await answer(service, ask(model="pirate"))).text == TEXT
        assert ([job.adapter for job in machines[0].jobs], machines[1].jobs) == (["pirate"], [])


@on_virtual_clock
async def test_a_busy_engine_is_passed_over_and_waited_for_but_not_for_ever():
    async with serving(machines := [Machine(), Machine()], queue_timeout_s=30) as service:
        machines[0].busy = True
        assert {outcome.text for outcome in await (await answers(service, crowd(8)))} == {TEXT}
        machines[1].busy = True
        assert isinstance((await answer(service, ask())).end.error, errors.Overloaded)


@on_virtual_clock
async def test_engines_come_and_go_with_no_failed_request():
    machines = [leaving := Machine(), late := Machine(up=False)]
    async with serving(machines) as service:
        waiting = await answers(service, crowd(8))
        late.up = True
        machines[0] = (new := Machine())
        await asyncio.sleep(5)
        later = await answers(service, crowd(8))
        assert {outcome.text for outcome in await waiting + await later} == {TEXT}
        assert (len(leaving.jobs), leaving.up) == (8, False) and late.jobs and new.jobs


@on_virtual_clock
async def test_an_upstream_that_never_comes_is_not_waited_for_for_ever():
    with pytest.raises(errors.SetupError, match="--restart-timeout-s"):
        async with serving([Machine(up=False)]):
            pass


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("count", "ranks", "raw"), [(3, 1, None), (1, 3, None), (3, 1, "\n"), (3, 1, "?")])
@on_virtual_clock
async def test_conversations_stay_with_their_cache_and_the_load_is_even(together, count, ranks, raw):
    async def converse(number):
        messages = (Message("system", "Be brief. " * 40),)
        for turn in range(10):
            messages += (Message("user", f"Question {turn} of {number}"),)
            prompt = RawPrompt("".join(m.content + raw for m in messages) + ">") if raw else Chat(messages)
            await answer(service, Request("", prompt, max_tokens=2 + (number + turn) % 5, tenant="a"))
            messages += (Message("assistant", "So."),)

    async with serving(machines := [Machine(ranks=ranks) for _ in range(count)]) as service:
        for numbers in [range(32)] if together else zip(range(32)):
            await asyncio.gather(*map(converse, numbers))
    jobs = [((id(machine), job.rank), job.prompt) for machine in machines for job in machine.jobs]
    hits = sum(
        any(
            cache == other and len(prompt) > len(past) and prompt[: len(past) - 1] == past[:-1]
            for other, past in jobs
        )
        for cache, prompt in jobs
    )
    loads = Counter(cache for cache, _ in jobs)
    assert hits >= 0.9 * 32 * 9 and len(loads) == 3 and max(loads.values()) <= 1.5 * 320 / 3
