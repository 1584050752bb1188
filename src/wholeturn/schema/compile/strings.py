"""Lark terminals for the spellings of a string: each character as itself, or by any of its escapes.

llguidance's own JSON compiler allows only control codes after `\\u`, so it turns `\\u00e9` into `\\u007f`.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from wholeturn.regex import tree, writer
from wholeturn.regex.parser import parse
from wholeturn.regex.tree import Chars, Ranges, Regex
from wholeturn.schema.compile.digits import either, hex_range
from wholeturn.schema.read.string_formats import FORMATS

_SHORT = {'"': '"', "\\": r"\\", "/": r"\x2f", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_RAW = tree.all_but(tree.chars([(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]))
# What serialisers escape: what they must, what is not ASCII, and the signs that matter in HTML.
_OFTEN_ESCAPED = tree.chars([(0, 0x1F), (0x7F, tree.LAST_CODE), *tree.one_of("\"\\/<>&'=+`").ranges])
_NEVER_ESCAPED = frozenset(char for char in map(chr, range(0x80)) if char not in _OFTEN_ESCAPED)
_PLANE = 0x10000
_SLIPS = r'[\n\r\t]|\\[^"\\\x2fbfnrtu\x00-\x1f]|\\u[0-9a-fA-F]{0,3}[g-zG-Z]'


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def literal_terminal(text: str, every_escape: bool) -> str:
    """Without `every_escape`, letters, digits and most signs have one spelling, so they can be forced."""
    if not every_escape and _NEVER_ESCAPED.issuperset(text):
        return lark_string(f'"{text}"')
    return _quoted(tree.literal(text), every_escape)


def string_terminal(node: Mapping[str, Any], every_escape: bool) -> str:
    """For a string in normal form."""
    parts = [pattern_terminal(pattern, every_escape) for pattern in _patterns(node)]
    if not parts or "minLength" in node or "maxLength" in node:
        parts.append(_quoted(_of_length(node), every_escape=True))
    return " & ".join(parts)


def lenient_string_terminal(node: Mapping[str, Any]) -> str:
    """For a string with no pattern. It also admits real line breaks and tabs, and stray backslashes."""
    valid = _spellings(tree.ANY_CHAR.ranges, every_escape=True)
    return f'/"(?:{valid}|{_SLIPS}){writer.counts(node.get("minLength", 0), node.get("maxLength"))}"/'


def raw_string_terminal(node: Mapping[str, Any]) -> str:
    """The same for an encoding in which a string has neither quotes nor escapes."""
    parts = [_whole(pattern) for pattern in _patterns(node)]
    if not parts or "minLength" in node or "maxLength" in node:
        parts.append(_of_length(node))
    return " & ".join(f"/{writer.write(part)}/" for part in parts)


@lru_cache(maxsize=1024)
def pattern_terminal(pattern: str, every_escape: bool) -> str:
    """Strings that match `pattern` from end to end."""
    return _quoted(_whole(pattern), every_escape)


def _patterns(node: Mapping[str, Any]) -> list[str]:
    of_format = FORMATS[node["format"]].regex if "format" in node else None
    return [pattern for pattern in (node.get("pattern"), of_format) if pattern is not None]


def _whole(pattern: str) -> Regex:
    return writer.without_edge_anchors(parse(pattern))


def _of_length(node: Mapping[str, Any]) -> Regex:
    return tree.Repeat(tree.ANY_CHAR, node.get("minLength", 0), node.get("maxLength"))


def _quoted(regex: Regex, every_escape: bool) -> str:
    return f'/"{writer.write(regex, lambda chars: _spellings(chars.ranges, every_escape))}"/'


@lru_cache(maxsize=4096)
def _spellings(ranges: Ranges, every_escape: bool) -> str:
    chars = Chars(ranges)
    raw, escaped = tree.common(chars, _RAW), chars if every_escape else tree.common(chars, _OFTEN_ESCAPED)
    units = [hex_range(low, min(high, _PLANE - 1)) for low, high in escaped.ranges if low < _PLANE]
    units += [
        pair for low, high in escaped.ranges if high >= _PLANE for pair in _pairs(max(low, _PLANE), high)
    ]
    escapes = [short for char, short in _SHORT.items() if char in chars] + (
        [f"u{either(units)}"] if units else []
    )
    if not escapes:
        return writer.write(raw)
    return rf"(?:{writer.write(raw) + '|' if raw.ranges else ''}\\{either(escapes)})"


def _pairs(low: int, high: int) -> list[str]:
    """The surrogate pairs of a range past the first plane."""
    (first, start), (last, end) = (divmod(code - _PLANE, 0x400) for code in (low, high))
    if first == last:
        spans = [(first, first, start, end)]
    else:
        spans = [(first, first, start, 0x3FF), (first + 1, last - 1, 0, 0x3FF), (last, last, 0, end)]
        spans = [(first, last, 0, 0x3FF)] if (start, end) == (0, 0x3FF) else spans
    return [
        rf"{hex_range(0xD800 + a, 0xD800 + b)}\\u{hex_range(0xDC00 + c, 0xDC00 + d)}"
        for a, b, c, d in spans
        if a <= b
    ]
