"""The suite that every family passes, with its markers as single tokens and again as ordinary text."""

import json
import tomllib
from itertools import product
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from tests.support.fuzz import SCALE
from tests.support.models import compiler_for, stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import drive, plan_for, replay, say, tool
from tests.support.walks import random_source
from wholeturn.core.errors import ValueConflict
from wholeturn.core.events import Failed, Finished
from wholeturn.core.request import NamedTool, Tool, ToolCall
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout

SAMPLES = tomllib.loads(Path(__file__).with_name("samples.toml").read_text(encoding="utf-8"))
WALKS = 4 * SCALE
WALK_TOKENS = min(48 * SCALE, 150)  # beyond the shortest call
STRING = {"type": "string"}
BED = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "additionalProperties": False}
GARDEN = (tool("plant", ["kind"], kind=STRING, rows={"type": "integer"}, bed=BED), Tool("rest"))
TREE = {
    "type": "object",
    "properties": {"leaf": {"type": ["integer", "null"]}, "up": {"$ref": "#/$defs/Tree"}},
}
AWKWARD = (
    tool("get", code={"type": "string", "pattern": "^[0-9]{3}$"}, flag={"enum": ["true", "null", 7, None]}),
    tool(
        "get_all",
        ["from"],
        **{
            "from": {"type": ["string", "integer"], "maxLength": 6},
            "max-age": {"type": "number", "maximum": 9},
        },
        tags={"type": "array", "items": {"enum": ["a", "b'c", 'd"e']}, "uniqueItems": True, "minItems": 1},
    ),
    Tool(
        "ns.grow/tree",
        None,
        {
            "$defs": {"Tree": TREE | {"additionalProperties": False}},
            "properties": {
                "tree": {"$ref": "#/$defs/Tree"},
                "x: y": {
                    "type": "array",
                    "prefixItems": [{"const": {"a": [1]}}, {"type": "boolean"}],
                    "maxItems": 2,
                },
            },
            "required": ["tree", "x: y"],
            "additionalProperties": {"type": "string", "minLength": 1},
        },
    ),
)


@pytest.fixture(params=product(families(), ["ids", "text"]), ids="-".join)
def model(request):
    family, markers = request.param
    return stand_in(family, markers == "ids")


def spelled(model):
    return Layout(model.layout.format, {})


def calls_text(model, *calls):
    return spelled(model).spell_calls(
        [ToolCall("", name, json.dumps(args, ensure_ascii=False)) for name, args in calls]
    )


def thought(model, text):
    layout = spelled(model)
    return (
        layout.reasoning_open.spell() + text + layout.reasoning_close.spell() if layout.reasoning_open else ""
    )


def assert_valid(calls, tools):
    schemas = {offered.name: offered.parameters or {"maxProperties": 0} for offered in tools}
    for name, arguments in calls:
        jsonschema.Draft202012Validator(schemas[name]).validate(arguments)


def test_its_sample_parses_however_it_is_grouped(model):
    sample = SAMPLES[model.layout.format.name]
    absent = sample.get("leaves_out", ())
    calls = [("plant", {"kind": "12", "rows": 3, "bed": {"wet": True}}), ("rest", {})]
    plan = plan_for(model, tools=GARDEN, start=sample.get("start", "undecided"))
    for group in (1, 3, 1000):
        outcome = replay(plan, tokens_of(model, sample["turn"]), group)
        assert outcome.reasoning == ("" if "reasoning" in absent else "Hmm.")
        assert outcome.text == ("" if "text" in absent else "On it.")
        assert outcome.calls == (calls[:1] if "second call" in absent else calls)
        assert (outcome.end.reason, outcome.end.closure) == ("tool_calls", None)


def test_random_walks_give_valid_calls_and_close_validly_wherever_they_are_cut(model):
    declined = 0
    for seed in range(WALKS):
        options = {"tools": AWKWARD, "tool_choice": "required", "on_limit": "accept"}
        plan = plan_for(model, max_tokens=plan_for(model, **options).needed_tokens + WALK_TOKENS, **options)
        walk = drive(plan, random_source(model, seed))
        if isinstance(walk.end, Failed) and isinstance(walk.end.error, ValueConflict):
            declined += 1  # a random model may say that it has no value, and then invent one
            continue
        assert walk.calls, (seed, walk.end)
        assert_valid(walk.calls, AWKWARD)
        assert walk.turn.illegal_tokens == 0
        tokens = list(walk.turn.next_job().generated)
        # Each seed takes its share of the cuts, so that together they cover every position.
        for budget in range(plan.needed_tokens + seed % 4, len(tokens), 4):
            cut = drive(plan_for(model, max_tokens=budget, **options), _follow(model, tokens, seed))
            assert isinstance(cut.end, Finished) and cut.end.completion_tokens <= budget, (seed, budget)
            assert cut.calls, (seed, budget, cut.end)
            assert_valid(cut.calls, AWKWARD)
    assert declined <= WALKS // 4


def _follow(model, tokens, seed):
    """Say `tokens` for as long as the turn has not been moved off them."""
    return lambda job: random_source(model, seed)(job) if job.generated else tokens[: job.max_new_tokens]


def test_a_call_that_is_cut_at_any_token_is_closed_or_withheld(model):
    arguments = {"kind": 'a "long" name\n', "rows": 120, "bed": {"wet": False}}
    tokens = [*tokens_of(model, calls_text(model, ("plant", arguments))), model.end_ids[0]]
    options = {"tools": GARDEN[:1], "tool_choice": "required", "start": "closed"}
    for budget in range(plan_for(model, **options).needed_tokens, len(tokens)):
        accepted = replay(plan_for(model, max_tokens=budget, on_limit="accept", **options), tokens)
        reported = replay(plan_for(model, max_tokens=budget, **options), tokens)
        assert_valid(accepted.calls, GARDEN)
        assert arguments["kind"].startswith(accepted.calls[0][1]["kind"])
        assert accepted.end.completion_tokens <= budget
        assert reported.calls in ([], [("plant", arguments)])
        assert (reported.end.closure is None) == (budget == len(tokens) - 1)
        if not reported.calls:
            assert [call.reason for call in reported.end.closure.withheld] == ["unfinished"]


def test_values_keep_the_types_that_their_schema_gives(model):
    text = {
        "text": ' two\n\n lines <b a="1"> \\n ',
        "empty": "",
        "number": "123",
        "word": "null",
        "json": "[1]",
    }
    others = {"maybe": None, "either": 7, "list": ["1", 2, None], "off": False}
    schema = dict.fromkeys(text, STRING) | {
        "maybe": {"type": ["string", "null"]},
        "either": {"type": ["string", "integer"]},
        "list": {"type": "array"},
        "off": {"type": "boolean"},
    }
    plan = plan_for(model, tools=(tool("note", **schema),), start="closed")
    outcome = say(plan, calls_text(model, ("note", text | others)))
    assert json.dumps(outcome.calls) == json.dumps([("note", text | others)])


def test_tools_with_a_response_format_give_a_call_or_that_content(model):
    person = {
        "type": "object",
        "properties": {"name": STRING},
        "required": ["name"],
        "additionalProperties": False,
    }
    plan = plan_for(model, person, tools=GARDEN)
    opening = thought(model, "Hmm.")
    answer = say(plan, opening + spelled(model).text_open.spell() + '{"name": "plant"}')
    call = say(plan, opening + calls_text(model, ("plant", {"kind": "leek"})))
    assert (answer.text, answer.calls, answer.end.reason) == ('{"name": "plant"}', [], "stop")
    assert (call.text, call.calls, call.end.reason) == ("", [("plant", {"kind": "leek"})], "tool_calls")
    assert not answer.turn.resumes and not call.turn.resumes


def test_tool_choice_none_yields_no_call_and_no_markup(model):
    outcome = say(
        plan_for(model, tools=GARDEN, tool_choice="none", max_tokens=80), calls_text(model, ("rest", {}))
    )
    assert outcome.calls == []
    assert not [marker for marker in model.layout.format.markers if marker in outcome.text]


def test_a_model_that_never_stops_thinking_or_stops_in_it_is_moved_on(model):
    if not model.layout.reasoning_open:
        pytest.skip("the family does not reason")
    opening = spelled(model).reasoning_open.spell() + "Hmm"
    answer = Script(calls_text(model, ("plant", {"kind": "pea"})))
    rambling = opening + "".join(f" {n}" for n in range(99))
    for text, budget in ((opening, None), (rambling, 220)):
        plan = plan_for(model, tools=GARDEN, tool_choice=NamedTool("plant"), max_tokens=budget)
        outcome = say(plan, Script(text, then=answer))
        assert outcome.reasoning.startswith("Hmm")
        assert outcome.calls == [("plant", {"kind": "pea"})]
        assert (outcome.end.reason, outcome.end.closure.cause) == ("tool_calls", "reasoning")


@pytest.mark.parametrize("choice", ["auto", "none", "required", NamedTool("plant")], ids=str)
def test_masks_inside_a_window_of_drafts_equal_those_of_one_token_at_a_time(model, choice):
    layout = spelled(model)
    answer = (
        layout.text_open.spell() + "Done."
        if choice == "none"
        else calls_text(model, ("plant", {"kind": "x"}))
    )
    turns = [("closed", answer)] + [
        ("open", "a b c d e f" + layout.reasoning_close.spell() + answer)
        for _ in layout.reasoning_open.alternatives[:1]
    ]
    for start, text in turns:
        rules = plan_for(model, tools=GARDEN, tool_choice=choice, start=start).rules
        tokens = [*tokens_of(model, text), model.end_ids[0]]
        answer_start = len(tokens_of(model, text.removesuffix(answer)))
        alone, expected = compiler_for(model).guide(rules), []
        for token in tokens:
            expected.append(alone.mask())
            assert alone.advance(token)
        for drafts in range(6):
            # One accepted token a step slides the window, so the end of reasoning falls at each position.
            guide = compiler_for(model).guide(rules)
            for at, token in enumerate(tokens[: answer_start + 3 * SCALE]):
                window = tokens[at : at + drafts]
                for offset, draft in enumerate(window):
                    assert np.array_equal(guide.mask(), expected[at + offset])
                    assert guide.advance(draft)
                assert not guide.advance(model.vocabulary.size - 1)  # a wrong draft changes nothing
                if at + drafts < len(tokens):
                    assert np.array_equal(guide.mask(), expected[at + drafts])
                guide.rollback(len(window))
                assert guide.advance(token)
