"""The one parser: it splits a turn into reasoning, text and calls, however the text is grouped.

The grammar has judged each token already, so the parser only looks for where parts begin and end.
What it has written into a part it never takes back.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from wholeturn.formats.cursor import Cursor, Reading
from wholeturn.formats.layout import Layout, Start
from wholeturn.formats.pieces import NEVER, Piece
from wholeturn.formats.value_schema import ValueSchema
from wholeturn.grammar.answer import Answer


class Phase(Enum):
    UNDECIDED = auto()  # what comes may be markup or text
    REASONING = auto()
    MARKUP = auto()
    TEXT = auto()
    ARGUMENTS = auto()


class Part:
    """Text that only grows. Adding and slicing cost no more when it is long."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self.length = 0

    def add(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def slice(self, start: int = 0, end: int | None = None) -> str:
        self._text.seek(start)
        return self._text.read(-1 if end is None else max(end - start, 0))


@dataclass(slots=True)
class ParsedCall:
    name: str
    arguments: Part = field(default_factory=Part)  # as JSON, whatever the encoding


class Parser:
    def __init__(self, layout: Layout, answer: Answer, start: Start, strays: Mapping[int, str]) -> None:
        """`strays` says how to show a marker that turns up in free text, which happens only without masks."""
        self.phase = Phase.UNDECIDED
        self.reasoning = Part()
        self.text = Part()
        self.calls: list[ParsedCall] = []
        self.whole_calls = 0
        self._layout = layout
        self._answer = answer
        self._strays = strays
        self._cursor = Cursor()
        self._blanks = ""  # held, because whitespace before a marker is markup
        self._reader = self._read_turn(start)
        next(self._reader)

    @property
    def in_call(self) -> bool:
        """Whether a call has begun and its arguments have not ended."""
        awaits_head = self.phase is Phase.MARKUP and (not self.calls or bool(self._cursor.unread))
        return self.phase is Phase.ARGUMENTS or awaits_head

    def feed(self, text: str) -> None:
        self._cursor.unread += text
        next(self._reader)

    def finish(self) -> None:
        """No more comes, so what might have begun a marker is text after all."""
        unread = self._cursor.unread.translate(self._strays)
        if self.phase is Phase.REASONING:
            self.reasoning.add((self._blanks + unread).rstrip())
        elif self.phase is Phase.TEXT:
            self.text.add(self._blanks + unread)
        elif self.phase is Phase.UNDECIDED and not (self._answer.must_call or self._layout.text_open):
            self.text.add(unread.lstrip() if self._answer.skips_blanks else unread)
            self.phase = Phase.TEXT
        else:
            return
        self._blanks = self._cursor.unread = ""

    def _read_turn(self, start: Start) -> Reading[None]:
        cursor, layout, answer = self._cursor, self._layout, self._answer
        if start == "open" or (start == "undecided" and (yield from cursor.take(layout.reasoning_cue))):
            self.phase = Phase.REASONING
            stop = layout.reasoning_or_call_stop if answer.tools else layout.reasoning_stop
            yield from self._read_text(self.reasoning, stop, trim_start=True)
            self.phase = Phase.UNDECIDED
            yield from cursor.take(layout.reasoning_close)
        if (yield from cursor.take(layout.preamble_open)):
            self.phase = Phase.TEXT
            yield from self._read_text(self.text, layout.preamble_close.triggers, trim_start=True)
            self.phase = Phase.UNDECIDED
            yield from cursor.take(layout.preamble_close)
        if not (yield from self._call_comes_next()):
            yield from cursor.take(layout.text_open)
            self.phase = Phase.TEXT
            stop = layout.call_trigger if answer.tools and answer.free_text else NEVER
            trim_start = answer.skips_blanks and (start != "text" or not answer.free_text)
            yield from self._read_text(self.text, stop, trim_start)
        while True:
            yield from self._read_call()

    def _call_comes_next(self) -> Reading[bool]:
        layout, answer = self._layout, self._answer
        if answer.must_call or not answer.tools:
            return answer.must_call
        if answer.content and not (layout.call_trigger or layout.text_open):
            # JSON content may look like a call up to the end of its head.
            head = yield from self._cursor.peek(layout.whole_call_cue)
            return head is not None and head["name"] in answer.tools
        return bool((yield from self._cursor.peek(layout.call_cue)))

    def _read_text(self, part: Part, stop: Piece, trim_start: bool) -> Reading[None]:
        def receive(text: str) -> None:
            if not text.isascii():
                text = text.translate(self._strays)
            if trim_start and not part.length:
                text = text.lstrip()
            body = text.rstrip() if stop else text
            if body:
                part.add(self._blanks + body)
                self._blanks = ""
            self._blanks += text[len(body) :]

        yield from self._cursor.until(stop, receive)
        self._blanks = ""

    def _read_call(self) -> Reading[None]:
        cursor, layout = self._cursor, self._layout
        self.phase = Phase.MARKUP
        yield from cursor.until(layout.any_head, lambda markup: None)
        head = yield from cursor.take(layout.any_head)
        assert head
        self.calls.append(call := ParsedCall(head["name"]))
        self.phase = Phase.ARGUMENTS
        tool = self._answer.tools.get(call.name)
        schema = ValueSchema.of(tool.normal) if tool else ValueSchema(True, {})
        yield from layout.encoding.read(cursor, schema, call.arguments.add)
        self.whole_calls += 1
