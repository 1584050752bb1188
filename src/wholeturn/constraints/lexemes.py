"""Cuts a recursive grammar into lexemes, without changing what it matches.

Long lexemes make fast masks. But llguidance's lexer is greedy and never backs up: in `[0-9]+ ws "\\n"`,
a lexeme that ends in `ws` swallows the line break, and the text can never end. So each stretch with no
recursion starts as one lexeme, and one that can run on past the end of a rival is opened into its parts,
down to single characters if need be.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from typing import NamedTuple

from wholeturn.constraints.rules import ROOT, Group, Item, Lexeme, Run, Use, as_regex, uses
from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.regex import tree
from wholeturn.regex.automaton import Automaton
from wholeturn.regex.tree import Chars, Regex

_STEPS = 200_000  # for all comparisons. Past them, the lexemes stay as they are.
_COMPARISON_STEPS = 2_000
# A set of characters is a bit for each of ASCII, one for all the others, and one for the start of the text.
_WIDE, _START = 128, 129


class _Edges(NamedTuple):
    """How the texts of an item begin and end."""

    may_be_empty: bool = True
    first: int = 0
    last: int = 0

    def then(self, other: _Edges) -> _Edges:
        first = self.first | other.first * self.may_be_empty
        last = other.last | self.last * other.may_be_empty
        return _Edges(self.may_be_empty and other.may_be_empty, first, last)


class _Place(NamedTuple):
    """The characters that may stand on each side of an item."""

    before: int = 0
    after: int = 0

    def widened(self, other: _Place) -> _Place:
        return _Place(self.before | other.before, self.after | other.after)


def cut(rules: Mapping[str, Group], regular: Mapping[str, Regex]) -> dict[str, Run]:
    """The rules that the parser needs, with all text in lexemes. `regular` has those with no recursion."""
    cutter = _Cutter(rules, regular)
    while True:
        opened = len(cutter.opened)
        bodies = cutter.bodies()
        if len(cutter.opened) == opened and cutter.rivals == cutter.lexemes:
            return bodies
        cutter.rivals = cutter.lexemes


class _Surroundings:
    """The edges of every rule and the places where it stands, each a least fixed point."""

    def __init__(self, rules: Mapping[str, Group]) -> None:
        self.of_rule = dict.fromkeys(rules, _Edges(may_be_empty=False))
        users: dict[str, set[str]] = {name: set() for name in rules}
        for name, body in rules.items():
            for use in uses(body):
                users[use.name].add(name)
        stale = set(rules)
        while stale:
            if (edges := self.edges(rules[name := stale.pop()])) != self.of_rule[name]:
                self.of_rule[name] = edges
                stale |= users[name]

        self.places = dict.fromkeys(rules, _Place()) | {ROOT: _Place(1 << _START)}
        stale = {ROOT}
        while stale:
            name = stale.pop()
            for used, place in self.placed_uses(rules[name], self.places[name]):
                if (wider := place.widened(self.places[used])) != self.places[used]:
                    self.places[used] = wider
                    stale.add(used)

    def edges(self, item: Item) -> _Edges:
        match item:
            case str():
                return _Edges(not item, _bits(tree.one_of(item[:1])), _bits(tree.one_of(item[-1:])))
            case Chars():
                return _Edges(False, _bits(item), _bits(item))
            case Use(name):
                return self.of_rule[name]
            case Lexeme(items):
                return [*accumulate(map(self.edges, items), _Edges.then, initial=_Edges())][-1]
            case Group(options, least):
                empty, first, last = least == 0, 0, 0
                for each in (self.edges(Lexeme(option)) for option in options):
                    empty, first, last = empty or each.may_be_empty, first | each.first, last | each.last
                return _Edges(empty, first, last)

    def along(self, run: Sequence[Item], place: _Place) -> Iterator[tuple[Item, _Place]]:
        edges = [self.edges(item) for item in run]
        lefts = accumulate(edges, _Edges.then, initial=_Edges(False, last=place.before))
        end = _Edges(False, first=place.after)
        rights = [*accumulate(reversed(edges), lambda rest, each: each.then(rest), initial=end)]
        for item, left, right in zip(run, lefts, rights[-2::-1], strict=False):
            yield item, _Place(left.last, right.first)

    def inside(self, group: Group, place: _Place) -> _Place:
        edges = self.edges(group)
        return place if group.most == 1 else place.widened(_Place(edges.last, edges.first))

    def placed_uses(self, item: Item, place: _Place) -> Iterator[tuple[str, _Place]]:
        if isinstance(item, Use):
            yield item.name, place
        elif isinstance(item, Group):
            inside = self.inside(item, place)
            for option in item.options:
                for part in self.along(option, inside):
                    yield from self.placed_uses(*part)


class _Cutter:
    def __init__(self, rules: Mapping[str, Group], regular: Mapping[str, Regex]) -> None:
        self.rules, self.regular = rules, regular
        self.around = _Surroundings(rules)
        self.fuel = Fuel(_STEPS)
        self.opened: set[tuple[Lexeme, _Place]] = set()
        self.lexemes: dict[tuple[Lexeme, _Place], int] = {}  # with the characters that start each
        self.rivals = self.lexemes  # those of the pass before
        self.needed: dict[str, None] = {}

    def bodies(self) -> dict[str, Run]:
        self.lexemes, self.needed = {}, {ROOT: None}
        bodies: dict[str, Run] = {}
        while self.needed:
            if (name := self.needed.popitem()[0]) not in bodies:
                bodies[name] = self.sequence([self.rules[name]], self.around.places[name])
        return bodies

    def sequence(self, run: Sequence[Item], place: _Place) -> Run:
        parts: list[Item] = []
        for regular, items in groupby(run, lambda item: all(use.name in self.regular for use in uses(item))):
            stretch = tuple(items)
            parts += [Lexeme(stretch)] if regular else stretch
        return tuple(piece for part in self.around.along(parts, place) for piece in self.pieces(*part))

    def pieces(self, item: Item, place: _Place) -> Run:
        match item:
            case Lexeme() if (item, place) not in self.opened and not self.overruns(item, place):
                self.lexemes[item, place] = self.around.edges(item).first
            case Lexeme(items):
                self.opened.add((item, place))
                if len(items) == 1 and not isinstance(items[0], str):
                    return self.pieces(items[0], place)
                parts = items[0] if len(items) == 1 and isinstance(items[0], str) else items
                placed = self.around.along([Lexeme((part,)) for part in parts], place)
                return tuple(piece for part in placed for piece in self.pieces(*part))
            case Group(options, least, most):
                cuts = (self.sequence(option, self.place_of(option, item, place)) for option in options)
                return (Group(tuple(cuts), least, most),)
            case Use(name):
                self.needed[name] = None
        return (item,)

    def place_of(self, option: Run, group: Group, place: _Place) -> _Place:
        """In `([^<]+ | tag)*`, text that follows text may as well be swallowed: both read the same."""
        inside = self.around.inside(group, place)
        if group.least > 1 or group.most is not None or not self.is_any_number_of_characters(option):
            return inside
        others = Group(tuple(other for other in group.options if other is not option))
        return inside._replace(after=place.after | self.around.edges(others).first)

    def is_any_number_of_characters(self, run: Run) -> bool:
        match run:
            case (Use(name),) if name in self.regular:
                return self.is_any_number_of_characters((self.rules[name],))
            case (Group((option,), 1, 1),):
                return self.is_any_number_of_characters(option)
            case (Group(((Chars(),),), 0 | 1, None),):
                return True
        return False

    def overruns(self, lexeme: Lexeme, place: _Place) -> bool:
        """Whether it can start where a rival does, and take the rival's whole text and the next character."""
        only = lexeme.items[0] if len(lexeme.items) == 1 else None
        if isinstance(only, Chars) or (isinstance(only, str) and len(only) < 2):
            return False
        first = self.around.edges(lexeme).first
        with suppress(OutOfFuel, RecursionError):
            self.fuel.burn(1 + len(self.rivals) // 64)
            passed = tuple(
                tree.Concat(
                    (tree.Ahead(_chars(starts), True), as_regex(rival, self.regular), _chars(there.after))
                )
                for (rival, there), starts in self.rivals.items()
                if starts & first and there.before & place.before and there.after
            )
            if passed:
                self.fuel.burn(50 + 10 * len(passed))
                overrun = tree.Concat((tree.Either(passed), tree.ANY_TEXT))
                return self.share_a_text(as_regex(lexeme, self.regular), overrun)
        return False

    def share_a_text(self, one: Regex, other: Regex) -> bool:
        fuel = Fuel(_COMPARISON_STEPS)
        try:
            return next(Automaton([one, other]).endings("", fuel), None) is not None
        finally:
            self.fuel.left -= _COMPARISON_STEPS - fuel.left


def _bits(members: Chars) -> int:
    bits = 0
    for low, high in members.ranges:
        bits |= (2 << min(high, _WIDE)) - (1 << min(low, _WIDE))
    return bits


def _chars(bits: int) -> Chars:
    codes = (code for code in range(_START) if bits >> code & 1)
    return tree.chars((code, code if code < _WIDE else tree.LAST_CODE) for code in codes)
