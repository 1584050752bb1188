"""Markup, resolved against a vocabulary. The grammar, the parser and the closing all read these pieces.

Where a marker has a token id, only that id is structure, and its spelling is data. In a turn's
text the id stands as a lone surrogate, a character that no decoded output can hold.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import regex

_FIRST_SYMBOL = 0xD800
_SYMBOL = re.compile("([\ud800-\udbff])")
# What a tool may be called: none of these can end a name in any format.
TOOL_NAME = r"[\w.:/@#$+-]+(?: [\w.:/@#$+-]+)*"
SLOT_PATTERNS = {"name": TOOL_NAME, "id": "[a-zA-Z0-9]{9}", "index": "[0-9]{1,6}"}
_SLOT_EXAMPLES = {"id": "000000000", "index": "0"}


@dataclass(frozen=True, slots=True)
class Marker:
    text: str  # its symbol if it has a token, else its spelling
    token: int | None


@dataclass(frozen=True, slots=True)
class Slot:
    name: str


@dataclass(frozen=True, slots=True)
class Blank:
    """Optional whitespace."""


Atom = str | Marker | Slot | Blank


@dataclass(frozen=True)
class Piece:
    alternatives: tuple[tuple[Atom, ...], ...]  # the usual one first

    def __add__(self, other: "Piece") -> "Piece":
        return Piece(tuple(a + b for a in self.alternatives for b in other.alternatives))

    def __or__(self, other: "Piece") -> "Piece":
        return Piece(tuple(dict.fromkeys(self.alternatives + other.alternatives)))

    def __bool__(self) -> bool:
        return any(self.alternatives)

    def spell(self, **slots: str) -> str:
        return _spell(self.alternatives[0], slots)

    def fill(self, name: str, text: str) -> "Piece":
        hole = Slot(name)
        return Piece(tuple(tuple(text if a == hole else a for a in atoms) for atoms in self.alternatives))

    @cached_property
    def trimmed(self) -> "Piece":
        """Without leading whitespace."""
        return Piece(tuple(atoms[1:] if atoms[:1] == (Blank(),) else atoms for atoms in self.alternatives))

    @cached_property
    def triggers(self) -> "Piece":
        """The first marker of each alternative: where the free text before this piece ends."""
        firsts = (
            next(i for i, a in enumerate(atoms) if isinstance(a, Marker)) for atoms in self.alternatives
        )
        return Piece(
            tuple({atoms[: i + 1]: None for atoms, i in zip(self.alternatives, firsts, strict=True)})
        ).trimmed

    def by_trigger(self) -> dict[Marker, "Piece"]:
        """What follows each marker that this piece can begin with."""
        rests: dict[Marker, Piece] = {}
        for first, *rest in self.trimmed.alternatives:
            assert isinstance(first, Marker)
            rests[first] = rests.get(first, NEVER) | Piece((tuple(rest),))
        return rests

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        choices = ("".join(map(_atom_pattern, atoms)) for atoms in self.alternatives)
        return regex.compile("|".join(choices) if self.alternatives else "(?!)", regex.POSIX)

    @cached_property
    def open_ended(self) -> bool:
        """Whether a match could still grow with more text."""
        spellings = [_spell(atoms, {}) for atoms in self.alternatives]
        return any(not atoms or isinstance(atoms[-1], Blank | Slot) for atoms in self.alternatives) or any(
            a != b and b.startswith(a) for a in spellings for b in spellings
        )


NEVER = Piece(())
EMPTY = Piece(((),))
BLANK = Piece(((Blank(),),))


def literal(*texts: str) -> Piece:
    return Piece(tuple((text,) for text in texts))


def slot(name: str) -> Piece:
    return Piece(((Slot(name),),))


class Markers:
    """A family's markers in one vocabulary."""

    def __init__(self, spellings: Iterable[str], control: Mapping[str, int]) -> None:
        self.by_spelling = {
            spelling: Marker(chr(_FIRST_SYMBOL + n), control[spelling])
            if spelling in control
            else Marker(spelling, None)
            for n, spelling in enumerate(dict.fromkeys(spellings))
        }
        self.symbols = {m.token: m.text for m in self.by_spelling.values() if m.token is not None}
        self._tokens = {symbol: token for token, symbol in self.symbols.items()}
        self.spelled = [m.text for m in self.by_spelling.values() if m.token is None]
        known = [re.escape(spelling) for spelling in sorted(self.by_spelling, key=len, reverse=True)]
        self._atoms = re.compile(f"({'|'.join([*known, '~', '[$](?:name|key|id|index)'])})")

    def piece(self, *spellings: str) -> Piece:
        return Piece(tuple(tuple(map(self._atom, filter(None, self._atoms.split(s)))) for s in spellings))

    def encode(self, text: str, encode_plain: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a turn's text, in which symbols are markers and all else is plain."""
        tokens = []
        for part in filter(None, _SYMBOL.split(text)):
            tokens += [self._tokens[part]] if part in self._tokens else encode_plain(part)
        return tokens

    def _atom(self, part: str) -> Atom:
        if part in self.by_spelling:
            return self.by_spelling[part]
        if not self._atoms.fullmatch(part):
            return part
        return Blank() if part == "~" else Slot(part[1:])


def _spell(atoms: tuple[Atom, ...], slots: Mapping[str, str]) -> str:
    parts = []
    for atom in atoms:
        match atom:
            case str(text) | Marker(text):
                parts.append(text)
            case Slot(name):
                parts.append(slots.get(name, _SLOT_EXAMPLES.get(name, "")))
    return "".join(parts)


def _atom_pattern(atom: Atom) -> str:
    match atom:
        case str(text) | Marker(text):
            return regex.escape(text)
        case Slot(name):
            return f"(?P<{name}>{SLOT_PATTERNS[name]})"
        case Blank():
            return r"\s*"
