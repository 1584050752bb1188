"""Random GBNF against its own language, which is worked out here from the definition."""

import itertools
import json
import random

import pytest

from tests.support.fuzz import SCALE
from wholeturn.constraints import admit
from wholeturn.constraints.matching import allows, byte_matcher
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint

ALPHABET, LONGEST = 'a"/', 4
TEXTS = {"".join(chars) for size in range(LONGEST + 1) for chars in itertools.product(ALPHABET, repeat=size)}
NAMES = ["root", "an-item", "Tail_2"]
SETS = {'[a"]': 'a"', "[^a]": '"/', r"[\x2f-a]": "a/", ".": ALPHABET}
COUNTS = {"?": (0, 1), "*": (0, LONGEST), "+": (1, LONGEST), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 9)}


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def repeated(texts, least, most):
    powers = list(itertools.accumulate([texts] * most, joined, initial={""}))
    return set().union(*powers[least:])


def expression(rng, names, depth):
    """GBNF, and a function from the rules' languages to its own."""
    if not depth:
        kind = rng.choice(["text", "set", *["name"] * 2 * bool(names)])
        if kind == "name":
            name = rng.choice(names)
            return name, lambda rules: rules[name]
        if kind == "set":
            source = rng.choice(list(SETS))
            return source, lambda _: set(SETS[source])
        text = "".join(rng.choices(ALPHABET, k=rng.randrange(3)))
        return json.dumps(text), lambda _: {text}
    (left, of_left), (right, of_right) = (
        expression(rng, names, d) for d in (depth - 1, rng.randrange(depth))
    )
    count = rng.choice(list(COUNTS))
    return rng.choice(
        [
            (f"{left} {right}", lambda rules: joined(of_left(rules), of_right(rules))),
            (f"({left} # or\n | {right})", lambda rules: of_left(rules) | of_right(rules)),
            (f"({left}){count}", lambda rules: repeated(of_left(rules), *COUNTS[count])),
        ]
    )


def random_grammar(rng, recursive):
    bodies = {
        name: expression(rng, NAMES if recursive else NAMES[at + 1 :], 2) for at, name in enumerate(NAMES)
    }
    rules = {name: set() for name in NAMES}
    while rules != (rules := {name: language(rules) for name, (_, language) in bodies.items()}):
        pass
    return "\n".join(f"{name} ::= {source}" for name, (source, _) in bodies.items()), rules["root"]


@pytest.mark.parametrize("recursive", [False, True])
def test_a_translation_says_what_its_grammar_says(recursive):
    served = 0
    for seed in range(200 * SCALE):
        source, language = random_grammar(random.Random(seed), recursive)
        try:
            checker = admit(Constraint("grammar", source), Limits())
        except RequestError as error:
            assert not language and "no way out" in error.message, source
            continue
        matcher = byte_matcher(checker.grammar)
        allowed = {text for text in TEXTS if allows(matcher, text)}
        assert allowed == set(filter(checker.accepts, TEXTS)) == language, source
        served += 1
    assert served >= (50 if recursive else 200) * SCALE
