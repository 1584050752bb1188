"""Reads the arguments of a stray call, which no grammar has held to any one format.

The model's own format is tried first. The others need no description, since all families put their arguments
in an object, in Python's call, or between tags that name their keys.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate

from wholeturn.core.json_text import quote
from wholeturn.formats.cursor import Cursor, Reading, Sink, read_whole
from wholeturn.formats.description import LiteralArguments
from wholeturn.formats.encodings import LiteralEncoding
from wholeturn.formats.encodings.untyped import UntypedText
from wholeturn.formats.layout import Layout
from wholeturn.formats.pieces import NEVER, Markers
from wholeturn.formats.value_schema import ValueSchema

TAG = r"[\ud800-\udbfe]|<[^<>\n\ud800-\udbff]{1,48}>|\[/?[A-Z_]{3,24}\]"
ARGUMENTS_KEY = r"(?:\w{0,16}(?:guments|rameters)|(?:tool_|action_)?(?:args|params|input))"  # also misspelt
Arguments = tuple[str, int]  # their JSON, and how much of the text they and their markup take

_PLAIN = Markers(['<|"|>'], {})
_PYTHON, _GEMMA = (
    LiteralEncoding(LiteralArguments(encoding=name), _PLAIN, NEVER, NEVER) for name in ("pythonic", "gemma")
)
_UNTYPED = UntypedText(_PLAIN, python_words=True, python_values=_PYTHON)
_BEFORE_OBJECT = re.compile(
    rf"""(?::\d+)?(?:{TAG}|{ARGUMENTS_KEY}|json|[\s"',:=>`]){{0,32}}?(?P<opener>"\{{|[{{(])"""
)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_AFTER_OBJECT = re.compile(r"""(?:,\s*"(?:id|type)":\s*"[\w-]*")*(?:\s*\})?(?:\s*```(?=\s*<))?""")
# `<parameter=key>`, `<parameter name="key" …>`, GLM's three tags, or `<key>`. Then the value and its end tag.
_MEMBER = re.compile(
    r"""\s*(?:<[^<>/\n]*?(?:param\w*=|name=)["']?(?P<key>[^<>"'\n]+)[^<>\n]*>"""
    r"|<arg_key>(?P<glm>[^<>\n]+)</arg_key>\s*<arg_value>|<(?P<element>[\w-]+)>)"
    r"(?P<padding>\n)?(?P<value>.*?)(?(padding)\n?)"
    r"</(?:[^<>\n]*(?:param|value)[^<>\n]*|(?P=key)|(?P=element))>(?=\s*(?:<|\Z))",
    re.DOTALL,
)
_HEAD_END = re.compile(r"""["']?>?""")
_END_TAG = re.compile(r"\s*</[^<>\n]+>")
_CALL_MARKUP = re.compile(r"</?[^<>\n]{0,16}(?:param|arg_)")


def readings(layout: Layout, schema: ValueSchema, text: str) -> Iterator[Arguments]:
    """Each whole reading of the text that follows a tool's name."""
    spell_out = layout.markers.spell_out
    for arguments, length in _whole(partial(_read_own, layout, schema), text):
        yield from _checked(spell_out(arguments, in_json=True), length)
    spelled = spell_out(text)
    for arguments, length in (*_between_tags(schema, spelled), *_in_brackets(schema, spelled)):
        yield from _checked(arguments, _length_with_symbols(text, length, spell_out))


def _whole(read: Callable[[Cursor, Sink], Reading[object]], text: str) -> Iterator[Arguments]:
    parts: list[str] = []
    if (length := read_whole(lambda cursor: read(cursor, parts.append), text)) is not None:
        yield "".join(parts), length


def _checked(arguments: str, length: int) -> Iterator[Arguments]:
    """A backslash that JSON has no escape for is a backslash."""
    arguments = _ESCAPE.sub(lambda found: "\\" * _is_stray(found[1]) + found[0], arguments)
    with suppress(ValueError, RecursionError):
        parsed = json.loads(arguments)
        json.dumps(parsed, ensure_ascii=False).encode()  # half a surrogate pair would pass for a marker
        if isinstance(parsed, dict):
            yield arguments, length


def _is_stray(escaped: str) -> bool:
    return len(escaped) == 1 and escaped not in '"\\/bfnrt'


def _read_own(layout: Layout, schema: ValueSchema, cursor: Cursor, emit: Sink) -> Reading[bool]:
    if not (yield from cursor.take(layout.after_name)):
        return False
    yield from layout.encoding.read(cursor, schema, emit)
    return layout.tail.optional or bool((yield from cursor.take(layout.tail)))


def _in_brackets(schema: ValueSchema, text: str) -> Iterator[Arguments]:
    """An object as JSON, Python or Gemma spells it, JSON in a string, or Python's keyword arguments."""
    if (found := _BEFORE_OBJECT.match(text)) is None:
        return
    if string := _STRING.match(text, found.start("opener")):
        with suppress(ValueError):
            yield json.loads(string[0]), _after_object(text, string.end())
        return
    encoding = _GEMMA if '<|"|>' in text else _PYTHON
    for arguments, length in _whole(
        lambda cursor, emit: encoding.read(cursor, schema, emit), text[found.end() :]
    ):
        yield arguments, _after_object(text, found.end() + length + 1)


def _after_object(text: str, end: int) -> int:
    found = _AFTER_OBJECT.match(text, end)
    return found.end() if found else end


def _between_tags(schema: ValueSchema, text: str) -> Iterator[Arguments]:
    head_end = _HEAD_END.match(text)
    members, at = [], head_end.end() if head_end else 0
    while found := _MEMBER.match(text, at):
        if _CALL_MARKUP.search(found["value"]):  # only the model's own format can tell what that is
            return
        key, at = found["key"] or found["glm"] or found["element"], found.end()
        members.append(f"{quote(key)}: {_UNTYPED.judge(found['value'], schema.member(key))}")
    if end := _END_TAG.match(text, at):
        yield f"{{{', '.join(members)}}}", end.end()


def _length_with_symbols(text: str, spelled_length: int, spell_out: Callable[[str], str]) -> int:
    """The length of that start of `text` which is so long when its markers are spelled out."""
    lengths = enumerate(accumulate((len(spell_out(char)) for char in text), initial=0))
    return next((length for length, reached in lengths if reached >= spelled_length), len(text))
