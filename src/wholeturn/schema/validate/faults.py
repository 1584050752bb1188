"""Finds where a partial instance left the schema, and whether its open values could still do so."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wholeturn.core.fuel import OutOfFuel
from wholeturn.core.json_text import quote
from wholeturn.schema.compile.keywords import string_case
from wholeturn.schema.complete import partial, scalars
from wholeturn.schema.complete.partial import Container, Member, Open, Scalar, identity
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.shapes import (
    NOTHING,
    Arrays,
    Goal,
    Numbers,
    Objects,
    Shape,
    Strings,
    Values,
    kind_of,
)

REPEATED_ITEM = "an item is repeated, against `uniqueItems`"
_HELD_CHARS = 64  # of a string that a condition further out may yet turn down


@dataclass(frozen=True, slots=True)
class NumberFault:
    """Where a number left its bounds, and the mask that would have kept it within them there."""

    written: str
    at: int
    may_follow: str
    may_end: bool


class Fault(NamedTuple):
    """Where a text left the schema, and why."""

    offset: int  # at which to choose again
    reason: str
    number: NumberFault | None = None


def _unique(goals: Iterable[Goal]) -> list[Goal]:
    return list(dict.fromkeys(goals))


def _child_goal(shape: Shape, key: str, position: int) -> Goal:
    assert isinstance(shape, Objects | Arrays)
    return shape.goal(key) if isinstance(shape, Objects) else shape.goal(position)


class Inspector:
    """Follows one text through the shapes that are still possible. Faults are proven, not guessed."""

    def __init__(self, algebra: Algebra, text: str, can_end: Callable[[Goal, Open], bool]) -> None:
        self.algebra, self.holds = algebra, algebra.judge.holds
        self.text = text
        self.can_end = can_end

    def shapes(self, goals: list[Goal], kind: str) -> list[Shape]:
        return [shape for goal in goals for shape in self.algebra.shapes(goal) if shape.kind == kind]

    def in_open(self, goals: list[Goal], begun: Open) -> Fault | None:
        live = self.shapes(goals, begun.kind)
        if not live:
            return Fault(begun.start, f"a value of type {begun.kind} is not allowed here")
        if isinstance(begun, Scalar):
            return self.in_string(live, begun.start, begun.text) if begun.kind == "string" else None
        live, fault = self.in_members(live, begun)
        if fault or begun.after == "member":
            return fault
        key = begun.key if begun.after in ("key", "colon") else None
        live, fault = self.with_room(live, begun, len(begun.members), key)
        if fault or begun.child is None:
            return fault
        children = (_child_goal(shape, key.text if key else "", len(begun.members)) for shape in live)
        return self.in_open(_unique(children), begun.child)

    def in_finished(self, goals: list[Goal], member: Member) -> Fault:
        """The place to blame in a value that meets none of the goals."""
        kind = kind_of(member.value)
        live = self.shapes(goals, kind)
        if live and kind == "string":
            fault = self.in_string(live, member.start, member.value)
            return fault or Fault(self.in_whole_string(live, member), "the string does not meet the schema")
        if kind == "number" and (fault := _in_number(live, member, self.text[member.start : member.end])):
            return fault
        if not live or kind not in ("object", "array"):
            return Fault(member.start, f"this {kind} does not meet the schema")
        whole = partial.reopen(self.text, member)
        return self.in_members(live, whole)[1] or self.in_whole_container(goals, whole, member.end)

    def in_members(self, live: list[Shape], frame: Container) -> tuple[list[Shape], Fault | None]:
        seen: set[Any] = set()
        tally = {
            rule: 0
            for shape in live
            if isinstance(shape, Arrays)
            for rule in shape.contains
            if rule.most is not None
        }
        for at, member in enumerate(frame.members):
            key = Scalar("string", member.key_start, member.key) if frame.kind == "object" else None
            live, fault = self.with_room(live, frame, at, key)
            if fault:
                return [], fault
            goals = [_child_goal(shape, member.key, at) for shape in live]
            verdicts = {goal: self.holds(goal, member.value) for goal in _unique(goals)}
            live = [shape for shape, goal in zip(live, goals, strict=True) if verdicts[goal]]
            if not live:
                return [], self.in_finished(list(verdicts), member)
            if any(isinstance(shape, Arrays) and shape.unique for shape in live):
                if (mark := identity(member.value)) in seen:
                    live = [shape for shape in live if isinstance(shape, Arrays) and not shape.unique]
                seen.add(mark)
                if not live:
                    return [], Fault(self.first_choice(member), REPEATED_ITEM)
            for rule in tally:
                tally[rule] += self.holds((rule.term,), member.value)
                if rule.most is not None and tally[rule] > rule.most:
                    live = [
                        shape for shape in live if isinstance(shape, Arrays) and rule not in shape.contains
                    ]
            if not live:
                return [], Fault(self.first_choice(member), "too many items match `contains`")
        return live, None

    def with_room(
        self, live: list[Shape], frame: Container, position: int, key: Scalar | None
    ) -> tuple[list[Shape], Fault | None]:
        """The shapes that allow one more member, and its key if that is known."""
        containers = [shape for shape in live if isinstance(shape, Objects | Arrays)]
        roomy = [shape for shape in containers if shape.most is None or position < shape.most]
        if not roomy:
            comma = frame.members[position - 1].end if position else frame.start + 1
            return [], Fault(comma, f"the {frame.kind} has too many members")
        if key is None:
            return list(roomy), None
        allowing: list[Shape] = [
            shape
            for shape in roomy
            if isinstance(shape, Objects)
            and shape.goal(key.text) != NOTHING
            and self.holds(shape.names, key.text)
        ]
        return allowing, None if allowing else Fault(key.start + 1, f"the key {key.text!r} is not allowed")

    def in_string(self, live: list[Shape], start: int, written: str) -> Fault | None:
        good = max(reach(shape, written) for shape in live)
        if good == len(written):
            return None
        plain = self.text.startswith(written[:good], start + 1)
        offset = start + 1 + (good if plain else len(quote(written[:good])) - 2)
        return Fault(min(offset, len(self.text) - 1), "no string that starts like this meets the schema")

    def in_whole_string(self, live: list[Shape], member: Member) -> int:
        """Its closing quote if it only stopped too soon, and otherwise its first character."""
        for shape in live:
            if isinstance(shape, Strings) and (shape.most is None or len(member.value) < shape.most):
                try:
                    if len(member.value) < shape.least or not scalars.automaton_of(shape).matches(
                        member.value
                    ):
                        return member.end - 1
                except OutOfFuel:
                    continue
        return member.start + 1

    def in_whole_container(self, goals: list[Goal], whole: Container, end: int) -> Fault:
        """Each member is fine by itself: blame the first after which no ending can be found."""

        def stuck(count: int, **more: Any) -> bool:
            begun = replace(whole, members=whole.members[:count], **more)
            return not any(self.can_end(goal, begun) for goal in goals)

        if not whole.members or not stuck(len(whole.members)):
            return Fault(end - 1, f"the {whole.kind} ends before it has all that the schema needs")
        at = max(bisect_left(range(len(whole.members)), True, key=stuck) - 1, 0)
        member = whole.members[at]
        key = Scalar("string", member.key_start, member.key) if whole.kind == "object" else None
        if key and stuck(at, after="key", key=key):
            return Fault(member.key_start + 1, f"the key {member.key!r} does not go with the others")
        opened = partial.read(self.text[member.start])  # a quote or a bracket has chosen the type
        if not isinstance(opened, Member) and stuck(at, after="colon", key=key, child=opened):
            return Fault(member.start, "a value that starts like this does not go with the others")
        return Fault(self.first_choice(member), "this value does not go with the others")

    def first_choice(self, member: Member) -> int:
        """Where the content of a value starts. Banning a quote or a bracket would only respell it."""
        while member.value and isinstance(member.value, dict | list):
            member = partial.reopen(self.text, member).members[0]
        return member.start + isinstance(member.value, str)

    def is_settled(self, goals: list[Goal], root: Open) -> bool:
        """Whether no later fault can be blamed on text that is already written."""
        conditional = False
        for begun in partial.spine(root):
            live = self.shapes(goals, begun.kind)
            if isinstance(begun, Scalar):
                if begun.kind != "string":
                    return False  # it is short, and still changing
                if any(map(_is_judged, live)):
                    return False
                return not conditional or len(begun.text) > _HELD_CHARS
            conditional = conditional or any(map(_is_conditional, live))
            key = begun.key.text if begun.key else ""
            if begun.after == "part of key" or (
                begun.after != "member" and begun.child is None and conditional
            ):
                strict = any(
                    isinstance(shape, Objects) and (shape.names or _has_patterns(shape)) for shape in live
                )
                return not (
                    conditional or strict or any(member.key.startswith(key) for member in begun.members)
                )
            if begun.child and any(isinstance(shape, Arrays) and shape.unique for shape in live):
                written = self.text[begun.child.start :]
                if any(self.text.startswith(written, member.start) for member in begun.members):
                    return False
            goals = (
                _unique(_child_goal(shape, key, len(begun.members)) for shape in live) if begun.child else []
            )
        return True


def _in_number(live: list[Shape], member: Member, written: str) -> Fault | None:
    """The first character after which no number that is spelled plainly meets one of the shapes."""
    shapes = [shape for shape in live if isinstance(shape, Numbers | Values)]
    if not shapes or any(shape.admits(member.value) for shape in shapes):
        return None
    whole = all(isinstance(shape, Numbers) and shape.step and shape.step.denominator == 1 for shape in shapes)

    def endings(text: str) -> list[str]:
        if not partial.is_open_number(text) or "e" in text.lower() or (whole and "." in text):
            return []
        begun = Scalar("number", 0, text)
        streams = (
            scalars.number_endings(shape, begun)
            if isinstance(shape, Numbers)
            else scalars.listed_endings(shape, begun)
            for shape in shapes
        )
        return [ending.text for stream in streams if (ending := next(stream, None))]

    at = bisect_left(range(1, len(written) + 1), True, key=lambda end: not endings(written[:end]))
    may_follow = "".join(char for char in "0123456789.-" if endings(written[:at] + char))
    fault = NumberFault(written, at, may_follow, at > 0 and "" in endings(written[:at]))
    return Fault(member.start + at, "the number does not meet the schema", fault)


def reach(shape: Shape, written: str) -> int:
    """How much of the text could begin a string of the shape."""
    if isinstance(shape, Values):
        return len(written) if any(value.startswith(written) for value in shape.values) else 0
    assert isinstance(shape, Strings)
    written = written[: shape.most]
    if not (shape.patterns or shape.formats or shape.not_patterns):
        return len(written)
    try:
        if scalars.is_spoiled(shape, written):
            ends = range(1, len(written) + 1)
            return bisect_left(ends, True, key=lambda end: scalars.is_spoiled(shape, written[:end]))
        return scalars.automaton_of(shape).follow(written)[1]
    except OutOfFuel:
        return len(written)


def _is_judged(shape: Shape) -> bool:
    return bool(shape.pending or shape.judged or (isinstance(shape, Strings) and string_case(shape).relaxed))


def _has_patterns(shape: Objects) -> bool:
    return any(rule.patterns for rule in shape.extras)


def _is_conditional(shape: Shape) -> bool:
    if isinstance(shape, Arrays) and any(rule.most is not None or shape.most for rule in shape.contains):
        return True
    return bool(shape.pending or shape.judged or (isinstance(shape, Objects) and shape.most is not None))
