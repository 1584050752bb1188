"""Strings with no escapes, which the tagged and Gemma encodings have."""

from dataclasses import dataclass
from functools import cached_property

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.pieces import Piece


@dataclass(frozen=True)
class RawText:
    """Text that ends at a `closer` which markup follows. Any other closer is part of it."""

    closer: Piece
    following: Piece
    usual_gap: str = ""  # between the two

    @cached_property
    def _ending(self) -> Piece:
        return self.closer + self.following

    def read(self, cursor: Cursor, sink: Sink) -> Reading[None]:
        """Reads the closer too, but not what follows it."""
        yield from cursor.until(self._ending, sink)
        yield from cursor.take(self.closer)
