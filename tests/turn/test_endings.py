"""What is delivered when the model does not finish, under each `on_limit`."""

import json

import jsonschema
import pytest

from tests.support.models import smollm2, stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import drive, plan_for, replay, say, tool
from tests.support.walks import random_source
from wholeturn.core.errors import GenerationFault, RequestError
from wholeturn.core.events import Closure, Failed, WithheldCall
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint, Stopping, Tool

STRING = {"type": "string"}
STORY = tool("story", title=STRING, done={"type": "boolean"}).parameters
SHELL = (tool("shell", command=STRING),)
NAMES = {"type": "array", "items": STRING, "uniqueItems": True, "minItems": 2}
ROUTE = {"type": "array", "items": {"enum": ["north", "south", "east"]}, "minItems": 3, "uniqueItems": True}
LONG = '{"title": "' + " ".join(f"word{n}" for n in range(60)) + '", "done": true}'


def call(*commands, close="]</tool_call>"):
    calls = (json.dumps({"name": "shell", "arguments": {"command": command}}) for command in commands)
    return "<tool_call>[" + ", ".join(calls) + close


@pytest.fixture
def model():
    return smollm2()


@pytest.mark.parametrize(("on_limit", "reason"), [("report", "length"), ("accept", "stop")])
def test_cut_content_is_closed_and_says_what_was_done(model, on_limit, reason):
    outcome = say(
        plan_for(model, STORY, max_tokens=40, on_limit=on_limit), Script(LONG, then=Script(" true}"))
    )
    story = json.loads(outcome.text)
    assert story["title"].startswith("word0 word1") and story["title"] in LONG and story["done"] is True
    assert outcome.end.reason == reason and 38 <= outcome.end.completion_tokens <= 40
    assert outcome.end.closure == Closure("max_tokens", cut=("/title",))


def test_truncate_gives_the_fragment_as_other_servers_do(model):
    outcome = say(plan_for(model, STORY, max_tokens=3, on_limit="truncate"), LONG)
    assert (outcome.text, outcome.end.reason, outcome.end.closure) == ('{"title":', "length", None)


def test_too_small_a_budget_is_refused_with_the_number_that_works(model):
    needed = plan_for(model, STORY).needed_tokens
    with pytest.raises(RequestError, match=f"needs {needed} tokens, but max_tokens is {needed - 1}"):
        plan_for(model, STORY, max_tokens=needed - 1)
    jsonschema.validate(json.loads(say(plan_for(model, STORY, max_tokens=needed), LONG).text), STORY)


@pytest.mark.parametrize(
    ("schema", "text"), [(STORY, LONG), ({"type": "integer"}, "1234"), (None, "Hello there")]
)
def test_output_that_uses_the_very_last_token_is_unchanged(model, schema, text):
    tokens = tokens_of(model, text)
    outcome = replay(plan_for(model, schema, max_tokens=len(tokens)), [*tokens, *model.end_ids])
    assert (outcome.text, outcome.end.reason, outcome.end.closure) == (text, "stop", None)
    assert outcome.end.completion_tokens == len(tokens)


def test_a_number_that_would_have_gone_on_is_reported_as_cut(model):
    outcome = say(plan_for(model, {"type": "integer"}, max_tokens=3), "12345")
    assert (outcome.text, outcome.end.reason, outcome.end.closure.cut) == ("123", "length", ("",))


@pytest.mark.parametrize("on_limit", ["report", "accept", "truncate"])
def test_plain_text_that_is_cut_ends_as_length(model, on_limit):
    outcome = say(plan_for(model, max_tokens=2, on_limit=on_limit), "one two three")
    assert (outcome.text, outcome.end.reason, outcome.end.closure) == ("one two", "length", None)


@pytest.mark.parametrize(
    ("on_limit", "choice", "reason"),
    [("report", "required", "length"), ("truncate", "required", "length"), ("accept", "auto", "stop")],
)
def test_a_cut_command_is_withheld(model, on_limit, choice, reason):
    plan = plan_for(model, tools=SHELL, tool_choice=choice, max_tokens=30, on_limit=on_limit)
    outcome = say(plan, call("rm -rf ./build/a/b/c/d/e/f/g/h"))
    assert (outcome.calls, outcome.text, outcome.end.reason) == ([], "", reason)
    assert outcome.end.closure == Closure("max_tokens", withheld=(WithheldCall("shell", "unfinished"),))


@pytest.mark.parametrize(("on_limit", "reason"), [("report", "length"), ("accept", "tool_calls")])
def test_whole_calls_before_a_cut_one_are_delivered(model, on_limit, reason):
    plan = plan_for(model, tools=SHELL, tool_choice="required", max_tokens=45, on_limit=on_limit)
    outcome = say(plan, call("ls", "rm -rf " + "/x" * 40))
    assert (outcome.calls, outcome.end.reason) == ([("shell", {"command": "ls"})], reason)
    assert outcome.end.closure.withheld == (WithheldCall("shell", "unfinished"),)


def test_a_cut_call_beside_a_response_format_still_leaves_valid_content(model):
    outcome = say(plan_for(model, STORY, tools=SHELL, max_tokens=30), call("rm " + "/x" * 40))
    jsonschema.validate(json.loads(outcome.text), STORY)
    assert (outcome.calls, outcome.end.closure.filled, len(outcome.end.closure.withheld)) == ([], ("",), 1)


def test_a_key_that_ends_in_a_colon_is_closed_without_a_stray_space(model):
    schema = tool("t", **{"a:b,c": STRING, "x: y": STRING}).parameters
    text = '{"a:b,c": "one two three four five six", "x: y": "seven"}'
    for budget in range(plan_for(model, schema).needed_tokens, 30):
        jsonschema.validate(json.loads(say(plan_for(model, schema, max_tokens=budget), text).text), schema)


class TestLoops:
    @pytest.mark.parametrize(("on_limit", "reason"), [("report", "length"), ("accept", "stop")])
    def test_only_the_value_that_loops_is_closed(self, model, on_limit, reason):
        script = Script('{"title": "', loop="la ", then=Script(', "done": true}'))
        outcome = say(plan_for(model, STORY, on_limit=on_limit), script)
        assert json.loads(outcome.text)["done"] is True
        assert (outcome.end.reason, outcome.end.closure) == (reason, Closure("loop", cut=("/title",)))
        assert outcome.end.completion_tokens < 1150

    @pytest.mark.parametrize("family", ["glm47", "qwen3_xml", "gemma4", "pythonic", "hermes"])
    def test_a_looping_argument_is_closed_only_under_accept(self, family):
        model = stand_in(family)
        layout = type(model.layout)(model.layout.format, {})
        opening = (
            layout.calls_open.spell()
            + layout.head.spell(name="shell")
            + layout.encoding.write('{"command": "a')
        )
        script = Script(opening, loop=" la", then=Script(layout.tail.spell()))
        options = {"tools": SHELL, "tool_choice": "required", "start": "closed"}
        accepted, reported = (
            say(plan_for(model, on_limit=mode, **options), script) for mode in ("accept", "report")
        )
        assert accepted.calls[0][1]["command"].startswith("a la la")
        assert (accepted.end.reason, accepted.end.closure) == (
            "tool_calls",
            Closure("loop", cut=("/command",)),
        )
        assert (reported.calls, reported.end.reason, reported.end.closure.cause) == ([], "length", "loop")

    @pytest.mark.parametrize("commands", [["ls"], ["ls", "pwd"], [" ".join(map(str, range(99)))]])
    def test_endless_calls_are_delivered_once(self, model, commands):
        again = ", " + call(*commands, close="").removeprefix("<tool_call>[")
        outcome = say(
            plan_for(model, tools=SHELL, tool_choice="required"), Script(call(*commands, close=""), again)
        )
        assert [arguments["command"] for _, arguments in outcome.calls] == commands
        assert (outcome.end.reason, outcome.end.closure.cause) == ("length", "loop")
        assert outcome.end.closure.withheld[0] == WithheldCall("shell", "repeated")
        assert outcome.end.completion_tokens <= max(1150, 7 * len(tokens_of(model, again)))

    def test_a_call_that_is_meant_three_times_is_delivered_three_times(self, model):
        outcome = say(plan_for(model, tools=SHELL), call("roll", "roll", "roll"))
        assert (len(outcome.calls), outcome.end.reason, outcome.end.closure) == (3, "tool_calls", None)

    @pytest.mark.parametrize(("item", "count"), [(0, 400), ("a rather longer item", 120)])
    def test_repetition_that_the_schema_demands_is_left_alone(self, model, item, count):
        text = json.dumps([item] * count)
        outcome = say(plan_for(model, {"type": "array", "minItems": count}), text)
        assert (outcome.text, outcome.end.reason, outcome.end.closure) == (text, "stop", None)

    def test_a_long_paragraph_that_repeats_is_a_loop(self, model):
        paragraph = "".join(f" word{n}" for n in range(100, 200))
        outcome = say(plan_for(model), Script("", paragraph))
        assert outcome.end.closure == Closure("loop")
        assert outcome.end.completion_tokens < 5 * len(tokens_of(model, paragraph))

    @pytest.mark.parametrize("lead", ["", "a", "a b"])
    def test_a_value_that_loops_on_a_split_character_is_closed_between_two(self, model, lead):
        script = Script('{"title": "' + lead, loop="😀", then=Script(', "done": true}'))
        outcome = say(plan_for(model, STORY), script)
        assert (json.loads(outcome.text)["done"], outcome.end.closure) == (True, Closure("loop", ("/title",)))

    def test_honest_long_output_is_left_alone(self, model):
        text = json.dumps([{"id": n, "state": "open"} for n in range(150)])
        assert say(plan_for(model, {"type": "array"}), text).text == text

    def test_plain_text_that_loops_ends_unless_length_was_asked_for(self, model):
        looping = say(plan_for(model), Script("", "again and "))
        asked = say(
            plan_for(model, max_tokens=400, stopping=Stopping(ignore_eos=True)), Script("", "again and ")
        )
        assert (looping.end.reason, looping.end.closure.cause) == ("length", "loop")
        assert (asked.end.completion_tokens, asked.end.closure) == (400, None)


class TestValidatorKeywords:
    def test_a_refused_value_is_chosen_again_by_the_model(self, model):
        outcome = say(
            plan_for(model, NAMES), Script('["oak", "oak", "fir"]', then=Script('["oak", "elm", "fir"]'))
        )
        assert (json.loads(outcome.text), outcome.end.closure) == (["oak", "elm", "fir"], None)
        assert outcome.turn.resumes == {"rewind": 1}

    def test_a_model_that_insists_still_gives_a_valid_answer(self, model):
        outcome = say(plan_for(model, ROUTE), '["north", "north", "north"]')
        assert sorted(json.loads(outcome.text)) == ["east", "north", "south"]

    def test_when_the_tries_run_out_the_answer_is_closed_and_says_so(self, model):
        outcome = say(plan_for(model, NAMES), '["oak", "oak"]', limits=Limits(max_rewinds=0))
        jsonschema.validate(json.loads(outcome.text), NAMES)
        assert (outcome.end.reason, outcome.end.closure.cause) == ("length", "invalid_output")

    def test_an_invalid_call_is_never_delivered(self, model):
        plan = plan_for(model, tools=(tool("go", route=NAMES),))
        text = '<tool_call>[{"name": "go", "arguments": {"route": ["east", "east", "east"]}}]</tool_call>'
        outcome = say(plan, text, limits=Limits(max_rewinds=0))
        assert (outcome.calls, outcome.end.closure.withheld) == ([], (WithheldCall("go", "invalid"),))

    def test_a_duplicate_key_is_not_delivered(self, model):
        outcome = say(plan_for(model, {"type": "object"}), '{"a": 1, "a": 2, "b": "' + "pad " * 20 + '"}')
        keys = json.loads(outcome.text, object_pairs_hook=lambda pairs: [key for key, _ in pairs])
        assert keys[0] == "a" and len(keys) == len(set(keys))

    def test_under_auto_a_tool_that_cannot_be_served_is_left_out(self, model):
        broken = Tool("broken", None, {"properties": {"a": {"enum": []}}, "required": ["a"]})
        assert [name for name, _ in plan_for(model, tools=(broken, *SHELL)).compiled.left_out] == ["broken"]
        with pytest.raises(RequestError, match="broken") as refusal:
            plan_for(model, tools=(broken,), tool_choice="required")
        assert refusal.value.param == "tools[0].function.parameters"


class TestIllegalTokens:
    def test_one_is_dropped_and_the_turn_goes_on(self, model):
        outcome = say(plan_for(model, STORY), Script(LONG, fault="illegal", at=9, then=Script(LONG)))
        assert (outcome.text, outcome.end.reason, outcome.turn.illegal_tokens) == (LONG, "stop", 1)

    def test_too_many_abort_the_turn(self, model):
        outcome = say(plan_for(model, STORY), Script(LONG, fault="illegal"))
        assert isinstance(outcome.end, Failed) and isinstance(outcome.end.error, GenerationFault)
        assert ("token 0" in outcome.end.error.message, outcome.turn.illegal_tokens) == (True, 4)

    def test_an_early_end_token_is_one(self, model):
        outcome = drive(plan_for(model, STORY), lambda job: model.end_ids)
        assert isinstance(outcome.end, Failed)

    def test_a_padding_id_is_one_even_with_no_grammar(self):
        model = stand_in("glm47")
        padding, hello = model.vocabulary.size - 1, tokens_of(model, "Hi<|user|>")
        outcome = drive(plan_for(model, start="closed"), lambda job: hello if job.rules.banned else [padding])
        assert (outcome.text, outcome.turn.illegal_tokens) == ("Hi", 1)


class TestStopping:
    @pytest.mark.parametrize(("include", "text"), [(False, "one tw"), (True, "one two th")])
    def test_a_stop_string_ends_free_text_across_tokens(self, model, include, text):
        stopping = Stopping(("never", "o th"), include_stop_string=include)
        outcome = say(plan_for(model, stopping=stopping), "one two three")
        assert (outcome.text, outcome.end.reason, outcome.end.stopped_by) == (text, "stop", "o th")

    def test_text_that_only_began_like_a_stop_string_is_sent(self, model):
        assert say(plan_for(model, stopping=Stopping(("three!",))), "two three").text == "two three"

    def test_a_stop_token_ends_free_text(self, model):
        (comma,) = tokens_of(model, ",")
        outcome = say(plan_for(model, stopping=Stopping(token_ids=frozenset([comma]))), "one, two")
        assert (outcome.text, outcome.end.stopped_by) == ("one", comma)

    def test_the_constraint_outranks_every_wish(self, model):
        quote, text = tokens_of(model, '"'), '{"title": "a, b", "done": true}'
        wishes = Stopping((",",), frozenset(tokens_of(model, ",") + quote), min_tokens=99, ignore_eos=True)
        assert say(plan_for(model, STORY, stopping=wishes), text).text == text
        assert say(plan_for(model, tools=SHELL, stopping=Stopping(("rm",))), call("rm x")).calls
        narrow = say(plan_for(model, STORY, stopping=Stopping(allowed_token_ids=tuple(quote))), text)
        jsonschema.validate(json.loads(narrow.text), STORY)

    def test_min_tokens_holds_off_the_end_and_stop_strings(self, model):
        outcome = say(plan_for(model, stopping=Stopping((".",), min_tokens=4)), "a. b c d. e")
        assert outcome.text == "a. b c d"


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("json", STORY),
        Constraint("json", NAMES | {"minItems": 3}),
        Constraint("regex", r"[a-z]{3,}@é+\.(com|org)"),
        Constraint("grammar", 'start: "(" start* ")" | /[α-ω]+/'),
    ],
    ids=lambda constraint: constraint.kind,
)
@pytest.mark.parametrize("on_limit", ["report", "truncate"])
def test_the_answer_does_not_depend_on_how_tokens_are_grouped(model, constraint, on_limit):
    for seed in range(6):
        plan = plan_for(model, constraint=constraint, max_tokens=20 + 7 * seed, on_limit=on_limit)

        def source(job, seed=seed):
            return random_source(model, seed + len(job.generated) + len(job.rules.banned))(job)

        one, many = drive(plan, source), drive(plan, source, group=7)
        assert one.whole == many.whole
        assert one.end.completion_tokens <= plan.budget_tokens
        assert on_limit == "truncate" or plan.compiled.answer.content.accepts(one.text)
