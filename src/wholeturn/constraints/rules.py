"""A context-free grammar as plain values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from wholeturn.regex import tree
from wholeturn.regex.tree import Chars, Regex

ROOT = "root"


@dataclass(frozen=True, slots=True)
class Use:
    """A reference to a rule."""

    name: str
    line: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Group:
    """Alternatives, each a sequence, repeated."""

    options: tuple[Run, ...]
    least: int = 1
    most: int | None = 1


@dataclass(frozen=True, slots=True)
class Lexeme:
    """A stretch with no recursion in it, which the lexer reads in one piece."""

    items: Run


Item = str | Chars | Use | Group | Lexeme
Run = tuple[Item, ...]


def leaves(item: Item) -> list[Item]:
    if isinstance(item, Group):
        return [leaf for option in item.options for part in option for leaf in leaves(part)]
    return [item]


def uses(item: Item) -> list[Use]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, Use)]


def as_regex(item: Item, regular: Mapping[str, Regex]) -> Regex:
    """`regular` has the regex of each rule that the item uses."""
    match item:
        case str():
            return tree.literal(item)
        case Chars():
            return item
        case Use(name):
            return regular[name]
        case Lexeme(items):
            return tree.Concat(tuple(as_regex(each, regular) for each in items))
        case Group(options, least, most):
            branches = tuple(as_regex(Lexeme(option), regular) for option in options)
            body = branches[0] if len(branches) == 1 else tree.Either(branches)
            return body if (least, most) == (1, 1) else tree.Repeat(body, least, most)
