"""Random schemas against random values. The judge is the `jsonschema` package, which we do not ship."""

import json
import random
from itertools import islice

import jsonschema
import pytest

from tests.support.fuzz import SCALE
from tests.support.models import smollm2
from tests.support.turns import drive, plan_for, replay
from tests.support.walks import random_source
from wholeturn.constraints import admit
from wholeturn.constraints.matching import allows, byte_matcher
from wholeturn.core.errors import RequestError
from wholeturn.core.events import Finished
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Policy
from wholeturn.core.request import Constraint

KEYS = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, 0, 1, 2, -3, 10, 0.5, -2.5, "", "a", "ab", "b1", 'é"\n']
PATTERNS = ["^a", "b$", "^[a-c]+$", r"\d", "^(?!ab)", "^.$"]
SPELLINGS = [{"ensure_ascii": False}, {"separators": (",", ":")}, {"indent": 2, "sort_keys": True}]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def value(rng, depth=2):
    kind = rng.random() if depth else 0
    if kind < 0.45:
        return rng.choice(SCALARS)
    if kind < 0.7:
        return [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


def schema(rng, depth=3):
    if not depth or rng.random() < 0.05:
        return rng.choice([True, False, {"type": rng.choice(TYPES)}, {"const": rng.choice(SCALARS)}])

    def sub():
        return schema(rng, rng.randrange(depth))

    def subs():
        return [sub() for _ in range(rng.randint(1, 3))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    makers = [
        *[lambda: {"type": rng.sample(TYPES, rng.randint(1, 2))}] * 3,
        *[lambda: {"properties": {key: sub() for key in keys()}}] * 3,
        *[lambda: {rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): subs()}] * 4,
        *[lambda: {rng.choice(["not", "items", "contains", "additionalProperties", "propertyNames"]): sub()}]
        * 4,
        *[
            lambda: {
                rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randrange(4)
            }
        ]
        * 3,
        lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties"]): sub()},
        lambda: {rng.choice(["minimum", "maximum"]): rng.choice([0, 1, -3, 0.5, 10])},
        lambda: {rng.choice(["exclusiveMinimum", "exclusiveMaximum"]): rng.choice([0, 1, -3, 0.5, 10])},
        lambda: {"contains": sub(), rng.choice(["minContains", "maxContains"]): rng.randrange(3)},
        lambda: {"enum": [value(rng, 1) for _ in range(3)]},
        lambda: {"multipleOf": rng.choice([2, 0.5, 5])},
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {
            "patternProperties": {pattern: sub() for pattern in rng.sample(PATTERNS, rng.randint(1, 2))}
        },
        lambda: {"required": keys()},
        lambda: {"uniqueItems": True},
        lambda: {"if": sub(), "then": sub(), "else": sub()},
        lambda: {"dependentRequired": {rng.choice(KEYS): keys()}},
        lambda: {"dependentSchemas": {rng.choice(KEYS): sub()}},
        lambda: {"properties": {"c": {"$ref": "#"}}},
    ]
    return {key: item for make in rng.sample(makers, rng.randint(1, 4)) for key, item in make().items()}


def check(seed):
    """Returns how many prefixes of valid values were tried, and those for which no ending was found."""
    rng = random.Random(seed)
    source = schema(rng)
    judge = jsonschema.Draft202012Validator(source)
    samples = [value(rng) for _ in range(40)]
    try:
        checker = admit(Constraint("json", source), Limits(), "any_order")
    except RequestError as error:
        assert "no value satisfies" in error.message, (source, error)
        assert not any(map(judge.is_valid, samples)), (source, error)
        return 0, []
    matcher, tried, missed = byte_matcher(checker.grammar), 0, []
    for sample in samples:
        text, valid = json.dumps(sample, **rng.choice(SPELLINGS)), judge.is_valid(sample)
        assert checker.accepts(text) == valid, (source, text)
        assert (checker.violation(text, final=True) is None) == valid, (source, text)
        if valid:
            assert allows(matcher, text), (source, text)
        if not valid and checker.exact:
            assert not allows(matcher, text), (source, text)
        prefix = text[: rng.randrange(len(text))]
        suffix = checker.suffix(prefix)
        if suffix is not None:
            assert judge.is_valid(json.loads(prefix + suffix.text)), (source, prefix)
        if valid or suffix is not None:
            assert checker.violation(prefix) is None, (source, prefix)
        tried += valid
        missed += [(source, prefix, text)] * (valid and suffix is None)
    return tried, missed


@pytest.mark.parametrize("first_seed", range(0, 400 * SCALE, 100))
def test_grammar_finder_and_faults_agree_with_another_validator(first_seed):
    results = [check(seed) for seed in range(first_seed, first_seed + 100)]
    tried, missed = sum(count for count, _ in results), [miss for _, misses in results for miss in misses]
    assert tried > 1000
    assert len(missed) <= tried // 200, missed[:3]


@pytest.mark.parametrize("first_seed", range(0, 120 * SCALE, 60))
def test_a_whole_turn_of_random_tokens_is_valid_and_a_valid_value_is_unchanged(first_seed):
    model, turns, valid = smollm2(), 0, 0
    for seed in range(first_seed, first_seed + 60):
        rng = random.Random(seed)
        source = schema(rng)
        judge, budget = jsonschema.Draft202012Validator(source), rng.randrange(8, 60)
        options = {"policy": Policy("any_order", rng.choice(["error", "force"]))}
        try:
            plan = plan_for(model, source, max_tokens=budget, **options)
        except RequestError:
            continue
        outcome = drive(plan, random_source(model, seed))
        turns += 1
        if isinstance(outcome.end, Finished):
            assert judge.is_valid(json.loads(outcome.text)), (source, outcome.text)
            assert outcome.end.completion_tokens <= budget
            valid += 1
        else:
            assert outcome.end.error.status == 422, (source, outcome.end)
        for sample in islice(filter(judge.is_valid, (value(rng) for _ in range(20))), 2):
            text = json.dumps(sample, **rng.choice(SPELLINGS))
            tokens = [*model.vocabulary.encode(text), model.end_ids[0]]
            assert replay(plan_for(model, source, **options), tokens).text == text, source
    assert valid >= 0.9 * turns > 20
