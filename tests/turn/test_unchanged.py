"""A valid answer is never changed, and an invalid one is steered with the least harm."""

import json
import random

import pytest

from tests.support.meaning import meaning
from tests.support.models import smollm2, stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import drive, plan_for, replay, say, tool
from wholeturn.core.policy import Policy

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required=None, /, **properties):
    """Open to other keys, as Pydantic's schemas are."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
    }


def closed(required=None, /, **properties):
    return tool("t", required, **properties).parameters


@pytest.fixture
def model():
    return smollm2()


def arrives(model, schema, text, **options):
    outcome = replay(plan_for(model, schema, **options), [*tokens_of(model, text), *model.end_ids])
    return not outcome.turn.resumes and (outcome.text, outcome.end.closure) == (text, None)


ACTION = {"anyOf": [closed(text=STRING, op={"const": "append"}), closed(op={"const": "clear"})]}
SPELLINGS = [
    (
        closed(["name"], name=STRING, email=STRING, phone=STRING),
        '{"phone": "1", "name": "A", "email": "a@b"}',
    ),
    (record(name=STRING, age=INTEGER), '{"note": "x", "name": "A", "nick": "B", "age": 3, "more": []}'),
    (ACTION, '{"op": "append", "text": "x"}'),
    ({"anyOf": [closed(a=STRING, b=STRING), closed(b=STRING, c=STRING)]}, '{"b": "", "a": ""}'),
    (STRING, r'"Montr\u00e9al \u00E9 \ud83d\ude00 \/ \u0041 \b\f\n\r\t\"\\ \u0000"'),
    ({"enum": ["Zürich", "a/b", "<&>"]}, r'"Z\u00fcrich"'),
    ({"enum": ["Zürich", "a/b", "<&>"]}, r'"\u0061\/b"'),
    (closed(**{"größe<": INTEGER}), r'{"gr\u00f6\u00DFe\u003c": 1}'),
    (STRING | {"pattern": r"^\p{L}+ 😀$", "maxLength": 5}, r'"\u00e9t\u00e9 \ud83d\ude00"'),
    (STRING | {"format": "uri"}, r'"https:\/\/example.com\/?a=1\u0026b=2"'),
    ({"type": "number", "minimum": 0}, "3e-05"),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "7.5E-3"),
    ({"type": "number", "minimum": 0, "maximum": 1}, "-0.0"),
    ({"type": "number", "minimum": 0, "maximum": 1}, "25e-2"),
    ({"type": "number", "minimum": 1000}, "0.5e4"),
    ({"type": "number", "maximum": -100}, "-2.5e+2"),
    ({"type": "integer", "minimum": 1000, "multipleOf": 500}, "1.5e6"),
    ({"type": "integer", "maximum": 5}, "2.0"),
    ({"const": {"x": 1, "y": [2]}}, '{"y": [2], "x": 1}'),
    ({"enum": [0.00001, 200]}, "1e-05"),
    ({"enum": [0.00001, 200]}, "200.0"),
    (closed(tags={"type": "array"}), '{\r\n\t"tags" : [\r\n\t\t"a" ,\r\n\t\t{ }\r\n\t]\r\n}'),
    (closed(tags={"type": "array"}), '{"tags":[1,[],{"a":null}]}'),
]


@pytest.mark.parametrize(("schema", "text"), SPELLINGS, ids=[text for _, text in SPELLINGS])
def test_every_spelling_of_a_valid_value_arrives_as_written(model, schema, text):
    assert arrives(model, schema, text)


def test_any_number_within_any_bounds_arrives_in_any_notation(model):
    rng = random.Random(0)
    for _ in range(60):
        low, number, high = sorted(
            rng.choice([-1, 1]) * round(10 ** rng.uniform(-3, 6), rng.randrange(4)) for _ in "abc"
        )
        schema = {"type": "array", "items": {"type": "number", "minimum": low, "maximum": high}}
        assert arrives(model, schema, f"[{number!r}, {number:.12e}, {low:f}, {high:.12E}]"), schema


class TestKeyOrder:
    SWAPPED = '{"answer": 4, "why": "two and two"}'

    def test_required_keys_keep_their_order_and_lose_no_value(self, model):
        assert not arrives(model, closed(why=STRING, answer=INTEGER), self.SWAPPED)
        plan = plan_for(model, record(why=STRING, answer=INTEGER))
        outcome = drive(plan, meaning(model, json.loads(self.SWAPPED)))
        assert (outcome.text, outcome.end.closure) == ('{"why": "two and two", "answer": 4}', None)

    @pytest.mark.parametrize("make", [record, closed])
    def test_any_order_frees_them(self, model, make):
        assert arrives(model, make(why=STRING, answer=INTEGER), self.SWAPPED, policy=Policy("any_order"))

    def test_a_model_that_makes_up_keys_is_handed_the_required_ones(self, model):
        script = Script(
            '{"full_name": "Ada", "years": 36}', then=Script(' "Ada", "years": 36}', then=Script(" 36}"))
        )
        outcome = say(plan_for(model, record(name=STRING, age=INTEGER)), script)
        assert (outcome.text, outcome.end.closure) == ('{"name": "Ada", "age": 36}', None)
        assert outcome.end.overruled == ("/name", "/age")

    @pytest.mark.parametrize("early", ["{}", '{"name": "Ada"}', '{\n  "name": "Ada"\n}'])
    def test_a_model_that_closes_early_is_handed_the_next_key(self, model, early):
        first, later = tokens_of(model, early), meaning(model, {"name": "Ada", "age": 36})
        plan = plan_for(model, record(name=STRING, age=INTEGER))
        outcome = drive(plan, lambda job: later(job) if job.generated else first)
        assert (json.loads(outcome.text), outcome.end.closure) == ({"name": "Ada", "age": 36}, None)


class TestRepetition:
    @pytest.mark.parametrize(
        ("schema", "text"),
        [
            ({"type": "array"}, json.dumps([[0] * 35] * 35)),
            ({"type": "array"}, json.dumps([{"item": "Widget", "price": 9.5, "count": 1}] * 150)),
            (closed(file=STRING), json.dumps({"file": "0 0 0 0 0 0 0 0 0 0\n" * 150})),
            (None, "| a | b | none |\n" * 400),
            (None, "#..WW..#\n" * 500),
            (None, "apple,red,fresh\n" * 500),
        ],
        ids=["grid", "equal rows", "file", "table", "map", "csv"],
    )
    def test_thousands_of_tokens_of_honest_repetition_pass(self, model, schema, text):
        assert len(tokens_of(model, text)) > 2500
        assert arrives(model, schema, text)

    def test_equal_items_may_be_sentences(self, model):
        item = "The item was checked and found to be in order."
        assert arrives(model, {"type": "array"}, json.dumps([item] * 200))
        assert say(plan_for(model), f"- {item}\n" * 200).text == f"- {item}\n" * 200

    @pytest.mark.parametrize(("loop", "most"), [("I will check again.\n", 1100), ("0, ", 5600), ("\n", 1100)])
    def test_a_true_loop_ends_well_before_the_context(self, model, loop, most):
        outcome = replay(plan_for(model), tokens_of(model, loop) * 8192)
        assert outcome.end.closure.cause == "loop" and outcome.end.completion_tokens < most

    def test_the_detector_can_be_tuned_or_turned_off(self, model):
        tokens = tokens_of(model, "0, ") * 3000
        assert replay(plan_for(model, policy=Policy(loop_tokens=300)), tokens).end.completion_tokens < 400
        unchecked = replay(plan_for(model, policy=Policy(loop_tokens=0)), tokens).end
        assert (unchecked.completion_tokens, unchecked.closure.cause if unchecked.closure else None) == (
            8191,
            None,
        )


def test_a_turn_that_ends_inside_reasoning_is_made_to_answer():
    outcome = say(plan_for(stand_in("glm47"), start="open"), Script("So it is four.", then=Script("Four.")))
    assert (outcome.reasoning, outcome.text, outcome.end.reason) == ("So it is four.", "Four.", "stop")
    assert outcome.end.closure.reasoning_ended
