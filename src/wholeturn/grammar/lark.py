"""Builds a grammar in llguidance's Lark dialect. Text only ever enters it quoted.

llguidance's lexer is greedy and does not back up, so text between two marker tokens becomes one
terminal: a free string and the text that ends it are then a single regex, with one way to match.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from wholeturn.formats.pieces import SLOT_PATTERNS, Atom, Blank, Marker, Piece, Slot

ANYTHING = "/(?s:.*)/"
_BLANK = r"/[ \t\r\n]{0,8}/"  # bounded, or a model could write blanks up to its limit
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|[{\[]|[^"{\[:,]+|"')


def text(value: str) -> str:
    return json.dumps(value)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def without(terminal: str, texts: Iterable[str]) -> str:
    """What `terminal` matches, unless it holds one of `texts`."""
    quoted = [text(value) for value in texts]
    return f"(({terminal}) & ~({ANYTHING} {either(quoted)} {ANYTHING}))" if quoted else f"({terminal})"


class Lark:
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
        return self._shared("r", " | ".join(alternatives))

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
            for is_token, run in groupby(atoms, key=_is_token):
                spelled = [self._atom(atom, slots) for atom in run]
                parts += spelled if is_token else [" ".join(spelled)]
            texts = [n for n, part in enumerate(parts) if not part.startswith("<[")]
            if len(texts) == 1:  # alternatives that differ only in their text share a terminal
                runs[tuple(parts[: texts[0]]), tuple(parts[texts[0] + 1 :])].append(parts[texts[0]])
            else:
                others.append(" ".join(self.terminal(p) if n in texts else p for n, p in enumerate(parts)))
        shared = (" ".join([*a, self.terminal(either(texts)), *b]) for (a, b), texts in runs.items())
        return self.rule(*shared, *(other or '""' for other in others))

    def json_lexed(self, piece: Piece) -> str:
        """`piece`, cut where JSON's lexemes end, so that it can be read in step with JSON content."""
        alternatives = []
        for atoms in piece.alternatives:
            parts: list[str] = []
            for is_text, run in groupby(atoms, key=lambda atom: isinstance(atom, str)):
                if is_text:
                    parts += map(text, _JSON_TOKEN.findall("".join(map(str, run))))
                else:
                    parts += (self._atom(atom, {}) for atom in run)
            alternatives.append(" ".join(parts))
        return self.rule(*alternatives)

    def as_text(self, piece: Piece) -> list[str]:
        """Terminal expressions for the alternatives of `piece` that hold no marker token."""
        spelled = (atoms for atoms in piece.alternatives if not any(map(_is_token, atoms)))
        return [" ".join(self._atom(atom, {}) for atom in atoms) for atoms in spelled]

    def _atom(self, atom: Atom, slots: Mapping[str, str]) -> str:
        match atom:
            case Marker(token=int(token)):
                return f"<[{token}]>"
            case str(value) | Marker(value):
                return text(value)
            case Blank():
                return _BLANK
            case Slot(name):
                return slots.get(name) or "/" + SLOT_PATTERNS[name].replace("/", r"\/") + "/"

    def _shared(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.new_name(prefix), body)
        return self._names[prefix, body]


def _is_token(atom: Atom) -> bool:
    return isinstance(atom, Marker) and atom.token is not None
