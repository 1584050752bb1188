"""Where the model was overruled, how sure it was, the trace, and arguments as they are written."""

import json
import math

import pytest

from tests.support.meaning import meaning
from tests.support.models import compiler_for, smollm2, stand_in
from tests.support.scripted import Script, tokens_of
from tests.support.turns import Outcome, drive, plan_for, say, tool
from wholeturn.core.events import ArgumentsDelta, CallBegun, CallMade, Logprobs
from wholeturn.core.job import Step, TokenScore
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Extras, Policy
from wholeturn.turn.turn import Turn

STRING = {"type": "string"}
REVIEW = tool("t", who=STRING, mood={"enum": ["good", "bad", "mixed"]}, stars={"type": "integer"}).parameters


def scored(plan, *pieces):
    """A piece is text that is certain, or tokens with probabilities, of which the first is taken."""
    model, tokens, scores = plan.model, [], []
    for piece in pieces:
        choices = [{token: 1.0} for token in tokens_of(model, piece)] if isinstance(piece, str) else []
        for choice in choices or [{tokens_of(model, text)[0]: p for text, p in piece.items()}]:
            ranked = sorted(((token, math.log(p)) for token, p in choice.items()), key=lambda pair: -pair[1])
            tokens.append(next(iter(choice)))
            scores.append(TokenScore(math.log(choice[tokens[-1]]), tuple(ranked)))
    turn = Turn(plan, compiler_for(model), Limits(), 0, "nonce")
    turn.next_job()
    return Outcome(turn.feed(Step((*tokens, model.end_ids[0]), (*scores, TokenScore(0.0)))), turn)


def test_each_value_gets_its_probability_and_spacing_does_not_count():
    plan = plan_for(smollm2(), REVIEW, extras=Extras(confidence=True))
    outcome = scored(
        plan,
        *('{"who":', {' "': 0.5, '"': 0.5}, {"Ann": 0.8, "Bob": 0.2}, {'",': 0.6, '"': 0.3, "e": 0.1}),
        *(' "mood": "', {"bad": 0.6, "good": 0.3, "mi": 0.05}, {'",': 0.2, "ly": 0.3}),
        *(' "stars": ', {"4": 0.5, "5": 0.5}, {"}": 0.7, "\n": 0.2, "0": 0.1}),
    )
    found = {field.pointer: field for field in outcome.end.confidence}
    expected = {"/who": 0.8 * 0.9, "/mood": 0.6, "/stars": 0.5 * 0.9, "": 0.72 * 0.6 * 0.45}
    assert {place: field.probability for place, field in found.items()} == pytest.approx(expected)
    others = {other.value: other.probability for other in found["/mood"].alternatives}
    assert others == pytest.approx({"good": 0.3, "mixed": 0.05})
    assert not any(isinstance(event, Logprobs) for event in outcome.events)


def test_filler_has_no_confidence():
    plan = plan_for(smollm2(), REVIEW, extras=Extras(confidence=True))
    turn = Turn(plan, compiler_for(plan.model), Limits(), 0, "nonce")
    turn.next_job()
    tokens = tuple(tokens_of(plan.model, '{"who": "Ann'))
    end = Outcome(turn.feed(Step(tokens, (TokenScore(-0.1),) * len(tokens))) + turn.expire(), turn).end
    assert (end.closure.filled, [field.pointer for field in end.confidence]) == (
        ("/mood", "/stars"),
        ["", "/who"],
    )


@pytest.mark.parametrize("family", ["glm47", "qwen3_xml", "gemma4", "hermes"])
def test_arguments_have_confidence_in_every_encoding(family):
    model = stand_in(family)
    layout = type(model.layout)(model.layout.format, {})
    call = (
        layout.calls_open.spell()
        + layout.head.spell(name="t")
        + layout.encoding.write('{"who": "Q", "stars": 4}')
    )
    before, _, after = (call + layout.tail.spell() + layout.calls_close.spell()).partition("Q")
    tools = (tool("t", who=STRING, stars={"type": "integer"}),)
    plan = plan_for(model, tools=tools, start="closed", extras=Extras(confidence=True))
    found = {
        f.pointer: f.probability for f in scored(plan, before, {"Q": 0.25, "R": 0.25}, after).end.confidence
    }
    assert (found["/0/who"], found["/0/stars"]) == pytest.approx((0.25, 1.0))


@pytest.mark.parametrize(
    ("pieces", "overruled"),
    [
        (('{"who": "A", "', {"m": 0.01, "feel": 0.9}, 'ood": "bad", "stars": 1}'), ("/mood",)),
        (('{"who": "A", "mood": "bad", "stars": ', {"1": 0.01, "[": 0.9}, "}"), ("/stars",)),
        (('{"who": "A", "mood": "', {"bad": 0.05, "good": 0.9}, '", "stars": 1}'), ()),
        (('{"who": "A", "', {"m": 0.3, "feel": 0.31}, 'ood": "bad", "stars": 1}'), ("/mood",)),
        (({"{": 0.01, "Sure": 0.9}, '"who": "A", "mood": "bad", "stars": 1}'), ()),
    ],
    ids=["a key", "a type", "its own draw", "a close call", "before the value"],
)
def test_any_preference_that_a_mask_forbade_is_named(pieces, overruled):
    end = scored(plan_for(smollm2(), REVIEW), *pieces).end
    assert (end.overruled, end.closure) == (overruled, None)


def test_a_list_that_a_mask_ended_is_named_though_the_wanted_token_began_alike():
    rows = {"type": "array", "items": tool("t", n=STRING).parameters, "maxItems": 1}
    plan = plan_for(smollm2(), tool("t", rows=rows).parameters)
    assert scored(plan, '{"rows": [{"n": "a"', {" }": 0.01, " },": 0.9}, "]}").end.overruled == ("/rows",)


def test_a_number_that_a_mask_ended_is_named_and_not_the_key_after_it():
    plan = plan_for(smollm2(), tool("t", a={"type": "integer"}, b=STRING).parameters)
    assert scored(plan, '{"a": 2', {",": 0.01, "**": 0.9}, ' "b": ""}').end.overruled == ("/a",)


def test_the_trace_shows_every_token_and_why_the_turn_was_steered():
    model = smollm2()
    plan = plan_for(model, REVIEW, max_tokens=30, extras=Extras(trace=True))
    outcome = drive(plan, meaning(model, {"who": "one two three " * 9, "mood": "mixed", "stars": 4}))
    trace = outcome.end.trace
    standing = [token for token in trace.tokens if not token.taken_back]
    assert "".join(token.text for token in standing) == outcome.text and len(standing) < len(trace.tokens)
    assert {token.origin for token in standing} == {"chosen", "forced", "written"}
    assert [(steer.reason, trace.tokens[steer.at].origin) for steer in trace.steers] == [
        ("budget", "written")
    ]
    assert "".join(token.text for token in standing if token.pointer == "/stars") == "4"
    assert trace.prompt == model.vocabulary.spell(plan.prompt.tokens).decode()
    assert json.loads(json.dumps(outcome.end.insights())).keys() == {"trace"}


def test_dropping_whitespace_leaves_the_model_its_tokens_and_their_scores():
    model, value = smollm2(), {"who": "one two three four five six", "mood": "mixed", "stars": 4}
    budget = len(tokens_of(model, json.dumps(value))) + 1
    plan = plan_for(model, REVIEW, max_tokens=budget, extras=Extras(trace=True, confidence=True))
    end = drive(plan, meaning(model, value, indent=4), score=TokenScore(-0.1)).end
    assert end.closure is None and "whitespace" in {steer.reason for steer in end.trace.steers}
    standing = [token for token in end.trace.tokens if not token.taken_back]
    assert json.loads("".join(token.text for token in standing)) == value
    assert {token.origin for token in standing if token.text.strip() in value["who"].split()} == {"chosen"}
    assert all(token.text.strip(' "{},:\n') == "" for token in end.trace.tokens if token.taken_back)
    assert {field.pointer: field.probability for field in end.confidence}["/who"] < math.exp(-0.59)


class TestStreamedArguments:
    FILE = " ".join(f"line {n}" for n in range(40))

    def outcome(self, family, *texts, **options):
        model = stand_in(family)
        layout = type(model.layout)(model.layout.format, {})
        calls = (
            layout.head.spell(name="w") + layout.encoding.write(json.dumps({"text": t})) + layout.tail.spell()
            for t in texts
        )
        script = layout.calls_open.spell() + layout.separator.spell().join(calls) + layout.calls_close.spell()
        plan = plan_for(
            model,
            tools=(tool("w", text=STRING),),
            start="closed",
            policy=Policy(stream_arguments=True),
            **options,
        )
        outcome = say(plan, Script(script))
        return outcome, [event for event in outcome.events if isinstance(event, ArgumentsDelta)]

    @pytest.mark.parametrize("family", ["glm47", "qwen3_xml", "gemma4", "hermes"])
    def test_deltas_add_up_to_each_call_and_parse_only_at_the_end(self, family):
        outcome, deltas = self.outcome(family, self.FILE, "b", self.FILE)
        made = [event for event in outcome.events if isinstance(event, CallMade)]
        begun = [(event.index, event.id) for event in outcome.events if isinstance(event, CallBegun)]
        assert begun == [(event.index, event.call.id) for event in made] and len(made) == 3
        for event in made:
            own = [delta.text for delta in deltas if delta.index == event.index]
            assert "".join(own) == event.call.arguments
            with pytest.raises(ValueError):
                json.loads("".join(own[:-1]))
        assert sum(delta.index == 0 for delta in deltas) > 8

    def test_a_cut_call_stays_unparsable_and_its_text_can_be_asked_for(self):
        outcome, deltas = self.outcome("glm47", self.FILE, max_tokens=80, extras=Extras(withheld_text=True))
        (withheld,) = outcome.end.closure.withheld
        assert (outcome.calls, outcome.end.reason) == ([], "length")
        sent = "".join(delta.text for delta in deltas)
        assert withheld.text.startswith(sent) and "line 3" in sent
        with pytest.raises(ValueError):
            json.loads(sent)
