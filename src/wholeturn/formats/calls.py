"""Reads one call, whatever the family. The text may be a draft that no grammar has judged."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import regex

from wholeturn.formats.cursor import Cursor, Reading
from wholeturn.formats.layout import Cue, Layout
from wholeturn.formats.value_schema import Node, ValueSchema


class TextBuffer:
    """Text that grows. Adding, slicing and changing its end cost no more when it is long."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self.length = 0

    def add(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def replace(self, start: int, end: int, text: str) -> None:
        rest = self.slice(end)
        self.length = self._text.truncate(start)
        self.add(text + rest)

    def slice(self, start: int = 0, end: int | None = None) -> str:
        self._text.seek(start)
        return self._text.read(-1 if end is None else max(end - start, 0))


@dataclass(slots=True)
class ParsedCall:
    """A call as far as it has been read."""

    name: str
    arguments: TextBuffer = field(default_factory=TextBuffer)  # as JSON, whatever the encoding


@dataclass(frozen=True, slots=True)
class CallReader:
    """Reads the calls of one format, for the offered tools."""

    layout: Layout
    schemas: Mapping[str, Node]  # of the offered tools, in normal form

    def comes_next(self, cursor: Cursor, cue: Cue) -> Reading[bool]:
        if (yield from cursor.peek(cue.sure)):
            return True
        if (found := (yield from cursor.peek(cue.if_offered))) is None:
            return False
        name_goes_on = found.end("name") == found.end()  # only the markup after a name shows where it ends
        return (
            found["name"].startswith(tuple(self.schemas)) if name_goes_on else found["name"] in self.schemas
        )

    def read(
        self, cursor: Cursor, head: regex.Match[str], announce: Callable[[ParsedCall], object]
    ) -> Reading[None]:
        """Read the arguments that follow `head`. The call is announced as soon as its name is known."""
        layout, name = self.layout, head.groupdict().get("name")
        call = ParsedCall(name or "")
        if name:
            announce(call)
        if self._is_bare(head):
            call.arguments.add("{}")
            return
        schema = (
            ValueSchema.of(self.schemas[name]) if name and name in self.schemas else ValueSchema(True, {})
        )
        yield from layout.encoding.read(
            cursor, schema, lambda text: call.arguments.add(layout.markers.spell_out(text, in_json=True))
        )
        if not name:
            late = yield from cursor.take(layout.late_name)
            call.name = late["name"] if late else ""
            announce(call)

    def read_tail(self, cursor: Cursor, head: regex.Match[str]) -> Reading[None]:
        if not self._is_bare(head):
            yield from cursor.take(self.layout.tail)

    def _is_bare(self, head: regex.Match[str]) -> bool:
        found = self.layout.bare_call.pattern.search(head[0])
        return found is not None and found.end() == len(head[0])

    def read_all(self, cursor: Cursor, calls: list[ParsedCall]) -> Reading[None]:
        """Read calls up to the first character that belongs to none."""
        layout = self.layout
        head = yield from cursor.take(layout.spaced_first_head)
        while head and head.groupdict().get("name") in (None, *self.schemas):
            yield from self.read(cursor, head, calls.append)
            yield from self.read_tail(cursor, head)
            if not (head := (yield from cursor.take(layout.spaced_next_head))):
                yield from cursor.take(layout.calls_close)
                yield from cursor.skip_blanks()
        if head:
            calls.clear()  # one of them names no tool
