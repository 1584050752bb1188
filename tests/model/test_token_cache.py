"""A long prompt is tokenised in pieces, to the same tokens, and each piece only once."""

import os
import random
import re
from functools import partial

import pytest

from tests.support.models import mistral, smollm2
from wholeturn.core.request import Chat, Message, RawPrompt, Request
from wholeturn.model.token_cache import TokenCache
from wholeturn.planning.prompt import render_prompt

BITS = [
    "don't",
    " the",
    " 12345",
    "\n\n",
    "   ",
    "好的，",
    "🌻",
    "<|im_end|>",
    "e\u0301",
    '{"a":[1,2]}',
    "x" * 40,
    " ",
]


def any_text(seed, bits=12_000):
    return "".join(random.Random(seed).choices(BITS, k=bits))


class Counting:
    def __init__(self, encode):
        self.encode, self.chars, self.longest = encode, 0, 0

    def __call__(self, text):
        self.chars, self.longest = self.chars + len(text), max(self.longest, len(text))
        return self.encode(text)


def plain_encoder(kind):
    if kind == "smollm2":
        return smollm2().tokenizer.encode
    pieces = mistral(kind).tokenizer._library.pieces
    return partial(type(pieces).encode, pieces, bos=False, eos=False)


def cache_for(kind, **options):
    return TokenCache((smollm2() if kind == "smollm2" else mistral(kind)).vocabulary.token_bytes, **options)


@pytest.mark.parametrize("kind", ["smollm2", 11])
@pytest.mark.parametrize("unit", [",", "\n", " ", "<", "[", "-,", "ha ", "a,", "0,", " \n", "\n\n "])
def test_a_long_repetition_is_tokenised_as_it_is_afresh(kind, unit):
    encode, cache = plain_encoder(kind), cache_for(kind)
    for length in (249, 250, 9001):
        text = "".join(f"row {n}{unit * length}\n" for n in range(20_000 // (length * len(unit)) + 1))
        assert cache.encode(text, encode) == encode(text)


def test_no_cut_is_made_where_merges_could_reach_across_it():
    """Pairs count from the start of the run, so a window that begins with a comma looks clean."""

    def encode(text):
        return [len(token) for token in re.findall("a,|,a|.", text)]

    text = "x" + "a," * 20_000
    assert TokenCache([b"a,", b",a"]).encode(text, encode) == encode(text)


@pytest.mark.parametrize("kind", ["smollm2", "spm", 11])
def test_the_pieces_give_the_tokens_of_the_whole(kind):
    encode, cache = plain_encoder(kind), cache_for(kind)
    for text in (any_text(1), any_text(1) + any_text(2), "1" * 40_000, "好" * 20_000):
        assert cache.encode(text, encode) == cache.encode(text, encode) == encode(text)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_one_worker_tokenised_another_finds():
    encode, cache, history = Counting(plain_encoder(11)), cache_for(11), any_text(3, 50_000)
    if (child := os.fork()) == 0:
        cache.encode(history, encode)
        os._exit(0)
    os.waitpid(child, 0)
    assert cache.encode(history + " More.", encode) == encode.encode(history + " More.")
    assert encode.chars < len(history) / 10


def test_a_tenant_finds_only_its_own_pieces(monkeypatch):
    model, chat = smollm2(), Chat((Message("user", "A secret. " * 100),))
    monkeypatch.setattr(model.tokenizer, "encode", encode := Counting(model.tokenizer.encode))
    costs = []
    for tenant in ("ada", "ada", "bob"):
        encode.chars = 0
        render_prompt(Request("", chat, tenant=tenant), model)
        costs.append(encode.chars)
    assert costs[0] == costs[2] > costs[1] == 0


def test_no_piece_is_long_and_an_overwritten_one_is_a_miss():
    encode, cache = Counting(plain_encoder(11)), cache_for(11, ring_bytes=1 << 19)
    texts = [any_text(seed, 30_000) for seed in (4, 5, 4)]
    assert [cache.encode(text, encode) for text in texts] == [encode.encode(text) for text in texts]
    assert encode.longest < 20_000 and encode.chars > 2.5 * len(texts[0])


def test_a_long_raw_prompt_and_a_long_chat_keep_their_tokens():
    model, text = smollm2(), any_text(6, 24_000)
    assert list(render_prompt(Request("", RawPrompt(text)), model).tokens) == model.tokenizer.encode(
        text, True
    )
    tokens = model.encode(Chat((Message("user", text),)))
    assert text in model.vocabulary.spell(tokens).decode()
    assert tokens.count(model.vocabulary.control["<|im_end|>"]) == 2  # the system's and the user's
