"""The sample turns. Their words are *sentinels*: no template holds them, so all around them is markup."""

from dataclasses import dataclass
from typing import Any

QUESTION, FOLLOW_UP, RESULT = "Zqask", "Zqagain", "Zqresult"
TEXT, THOUGHT = "Zqtext", "Zqthought"
NAMES = ("zqfirst", "zqsecond")
IDS = ("zqid0000a", "zqid0000b")  # nine letters and digits, as Mistral's templates demand
KEYS = ("zqka", "zqkb")  # in alphabetical order, since some templates sort them
VALUES = ("Zqva", "Zqvb")
NUMBER = 7310

_ONE = {KEYS[0]: VALUES[0]}
_TYPES: dict[str, dict[str, Any]] = {
    KEYS[0]: {"type": "string"},
    KEYS[1]: {"type": "string"},
    "zqnumber": {"type": "integer"},
    "zqboolean": {"type": "boolean"},
    "zqnull": {"type": "null"},
    "zqarray": {"type": "array", "items": {"type": "string"}},
    "zqobject": {
        "type": "object",
        "properties": {"zqinner": {"type": "array", "items": {"type": "boolean"}}},
        "additionalProperties": {"type": "string"},
    },
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": "A value."} for key, schema in _TYPES.items()},
    "required": [],
}
NOT_STRINGS: dict[str, Any] = {
    "number": NUMBER,
    "object": {"zqinner": [True, False], "zqother": VALUES[0]},
    "array": list(VALUES),
    "boolean": True,
    "null": None,
}
AWKWARD = 'Say "é" & <b>it\'s</b>\n  a\\b'


@dataclass(frozen=True, slots=True)
class Sample:
    """A turn for the template to write."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[dict[str, Any], ...] = ()  # their arguments; the tools are `NAMES`, in order
    thinking: bool = True  # the template's switch
    followed: bool = False  # by the next message


SAMPLES = {
    "text": Sample(TEXT),
    "text, not thinking": Sample(TEXT, thinking=False),
    "text, followed": Sample(TEXT, followed=True),
    "reasoning and text": Sample(TEXT, THOUGHT),
    "one string": Sample(calls=(_ONE,)),
    "one string, followed": Sample(calls=(_ONE,), followed=True),
    "two strings": Sample(calls=(dict(zip(KEYS, VALUES, strict=True)),)),
    "no arguments": Sample(calls=({},)),
    "two calls": Sample(calls=(_ONE, _ONE)),
    "two calls with no arguments": Sample(calls=({}, {})),
    "reasoning and a call": Sample(reasoning=THOUGHT, calls=({},)),
    "text and a call": Sample(TEXT, calls=({},)),
    **{kind: Sample(calls=({f"zq{kind}": value},)) for kind, value in NOT_STRINGS.items()},
    "awkward string": Sample(calls=({KEYS[0]: AWKWARD},)),
}


@dataclass(frozen=True, slots=True)
class Rendered:
    """What a template wrote after the user's question. A sample that it refused is absent."""

    prompts: list[str]  # with thinking on, then off
    turns: dict[str, str]
    ids: str = "random"  # the shape of call ids that it needs
    refusal: str = ""  # why it wrote no call, if it raised
    by_example: bool = False  # it writes no calls, so those in `turns` follow the example in its prompt
