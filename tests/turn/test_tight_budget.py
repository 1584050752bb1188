"""At a tight budget the model still writes every value that it can."""

import json
from datetime import date, datetime, time

import jsonschema
import pytest
from pydantic import BaseModel, EmailStr, HttpUrl

from tests.support.meaning import meaning
from tests.support.models import smollm2
from tests.support.scripted import Script, play, tokens_of
from tests.support.turns import drive, plan_for, say, tool
from wholeturn.core.events import Closure, TextDelta

STRING = {"type": "string"}
STORY = (
    "The court heard " + " ".join(f"witness {word} and then" for word in "abcdefghijklmnopqrst") + " rose."
)
RULING = tool(
    "t", summary=STRING, verdict={"enum": ["guilty", "not guilty"]}, score={"type": "integer"}
).parameters
MEANT = {"summary": STORY, "verdict": "not guilty", "score": 7}


@pytest.fixture
def model():
    return smollm2()


def answer(model, schema, value, budget, streamed=True, **spelling):
    outcome = drive(
        plan_for(model, schema, max_tokens=budget, streamed=streamed), meaning(model, value, **spelling)
    )
    assert outcome.end.completion_tokens <= budget
    jsonschema.validate(got := json.loads(outcome.text), schema)
    return got, outcome


@pytest.mark.parametrize("spelling", [{}, {"indent": 2}])
def test_only_the_long_value_gives_way_at_every_budget(model, spelling):
    least, full = plan_for(model, RULING).needed_tokens, len(tokens_of(model, json.dumps(MEANT)))
    for budget in range(least + 8, full):
        got, outcome = answer(model, RULING, MEANT, budget, **spelling)
        assert got | {"summary": ""} == MEANT | {"summary": ""} and STORY.startswith(got["summary"]), budget
        assert (outcome.end.reason, outcome.end.closure) == (
            "length",
            Closure("max_tokens", cut=("/summary",)),
        )
        assert outcome.end.completion_tokens > budget - 12
        assert answer(model, RULING, MEANT, budget, streamed=False, **spelling)[1].whole == outcome.whole


def test_every_budget_down_to_the_shortest_is_valid_and_names_its_filler(model):
    least = plan_for(model, RULING).needed_tokens
    for budget in range(least, least + 8):
        got, outcome = answer(model, RULING, MEANT, budget)
        named = outcome.end.closure.cut + outcome.end.closure.filled
        assert all(got[key] == MEANT[key] or f"/{key}" in named or "" in named for key in MEANT), budget


def test_a_short_string_after_the_long_one_stays_whole(model):
    schema = tool("t", summary=STRING, judge=STRING, fine={"type": "number"}).parameters
    meant = {"summary": STORY, "judge": "Lady Justice Okafor", "fine": 1250.5}
    full = len(tokens_of(model, json.dumps(meant)))
    for budget in range(full - 40, full):
        assert answer(model, schema, meant, budget)[0] | {"summary": STORY} == meant, budget


def test_a_list_ends_with_a_whole_item_and_no_number_is_cut(model):
    item = tool("t", id={"type": "integer"}, on={"type": "string", "format": "date"}).parameters
    schema = tool("t", rows={"type": "array", "items": item}, total={"type": "integer"}).parameters
    rows = [{"id": 1000 + n, "on": f"2024-05-{10 + n}"} for n in range(12)]
    for budget in range(50, 110):
        got, outcome = answer(model, schema, {"rows": rows, "total": 4321}, budget)
        assert got == {"rows": rows[: len(got["rows"])], "total": 4321} and got["rows"], budget
        assert (outcome.end.closure.cut, outcome.end.closure.filled) == (("/rows",), ())


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("indent", [2, 8, "\t"])
def test_an_answer_that_fits_without_its_indentation_is_whole(model, indent, streamed):
    meant = {"rows": [{"id": n, "tags": ["red oak", "fir"]} for n in range(8)], "done": True}
    budget = len(tokens_of(model, json.dumps(meant)))
    got, outcome = answer(model, {"type": "object"}, meant, budget, streamed, indent=indent)
    assert (got, outcome.end.reason, outcome.end.closure) == (meant, "stop", None)


@pytest.mark.parametrize(
    ("text", "budgets"),
    [
        ('{ "a": [ 1, 2, 3, 4 ], "b": "the glacier moved slowly" }', range(16, 32)),
        (json.dumps({"rows": [{"id": n} for n in range(110)]}, indent=2), [600, 800, 1024]),
    ],
    ids=["spaced", "indented"],
)
def test_a_stream_loses_no_more_than_a_whole_response(model, text, budgets):
    meant = json.loads(text)
    tight = meaning(model, meant)

    def source(job):
        return tight(job) if job.generated else play(Script(text), model, job)

    for budget in budgets:
        plans = (plan_for(model, {"type": "object"}, max_tokens=budget, streamed=s) for s in (True, False))
        stream, whole = (drive(plan, source) for plan in plans)
        assert (json.loads(stream.text), stream.end) == (json.loads(whole.text), whole.end), budget
        if budget > len(tokens_of(model, json.dumps(meant))):
            assert (json.loads(stream.text), stream.end.closure) == (meant, None), budget


@pytest.mark.parametrize("order", [1, -1])
def test_a_union_of_nested_objects_is_costed_by_the_branch_of_its_filler(model, order):
    branches = [
        tool("t", file=tool("t", path=STRING).parameters).parameters,
        tool("t", web=tool("t", url=STRING).parameters).parameters,
    ]
    schema = tool("t", note=STRING, link={"anyOf": branches[::order]}).parameters
    meant = {"note": STORY, "link": {"file": {"path": "a"}}}
    assert answer(model, schema, meant, 400)[0] == meant
    assert answer(model, schema, meant, 60)[0]["link"] == meant["link"]


def test_indented_json_streams_when_the_budget_is_ample(model):
    meant = {"rows": list(range(40))}
    _, outcome = answer(model, {"type": "object"}, meant, 4096, indent=2)
    assert outcome.text == json.dumps(meant, indent=2)
    assert sum(isinstance(event, TextDelta) for event in outcome.events) > 10


def test_a_model_that_loves_blanks_still_answers(model):
    blanks = tokens_of(model, "\n") + tokens_of(model, " ")
    later = meaning(model, {"open": True, "sheep": 3})

    def source(job):
        return (
            later(job)
            if job.rules.excluded and job.rules.banned
            else iter([*tokens_of(model, "{")[len(job.generated) :], *blanks[1:] * 30])
        )

    outcome = drive(
        plan_for(
            model, tool("t", open={"type": "boolean"}, sheep={"type": "integer"}).parameters, max_tokens=20
        ),
        source,
    )
    assert (json.loads(outcome.text), outcome.end.closure) == ({"open": True, "sheep": 3}, None)


def test_a_call_that_is_accepted_cut_keeps_the_models_later_arguments(model):
    plan = plan_for(
        model,
        tools=(tool("rule", **RULING["properties"]),),
        tool_choice="required",
        max_tokens=60,
        on_limit="accept",
    )
    outcome = drive(
        plan, meaning(model, MEANT, '<tool_call>[{"name": "rule", "arguments": ', "}]</tool_call>")
    )
    assert outcome.calls[0][1] | {"summary": STORY} == MEANT
    assert (outcome.end.reason, outcome.end.closure) == (
        "tool_calls",
        Closure("max_tokens", cut=("/summary",)),
    )


class Contact(BaseModel):
    mail: EmailStr
    site: HttpUrl
    born: date
    seen: datetime
    wakes: time


def test_filler_and_cut_values_load_into_pydantics_strict_types(model):
    schema = Contact.model_json_schema()
    text = json.dumps(
        {
            "mail": "ada.lovelace@mail.example.org",
            "site": "https://www.example.org:8080/a?b=c",
            "born": "1815-12-10",
            "seen": "2024-02-29T23:59:59.25+01:00",
            "wakes": "06:30:00Z",
        }
    )
    checker = plan_for(model, schema).compiled.answer.content
    for end in range(len(text)):
        for shortest in (True, False):
            Contact.model_validate_json(text[:end] + checker.suffix(text[:end], shortest=shortest).text)
    least = plan_for(model, schema).needed_tokens
    for budget in range(least, least + 30, 3):
        Contact.model_validate_json(say(plan_for(model, schema, max_tokens=budget), Script(text)).text)


def test_required_keys_that_no_property_lists_are_all_written_with_one_steer_each():
    keys = [f"key{number}" for number in range(67)]
    plan = plan_for(
        smollm2(), {"type": "object", "required": keys, "additionalProperties": {"type": "integer"}}
    )

    def source(job):
        """It closes the object too early, and again after each value."""
        text = " 1}" if job.generated else json.dumps(dict.fromkeys(keys[:64], 1))
        return [*plan.model.vocabulary.encode(text), plan.model.end_ids[0]]

    outcome = drive(plan, source)
    assert (json.loads(outcome.text), outcome.end.closure) == (dict.fromkeys(keys, 1), None)
    assert outcome.turn.resumes == {"key": 3}
