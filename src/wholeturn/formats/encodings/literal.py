"""Arguments as nested literals: Python's `key="value"`, and Gemma's `key:<|"|>value<|"|>`.

Python's own parser would not do: `from` and `max-age` are valid keys here.
"""

import json
import re

from wholeturn.core.json_text import JsonToken, escape, lex, quote
from wholeturn.formats.cursor import END, Cursor, Reading, Sink
from wholeturn.formats.description import LiteralArguments
from wholeturn.formats.encodings.json import PYTHON_WORDS
from wholeturn.formats.encodings.raw import RawText
from wholeturn.formats.pieces import BLANK, NEVER, Markers, Piece, literal
from wholeturn.formats.value_schema import ValueSchema

BARE_KEY = r"[\w$@#*+./-]+(?: [\w$@#*+./-]+)*"  # any other key is quoted
_JSON_WORDS = {word: python for python, word in PYTHON_WORDS.items()}
_SCALAR = re.compile(r"true|false|null|-?\d.*")
_AFTER_KEY = literal(*"=:")
_AFTER_VALUE = literal(*",)]}", END)
_QUOTES = literal('"""', "'''", '"', "'")
_STRING_STOPS = {atoms[0]: literal(str(atoms[0]), "\\") for atoms in _QUOTES.alternatives}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "0": "\0", "\n": ""}


class LiteralEncoding:
    """Reads and writes arguments as Python's or Gemma's literals."""

    def __init__(self, arguments: LiteralArguments, markers: Markers, tail: Piece) -> None:
        self.python = arguments.encoding == "pythonic"
        self.raw_quote = NEVER if self.python else markers.piece(arguments.quote)
        self.raw = RawText(self.raw_quote, BLANK + literal(*",:)]}"))
        self.comma = ", " if self.python else ","
        self.tail = BLANK + tail

    def colon(self, top_level: bool) -> str:
        return ":" if not self.python else "=" if top_level else ": "

    def has_bare_keys(self, top_level: bool) -> bool:
        return top_level or not self.python

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        emit("{")
        yield from self._read_inside(cursor, emit, ["{"], _AFTER_VALUE)
        emit("}")

    def read_value(self, cursor: Cursor, emit: Sink, stop: Piece) -> Reading[None]:
        """One value, which `stop` follows."""
        if (yield from cursor.skip_blanks()) in "[{":
            emit(opener := cursor.skip(1))
            yield from self._read_inside(cursor, emit, [opener], _AFTER_VALUE)
            emit(cursor.skip(1))
        else:
            yield from self._read_scalar(cursor, emit, stop, is_key=False)

    def to_json(self, text: str) -> str:
        """Empty unless `text` is one whole list or object."""
        cursor, parts = Cursor(), list[str]()
        cursor.unread = text + END
        returned = next(self.read_value(cursor, parts.append, _AFTER_VALUE), True)
        return "".join(parts) if returned and cursor.unread == END else ""

    def _read_inside(self, cursor: Cursor, emit: Sink, containers: list[str], stop: Piece) -> Reading[None]:
        """Read up to the bracket that closes the outermost of `containers`."""
        is_key, comma = containers[-1] == "{", ""
        while True:
            char = yield from cursor.skip_blanks()
            if char in ")]}":
                containers.pop()
                if not containers:
                    return
                emit(cursor.skip(1))
                is_key, comma = False, ""  # a comma before a closing bracket is dropped
            elif char == ",":
                cursor.skip(1)
                is_key, comma = containers[-1] == "{", ", "
            elif char in ":=":
                cursor.skip(1)
                emit(": ")
                is_key = False
            else:
                emit(comma)
                comma = ""
                if char in "[{":
                    containers.append(char)
                    emit(cursor.skip(1))
                    is_key = char == "{"
                else:
                    yield from self._read_scalar(cursor, emit, stop, is_key)

    def _read_scalar(self, cursor: Cursor, emit: Sink, stop: Piece, is_key: bool) -> Reading[None]:
        if delimiter := (yield from cursor.take(_QUOTES)):
            yield from _read_quoted(cursor, delimiter[0], emit)
        elif (yield from cursor.take(self.raw_quote)):
            emit('"')
            yield from self.raw.read(cursor, lambda text: emit(escape(text)))
            emit('"')
        else:
            parts: list[str] = []
            yield from cursor.until(_AFTER_KEY if is_key else stop, parts.append)
            word = "".join(parts).strip() or cursor.skip(1)
            scalar = PYTHON_WORDS.get(word, word)
            emit(scalar if not is_key and _SCALAR.fullmatch(scalar) else quote(word))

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


def _read_quoted(cursor: Cursor, delimiter: str, emit: Sink) -> Reading[None]:
    """A string with JSON's escapes or Python's."""
    emit('"')
    while True:
        yield from cursor.until(_STRING_STOPS[delimiter], lambda text: emit(escape(text)))
        if cursor.unread.startswith(delimiter):
            cursor.skip(len(delimiter))
            emit('"')
            return
        while len(cursor.unread) < 2 + _HEX_DIGITS.get(cursor.unread[1:2], 0):
            yield
        emit(_as_json_escape(cursor.skip(2 + _HEX_DIGITS.get(cursor.unread[1], 0))))


def _as_json_escape(written: str) -> str:
    letter = written[1]
    if letter in '"\\/bfnrtu':
        return written
    if re.fullmatch(r"\\(x|U00(0\w|10))[0-9a-fA-F]+", written):
        return json.dumps(chr(int(written[2:], 16)))[1:-1]
    return escape(_PYTHON_ESCAPES.get(letter, written))  # Python keeps the backslash of an unknown one
