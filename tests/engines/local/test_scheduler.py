import json
import random
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pytest

from tests.engines.local.fakes import (
    END,
    PERSON_GRAMMAR,
    SPELLINGS,
    Bench,
    ToyNetwork,
    encode,
    job,
    lark,
    logits_after,
)
from wholeturn.core.errors import GenerationFault, RequestError
from wholeturn.core.limits import Limits
from wholeturn.engines.local.blocks import BlockPool

LONG = "the quick brown fox jumps over the lazy dog, " * 3
GRAMMARS = [None, None, PERSON_GRAMMAR, lark('start: "name: " /[a-c ]{3,40}/ " the end"')]


def alone(one):
    """What a job gives with nothing clever switched on."""
    return Bench(drafts=False, enable_prefix_caching=False).run(one)[0]


def random_job(rng):
    return job(
        LONG[: rng.randint(1, 70)] + rng.choice(["", "abc abc ab", '{"name": "Al']),
        rng.randint(1, 45),
        rng.choice(GRAMMARS),
        rules=rng.choice([{}, {}, {"min_tokens": 20}, {"bad_words": (tuple(encode("ab")),)}]),
        fields={"priority": rng.randint(0, 2)},
        temperature=rng.choice([0.0, 0.7]),
        seed=rng.randint(0, 99),
        logprobs=rng.choice([None, None, 2]),
        frequency_penalty=rng.choice([0.0, 0.3]),
    )


def test_greedy_output_is_the_models_and_never_padding():
    context = encode(LONG)
    for _ in range(30):
        context.append(int(logits_after(context)[: len(SPELLINGS)].argmax()))
    assert Bench().run(job(LONG))[0].tokens == context[-30:]


@pytest.mark.parametrize("seed", range(30))
def test_output_does_not_depend_on_batching_drafts_caching_memory_or_aborts(seed):
    rng = random.Random(seed)
    network = ToyNetwork(block_count=rng.choice([32, 48, 400]), paged=seed % 5 > 0)
    bench = Bench(network, max_num_seqs=rng.choice([2, 8]), max_num_batched_tokens=rng.choice([3, 16, 256]))
    jobs, aborted = [random_job(rng) for _ in range(10)], set()
    for key, one in enumerate(jobs):
        bench.add(one)
        bench.step(rng.randint(0, 4))
        if rng.random() < 0.2:
            aborted.add(victim := rng.randint(0, key))
            bench.scheduler.abort(victim)
    bench.run()
    for key, (one, outcome) in enumerate(zip(jobs, bench.outcomes, strict=True)):
        expected = alone(one)
        assert expected.error is None
        assert outcome == expected or (
            key in aborted and expected.tokens[: len(outcome.tokens)] == outcome.tokens
        )


def test_a_resumed_job_continues_as_it_would_have():
    whole = job(temperature=1.0, presence_penalty=1.0, repetition_penalty=1.3, rules={"min_tokens": 30})
    tokens = alone(whole).tokens
    assert (
        Bench().run(replace(whole, generated=tuple(tokens[:11]), max_new_tokens=19))[0].tokens == tokens[11:]
    )


def test_forced_tokens_are_fed_as_one_span():
    bench = Bench(drafts=False)
    (outcome,) = bench.run(
        job(length=99, grammar=lark('start: ("a" | "b") " is followed by all this: " /[0-9]/'))
    )
    assert outcome.text[1:-1] == " is followed by all this: " and outcome.tokens[-1] == END
    assert len(bench.network.batches) <= 3


def test_forced_tokens_get_the_models_own_scores():
    (outcome,) = Bench().run(job("hi", 99, PERSON_GRAMMAR, logprobs=3))
    assert set(json.loads(outcome.text)) == {"name", "age"}
    for index, (token, score) in enumerate(zip(outcome.tokens, outcome.scores, strict=True)):
        logits = logits_after(encode("hi") + outcome.tokens[:index])[: len(SPELLINGS)]
        assert score.logprob == pytest.approx(logits[token] - np.log(np.exp(logits).sum()), abs=1e-4)
        assert [other for other, _ in score.alternatives] == np.argsort(-logits)[:3].tolist()


@pytest.mark.parametrize(
    "one", [job(LONG, 40), job(LONG, 40, lark("start: /[ -~]+/"))], ids=["text", "grammar"]
)
def test_drafts_save_steps(one):
    fast, slow = Bench(), Bench(drafts=False)
    assert fast.run(one) == slow.run(one)
    counters = fast.scheduler.counters
    assert 0 < counters.spec_decode_num_accepted_tokens <= counters.spec_decode_num_draft_tokens
    assert len(fast.network.batches) < len(slow.network.batches)


def test_drafts_work_with_a_grammar_that_cannot_roll_back():
    one = job(LONG, 60, lark('start: text "!"\ntext[max_tokens=20]: /[a-z ]+/'))
    (outcome,) = Bench().run(one)
    assert outcome.error is None and outcome.text.endswith("!")


def test_a_prefix_is_computed_once_even_for_jobs_that_arrive_together():
    bench, length = Bench(drafts=False, max_num_batched_tokens=32), len(encode(LONG))
    bench.run(*(job(LONG + ending, 1) for ending in "abcd"))
    assert bench.network.tokens_fed <= length + 4 * 4
    assert bench.scheduler.counters.prefix_cache_hits >= 3 * (length - 4)


def test_jobs_with_different_salts_share_nothing():
    bench = Bench()
    for salt in ("one", "two", None):
        bench.run(job(LONG, 1, fields={"cache_salt": salt}))
    assert bench.scheduler.counters.prefix_cache_hits == 0
    bench.run(job(LONG, 1, fields={"cache_salt": "two"}))
    assert bench.scheduler.counters.prefix_cache_hits > 0


def test_a_long_prompt_neither_holds_up_short_ones_nor_starves():
    bench = Bench(max_num_batched_tokens=16)
    long = bench.add(job(LONG * 3, 1))
    short = bench.add(job("hello", 1))
    bench.step()
    assert short.done and not long.done
    for index in range(len(LONG) * 3 // 4):
        bench.add(job(f"{index} is another short one", 1))
        bench.step()
    assert long.done


def test_beside_an_answer_a_long_prompt_gets_a_quarter_of_each_step():
    def steps_to_read(*others):
        bench = Bench(max_num_batched_tokens=16)
        long, steps = bench.add(job(LONG * 3, 1)), 0
        while not long.done:
            for text in others:
                bench.add(job(text, 1))
            bench.step()
            steps += 1
        return steps

    assert steps_to_read("a") > 3 * steps_to_read()


def test_the_urgent_job_is_admitted_first():
    bench = Bench(max_num_seqs=1)
    usual, urgent = bench.add(job(length=1)), bench.add(job(length=1, fields={"priority": -1}))
    bench.step()
    assert urgent.done and not usual.done


def test_no_api_key_can_rank_its_jobs_ahead_of_anothers():
    bench = Bench(max_num_seqs=1)
    usual = bench.add(replace(job(length=1), tenant="a"))
    urgent = bench.add(replace(job(length=1, fields={"priority": -1}), tenant="b"))
    bench.step()
    assert usual.done and not urgent.done


def test_short_memory_preempts_and_everyone_finishes():
    bench = Bench(ToyNetwork(block_count=20))
    jobs = [job(f"job {index}", 50, rules={"min_tokens": 50}) for index in range(4)]
    assert bench.run(*jobs) == [alone(one) for one in jobs]
    assert bench.scheduler.counters.num_preemptions > 0


def test_a_job_ends_at_the_context():
    (outcome,) = Bench(ToyNetwork(block_count=4)).run(job("0123456789", 99, rules={"min_tokens": 99}))
    assert (len(outcome.tokens), outcome.error) == (6, None)


@pytest.mark.parametrize(
    "fault", [lambda logits: logits * np.nan, lambda logits: logits + np.inf, lambda _: 1 / 0]
)
def test_a_fault_in_one_row_ends_that_job_alone_and_its_cache_is_not_reused(fault):
    bench, sick = Bench(), encode("a poisoned prompt")
    bench.network.tamper = lambda context, logits: fault(logits) if context[:-3] == sick else logits
    first, failed, last = bench.run(job(), job("a poisoned prompt"), job("x", 60, PERSON_GRAMMAR))
    assert isinstance(failed.error, GenerationFault)
    assert [first, last] == [alone(job()), alone(job("x", 60, PERSON_GRAMMAR))]
    bench.run(job("a poisoned prompt", 1))
    assert bench.scheduler.counters.prefix_cache_hits == 0


@pytest.mark.parametrize(
    ("one", "kind", "words"),
    [
        (job(grammar=lark("start: missing")), GenerationFault, "missing"),
        (job(grammar=lark('start: "a"'), rules={"banned": tuple(encode("a"))}), GenerationFault, "no token"),
        (job(""), RequestError, "empty"),
        (job("x" * 2000), RequestError, "context"),
        (replace(job(), prompt=(1, 9999)), RequestError, "token ids in prompt"),
        (job(logit_bias={-1: 1.0}), RequestError, "token ids in logit_bias"),
        (job(fields={"priority": "high"}), RequestError, "priority"),
    ],
)
def test_a_bad_job_gets_its_own_error(one, kind, words):
    bad, good = Bench().run(one, job())
    assert type(bad.error) is kind and words in str(bad.error)
    assert good == alone(job())


def test_a_slow_mask_holds_only_its_own_job():
    bench = Bench()
    bench.executor.held = {1}
    slow, quick = bench.add(job("x", 60, PERSON_GRAMMAR)), bench.add(job())
    bench.step(40)
    assert quick.done and not slow.done
    bench.executor.parked.pop()()
    bench.run()
    assert slow == alone(job("x", 60, PERSON_GRAMMAR))


@pytest.mark.parametrize(
    ("call", "limit_s"),
    [(0, 2 * Limits().prepare_timeout_s), (1, Limits().step_timeout_s)],
    ids=["compile", "mask"],
)
def test_grammar_work_past_its_deadline_ends_the_job(call, limit_s):
    bench = Bench()
    bench.executor.held = {call}
    stuck = bench.add(job("x", 60, PERSON_GRAMMAR))
    bench.step(3)
    bench.now_s = limit_s - 0.1
    bench.step()
    assert not stuck.done
    bench.now_s = limit_s + 0.1
    bench.run()
    assert f"{limit_s:g} s" in str(stuck.error)


def test_a_sparing_pool_keeps_few_idle_blocks_until_it_misses_one():
    pool, used = BlockPool(256, sparing=True), set()

    def converse(name):
        """Returns how many of its four blocks were cached."""
        digests = [f"{name} {n}".encode() for n in range(4)]
        blocks = list(takewhile(lambda block: block is not None, map(pool.share, digests)))
        cached = len(blocks)
        for digest in digests[cached:]:
            blocks.append(pool.allocate())
            pool.publish(blocks[-1], digest)
        used.update(blocks)
        pool.release(blocks)
        return cached

    assert sum(map(converse, range(100))) == 0 and len(used) <= 5 * 4 + 1
    rounds = [sum(converse(f"agent {n}") for n in range(14)) for _ in range(3)]
    assert rounds[-1] == 14 * 4
