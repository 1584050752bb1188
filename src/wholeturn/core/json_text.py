"""JSON as text that may stop anywhere: its tokens, its strings and its whitespace."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

# One character of a string, as it is written. A surrogate pair counts as one.
STRING_CHARACTER = r'[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....'
_STRING = r'"(?:[^"\\]++|\\.?)*+(?P<closed>")?'
_TOKEN = re.compile(rf'{_STRING}|[{{}}\[\],:]|[^\s{{}}\[\],:"]+', re.DOTALL)
_STRING_OR_GAP = re.compile(rf"{_STRING}|(?P<sign>[,:]?)[ \t\r\n]+", re.DOTALL)
_WHOLE_CHARACTERS = re.compile(rf'"(?:{STRING_CHARACTER})*+')
_ESCAPE_BEGUN = re.compile(r"\\(u[0-9a-fA-F]{0,3})?\Z")


@dataclass(frozen=True, slots=True)
class JsonToken:
    """A key, a string, or any other sign or word."""

    kind: Literal["key", "string", "other"]
    source: str
    depth: int  # of the containers around it; a bracket is outside its own
    closed: bool = True

    @property
    def text(self) -> str:
        """A string's value, as far as its escapes are whole."""
        whole = _WHOLE_CHARACTERS.match(self.source)
        assert whole
        return str(json.loads(whole[0] + '"'))


def lex(prefix: str) -> Iterator[JsonToken]:
    """The tokens of a prefix of a value."""
    containers: list[str] = []
    previous = ""
    for found in _TOKEN.finditer(prefix):
        source = found[0]
        if source in ("}", "]"):
            containers.pop()
        if source.startswith('"'):
            is_key = containers[-1:] == ["{"] and previous != ":"
            yield JsonToken("key" if is_key else "string", source, len(containers), bool(found["closed"]))
        else:
            yield JsonToken("other", source, len(containers))
        if source in ("{", "["):
            containers.append(source)
        previous = source


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escape(text: str) -> str:
    return quote(text)[1:-1]


def ends_inside_escape(prefix: str) -> bool:
    if not (found := _ESCAPE_BEGUN.search(prefix, max(len(prefix) - 5, 0))):
        return False
    before = prefix[: found.start()]
    return (len(before) - len(before.rstrip("\\"))) % 2 == 0


def without_indentation(prefix: str, start: int = 0) -> str:
    """The text from `start` on, with no whitespace but a space where some followed a comma or a colon."""

    def tighten(found: re.Match[str]) -> str:
        if found["sign"] is None or found.end() <= start:
            return found[0]
        kept = found[0][: max(start - found.start(), len(found["sign"]))]
        return kept + " " if kept in (",", ":") and found.end() < len(prefix) else kept

    return _STRING_OR_GAP.sub(tighten, prefix)[start:]


class IndentationCounter:
    """Counts the gaps that `without_indentation` would shorten, in text that comes in pieces."""

    def __init__(self) -> None:
        self._context = ""  # as much of the earlier text as decides how the next piece is read

    def count(self, piece: str) -> int:
        text, gaps, last = self._context + piece, 0, None
        for last in _STRING_OR_GAP.finditer(text):
            if last["sign"] is not None and last[0] not in (", ", ": ") and last.end() > len(self._context):
                gaps += 1
        if last and last["sign"] is None and not last["closed"]:
            self._context = '"\\' if text.endswith("\\") and ends_inside_escape(text) else '"'
        else:
            self._context = text[-1:] if text.endswith((",", ":")) else ""
        return gaps
