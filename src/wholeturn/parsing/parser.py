"""The one parser: it splits a turn into reasoning, text and calls, however the text is grouped.

It follows the rules that `grammar/turn.py` writes down. The grammar has judged each token already, so
the parser only looks for where parts begin and end. What it has written into a part it never takes back.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

from wholeturn.constraints import JsonChecker
from wholeturn.formats.calls import CallReader, ParsedCall, TextBuffer
from wholeturn.formats.cursor import END, Cursor, Reading, Sink
from wholeturn.formats.layout import Closing, Layout, Start
from wholeturn.formats.pieces import NEVER, Markers, Piece
from wholeturn.formats.quoting import OUTSIDE_CODE, QUOTE_CHARS, shortened
from wholeturn.grammar.answer import Answer
from wholeturn.parsing.content import ContentFilter, Slip
from wholeturn.parsing.held_calls import HeldCalls

__all__ = ["ParsedCall", "Parser", "Phase", "TextBuffer"]
_NAME_ENDS = re.compile(r"""[\s"'\[(]""")


class Phase(Enum):
    """The part of a turn that the parser is in."""

    UNDECIDED = auto()  # what comes may be markup or text
    REASONING = auto()
    MARKUP = auto()
    TEXT = auto()
    HELD = auto()  # text that may turn out to be a call in another form
    ARGUMENTS = auto()


class _Writer:
    """Fills a part. Whitespace waits for more text, because next to a marker it is markup."""

    def __init__(self, markers: Markers, trims_start: bool, trims_end: bool) -> None:
        self.part = TextBuffer()
        self.write: Sink = self._add
        self.trims_start = trims_start
        self._markers = markers
        self._trims_end = trims_end
        self._blanks = ""
        self._blanks_before_break: str | None = None  # None: there has been text since the last break

    def drop_at_end(self, trailer: Piece) -> None:
        cursor = Cursor()
        reading = cursor.until(trailer, self._add)

        def write(text: str) -> None:
            cursor.unread += text
            if next(reading, True):
                self._blanks = ""

        self.write = write

    def _add(self, text: str) -> None:
        if not text.isascii():
            text = self._markers.spell_out(text.removesuffix(END))
        if self.trims_start and not self.part.length:
            text = text.lstrip()
        body = text.rstrip() if self._trims_end else text
        if body:
            self.part.add(self._blanks + body)
            self._blanks, self._blanks_before_break = "", None
        self._blanks += text[len(body) :]

    def break_off(self, joint: str = "") -> None:
        """Markup comes. Whitespace that stands between it and earlier markup is dropped."""
        if self._blanks_before_break is None:
            self._blanks_before_break = self._blanks or joint * bool(self.part.length)
        self._blanks = self._blanks_before_break

    def end(self) -> None:
        if self._blanks_before_break is None:
            self.part.add(self._blanks)
        self._blanks = ""


class Parser:
    """Splits one turn's text into reasoning, text and calls as it arrives."""

    def __init__(
        self,
        layout: Layout,
        answer: Answer,
        start: Start,
        is_text: Callable[[str], bool] = lambda marker: False,
    ) -> None:
        """`is_text` tells whether the caller wants a marker of that spelling left in the content."""
        self._layout = layout
        self._answer = answer
        self._call_reader = CallReader(layout, {name: tool.normal for name, tool in answer.tools.items()})
        self._reasoning = _Writer(layout.markers, trims_start=True, trims_end=True)
        after_markup = answer.skips_blanks or bool(answer.free_text and layout.text_open)
        trims_start = after_markup and (start != "text" or not answer.free_text)
        markup_may_follow = answer.free_text and bool(answer.tools or layout.text_closing)
        self._text = _Writer(layout.markers, trims_start, trims_end=markup_may_follow or bool(layout.trailer))
        if layout.trailer and answer.free_text:
            self._text.drop_at_end(layout.trailer)
        self._filter = ContentFilter(layout, answer, self, is_text) if answer.free_text else None
        self._write_text = self._filter.feed if self._filter else self._text.write
        self._held: HeldCalls | None = None
        self._in_head = False
        self._cursor = Cursor()

        self.phase = Phase.UNDECIDED
        self.only_copies = False  # once `text` has begun, ASCII that is fed is added to it as it is
        self.reasoning = self._reasoning.part
        self.text = self._text.part
        self.calls: list[ParsedCall] = []
        self.whole_calls = 0
        self._reader = self._read_turn(start)
        next(self._reader)

    @property
    def in_call(self) -> bool:
        """Whether a call has begun and its arguments have not ended."""
        begun = self._in_head or (not self.calls and self.phase is Phase.MARKUP)
        return begun or self.phase is Phase.ARGUMENTS or bool(self._filter and self._filter.in_call)

    @property
    def slip(self) -> Slip | None:
        """A call that began in free text and cannot be read. Nothing after it is parsed."""
        return self._filter.slip if self._filter else None

    def feed(self, text: str) -> None:
        if self.only_copies and self.text.length and text.isascii():
            self.text.add(text)
            return
        self._cursor.unread += text
        if self.phase is Phase.HELD:
            self.phase = Phase.TEXT
        next(self._reader)
        if self.phase is Phase.TEXT and self._filter and self._filter.holding:
            self.phase = Phase.HELD

    def add_text(self, text: str) -> None:
        self._text.write(text)

    def add_reasoning(self, text: str) -> None:
        self._reasoning.break_off("\n")
        self._reasoning.write(text)

    def add_call(self, name: str, arguments: str) -> None:
        self._text.break_off()
        self._text.trims_start = True
        if self._answer.parallel or not self.calls:
            self.calls.append(ParsedCall(name))
            self.calls[-1].arguments.add(arguments)
            self.whole_calls = len(self.calls)

    def finish(self, ended: bool = False) -> None:
        """No more comes. `ended` says that the model chose to stop, which can make held calls real.

        A turn that the model ended inside reasoning is left as it is, so that it can be moved on.
        """
        if ended and self._adopt_held_calls():
            return
        if ended and self._cursor.in_doubt:
            self.feed(END)  # a string that the model never closed ends at the markup in it
        if self.phase is Phase.ARGUMENTS or (self.phase is Phase.REASONING and ended):
            return
        if not ended and self.phase is Phase.UNDECIDED and self._names_a_tool(self._cursor.unread):
            self.phase = Phase.MARKUP
        in_header = self.phase is Phase.UNDECIDED and (self._layout.message_open or self._answer.must_call)
        in_markup = self.phase is Phase.MARKUP and not (ended and self._answer.free_text)
        if not (in_header or in_markup):
            self.feed(END)  # what might have begun a marker is text after all
        self._release_held_calls()
        if self._filter:
            self._filter.settle(was_cut=not ended)
            self._text.write(END)
        self._text.end()

    def _adopt_held_calls(self) -> bool:
        calls = self._held.calls() if self._held and not self._cursor.unread.strip() else []
        tools = self._answer.tools
        if not calls or not all(
            c.name in tools and tools[c.name].accepts(c.arguments.slice()) for c in calls
        ):
            return False
        if self._filter:
            self._filter.settle(call_follows=True)
        self.calls += calls if self._answer.parallel else calls[: 1 - len(self.calls)]
        self.whole_calls, self.phase, self._held = len(self.calls), Phase.MARKUP, None
        self._text.break_off()
        return True

    def _release_held_calls(self) -> None:
        if self._held:
            self._held.release()

    def _names_a_tool(self, head: str) -> bool:
        """A call that no marker announces has begun once its tool is named."""
        return self._answer.free_text and any(word in self._answer.tools for word in _NAME_ENDS.split(head))

    # The turn

    def _read_turn(self, start: Start) -> Reading[None]:
        cursor, layout, answer = self._cursor, self._layout, self._answer
        may_reason = start == "undecided" or (start == "closed" and answer.free_text)
        if start == "open" or (may_reason and (yield from cursor.take(layout.reasoning_cue))):
            yield from self._read_reasoning()
        if answer.free_text and start != "text":
            yield from cursor.take(layout.stray_reasoning_close)
        yield from self._read_up_to_calls(in_message=start == "text")
        while True:
            yield from self._read_calls()
            if layout.calls_are_messages:
                yield from self._read_up_to_calls(in_message=False)
            else:
                yield from self._read_text()

    def _read_up_to_calls(self, in_message: bool) -> Reading[None]:
        cursor, layout, answer = self._cursor, self._layout, self._answer
        while not (yield from self._calls_begin()):
            if layout.text_closing and answer.free_text and (yield from cursor.take(layout.reasoning_cue)):
                yield from self._read_reasoning()
                continue
            if not in_message:
                yield from cursor.take(layout.message_open)
            in_message = False
            yield from self._read_text()
            if not layout.text_closing:
                break

    def _calls_begin(self) -> Reading[bool]:
        layout, answer = self._layout, self._answer
        if answer.must_call or not answer.tools:
            return answer.must_call
        if answer.free_text and not layout.message_open:
            return (yield from self._call_reader.comes_next(self._cursor, layout.start_cue))
        head = yield from self._cursor.peek(layout.spaced_first_head)
        if head is None:
            return False
        name = head.groupdict().get("name")  # only in free text may it come after the arguments
        return answer.free_text if name is None else name in answer.tools

    # Reasoning and text

    def _read_reasoning(self) -> Reading[None]:
        assert self._layout.reasoning_closing
        self.phase = Phase.REASONING
        if not self.reasoning.length:
            yield from self._cursor.take(self._layout.reasoning_cue)  # the prompt may have opened it too
        yield from self._read_block(self._reasoning, self._layout.reasoning_closing)

    def _read_text(self) -> Reading[None]:
        """Returns when its message ends or a call begins."""
        layout, answer = self._layout, self._answer
        self.phase = Phase.TEXT
        if layout.text_closing and not isinstance(answer.content, JsonChecker):
            yield from self._read_block(self._text, layout.text_closing)
        elif answer.tools and answer.free_text:
            yield from self._read_prose()
        else:
            self._release_held_calls()
            self.only_copies = not (answer.free_text or layout.trailer)
            yield from self._cursor.until(NEVER, self._write_text)

    def _sink_for(self, writer: _Writer) -> Sink:
        self._release_held_calls()
        sink = self._write_text if writer is self._text else writer.write
        if not (self._answer.tools and self._layout.call_trigger):
            return sink
        self._held = HeldCalls(self._call_reader, sink)
        return self._held.feed

    def _read_block(self, writer: _Writer, closing: Closing) -> Reading[None]:
        cursor, sink, latest = self._cursor, self._sink_for(writer), ""

        def receive(text: str) -> None:
            nonlocal latest
            latest = latest[-QUOTE_CHARS:] + text
            sink(text)

        while True:
            yield from cursor.until(closing.piece.triggers, receive)
            before = self._layout.markers.spell_out(latest[-QUOTE_CHARS:])
            if not any(closing.quoted_after.fullmatch(before, start) for start in range(len(before))):
                break
            receive(cursor.skip(1))
        self.phase = Phase.UNDECIDED
        if writer is self._text and self._filter:
            self._filter.settle()
        writer.break_off("\n")
        if not (yield from cursor.take(closing.piece)):
            yield from cursor.take(closing.piece.triggers)

    def _read_prose(self) -> Reading[None]:
        """Text in which a marker announces a call, unless it stands in code or no call follows it."""
        cursor, layout, sink = self._cursor, self._layout, self._sink_for(self._text)
        stretch: list[str] = []  # since the last marker that stood outside code

        def receive(text: str) -> None:
            stretch.append(text)
            sink(text)

        while True:
            yield from cursor.until(layout.call_trigger, receive)
            marker = layout.call_trigger.pattern.match(cursor.unread)
            assert marker
            stretch[:] = [shortened(layout.markers.spell_out("".join(stretch)))]
            if not OUTSIDE_CODE.fullmatch(stretch[0]):
                receive(cursor.skip(marker.end()))
                continue
            self.phase, self._in_head = Phase.MARKUP, True
            if (yield from self._call_reader.comes_next(cursor, layout.call_cue)):
                return
            self.phase, self._in_head = Phase.TEXT, False
            sink(cursor.skip(marker.end()))
            stretch.clear()

    # Calls

    def _read_calls(self) -> Reading[None]:
        """Returns when text may follow them."""
        cursor, layout = self._cursor, self._layout
        self._release_held_calls()
        if self._filter:
            self._filter.settle(call_follows=True)
        while self.slip:
            yield
        self._text.break_off()
        self._text.trims_start = True
        self.phase = Phase.MARKUP
        text_may_follow = self._answer.free_text and not layout.message_open
        while True:
            yield from self._read_call()
            if self._answer.free_text and layout.calls_are_messages:
                yield from cursor.take(layout.separator)
                self.phase = Phase.UNDECIDED
                return
            if text_may_follow and not (yield from self._call_reader.comes_next(cursor, layout.next_cue)):
                yield from cursor.take(layout.calls_close)
                return
            if not text_may_follow:
                yield from self._await_next_head()

    def _await_next_head(self) -> Reading[None]:
        heads = self._layout.any_head
        while not heads.cue.pattern.search(self._cursor.unread):
            yield

    def _read_call(self) -> Reading[None]:
        cursor, layout = self._cursor, self._layout
        self._in_head = True
        yield from cursor.until(layout.any_head, lambda markup: None)
        head = yield from cursor.take(layout.any_head)
        assert head
        yield from self._call_reader.read(cursor, head, self._begin_call)
        self.whole_calls += 1
        self.phase = Phase.MARKUP
        yield from self._call_reader.read_tail(cursor, head)

    def _begin_call(self, call: ParsedCall) -> None:
        self.calls.append(call)
        self.phase, self._in_head = Phase.ARGUMENTS, False
