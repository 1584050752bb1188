"""Comparing pieces of markup: tag by tag, and with no regard to whitespace."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile

_TAG = r"<[^<>\s][^<>\n]{0,80}>|\[/?[A-Z_][A-Z_ ]+\]"
# The start of a tag, a label such as `Action:`, a run of signs, or a word behind one, as in `[CALL`.
_OPENER = re.compile(
    r"""<[^\s$~]+(?: \w+=\W?)?|[A-Za-z]\w+[:\[]|[^\w\s$~{\["]{2,}|[^\w\s$~{"'][A-Za-z_]{3,}[^\w\s$~]*"""
)
SLOT = re.compile(r"\$(?:name|key|id|index|word)")


class Markup:
    """Compares texts as sequences of tags, words and signs."""

    def __init__(self, tokens: Collection[str]) -> None:
        """`tokens` are the spellings that must not be split."""
        self.tokens = set(tokens)
        self._known = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
        self._atom = re.compile(rf"{self._known}|{_TAG}|\$?\w+|\S")
        self._tag = re.compile(f"{self._known}|{_TAG}")

    def atoms(self, text: str) -> list[re.Match[str]]:
        return list(self._atom.finditer(text))

    def tags(self, text: str) -> list[str]:
        return self._tag.findall(text)

    def tokens_in(self, text: str) -> list[str]:
        return re.findall(self._known, text)

    def same(self, one: str, other: str) -> bool:
        return "".join(one.split()) == "".join(other.split())

    def shared_start(self, text: str, *others: str) -> str:
        count = _shared(self.atoms(each) for each in (text, *others))
        return text[: self.atoms(text)[count - 1].end()] if count else ""

    def shared_end(self, text: str, other: str) -> str:
        count = _shared(reversed(self.atoms(each)) for each in (text, other))
        return text[self.atoms(text)[-count].start() :] if count else ""

    def after(self, start: str, text: str) -> str | None:
        shared = self.shared_start(text, start)
        return text[len(shared) :] if self.same(shared, start) else None

    def before(self, end: str, text: str) -> str | None:
        shared = self.shared_end(text, end)
        return text[: len(text) - len(shared)] if self.same(shared, end) else None

    def opening_marker(self, spelling: str) -> str | None:
        """What a spelling begins with, if that can announce it in free text."""
        text = spelling.lstrip("~ \t\r\n")
        if tag := self._tag.match(text):
            return SLOT.split(tag[0])[0].partition("~")[0]
        found = _OPENER.match(text)
        return found[0] if found else None

    def flexible(self, text: str, as_json: bool = False) -> str:
        """A spelling that takes any whitespace where `text` has some, and around JSON's punctuation."""
        parts, position, previous = [], 0, ""
        for atom in self.atoms(text):
            gap = text[position : atom.start()]
            loose = previous in ("{", "[", ",", '":') or atom[0] in ("}", "]")
            loose &= not (previous == "[" and atom[0][0].isalpha())  # that opens a tag, and no list
            ends_name = previous == "$name" and gap == " "  # a name may hold spaces
            parts += ["~" * bool((gap and not ends_name) or (as_json and loose)), gap, atom[0]]
            position, previous = atom.end(), '":' if previous + atom[0] == '":' else atom[0]
        loose_end = text[position:] or (as_json and previous in ("{", "[", ",", '":'))
        return "".join(parts) + "~" * bool(loose_end) + text[position:]


def _shared(sequences: Iterable[Iterable[re.Match[str]]]) -> int:
    columns = zip(*sequences, strict=False)
    return len(list(takewhile(lambda column: len({atom[0] for atom in column}) == 1, columns)))
