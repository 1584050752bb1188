"""Reads JSON that may stop anywhere, and may come in pieces."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from wholeturn.schema.walk import pointer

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
_LEXEME = re.compile(
    r"""[ \t\r\n]*+ (?: "([^"\\\x00-\x1f\ud800-\udfff]*+)" | ([{}\[\],:"]) | ([^ \t\r\n{}\[\],:"]++) )""",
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
    """An object or an array that is still open."""

    kind: str
    start: int
    members: list[Member] = field(default_factory=list)
    # What came last: "member" covers the opening bracket, and "colon" covers part of a value.
    after: Literal["member", "comma", "part of key", "key", "colon"] = "member"
    key: Scalar | None = None
    child: Open | None = None
    keys: set[str] = field(default_factory=set)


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


def is_open_number(text: str) -> bool:
    return _OPEN_NUMBER.fullmatch(text) is not None


def skip_blanks(text: str, at: int) -> int:
    found = _BLANK.match(text, at)
    return found.end() if found else at


class Reader:
    """Each character is read once. `root` is the whole value, the open one, or None before it has begun."""

    def __init__(self, offset: int = 0) -> None:
        self.root: Member | Open | None = None
        self.frames: list[Container] = []  # the open containers, outermost first
        self.length = offset
        self._string: Scalar | None = None  # an open key or value
        self._unread = ""  # a number, a word or an escape that may go on

    def skim(self, more: str) -> None:
        """Like `feed`, but a container that is whole in this piece goes to the C scanner unopened."""
        self.feed(more, skim=True)

    def feed(self, more: str, *, skim: bool = False) -> None:
        """Raises Malformed."""
        text, base = self._unread + more, self.length - len(self._unread)
        self._unread = ""
        self.length += len(more)
        at = self._read_string(text, 0, base) if self._string else 0
        while found := _LEXEME.match(text, at):
            (string, sign, word), at = found.groups(), found.end()
            if string is not None:
                start = base + at - len(string) - 2
                self._take_string(string, start, base + at)
            elif word is not None:
                at = self._read_word(text, at - len(word), at, base)
            elif sign == '"':
                self._string = Scalar("string", base + at - 1)
                self._begin_string(self._string)
                at = self._read_string(text, at, base)
            elif sign in ",:":
                self._separate(sign, base + at - 1)
            elif sign in "]}":
                self._close(sign, base + at - 1)
            elif skim and (whole := finished(text, at - 1)):
                self._expect_value(base + at - 1)
                self._take(whole[0], base + at - 1, base + whole[1])
                at = whole[1]
            else:
                self._open(Container("object" if sign == "{" else "array", base + at - 1))

    # Steps that a subclass may watch

    def _open(self, frame: Container) -> None:
        if len(self.frames) >= MAX_NESTING:
            raise Malformed(frame.start, f"values nest more than {MAX_NESTING} deep")
        self._begin(frame)
        self.frames.append(frame)

    def _name(self, frame: Container, key: Scalar) -> None:
        if key.text in frame.keys:
            raise Malformed(key.start + 1, f"the key {key.text!r} is repeated")
        frame.keys.add(key.text)
        frame.after, frame.key = "key", key

    def _leave(self, frame: Container, end: int) -> None:
        self.frames.pop()
        if frame.kind == "object":
            self._take({member.key: member.value for member in frame.members}, frame.start, end)
        else:
            self._take([member.value for member in frame.members], frame.start, end)

    def _take(self, value: Any, start: int, end: int) -> None:
        if not self.frames:
            self.root = Member("", value, start, start, end)
            return
        frame = self.frames[-1]
        key = frame.key
        frame.members.append(Member(key.text if key else "", value, key.start if key else start, start, end))
        frame.after, frame.key, frame.child = "member", None, None

    # Syntax

    def _wants_key(self) -> bool:
        if not self.frames or (frame := self.frames[-1]).kind != "object":
            return False
        return frame.after in ("comma", "part of key") or (frame.after == "member" and not frame.members)

    def _expect_value(self, start: int) -> None:
        if not self.frames:
            if isinstance(self.root, Member):
                raise Malformed(start, "text follows the JSON value")
        elif (frame := self.frames[-1]).after != "colon":
            if frame.after == "key":
                raise Malformed(start, "a colon is missing")
            if frame.after == "member" and frame.members:
                raise Malformed(start, "a comma is missing")
            if frame.kind == "object":
                raise Malformed(start, "a key must be a string")

    def _begin(self, value: Open) -> None:
        self._expect_value(value.start)
        if self.frames:
            self.frames[-1].after, self.frames[-1].child = "colon", value
        else:
            self.root = value

    def _begin_string(self, string: Scalar) -> None:
        if self._wants_key():
            self.frames[-1].after, self.frames[-1].key = "part of key", string
        else:
            self._begin(string)

    def _take_string(self, text: str, start: int, end: int) -> None:
        if self._wants_key():
            self._name(self.frames[-1], Scalar("string", start, text))
        else:
            self._expect_value(start)
            self._take(text, start, end)

    def _read_string(self, text: str, at: int, base: int) -> int:
        string, body = self._string, _STRING_BODY.match(text, at)
        assert string and body
        string.text += json.loads(f'"{body[0]}"') if "\\" in body[0] else body[0]
        if text.startswith('"', end := body.end()):
            self._string = None
            self._take_string(string.text, string.start, base + end + 1)
            return end + 1
        if not _OPEN_ESCAPE.fullmatch(text, end):
            raise Malformed(
                base + end, "a string holds a control character, a bad escape or half a character"
            )
        self._unread = string.escape = text[end:]
        return len(text)

    def _read_word(self, text: str, start: int, end: int, base: int) -> int:
        word = text[start:end]
        if end == len(text) and word not in _WORDS:
            kinds = (kind for whole, kind in _WORDS.items() if whole.startswith(word))
            if kind := "number" if _OPEN_NUMBER.fullmatch(word) else next(kinds, None):
                self._begin(Scalar(kind, base + start, word))
                self._unread = word
                return end
        self._expect_value(base + start)
        if (found := finished(word, 0)) is None or found[1] < len(word):
            raise Malformed(base + start, "this is not a JSON value, or the number is not finite")
        self._take(found[0], base + start, base + end)
        return end

    def _separate(self, sign: str, at: int) -> None:
        frame = self.frames[-1] if self.frames else None
        if frame and sign == ":" and frame.after == "key":
            frame.after = "colon"
        elif frame and sign == "," and frame.after == "member" and frame.members:
            frame.after = "comma"
        else:
            raise Malformed(at, f"{sign!r} cannot stand here")

    def _close(self, sign: str, at: int) -> None:
        frame = self.frames[-1] if self.frames else None
        if not frame or frame.after != "member" or (sign == "}") != (frame.kind == "object"):
            raise Malformed(at, f"{sign!r} cannot stand here")
        self._leave(frame, at + 1)


def read(text: str) -> Member | Open | None:
    """The whole value, the value that is still open, or None before it has begun."""
    reader = Reader()
    reader.skim(text)
    return reader.root


def reopen(text: str, whole: Member) -> Container:
    """The members of a finished object or array."""
    reader = Reader(whole.start)
    reader.skim(text[whole.start : whole.end - 1] + " ")
    return reader.frames[0]


def spine(root: Open) -> list[Open]:
    """The open values, outermost first."""
    values = [root]
    while isinstance(last := values[-1], Container) and last.child is not None:
        values.append(last.child)
    return values


def pointer_into(frames: list[Container]) -> str:
    """Of the value that the last of these frames has in hand."""
    place = ""
    for frame in frames:
        place = pointer(place, frame.key.text if frame.key else len(frame.members))
    return place


def members_of(text: str) -> Iterator[tuple[str, Member]]:
    """Every finished value with its JSON Pointer, each before the values inside it."""
    root = read(text + " " if is_open_number(text.strip()) else text)
    pending = [("", root)]
    while pending:
        place, value = pending.pop()
        if isinstance(value, Member):
            yield place, value
            value = reopen(text, value) if isinstance(value.value, dict | list) else None
        if isinstance(value, Container):
            keyed = value.kind == "object"
            pending.append((place + pointer_into([value]), value.child))
            inner = [(pointer(place, m.key if keyed else at), m) for at, m in enumerate(value.members)]
            pending += reversed(inner)


def identity(value: Any) -> Any:
    """A key that is equal for equal JSON values: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value
