"""What a schema means, and which schemas are refused."""

import json
import pickle
import random
from dataclasses import replace
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, IPvAnyAddress, TypeAdapter

from wholeturn.constraints import admit, admit_tool, raw_string_terminal
from wholeturn.constraints.matching import allows, byte_matcher, feed
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint, Tool
from wholeturn.schema.compile.grammar import write_grammar
from wholeturn.schema.read.string_formats import FORMATS
from wholeturn.schema.validate.judge import has_format

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def checker_for(schema, layout="natural", **options):
    return pickle.loads(pickle.dumps(admit(Constraint("json", schema, **options), Limits(), layout)))


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def grammar_allows(checker, value):
    """With no tracker to help it."""
    lark = write_grammar(checker.normal, replace(checker.style, tracked=False)).lark
    return allows(byte_matcher({"lark_grammar": lark}), json.dumps(value, ensure_ascii=False))


BY_THE_GRAMMAR = {
    "nullable": ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
    "draft 4 bounds": ({**DRAFT_4, "type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
    "OpenAPI bounds": ({"type": "integer", "maximum": 1, "exclusiveMaximum": True}, 0, 1),
    "old tuple": (
        {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
        [1, "a"],
        [1, "a", 2],
    ),
    "draft 3 required": ({"type": "object", "properties": {"a": {"required": True}}}, {"a": 1}, {}),
    "Python's type names": ({"type": "dict", "properties": {"a": {"type": "float"}}}, {"a": 1.5}, {"a": ""}),
    "Gemini's type names": ({"type": "ARRAY", "items": {"type": "STRING"}, "enum": None}, ["a"], [1]),
    "unknown words": (
        {"type": "string", "format": "colour", "x-guidance": {"lenient": 1}, "unit": "m"},
        "a",
        1,
    ),
    "unanchored pattern": ({"type": "string", "pattern": "b+|^x"}, "abc", "ax"),
    "a dot that takes line breaks": ({"type": "string", "pattern": "(?s)^a.[^]$"}, "a\n\n", "a\n"),
    "Zod's time": ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, "10:00", "10:00:00Z"),
    "PHP's empty object": ({"type": "object", "properties": []}, {}, []),
    "keys from an enum": (
        {"type": "object", "propertyNames": {"enum": ["r", "g"]}},
        {"g": 1, "r": 2},
        {"b": 1},
    ),
    "a huge constant": ({"const": 2**60 + 1}, 2**60 + 1, 2**60),
    "64-bit bounds": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 2**63),
    "leap years": ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
    "a later draft's format": ({**DRAFT_4, "type": "string", "format": "json-pointer"}, "/a", "a"),
    "anchor": ({"$ref": "#it", "$defs": {"a": {"$anchor": "it", **INTEGER}}}, 1, "a"),
    "undeclared draft 4 id": ({"$ref": "Count", "definitions": {"a": {"id": "Count", **INTEGER}}}, 1, "a"),
    "escaped pointer": ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": INTEGER}}, 1, "a"),
    "embedded $id": ({"$ref": "urn:x:a", "$defs": {"a": {"$id": "urn:x:a", **INTEGER}}}, 1, "a"),
    "recursive root": (closed(next={"$ref": "#"}), {"next": {"next": {}}}, {"next": 1}),
    "not a number": ({"type": "integer", "not": {"enum": [1, 3]}}, 2, 3),
    "not a word": ({"type": "string", "not": {"enum": ["root", "admin"]}}, "roots", "root"),
    "overlapping oneOf": (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"a": 1},
        {"a": 1, "b": 1},
    ),
    "if": (
        closed("ab", a={"enum": [1, 2]}, b=INTEGER)
        | {"if": {"properties": {"a": {"const": 1}}}, "then": {"properties": {"b": {"minimum": 5}}}},
        {"a": 2, "b": 0},
        {"a": 1, "b": 0},
    ),
    "dependentRequired": (closed(a=True, b=True) | {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    "few unique items": (
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
        [3, 1],
        [3, 3],
    ),
    "propertyNames": ({"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}, {"ab": 1}, {"a1": 1}),
    "unevaluatedProperties": (
        {"type": "object", "allOf": [{"properties": {"a": True}}], "unevaluatedProperties": False},
        {"a": 1},
        {"b": 1},
    ),
    "a way out of recursion": (
        closed(a={"$ref": "#/$defs/n"}) | {"$defs": {"n": closed("n", n={"$ref": "#/$defs/n"})}},
        {},
        {"a": {}},
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), BY_THE_GRAMMAR.values(), ids=BY_THE_GRAMMAR)
def test_the_grammar_alone_enforces(schema, good, bad):
    checker = checker_for(schema)
    assert not checker.relaxed
    assert grammar_allows(checker, good) and checker.accepts(json.dumps(good))
    assert not grammar_allows(checker, bad) and not checker.accepts(json.dumps(bad))


BY_THE_VALIDATOR = {
    "look-ahead": ({"type": "string", "pattern": r"^(?=.*\d)\w+$"}, "a1", "ab"),
    "back-reference": ({"type": "string", "pattern": r"^(\w)\1$"}, "aa", "ab"),
    "a longer back-reference": ({"type": "string", "pattern": r"^(\w{3})-\1$"}, "abc-abc", "abc-abd"),
    "look-behind": ({"type": "string", "pattern": r"(?<=USD )\d+"}, "USD 5", "EUR 5"),
    "a step between finer bounds": ({"multipleOf": 0.1, "minimum": 0.25, "maximum": 0.35}, 0.3, 0.4),
    "quarters": ({"multipleOf": 0.25, "minimum": 0.35, "maximum": 0.5}, 0.5, 0.25),
    "many unique dates": (
        {"items": {"type": "string", "format": "date"}, "uniqueItems": True, "minItems": 40, "type": "array"},
        [f"{2000 + n}-01-01" for n in range(40)],
        ["2000-01-01"] * 40,
    ),
    "unique strings": ({"type": "array", "items": STRING, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
    "contains": ({"type": "array", "contains": INTEGER}, ["a", 1], ["a"]),
    "a bound of 31 digits": ({"type": "integer", "maximum": 10**30}, 10**30, 10**30 + 1),
    "overlapping patterns": (
        {"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}},
        {"ab": 5},
        {"ab": 4},
    ),
    "the meta-schema": (
        {"$ref": "http://json-schema.org/draft-07/schema#"},
        {"required": ["a"]},
        {"required": ["a", "a"]},
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), BY_THE_VALIDATOR.values(), ids=BY_THE_VALIDATOR)
def test_the_validator_enforces_what_the_grammar_cannot(schema, good, bad):
    checker = checker_for(schema)
    assert not checker.exact
    assert grammar_allows(checker, good) and checker.accepts(json.dumps(good))
    assert not checker.accepts(json.dumps(bad))
    assert checker.suffix("") is not None


@pytest.mark.parametrize(
    "text",
    ['{"a": 1, "a": 2}', '{"a": 1, "\\u0061": 2}', "[1e999]", "[NaN]", '["\\ud800"]', "{} {}", "[1,]", ""],
)
def test_json_that_parsers_disagree_on_is_never_accepted(text):
    checker = checker_for(True)
    assert not checker.accepts(text)
    assert checker.violation(text, final=True) is not None


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): INTEGER}}


SEVEN_OPTIONAL = closed(**dict.fromkeys("abcdefg", True))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else INTEGER


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            closed("a", a={"type": "integer", "minimum": 9, "maximum": 1}),
            "#/properties/a: .*minimum 9 and maximum 1",
        ),
        ({"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}, "no multiple of 5"),
        ({"type": "string", "enum": [1]}, "`enum`"),
        ({"type": "string", "pattern": "^a{5}$", "maxLength": 3}, "`pattern`"),
        (
            {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
            "too few possible items",
        ),
        ({"type": "string", "enum": []}, "`enum` is empty"),
        ({"type": "string", "pattern": "/^[a-z]+$/"}, "`pattern`"),
        (
            closed("a", a={"type": "array", "items": DIGIT, "uniqueItems": True, "minItems": 11}),
            "#/properties/a: no value .*`uniqueItems`, `minItems`",
        ),
        ({"type": "object", "required": ["A"], "propertyNames": {"pattern": "^a"}}, "'A' is required"),
        (closed("b", a=True), "'b' is required, but also forbidden"),
        (closed("a", a={"$ref": "#"}), "no way out"),
        (False, "no value satisfies"),
        (
            {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"},
            r"\$ref cycle",
        ),
        (closed(a={"$ref": "https://example.com/a.json"}), "#/properties/a: .*nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, "leads nowhere"),
        (closed(a={"pattern": "(a"}), "#/properties/a/pattern: invalid regex"),
        (closed(a={"type": "text"}), "#/properties/a/type"),
        (closed(a="string"), "#/properties/a: a schema is an object"),
        ({"minLength": "3"}, "`minLength` must be a whole number"),
        (chain(3000, lambda link: link), "max_schema_depth"),
        (chain(3000, lambda link: closed(a=link)), "max_schema_depth"),
        (nested(200), "max_schema_depth"),
        ({"description": "x" * (5 << 20)}, "max_schema_bytes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_place_and_the_reason(schema, message):
    with pytest.raises(RequestError, match=message) as refusal:
        checker_for(schema, param="guided_json")
    assert refusal.value.param == "guided_json"


@pytest.mark.parametrize(
    "schema",
    [
        chain(120, lambda link: link),
        chain(120, lambda link: closed("a", a=link)),
        nested(120),
        {"enum": [f"word {n}" for n in range(20_000)]},
        closed(**{f"key{n}": STRING for n in range(1000)}),
        closed([f"k{n}" for n in range(5000)], **{f"k{n}": True for n in range(5000)}, last=SEVEN_OPTIONAL),
        {"oneOf": [closed(["kind"], kind={"const": n}) for n in range(300)]},
        {
            "allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(24)],
            "type": "object",
        },
    ],
    ids=[
        "references",
        "objects",
        "arrays",
        "enum",
        "optional keys",
        "required keys",
        "union",
        "product of unions",
    ],
)
def test_large_schemas_within_the_limits_are_served(schema):
    checker = checker_for(schema)
    assert allows(byte_matcher(checker.grammar), checker.suffix("").text)


def test_a_schema_is_not_refused_because_a_guess_failed():
    some_key = [{"not": {"propertyNames": {"not": {"pattern": part}}}} for part in ("a1", "b2")]
    checker = checker_for({"type": "object", "allOf": some_key, "maxProperties": 1})
    assert checker.accepts('{"a1b2": 1}')


def test_a_tools_arguments_are_always_an_object():
    def tool(parameters):
        return admit_tool(Tool("f", None, parameters), "tools[0]", Limits())

    assert tool(None).accepts("{}") and not tool(None).accepts('{"a": 1}')
    assert tool({}).accepts('{"a": 1}') and not tool({}).accepts("1")
    assert tool({"required": ["a"]}).suffix("", shortest=True).text == '{"a": null}'
    with pytest.raises(RequestError, match=r"tool 'f'.*no value satisfies"):
        tool(STRING)


def test_fixed_whitespace_is_one_space_or_the_callers_pattern():
    fixed = byte_matcher(checker_for({"type": "array"}, whitespace_pattern=" ").grammar)
    assert allows(fixed, "[1, 2]") and not allows(fixed, "[1,2]") and not allows(fixed, "[ 1]")
    own = byte_matcher(checker_for({"type": "array"}, whitespace_pattern=r"\s{0,2}").grammar)
    assert allows(own, "[1,2,\n 3]") and not allows(own, "[1,   2]") and not allows(own, "[1,\xa02]")
    with pytest.raises(RequestError, match="whitespace_pattern"):
        checker_for({}, whitespace_pattern="x")


def test_required_keys_keep_their_order_unless_there_is_reason_not_to():
    few = checker_for(closed(["why", "answer"], why=STRING, answer=STRING))
    assert not grammar_allows(few, {"answer": "", "why": ""})

    many = checker_for(
        closed(["why", "answer"], why=STRING, answer=STRING, **dict.fromkeys("fedcba", INTEGER))
    )
    assert grammar_allows(many, {"a": 1, "why": "", "f": 1, "answer": "", "c": 1})
    assert not grammar_allows(many, {"answer": "", "why": ""})
    assert not grammar_allows(many, {"why": "", "a": 1})
    assert not allows(byte_matcher(many.grammar), '{"why": "", "answer": "", "a": 1, "a": 1}')

    merged = checker_for({"allOf": [{"properties": {key: INTEGER}, "required": [key]} for key in "ba"]})
    resorted = checker_for(closed(["why", "answer"], answer=INTEGER, why=INTEGER))
    assert grammar_allows(merged, {"a": 1, "z": "", "b": 1}) and not grammar_allows(merged, {"a": "", "b": 1})
    assert grammar_allows(resorted, {"why": 1, "answer": 1})


def test_optional_keys_in_alphabetical_order_may_come_anywhere():
    checker = checker_for(closed(["name"], **dict.fromkeys(["email", "name", "phone", "url"], INTEGER)))
    assert grammar_allows(checker, {"name": 1, "url": 1, "email": 1})


@pytest.mark.parametrize("others", [False, STRING])
def test_very_many_optional_keys_may_come_anywhere_and_the_validator_refuses_a_repeat(others):
    keys = {f"k{n}": STRING if n % 2 else INTEGER for n in range(200)}
    checker = checker_for(closed(["k10", "k20"], **keys) | {"additionalProperties": others})
    assert grammar_allows(checker, {"k199": "", "k10": 1, "k0": 1, "k20": 1, "k1": ""})
    assert grammar_allows(checker, {"k10": 1, "new": "", "k20": 1}) == bool(others)
    for bad in ({"k10": 1}, {"k20": 1, "k10": 1}, {"k10": 1, "k20": 1, "k0": ""}):
        assert not grammar_allows(checker, bad)
    assert not checker.exact and checker.violation('{"k0": 1, "k0"').offset == len('{"k0": 1, "')


def test_the_parser_has_no_more_to_track_for_ten_times_the_optional_keys():
    def rules(count):
        grammar = checker_for(closed(**{f"k{n}": STRING for n in range(count)})).grammar["lark_grammar"]
        return [line for line in grammar.splitlines() if line[0].islower()]

    assert rules(100) == rules(1000)


def test_no_comma_is_allowed_once_every_key_that_a_pattern_matches_is_used():
    schema = closed("ba", a=True, b=True) | {"patternProperties": {"^[ab]$": INTEGER}}
    matcher = byte_matcher(checker_for(schema).grammar)
    assert allows(matcher, '{"b": 1, "a": 1}') and not allows(matcher, '{"b": 1, "a": ""}')
    assert feed(matcher, '{"b": 1, "a": 1, ') == len('{"b": 1, "a": 1')


def test_exactly_one_of_very_many_keys():
    checker = checker_for(
        closed(**{f"k{n}": INTEGER for n in range(99)}) | {"minProperties": 1, "maxProperties": 1}
    )
    assert grammar_allows(checker, {"k7": 1})
    assert not grammar_allows(checker, {}) and not grammar_allows(checker, {"k7": 1, "k8": 1})


def test_what_is_filled_in_loads_into_the_pydantic_model():
    class Cat(BaseModel):
        kind: Literal["cat"] = "cat"
        chip: UUID4

    class Dog(BaseModel):
        kind: Literal["dog"] = "dog"
        home: IPvAnyAddress

    adapter = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")])
    checker = checker_for(adapter.json_schema())
    for prefix, pet in [('{"kind": "c', Cat), ("", Dog)]:
        assert isinstance(adapter.validate_json(prefix + checker.suffix(prefix).text), pet)
    assert not grammar_allows(checker, {"home": "::1"})


def test_many_listed_items_are_kept_unique_by_the_grammar():
    checker = checker_for(
        {"type": "array", "items": {"enum": list("abcdefgh")}, "uniqueItems": True, "minItems": 2}
    )
    assert grammar_allows(checker, list("hgfedcba"))
    assert not grammar_allows(checker, ["a", "b", "a"]) and not grammar_allows(checker, ["a"])


def test_optional_keys_leave_room_for_the_required_ones():
    checker = checker_for(
        closed("d", **dict.fromkeys("abcd", True)) | {"minProperties": 2, "maxProperties": 2}
    )
    assert checker.exact and grammar_allows(checker, {"b": 1, "d": 1})
    assert not grammar_allows(checker, {"d": 1})
    assert feed(byte_matcher(checker.grammar), '{"a": 1, "b": 1') == len('{"a": 1, "')


def test_the_normal_form_spells_out_one_type_a_node():
    schema = {"type": ["array", "null"], "items": {"allOf": [{"$ref": "#/definitions/n"}, {"maximum": 5}]}}
    assert checker_for(schema | {"definitions": {"n": INTEGER}}).normal == {
        "anyOf": [{"type": "array", "items": {"type": "integer", "maximum": 5}}, {"type": "null"}]
    }


def test_a_string_node_can_be_matched_as_raw_text():
    node = checker_for({"type": "string", "pattern": '^a["/]', "maxLength": 3}).normal
    matcher = byte_matcher({"lark_grammar": f"start: A\nA: {raw_string_terminal(node)}"})
    assert [text for text in ['a"', "a/\n", "a/bc", "b/"] if allows(matcher, text)] == ['a"', "a/\n"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_formats_grammar_agrees_with_the_validator(name):
    checker = checker_for({"type": "string", "format": name})
    assert json.loads(checker.suffix("").text) == FORMATS[name].sample
    start, rng, endings = byte_matcher(checker.grammar), random.Random(name), 0
    for _ in range(40):
        matcher, text = start.deep_copy(), ""
        while not matcher.is_accepting():
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:128]) if bias]
            byte = 34 if text and 34 in allowed and rng.random() < 0.2 else rng.choice(allowed)
            matcher.consume_token(byte)
            text += chr(byte)
        assert has_format(name, json.loads(text)) or not checker.exact, text
        endings += checker.suffix(text[: len(text) // 2]) is not None
    assert endings == 40 if checker.exact else endings > 0
