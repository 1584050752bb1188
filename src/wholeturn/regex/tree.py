"""A regular expression as a tree. Nodes compare by identity, so they are cheap dictionary keys."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

LAST_CODE = 0x10FFFF
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Chars:
    """One character out of a set."""

    ranges: Ranges  # sorted, disjoint, inclusive, and free of surrogates

    def __contains__(self, char: str) -> bool:
        code = ord(char)
        at = bisect_right(self.ranges, (code, LAST_CODE))
        return at > 0 and code <= self.ranges[at - 1][1]


@dataclass(frozen=True, slots=True, eq=False)
class Concat:
    """Each item in turn."""

    items: tuple[Regex, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Either:
    """Any one of the items."""

    items: tuple[Regex, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    """An item, between `least` and `most` times."""

    item: Regex
    least: int
    most: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Anchor:
    """A condition on the position, which matches no text."""

    kind: Literal["start", "end", "line start", "line end", "boundary", "no boundary"]


@dataclass(frozen=True, slots=True, eq=False)
class Ahead:
    """A look-ahead: the item must follow, or must not."""

    item: Regex
    wanted: bool


@dataclass(frozen=True, slots=True, eq=False)
class Roughly:
    """A look-behind or a back-reference, which no automaton follows. `item` matches all that it can."""

    item: Regex
    likely: Regex | None = None  # what to write in its place when guessing at a match


Regex = Chars | Concat | Either | Repeat | Anchor | Ahead | Roughly


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    halves = (half for low, high in merged for half in ((low, min(high, 0xD7FF)), (max(low, 0xE000), high)))
    return Chars(tuple((low, high) for low, high in halves if low <= high))


def all_but(excluded: Chars) -> Chars:
    lows = [0, *(high + 1 for _, high in excluded.ranges)]
    highs = [*(low - 1 for low, _ in excluded.ranges), LAST_CODE]
    return chars((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def common(one: Chars, other: Chars) -> Chars:
    return all_but(chars([*all_but(one).ranges, *all_but(other).ranges]))


def one_of(text: str) -> Chars:
    return chars((ord(char), ord(char)) for char in text)


def literal(text: str) -> Regex:
    return Concat(tuple(one_of(char) for char in text))


EMPTY = Concat(())
ANY_CHAR = chars([(0, LAST_CODE)])
ANY_TEXT = Repeat(ANY_CHAR, 0, None)
WORD = chars([(48, 57), (65, 90), (95, 95), (97, 122)])


def likeliest(node: Regex) -> Regex:
    """With a back-reference written as its group, and a look-behind as the text that it looks for."""
    match node:
        case Concat(items) | Either(items):
            return type(node)(tuple(map(likeliest, items)))
        case Repeat(item, least, most):
            return Repeat(likeliest(item), least, most)
        case Roughly(item, likely):
            return likeliest(likely or item)
    return node


def walk(tree: Regex) -> Iterator[Regex]:
    """Every node once, though parts may be shared."""
    seen, stack = {tree}, [tree]
    while stack:
        node = stack.pop()
        yield node
        children: tuple[Regex, ...] = ()
        if isinstance(node, Concat | Either):
            children = node.items
        elif isinstance(node, Repeat | Ahead | Roughly):
            children = (node.item,)
        stack.extend(child for child in children if child not in seen)
        seen.update(children)
