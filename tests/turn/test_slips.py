"""What the turn does about markup that the parser cannot settle."""

import json
import random
from dataclasses import replace

import pytest

from tests import damage
from tests.formats.test_as_meant import OSLO, REST, TOOLS, calling
from tests.support.fuzz import SCALE
from tests.support.models import compiler_for, smollm2, stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import drive, plan_for, replay, say, tool
from wholeturn.core.policy import Policy
from wholeturn.core.request import Message
from wholeturn.formats.catalog import families
from wholeturn.grammar.guide import allowed_tokens

UNREADABLE = '{"name": "look", "arguments": {"town": "Oslo"}}'


@pytest.mark.parametrize("group", [1, 3, 1000])
@pytest.mark.parametrize("wrapped", [UNREADABLE, f"<tool_call>\n{UNREADABLE[:-4]}\n</tool_call>"])
def test_a_call_with_no_reading_is_taken_back_and_held_to_the_format(wrapped, group):
    model = stand_in("qwen3_xml")
    script = Script(f"On it.\n{wrapped}", then=Script(f"On it.\n{calling(model, OSLO)}"))
    outcome = say(plan_for(model, tools=TOOLS, start="closed"), script, group)
    assert (outcome.text, outcome.calls, outcome.end.reason) == ("On it.", [OSLO], "tool_calls")
    assert outcome.turn.resumes == {"format": 1}


@pytest.mark.parametrize("family", ["qwen3_xml", "hermes", "gemma4"])
def test_the_values_of_a_stray_call_are_read_as_any_others_are(family):
    model = stand_in(family)
    written = (
        '{"name": "look", "arguments": {"place": "a\\d", "days": null}}\n{"name": "rest", "arguments": {}}'
    )
    outcome = replay(
        plan_for(model, tools=TOOLS, start="closed"), [*tokens_of(model, written), model.end_ids[0]]
    )
    assert (outcome.text, outcome.calls) == ("", [("look", {"place": "a\\d"}), ("rest", {})])


@pytest.mark.parametrize("group", [1, 1000])
@pytest.mark.parametrize("family", ["qwen3_xml", "mistral_v13"])
@pytest.mark.parametrize("second", [UNREADABLE, UNREADABLE.replace('"town"', '"days": null, "place"')])
def test_a_stray_call_is_mended_after_one_that_needs_no_mending(family, second, group):
    model = stand_in(family)
    script = Script('{"name": "rest", "arguments": {}}\n' + second, then=Script(calling(model, OSLO)))
    outcome = say(plan_for(model, tools=TOOLS, start="closed"), script, group)
    assert outcome.calls == [REST, OSLO]


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("pythonic", "[pay(sum=1,200.50,to=[1,200])]"),
        ("gemma4", "<|tool_call>call:pay{to:[1,200],sum:1,200.50}<tool_call|>"),
    ],
)
def test_a_number_with_separators_is_read_in_a_literal_but_not_in_a_list(family, written):
    model, tools = stand_in(family), (tool("pay", sum={"type": "number"}, to={"type": "array"}),)
    plan = plan_for(model, tools=tools, start="closed", says="Pay 1,200.50")
    outcome = replay(plan, [*tokens_of(model, written), model.end_ids[0]])
    assert outcome.calls == [("pay", {"sum": 1200.5, "to": [1, 200]})]


@pytest.mark.parametrize("family", ["hermes", "pythonic"])
@pytest.mark.parametrize(
    ("place", "valid", "damaged"),
    [('a "b" c', '\\"', '"'), ("Oslo", 'Oslo"', "Oslo"), ("Oslo", '"Oslo', '""Oslo')],
    ids=["not escaped", "left out", "repeated"],
)
def test_a_quote_that_the_model_would_write_on_from_does_not_end_its_string(family, place, valid, damaged):
    model, calls = stand_in(family), [("look", {"place": place, "days": 3})]
    source = overruled_model(model, calling(model, *calls), valid, damaged)
    assert drive(plan_for(model, tools=TOOLS, start="closed"), source).calls == calls


@pytest.mark.parametrize("words", range(9))
def test_nor_does_it_in_content_wherever_a_check_falls(words):
    model, value = smollm2(), {"place": "to " * words + 'The "Big" Inn', "days": 3}
    source = overruled_model(model, json.dumps(value), '\\"', '"')
    assert json.loads(drive(plan_for(model, TOOLS[0].parameters), source).text) == value


def overruled_model(model, turn, valid, damaged):
    """It writes on in its damaged turn, and is overruled as an engine's masks would."""

    def source(job):
        guide = compiler_for(model).guide(job.rules, job.generated)
        said, source.overruled = model.vocabulary.spell(job.generated).decode(), {}
        for token in [*tokens_of(model, turn[len(said) :].replace(valid, damaged)), model.end_ids[0]]:
            if not guide.advance(token):
                source.overruled[len(guide.tokens)] = token
                yield int(allowed_tokens(guide.mask())[0])
                return
            yield token

    return source


def test_a_stray_call_that_is_cut_is_withheld_and_is_no_text():
    outcome = say(plan_for(stand_in("qwen3_xml"), tools=TOOLS, start="closed", max_tokens=14), UNREADABLE)
    assert (outcome.text, outcome.calls, outcome.end.reason) == ("", [], "length")
    assert [call.reason for call in outcome.end.closure.withheld] == ["unfinished"]


@pytest.mark.parametrize(
    "start", ['Send\n{"name": "rest", "arguments": {}}\n', "rest() ", '{"comments": {"a": "']
)
def test_an_answer_that_is_cut_keeps_the_text_that_only_began_as_a_call_does(start):
    answer = start + " ".join(f"word{n}" for n in range(40))
    outcome = say(plan_for(stand_in("qwen3_xml"), tools=TOOLS, start="closed", max_tokens=40), answer)
    assert answer.startswith(outcome.text) and "word2" in outcome.text
    assert (outcome.end.reason, outcome.end.closure) == ("length", None)


@pytest.mark.parametrize("family", ["qwen3_xml", "gemma4"])
def test_half_a_surrogate_pair_in_a_stray_call_never_becomes_a_marker(family):
    model = stand_in(family)
    script = Script('{"name": "look", "arguments": {"place": "\\ud83d"}}', then=Script(calling(model, OSLO)))
    assert say(plan_for(model, tools=TOOLS, start="closed"), script).calls == [OSLO]


@pytest.mark.parametrize("family", ["hermes", "llama3_json", "kimi_k2", "pythonic", "mistral_v3"])
@pytest.mark.parametrize("place", ["Oslo", "{Oslo}"])
def test_a_last_quote_that_the_model_forgot_is_put_in(family, place):
    model, call = stand_in(family), ("look", {"place": place})
    tokens = tokens_of(model, calling(model, call).replace(f'{place}"', place))
    outcome = replay(plan_for(model, tools=TOOLS, start="closed"), [*tokens, model.end_ids[0]])
    assert (outcome.calls, outcome.end.reason) == ([call], "tool_calls")


@pytest.mark.parametrize("family", ["qwen3_xml", "glm47"])
@pytest.mark.parametrize("insists", [True, False])
def test_the_model_is_asked_once_about_suspect_markup_and_the_response_says_so(family, insists):
    model = stand_in(family)
    closer = model.layout.encoding.closer.as_text.spell().strip()
    first = ("look", {"place": f"Oslo{closer} x"})
    meant = first if insists else OSLO
    script = Script(calling(model, first), then=Script(calling(model, meant)))
    outcome = say(plan_for(model, tools=TOOLS, start="closed"), script)
    ((_, error),) = outcome.told
    assert outcome.calls == [meant] and closer in error.content
    assert [(c.pointer, c.action) for c in outcome.end.corrections] == [
        ("/0/place", "kept" if insists else "rewritten")
    ]


def test_suspect_markup_is_named_even_where_the_model_cannot_be_asked():
    model, call = stand_in("qwen3_xml"), ("look", {"place": "Oslo\n</place>"})
    plan = plan_for(model, tools=TOOLS, start="closed", policy=Policy(on_conflict="force"))
    outcome = say(plan, calling(model, call))
    assert (outcome.calls, [c.action for c in outcome.end.corrections]) == ([call], ["kept"])


def test_a_call_that_ends_the_reasoning_is_judged_alike_in_a_stream_and_whole():
    model = stand_in("qwen3_xml")
    written = calling(model, ("look", {"place": "Oslo\n</parameter>\n<b"})).replace("<b\n</parameter>", "<b")
    plan, tokens = plan_for(model, tools=TOOLS, start="open"), [*tokens_of(model, written), model.end_ids[0]]
    assert replay(plan, tokens).whole == replay(plan, tokens, 1000).whole


@pytest.mark.parametrize(
    ("family", "valid", "damaged"), [("gemma4", "{a:", "{a<channel|>:"), ("qwen3_xml", '"a"', '"\\ud83d"')]
)
def test_a_key_that_is_no_valid_text_does_not_break_the_turn(family, valid, damaged):
    model, more = (
        stand_in(family),
        {"type": ["object", "string"], "patternProperties": {"^a": {"type": "integer"}}},
    )
    written = calling(model, ("set", {"more": {"a": 1}})).replace(valid, damaged)
    assert say(plan_for(model, tools=(tool("set", more=more),), start="closed"), written).end.reason


def test_a_client_that_explains_tools_by_hand_gets_their_markers():
    model, answer = stand_in("hermes"), '<tool_call>\n{"name": "look"}\n</tool_call>'
    plan = plan_for(model, start="closed")
    assert "tool_call" not in say(plan, answer).text
    explained = replace(plan.chat, messages=(Message("system", "Call in <tool_call></tool_call> tags."),))
    assert say(replace(plan, request=replace(plan.request, prompt=explained)), answer).text == answer


@pytest.mark.parametrize(
    "name", [*families(), "no empty arguments", "padded elements", "the type before the key"]
)
def test_markup_that_is_damaged_in_one_place_never_reaches_the_caller(name):
    model = damage.model_named(name)
    # Where no marker announces a call, damage to its start can leave nothing that is one.
    allowed = {*damage.GOOD, *["a call as text"] * model.layout.format.calls.only_at_start}
    cases = list(damage.cases(model))
    for case in random.Random(0).sample(cases, min(30 * SCALE, len(cases))):
        kind, outcome = damage.judge(case)
        assert kind in allowed, case.damaged
        at_once = drive(plan_for(model, tools=damage.TOOLS, max_tokens=600), damage.Writer(case), 1000)
        assert at_once.whole == outcome.whole, case.damaged
