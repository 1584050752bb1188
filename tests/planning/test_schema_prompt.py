"""The model is shown its schema, shortened if that is long."""

import json

import pytest

from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, Constraint, Message, Request
from wholeturn.planning.schema_prompt import add_schema_to_prompt


def shown(schema):
    request = Request("r", Chat((Message("user", "Hi"),)), constraint=Constraint("json", schema))
    text = add_schema_to_prompt(request, Policy()).prompt.messages[0].content.partition("\n")[2]
    assert len(text) <= 16_000
    return json.loads(text)


def holding(count, each):
    return {"type": "object", "properties": {f"key{n}": each for n in range(count)}, "required": ["key0"]}


def test_a_short_schema_is_shown_as_it_is():
    schema = holding(3, {"type": "string", "title": "T", "description": "word " * 100})
    assert shown(schema) == schema


@pytest.mark.parametrize(
    "each",
    [
        {"type": "integer", "maximum": 5, "description": "word " * 400},
        {"type": "integer", "maximum": 5, "enum": list(range(-3000, 5))},
        {"maximum": 5, **holding(30, holding(30, {"type": "string"}))},
    ],
    ids=["descriptions", "enums", "depth"],
)
def test_a_long_schema_keeps_its_keys_and_their_rules(each):
    outline = shown(holding(40, each))
    assert [inner["maximum"] for inner in outline["properties"].values()] == [5] * 40
    assert outline["required"] == ["key0"]


def test_of_very_many_keys_the_first_are_shown():
    assert "key300" in shown(holding(50_000, {"type": "string"}))["properties"]


def test_the_mark_of_a_quotation_is_not_shown():
    assert shown(holding(2, {"type": "string", "x-quote": True})) == holding(2, {"type": "string"})
