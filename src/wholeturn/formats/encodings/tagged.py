"""Arguments as key and value tags (GLM, Qwen's XML, MiniMax, DeepSeek's DSML).

Strings are raw, and other values are JSON or Python's literals. Unless the markup says which, the schema
decides. Raw text has no escapes, so its closing marker ends it only where the next markup follows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from operator import or_
from typing import Literal

from wholeturn.core.json_text import lex
from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.description import LiteralArguments, TaggedArguments
from wholeturn.formats.encodings.envelope import Unwrapper, envelope_keys
from wholeturn.formats.encodings.literal import LiteralEncoding
from wholeturn.formats.encodings.members import Members
from wholeturn.formats.encodings.raw import Keys, RawText
from wholeturn.formats.encodings.untyped import UntypedText, as_scalar
from wholeturn.formats.pieces import (
    BLANK,
    EMPTY,
    NEVER,
    Markers,
    Piece,
    first_marker,
    is_token,
    literal,
    slot,
)
from wholeturn.formats.value_schema import ValueSchema


@dataclass(frozen=True, slots=True)
class KeyMarkup:
    """The markup around a key, and what it says of the type of the value."""

    open: Piece
    close: Piece
    holds: Literal["string", "json", "either"]


class TaggedEncoding:
    """Reads and writes arguments as key and value tags."""

    def __init__(self, arguments: TaggedArguments, markers: Markers, head: Piece, tail: Piece) -> None:
        def key_markup(spelling: str, holds: Literal["string", "json", "either"]) -> KeyMarkup:
            before, after = spelling.split("$key", 1)
            return KeyMarkup(markers.piece(before), markers.piece(after), holds)

        usual, *slips = arguments.key
        self.quoted = arguments.quoted
        self.envelopes = arguments.envelopes
        self.keys = [
            key_markup(usual, "json" if self.quoted else "string" if arguments.json_key else "either")
        ]
        self.keys += [key_markup(spelling, "json") for spelling in arguments.json_key or ()]
        self.keys += [key_markup(spelling, "either") for spelling in slips]
        self.python_words = arguments.python_words or arguments.python_values
        self.literals = LiteralEncoding(LiteralArguments(encoding="pythonic"), markers, NEVER, NEVER)
        self._markers = markers

        key_open = _union(tuple(key.open for key in self.keys))
        self.value_end = markers.piece(*arguments.value_end)
        self.closer = self.value_end.triggers
        # What is left of the usual `value_end` after its marker: whitespace, in all but odd formats.
        usual_end = self.value_end.alternatives[0]
        rest = Piece((usual_end[first_marker(usual_end) + 1 :],))
        self.after_closer = rest if rest.spell().strip() else EMPTY
        following = self.after_closer or BLANK + (key_open | tail).trimmed
        # A last string may run on into the call's tail. That is certain if a token then ends the call.
        last_token = tail.where(lambda atoms: len(atoms) == 1 and is_token(atoms[0]))
        usual_tail = Piece(tail.alternatives[:1])
        self.unclosed_end = usual_tail + BLANK if last_token and last_token != usual_tail else NEVER
        self.raw = RawText(
            markers,
            self.closer,
            following,
            next_key=_union(tuple(key.open + slot("key") + key.close for key in self.keys)),
            tail=tail,
            usual_gap=rest.spell(),
            quoted_call=head.outline + literal("\n", "") + key_open,
            nest=_union(tuple(key.open + slot("label") + key.close for key in self.keys)),
            nest_end=self.closer,
            unclosed_end=literal("\n\n", "\n", "") + self.unclosed_end + last_token,
        )
        # Whitespace before text must be in that text's lexeme. Before a token it can stay with the value.
        by_token = all(atoms and is_token(atoms[0]) for atoms in (key_open | tail).alternatives)
        self.before_markup, self.after_value = (EMPTY, BLANK) if by_token else (BLANK, EMPTY)
        self.tail = self.before_markup + tail
        self.first_markup = (key_open | tail).trimmed.each(lambda atoms: atoms[:1])

        self._untyped = UntypedText(
            markers, self.python_words, self.literals if arguments.python_values else None
        )
        self._wrapper_open = markers.piece(*arguments.wrapper.open) if arguments.wrapper else NEVER
        wrapper_close = markers.piece(*arguments.wrapper.close) if arguments.wrapper else NEVER
        self._wrapped = replace(self.raw, closer=wrapper_close + self.closer | self.closer)
        self._next_key = BLANK + key_open
        self._json_stop = BLANK + self.closer

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        if (yield from cursor.skip_blanks()) == "{":  # as a family with JSON arguments would write them
            parts: list[str] = []
            yield from self.literals.read_value(cursor, parts.append)
            emit("".join(parts))
        else:
            yield from self._read_members(cursor, schema, emit)
        yield from cursor.take(BLANK)

    def _read_members(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        ran_on = False

        def read_text(sink: Sink) -> Reading[None]:
            nonlocal ran_on
            raw = self._wrapped if (yield from cursor.take(self._wrapper_open)) else self.raw
            ran_on = yield from raw.read(cursor, sink, Keys(key, unwritten, members.schema.required_keys))

        def read_whole(as_json: Callable[[str], str], sink: Sink) -> Reading[None]:
            parts: list[str] = []
            yield from read_text(parts.append)
            sink(as_json("".join(parts)))

        unwrapper = Unwrapper(envelope_keys(self.envelopes, schema), schema, self._markers, emit)
        members = Members(schema, self._untyped, unwrapper.write)
        unwritten = set(schema.listed_keys)
        while opener := (yield from cursor.take(self._next_key)):
            key, markup = yield from self._read_key(cursor, opener[0])
            value = members.schema.member(key)
            unjudged, ran_on = ran_on, False  # the grammar took it for more of the last string
            unwritten.discard(key)
            if unjudged:
                yield from members.read_json(
                    key, partial(read_whole, partial(self._untyped.judge, value=value))
                )
            elif markup.holds == "json" and not (self.quoted or value.has_containers):
                yield from members.read_json(key, partial(read_whole, as_scalar))
            elif markup.holds == "json" or ("string" not in value.kinds and value.has_containers):
                yield from members.read_json(key, partial(self._read_json, cursor))
            elif markup.holds == "string" and "string" in value.kinds:
                yield from members.read_json(key, partial(self._untyped.read, read_text, None))
            else:
                yield from members.read_text(key, read_text)
            yield from cursor.take(self.after_closer)
        members.close()
        unwrapper.close()

    def _read_key(self, cursor: Cursor, opener: str) -> Reading[tuple[str, KeyMarkup]]:
        markups = [key for key in self.keys if key.open.pattern.fullmatch(opener.lstrip())] or self.keys
        parts: list[str] = []
        any_close = _union(tuple(markup.close for markup in markups))
        yield from cursor.until(any_close, parts.append)
        close = yield from cursor.take(any_close)
        assert close
        markup = next(key for key in markups if key.close.pattern.fullmatch(close[0]))
        return self._markers.spell_out("".join(parts)), markup

    def _read_json(self, cursor: Cursor, emit: Sink) -> Reading[None]:
        yield from self.literals.read_value(cursor, emit, self._json_stop)
        yield from cursor.until(self._json_stop, emit)
        yield from cursor.take(self._json_stop)
        yield from cursor.take(self._json_stop)  # a model may repeat it

    def write(self, prefix: str) -> str:
        parts: list[str] = []
        key = None
        string_markup = self.keys[0]
        json_markup = next((markup for markup in self.keys if markup.holds == "json"), string_markup)
        for token in lex(prefix):
            if token.depth == 0 or (token.depth == 1 and token.source in (",", ":")):
                if parts and token.source != ":":
                    parts.append(self.value_end.spell())
            elif token.depth == 1 and token.kind == "key":
                key = token.text
            else:
                raw = token.depth == 1 and token.kind == "string" and not self.quoted
                if key is not None:
                    markup = string_markup if raw else json_markup
                    parts.append(markup.open.spell() + key + markup.close.spell())
                    key = None
                parts.append(token.text if raw else token.source + " " * (token.source in (",", ":")))
        return "".join(parts)


@cache
def _union(pieces: tuple[Piece, ...]) -> Piece:
    return reduce(or_, pieces)
