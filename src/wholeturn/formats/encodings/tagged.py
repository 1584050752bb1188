"""Arguments as key and value tags (GLM, Qwen's XML, MiniMax, DeepSeek's DSML).

Strings are raw and other values are JSON. Unless the markup says which, the schema decides.
Raw text has no escapes, so its closing marker ends it only where the next markup follows.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Any, Literal

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.description import LiteralArguments, TaggedArguments
from wholeturn.formats.encodings.json import PYTHON_WORDS, escape, lex, quote
from wholeturn.formats.encodings.literal import LiteralEncoding
from wholeturn.formats.encodings.raw import RawText
from wholeturn.formats.pieces import BLANK, EMPTY, NEVER, Markers, Piece, first_marker, is_token, literal
from wholeturn.formats.value_schema import ValueSchema

_WORDS = literal(*PYTHON_WORDS, *PYTHON_WORDS.values())
_JSON_STARTS = {"object": r"\{", "array": r"\[", "number": r"[-\d][-+.\deE]*\Z"}
_EXACT_INTEGERS = 2**53  # past this, a JavaScript client would round


@dataclass(frozen=True, slots=True)
class KeyMarkup:
    open: Piece
    close: Piece
    holds: Literal["string", "json", "either"]


class TaggedEncoding:
    def __init__(self, arguments: TaggedArguments, markers: Markers, tail: Piece) -> None:
        def key_markup(spelling: str, holds: Literal["string", "json", "either"]) -> KeyMarkup:
            before, after = spelling.split("$key", 1)
            return KeyMarkup(markers.piece(before), markers.piece(after), holds)

        usual, *slips = arguments.key
        self.keys = [key_markup(usual, "string" if arguments.json_key else "either")]
        self.keys += [key_markup(spelling, "json") for spelling in arguments.json_key or ()]
        self.keys += [key_markup(spelling, "either") for spelling in slips]
        self.python_words = arguments.python_words or arguments.python_values
        python = LiteralArguments(encoding="pythonic")
        self.python_values = LiteralEncoding(python, markers, NEVER) if arguments.python_values else None
        self._markers = markers

        key_open = Piece(tuple(dict.fromkeys(atoms for key in self.keys for atoms in key.open.alternatives)))
        self.value_end = markers.piece(*arguments.value_end)
        self.closer = self.value_end.triggers
        # What is left of the usual `value_end` after its marker: whitespace, in all but odd formats.
        usual_end = self.value_end.alternatives[0]
        rest = Piece((usual_end[first_marker(usual_end) + 1 :],))
        self.after_closer = rest if rest.spell().strip() else EMPTY
        following = self.after_closer or BLANK + (key_open | tail).trimmed
        self.raw = RawText(self.closer, following, usual_gap=rest.spell())
        # Whitespace before text must be in that text's lexeme. Before a token it can stay with the value.
        by_token = all(atoms and is_token(atoms[0]) for atoms in (key_open | tail).alternatives)
        self.before_markup, self.after_value = (EMPTY, BLANK) if by_token else (BLANK, EMPTY)
        self.tail = self.before_markup + tail

        self._next_key = BLANK + key_open
        self._json_stop = BLANK + self.closer

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        written: list[str] = []

        def emit_value(text: str) -> None:
            written.append(text)
            emit(text)

        emit("{")
        comma = ""
        while opener := (yield from cursor.take(self._next_key)):
            key, markup = yield from self._read_key(cursor, opener[0])
            value = schema.member(key)
            emit(f"{comma}{quote(key)}: ")
            comma = ", "
            if markup.holds == "json" or "string" not in value.kinds:
                yield from self._read_json(cursor, emit_value)
            else:
                yield from self._read_string(cursor, value if markup.holds == "either" else None, emit_value)
            if len(schema.objects) > 1:  # a discriminator decides how later values are read
                with suppress(ValueError, RecursionError):
                    value_text = self._markers.spell_out("".join(written), in_json=True)
                    schema = schema.having(key, json.loads(value_text))
            written.clear()
            yield from cursor.take(self.after_closer)
        emit("}")
        if found := (yield from cursor.peek(BLANK)):
            cursor.skip(found.end())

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
        if self.python_values:
            yield from self.python_values.read_value(cursor, emit, self._json_stop)
        elif word := (yield from cursor.take(_WORDS)):
            emit(PYTHON_WORDS.get(word[0], word[0]))
        in_string = escaped = False
        while in_string or not (yield from cursor.take(self._json_stop)):
            emit(char := (yield from cursor.peek_char()))
            cursor.skip(1)
            in_string ^= char == '"' and not escaped
            escaped = char == "\\" and not escaped

    def _read_string(self, cursor: Cursor, value: ValueSchema | None, emit: Sink) -> Reading[None]:
        """Read raw text. It is held for as long as it could turn out to be another type of `value`."""
        held: str | None = ""

        def receive(text: str) -> None:
            nonlocal held
            if held is None:
                emit(escape(text))
            elif value and len(value.kinds) > 1 and self._may_be_json(held + text, value):
                held += text
            else:
                emit('"' + escape(held + text))
                held = None

        yield from self.raw.read(cursor, receive)
        if held is None:
            emit('"')
        else:
            emit((value and self._as_json(held, value)) or quote(held))

    def _may_be_json(self, text: str, value: ValueSchema) -> bool:
        words = _WORDS.pattern.fullmatch(text, partial=True)
        return bool(words) or any(
            re.match(_JSON_STARTS[kind], text) for kind in value.kinds & _JSON_STARTS.keys()
        )

    def _as_json(self, text: str, value: ValueSchema) -> str | None:
        """Where both readings are valid, the one that is not a string wins, as in vLLM.

        But a string that the schema lists wins, and so does one that a number could not keep, like 3.10.
        """
        string = self._markers.spell_out(text)
        if self.python_values and text.startswith(("[", "{")):
            text = self.python_values.to_json(text)
        elif self.python_words:
            text = PYTHON_WORDS.get(text, text)
        try:
            parsed = json.loads(self._markers.spell_out(text, in_json=True))
            json.dumps(parsed, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        listed = any(string in branch.get("enum", ()) for branch in value.branches)
        if listed or (_loses_digits(parsed, text) and value.accepts(string)):
            return None
        return text if value.accepts(parsed) else None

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
                raw = token.depth == 1 and token.kind == "string"
                if key is not None:
                    markup = string_markup if raw else json_markup
                    parts.append(markup.open.spell() + key + markup.close.spell())
                    key = None
                parts.append(token.text if raw else token.source + " " * (token.source in (",", ":")))
        return "".join(parts)


@cache
def _union(pieces: tuple[Piece, ...]) -> Piece:
    return reduce(or_, pieces)


def _loses_digits(parsed: Any, text: str) -> bool:
    if isinstance(parsed, bool) or not isinstance(parsed, int | float):
        return False
    return json.dumps(parsed) != text or (isinstance(parsed, int) and abs(parsed) > _EXACT_INTEGERS)
