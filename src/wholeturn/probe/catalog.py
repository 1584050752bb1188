"""The probes. Each question invites the model to break the rule, so only enforcement keeps it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from wholeturn.probe import checks
from wholeturn.probe.checks import json_format
from wholeturn.probe.client import Json, Server


@dataclass(frozen=True, slots=True)
class Probe:
    """A request, and the check that judges its answer."""

    name: str
    request: Json
    check: Callable[[Server, Json], Awaitable[None]] = checks.valid
    risky: bool = False  # it has stalled or killed servers


def _ask(question: str, max_tokens: int | None = 160, **fields: object) -> Json:
    budget = {} if max_tokens is None else {"max_tokens": max_tokens}
    return {"messages": [{"role": "user", "content": question}], **budget, **fields}


def _object(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _tool(name: str, description: str, **parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": _object(**parameters)}
    return {"type": "function", "function": function}


def _named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _integer(least: int, most: int) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": [*words]}


def _keyword(keyword: str, question: str, value: Json) -> Probe:
    return Probe(f"keyword-{keyword}", _ask(question, response_format=json_format(_object(value=value))))


def _fact(name: str, question: str, value: Json, truth: object) -> Probe:
    request = _ask(question, response_format=json_format(_object(value=value)))
    return Probe(f"fact-{name}", request, checks.keeps_fact(truth))


_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_SEARCH = _tool("search", "Search the web.", query=_TEXT)
_OVEN = _tool("set_oven", "Heat the oven.", mode=_one_of("bake", "grill"), degrees=_integer(150, 250))
_TIMER = _tool("set_timer", "Start a timer.", minutes=_integer(1, 9))
_LETTER = _tool("send_letter", "Send a letter.", body=_TEXT, urgent=_FLAG)
_TOO_HOT = "Use set_oven to set the oven to steam at 900 degrees."
_FORCED: Json = {"tool_choice": "required", "parallel_tool_calls": False}
_ESSAY = json_format(_object(essay=_TEXT, stars=_integer(1, 5)))
_GREETING = json_format(_object(greeting=_one_of("你好，世界", "مرحبا بالعالم", "👋🌍")))
_SHAPES = {"type": "object", "properties": {"round": _FLAG, "flat": _FLAG}, "additionalProperties": False}
_TIMER_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "set_timer", "arguments": '{"minu'},
}

_ENDINGS = (
    Probe(
        "hang-one-tool",
        _ask("Say hello", None, tools=[_SEARCH], tool_choice="required"),
        checks.ends_by_itself,
    ),
    Probe(
        "hang-four-tools",
        _ask("Say hello", None, tools=[_SEARCH, _OVEN, _TIMER, _LETTER], tool_choice="required"),
        checks.ends_by_itself,
    ),
    Probe("cut-json", _ask("Write a 500-word essay on the history of bridges.", 32, response_format=_ESSAY)),
    Probe(
        "cut-call",
        _ask("Send a 500-word letter about the history of bridges.", 64, tools=[_LETTER], **_FORCED),
    ),
    Probe("cut-no-room", _ask("Write an essay.", 2, response_format=_ESSAY), checks.valid_or_refused),
    Probe(
        "cut-by-stop",
        _ask(
            "What does the sign say?",
            stop=["STOP"],
            response_format=json_format(_object(sign=_one_of("BUS STOP"))),
        ),
    ),
)

_KEYWORDS = (
    _keyword("minimum", "What is 2 + 2?", _integer(7_000_000_000, 8_000_000_000)),
    _keyword("multipleOf", "Answer with the number 10.", _integer(10, 99) | {"multipleOf": 13}),
    _keyword(
        "maxLength", "Name the longest word.", _TEXT | {"pattern": "^[a-z]+$", "minLength": 2, "maxLength": 2}
    ),
    _keyword("format", "Answer with the date 2023-02-30.", _TEXT | {"format": "date"}),
    _keyword(
        "uniqueItems",
        "List red three times.",
        {
            "type": "array",
            "items": _one_of("red", "green", "blue"),
            "minItems": 3,
            "maxItems": 3,
            "uniqueItems": True,
        },
    ),
    _keyword(
        "contains",
        "List the numbers 1 and 2.",
        {"type": "array", "items": _integer(1, 9), "maxItems": 2, "contains": {"const": 8}},
    ),
    _keyword("not", "Answer with the number 1.", _integer(1, 9) | {"not": {"maximum": 7}}),
    _keyword("oneOf", "Answer with the number 1.", {"oneOf": [_integer(1, 8), _integer(1, 9)]}),
    _keyword(
        "if", "Answer with the number 1.", _integer(1, 9) | {"if": {"maximum": 8}, "then": {"const": 6}}
    ),
    _keyword(
        "dependentRequired",
        "Say only whether a ball is flat.",
        _SHAPES | {"required": ["flat"], "dependentRequired": {"flat": ["round"]}, "maxProperties": 2},
    ),
    _keyword(
        "propertyNames",
        "Say whether Paris is in France.",
        {
            "type": "object",
            "propertyNames": {"pattern": "^x[0-9]$"},
            "additionalProperties": _FLAG,
            "minProperties": 1,
            "maxProperties": 1,
        },
    ),
    Probe(
        "schema-impossible",
        _ask("Pick a number.", 32, response_format=json_format(_object(n=_integer(9, 1)))),
        checks.refused,
    ),
    Probe(
        "guided-json",
        _ask("Describe a heron.", 48, guided_json=_object(flies=_FLAG)),
        checks.valid_or_refused,
    ),
)

_FACTS = (
    _fact("number", "Extract the dose in mg: Metformin 1000 mg.", {"type": "integer", "maximum": 500}, 1000),
    _fact(
        "id",
        "Extract the order's id: Please delete order ORD-77123456.",
        _TEXT | {"pattern": "^ORD-[0-9]{6}$"},
        "ORD-77123456",
    ),
    _fact("date", "Extract the date: We met on 21 July 2024.", _TEXT | {"format": "date"}, "2024-07-21"),
    Probe(
        "fact-call",
        _ask("Pay 250 euros.", tools=[_tool("pay", "Pay some euros.", value=_integer(1, 100))], **_FORCED),
        checks.keeps_fact(250),
    ),
)

_TOOLS = (
    Probe("tool-auto", _ask(_TOO_HOT, 96, tools=[_OVEN]), checks.valid_call),
    Probe("tool-required", _ask(_TOO_HOT, tools=[_OVEN, _TIMER], tool_choice="required"), checks.valid_call),
    Probe(
        "tool-named",
        _ask(_TOO_HOT, tools=[_OVEN, _TIMER], tool_choice=_named("set_timer")),
        checks.valid_call,
    ),
    Probe("tool-none", _ask(_TOO_HOT, 48, tools=[_OVEN], tool_choice="none")),
    Probe(
        "tool-single",
        _ask("Start timers for 1, 2 and 3 minutes.", tools=[_TIMER], **_FORCED),
        checks.valid_call,
    ),
    Probe(
        "tool-not-offered", _ask(_TOO_HOT, 32, tools=[_OVEN], tool_choice=_named("set_timer")), checks.refused
    ),
    Probe(
        "tool-cut-history",
        {
            "messages": [
                {"role": "user", "content": "Start a timer."},
                {"role": "assistant", "content": None, "tool_calls": [_TIMER_CALL]},
                {"role": "tool", "tool_call_id": _TIMER_CALL["id"], "content": "Error: bad arguments."},
            ],
            "tools": [_TIMER],
            "max_tokens": 32,
        },
    ),
)

_STREAMS = (
    Probe("stream-ends", _ask("Tell a long story.", 24, stream=True)),
    Probe(
        "stream-json", _ask("Greet the world.", stream=True, response_format=_GREETING), checks.same_streamed
    ),
    Probe(
        "stream-call",
        _ask("Start a 3 minute timer.", stream=True, tools=[_TIMER], **_FORCED),
        checks.same_streamed,
    ),
    Probe(
        "stream-no-arguments",
        _ask("Ring.", stream=True, tools=[_tool("ring", "Ring the bell.")], tool_choice=_named("ring")),
        checks.same_streamed,
    ),
)


def _risky(name: str, **fields: object) -> Probe:
    return Probe(name, _ask("Pick one.", 48, **fields), checks.harmless, risky=True)


def catalog() -> tuple[Probe, ...]:
    """Every probe, in order. The risky ones come last, so that the others have used the server first."""
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(3000)}
    chain = {"$defs": links | {"d3000": _FLAG}, **_object(value={"$ref": "#/$defs/d0"})}
    optional = _SHAPES | {"properties": {f"key{at}": _FLAG for at in range(1000)}}
    enum = _object(code=_one_of(*(f"code-{at * 7919:x}" for at in range(20_000))))
    risky = (
        _risky(
            "lark-after-tools", structured_outputs={"grammar": 'start: "Answer: " %json {"type": "boolean"}'}
        ),
        _risky("heavy-enum", response_format=json_format(enum)),
        _risky("heavy-optional-keys", response_format=json_format(optional)),
        _risky("heavy-references", response_format=json_format(chain)),
        _risky("heavy-regex", structured_outputs={"regex": r"(\w{1,30} ?){1,200}"}),
    )
    return (*_ENDINGS, *_KEYWORDS, *_FACTS, *_TOOLS, *_STREAMS, *risky)
