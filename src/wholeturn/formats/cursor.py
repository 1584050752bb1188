"""Reading text that arrives in pieces. A reader is a generator that yields when it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

from wholeturn.formats.pieces import Piece

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]
END = "\udbff"  # put after the last text, it settles every question about what comes next


class Cursor:
    """The text that has arrived and that no reader has taken yet."""

    def __init__(self) -> None:
        self.unread = ""
        self.recorded: list[str] | None = None  # what has been read since this was made a list
        self.in_doubt = False  # a reader holds back text, which `END` would settle

    def skip(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self.recorded is not None:
            self.recorded.append(taken)
        return taken

    def put_back(self, text: str) -> None:
        """Make the text that was read last unread again."""
        self.unread = text + self.unread
        if self.recorded is not None:
            self.recorded[:] = ["".join(self.recorded).removesuffix(text)]

    @property
    def expects_more(self) -> bool:
        return not self.unread.endswith(END)

    def peek_char(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.unread[0]

    def skip_blanks(self) -> Reading[str]:
        """Returns the character that follows them, which stays unread."""
        while (char := (yield from self.peek_char())).isspace():
            self.skip(1)
        return char

    def peek(self, piece: Piece) -> Reading[regex.Match[str] | None]:
        """Wait until it is certain whether `piece` comes next."""
        if not piece:
            return None
        while True:
            whole = piece.pattern.fullmatch(self.unread, partial=True)
            if self.unread and not (whole and (whole.partial or piece.open_ended) and self.expects_more):
                return piece.pattern.match(self.unread)
            yield

    def take(self, piece: Piece) -> Reading[regex.Match[str] | None]:
        if found := (yield from self.peek(piece)):
            self.skip(found.end())
        return found

    def until(self, stop: Piece, sink: Sink) -> Reading[None]:
        """Pass text to `sink` up to `stop`, which stays unread. What may begin `stop` is held back."""
        while True:
            found = stop.pattern.search(self.unread, partial=self.expects_more) if stop.alternatives else None
            if text := self.skip(found.start() if found else len(self.unread)):
                sink(text)
            if found and not found.partial:
                return
            yield


def read_whole(read: Callable[[Cursor], Reading[object]], text: str) -> int | None:
    """How much a reader takes of a text that has all arrived. None if it wants more, or returns False."""
    cursor = Cursor()
    cursor.unread = text + END
    try:
        next(read(cursor))
    except StopIteration as returned:
        if returned.value is not False:
            return len(text) - len(cursor.unread.removesuffix(END))
    return None
