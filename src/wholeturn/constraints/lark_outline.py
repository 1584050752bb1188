"""A regex that matches all that a Lark grammar does: exactly, unless the grammar nests.

A regex can be a string's `pattern`, which every family's encoding of arguments knows how to mask.
"""

import json
import re
from dataclasses import dataclass

from wholeturn.constraints.lark_tokens import tokens
from wholeturn.constraints.rules import Group, Item, Run, Use, as_regex, uses
from wholeturn.regex import tree, writer
from wholeturn.regex.parser import parse
from wholeturn.regex.tree import Chars, Concat, Either, Regex, Repeat

_MAX_USES = 1500  # of rules and terminals, once all are written out
_DEPTHS = (3, 2, 1)  # levels of nesting to follow; below them, any text passes

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


@dataclass(frozen=True, slots=True)
class Outline:
    """A regex for a grammar, and whether it matches nothing more than the grammar does."""

    regex: Regex
    exact: bool


class _TooLarge(Exception):
    pass


def outline(lark: str) -> Outline | None:
    """For a grammar that llguidance has compiled. None if it uses more than plain Lark, or is too large."""
    try:
        grammar = _Grammar(lark)
    except (ValueError, LookupError):
        return None
    for depth in _DEPTHS:
        try:
            return _Unrolling(grammar, depth).outline()
        except (_TooLarge, RecursionError):
            continue
    return None


class _Grammar:
    def __init__(self, text: str) -> None:
        self.rules: dict[str, Group] = {}
        self.leaves: dict[str, Regex] = {}
        self.ignored: list[Run] = []
        self.exact = True
        self._tokens = list(tokens(text))[::-1]
        while self._tokens:
            token = self._tokens.pop()
            if token["rule"]:
                self.rules[token["rule"]] = _with_loops(token["rule"], self._group("\n"))
            elif token["ignore"]:
                self.ignored += self._group("\n").options
            elif names := token["one"] or token["some"]:
                for name in re.findall(r"\w+", names):
                    self.leaves[token["alias"] or name] = parse(_COMMON[name])
            elif not token["end"]:
                raise ValueError(token[0])

    def _group(self, closer: str) -> Group:
        options: list[list[Item]] = [[]]
        while not (token := self._tokens.pop())[0].startswith(closer):
            if token[0] == "|":
                options.append([])
            elif token["count"]:
                options[-1].append(Group(((options[-1].pop(),),), *_counts(token[0])))
            elif token[0] == "(":
                options[-1].append(self._group(")"))
            elif token[0] == "[":
                options[-1].append(Group(self._group("]").options, 0, 1))
            elif token["name"]:
                options[-1].append(Use(token[0]))
            else:
                self.leaves[token[0]] = self._leaf(token)
                options[-1].append(Use(token[0]))
        return Group(tuple(map(tuple, options)))

    def _leaf(self, token: re.Match[str]) -> Regex:
        if token["low"]:
            return tree.chars([(ord(json.loads(token["low"])), ord(json.loads(token["high"])))])
        if token["string"]:
            text = json.loads(token["string"])
            return parse(f"(?i){re.escape(text)}") if token["any_case"] else tree.literal(text)
        if not token["regex"]:
            raise ValueError(token[0])
        regex = parse(f"(?{token['flags']}:{token['regex']})")
        self.exact = self.exact and writer.is_plain(regex) and "\\w" not in token["regex"]
        return _in_any_script(regex) if "\\w" in token["regex"] else regex


class _Unrolling:
    def __init__(self, grammar: _Grammar, depth: int) -> None:
        self._grammar = grammar
        self._depth = depth
        self._exact = grammar.exact and not grammar.ignored
        self._uses = 0
        self._skipped: Regex = tree.EMPTY
        if grammar.ignored:
            self._skipped = self._group(Group(tuple(grammar.ignored), 0, None), ("IGNORED",))

    def outline(self) -> Outline:
        regex = self._named("start", ("",))
        return Outline(Concat((self._skipped, regex)), self._exact)

    def _group(self, group: Group, within: tuple[str, ...]) -> Regex:
        # A name that is used twice is written twice, so it is counted twice.
        return as_regex(group, {use.name: self._named(use.name, within) for use in uses(group)})

    def _named(self, name: str, within: tuple[str, ...]) -> Regex:
        self._uses += 1
        if self._uses > _MAX_USES:
            raise _TooLarge
        if name in self._grammar.leaves:
            regex = self._grammar.leaves[name]
        elif within.count(name) < self._depth:
            regex = self._group(self._grammar.rules[name], (*within, name))
        else:
            self._exact = False
            return tree.ANY_TEXT
        is_lexeme = (name in self._grammar.leaves or name.isupper()) and not within[-1].isupper()
        return Concat((regex, self._skipped)) if is_lexeme else regex


def _counts(spelling: str) -> tuple[int, int | None]:
    if spelling in "*+?":
        return int(spelling == "+"), 1 if spelling == "?" else None
    least, *most = (part.strip() for part in re.split(r",|\.\.", spelling.strip("{}~")))
    return int(least or 0), int(least) if not most else int(most[0]) if most[0] else None


def _with_loops(name: str, rule: Group) -> Group:
    """A rule that begins or ends with itself repeats, and does not nest."""
    own = (Use(name),)
    after = tuple(option[1:] for option in rule.options if option[:1] == own)
    before = tuple(option[:-1] for option in rule.options if option[-1:] == own and option[:1] != own)
    core = tuple(option for option in rule.options if own not in (option[:1], option[-1:]))
    if not (before or after):
        return rule
    loops = [Group(options or ((),), 0, None if options else 0) for options in (before, after)]
    return Group(((loops[0], Group(core), loops[1]),))


def _in_any_script(regex: Regex) -> Regex:
    r"""llguidance's `\w` takes every script's letters, and ours only ASCII."""
    match regex:
        case Chars(ranges) if "a" in regex and "_" in regex:
            return tree.chars([*ranges, (0x80, tree.LAST_CODE)])
        case Concat(items) | Either(items):
            return type(regex)(tuple(map(_in_any_script, items)))
        case Repeat(item, least, most):
            return Repeat(_in_any_script(item), least, most)
    return regex
