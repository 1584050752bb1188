from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest

from tests.simulation import engine, workers, world
from tests.simulation.world import FAMILIES, SimulationFailure, simulate
from wholeturn.engines.local.scheduler import Scheduler
from wholeturn.service.quarantine import Quarantine
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.turn import Turn


@pytest.fixture(autouse=True)
def give_up_sooner(monkeypatch):
    """A request that spins costs real time until it is called a hang."""
    monkeypatch.setattr(world, "ENDS_WITHIN_S", 60)


def test_the_promise_holds_through_every_kind_of_fault():
    counts = sum((simulate(seed).counts for seed in range(len(FAMILIES))), Counter())
    faults = {*engine.FAULTS, "NaN rows", "wrong drafts", "pre-emptions", "moves", *world.OUTAGES}
    faults |= {*workers.FAULTS, "abandoned preparations", "workers stopped in mid-task"}
    closures = {f"closed for {cause}" for cause in ("max_tokens", "loop", "reasoning")}
    endings = {
        f"ended as {code}" for code in ("cancelled", "too_complex", "generation_fault", "crashes_engine")
    }
    endings |= {"ended as value_conflict", *(f"values {each}" for each in ("respelt", "rewritten", "forced"))}
    assert faults | closures | endings <= set(counts)


def test_a_seed_replays_exactly():
    assert simulate(3).history == simulate(3).history


def gate_the_grammar_on_reasoning(monkeypatch):
    """GLM: while a gate believes that the model is reasoning, the engine masks nothing."""
    next_job = Turn.next_job

    def gated(turn):
        job = next_job(turn)
        return (
            replace(job, rules=replace(job.rules, grammar=None)) if turn._plan.prompt.start == "open" else job
        )

    monkeypatch.setattr(Turn, "next_job", gated)


def ignore_a_refused_token(monkeypatch):
    """Llama: the grammar says no, and nothing follows from it."""
    monkeypatch.setattr(Turn, "_after_fault", lambda turn, fault, ban=None: None)


def let_a_grammar_raise_in_the_shared_loop(monkeypatch):
    """Mistral: one request's exception is everyone's."""
    monkeypatch.setattr(Scheduler, "_isolating", lambda scheduler, sequence: nullcontext())


def resume_all_suspects_at_once(monkeypatch):
    async def no_lock(quarantine, engine):
        yield

    monkeypatch.setattr(Quarantine, "trial", no_lock)


def stream_without_holding_back(monkeypatch):
    send_through = Outbox.send_through
    monkeypatch.setattr(
        Outbox, "send_through", lambda outbox, _: send_through(outbox, len(outbox._transcript))
    )


@pytest.mark.parametrize(
    ("put_back", "symptom"),
    [
        (gate_the_grammar_on_reasoning, "no fault of its own: GenerationFault"),
        (ignore_a_refused_token, "never ended"),
        (let_a_grammar_raise_in_the_shared_loop, "no fault of its own: (CrashesEngine|EngineUnavailable)"),
        (resume_all_suspects_at_once, "no fault of its own: CrashesEngine"),
        (stream_without_holding_back, r"got \[.*TextDelta"),
    ],
)
def test_each_reported_bug_is_caught_when_it_is_put_back(monkeypatch, put_back, symptom):
    put_back(monkeypatch)
    with pytest.raises(SimulationFailure, match=rf"(?s){symptom}.*--seed \d"):
        for seed in range(4):
            simulate(seed)
