"""A guide's masks depend on its tokens alone: not on where it has been, nor on earlier requests."""

import json
import random

import llguidance
import pytest

from tests.support.models import compiler_for, smollm2
from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import MaskRules
from wholeturn.grammar import guide as guide_module
from wholeturn.grammar.guide import Compiler, allowed_tokens


def lark(text):
    return MaskRules(smollm2().end_ids, json.dumps({"grammars": [{"lark_grammar": text}]}))


@pytest.mark.parametrize("opening", ["", "the tool is "])
@pytest.mark.parametrize("dictated", [" says: ", " has this to say to all of you: "])
def test_a_mask_from_an_abandoned_branch_does_not_come_back(opening, dictated):
    rules = lark(f'start: "{opening}" ("cat{dictated}" WORD "!" | "dog{dictated}" WORD "?")\nWORD: /[a-z]+/')
    compiler, encode = compiler_for(smollm2()), smollm2().vocabulary.encode
    cat, dog = (encode(f"{opening}{animal}{dictated}hello") for animal in ("cat", "dog"))
    shared = next(at for at, pair in enumerate(zip(cat, dog, strict=False)) if len(set(pair)) > 1)
    guide = compiler.guide(rules, cat)
    guide.mask()
    guide.rollback(len(cat) - shared)
    assert all(map(guide.advance, dog[shared:]))
    assert guide.tokens == dog
    assert (guide.mask() == compiler.guide(rules, dog).mask()).all()


def test_a_long_forced_text_comes_in_short_spans_that_spell_it_exactly():
    vocabulary = smollm2().vocabulary
    marker, text = vocabulary.control["<|im_start|>"], "é, and so on " * 600
    guide = compiler_for(smollm2()).guide(lark(f'start: "{text}" <[{marker}]> "done"'))
    while not guide.must_end:
        span = guide.forced() or allowed_tokens(guide.mask())[-1:].tolist()
        assert len(vocabulary.spell(span)) <= 1024 and all(map(guide.advance, span))
    assert vocabulary.spell(guide.tokens).decode() == f"{text}<|im_start|>done"


def test_a_fork_leaves_its_parent_where_it_was():
    guide = compiler_for(smollm2()).guide(lark('start: "yes" | "no"'))
    before, fork = guide.mask(), guide.fork()
    assert all(map(fork.advance, smollm2().vocabulary.encode("no"))) and fork.must_end
    assert guide.tokens == [] and (guide.mask() == before).all()


def test_a_lexer_that_earlier_requests_filled_up_is_replaced(monkeypatch):
    """Each request here fits the limit, but their states add up in the lexer that they share."""
    monkeypatch.setattr(guide_module, "PARSER_LIMITS", llguidance.LLParserLimits(max_lexer_states=3000))
    compiler, rules = Compiler(smollm2().vocabulary), lark("start: /[qz]*q[qz]{20}/")
    letters, chance = [smollm2().vocabulary.encode(letter)[0] for letter in "qz"], random.Random(0)

    def request(tokens):
        guide = compiler.guide(rules)
        for token in tokens:
            guide.mask()
            if not guide.advance(token):
                guide.mask()

    faults = 0
    for _ in range(100):
        tokens = chance.choices(letters, k=40)
        try:
            request(tokens)
        except GenerationFault:
            faults += 1
            request(tokens)  # as its resume does
    assert 0 < faults < 20


def test_a_grammar_is_compiled_anew_before_it_wears_out(monkeypatch):
    monkeypatch.setattr(guide_module, "_GUIDES_PER_COMPILE", 3)
    compiler, rules = Compiler(smollm2().vocabulary), lark('start: "yes" | "no"')
    kept = [compiler.guide(rules) and compiler.is_compiled(rules.grammar) for _ in range(4)]
    assert kept == [True, True, False, True]
