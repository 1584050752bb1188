"""The hook's logic, driven as vLLM drives it."""

import random
from dataclasses import fields, replace
from itertools import takewhile
from types import SimpleNamespace

import llguidance
import numpy as np
import pytest

from tests.support.models import SMOLLM2, compiler_for, smollm2
from wholeturn.core.job import MaskRules
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm import wire
from wholeturn.engines.vllm.masks import MaskerFactory
from wholeturn.grammar.guide import Guide, allowed_tokens


class Panic(BaseException):
    """As pyo3 raises them."""


@pytest.fixture(scope="module")
def factory():
    yield (factory := MaskerFactory(ModelSource(SMOLLM2)))
    factory.close()


def order(lark="start: /[1-3]{3}/", banned=(), **changes):
    setup = wire.Setup("hf", wire.fingerprint(smollm2().vocabulary), 8, 5.0)
    rules = MaskRules(smollm2().end_ids, llguidance.LLMatcher.grammar_from_lark(lark), banned=tuple(banned))
    return wire.MASK_REQUEST.dump_json(wire.MaskRequest(replace(setup, **changes), rules, 0)).decode()


def ids(text):
    return smollm2().vocabulary.encode(text)


def allowed(masker, words=2000):
    rows = np.full((2, words), -1, dtype=np.int32)
    masker.fill_bitmask(SimpleNamespace(numpy=lambda: rows), 1)
    return allowed_tokens(rows[1]).tolist()


def refuses(factory, message):
    """The future must never hold an exception, which would kill vLLM 0.24."""
    return not factory.submit(message, [5]).result().accept_tokens("r", ids("1"))


def test_drafts_leave_no_trace_even_past_the_end(factory):
    masker, end = factory.submit(order(banned=ids("1")), [5]).result(), smollm2().end_ids[0]
    assert masker.validate_tokens(ids("12")) == []
    assert masker.validate_tokens([*ids("212"), end, end]) == [*ids("212"), end]
    assert not masker.accept_tokens("r", [*ids("2"), -1])
    assert allowed(masker) == allowed(masker, words=10) == ids("23")
    assert masker.accept_tokens("r", [*ids("212"), end]) and masker.is_terminated()
    masker.rollback(3)
    assert allowed(masker) == ids("123") and not masker.is_terminated()


@pytest.mark.parametrize("seed", range(20))
def test_staying_ahead_of_vllm_never_changes_a_mask(factory, seed):
    chance, lark = random.Random(seed), 'start: ("1" /[12]/ | "2" /[34]/ "5" | "3")+'
    masker = factory.submit(message := order(lark), [5]).result()
    guide = compiler_for(smollm2()).guide(wire.MASK_REQUEST.validate_json(message).rules)
    for _ in range(30):
        drafts, ahead = ids("".join(chance.choices("12345", k=chance.randrange(4)))), guide.fork()
        valid = list(takewhile(guide.fork().advance, drafts))
        if chance.random() < 0.8:
            assert masker.validate_tokens(drafts) == valid
        for token in [*valid, -1]:
            assert allowed(masker) == allowed_tokens(ahead.mask()).tolist()
            assert masker.accept_tokens("r", [token]) == ahead.advance(token)
        masker.rollback(len(valid))
        assert all(map(guide.advance, taken := valid[: chance.randrange(4)]))
        guide.advance(last := chance.choice([t for t in ids("12345") if guide.allows(t)]))
        assert masker.accept_tokens("r", [*taken, last])


@pytest.mark.parametrize("method", ["mask", "advance", "rollback"])
def test_a_panic_ends_the_request_and_never_reaches_vllms_loop(factory, monkeypatch, method):
    def panic(*_):
        raise Panic

    masker = factory.submit(order(), [5]).result()
    assert masker.accept_tokens("r", ids("1"))
    with monkeypatch.context() as patch:
        patch.setattr(Guide, method, panic)
        masker.validate_tokens(ids("1"))
        masker.validate_tokens(ids("2"))
        assert allowed(masker)
        if method == "mask":
            assert refuses(factory, order())
    assert not masker.accept_tokens("r", ids("1"))


def test_a_slow_mask_ends_its_request_and_refuses_its_resume(factory):
    slow = order("start: /[1-3]{4}/", step_timeout_s=-1.0)
    masker = factory.submit(slow, [5]).result()
    assert masker.accept_tokens("r", ids("1")) and allowed(masker)
    assert not masker.accept_tokens("r", ids("1"))
    assert refuses(factory, slow) and not refuses(factory, order())


@pytest.mark.parametrize("changes", [{"fingerprint": "0"}, {"tokenizer_mode": "mistral"}])
def test_another_tokenizer_is_refused(factory, changes):
    assert refuses(factory, order(**changes))


@pytest.mark.parametrize("message", ["", "{}", 7, ["a"]])
def test_a_message_that_is_not_ours_is_refused(factory, message):
    assert refuses(factory, message)


def test_the_version_is_raised_when_the_messages_change():
    """An older hook would ignore a new rule in silence, so change `wire.KEY` along with this list."""
    names = [field.name for kind in (wire.MaskRequest, wire.Setup, MaskRules) for field in fields(kind)]
    assert (wire.KEY, " ".join(names)) == (
        "wholeturn_v3",
        "setup rules resumed_tokens tokenizer_mode fingerprint grammar_cache_entries step_timeout_s "
        "end_ids grammar grammar_start banned min_tokens allowed_ids bad_words excluded marker_ids "
        "call_endings",
    )
