"""DeepSeek may put all of a call's arguments into one that the tool lacks. vLLM unwraps it, and so do we."""

import json
import random

import pytest

from tests.formats.test_as_meant import INTEGER, STRING, calling, heard
from tests.support.models import stand_in
from tests.support.scripted import tokens_of
from tests.support.turns import drive, plan_for, replay, tool
from wholeturn.core.request import Tool

TRIP = {"days": 3, "place": 'Oslo "<think>" é'}
PROPERTIES = {"place": STRING, "days": INTEGER | {"minimum": 1}}


def look(required, others):
    schema = {"type": "object", "properties": PROPERTIES, "required": required}
    return (Tool("look", None, schema | {"additionalProperties": others}),)


@pytest.fixture(params=["deepseek_v32", "deepseek_v4", "deepseek_v41"])
def model(request):
    return stand_in(request.param)


@pytest.mark.parametrize("others", [True, False, INTEGER])
@pytest.mark.parametrize("required", [[], ["place"]])
def test_an_envelope_is_unwrapped_in_each_markup(model, required, others):
    for seed, key in enumerate(["arguments", "input"]):
        as_text = calling(model, ("look", {key: json.dumps(TRIP, indent=2)}))
        spellings = [calling(model, ("look", {key: TRIP})), as_text, as_text.replace(' string="true"', "")]
        for written in spellings:
            calls = heard(model, written, tools=look(required, others), chance=random.Random(seed))[2]
            assert calls == [("look", TRIP)], written


def test_further_keys_inside_are_kept_where_the_envelope_itself_is_no_valid_call(model):
    inner = TRIP | {"weeks": 1}
    written = calling(model, ("look", {"input": inner}), ("look", TRIP))
    assert heard(model, written, tools=look(["place"], True))[2] == [("look", inner), ("look", TRIP)]


@pytest.mark.parametrize(
    ("tools", "arguments"),
    [
        ((tool("look", [], input={"type": "object"}, **PROPERTIES),), {"input": TRIP}),
        ((Tool("look", None, {"type": "object"}),), {"input": TRIP}),
        (look([], True), {"input": {"weeks": 1}}),
        (look([], True), {"input": "{plain text"}),
        (look([], True), {"input": '{"days": NaN}'}),
        (look([], True), {"input": [TRIP]}),
        (look(["place"], True), {"input": TRIP, "place": "Bergen"}),
        (look(["place"], True), {"place": "Bergen", "input": TRIP}),
    ],
)
def test_a_valid_call_that_only_looks_like_one_is_left_alone(model, tools, arguments):
    assert heard(model, calling(model, ("look", arguments)), tools=tools)[2] == [("look", arguments)]


@pytest.mark.parametrize("others", [True, False])
@pytest.mark.parametrize("spell", [dict, json.dumps])
@pytest.mark.parametrize("inner", [{"days": 3}, TRIP | {"days": 0}, {"place": [7]}])
def test_where_the_contents_break_the_schema_the_model_chooses_again(model, inner, spell, others):
    wrong, *right = (
        calling(model, ("look", arguments))
        for arguments in ({"input": spell(inner)}, TRIP, {"input": spell(TRIP)})
    )

    def source(job):
        said = model.vocabulary.spell(job.generated).decode()
        meant = next(text for text in right if text.startswith(said)) if said else wrong
        return [*tokens_of(model, meant.removeprefix(said)), model.end_ids[0]]

    outcome = drive(plan_for(model, tools=look(["place"], others), start="closed"), source)
    assert outcome.turn.resumes
    assert outcome.calls == [("look", TRIP)] and outcome.end.closure is None


@pytest.mark.parametrize("as_text", [True, False])
def test_an_envelope_that_is_cut_is_withheld(model, as_text):
    tokens = tokens_of(model, calling(model, ("look", {"input": json.dumps(TRIP) if as_text else TRIP})))
    seen = []
    for budget in range(1, len(tokens) + 1):
        outcome = replay(plan_for(model, tools=look([], True), start="closed", max_tokens=budget), tokens)
        assert outcome.calls in ([], [("look", TRIP)])
        seen.append(bool(outcome.calls))
    assert seen == sorted(seen) and seen[-1] and not seen[0]
