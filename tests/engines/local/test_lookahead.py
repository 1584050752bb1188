from dataclasses import replace

import numpy as np
import pytest

from tests.engines.local.fakes import COMPILER, VOCABULARY, encode, job, lark
from tests.support.models import compiler_for, smollm2
from wholeturn.engines.local.drafts import Drafter
from wholeturn.engines.local.key_drafts import KeyDrafter
from wholeturn.engines.local.lookahead import Lookahead
from wholeturn.engines.local.ngrams import NgramProposer


def test_a_wrong_guess_leaves_no_trace_in_later_masks():
    one = job('go: a"x go: ', grammar=lark('start: "a" TEXT "," | "b" TEXT "}"\nTEXT: /"[a-z]*"/'))
    lookahead = Lookahead(one, COMPILER, Drafter(VOCABULARY, one.prompt))
    assert [link.expected for link in lookahead.chain([], 20, step_worth=99)[:3]] == encode('a"x')
    allowed = lookahead.chain(encode('b"x'), 20, step_worth=99)[0].allowed
    assert encode('"}')[0] in allowed and encode('",')[0] not in allowed


@pytest.mark.parametrize(
    ("written", "guessed"),
    [
        ('{"city": "L', "isbon"),  # the prompt has " Lisbon" as one token
        ('{"city": "Lisbon", "age": 4', "9"),
    ],
)
def test_what_is_guessed_of_a_record(written, guessed):
    vocabulary = smollm2().vocabulary
    grammar = lark(r'start: /\{"city": "[^"]*", "age": -?[0-9]+\}/')
    prompt, generated = (tuple(vocabulary.encode(text)) for text in ("In Lisbon, 49 lives here.", written))
    one = replace(job(grammar=grammar, rules={"end_ids": (2,)}), prompt=prompt, generated=generated)
    chain = Lookahead(one, compiler_for(smollm2()), Drafter(vocabulary, prompt + generated)).chain([], 20, 8)
    assert vocabulary.spell(link.expected for link in chain if link.expected).decode().startswith(guessed)


def test_one_jobs_punctuation_is_guessed_in_the_next_but_never_its_words_or_numbers():
    vocabulary = smollm2().vocabulary
    ngrams, earlier = NgramProposer(vocabulary), [*vocabulary.encode('{"pin": "secret", "code": 7}'), 2]
    for index, token in enumerate(earlier):
        ngrams.record(earlier[:index], None, token)

    def guessed(written, allowed=None):
        guess = Drafter(vocabulary, vocabulary.encode(written), ngrams=ngrams).guess([], allowed)
        return guess and guess.token

    assert guessed('{"city":') == vocabulary.encode(' "')[0]
    assert guessed("4}") == 2
    assert guessed("4}", allowed=np.array([50, 60, 70] * 400)) is None
    assert guessed('{"pin": "') is None and guessed('"code": ') is None


@pytest.mark.parametrize(
    ("written", "guessed"),
    [
        ('{"name": "fly", "arguments": {"', 'origin":'),
        ('{"name": "eat", "arguments": {"', 'dishes":'),
        ('{"name": "eat", "arguments": {"dishes": [{"kind": "soup", "size": 1}, {"', 'kind":'),
    ],
)
def test_the_first_key_of_an_inner_object_is_guessed(written, guessed):
    keys = [("name", "arguments"), ("dishes",), ("kind", "size"), ("origin", "day")]
    prompt = b'{"name": "eat", "dishes": {"kind": 1, "size": 1}} {"name": "fly", "origin": 1, "day": 1}'
    assert KeyDrafter(keys, prompt).continuations(written.encode())[0] == guessed.encode()
