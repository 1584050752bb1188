"""Markup, resolved against a vocabulary. The grammar, the parser and the closing all read these pieces.

Where a marker has a token id, only that id can be structure, and its spelling is always data. In a
turn's text the id stands as a lone surrogate, a character that no decoded output can hold.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, product, takewhile

import regex

_FIRST_SYMBOL = 0xD800
_SYMBOL = re.compile("([\ud800-\udbff])")
# What a tool may be called: none of these can end a name in any format.
TOOL_NAME = r"[\w.:/@#$+-]+(?: [\w.:/@#$+-]+)*"
SLOT_PATTERNS = {
    "name": TOOL_NAME,
    "id": "[a-zA-Z0-9]{9}",
    "index": "[0-9]{1,6}",
    "word": "[a-zA-Z0-9_.:-]{1,48}",
    "key": r"[^<>/\n][^<>\n]*",  # as the name of an element
    "bare_key": r"[\w-]{1,64}",  # for readers only, as is the next
    "tag": r"<[^<>\n]{1,48}>?",
    "label": r"[!-;=-~]+",  # a name and the signs around it: cheaper to compile than a name
    "initial": "[a-zA-Z_]",  # of a name; for cues only
}
REGEX_SLOT = re.compile(r"[$]/[^/]+/")
_SLOT_EXAMPLES = {"id": "000000000", "index": "0", "word": "0"}
BLANK_PATTERN = r"[ \t\r\n]{0,16}"  # bounded, or a model could write blanks up to its limit
_CUE_CHARS = 2


@dataclass(frozen=True, slots=True)
class Marker:
    """A piece of markup that may be a single token, such as `<tool_call>`."""

    text: str  # its symbol if it has a token, else its spelling
    token: int | None
    spelling: str


@dataclass(frozen=True, slots=True)
class Placeholder:
    """A place in markup for text that varies, such as a tool's name."""

    name: str  # or a regex between slashes

    @property
    def pattern(self) -> str:
        return SLOT_PATTERNS.get(self.name) or self.name[1:-1]


@dataclass(frozen=True, slots=True)
class Blank:
    """Optional whitespace."""

    usual: str = ""


Atom = str | Marker | Placeholder | Blank


@dataclass(frozen=True)
class Piece:
    """Some markup, as a set of alternative spellings."""

    alternatives: tuple[tuple[Atom, ...], ...]  # the usual one first

    def __add__(self, other: "Piece") -> "Piece":
        return Piece(tuple(a + b for a in self.alternatives for b in other.alternatives))

    def __or__(self, other: "Piece") -> "Piece":
        return Piece(tuple(dict.fromkeys(self.alternatives + other.alternatives)))

    def __bool__(self) -> bool:
        return any(self.alternatives)

    @property
    def optional(self) -> bool:
        return any(all(isinstance(atom, Blank) for atom in atoms) for atoms in self.alternatives)

    def where(self, wanted: Callable[[tuple[Atom, ...]], object]) -> "Piece":
        return Piece(tuple(filter(wanted, self.alternatives)))

    def each(self, change: Callable[[tuple[Atom, ...]], Iterable[Atom]]) -> "Piece":
        return Piece(tuple(dict.fromkeys(tuple(change(atoms)) for atoms in self.alternatives)))

    def spell(self, **slots: str) -> str:
        return _spell(self.alternatives[0], slots)

    def fill(self, name: str, text: str) -> "Piece":
        hole = Placeholder(name)
        return self.each(lambda atoms: (text if atom == hole else atom for atom in atoms))

    @cached_property
    def trimmed(self) -> "Piece":
        """Without leading whitespace."""
        return self.each(lambda atoms: dropwhile(lambda atom: isinstance(atom, Blank), atoms))

    @cached_property
    def marked(self) -> "Piece":
        """The alternatives that begin with a marker."""
        return self.trimmed.where(begins_with_marker)

    @cached_property
    def as_text(self) -> "Piece":
        """With every marker spelled out."""
        return self.each(lambda atoms: (a.spelling if isinstance(a, Marker) else a for a in atoms))

    @cached_property
    def in_any_spelling(self) -> "Piece":
        """With each marker as its token or spelled out, which are the same to a grammar inside a string."""
        return Piece(tuple(way for atoms in self.alternatives for way in product(*map(_spellings, atoms))))

    @cached_property
    def usually_spaced(self) -> "Piece":
        return self.each(lambda atoms: filter(None, (a.usual if isinstance(a, Blank) else a for a in atoms)))

    @cached_property
    def triggers(self) -> "Piece":
        """Each alternative up to its first marker: where the free text before this piece ends."""
        return self.trimmed.each(lambda atoms: atoms[: first_marker(atoms) + 1])

    @cached_property
    def outline(self) -> "Piece":
        """Of a head: the last marker before the name, and then any name. NEVER if it has no such marker."""
        before = takewhile(lambda atom: atom != Placeholder("name"), self.alternatives[0] if self else ())
        markers = [atom for atom in before if isinstance(atom, Marker)]
        return Piece(((markers[-1], Placeholder("label")),)) if markers else NEVER

    @cached_property
    def cue(self) -> "Piece":
        """Enough of each alternative to tell it from a mention of its marker: two characters more."""
        return self.each(_cue)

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
        spellings = {"".join(_spell(atoms, {}).split()) for atoms in self.alternatives}
        ends = [atoms[-1] if atoms else Blank() for atoms in self.alternatives]
        loose_end = any(isinstance(end, Blank | Placeholder) for end in set(ends) - {Placeholder("initial")})
        spaced_end = len(ends) > 1 and any(isinstance(end, str) and end[-1:].isspace() for end in ends)
        return (
            loose_end or spaced_end or any(a != b and b.startswith(a) for a in spellings for b in spellings)
        )


NEVER = Piece(())
EMPTY = Piece(((),))
BLANK = Piece(((Blank(),),))


def begins_with_marker(atoms: tuple[Atom, ...]) -> bool:
    return isinstance(next((atom for atom in atoms if not isinstance(atom, Blank)), None), Marker)


def first_marker(atoms: tuple[Atom, ...]) -> int:
    return next(n for n, atom in enumerate(atoms) if isinstance(atom, Marker))


def names_tool(atoms: tuple[Atom, ...]) -> bool:
    return Placeholder("name") in atoms


def is_token(atom: Atom) -> bool:
    return isinstance(atom, Marker) and atom.token is not None


def literal(*texts: str) -> Piece:
    return Piece(tuple((text,) for text in texts))


def slot(name: str) -> Piece:
    return Piece(((Placeholder(name),),))


class Markers:
    """A family's markers in one vocabulary."""

    def __init__(self, spellings: Iterable[str], control: Mapping[str, int]) -> None:
        self.by_spelling = {
            spelling: Marker(chr(_FIRST_SYMBOL + n), control[spelling], spelling)
            if spelling in control
            else Marker(spelling, None, spelling)
            for n, spelling in enumerate(dict.fromkeys(spellings))
        }
        self.symbols = {m.token: m.text for m in self.by_spelling.values() if m.token is not None}
        self._tokens = {symbol: token for token, symbol in self.symbols.items()}
        self.spelled = [m.text for m in self.by_spelling.values() if m.token is None]
        self._spellings = {ord(m.text): s for s, m in self.by_spelling.items() if m.token is not None}
        self._in_json = {
            symbol: json.dumps(s, ensure_ascii=False)[1:-1] for symbol, s in self._spellings.items()
        }
        known = [re.escape(spelling) for spelling in sorted(self.by_spelling, key=len, reverse=True)]
        slots = ["[$](?:name|key|id|index|word)", REGEX_SLOT.pattern]
        self._atoms = re.compile("({})".format("|".join([*known, r"~\s*", *slots])))

    def piece(self, *spellings: str) -> Piece:
        return Piece(tuple(tuple(map(self._atom, filter(None, self._atoms.split(s)))) for s in spellings))

    def spell_out(self, text: str, in_json: bool = False) -> str:
        """Text in which markers are data."""
        return text if text.isascii() else text.translate(self._in_json if in_json else self._spellings)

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
        return Blank(part[1:]) if part[0] == "~" else Placeholder(part[1:])


def _spellings(atom: Atom) -> tuple[Atom, ...]:
    return (atom, atom.spelling) if isinstance(atom, Marker) and is_token(atom) else (atom,)


def _spell(atoms: tuple[Atom, ...], slots: Mapping[str, str]) -> str:
    parts = []
    for atom in atoms:
        match atom:
            case str(text) | Marker(text) | Blank(text):
                parts.append(text)
            case Placeholder(name):
                parts.append(slots.get(name, _SLOT_EXAMPLES.get(name, "")))
    return "".join(parts)


def _cue(atoms: tuple[Atom, ...]) -> Iterator[Atom]:
    """The opening marker and any marker tokens count for nothing, and a slot for all."""
    wanted = _CUE_CHARS
    opener = first_marker(atoms) if begins_with_marker(atoms) else -1
    for position, atom in enumerate(atoms):
        if isinstance(atom, Placeholder):
            yield Placeholder("initial") if atom.name == "name" else atom
            return
        if isinstance(atom, Blank) or is_token(atom) or position == opener:
            yield atom
            continue
        text = atom if isinstance(atom, str) else atom.text
        for length, char in enumerate(text, 1):
            wanted -= not char.isspace()
            if not wanted:
                yield text[:length]
                return
        yield text


def _atom_pattern(atom: Atom) -> str:
    match atom:
        case str(text) | Marker(text):
            return regex.escape(text)
        case Placeholder(name):
            # What may not hold a tag's text may not hold its symbol either.
            group = f"?P<{name}>" if name in SLOT_PATTERNS else "?:"
            return f"({group}{atom.pattern})".replace("[^<", r"[^\ud800-\udbff<")
        case Blank():
            return BLANK_PATTERN
