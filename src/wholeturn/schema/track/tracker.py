"""The value being written: its open containers, the shapes that each could still have, and what it owes.

It answers the two questions that are asked all through a turn: has anything gone wrong, and up to where
is the text sure to stand? It only notices a fault; `Inspector` says where it is. It only measures the
ending; `Finder` writes it. Both read the whole text, and are needed once a turn if the shapes are plain.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wholeturn.core.json_text import quote
from wholeturn.schema.complete.partial import Container, Malformed, Reader, Scalar
from wholeturn.schema.read.shapes import Arrays, Goal, Objects, Shape, Strings
from wholeturn.schema.track.index import NodeInfo, RemainingCost, SchemaIndex

_SHORT_STRING_CHARS = 64  # one that cannot end anywhere is waited for, up to here


class MissingKey(NamedTuple):
    """Keep the text up to `offset`, and go on with `key`, which is spelled up to its colon."""

    offset: int
    key: str
    unlisted: bool  # the model made up a key of its own, so it is likely to again


class SafePoint(NamedTuple):
    """The end of the last whole member, or a place in a string."""

    offset: int
    cost: RemainingCost
    plain: bool  # the text up to here is sure to stand, and `cost` is all that it owes
    in_text: bool  # in a string that may end here


@dataclass(slots=True)
class _Level:
    live: list[Shape]
    plain: bool  # it, and all around it
    orders: dict[Shape, list[str]]
    places: list[NodeInfo] = field(default_factory=list)  # for the member in hand: one for each live shape
    unlisted_at: int | None = None  # where the first unlisted key begins
    items: set[Any] = field(default_factory=set)  # the scalars of a list whose items must differ


class Tracker(Reader):
    """A JSON reader that also follows the schema."""

    def __init__(
        self,
        index: SchemaIndex,
        goal: Goal,
        steered: bool = False,
        ordered: bool = False,
        insist: bool = False,
    ) -> None:
        super().__init__()
        self._suspect = False
        self.missing_key: MissingKey | None = None
        self._index = index
        self._holds = index.algebra.judge.holds
        self._top = [index.place(goal)]
        self._steered, self._ordered, self._insist = steered, ordered, insist
        self._levels: list[_Level] = []
        self._malformed = False
        # An open string that may be sent, and that owes the same however it grows.
        self._last_string: tuple[Scalar, RemainingCost, Strings] | None = None

    def feed(self, more: str, *, skim: bool = False) -> None:
        if self._malformed:
            self.length += len(more)
            return
        try:
            super().feed(more, skim=skim)
        except Malformed:
            self._suspect = self._malformed = True
            for frame, level in zip(self.frames[-1:], self._levels[-1:], strict=True):
                if level.unlisted_at is not None:
                    self._note_missing(frame, level, level.unlisted_at)

    @property
    def judged_length(self) -> int:
        """How much of the text an inspector may blame."""
        return self.length

    def take_suspicion(self) -> bool:
        """Whether anything read since the last call may be wrong. The inspector can then say where."""
        suspect, self._suspect = self._suspect, False
        return suspect

    def safe_point(self) -> SafePoint | None:
        """None if the value has not begun, or an unlisted key may yet stand for a required one."""
        if self._malformed or not (self.frames or isinstance(self.root, Scalar)):
            return None
        frame = self.frames[-1] if self.frames else None
        scalar = frame.child if frame else self.root
        if (last := self._last_string) and last[0] is scalar and self._may_send(scalar, last[2]):
            return SafePoint(self.length - len(scalar.escape), last[1], True, True)
        plain = self._levels[-1].plain if frame else True
        steady: Strings | None = None
        cost: RemainingCost | None = RemainingCost(len(self.frames))
        offset, in_text, in_hand = 0, False, False
        if isinstance(scalar, Scalar) and scalar.kind == "string":
            places = self._places()
            text = places[0].text if places and places.count(places[0]) == len(places) else None
            in_text = text is not None and (text.most is None or len(scalar.text) <= text.most)
            in_hand = (in_text or len(scalar.text) > _SHORT_STRING_CHARS) and self._may_send(scalar, text)
            in_text = in_text and in_hand
            if in_hand:
                steady = text if text and text.most is None and len(scalar.text) >= text.least else None
                offset, plain = self.length - len(scalar.escape), plain and in_text
                cost = RemainingCost(
                    len(self.frames) + 1 + max((text.least if text else 0) - len(scalar.text), 0)
                )
        if not in_hand:
            if frame is None:
                return None
            offset = self._end_of_members(frame)
        for each, level in zip(self.frames, self._levels, strict=True):
            if not level.live or cost is None:
                return SafePoint(offset, RemainingCost(), False, in_text)
            shape, busy = level.live[0], in_hand or each is not frame
            if isinstance(shape, Arrays):
                if shape.least:
                    cost = self._index.owed_items(shape, len(each.members) + busy, cost)
            elif isinstance(shape, Objects):
                begun = each.key.text if each.key and not busy else None
                if owed := [key for key in shape.needed if key not in each.keys or key == begun]:
                    if level.unlisted_at is not None and self._steered:
                        return None
                    cost = self._index.owed_keys(shape, owed, cost)
                    is_between = not busy and not begun and each.after in ("comma", "part of key")
                    if is_between and self._next_key_stands(shape):
                        offset = each.key.start + 1 if each.key else self.length  # a key is owed anyway
        if steady and plain and cost and isinstance(scalar, Scalar):
            self._last_string = scalar, cost, steady
        return SafePoint(offset, cost or RemainingCost(), plain and cost is not None, in_text)

    def free_strings(self) -> list[tuple[int, int]]:
        """Where the finished strings lie that could have ended anywhere, among the open objects' members."""
        return [
            (member.start, member.end)
            for frame, level in zip(self.frames, self._levels, strict=True)
            if level.live and isinstance(shape := level.live[0], Objects)
            for member in frame.members
            if isinstance(member.value, str)
            and (text := self._index.place(shape.goal(member.key)).text)
            and not text.quote
        ]

    def _may_send(self, string: Scalar, shape: Strings | None) -> bool:
        """Whether an open string is sure to stand as far as it goes. `shape` is its own, if that is plain."""
        return True

    def _next_key_stands(self, shape: Objects) -> bool:
        return True

    def _end_of_members(self, frame: Container) -> int:
        return frame.members[-1].end if frame.members else frame.start + 1

    def _places(self) -> list[NodeInfo]:
        if not self.frames:
            return self._top
        frame, level = self.frames[-1], self._levels[-1]
        if frame.kind == "object":
            return level.places
        position = len(frame.members)
        return [self._index.place(shape.goal(position)) for shape in level.live if isinstance(shape, Arrays)]

    def _open(self, frame: Container) -> None:
        places = list(dict.fromkeys(self._places()))
        super()._open(frame)
        live = [shape for place in places for shape in place.of_kind[frame.kind]]
        sure = len(places) == 1 and bool(live)
        plain = sure and places[0].plain[frame.kind] and (not self._levels or self._levels[-1].plain)
        self._suspect |= bool(places) and not live
        self._levels.append(_Level(live, plain, places[0].key_orders if sure and self._ordered else {}))

    def _name(self, frame: Container, key: Scalar) -> None:
        super()._name(frame, key)
        level, name = self._levels[-1], key.text
        shapes = [shape for shape in level.live if isinstance(shape, Objects)]
        level.places = [self._index.place(shape.goal(name)) for shape in shapes]
        if not (self._steered and shapes):
            return
        if not any(name in shape.properties or name in shape.required for shape in shapes):
            if level.unlisted_at is None:
                level.unlisted_at = key.start + 1
            if self._insist:
                self._note_missing(frame, level, key.start + 1)
        elif len(shapes) == 1 and name in (order := level.orders.get(shapes[0], [])):
            due = next(each for each in order if each not in frame.keys or each == name)
            if due != name:
                at = key.start + 1 if level.unlisted_at is None else level.unlisted_at
                self._note_missing(frame, level, at, order)

    def _leave(self, frame: Container, end: int) -> None:
        level = self._levels.pop()
        if frame.kind == "object":
            self._note_missing(frame, level, level.unlisted_at)
        super()._leave(frame, end)

    def _take(self, value: Any, start: int, end: int) -> None:
        if self._levels and (level := self._levels[-1]).live:
            places, kind = self._places(), type(value)
            if len(places) > 1:
                verdicts = {place: self._holds(place.goal, value) for place in dict.fromkeys(places)}
                level.live = [s for s, place in zip(level.live, places, strict=True) if verdicts[place]]
            elif kind not in places[0].any_of_type and not self._holds(places[0].goal, value):
                level.live = []
            self._suspect |= not level.live and self.missing_key is None
        super()._take(value, start, end)

    def _note_missing(
        self, frame: Container, level: _Level, at: int | None, order: list[str] | None = None
    ) -> None:
        """If every live shape lacks a required key, ask for the next: at `at`, or after the last member."""
        shapes = [shape for shape in level.live if isinstance(shape, Objects)]
        if (
            not (self._steered and shapes)
            or self.missing_key
            or any(frame.keys.issuperset(s.required) for s in shapes)
        ):
            return
        kept = {member.key for member in frame.members if at is None or member.key_start + 1 < at}
        shape = max(shapes, key=lambda shape: len(kept.intersection(shape.properties)))
        key = quote(next(key for key in order or shape.needed if key not in kept)) + ":"
        if at is None:
            self.missing_key = MissingKey(
                self._end_of_members(frame), ", " * bool(kept) + key, unlisted=False
            )
        else:
            self.missing_key = MissingKey(at, key[1:], unlisted=at == level.unlisted_at)
