"""Reasoning, on a stand-in for GLM-5.2."""

import json

import jsonschema
import pytest

from tests.support.models import compiler_for, stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import plan_for, replay, say, tool
from wholeturn.core.events import Closure
from wholeturn.core.request import Constraint

GREET = (tool("greet", name={"type": "string"}),)
CALL = "<tool_call>greet<arg_key>name</arg_key><arg_value>Ada</arg_value></tool_call>"
MADE = [("greet", {"name": "Ada"})]
RAMBLING = " ".join(map(str, range(900)))


@pytest.fixture
def glm():
    return stand_in("glm47")


def test_with_thinking_off_a_stray_closing_tag_is_masked(glm):
    plan = plan_for(glm, tools=GREET, tool_choice="required", start="closed")
    assert not compiler_for(glm).guide(plan.rules).advance(glm.vocabulary.control["</think>"])
    outcome = say(plan, "</think>" + CALL)
    assert (outcome.calls, outcome.end.closure) == (MADE, None)


def test_plain_text_needs_no_masks_and_shows_no_stray_tag(glm):
    plan = plan_for(glm, start="closed")
    assert not plan.rules.needs_masks
    assert say(plan, "</think>Hi <tool_call>").text == "Hi <tool_call>"


def test_a_tag_that_is_spelled_out_is_data(glm):
    tokens = glm.vocabulary.encode("About </think>.") + tokens_of(glm, "</think>Done<|user|>")
    outcome = replay(plan_for(glm, tools=GREET, start="open"), tokens)
    assert (outcome.reasoning, outcome.text) == ("About </think>.", "Done")


def test_a_call_that_begins_inside_reasoning_ends_it(glm):
    outcome = say(plan_for(glm, tools=GREET, start="open"), "Hm. " + CALL)
    assert (outcome.reasoning, outcome.calls, outcome.end.closure) == ("Hm.", MADE, None)


@pytest.mark.parametrize("end", ["<|user|>", "<|observation|>", "<|endoftext|>"])
def test_every_end_token_of_the_family_ends_the_turn(glm, end):
    outcome = replay(plan_for(glm, tools=GREET, start="closed"), tokens_of(glm, CALL + end + "more"))
    assert (outcome.calls, outcome.end.reason) == (MADE, "tool_calls")


@pytest.mark.parametrize("allowance", [0, 5])
def test_the_thinking_budget_is_kept(glm, allowance):
    script = Script(RAMBLING, then=Script("Hello")) if allowance else "Hello"
    outcome = say(plan_for(glm, start="open", thinking_budget_tokens=allowance), script)
    assert (outcome.text, outcome.end.reason, outcome.end.reasoning_tokens) == ("Hello", "stop", allowance)
    assert outcome.end.closure == Closure("reasoning", reasoning_ended=True)


@pytest.mark.parametrize("lead", ["", "a"])
def test_reasoning_that_loops_is_ended_even_on_a_split_character(glm, lead):
    outcome = say(plan_for(glm, tools=GREET, start="open"), Script(lead, "😀", then=Script(CALL)))
    assert (outcome.calls, outcome.end.closure.reasoning_ended) == (MADE, True)
    assert outcome.end.completion_tokens < 1150


def test_reasoning_can_be_left_out(glm):
    outcome = say(plan_for(glm, start="open", include_reasoning=False), "Hm.</think>Hello")
    assert (outcome.reasoning, outcome.text, outcome.end.reasoning_tokens > 0) == ("", "Hello", True)


def test_reasoning_that_owes_nothing_may_use_the_whole_budget(glm):
    outcome = say(plan_for(glm, start="open", max_tokens=30), RAMBLING)
    assert (outcome.text, outcome.end.reason, outcome.end.completion_tokens) == ("", "length", 30)


@pytest.mark.parametrize("family", ["glm47", "harmony", "gemma4"])
@pytest.mark.parametrize("markers_have_ids", [True, False])
def test_every_budget_that_is_admitted_holds_an_answer_after_reasoning(family, markers_have_ids):
    model = stand_in(family, markers_have_ids)
    layout = type(model.layout)(model.layout.format, {})
    answer = Script(layout.text_open.spell() + '{"name": "Ada Lovelace"}')
    for start, opening in [("open", ""), ("undecided", layout.reasoning_open.spell())]:
        needed = plan_for(model, GREET[0].parameters, start=start).needed_tokens
        for budget in range(needed, needed + 45):
            plan = plan_for(model, GREET[0].parameters, start=start, max_tokens=budget)
            outcome = say(plan, Script(opening + "思🦩" * 99, then=answer))
            jsonschema.validate(json.loads(outcome.text), GREET[0].parameters)
            assert outcome.end.completion_tokens <= budget
        assert json.loads(outcome.text) == {"name": "Ada Lovelace"}


def test_whitespace_after_reasoning_is_not_part_of_constrained_content():
    plan = plan_for(stand_in("hermes"), constraint=Constraint("choice", ["yes", "no"]), start="open")
    assert say(plan, "Hm.\n</think>\n\nno").text == "no"
