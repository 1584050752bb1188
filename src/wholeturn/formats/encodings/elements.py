"""Arguments as elements that are named after their keys, such as `<place>Oslo</place>` (MiniMax M3).

Where lists have an element for their items, lists and objects nest as elements too. Otherwise they are JSON.
"""

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.description import ElementArguments
from wholeturn.formats.encodings.json import lex, quote
from wholeturn.formats.encodings.untyped import UntypedText
from wholeturn.formats.pieces import BLANK, Markers, Piece, literal, slot
from wholeturn.formats.value_schema import ValueSchema


class ElementEncoding:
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

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        yield from self._read_members(cursor, schema, emit, is_list=False)

    def _read_members(self, cursor: Cursor, schema: ValueSchema, emit: Sink, is_list: bool) -> Reading[None]:
        emit("[" if is_list else "{")
        count = 0
        while opener := (yield from cursor.take(self._next_open)):
            key = opener["key"]
            emit(", " * bool(count) + ("" if is_list else f"{quote(key)}: "))
            yield from self._read_value(
                cursor, key, schema.item(count) if is_list else schema.member(key), emit
            )
            count += 1
        emit("]" if is_list else "}")

    def _read_value(self, cursor: Cursor, key: str, value: ValueSchema, emit: Sink) -> Reading[None]:
        may_nest = self.item and value.kinds & {"array", "object"}
        if may_nest and (child := (yield from cursor.peek(self._next_open))):
            is_list = child["key"] == self.item and "array" in value.kinds
            yield from self._read_members(cursor, value, emit, is_list)
            yield from cursor.take(self._any_close)
            return
        close = self.close.fill("key", key)

        def read_text(sink: Sink) -> Reading[None]:
            yield from cursor.until(close, sink)
            yield from cursor.take(close)

        yield from self._untyped.read(read_text, value, emit)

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
