"""The model is told once why a value does not fit. A fact may be respelt, and is never replaced."""

import json
import random

import jsonschema
import pytest

from tests.support.fuzz import SCALE
from tests.support.models import smollm2, stand_in
from tests.support.scripted import Script, play
from tests.support.turns import TOLD_TOKENS, drive, plan_for, say, tool
from tests.support.walks import random_source
from tests.turn.test_readings import (
    DATE,
    FAMILIES,
    INTEGER,
    MOMENT,
    NUMBER,
    STRING,
    call_text,
    pattern,
    record,
)
from wholeturn.core.errors import ValueConflict
from wholeturn.core.events import CallBegun, Failed, Finished, WithheldCall
from wholeturn.core.insight import Correction, Source
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Extras, Policy

UP_TO_100 = {"type": "integer", "minimum": 1, "maximum": 100}
ORDER = pattern(r"^ORD-\d{6}$")
CURRENCY, MOOD = {"enum": ["EUR", "USD", "GBP"]}, {"enum": ["positive", "negative"]}
QUOTE = {"type": "string", "x-quote": True}
FORCE = Policy(on_conflict="force")
DECLINED = object()


def tries(*texts):
    """What the model writes in each job. It keeps to the last."""
    return Script(texts[0], then=tries(*texts[1:]) if texts[1:] else None)


def answer(schema, says, *values, **options):
    plan = plan_for(smollm2(), record(before=STRING, v=schema, after=STRING), says=says, **options)
    return say(plan, tries(*(json.dumps({"before": "a", "v": value, "after": "z"}) for value in values)))


@pytest.mark.parametrize(
    ("schema", "says", "first", "second", "delivered"),
    [
        (UP_TO_100, "Send 250 euros to Bob.", 250, 100, DECLINED),
        (UP_TO_100, "Send 250 euros, and mind the limit of 100.", 250, 100, DECLINED),
        (UP_TO_100, "Send €1,000.00 now", 1000, 100, DECLINED),
        (UP_TO_100, "Metformin 1000mg", "1000 mg", 100, DECLINED),
        (UP_TO_100, "Metformin 1000 mg", "1000 mg Metformin 1000 mg", 100, DECLINED),
        (CURRENCY, "Total due: CHF 2450", "CHF 2450", "EUR", DECLINED),
        (DATE, "Due on 3 March 2025.", "it is due on the day 3 March 2025", "2025-01-01", DECLINED),
        (UP_TO_100, "Send 12.50 euros", 12.5, 12, DECLINED),
        (UP_TO_100, "bolts,250,0.40", 250, 25, DECLINED),
        (UP_TO_100, "Send a couple of hundred euros", 200, 200, DECLINED),
        (UP_TO_100, "Send two hundred and fifty euros", 250, 100, DECLINED),
        (UP_TO_100, "Send Two Hundred euros", "Two Hundred", 100, DECLINED),
        (UP_TO_100, "Send a thousand euros", 1000, 100, DECLINED),
        (UP_TO_100, "Send $2.5k", 2500, 25, DECLINED),
        (UP_TO_100, "Send 2 million euros", 2000000, 2, DECLINED),
        (INTEGER, "It cost 1.5 million.", 1.5, 15000, DECLINED),
        (ORDER, "Delete order ORD-77123456.", "ORD-77123456", "ORD-771234", DECLINED),
        (ORDER, "Where is ORD-1234567?", "order_1234567", "ORD-123456", DECLINED),
        (ORDER, "Delete order 4821.", "ORD-4821", "ORD-004821", DECLINED),
        (pattern(r"^\d{10}$"), "Call +44 (20) 7946 0958", "+442079460958", "2079460958", DECLINED),
        (CURRENCY, "Total due: CHF 2450", "CHF", "EUR", DECLINED),
        (CURRENCY, "Total due: ¥8000", "JPY", "JPY", DECLINED),
        ({"enum": ["Ann", "Bob"]}, "Send 20 euros to Dave.", "Dave", "Bob", DECLINED),
        ({"enum": ["red", "green"]}, "Paint it blue.", "blue", "blue", DECLINED),
        ({"enum": [250, 500]}, "Metformin 1000 mg", 1000, 500, DECLINED),
        (pattern(r"^\d+\.\d\d$"), "It costs 1250 euros.", "1250", "12.50", DECLINED),
        ({"const": "EUR"}, "900 SEK", "SEK", "EUR", DECLINED),
        ({"type": "string", "maxLength": 5}, "I am Alexandria.", "Alexandria", "Alex", DECLINED),
        ({"type": "string", "format": "email"}, "Mail ada@home@", "ada@home@", "ada@home.com", DECLINED),
        (DATE, "Due on 30 February 2025.", "30 February 2025", "2025-02-28", DECLINED),
        (DATE, "Due on 03/04/2025.", "03/04/2025", "2025-03-05", DECLINED),
        (DATE, "Due on 03/04/2025.", "03/04/2025", "03/04/2025", DECLINED),
        (MOMENT, "At 2025-03-03 14:00", "2025-03-03 14:00", "2025-03-03T13:00:00Z", DECLINED),
        (INTEGER, "Her name is Ada.", None, None, DECLINED),
        (MOMENT, "On 3 March 2025 at 14:00 CET", "2025-03-03T14:00:00", "2025-03-03T14:00:00Z", DECLINED),
        (MOMENT, "On 3 March 2025 at 2 p.m. EST", "2025-03-03T14:00:00", "2025-03-03T14:00:00Z", DECLINED),
        (MOMENT, "On 3 March 2025 at 2:30pm", "2025-03-03 2:30", "2025-03-03T02:30:00Z", DECLINED),
        ({"type": "string", "minLength": 4}, "Username: bo", "bo", "bo3d", DECLINED),
        ({"enum": ["A+", "AB+"]}, "Blood type: AB-", "AB-", "A+", DECLINED),
        ({"enum": ["A+", "AB+"]}, "Blood type: AB-", "AB-", "AB+", DECLINED),
        ({"enum": ["mg", "g"]}, "Give 5 ml daily.", "ml", "mg", DECLINED),
        ({"enum": ["km", "m"]}, "How far is it in miles?", "miles", "m", DECLINED),
        ({"enum": ["kg", "lb"]}, "He weighs 12 stone.", "stone", "kg", DECLINED),
        (pattern("^/tmp/"), "Delete /etc now.", "/etc", "/tmp/", DECLINED),
        ({"enum": ["open", "paid"]}, "Invoice 7, v: cancelled", "cancelled", "paid", DECLINED),
        (pattern(r"^\d\d:\d\d$"), "Open 10:30 11:45", "10:30 11:45", "10:30 11:45", DECLINED),
        (DATE, "Due 1.5 March 2025", "1.5 March 2025", "2025-03-01", DECLINED),
        ({"enum": ["C", "C#"]}, "It is written in C++.", "C++", "C#", DECLINED),
        # The same fact, in the schema's form.
        (DATE, "Due on 03/04/2025.", "03/04/2025", "2025-04-03", "2025-04-03"),
        (DATE, "Due on 3 March.", "3 March", "2025-03-03", "2025-03-03"),
        (DATE, "Termin: 3 marca 2025", "3 marca 2025", "2025-03-03", "2025-03-03"),
        (MOMENT, "At 2025-03-03 14:00", "2025-03-03 14:00", "2025-03-03T14:00:00Z", "2025-03-03T14:00:00Z"),
        (MOMENT, "On 3 March 2025, 14:00 CET", "2025-03-03 14:00", *["2025-03-03T14:00:00+01:00"] * 2),
        (MOMENT, "On 3 March 2025 at 2:30pm", "2025-03-03 2:30", *["2025-03-03T14:30:00Z"] * 2),
        ({"enum": ["kg", "lb"]}, "He weighs 170 pounds.", "pounds", "lb", "lb"),
        ({"enum": ["ml", "l"]}, "Give 5 millilitres.", "millilitres", "ml", "ml"),
        ({"enum": ["S", "M", "L"]}, "I want a big one.", "big", "L", "L"),
        ({"enum": ["open", "canceled"]}, "Invoice 7, v: cancelled", "cancelled", "canceled", "canceled"),
        ({"enum": ["de", "fr"]}, "v: German", "German", "de", "de"),
        (ORDER, "Delete order #482913.", "#482913", "ORD-482913", "ORD-482913"),
        (DATE, "Invoice K-1 of 3 March 2025", "K-1", "2025-03-03", "2025-03-03"),
        (INTEGER, "12 bolts at 0.40 each", "12 bolts at 0.40 each", 12, 12),
        (CURRENCY, "Total due: EUR 2450", "EUR 2450", "EUR", "EUR"),
        (DATE, "Due on 3 March 2025.", "it is due on the day 3 March 2025", "2025-03-03", "2025-03-03"),
        (pattern(r"^\d+\.\d\d$"), "It costs 12.5 euros.", "12.5", "12.50", "12.50"),
        (INTEGER, "It takes 2 hours.", "2 hours", 120, 120),
        (INTEGER, "Send 25 euros.", "25 euros", "25 euros", 25),
        (INTEGER, "It cost 1.5 million.", 1.5, 1500000, 1500000),
        (INTEGER, "It takes two hours.", "two hours", 120, 120),
        ({"type": "number", "maximum": 1}, "A rate of 85%.", 85, 0.85, 0.85),
        (pattern("^[A-Z]{2}$"), "I live in California.", "California", "CA", "CA"),
        # The model's own choice.
        (CURRENCY, "Total due: 30 bucks", "bucks", "USD", "USD"),
        (MOOD, "What a wonderful film!", "wonderful", "positive", "positive"),
        ({"enum": ["Good", "Bad"]}, "Wonderful film!", "Wonderful", "Good", "Good"),
        (UP_TO_100, "Rate this film.", 250, 80, 80),
        (INTEGER, "Give one example.", "The hours for course 1", 3, 3),
        (UP_TO_100, "In row 0 we found this. " + "Much later. " * 40, 0, 1, 1),
        ({"type": "integer", "minimum": 2}, "That is one way. " + "Much later. " * 40, 1, 2, 2),
        (
            {"type": "string", "minLength": 12},
            "Write of a glacier.",
            "glacier",
            "A glacier moved.",
            "A glacier moved.",
        ),
    ],
)
def test_a_second_try_stands_unless_it_replaces_a_fact(schema, says, first, second, delivered):
    outcome = answer(schema, says, first, second)
    assert outcome.turn.resumes == {"ask": 1}
    if delivered is DECLINED:
        error = outcome.end.error
        assert (type(error), error.status, error.pointer, error.meant) == (ValueConflict, 422, "/v", first)
        assert '"v"' not in outcome.text
    else:
        assert json.loads(outcome.text) == {"before": "a", "v": delivered, "after": "z"}
        assert (outcome.end.overruled, outcome.end.corrections[-1].meant) == (("/v",), first)


@pytest.mark.parametrize(
    ("schema", "ramble", "second"),
    [
        ({"type": "boolean"}, "1" + ".1:1" * 200, True),
        ({"type": "boolean"}, f"1.{7**900}", True),
        (UP_TO_100, str(7**900), 7),
        (INTEGER, f"1.{7**900}e-3", 7),
        (STRING, "1" + " and so on" * 200, "one"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_scalar_without_quotes_that_never_ends_is_asked_for_again(schema, ramble, second):
    plan = plan_for(smollm2(), record(v=schema), max_tokens=200)
    outcome = say(plan, tries(f'{{"v": {ramble}}}', json.dumps({"v": second})))
    assert (json.loads(outcome.text), outcome.end.closure) == ({"v": second}, None)


@pytest.mark.parametrize("shift", range(4))
def test_an_identifier_that_is_stopped_before_its_end_is_still_a_fact(shift):
    digest = ("abcdefgh" * 30)[shift:]
    outcome = answer({"type": "string", "maxLength": 40}, f"Check {digest}", digest, digest[:40])
    assert outcome.end.error.code == "value_conflict"


def listing(family, schema, says, items, **options):
    """The list as it is delivered, and the outcome."""
    meant = {"v": items, "after": "z"}
    if family is None:
        outcome = say(
            plan_for(smollm2(), record(v=schema, after=STRING), says=says, **options), json.dumps(meant)
        )
        return isinstance(outcome.end, Finished) and json.loads(outcome.text)["v"], outcome
    offered = (tool("f", v=schema, after=STRING),)
    plan = plan_for(
        stand_in(family), tools=offered, tool_choice="required", start="closed", says=says, **options
    )
    outcome = say(plan, call_text(plan, meant))
    return isinstance(outcome.end, Finished) and outcome.calls[0][1]["v"], outcome


@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_an_item_too_many_is_a_conflict_if_the_conversation_lists_it_and_is_otherwise_left_out(family):
    two, names = {"type": "array", "items": STRING, "maxItems": 2}, ["Ada", "Ben", "Cy"]
    error = listing(family, two, "Invite Ada, Ben and Cy.", names)[1].end.error
    assert (error.meant, error.pointer[-4:], "item 2" in error.rule) == ("Cy", "/v/2", True)
    for says, policy in [("Ada met Ben long before Cy did.", Policy()), ("Ada, Ben, Cy", FORCE)]:
        delivered, outcome = listing(family, two, says, names, policy=policy)
        assert (delivered, outcome.turn.resumes) == (names[:2], {})
        assert [(each.meant, each.action) for each in outcome.end.corrections] == [("Cy", "omitted")]


def test_a_long_item_too_many_is_not_waited_for():
    plan = plan_for(smollm2(), {"type": "array", "items": STRING, "maxItems": 1}, max_tokens=60)
    outcome = say(plan, Script('["one", "', loop="and so on "))
    assert (outcome.text, outcome.end.closure) == ('["one"]', None)


def test_lists_with_items_left_out_end_valid_at_any_budget_and_alike_in_a_stream():
    words = {"type": "array", "items": STRING}
    schema = record(a=words | {"maxItems": 2}, b=words | {"uniqueItems": True}, c=STRING)
    written = json.dumps({"a": ["one", "two", "three"], "b": ["four", "five", "four", "six"], "c": "the end"})
    for budget in range(18, 50, 2):
        whole, stream = (
            say(plan_for(smollm2(), schema, max_tokens=budget, streamed=s), written) for s in (0, 1)
        )
        assert (whole.text, whole.end.closure) == (stream.text, stream.end.closure)
        jsonschema.validate(json.loads(whole.text), schema)
    assert json.loads(whole.text) == {"a": ["one", "two"], "b": ["four", "five", "six"], "c": "the end"}


@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_a_repeat_in_a_set_is_left_out_and_not_turned_into_another_item(family):
    numbers = {"type": "array", "items": INTEGER, "uniqueItems": True}
    delivered, outcome = listing(family, numbers, "Rooms 3, 14, 3 and 15", [3, 14, 3, 15])
    assert (delivered, outcome.turn.resumes) == ([3, 14, 15], {})


def test_a_unit_is_dropped_at_once_when_the_model_can_no_longer_be_asked():
    plan = plan_for(smollm2(), record(v=INTEGER), says="Send 25 euros.")
    assert say(plan, '{"v": "25 euros"}', limits=Limits(max_asks=0)).text == '{"v": 25}'


def test_a_long_number_that_fits_is_left_alone():
    assert json.loads(answer(INTEGER, "", 7**200).text)["v"] == 7**200


def test_the_model_is_told_its_attempt_and_the_rule_and_usage_counts_that():
    outcome = answer(UP_TO_100, "Rate this film.", 250, 80)
    ((attempt, complaint),) = outcome.told
    assert (attempt.role, json.loads(attempt.content)) == ("assistant", {"before": "a", "v": 250})
    assert complaint.role == "user" and "250" in complaint.content and "at most 100" in complaint.content
    rule = "must be an integer that is at least 1 and at most 100"
    assert outcome.end.corrections == (Correction("/v", 250, rule, "rewritten"),)
    assert outcome.end.added_prompt_tokens == TOLD_TOKENS


@pytest.mark.parametrize(
    ("schema", "says", "insisted", "forced"),
    [
        (MOOD, "What a film!", "great", "positive"),
        (MOOD, "What a film!", None, "negative"),
        ({"enum": ["billing", "other"]}, "I want a refund.", "refund", "other"),
        ({"type": "boolean"}, "It is maybe so.", "maybe", True),
        (ORDER, "Make up an order.", "A-1", "ORD-123456"),
        (
            {"type": "string", "maxLength": 12},
            "Sum it up.",
            "It is all about a glacier. " * 9,
            "It is all ab",
        ),
    ],
)
def test_what_the_model_made_up_is_forced_if_it_insists(schema, says, insisted, forced):
    outcome = answer(schema, says, insisted, insisted, forced)
    assert json.loads(outcome.text) == {"before": "a", "v": forced, "after": "z"}
    assert (outcome.end.overruled, outcome.end.corrections[0].action) == (("/v",), "forced")


@pytest.mark.parametrize(
    ("schema", "meant", "kept"),
    [
        (INTEGER, "12.5", 12),
        ({"type": "number", "multipleOf": 0.01}, "19.999", 19.99),
        ({"type": "number", "maximum": 10}, "10.5", 10.0),
        (UP_TO_100, "250", 25),
    ],
)
@pytest.mark.parametrize("family", [None, "hermes", "glm47", "qwen3_xml", "gemma4", "pythonic"])
def test_force_masks_a_fact_where_it_leaves_the_schema(family, schema, meant, kept):
    if family is None:
        plan, place = plan_for(smollm2(), record(n=schema), says=meant, policy=FORCE), "/n"
        text = f'{{"n": {meant}}}'
    else:
        offered = (tool("f", n=schema),)
        plan, place = (
            plan_for(stand_in(family), tools=offered, start="closed", says=meant, policy=FORCE),
            "/0/n",
        )
        text = call_text(plan, {"n": json.loads(meant)})

    def source(job):
        said = plan.model.vocabulary.spell(job.generated).decode()
        is_bent = job.rules.banned or (said and not job.rules.grammar_start and meant not in said)
        return play(Script(text.replace(meant, str(kept)) if is_bent else text), plan.model, job)

    outcome = drive(plan, source)
    assert (outcome.calls[0][1] if family else json.loads(outcome.text)) == {"n": kept}
    assert (outcome.end.closure, outcome.end.overruled, outcome.told) == (None, (place,), [])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("nested", [False, True])
def test_a_label_is_asked_for_and_forced_in_every_encoding(family, nested):
    def value(label):
        return {"day": "21 July 2024", "v": ["negative", label] if nested else label, "after": "z"}

    offered = tool("f", day=DATE, v={"type": "array", "items": MOOD} if nested else MOOD, after=STRING)
    plan = plan_for(stand_in(family), tools=(offered,), start="closed")
    outcome = say(plan, tries(*(call_text(plan, value(label)) for label in ("great", "great", "positive"))))
    assert outcome.calls == [("f", value("positive") | {"day": "2024-07-21"})]
    assert [each.action for each in outcome.end.corrections] == ["respelt", "forced"]
    assert [message.role for message in outcome.told[0]] == ["assistant", "tool"]


def paying(family, *amounts, text="", then="I cannot send that much.", **options):
    offered = (tool("f", to=STRING, amount=UP_TO_100),)
    plan = plan_for(stand_in(family), tools=offered, start="closed", says="Send 250 euros.", **options)
    calls = [text + call_text(plan, {"to": "Bob", "amount": amount}) for amount in amounts]
    return say(plan, tries(*calls, then))


@pytest.mark.parametrize("family", [*FAMILIES, "harmony"])
def test_a_call_that_the_model_need_not_make_is_withheld_and_explained(family):
    outcome = paying(family, 250, 100)
    assert (outcome.calls, outcome.text, outcome.end.reason) == ([], "I cannot send that much.", "stop")
    closure = outcome.end.closure
    assert (closure.cause, closure.withheld) == ("conflict", (WithheldCall("f", "conflict"),))
    assert [(c.pointer, c.meant, c.action) for c in outcome.end.corrections] == [
        ("/0/amount", 250, "declined")
    ]


def test_text_before_a_declined_call_stays_and_a_second_call_ends_the_turn():
    again = 'No. <tool_call>\n{"name": "f", "arguments": {"to": "Bob", "amount": 100}}\n</tool_call>'
    outcome = paying("hermes", 250, 250, text="Sending.\n", then=again)
    assert (outcome.calls, outcome.end.reason, outcome.end.closure.cause) == ([], "stop", "conflict")
    assert outcome.text.startswith("Sending.\n\nNo.")


@pytest.mark.parametrize("family", ["hermes", "mistral_v13", "glm47", "qwen3_xml", "gemma4"])
@pytest.mark.parametrize("held", [" {", "\n[", " f"])
def test_a_call_is_explained_though_the_parser_held_text_until_it_began(family, held):
    outcome = paying(family, 250, 250, text=f"Sending.{held}")
    assert (outcome.calls, outcome.end.closure.cause) == ([], "conflict")
    assert outcome.text.replace(held, "") == "Sending.\n\nI cannot send that much."


def test_a_declined_call_is_reported_though_its_explanation_fails():
    plan = plan_for(stand_in("hermes"), tools=(tool("f", n=UP_TO_100),), start="closed", says="Send 250.")
    call = Script(call_text(plan, {"n": 250}))
    outcome = drive(plan, lambda job: () if job.rules.excluded else play(call, plan.model, job))
    assert (outcome.calls, outcome.end.closure.cause) == ([], "conflict")


def test_a_demanded_call_ends_in_the_error():
    error = paying("hermes", 250, 100, tool_choice="required").end.error
    assert (error.code, error.pointer) == ("value_conflict", "/0/amount")
    assert "250" in error.message and "at most 100" in error.message


def test_calls_before_a_declined_one_are_delivered():
    plan = plan_for(stand_in("hermes"), tools=(tool("f", n=UP_TO_100),), start="closed", says="5 and 250")
    outcome = say(plan, call_text(plan, {"n": 5}) + "\n" + call_text(plan, {"n": 250}))
    assert (outcome.calls, outcome.end.reason) == ([("f", {"n": 5})], "tool_calls")
    assert outcome.end.closure.withheld == (WithheldCall("f", "conflict"),)


def test_a_call_that_a_stream_has_begun_ends_as_one_that_was_cut():
    offered = (tool("f", note=STRING, n=UP_TO_100),)
    policy = Policy(stream_arguments=True)
    plan = plan_for(stand_in("hermes"), tools=offered, start="closed", says="250", policy=policy)
    outcome = say(plan, call_text(plan, {"note": "word " * 30, "n": 250}))
    assert any(isinstance(event, CallBegun) for event in outcome.events)
    assert (outcome.calls, outcome.end.reason, outcome.end.closure.cause) == ([], "length", "conflict")


@pytest.mark.parametrize("second", ['{"v": []}', '{"v": ["EUR"]}'])
def test_a_fact_may_not_be_dropped_either(second):
    plan = plan_for(smollm2(), record(v={"type": "array", "items": CURRENCY}), says="CHF 2450")
    assert say(plan, tries('{"v": ["CHF"]}', second)).end.error.meant == "CHF"
    plan = plan_for(smollm2(), record([], v=UP_TO_100), says="250")
    assert say(plan, tries('{"v": 250}', '{"v": null}')).end.error.meant == 250


def test_a_fact_is_safe_in_a_union_a_set_and_a_condition():
    branches = [record(kind={"const": kind}, **{kind: STRING}) for kind in ("Card", "Bank")]
    few = {"type": "array", "items": CURRENCY, "uniqueItems": True}
    limit = {"if": {"properties": {"c": {"const": "EUR"}}}, "then": {"properties": {"n": {"maximum": 100}}}}
    for schema, written, meant in [
        ({"anyOf": branches}, '{"kind": "Paypal", "Card": "1"}', "Paypal"),
        (few, '["EUR", "CHF"]', "CHF"),
        (record(c=CURRENCY, n=NUMBER) | limit, '{"c": "EUR", "n": 250}', 250),
        (record(n=NUMBER) | {"not": record(n={"minimum": 101})}, '{"n": 250}', 250),
    ]:
        assert (
            say(plan_for(smollm2(), schema, says="Pay by Paypal: EUR 250, or CHF."), written).end.error.meant
            == meant
        )


def test_past_the_limit_on_asks_facts_are_still_declined_and_labels_still_forced():
    plan = plan_for(smollm2(), record(a=MOOD, n=UP_TO_100), says="250")
    outcome = say(plan, tries('{"a": "ok"', '{"a": "positive", "n": 250}'), limits=Limits(max_asks=0))
    assert (outcome.told, outcome.end.error.pointer) == ([], "/n")


def test_half_of_a_number_that_does_not_fit_is_never_closed_into_one_that_does():
    for budget in range(9, 20):
        plan = plan_for(
            smollm2(),
            record(["n"], n={"type": "integer", "maximum": 900}),
            says="777777777",
            max_tokens=budget,
        )
        outcome = say(plan, '{"n": 777777777}')
        assert isinstance(outcome.end, Failed) or "7" not in outcome.text, budget


def test_a_long_complaint_gives_way_when_the_context_is_full():
    plan, jobs = plan_for(smollm2(), record(v=UP_TO_100, story=STRING)), []
    plan = type(plan)(**{**{k: getattr(plan, k) for k in plan.__dataclass_fields__}, "max_model_len": 60})
    texts = [json.dumps({"v": v, "story": "one two three " * 12}) for v in (250, 80)]

    def source(job):
        jobs.append(job)
        return play(Script(texts[bool(job.generated)]), plan.model, job)

    assert json.loads(drive(plan, source).text) == json.loads(texts[1])
    assert all(len(job.prompt) + len(job.generated) + job.max_new_tokens <= 60 for job in jobs)


def test_a_quotation_is_a_passage_apart_from_case_and_spacing():
    schema = record(["who"], who=QUOTE, city=QUOTE, art=QUOTE, tags={"type": "array", "items": QUOTE})
    schema["properties"]["nick"] = {"anyOf": [QUOTE, {"type": "null"}]}
    plan = plan_for(smollm2(), schema, says="Ada\n  Berg threw a party in Oslo.")
    meant = {"city": "Paris", "who": "ada berg", "art": "art", "tags": ["x", "Oslo", "y"], "nick": "Addy"}
    outcome = say(plan, json.dumps(meant))
    assert json.loads(outcome.text) == {"who": "ada berg", "tags": ["Oslo"], "nick": None}
    assert (outcome.turn.resumes, outcome.end.overruled[:2]) == ({}, ("/city", "/art"))


@pytest.mark.parametrize("policy", [Policy(), FORCE])
def test_a_required_quotation_that_is_no_passage_is_a_conflict(policy):
    error = answer(QUOTE, "Ada lives in Oslo.", "Paris", "Rome", policy=policy).end.error
    assert (error.pointer, error.rule) == ("/v", "must be a passage of the conversation")
    assert json.loads(answer(QUOTE, "Ada lives in Oslo.", "Paris", "Oslo").text)["v"] == "Oslo"


def test_each_value_gets_its_source():
    says = "ADA paid 1,200.50 on March 3, 2025. Call (415) 555-0134."
    meant = {
        "who": "Ada",
        "sum": 1200.5,
        "day": "2025-03-03",
        "tel": ["4155550134"],
        "city": "Oslo",
        "ok": True,
    }
    plan = plan_for(smollm2(), {"type": "object"}, says=says, extras=Extras(sources=True))
    sources = say(plan, json.dumps(meant)).end.sources
    shown = {each.pointer: says[each.start : each.end] for each in sources if each.message == 0}
    assert shown == {"/who": "ADA", "/sum": "1,200.50", "/day": "March 3, 2025", "/tel/0": "415) 555-0134"}
    assert sources[-1] == Source("/city")


RICH = record(
    ["day", "n", "moods", "note"],
    day=DATE,
    n=UP_TO_100,
    moods={"type": "array", "items": MOOD, "uniqueItems": True},
    note={"type": "string", "maxLength": 9},
    order=ORDER,
    rate={"type": "number", "minimum": 0, "maximum": 1},
)


@pytest.mark.parametrize("family", [None, "hermes", "glm47", "qwen3_xml", "gemma4", "pythonic"])
def test_whatever_a_model_writes_at_any_budget_ends_valid_or_declined(family):
    chance, model = random.Random(family), stand_in(family) if family else smollm2()
    whole = 0
    for seed in range(12 * SCALE):
        options = {"policy": chance.choice([Policy(), FORCE]), "max_tokens": chance.randrange(90, 260)}
        if family:
            offered = (type(tool("f"))("f", None, RICH),)
            options |= {"tools": offered, "tool_choice": "required", "on_limit": "accept", "start": "closed"}
        plans = [plan_for(model, None if family else RICH, streamed=s, **options) for s in (False, True)]
        first, second = (drive(plan, random_source(model, seed)) for plan in plans)
        assert (first.text, first.calls, repr(first.end)) == (second.text, second.calls, repr(second.end))
        if isinstance(first.end, Finished):
            value = first.calls[0][1] if family else json.loads(first.text)
            jsonschema.validate(value, RICH, format_checker=jsonschema.FormatChecker())
            assert first.end.completion_tokens <= options["max_tokens"]
            whole += 1
        else:
            assert options["policy"] is not FORCE and first.end.error.code == "value_conflict", (
                seed,
                first.end,
            )
    assert whole > 3


@pytest.mark.parametrize(
    ("says", "delivered"),
    [("It starts at 4:15 pm.", "16:15"), ("It starts at 4:15 AM.", "04:15"), ("It took 4:15.", "04:15")],
)
def test_a_time_that_was_copied_without_its_pm_is_read_with_it(says, delivered):
    assert json.loads(answer(pattern(r"^\d\d:\d\d$"), says, "4:15").text)["v"] == delivered


@pytest.mark.parametrize(
    ("form", "written", "delivered"),
    [
        (r"^\d\d:\d\d$", "7.30pm", "19:30"),
        (r"^\d\d\.\d\d\.\d{4}$", "3 July 2024", "03.07.2024"),
        (r"^\d{4}/\d\d/\d\d$", "3 July 2024", "2024/07/03"),
    ],
)
def test_a_moment_is_respelt_with_all_of_its_parts(form, written, delivered):
    assert json.loads(answer(pattern(form), written, written).text)["v"] == delivered
