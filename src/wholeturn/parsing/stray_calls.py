"""Calls that the grammar took for text: in another family's form, with garbled markup, or with none.

All forms have the tool's name before its arguments. So whatever stands before the name only has to look like
markup, and what follows the name is tried as each known format would go on from there.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import regex

from wholeturn.constraints import JsonChecker
from wholeturn.formats.catalog import families
from wholeturn.formats.cursor import END, Cursor, Reading
from wholeturn.formats.layout import Layout
from wholeturn.formats.quoting import resembles
from wholeturn.formats.value_schema import ValueSchema

_TOKEN = "[\ud800-\udbfe]"
_BLANK = r"\s{0,16}"
TAG = rf"{_TOKEN}|<[^<>\n\ud800-\udbff]{{1,48}}>|\[/?[A-Z_]{{3,24}}\]"
_TAGS = rf"(?:(?:{TAG}){_BLANK}){{0,4}}"
_NAME = r"(?P<name>[\w.:/@#$+-]{1,128})"
_QUOTE = "[\"']"
_SIGNS = r"[^\w<\ud800-\udbff]"
# `{"name": "look", "arguments":`, perhaps in a list, or after a type, an id or a "function" key.
_AS_JSON = (
    rf"{_SIGNS}{{1,40}}(?:(?:type|id)\": ?\"[\w-]{{0,64}}{_SIGNS}{{1,24}}|function{_SIGNS}{{1,24}}){{0,3}}"
    rf"\w{{0,16}}{_SIGNS}{{1,8}}?{_NAME}{_SIGNS}{{1,24}}(?:\w{{0,16}}(?:ments|meters)|args|input){_SIGNS}"
)
# `<function=look>` or `<invoke name="look">`, and then more markup.
_AS_TAG = rf"(?P<tag><[^<>\n]{{1,32}})[= ]{_QUOTE}?{_NAME}{_QUOTE}?(?:> *[<{{\ud800-\udbff]|>? *[\n{END}])"
# `call:look{`, `[look(place=`, or the name and then a tag.
_AS_WORD = (
    rf"{_SIGNS}{{0,3}}?(?:\w{{1,12}}{_SIGNS}{{1,2}}?)??{_NAME}"
    rf"(?:\n{{0,2}}(?P<tag>{TAG})|[^\w\s(]?\{{|(?P<python>\((?:\)|[\w-]{{1,64}}=)))"
)
_STARTS = [regex.compile(_TAGS + shape) for shape in (_AS_JSON, _AS_TAG, _AS_WORD)]
_ONLY_TAGS = regex.compile(_TAGS + END)
_OPENING_SIGNS = '<[{"_'
_PREFIXES = ("call:", "functions.")
_CALL_WORDS = re.compile("(?i)fun|invoke|tool|call|arg|param")
_SENTENCE = re.compile("[a-zA-Z]+ [a-zA-Z]+ [a-zA-Z]")
_OBJECT = regex.compile(r"""\{\s*(?:["'}]|\w+:)""")
_SCHEMA = re.compile(r'\{\s*(?:"type":\s*"object"|"properties":\s*\{)')
_HEAD_CHARS = 160


@dataclass(frozen=True, slots=True)
class Head:
    """The start of a stray call."""

    name: str
    end: int  # of the name, in the text
    is_python: bool = False  # a sentence might hold it too


@dataclass(frozen=True, slots=True)
class Arguments:
    """A reading of what follows the name."""

    json: str
    end: int  # of the call, in the text


class StrayCalls:
    """Finds and reads calls of the offered tools, whatever their form."""

    def __init__(self, layout: Layout, tools: Mapping[str, JsonChecker]) -> None:
        self._layout = layout
        self._tools = tools
        self._first_words = (*tools, *_PREFIXES, *re.findall(r"\w+", layout.head.spell())[:1])

    def peek(self, cursor: Cursor) -> Reading[tuple[str, Head | None]]:
        """Wait until it is certain whether a call begins, and return the text that shows it.

        Tags with nothing after them come with no head. They may belong to a call that the grammar has found.
        """
        while self._may_begin(cursor.unread):
            found = [each for start in _STARTS if (each := start.match(cursor.unread, partial=True))]
            for start in found:
                if not start.partial and (head := self._head_of(start)):
                    return start[0], head
            tags = _ONLY_TAGS.match(cursor.unread, partial=True)
            if tags and not tags.partial:
                return tags[0], None
            if not (cursor.expects_more and (tags or any(start.partial for start in found))):
                break
            yield
        return "", None

    def begins(self, text: str) -> bool:
        return any((found := start.match(text)) and self._head_of(found) for start in _STARTS)

    def _may_begin(self, text: str) -> bool:
        """This keeps an ordinary first word from waiting for the next."""
        if not text[0].isalnum():
            return text[0] in _OPENING_SIGNS or not text[0].isascii()
        return text.startswith(self._first_words) or any(word.startswith(text) for word in self._first_words)

    def _head_of(self, start: regex.Match[str]) -> Head | None:
        """None unless it names an offered tool, perhaps behind a prefix or before a number."""
        word, tag = start["name"], start.groupdict().get("tag")
        found = _first_name(word, self._tools)
        if found and tag and not self._is_call_tag(tag, start[0]):  # as in HTML that holds the name
            return None
        if found and re.fullmatch(r"(?:[\w:]*[.:])?(?::\d+)?", word.replace(found.name, "", 1)):
            return Head(found.name, start.start("name") + found.end, bool(start.groupdict().get("python")))
        return None

    def _is_call_tag(self, tag: str, start: str) -> bool:
        layout = self._layout
        own = layout.opening_tags | layout.closing_tags | layout.value_tags
        tags = [layout.markers.spell_out(each) for each in (tag, *re.findall(TAG, start))]
        is_key = not start.startswith("<") and self.lists(tag.strip("<>"))
        return is_key or bool(_CALL_WORDS.search(tag)) or any(resembles(each, own) for each in tags)

    def head_after_marker(self, text: str) -> Head | None:
        """After a marker that opens a call, anything but a sentence may stand before the name."""
        found = _first_name(text[:_HEAD_CHARS], self._tools)
        return None if found is None or _SENTENCE.search(text, 0, found.end) else found

    def lists(self, key: str) -> bool:
        return any(key in ValueSchema.of(tool.normal).listed_keys for tool in self._tools.values())

    def is_definition(self, arguments: Arguments) -> bool:
        """An answer that shows a tool has its name and its `parameters` too."""
        return bool(_SCHEMA.match(arguments.json))

    def has_arguments(self, text: str) -> bool:
        """Whether the text after a marker that names no tool is a call all the same."""
        layout = self._layout
        if first := layout.key_markup.pattern.search(text) or _OBJECT.search(text):
            is_closed = first.re is _OBJECT or any(
                tag in layout.markers.spell_out(text) for tag in layout.closing_tags
            )
            return is_closed and not _SENTENCE.search(text, 0, first.start())
        return False

    def read(self, head: Head, text: str) -> Iterator[Arguments]:
        """Each whole reading, in the model's own format first. `text` holds the call, and may hold more."""
        schema = ValueSchema.of(self._tools[head.name].normal)
        own, rest = self._layout, text[head.end :]
        for layout in (own, *_other_layouts()):
            cursor, parts = Cursor(), list[str]()
            cursor.unread = (rest if layout is own else own.markers.spell_out(rest)) + END
            if next(_read_after_name(layout, cursor, schema, parts), True) and parts:
                unread = cursor.unread.removesuffix(END)
                length = len(unread) if layout is own else _length_with_symbols(rest, unread, own)
                yield Arguments(own.markers.spell_out("".join(parts), in_json=True), len(text) - length)


def _read_after_name(layout: Layout, cursor: Cursor, schema: ValueSchema, parts: list[str]) -> Reading[None]:
    """Leaves `parts` empty unless the call is whole."""
    if (yield from cursor.take(layout.after_name)):
        yield from layout.encoding.read(cursor, schema, parts.append)
        if not (layout.tail.optional or (yield from cursor.take(layout.tail))):
            parts.clear()


def _length_with_symbols(text: str, spelled_end: str, layout: Layout) -> int:
    """The length of that end of `text` which is `spelled_end` when its markers are spelled out."""
    length, left = 0, len(spelled_end)
    while left > 0:
        length += 1
        left -= len(layout.markers.spell_out(text[-length]))
    return length


def _first_name(text: str, names: Collection[str]) -> Head | None:
    places = (
        (found.start(), -len(name), name)
        for name in names
        if name in text and (found := re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))
    )
    start, _, name = min(places, default=(0, 0, ""))
    return Head(name, start + len(name)) if name else None


@cache
def _other_layouts() -> list[Layout]:
    return [Layout(format, {}) for format in families().values() if not format.text_close]
