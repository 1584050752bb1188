"""Reads a value that a wide grammar has let through, and pauses at each scalar that cannot stand.

Its owner then changes the text, or takes it back, and feeds on from `length`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from wholeturn.core.json_text import escape
from wholeturn.schema.complete.partial import (
    Container,
    Malformed,
    Scalar,
    finished,
    identity,
    is_open_number,
    pointer_into,
)
from wholeturn.schema.read.graph import FALSE
from wholeturn.schema.read.shapes import Arrays, Goal, Objects, Shape, Strings, Values
from wholeturn.schema.track.index import NodeInfo, SchemaIndex
from wholeturn.schema.track.tracker import SafePoint, Tracker
from wholeturn.schema.validate.faults import reach

_BARE = r'[^,\[\]{}"\r\n]*+'
_NUMERAL = re.compile(rf"-?[0-9]{_BARE}")
_GROUPED_NUMERAL = re.compile(rf"-?[0-9]{_BARE}(?:,[0-9]{_BARE})*+")  # in an object no key begins so
_NO_DIGIT_GROUP = re.compile(r",[0-9]{7}")
_OVERRUN_CHARS = 64  # an open string is judged from this length on
_BARE_OVERRUN_CHARS = 40  # and one without quotes, which a mask would cut not long after
_DOUBTFUL_CHARS = 256  # a string whose escapes may not be meant is held back up to here
_DOUBTFUL = re.compile(r"\S*[\n\r\t]|[^\b\f]*[\b\f]")
_MAX_REPEATS = 4  # of items that are left out: a model that goes on repeating must be steered
_WORDS = {True: "true", False: "false", None: "null"}
_CONTROL = re.compile(r"[\b\f\n\r\t]")


class MissingEscape(NamedTuple):
    """Characters of a string that JSON would have escaped, and how."""

    start: int
    end: int
    escaped: str


class DoubtfulEscapes(NamedTuple):
    """A finished string that has both a stray backslash and escapes such as `\\n`."""

    start: int
    end: int
    text: str


class StrayComma(NamedTuple):
    """A number such as `12,000` that the conversation lacks, at the end of an object that is full.

    The model wanted another key after 12, and the masks left it only digits.
    """

    start: int
    written: str


class Surplus(NamedTuple):
    """Why an item does not fit its list: the list is full, or holds it already against `uniqueItems`."""

    items: list[Any]  # those before it
    is_repeat: bool


@dataclass(frozen=True, slots=True)
class Misfit:
    """A scalar that its place in the schema does not allow."""

    pointer: str
    meant: Any  # a word that is no JSON, such as `1,200`, is a string here
    start: int
    end: int
    shapes: list[Shape]  # of the scalars that are allowed
    fits: Callable[[Any], bool]
    written: str = ""  # how a value without quotes was spelled
    whole: bool = True  # False for a scalar that is still open, or may have been cut, and is too far gone
    member_start: int | None = None  # where its key begins, if the member may be left out
    previous_end: int | None = None  # of the member before it
    closers: str = ""  # the brackets that are open around it
    surplus: Surplus | None = None

    @property
    def text(self) -> str:
        return self.written or str(self.meant)

    @property
    def is_quote(self) -> bool:
        return any(isinstance(shape, Strings) and shape.quote for shape in self.shapes)


Pause = MissingEscape | DoubtfulEscapes | StrayComma | Misfit


class _Paused(Exception):
    pass


class MisfitTracker(Tracker):
    """A tracker that judges each scalar as it ends, and holds back those that may yet be changed."""

    def __init__(
        self,
        index: SchemaIndex,
        goal: Goal,
        *,
        steered: bool,
        ordered: bool,
        insist: bool,
        prose_chars: float,
        is_passage: Callable[[str], bool],
        watched: Collection[str],
    ) -> None:
        super().__init__(index, goal, steered, ordered, insist)
        self.pause: Pause | None = None
        self._seen: list[tuple[str, Any]] = []
        self._prose_chars = prose_chars
        self._is_passage = is_passage
        self.watched = watched
        self._written = ""
        self._stray_in: int | None = None  # the start of the last string with a stray backslash
        self._broken_in: int | None = None  # and of the last with a real line break
        self._next_overrun = 0
        self._repeats = 0

    def feed(self, more: str, *, skim: bool = False) -> None:
        self.pause = None
        try:
            super().feed(more, skim=skim)
            if self._string and len(self._string.text) > _OVERRUN_CHARS:
                self._check_overrun(self._string)
        except _Paused:
            pass

    @property
    def judged_length(self) -> int:
        scalar = self.frames[-1].child if self.frames else self.root
        if self._is_list_full() and self.frames[-1].members:
            return self._end_of_members(self.frames[-1])
        return scalar.start if isinstance(scalar, Scalar) else self.length

    def take_seen(self) -> list[tuple[str, Any]]:
        """The valid values at the `watched` pointers, since the last call."""
        seen, self._seen = self._seen, []
        return seen

    def omit(self, length: int) -> None:
        """The member in hand has been taken out of the text. Read on from `length`."""
        frame, level = self.frames[-1], self._levels[-1]
        frame.keys.discard(frame.key.text if frame.key else "")
        frame.after, frame.key, self.length = "member", None, length
        if level.unlisted_at is not None and level.unlisted_at > length:
            level.unlisted_at = None

    # What may be sent

    def safe_point(self) -> SafePoint | None:
        """None straight after a string: only the next token shows that its quote was meant to end it."""
        last = self.frames[-1].members[-1:] if self.frames else []
        if last and last[0].end == self.length and isinstance(last[0].value, str):
            return None
        return super().safe_point()

    def _may_send(self, string: Scalar, shape: Strings | None) -> bool:
        length = len(string.text)
        if shape is None or shape.quote or (shape.most is not None and shape.most <= self._prose_chars):
            return False
        if length < shape.least <= self._prose_chars:
            return False
        return length > _DOUBTFUL_CHARS or not (
            self._stray_in == string.start or _DOUBTFUL.match(string.text)
        )

    def _next_key_stands(self, shape: Objects) -> bool:
        return len(shape.keys) == len(shape.required)

    # Reading

    def _read_string(self, text: str, at: int, base: int) -> int:
        string = self._string
        try:
            return super()._read_string(text, at, base)
        except Malformed as fault:
            offset, at = fault.offset, fault.offset - base
            if not (string and self._string and text[at] in "\\\n\r\t"):
                raise
            if text[at] == "\\":
                self._stray_in, written = string.start, text[at : at + 2]
            else:
                self._broken_in, written = string.start, text[at]
            self.pause = MissingEscape(offset, offset + len(written), escape(written))
            self.length, string.escape = offset, ""
            raise _Paused from None

    def _read_word(self, text: str, start: int, end: int, base: int) -> int:
        in_object = bool(self.frames) and self.frames[-1].kind == "object"
        found = (_GROUPED_NUMERAL if in_object else _NUMERAL).match(text, start)
        if found is None:
            return super()._read_word(text, start, end, base)
        self._written = word = found[0].rstrip()
        is_open = found.end() == len(text) or (in_object and text[found.end() :] == ",")
        is_overrun = len(word) > _BARE_OVERRUN_CHARS and not self._is_fitting_number(word)
        if (not is_open or is_overrun or _NO_DIGIT_GROUP.search(word)) and self._has_stray_comma(word):
            self._go_back(StrayComma(base + start, word), base + start)
        if is_open and not is_overrun:
            self._begin(Scalar("number", base + start, word))
            self._unread = text[start:]
            return len(text)
        self._expect_value(base + start)
        number, end = finished(word, 0), start + len(word)
        if is_overrun or number is None or number[1] < len(word):
            self._pause_at(word, base + start, base + end, word, whole=not is_overrun)
        else:
            self._take(number[0], base + start, base + end)
        return end

    def _has_stray_comma(self, word: str) -> bool:
        return (
            "," in word
            and self._is_object_full()
            and not any(map(self._is_passage, (word, word.replace(",", ""))))
        )

    def _is_fitting_number(self, word: str) -> bool:
        """As far as it goes. A model may write digits without end, and is stopped once they do not fit."""
        number = finished(word.rstrip(".eE+-"), 0) if is_open_number(word) else None
        return number is not None and (not self._places() or self._fits(self._places(), number[0]))

    def _is_object_full(self) -> bool:
        """Whether the object in hand can take no key after this one."""
        keys = self.frames[-1].keys
        return all(
            len(keys) == shape.most
            or (keys.issuperset(shape.keys) and any(rule.otherwise == FALSE for rule in shape.extras))
            for shape in self._levels[-1].live
            if isinstance(shape, Objects)
        )

    def _take(self, value: Any, start: int, end: int) -> None:
        kind = type(value)
        if kind is str and self._stray_in == start:
            self._stray_in = None
            if self._broken_in != start and _CONTROL.search(value):
                self._go_back(DoubtfulEscapes(start, end, value), start)
        if kind is not dict and kind is not list and (places := self._places()):
            is_free = kind in places[0].any_of_type
            is_misfit = not (is_free or self._fits(places, value)) and (
                value is None or _scalar_shapes(places)
            )
            if is_misfit or self._is_list_full() or self._is_repeat(value):
                written = "" if kind is str else self._written if kind in (int, float) else _WORDS[value]
                self._pause_at(value, start, end, written)
            if self._lists(unique=True):
                self._levels[-1].items.add(identity(value))
        if self.watched and (pointer := pointer_into(self.frames)) in self.watched:
            self._seen.append((pointer, value))
        super()._take(value, start, end)

    def _lists(self, *, unique: bool = False) -> list[Arrays]:
        """The shapes that the list in hand may have. Empty in an object, or unless all are `unique`."""
        if not self.frames or self.frames[-1].kind != "array":
            return []
        lists = [shape for shape in self._levels[-1].live if isinstance(shape, Arrays)]
        return lists if not unique or all(shape.unique for shape in lists) else []

    def _is_list_full(self) -> bool:
        lists = self._lists()
        return bool(lists) and all(len(self.frames[-1].members) == shape.most for shape in lists)

    def _is_repeat(self, value: Any) -> bool:
        """Masks count the item that is left out, so the list must have enough without it."""
        lists = self._lists(unique=True)
        if not lists or identity(value) not in self._levels[-1].items or self._repeats >= _MAX_REPEATS:
            return False
        return all(len(self.frames[-1].members) >= max(shape.least, len(shape.prefix)) for shape in lists)

    def _fits(self, places: list[NodeInfo], value: Any) -> bool:
        return any(
            self._holds(place.goal, value)
            and not place.refuses_point(value)
            and (not place.needs_passage(value) or self._is_passage(value))
            for place in dict.fromkeys(places)
        )

    def _check_overrun(self, string: Scalar) -> None:
        """A model may ramble where a short value goes. That is noticed soon, and at a level cost."""
        if self._wants_key() or self.length < self._next_overrun:
            return
        self._next_overrun = self.length + len(string.text) // 4
        shapes = [shape for place in self._places() for shape in place.of_kind["string"]]
        if self._places() and all(reach(shape, string.text) < len(string.text) for shape in shapes):
            self._pause_at(string.text, string.start, self.length, whole=False)

    def _pause_at(self, meant: Any, start: int, end: int, written: str = "", whole: bool = True) -> None:
        places, frame = self._places(), self.frames[-1] if self.frames else None
        shapes = _scalar_shapes(places)
        surplus, is_repeat = None, whole and self._is_repeat(meant)
        if frame and (is_repeat or self._is_list_full()):
            surplus = Surplus([member.value for member in frame.members], is_repeat)
            self._repeats += is_repeat
        elif frame and self._lists(unique=True):
            shapes = _without(shapes, [member.value for member in frame.members])
        may_omit = frame and (
            surplus or any(self._is_optional(each, shapes) for each in self._levels[-1].live)
        )
        misfit = Misfit(
            pointer_into(self.frames),
            meant,
            start,
            end,
            shapes,
            partial(self._fits, places),
            written,
            whole,
            member_start=(frame.key.start if frame.key else start) if frame and may_omit else None,
            previous_end=frame.members[-1].end if frame and frame.members else None,
            closers=closers_of(self.frames),
            surplus=surplus,
        )
        self._go_back(misfit, start)

    def _is_optional(self, container: Shape, shapes: list[Shape]) -> bool:
        """An item's position means something, so only a quotation is ever left out of a list."""
        frame = self.frames[-1]
        if isinstance(container, Arrays):
            is_quote = any(isinstance(shape, Strings) and shape.quote for shape in shapes)
            return is_quote and len(frame.members) >= max(container.least, len(container.prefix))
        assert isinstance(container, Objects) and frame.key
        return frame.key.text not in container.required and container.least <= len(container.required)

    def _go_back(self, pause: Pause, start: int) -> None:
        """Forget the scalar in hand."""
        self.pause, self.length, self._string, self._unread = pause, start, None, ""
        if self.frames:
            self.frames[-1].child = None
        else:
            self.root = None
        raise _Paused


def closers_of(frames: list[Container]) -> str:
    return "".join("}" if frame.kind == "object" else "]" for frame in reversed(frames))


def _scalar_shapes(places: list[NodeInfo]) -> list[Shape]:
    kinds = ("string", "number", "boolean", "null")
    return list(dict.fromkeys(shape for place in places for kind in kinds for shape in place.of_kind[kind]))


def _without(shapes: list[Shape], taken: list[Any]) -> list[Shape]:
    left = (
        replace(each, values=tuple(v for v in each.values if v not in taken))
        if isinstance(each, Values)
        else each
        for each in shapes
    )
    return [each for each in left if not isinstance(each, Values) or each.values]
