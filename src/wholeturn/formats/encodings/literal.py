"""Arguments as nested literals: Python's `key="value"`, and Gemma's `key:<|"|>value<|"|>`.

Python's own parser would not do: `from` and `max-age` are valid keys here.
"""

import re

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.description import LiteralArguments
from wholeturn.formats.encodings.json import PYTHON_WORDS, JsonToken, escape, lex, quote
from wholeturn.formats.pieces import NEVER, Markers, literal
from wholeturn.formats.value_schema import ValueSchema

BARE_KEY = r"[\w$@#*+.\/-]+(?: [\w$@#*+.\/-]+)*"  # any other key is quoted
_JSON_WORDS = {word: python for python, word in PYTHON_WORDS.items()}
_AFTER_BARE_TEXT = literal(*"=:,)]}")
_STRING_STOPS = {'"': literal('"', "\\"), "'": literal("'", "\\")}


class LiteralEncoding:
    def __init__(self, arguments: LiteralArguments, markers: Markers) -> None:
        self.python = arguments.encoding == "pythonic"
        self.raw_quote = NEVER if self.python else markers.piece(arguments.quote)
        self.comma = ", " if self.python else ","

    def colon(self, top_level: bool) -> str:
        return ":" if not self.python else "=" if top_level else ": "

    def has_bare_keys(self, top_level: bool) -> bool:
        return top_level or not self.python

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        emit("{")
        depth = 0
        while True:
            char = yield from cursor.peek_char()
            if char in ")}" and depth == 0:
                emit("}")
                return
            if char in "{}[]":
                depth += 1 if char in "{[" else -1
                emit(cursor.skip(1))
            elif char in ",:= ":
                emit({",": ", ", " ": ""}.get(cursor.skip(1), ": "))
            elif char in _STRING_STOPS:
                yield from _read_python_string(cursor, emit)
            elif (yield from cursor.take(self.raw_quote)):
                emit('"')
                yield from cursor.until(self.raw_quote, lambda text: emit(escape(text)))
                yield from cursor.take(self.raw_quote)
                emit('"')
            else:
                parts: list[str] = []
                yield from cursor.until(_AFTER_BARE_TEXT, parts.append)
                word = "".join(parts) or cursor.skip(1)
                emit(quote(word) if cursor.unread.startswith(("=", ":")) else PYTHON_WORDS.get(word, word))

    def write(self, prefix: str) -> str:
        return "".join(self._spell(token) for token in lex(prefix) if token.depth)

    def _spell(self, token: JsonToken) -> str:
        top_level = token.depth == 1
        if token.kind == "other":
            words = _JSON_WORDS if self.python else {}
            return ({",": self.comma, ":": self.colon(top_level)} | words).get(token.source, token.source)
        if token.kind == "key" and self.has_bare_keys(top_level) and re.fullmatch(BARE_KEY, token.text):
            return token.text
        if self.python:
            return token.source
        return self.raw_quote.spell() + token.text + self.raw_quote.spell() * token.closed


def _read_python_string(cursor: Cursor, emit: Sink) -> Reading[None]:
    """The grammar allows JSON's escapes, and `\\'`."""
    delimiter = cursor.skip(1)
    emit('"')
    while True:
        yield from cursor.until(_STRING_STOPS[delimiter], lambda text: emit(text.replace('"', '\\"')))
        if cursor.skip(1) == delimiter:
            emit('"')
            return
        escaped = yield from cursor.peek_char()
        cursor.skip(1)
        emit(escaped if escaped == "'" else "\\" + escaped)
