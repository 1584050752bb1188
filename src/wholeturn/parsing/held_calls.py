"""Calls in reasoning, or in a code fence, have two readings until the next tokens decide.

If the model goes on, they were a draft or an example, and stay in the text. If it ends its turn right
after them, it only forgot to close the block, and they were meant. No grammar holds them meanwhile,
since a draft need not be valid.
"""

from wholeturn.formats.calls import CallReader, ParsedCall
from wholeturn.formats.cursor import Cursor, Reading, Sink, read_whole


class HeldCalls:
    """Passes text on to `sink`, but holds back calls for as long as nothing else has followed them."""

    def __init__(self, reader: CallReader, sink: Sink) -> None:
        self._reader = reader
        self._sink = sink
        self._cursor = Cursor()
        self._reading = self._filter()

    def feed(self, text: str) -> None:
        self._cursor.unread += text
        next(self._reading)

    def release(self) -> None:
        """What is held was text."""
        if held := self._held():
            self._cursor = Cursor()
            self._reading = self._filter()
            self._sink(held)

    def calls(self) -> list[ParsedCall]:
        """The calls that are held, if they are whole."""
        held, calls = self._held(), list[ParsedCall]()
        length = read_whole(lambda cursor: self._reader.read_all(cursor, calls), held)
        return calls if length == len(held) else []

    def _held(self) -> str:
        return "".join(self._cursor.recorded or ()) + self._cursor.unread

    def _filter(self) -> Reading[None]:
        cursor, trigger = self._cursor, self._reader.layout.call_trigger
        while True:
            yield from cursor.until(trigger, self._sink)
            cursor.recorded = recorded = list[str]()
            yield from self._reader.read_all(cursor, [])
            cursor.recorded = None
            self._sink("".join(recorded) or cursor.skip(1))
