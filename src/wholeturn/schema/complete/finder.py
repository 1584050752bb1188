"""Walks shapes beside a partial instance to find short ways to end it.

Each step is a lazy stream of endings, the best first, so a parent that dislikes one asks for the next.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.core.json_text import quote
from wholeturn.schema.complete import scalars
from wholeturn.schema.complete.partial import Container, Open, Scalar, identity
from wholeturn.schema.complete.scalars import MAX_ENDING_CHARS, MAX_MISSES, Ending, interleave
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.shapes import (
    FREE,
    KINDS,
    NOTHING,
    Arrays,
    Goal,
    Numbers,
    Objects,
    Shape,
    SomeKey,
    Strings,
    Values,
    goal_of,
)
from wholeturn.schema.walk import pointer

_COMPARED = 32  # optional keys whose cost is weighed
Members = dict[str, Ending]


class Finder:
    """One search. `known` keeps each goal's best value between searches that have the same `shortest`."""

    def __init__(
        self, algebra: Algebra, known: dict[Goal, Ending | None], fuel: Fuel, *, shortest: bool
    ) -> None:
        self.algebra, self.judge = algebra, algebra.judge
        self.known, self.fuel, self.shortest = known, fuel, shortest
        # A goal cannot be filled with itself. What was found while avoiding one holds only meanwhile.
        self.active: set[Goal] = set()
        self.avoided = 0
        self.provisional: dict[Goal, Ending | None] = {}

    def endings(self, goal: Goal, begun: Open | None) -> Iterator[Ending]:
        if begun is not None:
            shapes = [shape for shape in self.algebra.shapes(goal) if shape.kind == begun.kind]
            streams = [self.of_shape(shape, goal, begun, sure=len(shapes) == 1) for shape in shapes]
            yield from streams[0] if len(streams) == 1 else _shortest_first(streams)
        elif (best := self.best(goal)) is not None:
            yield best
            yield from interleave(*(self.of_shape(shape, goal, None) for shape in self.algebra.shapes(goal)))

    def best(self, goal: Goal) -> Ending | None:
        """The value to fill in."""
        if goal in self.known:
            return self.known[goal]
        if goal in self.active or goal in self.provisional:
            self.avoided += 1
            return self.provisional.get(goal)
        self.active.add(goal)
        avoided = self.avoided
        best = self.default(goal) or self.least(goal)
        self.active.remove(goal)
        if best is not None or not self.active:
            self.provisional = {
                key: value for key, value in self.provisional.items() if value and self.active
            }
        (self.provisional if self.active and self.avoided > avoided else self.known)[goal] = best
        return best

    def default(self, goal: Goal) -> Ending | None:
        offered = () if self.shortest else self.algebra.defaults(goal)
        valid = (value for value in offered if self.judge.holds(goal, value))
        return next((Ending(value, json.dumps(value, ensure_ascii=False)) for value in valid), None)

    def least(self, goal: Goal) -> Ending | None:
        shapes = self.algebra.shapes(goal)
        groups = [shapes]
        if not self.shortest and len({shape.kind for shape in shapes}) == len(KINDS):
            # A schema with `properties` but no `type` allows null, but nobody who wrote it expects that.
            groups.insert(0, [shape for shape in shapes if shape is not FREE[shape.kind]])
        for group in groups:
            if any(shape.kind == "null" and not shape.judged for shape in group):
                return Ending(None, "null")
            if best := next(_shortest_first(self.of_shape(shape, goal, None) for shape in group), None):
                return best
        return None

    def of_shape(
        self, shape: Shape, goal: Goal, begun: Open | None, *, sure: bool = False
    ) -> Iterator[Ending]:
        """`sure`: there is no other shape, so the finished members need not be checked to choose one."""
        self.fuel.burn()
        doubtful = shape.pending or shape.judged
        if isinstance(begun, Container) and (doubtful or not sure) and not self.fits(shape, begun):
            return
        misses = 0
        for ending in self.unchecked(shape, begun):
            self.fuel.burn()
            broken = next(
                (term for term in shape.pending if not self.judge.holds((term,), ending.value)), None
            )
            if broken is not None:
                cases = self.algebra.refine(shape, broken)
                for case in sorted(cases, key=lambda case: len(getattr(case, "required", ()))):
                    yield from self.of_shape(case, goal, begun)
                return
            if not shape.judged or self.judge.holds(goal, ending.value):
                misses = 0
                yield ending
            elif (misses := misses + 1) > MAX_MISSES:
                return

    def fits(self, shape: Shape, begun: Container) -> bool:
        holds = self.judge.holds
        if isinstance(shape, Objects):
            return all(holds(shape.goal(m.key), m.value) and holds(shape.names, m.key) for m in begun.members)
        assert isinstance(shape, Arrays)
        return all(holds(shape.goal(at), member.value) for at, member in enumerate(begun.members))

    def unchecked(self, shape: Shape, begun: Open | None) -> Iterator[Ending]:
        if isinstance(shape, Objects | Arrays):
            assert not isinstance(begun, Scalar)
            return iter(
                _Object(self, shape, begun) if isinstance(shape, Objects) else _Array(self, shape, begun)
            )
        assert not isinstance(begun, Container)
        if isinstance(shape, Values):
            return scalars.listed_endings(shape, begun)
        if isinstance(shape, Numbers):
            return scalars.number_endings(shape, begun)
        return scalars.string_endings(shape, begun, self.fuel, shortest=self.shortest)


def _shortest_first(streams: Iterable[Iterator[Ending]]) -> Iterator[Ending]:
    heads = [(first, stream) for stream in streams if (first := next(stream, None))]
    heads.sort(key=lambda head: len(head[0].text))
    return interleave(*(chain([first], stream) for first, stream in heads))


def _joined(parts: list[str]) -> str:
    if sum(map(len, parts)) > MAX_ENDING_CHARS:
        raise OutOfFuel
    return "".join(parts)


def _pointers(step: str | int, ending: Ending, *, begun: bool) -> list[str]:
    return [pointer("", step) + inner for inner in (ending.filled if begun else ("",))]


class _Object:
    """Endings of one object: finish the member in hand, add what is owed, and close."""

    def __init__(self, finder: Finder, shape: Objects, begun: Container | None) -> None:
        self.finder, self.shape = finder, shape
        self.opening = "" if begun else "{"
        self.begun = begun or Container("object", 0)
        self.written = {member.key: member.value for member in self.begun.members}

    def __iter__(self) -> Iterator[Ending]:
        begun = self.begun
        if begun.after == "member":
            if (owed := self.owed(self.written)) is not None:
                yield self.ending(None, "", owed)
                yield from (self.ending(None, "", members) for members in self.variations(self.written, owed))
        elif begun.key is not None and begun.after != "part of key":
            if self.finder.judge.holds(self.shape.names, begun.key.text):
                yield from self.with_member(begun.key.text, ": " if begun.after == "key" else "")
        else:
            for key, text in islice(self.keys(self.written, begun.key), MAX_MISSES):
                yield from islice(self.with_member(key, f"{text}: "), 8)

    def with_member(self, key: str, lead: str) -> Iterator[Ending]:
        present = {*self.written, key}
        if (owed := self.owed(present)) is None:
            return
        values = self.finder.endings(self.shape.goal(key), self.begun.child)
        if (first := next(values, None)) is not None:
            yield self.ending((key, first), lead, owed)
            yield from interleave(
                (self.ending((key, value), lead, owed) for value in values),
                (self.ending((key, first), lead, members) for members in self.variations(present, owed)),
            )

    def owed(self, present: Iterable[str]) -> Members | None:
        taken, members = set(present), {}
        for key in self.shape.needed:
            if key not in taken:
                if (best := self.finder.best(self.shape.goal(key))) is None:
                    return None
                members[key] = best
        taken.update(members)
        if (lacking := self.shape.least - len(taken)) > 0:
            for key, _ in islice(self.keys(taken, None), lacking):
                if best := self.finder.best(self.shape.goal(key)):
                    members[key] = best
            taken.update(members)
            members = {key: members[key] for key in self.shape.keys if key in members} | members
        most = len(taken) if self.shape.most is None else self.shape.most
        return members if self.shape.least <= len(taken) <= most else None

    def variations(self, present: Iterable[str], owed: Members) -> Iterator[Members]:
        def other_values(key: str, skip: int) -> Iterator[Members]:
            values = islice(self.finder.endings(self.shape.goal(key), None), skip, None)
            return (owed | {key: value} for value in values)

        def one_more_key() -> Iterator[Members]:
            taken = {*present, *owed}
            if self.shape.most is None or len(taken) < self.shape.most:
                keys = (key for key, _ in self.keys(taken, None))
                yield from interleave(*(other_values(key, 0) for key in islice(keys, _COMPARED)))

        def demanded_keys() -> Iterator[Members]:
            """For `not` around a rule for unlisted keys: each such rule needs a key that breaks it."""
            members: Members = {}
            for rule in self.shape.some:
                members |= self.some_key(rule, {*present, *members})
                if (rest := self.owed([*present, *members])) is not None:
                    yield rest | members

        changed = interleave(*(other_values(key, 1) for key in owed))
        return chain(demanded_keys(), islice(changed, _COMPARED), interleave(changed, one_more_key()))

    def some_key(self, rule: SomeKey, taken: set[str]) -> Members:
        goal = goal_of(*self.shape.names, *rule.name)
        for names in self.finder.algebra.shapes(goal):
            if names.kind == "string":
                if isinstance(names, Strings):
                    names = scalars.with_pattern(names, rule.pattern)
                for key, *_ in islice(self.finder.of_shape(names, goal, None), MAX_MISSES):
                    if key not in taken and (
                        best := self.finder.best(goal_of(*self.shape.goal(key), *rule.value))
                    ):
                        return {key: best}
        return {}

    def keys(self, taken: Iterable[str], begun: Scalar | None) -> Iterator[tuple[str, str]]:
        """Keys that could come next, each with the text that it still needs."""
        shape, finder, seen = self.shape, self.finder, set(taken)

        def usable(keys: Iterable[str], thresholds: int) -> Iterator[tuple[str, str]]:
            for key in keys:
                text = quote(key) if begun is None else scalars.rest_of_string(begun, key)
                fresh = text is not None and key not in seen and finder.judge.holds(shape.names, key)
                if text is not None and fresh and finder.best(shape.goal(key)):
                    seen.add(key)
                    yield key, text
                elif (thresholds := thresholds - 1) < 0:
                    return

        def cost(option: tuple[str, str]) -> int:
            best = finder.best(shape.goal(option[0]))
            return len(option[1]) + len(best.text if best else "")

        yield from usable(shape.needed, len(shape.needed))
        optional = usable(shape.properties, len(shape.properties))
        yield from sorted(islice(optional, _COMPARED), key=cost)
        yield from optional
        for names in self.unlisted_names(begun):
            endings = finder.of_shape(names, shape.names, begun)
            yield from usable((ending.value for ending in endings), MAX_MISSES + len(seen))

    def unlisted_names(self, begun: Scalar | None) -> Iterator[Shape]:
        extras = self.shape.extras
        patterns = [pattern for rule in extras for pattern, term in rule.patterns if goal_of(term) != NOTHING]
        for names in self.finder.algebra.shapes(self.shape.names):
            if isinstance(names, Strings):
                if begun is None and names.most != 0:
                    names = replace(names, least=max(names.least, 1))
                if all(goal_of(rule.otherwise) != NOTHING for rule in extras):
                    yield names
                yield from (scalars.with_pattern(names, pattern) for pattern in patterns)
            elif names.kind == "string":
                yield names

    def ending(self, current: tuple[str, Ending] | None, lead: str, added: Members) -> Ending:
        value, parts, filled = dict(self.written), [self.opening, lead], []
        if current is not None:
            value[current[0]] = current[1].value
            parts.append(current[1].text)
            filled += _pointers(*current, begun=self.begun.child is not None)
        for key, member in added.items():
            parts += [", " if value else "", quote(key), ": ", member.text]
            value[key] = member.value
            filled.append(pointer("", key))
        return Ending(value, _joined([*parts, "}"]), tuple(filled))


class _Array:
    """Endings of one array: finish the item in hand, add what is owed, and close."""

    def __init__(self, finder: Finder, shape: Arrays, begun: Container | None) -> None:
        self.finder, self.shape = finder, shape
        self.opening = "" if begun else "["
        self.begun = begun or Container("array", 0)
        self.written = [member.value for member in self.begun.members]

    def __iter__(self) -> Iterator[Ending]:
        if self.begun.after != "member":
            starts = self.starting_with([], self.begun.child)
        elif (owed := self.owed([])) is not None:
            starts = chain([owed], self.variations(owed))
        else:
            return
        for first in islice(starts, 1):
            yield self.ending(first)
            longer = self.starting_with(first, None) if self.begun.after != "member" else iter(())
            yield from map(self.ending, interleave(starts, longer))

    def variations(self, owed: list[Ending]) -> Iterator[list[Ending]]:
        changed = [self.starting_with(owed[:at], None) for at in range(len(owed))[-4:]]
        doubled = [] if self.shape.unique or self.shape.contains else [[*owed, *owed[-1:]]]
        fitting = (
            items for items in doubled if owed and self.shape.goal(self.count(owed)) == self.shape.rest
        )
        return interleave(*changed, self.starting_with(owed, None), fitting)

    def count(self, added: list[Ending]) -> int:
        return len(self.written) + len(added)

    def starting_with(self, added: list[Ending], begun: Open | None) -> Iterator[list[Ending]]:
        """Whole lists of added items, by the choice of the next one."""
        items = [*self.written, *(item.value for item in added)]
        seen = set(map(identity, items)) if self.shape.unique else set()
        for goal in self.goals(len(items), self.tally(items)):
            misses = 0
            for item in self.finder.endings(goal, begun):
                repeated = self.shape.unique and identity(item.value) in seen
                if not repeated and (whole := self.owed([*added, item])) is not None:
                    yield whole
                elif (misses := misses + 1) > 8 + 2 * len(seen):
                    break

    def tally(self, items: list[Any]) -> list[int]:
        holds = self.finder.judge.holds
        return [sum(holds((rule.term,), item) for item in items) for rule in self.shape.contains]

    def goals(self, position: int, tally: list[int]) -> list[Goal]:
        """For the next item: those that pay off a `contains` come first."""
        rules = list(zip(self.shape.contains, tally, strict=True))
        full = [~rule.term for rule, found in rules if rule.most is not None and found >= rule.most]
        unmet = [rule.term for rule, found in rules if found < rule.least]
        wishes = [unmet, *([term] for term in unmet), []]
        return list(dict.fromkeys(goal_of(*self.shape.goal(position), *full, *wish) for wish in wishes))

    def owed(self, added: list[Ending]) -> list[Ending] | None:
        shape, added = self.shape, list(added)
        items = [*self.written, *(item.value for item in added)]
        tally = self.tally(items)
        seen = set(map(identity, items)) if shape.unique else set()
        streams: dict[Goal, Iterator[Ending]] = {}
        enough = max(shape.least, len(items), len(shape.prefix)) + sum(rule.least for rule in shape.contains)
        while self.count(added) < shape.least or any(
            map(int.__lt__, tally, (r.least for r in shape.contains))
        ):
            self.finder.fuel.burn()
            options = (self.next_item(goal, seen, streams) for goal in self.goals(self.count(added), tally))
            if self.count(added) >= enough or (item := next(filter(None, options), None)) is None:
                return None
            added.append(item)
            tally = list(map(int.__add__, tally, self.tally([item.value])))
        return added

    def next_item(self, goal: Goal, seen: set[Any], streams: dict[Goal, Iterator[Ending]]) -> Ending | None:
        if not self.shape.unique:
            return self.finder.best(goal)
        for item in streams.setdefault(goal, self.finder.endings(goal, None)):
            if (key := identity(item.value)) not in seen:
                seen.add(key)
                return item
        return None

    def ending(self, added: list[Ending]) -> Ending:
        parts, filled = [self.opening], []
        for at, item in enumerate(added, len(self.written)):
            in_hand = at == len(self.written) and self.begun.after != "member"
            parts += [", " if at and not in_hand else "", item.text]
            filled += _pointers(at, item, begun=in_hand and self.begun.child is not None)
        return Ending([*self.written, *(item.value for item in added)], _joined([*parts, "]"]), tuple(filled))
