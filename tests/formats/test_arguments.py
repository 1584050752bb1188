"""Arguments that are not spelled as JSON, and markup as live models write it."""

import json

import pytest

from tests.support.models import stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import plan_for, replay, say, tool
from wholeturn.core.request import Tool, ToolCall
from wholeturn.formats.layout import Layout

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
LOOK = (tool("look", place=STRING),)
OSLO = [("look", {"place": "Oslo"})]


def holding(**properties):
    return tool("", **properties).parameters


def either(*schemas):
    return {"anyOf": list(schemas)}


NODE = {"properties": {"v": STRING, "kids": {"type": "array", "items": {"$ref": "#/$defs/N"}}}}
CASES = {
    "list beside a short string": (
        holding(a=either(STRING | {"maxLength": 5}, {"type": "array", "items": STRING})),
        {"a": ["hello there", "b"]},
    ),
    "object beside a pattern": (
        holding(a=either(STRING | {"pattern": "x"}, holding(b=INTEGER))),
        {"a": {"b": 1}},
    ),
    "null beside a long string": (
        holding(a=either(STRING | {"minLength": 30}, {"type": "null"})),
        {"a": None},
    ),
    "string that begins like a list": (holding(a={"type": ["string", "array"]}), {"a": "[note] hi"}),
    "type set by a discriminator": (
        either(holding(by={"const": "number"}, id=INTEGER), holding(by={"const": "name"}, id=STRING)),
        {"by": "name", "id": "123"},
    ),
    "type set by a pattern of keys": (
        {"patternProperties": {"^s_": STRING, "^n_": INTEGER}, "additionalProperties": False},
        {"s_a": "1", "n_a": 1},
    ),
    "free keys": ({"additionalProperties": STRING}, {"src/read me.md": "x", "Größe": "1"}),
    "odd keys and constants": (
        holding(**{"名前": {"enum": ["", "🦩"]}, 'a "b"': {"enum": ["x\n", 'y"\\']}}),
        {'a "b"': "x\n", "名前": ""},
    ),
    "recursion": (
        holding(t={"$ref": "#/$defs/N"}) | {"$defs": {"N": NODE}},
        {"t": {"v": "1,}])", "kids": [{"v": "it's"}, {"kids": []}]}},
    ),
}


def calling(model, name, arguments):
    call = ToolCall("", name, json.dumps(arguments, ensure_ascii=False))
    return Layout(model.layout.format, {}).spell_calls([call])


def replay_text(model, text, **options):
    plan = plan_for(model, start="closed", **options)
    return replay(plan, [*tokens_of(model, text), model.end_ids[0]])


@pytest.mark.parametrize("family", ["glm47", "qwen3_xml", "deepseek_v4", "gemma4", "pythonic"])
@pytest.mark.parametrize("case", CASES)
def test_valid_arguments_come_back_as_they_were_written(family, case):
    model, (schema, arguments) = stand_in(family), CASES[case]
    outcome = replay_text(model, calling(model, "f", arguments), tools=(Tool("f", None, schema),))
    assert (json.dumps(outcome.calls), outcome.turn.resumes) == (json.dumps([("f", arguments)]), {})


@pytest.mark.parametrize("family", ["glm47", "qwen3_xml", "gemma4", "pythonic"])
def test_a_value_that_only_the_validator_refuses_is_chosen_again(family):
    model = stand_in(family)
    tags = {"uniqueItems": True, "minItems": 2}  # too few to leave a repeated one out
    tools = (tool("tag", name=STRING | {"not": {"pattern": "^(.)\\1"}}, tags=tags),)
    first, second = ({"tags": ["oak", last], "name": "elm"} for last in ("oak", "fir"))
    script = Script(calling(model, "tag", first), then=Script(calling(model, "tag", second)))
    outcome = say(plan_for(model, tools=tools, start="closed"), script)
    assert (outcome.calls, outcome.end.closure) == ([("tag", second)], None)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "look", "arguments": {"place": "Oslo"}}\n</tool_call>\n'),
        (
            "qwen3_xml",
            "<tool_call>\n<function=look>\n<parameter=place>\nOslo</parameter>\n</function>\n</tool_call>",
        ),
        ("llama3_json", '{"name":"look","parameters":{"place": "Oslo"}}'),
        ("llama3_json", '{ "name": "look", "parameters": {"place": "Oslo"}}'),
        ("llama3_json", '<|python_tag|>{\n  "name": "look",\n  "parameters": {\n    "place": "Oslo"\n  }\n}'),
    ],
)
def test_a_call_that_strays_from_the_template_in_its_whitespace_is_a_call(family, text):
    outcome = replay_text(stand_in(family), text, tools=LOOK)
    assert (outcome.text, outcome.calls, outcome.end.reason) == ("", OSLO, "tool_calls")


def test_under_none_a_call_marker_cannot_be_spelled_out_either():
    model = stand_in("glm47")
    plan = plan_for(model, tools=LOOK, tool_choice="none", start="closed")
    assert "<tool_call>" not in replay(plan, model.vocabulary.encode("<tool_call>look")).text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3_json", "glm47"])
def test_an_agent_may_offer_500_tools(family):
    def offered(n):
        rows = {"type": "array", "items": holding(**{f"cell{n}": STRING})}
        extras = {"owner": STRING, "rows": rows, "most": INTEGER | {"maximum": n}, "dry": {"type": "boolean"}}
        return tool(f"tool{n}", [f"key{n}"], **{f"key{n}": STRING}, **extras)

    model, tools = stand_in(family), tuple(map(offered, range(500)))
    outcome = replay_text(model, calling(model, "tool499", {"key499": "12"}), tools=tools)
    assert outcome.calls == [("tool499", {"key499": "12"})]


@pytest.mark.slow
def test_tools_that_the_grammar_has_no_room_for_are_held_to_their_schemas_by_the_validator():
    def offered(n):
        return tool(f"tool{n}", [], **{f"key{n}_{k}": INTEGER | {"maximum": n * 16 + k} for k in range(16)})

    model, tools = stand_in("glm47"), tuple(map(offered, range(500)))
    right, wrong = (calling(model, "tool499", {"key499_0": value}) for value in (7, 99999))
    outcome = say(plan_for(model, tools=tools, start="closed"), Script(wrong, then=Script(right)))
    assert (outcome.calls, outcome.turn.resumes) == ([("tool499", {"key499_0": 7})], {"rewind": 1})
