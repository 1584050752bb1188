"""A lazy automaton of regex derivatives, searched for the shortest way to end a text.

A state is a formula over threads, each a list of what is left to match. A thread always holds the
whole rest, so a look-ahead is simply a conjunction.
"""

from __future__ import annotations

import heapq
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import count, product
from operator import and_, or_
from typing import Any, Literal

from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.regex import tree
from wholeturn.regex.tree import Ahead, Anchor, Chars, Concat, Either, Regex, Repeat, Roughly

MAX_THREADS = 256
MAX_REMEMBERED = 8_000
_VISITS = 8  # paths kept through one state, at first, for callers that want several endings
_FAVOURITES = string.ascii_lowercase + string.digits + string.ascii_uppercase + " _-.:/@" + string.punctuation
_EMPTY_ROUNDS = 16  # owed rounds that may match nothing are followed one by one up to here, then at a leap
_NEVER = 1 << 60


@dataclass(frozen=True, slots=True, eq=False)
class _Term:
    kind: Literal["thread", "done", "any", "all", "not"]
    distance: int  # no match is shorter
    head: Regex = tree.EMPTY
    rounds: int = 0  # of `head`, when it repeats
    parts: tuple[_Term, ...] = ()  # a thread's only part is what follows its head
    size: int = 1  # threads in it


_DEAD = _Term("any", _NEVER)
_DONE = _Term("done", 0)
_FREE = _Term("all", 0)
# A term, and a character of the same sort as the one before it ("" at the start), for anchors.
State = tuple[_Term, str]


class TooManyThreads(OutOfFuel):
    """Counted repeats inside one another have multiplied the ways to read the text."""


class Automaton:
    """The texts that all of `wanted` match whole, and none of `unwanted`."""

    def __init__(self, wanted: Sequence[Regex], unwanted: Sequence[Regex] = ()) -> None:
        self._nodes = [node for root in (*wanted, *unwanted) for node in tree.walk(root)]
        self._anchored = any(
            isinstance(node, Anchor) and node.kind not in ("start", "end") for node in self._nodes
        )
        self._terms: dict[Any, _Term] = {}
        self._derived: dict[tuple[_Term, str, str, _Term | None], _Term] = {}
        self._steps: dict[tuple[State, str], State] = {}
        self._moves: dict[State, list[tuple[str, State]]] = {}
        self._firsts: dict[Regex, int] = {}
        self._lengths: dict[Regex, int] = {}
        self._recent: tuple[str, State] | None = None
        starts = [self._thread(root, _DONE) for root in wanted]
        starts += [self._not(self._thread(root, _DONE)) for root in unwanted]
        self._start: State = (self._join("all", starts), "")

    @property
    def exact(self) -> bool:
        return not any(isinstance(node, Roughly) for node in self._nodes)

    @property
    def longest_forced_repeat(self) -> int:
        return max((self._length(node) for node in self._nodes if isinstance(node, Repeat)), default=0)

    def follow(self, text: str) -> tuple[State, int]:
        """The last live state, and how many characters led to it."""
        if len(self._derived) > MAX_REMEMBERED:
            for table in (self._terms, self._derived, self._steps, self._moves):
                table.clear()
        known, state = self._recent or ("", self._start)
        if not text.startswith(known):
            known, state = "", self._start
        for at in range(len(known), len(text)):
            after = self.step(state, text[at])
            if after[0] is _DEAD:
                return state, at
            state = after
        self._recent = text, state
        return state, len(text)

    def step(self, state: State, char: str) -> State:
        if (after := self._steps.get((state, char))) is None:
            sort = ("a" if char in tree.WORD else char if char == "\n" else " ") if self._anchored else " "
            after = self._steps[state, char] = (self._derive(*state, char, None), sort)
        return after

    def is_final(self, state: State) -> bool:
        return self._derive(*state, "", None) is _FREE

    def matches(self, text: str) -> bool:
        state, length = self.follow(text)
        return length == len(text) and self.is_final(state)

    def endings(self, prefix: str, fuel: Fuel, least: int = 0, most: int | None = None) -> Iterator[str]:
        """What can follow `prefix`, shortest first. `least` and `most` bound the length of the whole."""
        state, length = self.follow(prefix)
        if length < len(prefix):
            return
        least, room = least - length, _NEVER - 1 if most is None else most - length
        if fuel.left < state[0].distance <= room:
            raise OutOfFuel
        order = count()
        queue: list[tuple[int, int, int, State, Any]] = [(0, 0, 0, state, None)]
        visits: dict[tuple[State, int], int] = {}
        again: list[tuple[int, int, int, State, Any]] = []
        allowed = 1
        while queue or (again and allowed > 1):
            if not queue:  # every way that was kept is used up
                allowed, queue, again = 2 * allowed, sorted(again), []
            entry = heapq.heappop(queue)
            _, depth, _, state, path = entry
            size = -depth
            key = (state, min(size, max(least, 0)))
            if visits.get(key, 0) >= allowed:
                again.append(entry)
            else:
                visits[key] = visits.get(key, 0) + 1
                fuel.burn(1 + state[0].size * len(self._moves_from(state)) // 4)
                if least <= size <= room and self.is_final(state):
                    yield from _spellings(path, fuel)
                    if allowed == 1:  # the caller wants more than the shortest
                        allowed, queue, again = _VISITS, sorted(queue + again), []
                for members, after in self._moves_from(state):
                    if (total := max(size + 1 + after[0].distance, least)) <= room:
                        heapq.heappush(queue, (total, depth - 1, next(order), after, (members, path)))

    def _moves_from(self, state: State) -> list[tuple[str, State]]:
        if (moves := self._moves.get(state)) is None:
            likely = self._opening(state[0])
            classes = (members for bit, members in enumerate(self._alphabet) if likely >> bit & 1)
            steps = ((members, self.step(state, members[0])) for members in classes)
            moves = self._moves[state] = [step for step in steps if step[1][0] is not _DEAD]
        return moves

    def _opening(self, term: _Term) -> int:
        """A bit for each class of the alphabet that might come next. It saves trying the others."""
        if term.kind == "thread":
            bits, may_be_empty = self._first_of(term.head), not term.distance - term.parts[0].distance
            return bits | (self._opening(term.parts[0]) if may_be_empty else 0)
        if term.kind == "any":
            return reduce(or_, map(self._opening, term.parts), 0)
        return (
            reduce(and_, map(self._opening, term.parts), -1) if term.kind == "all" else -(term.kind == "not")
        )

    def _first_of(self, node: Regex) -> int:
        if (bits := self._firsts.get(node)) is None:
            bits = 0
            if isinstance(node, Chars):
                bits = sum(1 << bit for bit, members in enumerate(self._alphabet) if members[0] in node)
            elif isinstance(node, Repeat | Roughly):
                bits = self._first_of(node.item)
            elif isinstance(node, Concat | Either):
                for item in node.items:
                    bits |= self._first_of(item)
                    if isinstance(node, Concat) and self._length(item):
                        break
            self._firsts[node] = bits
        return bits

    @cached_property
    def _alphabet(self) -> list[str]:
        """Some members of each class of characters that the regexes cannot tell apart."""
        sets = list({node.ranges: node for node in self._nodes if isinstance(node, Chars)}.values())
        sets += [tree.WORD, tree.one_of("\n")] * self._anchored
        edges = {
            code for each in sets for low, high in each.ranges for code in (low, low + 1, high, high + 1)
        }
        others = sorted(
            map(chr, edges - {tree.LAST_CODE + 1}), key=lambda char: (not char.isprintable(), char)
        )
        singles = {chr(each.ranges[0][0]) for each in sets if _is_single(each)}
        sets = [each for each in sets if not _is_single(each)]
        classes: dict[tuple[bool, ...] | str, str] = {}
        for char in dict.fromkeys([*_FAVOURITES, *others]):
            if char in tree.ANY_CHAR:
                signature = char if char in singles else tuple(char in each for each in sets)
                classes[signature] = (classes.get(signature, "") + char)[:62]
        return list(classes.values())

    def _derive(self, term: _Term, before: str, char: str, stop: _Term | None) -> _Term:
        """What is left after `char`. For "", the end of the text: free if that is a match, else dead.

        `stop` is the end of the round of a repeat that just began: a round must consume something.
        """
        if term is stop:
            return _DEAD
        key = (term, before, char, stop)
        if (known := self._derived.get(key)) is None:
            if term.kind == "thread":
                known = self._derive_thread(term, before, char, stop)
            elif term.kind == "done":
                known = _DEAD if char else _FREE
            elif term.kind == "not":
                known = self._not(self._derive(term.parts[0], before, char, None))
            else:
                known = self._join(term.kind, [self._derive(part, before, char, None) for part in term.parts])
            self._derived[key] = known
        return known

    def _derive_thread(self, term: _Term, before: str, char: str, stop: _Term | None) -> _Term:
        rest = term.parts[0]
        match head := term.head:
            case Chars():
                return rest if char and char in head else _DEAD
            case Either(items):
                return self._join(
                    "any", [self._derive(self._thread(x, rest), before, char, stop) for x in items]
                )
            case Repeat(item, least, most):
                options = []
                if most is None or term.rounds < most:
                    rounds = term.rounds + 1 if most is not None else min(term.rounds + 1, least)
                    after = self._thread(head, rest, rounds)
                    owed = 0 < least - term.rounds <= _EMPTY_ROUNDS
                    options.append(
                        self._derive(self._thread(item, after), before, char, stop if owed else after)
                    )
                if term.rounds >= least:
                    options.append(self._derive(rest, before, char, stop))
                elif least - term.rounds > _EMPTY_ROUNDS and self._length(item) == 0:
                    last = self._thread(head, rest, least - 1)
                    options.append(self._derive(last, before, char, stop))
                return self._join("any", options)
            case Anchor():
                return self._derive(rest, before, char, stop) if _holds(head, before, char) else _DEAD
            case Ahead(item, wanted):
                seen = self._derive(self._thread(item, _FREE), before, char, None)
                follows = self._derive(rest, before, char, stop)
                return self._join("all", [seen if wanted else self._not(seen), follows])
            case Concat() | Roughly():
                raise AssertionError("threads are flat")

    def _thread(self, head: Regex, rest: _Term, rounds: int = 0) -> _Term:
        if isinstance(head, Roughly):
            return self._thread(head.item, rest)
        if isinstance(head, Concat):
            for item in reversed(head.items):
                rest = self._thread(item, rest)
            return rest
        if head is tree.ANY_TEXT and rest is _DONE:
            return _FREE
        if (known := self._terms.get((head, rest, rounds))) is None:
            length = self._length(head)
            if isinstance(head, Repeat):
                length = max(head.least - rounds, 0) * self._length(head.item)
            known = _Term("thread", min(length + rest.distance, _NEVER), head, rounds, (rest,))
            self._terms[head, rest, rounds] = known
        return known

    def _join(self, kind: Literal["any", "all"], terms: Iterable[_Term]) -> _Term:
        parts = dict.fromkeys(
            part for term in terms for part in (term.parts if term.kind == kind else (term,))
        )
        decisive, neutral = (_FREE, _DEAD) if kind == "any" else (_DEAD, _FREE)
        if decisive in parts:
            return decisive
        if len(parts) < 2:
            return next(iter(parts), neutral)
        if sum(part.rounds > 0 for part in parts) > MAX_THREADS:
            raise TooManyThreads
        distance = (min if kind == "any" else max)(part.distance for part in parts)
        return self._terms.setdefault(
            (kind, frozenset(parts)),
            _Term(kind, distance, parts=tuple(parts), size=sum(part.size for part in parts)),
        )

    def _not(self, term: _Term) -> _Term:
        if term is _DEAD or term is _FREE:
            return _FREE if term is _DEAD else _DEAD
        return self._terms.setdefault(("not", term), _Term("not", 0, parts=(term,), size=term.size))

    def _length(self, node: Regex) -> int:
        if (length := self._lengths.get(node)) is None:
            match node:
                case Chars():
                    length = 1
                case Concat(items):
                    length = sum(map(self._length, items))
                case Either(items):
                    length = min(map(self._length, items), default=_NEVER)
                case Repeat(item, least, _):
                    length = least * self._length(item)
                case Roughly(item):
                    length = self._length(item)
                case Anchor() | Ahead():
                    length = 0
            self._lengths[node] = length
        return length


def _is_single(members: Chars) -> bool:
    return len(members.ranges) == 1 and members.ranges[0][0] == members.ranges[0][1]


def _holds(anchor: Anchor, before: str, char: str) -> bool:
    match anchor.kind:
        case "start":
            return not before
        case "end":
            return not char
        case "line start":
            return before in "\n"
        case "line end":
            return char in "\n"
    boundary = (before == "a") != (char != "" and char in tree.WORD)
    return boundary == (anchor.kind == "boundary")


def _spellings(path: Any, fuel: Fuel) -> Iterator[str]:
    classes = []
    while path is not None:
        members, path = path
        classes.append(members)
    for spelling in product(*reversed(classes)):
        fuel.burn()
        yield "".join(spelling)
