"""Reads JSON that may stop anywhere. Finished values go to the C scanner; only the open spine is ours."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

MAX_NESTING = 200

_BLANK = re.compile(r"[ \t\r\n]*")
_OPEN_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)(?:\.|(?:\.\d+)?(?:[eE][+-]?\d*)?))?", re.ASCII)
_STRING_BODY = re.compile(
    r"""(?: [^"\\\x00-\x1f\ud800-\udfff]+ | \\["\\/bfnrt] | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2} )*+""",
    re.VERBOSE,
)
_OPEN_ESCAPE = re.compile(
    r"""(?: \\u[dD][89abAB][0-9a-fA-F]{2} (?:\\(?:u(?:[dD](?:[c-fC-F][0-9a-fA-F]?)?)?)?)?
          | \\(?:u(?![dD][c-fC-F])[0-9a-fA-F]{0,3})? )?""",
    re.VERBOSE,
)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")
_WORDS = {"true": "boolean", "false": "boolean", "null": "null"}


class Malformed(ValueError):
    """No JSON that we deliver starts like this."""

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = offset
        self.reason = reason


class Member(NamedTuple):
    """A finished value. In an array or at the root, `key` is "" and `key_start` is `start`."""

    key: str
    value: Any
    key_start: int
    start: int
    end: int


@dataclass(slots=True)
class Scalar:
    """A scalar that the text ends in."""

    kind: str
    start: int
    text: str = ""  # decoded, for a string
    escape: str = ""  # an escape that was cut, as written


@dataclass(slots=True)
class Container:
    kind: str
    start: int
    members: list[Member] = field(default_factory=list)
    # What came last: "member" covers the opening bracket, and "colon" covers part of a value.
    after: Literal["member", "comma", "part of key", "key", "colon"] = "member"
    key: Scalar | None = None
    child: Open | None = None
    end: int | None = None  # set by `reopen` only


Open = Scalar | Container


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError("a number is not finite")
    return number


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_duplicates, parse_float=_finite, parse_constant=_finite
)


def finished(text: str, at: int) -> tuple[Any, int] | None:
    """The value at `at` and its end. None if it is cut, repeats a key, or holds what JSON cannot carry."""
    try:
        value, end = _DECODER.raw_decode(text, at)
        if _SURROGATE.search(text, at, end):
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return value, end


def skip_blanks(text: str, at: int) -> int:
    found = _BLANK.match(text, at)
    return found.end() if found else at


def read(text: str) -> Member | Open | None:
    """The whole value, the value that is still open, or None before it has begun."""
    start = skip_blanks(text, 0)
    root = _value(text, start, depth=0)
    if isinstance(root, Member) and (after := skip_blanks(text, root.end)) < len(text):
        raise Malformed(after, "text follows the JSON value")
    return root


def reopen(text: str, start: int) -> Container:
    """The members of a finished object or array."""
    return _container(text, start, depth=0)


def spine(root: Open) -> list[Open]:
    """The open values, outermost first."""
    values = [root]
    while isinstance(last := values[-1], Container) and last.child is not None:
        values.append(last.child)
    return values


def _value(text: str, at: int, depth: int) -> Member | Open | None:
    if at == len(text):
        return None
    first = text[at]
    if first in "-0123456789" and _OPEN_NUMBER.fullmatch(text, at):
        return Scalar("number", at, text[at:])
    if found := finished(text, at):
        return Member("", found[0], at, at, found[1])
    if first in "{[":
        if depth >= MAX_NESTING:
            raise Malformed(at, f"values nest more than {MAX_NESTING} deep")
        return _container(text, at, depth)
    if first == '"':
        return _string(text, at)
    for word, kind in _WORDS.items():
        if word.startswith(text[at : at + 6]):
            return Scalar(kind, at, text[at:])
    raise Malformed(at, "this is not a JSON value, or the number is not finite")


def _string(text: str, start: int) -> Scalar:
    body = _STRING_BODY.match(text, start + 1)
    assert body is not None
    if not _OPEN_ESCAPE.fullmatch(text, body.end()):
        raise Malformed(body.end(), "a string holds a control character, a bad escape or half a character")
    decoded = json.loads(f'"{body[0]}"') if "\\" in body[0] else body[0]
    return Scalar("string", start, decoded, text[body.end() :])


def _container(text: str, start: int, depth: int) -> Container:
    keyed = text[start] == "{"
    frame = Container("object" if keyed else "array", start)
    keys: set[str] = set()
    at = start + 1
    while (at := skip_blanks(text, at)) < len(text):
        if text[at] == ("}" if keyed else "]"):
            frame.end = at + 1
            break
        if frame.members:
            if text[at] != ",":
                raise Malformed(at, "a comma is missing")
            frame.after, at = "comma", skip_blanks(text, at + 1)
        key, key_start = "", at
        if keyed:
            if (value_start := _key(text, at, frame, keys)) is None or frame.key is None:
                break
            key, at = frame.key.text, value_start
        value = _value(text, at, depth + 1)
        if not isinstance(value, Member):
            frame.child = value
            frame.after = "colon" if keyed or value is not None else frame.after
            break
        frame.members.append(Member(key, value.value, key_start, at, value.end))
        frame.after, frame.key, at = "member", None, value.end
    return frame


def _key(text: str, start: int, frame: Container, keys: set[str]) -> int | None:
    """Read a key and its colon into the frame. Returns where the value starts, if the text gets there."""
    if start == len(text):
        return None
    if text[start] != '"':
        raise Malformed(start, "a key must be a string")
    if (found := finished(text, start)) is None:
        frame.after, frame.key = "part of key", _string(text, start)
        return None
    if found[0] in keys:
        raise Malformed(start + 1, f"the key {found[0]!r} is repeated")
    keys.add(found[0])
    frame.after, frame.key = "key", Scalar("string", start, found[0])
    if (at := skip_blanks(text, found[1])) == len(text):
        return None
    if text[at] != ":":
        raise Malformed(at, "a colon is missing")
    return skip_blanks(text, at + 1)


def identity(value: Any) -> Any:
    """A key that is equal for equal JSON values: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value
