"""Random requests, and the judge of their answers, which shares no code with the product."""

import json
import re
from dataclasses import replace

import jsonschema

from tests.simulation import engine, model
from tests.support.turns import tool
from wholeturn.core.events import CallMade, TextDelta
from wholeturn.core.request import Chat, Constraint, Message, NamedTool, Request, Sampling, Stopping, Tool

STRING, DIGIT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    tool("_", name=STRING).parameters,
    tool("_", ["a"], a={"type": "boolean"}, b={"type": "array", "items": DIGIT}).parameters,
    {"type": "array", "items": {"type": "string", "maxLength": 1}, "minItems": 2, "uniqueItems": True},
    {"type": "integer", "minimum": 1, "not": {"multipleOf": 2}},
    tool("_", ["n"], n={"type": "integer", "minimum": 20, "maximum": 30}, e={"enum": ["A", "bc"]}).parameters,
    {"oneOf": [{"type": "string", "maxLength": 2}, {"type": "string", "pattern": "^[a-m]"}]},
]
TOOLS = (tool("f", name=STRING), tool("fg", ["n"], n=DIGIT, xs=SCHEMAS[2]), Tool("h"))
MANY_TOOLS = (*TOOLS, *(replace(TOOLS[n % 2], name=f"t{n}") for n in range(15)))  # so some are deferred
# Each with a regex that says the same.
PATTERNS = [
    (Constraint("regex", r"[a-z]+@é{1,2}"), r"[a-z]+@é{1,2}"),
    (Constraint("choice", ["a", "ab", 'é"']), 'a|ab|é"'),
    (Constraint("grammar", 'start: "[" /[a-z]+/ ("," /[0-9]/)* "]"'), r"\[[a-z]+(,[0-9])*\]"),
]
MODEST = "modest"  # a tenant that never has its share of the queue
BROKEN = Constraint("grammar", "start: missing")
KILLS_ITS_WORKER = Constraint("regex", "poison")
CONSTRAINTS = [None] * 3 + [Constraint("json", schema) for schema in SCHEMAS] + [each for each, _ in PATTERNS]
_VALIDATORS = {
    id(s): jsonschema.Draft202012Validator(s) for s in (*SCHEMAS, *(t.parameters for t in TOOLS[:2]))
}
_VALIDATORS[id(None)] = jsonschema.Draft202012Validator({"const": {}})


def draw_request(chance, number, stormy):
    def pick(**odds):
        return chance.choices(list(odds), list(odds.values()))[0]

    habit = pick(
        **{model.HONEST: 85, model.RAMBLES: 6, model.LOOPS: 3, model.NAN_ONCE: 3, model.NAN_ALWAYS: 2}
    )
    habit = habit if stormy else model.HONEST
    constraint, fields = chance.choice(CONSTRAINTS), {}
    if stormy and chance.random() < 0.03:
        constraint = chance.choice([BROKEN, KILLS_ITS_WORKER])
    elif stormy and chance.random() < 0.1:
        fields["fault"] = chance.choice(engine.FAULTS)
    tools = chance.choices([(), TOOLS, MANY_TOOLS], [65, 35, 0 if constraint else 10])[0]
    chat = Chat(
        (Message("user", f'{habit}{number:06} "name": "a1a1" 111 aaaa'),),
        tools,
        chance.choice(["auto", "none", "required", NamedTool("fg")]) if tools else "auto",
        chance.random() < 0.5,
        {"enable_thinking": chance.choice([True, False, None])},
        thinking_budget_tokens=chance.choice([None, None, 0, 3]),
    )
    unbounded = chance.random() < (0.15 if habit == model.LOOPS else 0.01)
    return Request(
        str(number),
        chat,
        constraint=constraint,
        sampling=Sampling(0.0) if tools is MANY_TOOLS else Sampling(chance.choice([0.0, 1.0]), seed=number),
        stopping=Stopping(('"',) if chance.random() < 0.1 else (), min_tokens=chance.choice([0, 0, 0, 4])),
        max_tokens=None if unbounded else chance.randint(4, 36 if tools else 16),
        n=2 if chance.random() < 0.03 else 1,
        on_limit=chance.choice(["report", "accept", "truncate"]),
        policy={"on_conflict": pick(error=2, force=1)},
        engine_fields=fields,
        streamed=chance.random() < 0.5,
        tenant=pick(**{"greedy": 97, MODEST: 3}),
    )


def draw_killer(chance, number):
    """It kills any engine that is asked for its token at one position."""
    request = draw_request(chance, number, stormy=False)
    fields = {"killer": (number, chance.choice([0, 1, 5, 17]))}
    chat = Chat(request.prompt.messages)
    return replace(
        request,
        prompt=chat,
        constraint=None,
        stopping=Stopping(min_tokens=30),
        max_tokens=30,
        n=1,
        engine_fields=fields,
    )


def judge(request, events):
    """Raise unless a choice that finished kept the promise."""
    *deltas, end = events
    chat, text = request.prompt, "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    calls = [delta.call for delta in deltas if isinstance(delta, CallMade)]
    must_call = chat.tool_choice not in ("auto", "none")
    assert end.completion_tokens <= (request.max_tokens or engine.CONTEXT_TOKENS), "over the budget"
    for call in calls:
        (offered,) = (each for each in chat.tools if each.name == call.name)
        assert chat.tool_choice in ("auto", "required", NamedTool(call.name)), "a call that was not allowed"
        _VALIDATORS[id(offered.parameters)].validate(_strict_json(call.arguments))
    assert len(calls) <= 1 or chat.parallel_calls, "parallel calls"
    assert (end.reason == "tool_calls") <= bool(calls) <= (end.reason != "stop"), "the wrong finish reason"
    if must_call:
        assert not text, "text before a required call"
        assert calls or (end.reason == "length" and end.closure and request.on_limit != "accept"), "no call"
    elif request.constraint and not calls:
        if request.on_limit == "truncate" and end.reason == "length":
            return
        assert end.reason != "length" or end.closure, "closed, and not said"
        if request.constraint.kind == "json":
            _VALIDATORS[id(request.constraint.source)].validate(_strict_json(text))
        else:
            assert re.fullmatch(next(same for each, same in PATTERNS if each is request.constraint), text), (
                text
            )
    elif not request.stopping.min_tokens:
        assert not any(string in text for string in request.stopping.strings), "a stop string was sent"


def _strict_json(text):
    def unique(pairs):
        assert len(dict(pairs)) == len(pairs), "a duplicate key"
        return dict(pairs)

    return json.loads(text, object_pairs_hook=unique)
