"""Drives a `Turn` with no service and no event loop."""

import json
from dataclasses import dataclass, field, replace
from itertools import islice

from tests.support.models import compiler_for
from tests.support.scripted import Script, play, tokens_of
from wholeturn.core.errors import GenerationFault
from wholeturn.core.events import CallMade, Failed, Finished, ReasoningDelta, TextDelta
from wholeturn.core.job import Step
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Extras, Policy
from wholeturn.core.request import Chat, Constraint, Message, Request, Stopping, Tool
from wholeturn.planning.compiling import compile_constraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.turn.turn import Turn

TOLD_TOKENS = 30
_constraints = {}


def tool(name, required=None, /, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return Tool(name, None, schema | {"required": list(properties) if required is None else required})


def plan_for(
    model,
    schema=None,
    *,
    start="undecided",
    max_tokens=None,
    on_limit="report",
    constraint=None,
    stopping=None,
    policy=None,
    extras=None,
    streamed=True,
    says="Hi",
    **chat,
):
    policy, extras = policy or Policy(), extras or Extras()
    constraint = constraint or (None if schema is None else Constraint("json", schema))
    prompt = Chat((Message("user", says),), **chat)
    request = Request(
        "test",
        prompt,
        constraint=constraint,
        max_tokens=max_tokens,
        stopping=stopping or Stopping(),
        extras=extras,
        streamed=streamed,
    )
    spec = ConstraintSpec.of(request, policy.json_layout)
    if (key := (model, repr(spec))) not in _constraints:
        _constraints[key] = compile_constraint(spec, model, compiler_for(model), Limits())
    plan = Plan(request, model, _constraints[key], Prompt((100,), start), 8192, on_limit, policy=policy)
    plan.check_budget()
    return plan


@dataclass
class Outcome:
    events: list
    turn: Turn = field(compare=False)
    told: list = field(compare=False, default_factory=list)  # each attempt and complaint

    def _text(self, kind):
        return "".join(event.text for event in self.events if isinstance(event, kind))

    @property
    def reasoning(self):
        return self._text(ReasoningDelta)

    @property
    def text(self):
        return self._text(TextDelta)

    @property
    def calls(self):
        return [(e.call.name, json.loads(e.call.arguments)) for e in self.events if isinstance(e, CallMade)]

    @property
    def end(self):
        (ending,) = (event for event in self.events if isinstance(event, Finished | Failed))
        assert self.events[-1] is ending
        return ending

    @property
    def whole(self):
        return self.reasoning, self.text, self.calls, self.end


def drive(plan, source, group=1, limits=None, score=None):
    """`source(job)` yields tokens, which reach the turn `group` at a time."""
    turn = Turn(plan, compiler_for(plan.model), limits or Limits(), 0, "nonce")
    events, told = turn.begin(), []
    while not turn.done:
        if turn.to_render:
            told.append(turn.to_render.prompt.messages[-2:])
            turn.rendered(replace(plan.prompt, tokens=plan.prompt.tokens + (101,) * TOLD_TOKENS))
        tokens = iter(source(turn.next_job()))
        while turn.listening:
            step = tuple(islice(tokens, group))
            overruled = tuple(getattr(source, "overruled", {}).items())
            scores = score and (score,) * len(step)
            events += (
                turn.feed(Step(step, scores, overruled=overruled))
                if step
                else turn.recover(GenerationFault("no more tokens"))
            )
    return Outcome(events, turn, told)


def say(plan, script, group=1, limits=None):
    scripts = [Script(script) if isinstance(script, str) else script]

    def source(job):
        current, scripts[0] = scripts[0], scripts[0].then or scripts[0]
        return (0 if token == "illegal" else token for token in play(current, plan.model, job))

    return drive(plan, source, group, limits)


def replay(plan, tokens, group=1):
    """Feed exactly these tokens, with no mask to steer them."""
    return drive(plan, lambda job: tokens[len(job.generated) :][: job.max_new_tokens], group)


def tokens_of_turn(model, text):
    """For ../shared's turns, in which a marker between "before" and "after" is data, and so plain text."""
    before, found, rest = text.partition("before ")
    data, found_end, after = rest.partition(" after")
    return (
        tokens_of(model, before) + model.vocabulary.encode(found + data + found_end) + tokens_of(model, after)
    )
