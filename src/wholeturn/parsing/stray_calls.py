"""Calls that the grammar took for text: in another family's form, with garbled markup, or with none.

Whatever stands before the tool's name only has to look like markup. `stray_arguments` reads what follows it.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import regex

from wholeturn.constraints import JsonChecker
from wholeturn.formats.cursor import END, Cursor, Reading
from wholeturn.formats.layout import Layout
from wholeturn.formats.quoting import resembles
from wholeturn.formats.value_schema import ValueSchema
from wholeturn.parsing.stray_arguments import ARGUMENTS_KEY, TAG, readings

_BLANK = r"\s{0,16}"
_TAGS = rf"(?:(?:{TAG}|`{{3,4}}\w{{0,12}}\n){_BLANK}){{0,4}}"
_NAME = r"(?P<name>[\w.:/@#$+-]{1,128})"
_QUOTE = "[\"']"
_SIGNS = r"[^\w<`\ud800-\udbff]"
_WRAPPING_KEY = r"(?:type|id)\": ?\"[\w-]{0,64}|function(?:_call)?|tool_calls?"
# `{"name": "look", "arguments":`, perhaps in a list, or after a type, an id or a key that wraps it.
_AS_JSON = (
    rf"{_SIGNS}{{1,40}}(?:(?:{_WRAPPING_KEY}){_SIGNS}{{1,24}}){{0,4}}"
    rf"\w{{0,16}}{_SIGNS}{{1,8}}?{_NAME}(?:{_SIGNS}{{1,24}}{ARGUMENTS_KEY}{_SIGNS}|\", *\"*: *\{{)"
)
_AS_JSON_WITH_NAME_LAST = rf"[\[\s]{{0,8}}\{{{_BLANK}\"{ARGUMENTS_KEY}\":(?P<arguments>) ?\{{"
_LATE_NAME = re.compile(r'\}\s*,\s*"name":\s*"([^"]+)"')
# `<function=look>` or `<invoke name="look">`, and then more markup.
_AS_TAG = rf"(?P<tag><[^<>\n]{{1,32}})[= ]{_QUOTE}?{_NAME}{_QUOTE}?(?:> *[<{{\ud800-\udbff]|>? *[\n{END}])"
_OBJECT_START = rf"""\s\{{"|[^\w\s(]?\{{{_BLANK}(?:["'}}]|[\w-]{{1,64}}[:=])"""
# `call:look{`, `[look(place=`, or the name and then a tag, as in `<look><place>`.
_AS_WORD = (
    rf"{_SIGNS}{{0,3}}?(?:\w{{1,12}}{_SIGNS}{{1,2}}?)??{_NAME}"
    rf"(?:\n{{0,2}}(?P<tag>{TAG})|{_OBJECT_START}|(?P<python>\((?:\)|[\w-]{{1,64}}=)))"
)
_AS_ELEMENT = rf"<{_NAME}>{_BLANK}<(?P<key>[\w-]{{1,64}})>"
_STARTS = [
    regex.compile(_TAGS + shape)
    for shape in (_AS_JSON, _AS_JSON_WITH_NAME_LAST, _AS_TAG, _AS_WORD, _AS_ELEMENT)
]
_ONLY_TAGS = regex.compile(rf"{_TAGS}(?:<[^<>\n]{{1,32}}\n)?{END}")  # the last may lack its bracket
_OPENING_SIGNS = '<[{"_`'
_PREFIXES = ("call:", "functions.")
_AROUND_NAME = re.compile(r"(?:[\w:]*[.:])?(?::\d+)?")  # as in `functions.look:0`
_CODE_OR_SENTENCE = re.compile(r"`+(?!`|\w*tool)|\w+\W?\s")  # a fence, but not Gemma's `tool_code`
_CALL_WORDS = re.compile("(?i)fun|invoke|tool|call|arg|param")
_SENTENCE = re.compile("[a-zA-Z]+ [a-zA-Z]+ [a-zA-Z]")
_OBJECT = regex.compile(r"""\{\s*(?:["'}]|\w+:)""")
_SCHEMA = re.compile(r'\{\s*(?:"type":\s*"object"|"properties":\s*\{|"description":|"\w+":\s*\{\s*"type":)')
_HEAD_CHARS = 160


@dataclass(frozen=True, slots=True)
class Head:
    """The start of a stray call."""

    name: str | None  # None: it comes after the arguments
    end: int  # in the text
    is_announced: bool = False  # by markup like the format's own
    is_fenced: bool = False
    is_code: bool = False  # in a fence, or a bare line of Python: an answer might show it too


@dataclass(frozen=True, slots=True)
class StrayCall:
    """What a stray call says."""

    name: str
    arguments: str  # as JSON
    end: int  # in the text
    is_valid: bool

    @property
    def is_definition(self) -> bool:
        """An answer that shows a tool has its name and its `parameters` too."""
        return not self.is_valid and bool(_SCHEMA.match(self.arguments))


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
            if tags and not tags.partial and "```" not in tags[0]:
                return tags[0], None
            if not (cursor.expects_more and (tags or any(start.partial for start in found))):
                break
            yield
        return "", None

    def begins(self, text: str, was_cut: bool) -> bool:
        found = (each for start in _STARTS if (each := start.match(text, partial=was_cut)))
        return self._may_begin(text) and any(each.partial or self._head_of(each) for each in found)

    def tags_in(self, start: str) -> list[str]:
        """Spelled out, and with the last bracket of any that lacks it."""
        whole = re.sub(r"(<[^<>\n]+)\n", r"\1>", start)
        return [self._layout.markers.spell_out(tag) for tag in re.findall(TAG, whole)]

    def _may_begin(self, text: str) -> bool:
        """This keeps an ordinary first word from waiting for the next."""
        if not text[0].isalnum():
            return text[0] in _OPENING_SIGNS or not text[0].isascii()
        return text.startswith(self._first_words) or any(word.startswith(text) for word in self._first_words)

    def _head_of(self, start: regex.Match[str]) -> Head | None:
        """None if what has the shape of a call is something else."""
        layout, parts, is_fenced = self._layout, start.groupdict(), start[0].startswith("```")
        is_announced = any(resembles(tag, layout.opening_tags) for tag in self.tags_in(start[0]))
        if is_fenced:
            if is_announced or layout.call_trigger.as_text.pattern.search(start[0]):
                return None  # the format's own markup in a fence is an example
            is_announced = "```" in layout.head.spell()
        if "arguments" in parts:
            return Head(None, start.end("arguments"), is_announced, is_fenced, is_code=is_fenced)
        name, end = _first_name(parts["name"], self._tools)
        if not name or not _AROUND_NAME.fullmatch(parts["name"].replace(name, "", 1)):
            return None
        if parts.get("python") and _CODE_OR_SENTENCE.match(start[0]):
            return None
        if parts.get("key") and parts["key"] not in self._schema(name).listed_keys:
            return None
        if parts.get("tag") and not self._is_call_tag(parts["tag"], start[0]):  # HTML may hold the name too
            return None
        is_code = is_fenced or start[0].startswith(f"{name}(")
        return Head(name, start.start("name") + end, is_announced, is_fenced, is_code)

    def _is_call_tag(self, tag: str, start: str) -> bool:
        layout = self._layout
        own = layout.opening_tags | layout.closing_tags | layout.value_tags
        tags = [layout.markers.spell_out(tag), *self.tags_in(start)]
        is_key = not start.startswith("<") and self.lists(tag.strip("<>"))
        return is_key or is_call_word(tag) or any(resembles(each, own) for each in tags)

    def head_after_marker(self, text: str) -> Head | None:
        """After a marker that opens a call, anything but a sentence may stand before the name."""
        name, end = _first_name(text[:_HEAD_CHARS], self._tools)
        return Head(name, end, is_announced=True) if name and not _SENTENCE.search(text, 0, end) else None

    def lists(self, key: str) -> bool:
        return any(key in self._schema(name).listed_keys for name in self._tools)

    def has_arguments(self, text: str) -> bool:
        """Whether the text after a marker that names no tool is a call all the same."""
        layout = self._layout
        if first := layout.key_markup.pattern.search(text) or _OBJECT.search(text):
            is_closed = first.re is _OBJECT or any(
                tag in layout.markers.spell_out(text) for tag in layout.closing_tags
            )
            return is_closed and not _SENTENCE.search(text, 0, first.start())
        return False

    def read(self, head: Head, text: str) -> StrayCall | None:
        """The likeliest valid reading, or else the likeliest. `text` holds the call, and may hold more."""
        late = None if head.name else _LATE_NAME.search(text, head.end)
        name = late[1] if late else head.name
        if name is None or name not in self._tools:
            return None
        accepts = self._tools[name].accepts
        calls = (
            StrayCall(name, arguments, late.end() if late else head.end + length, accepts(arguments))
            for arguments, length in readings(self._layout, self._schema(name), text[head.end :])
        )
        return max(calls, key=lambda call: call.is_valid, default=None)

    def _schema(self, name: str) -> ValueSchema:
        return ValueSchema.of(self._tools[name].normal)


def is_call_word(tag: str) -> bool:
    """Whether some family might have named a tag of its calls so."""
    return bool(_CALL_WORDS.search(tag))


def _first_name(text: str, names: Collection[str]) -> tuple[str, int]:
    """The first of `names` in the text, and where it ends. Empty if there is none."""
    places = (
        (found.start(), -len(name), name)
        for name in names
        if name in text and (found := re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))
    )
    start, _, name = min(places, default=(0, 0, ""))
    return name, start + len(name)
