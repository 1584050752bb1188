"""A value that does not fit, and has one reading, arrives in that reading with no new job."""

import json

import pytest

from tests.support.models import smollm2, stand_in
from tests.support.scripted import Script
from tests.support.turns import plan_for, say, tool
from wholeturn.core.events import ArgumentsDelta, Failed
from wholeturn.core.policy import Policy
from wholeturn.formats.catalog import families

STRING, INTEGER, NUMBER = ({"type": kind} for kind in ("string", "integer", "number"))
DATE, MOMENT = ({"type": "string", "format": name} for name in ("date", "date-time"))
LEVEL = {"enum": ["low", "high", "in_progress"]}


def pattern(regex):
    return {"type": "string", "pattern": regex}


def record(required=None, /, **properties):
    return tool("", required, **properties).parameters


@pytest.mark.parametrize(
    ("schema", "written", "read"),
    [
        (LEVEL, '"HIGH"', "high"),
        (LEVEL, '" In Progress"', "in_progress"),
        (INTEGER, '"forty-one"', 41),
        (INTEGER, "1_000_000", 1000000),
        (DATE, '"21 July 2024"', "2024-07-21"),
        (DATE, '"15. März 2024"', "2024-03-15"),
        (DATE, '"3 de agosto de 2021"', "2021-08-03"),
        (DATE, '"9th of May 2022"', "2022-05-09"),
        (DATE, '"Monday, March 3, 2025"', "2025-03-03"),
        (DATE, '"19/08/2025"', "2025-08-19"),
        (DATE, '"12/25/2024"', "2024-12-25"),
        (DATE, '"05.05.2025"', "2025-05-05"),
        (DATE, '"2025/3/4"', "2025-03-04"),
        (DATE, "20250304", "2025-03-04"),
        (DATE, "2025-03-04", "2025-03-04"),
        (MOMENT, '"3 March 2025 2:30 pm UTC"', "2025-03-03T14:30:00Z"),
        (MOMENT, '"2025-03-03 14:00 GMT+2"', "2025-03-03T14:00:00+02:00"),
        (pattern(r"^\d\d:\d\d$"), '"3pm"', "15:00"),
        (pattern(r"^\d{10}$"), '"(415) 555-0134"', "4155550134"),
        (pattern(r"^\d{10}$"), '"303.555.0171"', "3035550171"),
        (pattern(r"^\(\d{3}\) \d{3}-\d{4}$"), '"415 555 0134"', "(415) 555-0134"),
        (pattern(r"^ORD-\d{6}$"), '"ord 482913"', "ORD-482913"),
        (pattern(r"^ORD-\d{6}$"), "482913", "ORD-482913"),
        (pattern(r"^[A-Z]{3}$"), '"eur"', "EUR"),
        (INTEGER, '"12"', 12),
        (INTEGER, "1,200", 1200),
        (INTEGER, "007", 7),
        (INTEGER, '"415-555-0134"', 4155550134),
        (NUMBER, "1,234,567.50", 1234567.5),
        (NUMBER, '"1.200,50"', 1200.5),
        (NUMBER, '"-12,5"', -12.5),
        (NUMBER, '"1 200"', 1200),
        (STRING, "12.50", "12.50"),
        (STRING, "01234", "01234"),
        (STRING, "12 Main St", "12 Main St"),
        ({"type": "boolean"}, '"Yes"', True),
        ({"type": ["integer", "null"]}, '"N/A"', None),
        (True, "1,200", 1200),
        (INTEGER, '"２５０"', 250),
        (DATE, '"2024年7月21日"', "2024-07-21"),
        ({"enum": ["eur", "gbp"]}, '"£"', "gbp"),
        (pattern(r"^[A-Z]{3}$"), '"yen"', "JPY"),
    ],
)
def test_a_value_with_one_reading_arrives_in_it(schema, written, read):
    plan = plan_for(smollm2(), record(v=schema, after=STRING))
    outcome = say(plan, f'{{"v": {written}, "after": "x"}}')
    assert repr(json.loads(outcome.text)) == repr({"v": read, "after": "x"})
    assert (outcome.turn.resumes, outcome.end.closure, outcome.end.overruled) == ({}, None, ())
    assert [each.pointer for each in outcome.end.corrections] == ["/v"]


@pytest.mark.parametrize(
    ("schema", "written", "says"),
    [
        (DATE, '"03/04/2025"', ""),
        (DATE, '"21 July"', ""),
        (DATE, '"21/07/24"', ""),
        (DATE, '"2025-02-30"', ""),
        (DATE, '"May 3-5 2025"', ""),
        (MOMENT, '"2025-03-03T14:00:00"', ""),
        (MOMENT, '"2025-03-03 14:00 CST"', ""),
        (MOMENT, '"2025-03-03"', ""),
        (pattern(r"^\d{8}$"), '"21.07.2024"', ""),
        (pattern(r"^\d{4}$"), '"12.50"', ""),
        (pattern(r"^\d\d\.\d\d$"), '"1250"', ""),
        ({"enum": ["mW", "MW"]}, '"mw"', ""),
        ({"enum": ["12", "A"]}, '"1-2"', ""),
        ({"type": "string", "maxLength": 7}, '"New York"', ""),
        (INTEGER, '"12-15"', ""),
        (INTEGER, "1/2", ""),
        (INTEGER, '"50000-60000"', ""),
        (INTEGER, '"192.168.1.1"', ""),
        (pattern(r"^\d+$"), '"1/2"', ""),
        (pattern(r"^\d{4}$"), '"12-15"', ""),
        ({"type": "string", "format": "time"}, '"9:00-10:30"', ""),
        (INTEGER, "12.50", ""),
        (INTEGER, '"2 hours"', ""),
        (NUMBER, "1.5M", ""),
        (NUMBER, '"1,200"', "It weighs 1,200 kg and costs 12,50."),
    ],
)
def test_a_value_with_two_readings_or_none_is_asked_for_again(schema, written, says):
    outcome = say(plan_for(smollm2(), record(v=schema), says=says), f'{{"v": {written}}}')
    assert outcome.turn.resumes["ask"] == 1


@pytest.mark.parametrize(
    ("written", "left"),
    [
        ('{"name": "Ada", "age": null, "city": null}', '{"name": "Ada"}'),
        ('{"age": null, "city": null, "name": "Ada"}', '{"name": "Ada"}'),
        ('{"age": "unknown", "name": "Ada", "tags": null}', '{"name": "Ada"}'),
        ('{\n  "age": null,\n  "name": "Ada",\n  "city": null\n}', '{\n  "name": "Ada"\n}'),
        ('{"name": "Ada", "inner": {"n": null}, "age": 3}', '{"name": "Ada", "inner": {}, "age": 3}'),
    ],
)
@pytest.mark.parametrize("group", [1, 5])
def test_null_for_an_optional_key_leaves_it_out(written, left, group):
    optional = {"age": INTEGER, "city": STRING, "tags": {"type": "array"}, "inner": record([], n=INTEGER)}
    outcome = say(plan_for(smollm2(), record(["name"], name=STRING, **optional)), written, group)
    assert json.loads(outcome.text) == json.loads(left)
    assert (outcome.turn.resumes, outcome.end.overruled) == ({}, ())
    assert {each.action for each in outcome.end.corrections} == {"omitted"}


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (r"\d+-\w+", r"\d+-\w+"),
        (r"D:\Music", r"D:\Music"),
        (r"C:\new\temp\Music\best", r"C:\new\temp\Music\best"),
        (r"C:\users\Ada", r"C:\users\Ada"),
        (r"\bid\d\b", r"\bid\d\b"),
        (r"Use this:\n\d+ and \\d", "Use this:\n\\d+ and \\d"),
        (r"a\tb\n", "a\tb\n"),
        ("all:\n\tcc a.c\r\n" * 40, "all:\n\tcc a.c\r\n" * 40),
    ],
)
def test_a_string_keeps_its_stray_backslashes_and_real_line_breaks(written, read):
    outcome = say(plan_for(smollm2(), record(v=STRING)), f'{{"v": "{written}"}}')
    assert (json.loads(outcome.text), outcome.turn.resumes) == ({"v": read}, {})


@pytest.mark.parametrize(
    ("schema", "written", "read"),
    [(DATE, '"21 July 2024"', "2024-07-21"), (INTEGER, "007", 7), (STRING, "7", "7")],
)
def test_an_answer_that_is_one_scalar_is_read_too(schema, written, read):
    assert json.loads(say(plan_for(smollm2(), schema), written).text) == read


FAMILIES = ["hermes", "mistral_v13", "llama3_json", "glm47", "qwen3_xml", "deepseek_v4", "gemma4", "pythonic"]


def call_text(plan, arguments):
    layout = type(plan.layout)(plan.layout.format, {})
    written = layout.encoding.write(json.dumps(arguments))
    return (
        layout.calls_open.spell()
        + layout.head.spell(name="f")
        + written
        + (layout.tail + layout.calls_close).spell()
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("stream_arguments", [False, True])
def test_arguments_are_read_in_every_encoding(family, stream_arguments):
    days = {"type": "array", "items": DATE}
    offered = tool("f", ["day", "n"], age=INTEGER, day=DATE, level=LEVEL, n=INTEGER, days=days, view=LEVEL)
    policy = Policy(stream_arguments=stream_arguments)
    plan = plan_for(stand_in(family), tools=(offered,), start="closed", policy=policy)
    meant = {
        "age": None,
        "day": "21 July 2024",
        "level": "High",
        "n": "1,200",
        "days": ["1 May 2020"],
        "view": None,
    }
    outcome = say(plan, call_text(plan, meant))
    read = {"day": "2024-07-21", "level": "high", "n": 1200, "days": ["2020-05-01"]}
    assert (outcome.calls, outcome.turn.resumes) == ([("f", read)], {})
    deltas = "".join(event.text for event in outcome.events if isinstance(event, ArgumentsDelta))
    assert json.loads(deltas) == read if stream_arguments else not deltas


def test_readings_outlast_a_steer_and_every_budget_ends_valid():
    plan_schema = record(["a", "day", "b"], age=INTEGER, a=STRING, day=DATE, n=INTEGER, b=STRING)
    written = (
        '{\n  "age": null,\n  "a": "x\\d\ny",\n  "day": "21 July 2024",\n  "n": 1,200,\n  "b": "the end"\n}'
    )
    whole = {"a": "x\\d\ny", "day": "2024-07-21", "n": 1200, "b": "the end"}
    for budget in range(26, 70):
        outcomes = [
            say(plan_for(smollm2(), plan_schema, max_tokens=budget, streamed=s), written) for s in (0, 1)
        ]
        assert not isinstance(outcomes[0].end, Failed), budget
        value, end = json.loads(outcomes[0].text), outcomes[0].end
        assert (json.loads(outcomes[1].text), outcomes[1].end.closure) == (value, end.closure)
        assert end.completion_tokens <= budget and (end.closure or value == whole), budget
    assert value == whole


def test_a_comma_after_the_last_number_groups_its_digits_only_if_the_conversation_does():
    def total(says):
        plan = plan_for(smollm2(), record(total=NUMBER), says=says)
        return json.loads(say(plan, Script('{"total": 12,000}', then=Script('{"total": 12}'))).text)["total"]

    assert (total("It comes to 12,000."), total("It comes to 12, for 3 of them.")) == (12000, 12)


@pytest.mark.parametrize("groups", [",2000000000000" * 6, ",200" * 6])
def test_digits_that_a_mask_draws_out_after_a_stray_comma_cost_no_question(groups):
    plan = plan_for(smollm2(), record(n=INTEGER), max_tokens=40)
    outcome = say(plan, Script(f'{{"n": 2{groups}}}', then=Script('{"n": 2}')))
    assert (outcome.text, outcome.end.closure, outcome.turn.resumes) == ('{"n": 2}', None, {"number": 1})


def test_a_whole_number_loses_its_point_only_where_the_draft_takes_none():
    schema = record(n=INTEGER)
    old = schema | {"$schema": "http://json-schema.org/draft-04/schema#"}
    assert [say(plan_for(smollm2(), each), '{"n": 12.0}').text for each in (schema, old)] == [
        '{"n": 12.0}',
        '{"n": 12}',
    ]


@pytest.mark.parametrize("family", sorted(families()))
def test_stray_backslashes_line_breaks_and_null_are_read_in_every_family(family):
    plan = plan_for(
        stand_in(family), tools=(tool("f", ["a", "b"], a=STRING, b=STRING, n=INTEGER),), start="closed"
    )
    text = call_text(plan, {"a": r"D:\Music\d+", "n": None, "b": "all:\n\tcc"})
    text = text.replace("\\\\", "\\").replace("\\n\\t", "\n\t")
    outcome = say(plan, text)
    assert (outcome.calls, outcome.turn.resumes) == ([("f", {"a": r"D:\Music\d+", "b": "all:\n\tcc"})], {})
