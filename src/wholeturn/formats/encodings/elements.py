"""Arguments as elements that are named after their keys, such as `<place>Oslo</place>` (MiniMax M3).

Where lists have an element for their items, lists and objects nest as elements too. Otherwise they are JSON.
"""

from functools import lru_cache, partial

from wholeturn.core.json_text import lex
from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.description import ElementArguments
from wholeturn.formats.encodings.members import Members
from wholeturn.formats.encodings.raw import Keys, RawText
from wholeturn.formats.encodings.untyped import UntypedText
from wholeturn.formats.pieces import BLANK, EMPTY, Markers, Piece, literal, slot
from wholeturn.formats.value_schema import ValueSchema


class ElementEncoding:
    """Reads and writes arguments as elements."""

    def __init__(self, arguments: ElementArguments, markers: Markers, tail: Piece) -> None:
        self.prefix = markers.piece(arguments.prefix)
        self.open = self.prefix + literal("<") + slot("key") + literal(">" + arguments.padding)
        self.close = (
            markers.piece(arguments.padding) + self.prefix + literal("</") + slot("key") + literal(">")
        )
        self.item = arguments.item
        self.tail = BLANK + tail
        self._next_open = BLANK + self.open
        self._any_close = BLANK + self.close
        self._untyped = UntypedText(markers)
        self._markers = markers

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        members = Members(schema, self._untyped, emit)
        unwritten = set(schema.listed_keys)
        while opener := (yield from cursor.take(self._next_open)):
            key, value = opener["key"], members.schema.member(opener["key"])
            unwritten.discard(key)
            if (yield from self._nests(cursor, value)):
                yield from members.read_json(key, partial(self._read_nested, cursor, value))
            else:
                yield from members.read_text(key, partial(self._read_text, cursor, Keys(key, unwritten)))
        members.close()

    def _read_list(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        emit("[")
        count = 0
        while opener := (yield from cursor.take(self._next_open)):
            emit(", " * bool(count))
            if (yield from self._nests(cursor, value := schema.item(count))):
                yield from self._read_nested(cursor, value, emit)
            else:
                read_text = partial(self._read_text, cursor, Keys(opener["key"]))
                yield from self._untyped.read(read_text, value, emit)
            count += 1
        emit("]")

    def _nests(self, cursor: Cursor, value: ValueSchema) -> Reading[bool]:
        may_nest = self.item and value.kinds & {"array", "object"}
        return bool(may_nest and (yield from cursor.peek(self._next_open)))

    def _read_nested(self, cursor: Cursor, value: ValueSchema, emit: Sink) -> Reading[None]:
        child = yield from cursor.peek(self._next_open)
        is_list = child and child["key"] == self.item and "array" in value.kinds
        yield from (self._read_list if is_list else self.read)(cursor, value, emit)
        yield from cursor.take(self._any_close)

    def _read_text(self, cursor: Cursor, keys: Keys, sink: Sink) -> Reading[None]:
        raw = _raw_text(self._markers, self.close.fill("key", keys.own), self.open, self.tail)
        yield from raw.read(cursor, sink, keys)

    def write(self, prefix: str) -> str:
        parts: list[str] = []
        open_keys: list[str] = []  # of the elements that have begun
        key = None
        for token in lex(prefix):
            if not self.item and (token.depth > 1 or (token.depth == 1 and token.source in "]}")):
                parts.append(token.source + " " * (token.source in (",", ":")))
            elif token.kind == "key":
                key = token.text
            elif token.source in (",", "]", "}"):
                if len(open_keys) >= token.depth + (token.source != ","):
                    parts.append(self.close.spell(key=open_keys.pop()))
            elif token.depth and token.source != ":":
                open_keys.append(self.item or "" if key is None else key)
                nests = self.item and token.source in "[{"
                content = "" if nests else token.text if token.kind == "string" else token.source
                parts.append(self.open.spell(key=open_keys[-1]) + content)
                key = None
        return "".join(parts)


@lru_cache(maxsize=256)
def _raw_text(markers: Markers, closer: Piece, next_key: Piece, tail: Piece) -> RawText:
    return RawText(markers, closer, EMPTY, next_key, tail)
