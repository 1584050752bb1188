"""Endings for partial JSON, and where a fault is placed."""

import json
import pickle

import pytest

from wholeturn.constraints import Suffix, admit
from wholeturn.core.errors import TooSlow
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint
from wholeturn.schema.complete.partial import members_of

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
UNIQUE_WORDS = {"type": "array", "items": STRING, "uniqueItems": True}


def checker_for(schema):
    return pickle.loads(pickle.dumps(admit(Constraint("json", schema), Limits())))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("options", [{}, {"indent": 2, "ensure_ascii": False}, {"separators": (",", ":")}])
def test_every_prefix_of_a_valid_instance_can_be_ended(options):
    schema = record(
        mood={"enum": ['é"🌻', "calm"]},
        when={"type": "string", "format": "date-time"},
        code={"type": "string", "pattern": r"^(?!AB)[A-Z]{2}-\d+$", "minLength": 6},
        size={"type": "number", "exclusiveMinimum": -130, "maximum": -1e-7},
        tags={**UNIQUE_WORDS, "minItems": 3, "contains": {"const": "x"}},
        either={"oneOf": [record(a={"type": "boolean"}), record(b={"type": "null"})]},
    )
    value = {
        "tags": ["a\n😀", "\\", "x"],
        "unlisted": [1.5e300, {"k": False}],
        "size": -1.25e-5,
        "either": {"b": None},
        "mood": 'é"🌻',
        "code": "AC-123",
        "when": "2024-02-29T12:00:00.5+01:00",
    }
    checker, text = checker_for(schema), json.dumps(value, **options)
    for end in range(len(text) + 1):
        suffix = checker.suffix(text[:end])
        assert suffix is not None and checker.accepts(text[:end] + suffix.text), text[:end]
        assert checker.violation(text[:end]) is None, text[:end]


@pytest.mark.parametrize(
    ("schema", "prefix", "ending"),
    [
        ({"type": "integer", "minimum": 250, "multipleOf": 7}, "1", "001"),
        ({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.2}, "", "0.11"),
        ({"type": "number", "multipleOf": 0.25, "minimum": 1.3}, "1.", "5"),
        ({"type": "integer", "maximum": -20}, "-", "20"),
        ({"type": "number", "not": INTEGER}, "", "0.1"),
        ({"type": "string", "pattern": "end$"}, '"the en', 'd"'),
        ({"type": "string", "format": "email"}, '"ann', '@a.aa"'),
        ({**UNIQUE_WORDS, "minItems": 3}, '["", "', 'a", "b"]'),
        (
            {"type": "array", "items": record(a=INTEGER), "uniqueItems": True, "minItems": 2},
            "[",
            '{"a": 0}, {"a": 1}]',
        ),
        ({"type": "object", "minProperties": 1, "propertyNames": {"pattern": "^x-"}}, "{", '"x-": null}'),
        ({"type": "object", "not": {"patternProperties": {"^id": STRING}}}, "{", '"id": null}'),
        ({"properties": {"a": INTEGER}, "required": ["a"]}, "", '{"a": 0}'),
        (record(a=INTEGER, b=INTEGER), '{"b": 1,', ' "a": 0}'),
        (record(**{"dc:id": INTEGER}), '{"dc:', 'id": 0}'),
    ],
)
def test_the_ending_is_short_and_plain(schema, prefix, ending):
    assert checker_for(schema).suffix(prefix).text == ending


def test_conditions_too_many_for_the_grammar_are_still_met():
    rules = [{"if": {"required": [f"a{n}"]}, "then": record(**{f"b{n}": {"const": n}})} for n in range(12)]
    checker = checker_for({"type": "object", "allOf": rules})
    assert not checker.exact
    assert checker.suffix('{"a11": 1, "a9": 1').text == ', "b9": 9, "b11": 11}'


def test_a_valid_default_is_filled_in_unless_the_shortest_is_asked_for():
    checker = checker_for(record(unit={**STRING, "default": "metres"}, n={**INTEGER, "default": "wrong"}))
    assert checker.suffix("").text == '{"unit": "metres", "n": 0}'
    assert checker.suffix("{", shortest=True).text == '"unit": "", "n": 0}'


def test_a_suffix_points_at_what_was_cut_and_filled():
    checker = checker_for(
        record(**{"a/b": {"type": "array", "items": record(x=STRING, y=INTEGER)}, "c": INTEGER})
    )
    assert checker.suffix('{"a/b": [{"x": "he') == Suffix(
        '", "y": 0}], "c": 0}', ("/a~1b/0/x",), ("/a~1b/0/y", "/c")
    )


def test_an_instance_too_large_to_write_has_no_suffix():
    schema = INTEGER
    for _ in range(4):
        schema = {"type": "array", "items": schema, "minItems": 200}
    assert checker_for(schema).suffix("") is None


@pytest.mark.parametrize(
    ("schema", "before", "after"),
    [
        (UNIQUE_WORDS, '["a", "b", "', 'a", "c'),
        ({"type": "array", "uniqueItems": True}, '[{"k": 1}, {"k": ', "1.0}, 3"),
        ({}, '{"x": [{"a": 1, "', 'a": 2}], "y'),
        (record(a={"type": "array", "contains": INTEGER}), '{"a": ["x"', '], "b'),
        ({"type": "array", "contains": INTEGER, "maxContains": 1}, "[1, null, ", "2, "),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, '{"ab": 1, "', 'abc": '),
        ({"type": "object", "maxProperties": 1}, '{"a": 1', ', "'),
        ({"type": "string", "pattern": "^(?!.*xx)"}, '"abx', "xcd"),
        (record(a={"type": "string", "pattern": r"^(?=.*\d)"}), '{"a": "abc', '"'),
        (record(a={"type": "integer", "maximum": 2**63}), '{"a": ' + str(2**64)[:-1], "6, "),
        (
            {"anyOf": [{"properties": {key: INTEGER}} for key in "ab"], "unevaluatedProperties": False},
            '{"a": 1, "b": ',
            '"x"}',
        ),
    ],
)
def test_a_fault_is_placed_where_the_model_should_choose_again(schema, before, after):
    checker = checker_for(schema)
    assert checker.violation(before) is None
    assert checker.violation(before + after).offset == len(before)
    assert checker.suffix(before + after) is None


def test_only_text_that_may_yet_be_refused_is_held_back():
    checker = checker_for(record(story=STRING, tags=UNIQUE_WORDS, code={**STRING, "pattern": "^(?!x)"}))
    assert checker.suffix('{"story": "Once').settled
    assert not checker.suffix('{"story": "", "tags": ["plum", "pl').settled
    assert checker.suffix('{"story": "", "tags": ["plum", "pe').settled
    assert not checker.suffix('{"story": "", "tags": [], "code": "a').settled


def test_what_even_a_plain_grammar_lets_through_is_held_back():
    anything = checker_for({"type": "object"})
    assert not anything.suffix('{"plum": 1, "pl').settled and anything.suffix('{"plum": 1, "pe').settled
    assert not checker_for({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}).suffix("0").settled


@pytest.mark.parametrize(
    ("before", "loop", "text", "cut"),
    [
        ('{"rows": [{"a": "so ', "la la la l", '"', "/rows/0/a"),
        ('{"rows": [', '{"a": "x", "b": 1}, {"a": "x', '", "b": 0}]', "/rows"),
        ('{"rows": [{"a": "", "b": ', "1111111", "", "/rows/0/b"),
    ],
)
def test_leaving_a_loop_ends_only_the_value_that_holds_it(before, loop, text, cut):
    checker = checker_for(record(rows={"type": "array", "items": record(a=STRING, b=INTEGER)}, n=INTEGER))
    leaving = checker.leave_loop(before + loop, len(before))
    assert (leaving.text, leaving.cut[0]) == (text, cut)


def test_a_loop_in_the_outermost_value_cannot_be_left():
    assert checker_for({"type": "array"}).leave_loop("[1, 1, 1, 1", 1) is None


@pytest.mark.parametrize("length", [115_000, 1_200_000])
def test_a_long_string_is_not_refused_for_the_backtracking_that_it_needs(length):
    free_of_foo = {"type": "string", "pattern": "^(?:(?!foo).)*$"}
    text = json.dumps("ab c" * (length // 4))
    assert checker_for(free_of_foo).accepts(text) and not checker_for(free_of_foo).accepts(f'{text[:-1]}foo"')
    assert not checker_for({"not": free_of_foo}).accepts(text)


@pytest.mark.parametrize("negated", [False, True])
def test_a_pattern_that_backtracks_without_end_gives_an_error_and_no_verdict(negated):
    pattern = {"pattern": r"^(a+)+\1b$"}
    with pytest.raises(TooSlow, match="backtracking"):
        checker_for({"type": "string", **({"not": pattern} if negated else pattern)}).accepts(f'"{"a" * 60}"')


def test_a_forbidden_back_reference_is_a_fault_as_soon_as_it_matches():
    checker = checker_for({"type": "string", "not": {"pattern": r"(.+)\1"}, "minLength": 40})
    assert checker.violation('"abc bc bd').offset == len('"abc bc')
    assert checker.suffix('"abc bc bd') is None


def test_repetition_that_the_schema_demands_is_declared():
    assert checker_for({"type": "array", "items": {"const": 0}, "minItems": 300}).repeats_demanded >= 900
    assert checker_for({"type": "object", "properties": {"a": {"minLength": 500}}}).repeats_demanded >= 500
    assert checker_for(record(a=STRING)).repeats_demanded < 20


def test_members_are_listed_while_an_escape_is_open():
    assert [place for place, _ in members_of('{"a": 1, "b": "x\\u00')] == ["/a"]
    assert [place for place, _ in members_of("12")] == [""]
