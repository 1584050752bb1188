"""Arguments as key and value tags (GLM, Qwen's XML, MiniMax, DeepSeek's DSML).

Strings are raw and other values are JSON. Unless the markup says which, the schema decides.
"""

import json
import re
from contextlib import suppress

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.description import TaggedArguments
from wholeturn.formats.encodings.json import PYTHON_WORDS, escape, lex, quote
from wholeturn.formats.pieces import NEVER, Markers, literal
from wholeturn.formats.value_schema import ValueSchema

_WORDS = literal(*PYTHON_WORDS, *PYTHON_WORDS.values())
_JSON_STARTS = {"object": r"\{", "array": r"\[", "number": r"[-\d][-+.\deE]*\Z"}


class TaggedEncoding:
    def __init__(self, arguments: TaggedArguments, markers: Markers) -> None:
        self.key_open, self.key_close = map(markers.piece, arguments.key.split("$key", 1))
        self.json_key_close = (
            markers.piece(arguments.json_key.split("$key")[1]) if arguments.json_key else NEVER
        )
        self.value_end = markers.piece(*arguments.value_end)
        self.python_words = arguments.python_words
        self._any_key_close = self.key_close | self.json_key_close
        self._value_stop = self.value_end.triggers

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        written: list[str] = []

        def emit_value(text: str) -> None:
            written.append(text)
            emit(text)

        emit("{")
        comma = ""
        while (yield from cursor.take(self.key_open)):
            parts: list[str] = []
            yield from cursor.until(self._any_key_close, parts.append)
            key, value = "".join(parts), schema.member("".join(parts))
            marked_json = yield from cursor.take(self.json_key_close)
            if not marked_json:
                yield from cursor.take(self.key_close)
            emit(f"{comma}{quote(key)}: ")
            comma = ", "
            if marked_json or "string" not in value.kinds:
                yield from self._read_json(cursor, emit_value)
            else:
                yield from self._read_string(cursor, None if self.json_key_close else value, emit_value)
            if len(schema.objects) > 1:  # a discriminator decides how later values are read
                with suppress(ValueError, RecursionError):
                    schema = schema.having(key, json.loads("".join(written)))
            written.clear()
            yield from cursor.take(self.value_end)
        emit("}")

    def _read_json(self, cursor: Cursor, emit: Sink) -> Reading[None]:
        if word := (yield from cursor.take(_WORDS)):
            emit(PYTHON_WORDS.get(word[0], word[0]))
        in_string = escaped = False
        while in_string or not (yield from cursor.peek(self._value_stop)):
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
            elif value and self._may_be_json(held + text, value):
                held += text
            else:
                emit('"' + escape(held + text))
                held = None

        yield from cursor.until(self._value_stop, receive)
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
        """Where both readings are valid, the one that is not a string wins, as in vLLM."""
        text = PYTHON_WORDS.get(text, text) if self.python_words else text
        try:
            parsed = json.loads(text)
            json.dumps(parsed, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        return text if value.accepts(parsed) else None

    def write(self, prefix: str) -> str:
        parts: list[str] = []
        key = None
        for token in lex(prefix):
            if token.depth == 0 or (token.depth == 1 and token.source in (",", ":")):
                if parts and token.source != ":":
                    parts.append(self.value_end.spell())
            elif token.depth == 1 and token.kind == "key":
                key = token.text
            else:
                raw = token.depth == 1 and token.kind == "string"
                if key is not None:
                    close = self.key_close if raw else self.json_key_close or self.key_close
                    parts.append(self.key_open.spell() + key + close.spell())
                    key = None
                parts.append(token.text if raw else token.source + " " * (token.source in (",", ":")))
        return "".join(parts)
