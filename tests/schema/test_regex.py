import itertools
import random
import re

import pytest

from tests.support.fuzz import SCALE
from wholeturn.constraints.matching import allows, byte_matcher
from wholeturn.core.fuel import Fuel
from wholeturn.regex import writer
from wholeturn.regex.automaton import Automaton
from wholeturn.regex.parser import RegexError, parse

TEXTS = ["".join(chars) for length in range(5) for chars in itertools.product("ab -", repeat=length)]


def random_regex(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", " ", "-", ".", "[ab]", "[^a]", r"\w", r"\W", "^", "$", r"\b", ""])
    left, right = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    look = rng.choice(["=", "!"])
    return rng.choice(
        [left + right] * 3 + [f"(?:{left}|{right})", f"({left}){repeat}{right}", f"(?{look}{right}){left}"]
    )


@pytest.mark.parametrize("first_seed", range(0, 300 * SCALE, 100))
def test_random_regexes_mean_what_they_mean_to_python(first_seed):
    for seed in range(first_seed, first_seed + 100):
        source = random_regex(random.Random(seed))
        tree, python = parse(source), re.compile(source)
        whole, searching = Automaton([tree]), Automaton([writer.anywhere(tree)])
        terminal, exact = writer.terminal(tree)
        matcher = byte_matcher({"lark_grammar": f"start: A\nA: {terminal}"})
        matching = [text for text in TEXTS if python.fullmatch(text)]
        assert [text for text in TEXTS if whole.matches(text)] == matching, source
        assert list(filter(searching.matches, TEXTS)) == list(filter(python.search, TEXTS)), source
        allowed = [text for text in TEXTS if allows(matcher, text)]
        assert allowed == matching if exact else set(allowed) >= set(matching), source
        if matching:
            shortest = next(whole.endings("", Fuel(10_000)))  # it may use letters that TEXTS lack
            assert python.fullmatch(shortest) and len(shortest) <= len(matching[0]), source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"[\w-.]+", "a-.", "a,"),
        (r"\p{Lu}\p{Ll}+", "Émile", "émile"),
        (r"[^]", "\n", ""),
        (r"[]a]", "]", "b"),
        (r"(?i)straße", "STRAßE", "strasse"),
        (r"(?<year>\d{4})\/(?P<month>\d\d)", "2024/05", "٢٠٢٤/05"),
        (r"\ud83d\ude00|\u{1F33B}", "😀", "\ud7ff"),
        (r"a{,2}{x}", "aa{x}", "aaa{x}"),
        ("(?x) a + # a comment\n b", "aab", "a b"),
        (r"[[:upper:]]\cJ\x41", "Q\nA", "q\nA"),
    ],
)
def test_the_spellings_of_other_dialects(source, good, bad):
    automaton = Automaton([parse(source)])
    assert automaton.matches(good)
    assert not automaton.matches(bad)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("(a", "never closed"),
        ("a)", "has no `\\(`"),
        ("[a", "never closed"),
        ("*a", "nothing to repeat"),
        ("[z-a]", "out of order"),
        ("a{3,2}", "out of order"),
        (r"\q", "not a known escape"),
        (r"\p{Nope}", "not a known class"),
        (r"\2(a)", "no earlier group"),
        ("a{99999999}", "a count is over"),
        ("(" * 100 + ")" * 100, "nest more than"),
    ],
)
def test_a_broken_regex_says_why(source, reason):
    with pytest.raises(RegexError, match=reason):
        parse(source)
