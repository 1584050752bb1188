"""Reads GBNF, as llama.cpp and xgrammar write it, and translates it to llguidance's Lark.

A grammar with no recursion is a regex, and becomes one terminal. `lexemes` says where to cut the others.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from wholeturn.constraints.lexemes import cut
from wholeturn.constraints.rules import ROOT, Group, Item, Lexeme, Use, as_regex, leaves, uses
from wholeturn.constraints.search import Phrase
from wholeturn.regex import tree, writer
from wholeturn.regex.parser import MAX_COUNT, MAX_GROUP_DEPTH
from wholeturn.regex.tree import Chars, Regex

_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*) | (?P<rule>[\w.-]+)\s*::= | (?P<name>\w[\w-]*) | (?P<string>"(?:[^"\\]|\\.)*")
      | (?P<set>\[(?:[^\]\\]|\\.)*\])
      | (?P<count>[*+?]|\{\s*(?P<least>\d{1,9})?\s*(?P<comma>,)?\s*(?P<most>\d{1,9})?\s*\})
      | (?P<mark>[|().]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHAR = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))|(.)", re.DOTALL)
_CONTROLS = {
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "f": "\f",
    "v": "\v",
    "b": "\b",
    "a": "\a",
    "e": "\x1b",
    "0": "\0",
}
_MAX_REGEX_SIZE = 20_000  # nodes, once rules are inlined


class GrammarError(ValueError):
    """The grammar cannot be served. The message says where and why."""


@dataclass(frozen=True, slots=True)
class Translation:
    """A caller's grammar as Lark, and as a regex too if it is regular."""

    lark: str
    phrases: list[Phrase]
    regex: Regex | None


def is_gbnf(text: str) -> bool:
    """Whether the first thing in it, comments aside, is `name ::=`."""
    first = next((token for token in _TOKEN.finditer(text) if token.lastgroup != "skip"), None)
    return first is not None and first.lastgroup == "rule"


def translate(text: str) -> Translation:
    rules = _Parser(text).rules()
    for use in (use for body in rules.values() for use in uses(body)):
        if use.name not in rules:
            raise GrammarError(f"line {use.line}: the rule {use.name!r} is not defined")
    if ROOT not in rules:
        raise GrammarError("it has no rule named 'root'")
    if ROOT not in _productive(rules):
        raise GrammarError("no text matches it: the rule 'root' recurses with no way out")
    return _Translator(rules).translation()


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens: list[tuple[re.Match[str], int]] = []
        line = 1
        for token in _TOKEN.finditer(text):
            if token.lastgroup != "skip":
                self.tokens.append((token, line))
            line += token[0].count("\n")
        self.tokens.reverse()
        self.line = 1

    def peek(self) -> str:
        token = self.tokens[-1][0] if self.tokens else None
        return "rule" if token is None else token["mark"] or token.lastgroup or ""

    def take(self) -> re.Match[str]:
        token, self.line = self.tokens.pop()
        return token

    def error(self, reason: str) -> GrammarError:
        return GrammarError(f"line {self.line}: {reason}")

    def rules(self) -> dict[str, Group]:
        rules = {}
        while self.tokens:
            if (name := self.take()["rule"]) is None:
                raise self.error("a `)` has no `(`")
            if name in rules:
                raise self.error(f"the rule {name!r} is defined twice")
            rules[name] = self.group(depth=0)
        return rules

    def group(self, depth: int) -> Group:
        if depth > MAX_GROUP_DEPTH:
            raise self.error(f"groups nest more than {MAX_GROUP_DEPTH} deep")
        options: list[list[Item]] = [[]]
        while (kind := self.peek()) not in ("rule", ")"):
            token = self.take()
            if kind == "|":
                options.append([])
            elif kind == "count" and options[-1]:
                match options[-1][-1]:
                    case Group(inner, 1, 1):
                        options[-1][-1] = Group(inner, *self.counts(token))
                    case item:
                        options[-1][-1] = Group(((item,),), *self.counts(token))
            else:
                options[-1].append(self.item(kind, token[0], depth))
        return Group(tuple(map(tuple, options)))

    def item(self, kind: str, text: str, depth: int) -> Item:
        match kind:
            case "name":
                return Use(text, self.line)
            case "string":
                return "".join(char for char, _ in self.characters(text[1:-1]))
            case "set":
                return self.set(text[1:-1])
            case ".":
                return tree.ANY_CHAR
            case "(":
                inner = self.group(depth + 1)
                if self.peek() != ")":
                    raise self.error("a `(` is never closed")
                self.take()
                return inner
        hints = {
            '"': "a string is never closed",
            "[": "a `[` is never closed",
            "<": "tokens are not supported",
        }
        raise self.error(hints.get(text, f"{text!r} is not expected here"))

    def counts(self, token: re.Match[str]) -> tuple[int, int | None]:
        if token[0] in "*+?":
            return int(token[0] == "+"), 1 if token[0] == "?" else None
        least = int(token["least"] or 0)
        most = (int(token["most"]) if token["most"] else None) if token["comma"] else least
        if least > MAX_COUNT or (most is not None and most < least):
            raise self.error(f"the counts in {token[0]} are out of order or over {MAX_COUNT}")
        return least, most

    def characters(self, text: str) -> list[tuple[str, bool]]:
        """Each with whether it was written plainly."""
        found = []
        for match in _CHAR.finditer(text):
            if (digits := match[1] or match[2] or match[3]) is not None:
                if (code := int(digits, 16)) > tree.LAST_CODE or chr(code) not in tree.ANY_CHAR:
                    raise self.error(f"{match[0]} is not a character")
                found.append((chr(code), False))
            elif match[4] is not None and match[4].isalnum() and match[4] not in _CONTROLS:
                raise self.error(f"{match[0]} is not an escape in GBNF")
            else:
                found.append((match[5], True) if match[5] else (_CONTROLS.get(match[4], match[4]), False))
        return found

    def set(self, text: str) -> Chars:
        members = self.characters(text.removeprefix("^"))[::-1]
        ranges = []
        while members:
            low = high = members.pop()[0]
            if len(members) > 1 and members[-1] == ("-", True):
                members.pop()
                if (high := members.pop()[0]) < low:
                    raise self.error(f"the range {low!r}-{high!r} is out of order")
            ranges.append((ord(low), ord(high)))
        return tree.all_but(tree.chars(ranges)) if text.startswith("^") else tree.chars(ranges)


def _phrases(group: Group) -> Iterator[Phrase]:
    for option in group.options:
        for at, item in enumerate(option):
            if isinstance(item, str):
                yield Phrase(item, first=at == 0, last=at == len(option) - 1)
            elif isinstance(item, Group):
                yield from _phrases(item)


def _productive(rules: dict[str, Group]) -> set[str]:
    def ends(item: Item) -> bool:
        if isinstance(item, Group):
            return item.least == 0 or any(all(map(ends, option)) for option in item.options)
        return not isinstance(item, Use) or item.name in found

    users: dict[str, set[str]] = {name: set() for name in rules}
    for name, body in rules.items():
        for use in uses(body):
            users[use.name].add(name)
    found: set[str] = set()
    queue = list(rules)
    for name in queue:
        if name not in found and ends(rules[name]):
            found.add(name)
            queue += users[name]
    return found


class _Translator:
    def __init__(self, rules: dict[str, Group]) -> None:
        self.rules = rules
        self.numbers = {name: number for number, name in enumerate(rules)}
        self.regular: dict[str, Regex] = {}
        self.sizes: dict[str, int] = {}
        self.terminals: dict[str, str] = {}
        order = TopologicalSorter({name: {use.name for use in uses(body)} for name, body in rules.items()})
        with suppress(CycleError):  # it still gives every rule that reaches no cycle
            order.prepare()
        while ready := order.get_ready():
            for name in ready:
                self.regular[name] = as_regex(rules[name], self.regular)
                sizes = (
                    self.sizes[leaf.name] + 100 if isinstance(leaf, Use) else 1
                    for leaf in leaves(rules[name])
                )
                self.sizes[name] = sum(sizes)
            order.done(*ready)

    def translation(self) -> Translation:
        lines = [f"start: r{self.numbers[ROOT]}"]
        for name, run in cut(self.rules, self.regular).items():
            lines.append(f"r{self.numbers[name]}: {self.written(Group((run,)), 'r')}")
        lines += [f"R{self.numbers[name]}: {self.written(self.rules[name], 'R')}" for name in self.regular]
        lines += [f"{name}: {body}" for body, name in self.terminals.items()]
        phrases = [phrase for body in self.rules.values() for phrase in _phrases(body)]
        small = self.sizes.get(ROOT, _MAX_REGEX_SIZE) < _MAX_REGEX_SIZE
        return Translation("\n".join(lines) + "\n", phrases, self.regular[ROOT] if small else None)

    def written(self, item: Item, initial: str) -> str:
        """A rule's name starts with "r" for the parser, and with "R" inside a terminal."""
        match item:
            case str() | Chars():
                return writer.slashed(as_regex(item, self.regular))
            case Use(name):
                return f"{initial}{self.numbers[name]}"
            case Lexeme(items):
                body = " ".join(self.written(each, "R") for each in items)
                return self.terminals.setdefault(body, f"T{len(self.terminals)}")
            case Group(options):
                return _repeated(
                    item, [" ".join(self.written(each, initial) for each in run) for run in options]
                )


def _repeated(group: Group, options: list[str]) -> str:
    body = " | ".join(option or '""' for option in options)
    if group.most == 0:
        return '""'
    return f"({body})" + (
        "" if (group.least, group.most) == (1, 1) else writer.counts(group.least, group.most)
    )
