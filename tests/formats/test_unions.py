"""Where values have no quotes, a union's other members say whether `12` is a number or a string."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from tests.formats.test_arguments import INTEGER, STRING, calling, either, holding, replay_text
from tests.support.fuzz import SCALE
from tests.support.models import stand_in
from tests.support.scripted import Script
from tests.support.turns import plan_for, say
from wholeturn.core.request import Tool
from wholeturn.formats.description import ElementArguments
from wholeturn.formats.layout import Layout

TAGGED = either(
    holding(by={"const": "number"}, id=INTEGER, note=STRING),
    holding(by={"const": "name"}, id=STRING, note=STRING),
)
BY_KEYS = either(holding(id=INTEGER), holding(id=STRING, note=STRING))
FLAG = either(holding(on={"type": "boolean"}, by={"const": 1}), holding(on=STRING, by={"const": 2}))
LIST = {"type": "array", "items": STRING}
LINES = either(holding(text=LIST, by={"const": "lines"}), holding(text=STRING, by={"const": "whole"}))
OPEN = either(
    *({"type": "object", "properties": {k: v}, "required": [k]} for k, v in [("a", STRING), ("b", LIST)])
)
CASES = {
    "a list before its tag": (LINES, {"text": ["a", "b"], "by": "lines"}),
    "a list that the other branch would take as an unlisted key": (OPEN, {"b": ["x"]}),
    "a truth that stays one": (FLAG, {"on": True, "by": 1}),
    "a number with no tag": (BY_KEYS, {"id": 12}),
    "the tag first": (TAGGED, {"by": "name", "id": "12", "note": "x"}),
    "a string before its tag": (TAGGED, {"id": "12", "note": "x", "by": "name"}),
    "a number before its tag": (TAGGED, {"id": 12, "note": "x", "by": "number"}),
    "a word before its tag": (TAGGED, {"id": "twelve", "note": "x", "by": "name"}),
    "a truth before its tag": (FLAG, {"on": "true", "by": 2}),
    "told by a key that follows": (BY_KEYS, {"id": "12", "note": "x"}),
    "told by a key that is missing": (
        either(holding(id=STRING), holding(id=INTEGER, n=STRING)),
        {"id": "12"},
    ),
    "nested": (holding(who=TAGGED), {"who": {"id": "12", "note": "x", "by": "name"}}),
}
FAMILIES = ["glm47", "qwen3_xml", "minimax_m2", "elements"]


@cache
def model_of(family):
    if family != "elements":
        return stand_in(family)
    model = stand_in("minimax_m2")
    arguments = ElementArguments(encoding="elements", item="item")
    format = model.layout.format.model_copy(update={"arguments": arguments})
    return replace(model, layout=Layout(format, model.vocabulary.control))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("case", CASES)
def test_the_branch_that_the_model_meant_arrives(family, case):
    model, (schema, arguments) = model_of(family), CASES[case]
    outcome = replay_text(model, calling(model, "f", arguments), tools=(Tool("f", None, schema),))
    assert json.dumps(outcome.calls, sort_keys=True) == json.dumps([("f", arguments)], sort_keys=True)
    assert (outcome.turn.resumes, outcome.end.closure) == ({}, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_cut_while_a_member_waits_is_valid_and_says_so(family):
    model, arguments = model_of(family), {"id": "12", "note": "one two three four five", "by": "name"}
    options = {"tools": (Tool("f", None, TAGGED),), "tool_choice": "required", "start": "closed"}
    least, whole = plan_for(model, **options).needed_tokens, set()
    for budget in range(least, least + 30):
        plan = plan_for(model, max_tokens=budget, on_limit="accept", **options)
        outcome = say(plan, Script(calling(model, "f", arguments)))
        ((_, got),) = outcome.calls
        jsonschema.validate(got, TAGGED)
        assert outcome.end.completion_tokens <= budget and (got == arguments or outcome.end.closure)
        whole.add(got == arguments)
    assert whole == {False, True}


@pytest.mark.parametrize("family", FAMILIES)
def test_after_the_tag_a_value_is_judged_by_its_branch(family):
    model, tools = model_of(family), (Tool("f", None, TAGGED),)
    wrong, right = (calling(model, "f", {"by": "number", "id": each, "note": "x"}) for each in ("a few", 12))
    outcome = say(plan_for(model, tools=tools, start="closed"), Script(wrong, then=Script(right)))
    assert (outcome.calls[0][1]["id"], outcome.turn.resumes) == (12, {"ask": 1})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_late_tag_that_contradicts_a_value_is_chosen_again(family):
    model = model_of(family)
    wrong, right = ({"id": "twelve", "note": "x", "by": by} for by in ("number", "name"))
    script = Script(calling(model, "f", wrong), then=Script(calling(model, "f", right)))
    outcome = say(plan_for(model, tools=(Tool("f", None, TAGGED),), start="closed"), script)
    assert (outcome.calls, outcome.end.closure) == ([("f", right)], None)


TYPED = [
    (STRING, ["7", "true", "null", "[1]", '{"a": 1}', "oak", "3.10", ""]),
    (STRING | {"maxLength": 4}, ["7", "true", "[1]"]),
    ({"enum": ["7", "oak"]}, ["7", "oak"]),
    (INTEGER, [7, -12]),
    ({"type": "number"}, [2.5, 7]),
    ({"type": "boolean"}, [True, False]),
    ({"type": ["integer", "null"]}, [None, 7]),
    (LIST, [["7"], ["oak", "fir"]]),
    (holding(a=INTEGER), [{"a": 1}]),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_tagged_union_arrives_in_any_order(family):
    model, rng = model_of(family), random.Random(family)
    for _ in range(15 * SCALE):
        branches = [
            {key: rng.choice(TYPED) for key in rng.sample("xyz", 2)} | {"by": ({"const": tag}, [tag])}
            for tag in "abc"
        ]
        schema = either(*(holding(**{key: pair[0] for key, pair in each.items()}) for each in branches))
        meant = rng.choice(branches)
        arguments = {key: rng.choice(meant[key][1]) for key in rng.sample(list(meant), 3)}
        outcome = replay_text(model, calling(model, "f", arguments), tools=(Tool("f", None, schema),))
        got, wanted = (json.dumps(calls, sort_keys=True) for calls in (outcome.calls, [("f", arguments)]))
        assert (got, outcome.turn.resumes) == (wanted, {}), (schema, arguments)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("limit", [{"minLength": 30}, {"maxLength": 2}, {"pattern": "z"}, {"format": "date"}])
def test_a_string_with_limits_hides_no_other_type(family, limit):
    model = model_of(family)
    for other, values in [pair for pair in TYPED if not isinstance(pair[1][0], str)] + [
        ({"enum": [1815]}, [1815])
    ]:
        tools = (Tool("f", None, holding(a=either(STRING | limit, other))),)
        for value in values:
            outcome = replay_text(model, calling(model, "f", {"a": value}), tools=tools)
            assert (json.dumps(outcome.calls), outcome.turn.resumes) == (
                json.dumps([("f", {"a": value})]),
                {},
            )
