"""Builds a grammar in llguidance's Lark dialect. Text only ever enters it quoted.

llguidance's lexer is greedy and does not back up, so text between two marker tokens becomes one
terminal: a free string and the text that ends it are then a single regex, with one way to match.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from wholeturn.formats.pieces import (
    BLANK_PATTERN,
    Atom,
    Blank,
    Marker,
    Piece,
    Placeholder,
    is_token,
)
from wholeturn.schema.compile.grammar import ANY_BLANK, Style
from wholeturn.schema.compile.strings import lark_string

ANYTHING = "/(?s:.*)/"
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,{\[]|[^"{\[:,\s][^"{\[:,]*|"')
text = lark_string


def pattern(regex: str) -> str:
    return "/" + regex.replace("/", r"\/") + "/"


def class_of(chars: Iterable[str]) -> str:
    """The inside of a character class."""
    return "".join(rf"\x{{{ord(char):x}}}" for char in sorted(set(chars)))


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def without(terminal: str, texts: Iterable[str]) -> str:
    """What `terminal` matches, unless it holds one of `texts`."""
    quoted = [text(value) for value in texts]
    return f"(({terminal}) & ~({ANYTHING} {either(quoted)} {ANYTHING}))" if quoted else f"({terminal})"


def not_starting(terminal: str, starts: Sequence[str]) -> str:
    """What `terminal` matches, unless it begins with a match of one of the expressions `starts`."""
    return f"(({terminal}) & ~({either(starts)} {ANYTHING}))" if starts else terminal


def avoiding(texts: Sequence[str], times: str = "*") -> str:
    """Text that holds none of `texts`, and holds their first characters so many `times`.

    llguidance allows most of the vocabulary at one stroke while a lexeme goes on with a starred class,
    as this does and `without` does not. It also refuses the start of a text up to where a first
    character recurs in it.
    """
    firsts = {value[0] for value in texts}
    plain = f"/[^{class_of(firsts)}]*/"
    rests = defaultdict[str, list[str]](list)
    for value in texts:
        rests[value[0]].append(text("".join(takewhile(lambda char: char not in firsts, value[1:]))))
    stretches = (f"{text(first)} {not_starting(plain, rest)}" for first, rest in rests.items())
    return f"{plain} {either(stretches)}{times}"


def before_tag_ends(texts: Iterable[str]) -> list[str]:
    """Text that stops before its first tag is whole, so it holds none of `texts`, if those are all tags.

    As a second lexeme, it keeps masks cheap while a tag is being written.
    """
    return ['/[^<]*/ "<" /[^<>=]*/'] if all(re.match("<[^<]*[>=]", value) for value in texts) else []


class Lark:
    """A grammar that is being written. Equal rules and terminals are defined once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.subgrammars: list[Mapping[str, Any]] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self._shared("T", body)

    def rule(self, *alternatives: str) -> str:
        return self._shared("r", " | ".join(dict.fromkeys(alternatives)))

    def embed(self, grammar: Mapping[str, Any]) -> str:
        key = ("@", json.dumps(grammar))
        if key not in self._names:
            self._names[key] = self.new_name("g")
            self.subgrammars.append({**grammar, "name": self._names[key]})
        return f"@{self._names[key]}"

    def piece(self, piece: Piece, **slots: str) -> str:
        """A rule for `piece`. `slots` gives a terminal expression for each slot that is still open."""
        runs: defaultdict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = defaultdict(list)
        others = []
        for atoms in piece.alternatives:
            parts: list[str] = []
            for are_tokens, run in groupby(atoms, key=is_token):
                spelled = [self._atom(atom, slots) for atom in run]
                parts += spelled if are_tokens else [" ".join(spelled)]
            texts = [n for n, part in enumerate(parts) if not part.startswith("<[")]
            if len(texts) == 1:  # alternatives that differ only in their text share a terminal
                runs[tuple(parts[: texts[0]]), tuple(parts[texts[0] + 1 :])].append(parts[texts[0]])
            else:
                others.append(" ".join(self.terminal(p) if n in texts else p for n, p in enumerate(parts)))
        shared = (" ".join([*a, self.terminal(either(texts)), *b]) for (a, b), texts in runs.items())
        return self.rule(*shared, *(other or '""' for other in others))

    def json_lexed(self, piece: Piece, style: Style) -> str:
        """`piece`, cut where the lexemes of JSON in `style` end, so that the two can be read in step."""
        blank = ANY_BLANK if style.separator_blank is None else ""
        lexemes = {sign: pattern(rf"\{sign}{blank}") for sign in "{["}
        lexemes |= {sign: pattern(blank + sign + (blank or style.separator_blank or "")) for sign in ",:"}
        alternatives = []
        for atoms in piece.usually_spaced.alternatives:
            parts: list[str] = []
            for is_text, run in groupby(atoms, key=lambda atom: isinstance(atom, str)):
                if is_text:
                    parts += (lexemes.get(t) or text(t) for t in _JSON_TOKEN.findall("".join(map(str, run))))
                else:
                    parts += (self._atom(atom, {}) for atom in run)
            alternatives.append(" ".join(parts))
        return self.rule(*alternatives)

    def as_text(self, piece: Piece, **slots: str) -> list[str]:
        """Terminal expressions for the alternatives of `piece` that hold no marker token."""
        spelled = (atoms for atoms in piece.alternatives if not any(map(is_token, atoms)))
        return [" ".join(self._atom(atom, slots) for atom in atoms) or '""' for atoms in spelled]

    def _atom(self, atom: Atom, slots: Mapping[str, str]) -> str:
        match atom:
            case Marker(token=int(token)):
                return f"<[{token}]>"
            case str(value) | Marker(value):
                return text(value)
            case Blank():
                return pattern(BLANK_PATTERN)
            case Placeholder(name):
                return slots.get(name) or pattern(atom.pattern)

    def _shared(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.new_name(prefix), body)
        return self._names[prefix, body]
