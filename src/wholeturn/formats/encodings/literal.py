"""Arguments as nested literals: Python's `key="value"`, and Gemma's `key:<|"|>value<|"|>`.

Python's own parser would not do: `from` and `max-age` are valid keys here.
"""

import json
import re
from dataclasses import dataclass, field

import regex

from wholeturn.core.json_text import JsonToken, escape, lex, quote
from wholeturn.formats.cursor import END, Cursor, Reading, Sink
from wholeturn.formats.description import LiteralArguments
from wholeturn.formats.encodings.json import PYTHON_WORDS
from wholeturn.formats.encodings.raw import Keys, RawText
from wholeturn.formats.pieces import BLANK, NEVER, Markers, Piece, literal, slot
from wholeturn.formats.value_schema import ValueSchema

# Any other key is quoted.
BARE_KEY = r"""[^\s:=,<'"{})\]](?:[^\n:=,<{}]*[^\s:=,<{}])?"""
_JSON_WORDS = {word: python for python, word in PYTHON_WORDS.items()}
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_AFTER_KEY = literal(*"=:")
_AFTER_VALUE = literal(*",)]}", END)
_QUOTES = literal('"""', "'''", '"', "'")
_STRING_STOPS = {atoms[0]: literal(str(atoms[0]), "\\") for atoms in _QUOTES.alternatives}
_ESCAPE = regex.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^xuU])")
# Nobody means a bell by the `\a` of `C:\apps`, so Python's rarer escapes stay as they are written.
_PYTHON_ESCAPES = {"'": "'", "\n": ""}
_ANYTHING = ValueSchema(True, {})


@dataclass(slots=True)
class _Container:
    """A list or an object that is being read."""

    bracket: str
    schema: ValueSchema
    keys: list[str] = field(default_factory=list)
    commas: int = 0

    @property
    def next_value(self) -> ValueSchema:
        return self.schema.member(self.keys[-1]) if self.keys else self.schema.item(self.commas)


class LiteralEncoding:
    """Reads and writes arguments as Python's or Gemma's literals."""

    def __init__(self, arguments: LiteralArguments, markers: Markers, head: Piece, tail: Piece) -> None:
        self.python = arguments.encoding == "pythonic"
        self.raw_quote = NEVER if self.python else markers.piece(arguments.quote)
        self._quote_text = self.raw_quote.spell() if self.raw_quote else ""
        key = BLANK + slot("bare_key") + _AFTER_KEY
        self.raw = RawText(
            markers,
            self.raw_quote,
            following=BLANK + literal(*",:=)]}"),
            next_key=(literal(",") | self.raw_quote) + key,
            tail=tail,
            quoted_call=(call := head.outline + literal("{")),
            nest=call,
            nest_end=tail.trimmed,
            closer_opens=True,
        )
        self.comma = ", " if self.python else ","
        self.tail = BLANK + tail

    def colon(self, top_level: bool) -> str:
        return ":" if not self.python else "=" if top_level else ": "

    def has_bare_keys(self, top_level: bool) -> bool:
        return top_level or not self.python

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        emit("{")
        yield from self._read_inside(cursor, emit, _Container("{", schema))
        emit("}")

    def read_value(self, cursor: Cursor, emit: Sink, stop: Piece) -> Reading[None]:
        """One value, which `stop` follows."""
        if (yield from cursor.skip_blanks()) in "[{":
            emit(opener := cursor.skip(1))
            yield from self._read_inside(cursor, emit, _Container(opener, _ANYTHING))
            emit(cursor.skip(1))
        else:
            yield from self._read_scalar(cursor, emit, stop, _Container("[", _ANYTHING))

    def to_json(self, text: str) -> str:
        """Empty unless `text` is one whole list or object."""
        cursor, parts = Cursor(), list[str]()
        cursor.unread = text + END
        returned = next(self.read_value(cursor, parts.append, _AFTER_VALUE), True)
        return "".join(parts) if returned and cursor.unread == END else ""

    def _read_inside(self, cursor: Cursor, emit: Sink, outermost: _Container) -> Reading[None]:
        """Read up to the bracket that closes `outermost`."""
        containers, is_key, comma = [outermost], outermost.bracket == "{", ""
        while True:
            char, inner = (yield from cursor.skip_blanks()), containers[-1]
            if char in ")]}":
                containers.pop()
                if not containers:
                    return
                emit(cursor.skip(1))
                is_key, comma = False, ""  # a comma before a closing bracket is dropped
            elif char == ",":
                cursor.skip(1)
                inner.commas += 1
                is_key, comma = inner.bracket == "{", ", "
            elif char in ":=":
                cursor.skip(1)
                emit(": ")
                is_key = False
            else:
                emit(comma)
                comma = ""
                if is_key:
                    parts: list[str] = []
                    yield from self._read_scalar(cursor, parts.append, _AFTER_KEY, None)
                    inner.keys.append("".join(parts)[1:-1])
                    emit("".join(parts))
                elif char in "[{":
                    containers.append(_Container(char, _ANYTHING if self.python else inner.next_value))
                    emit(cursor.skip(1))
                    is_key = char == "{"
                elif (yield from self._read_scalar(cursor, emit, _AFTER_VALUE, inner)):
                    is_key, comma = True, ", "

    def _read_scalar(
        self, cursor: Cursor, emit: Sink, stop: Piece, inner: _Container | None
    ) -> Reading[bool]:
        """A value in `inner`, or else a key. True if it is a string that ran on into the next markup."""
        ran_on = False
        if delimiter := (yield from cursor.take(_QUOTES)):
            yield from _read_quoted(cursor, delimiter[0], emit)
        elif (yield from cursor.take(self.raw_quote)):
            unwritten = inner.schema.listed_keys.difference(inner.keys) if inner else ()
            keys = Keys("", unwritten, inner.schema.required_keys if inner else ())
            emit('"')
            ran_on = yield from self.raw.read(cursor, lambda text: emit(escape(text)), keys)
            emit('"')
        else:
            parts: list[str] = []
            yield from cursor.until(stop, parts.append)
            word = "".join(parts).strip().removesuffix(self._quote_text) or cursor.skip(1)
            emit(self._bare_value(word, inner) if inner else quote(word))
        return ran_on

    def _bare_value(self, word: str, inner: _Container) -> str:
        """Gemma may leave out a string's quotes, so only the schema tells `90210` from a number."""
        if word in PYTHON_WORDS or word in _JSON_WORDS:
            return PYTHON_WORDS.get(word, word)
        if _NUMBER.fullmatch(word) and (
            self.python or inner.next_value.kinds & {"string", "number"} != {"string"}
        ):
            return word
        return quote(word)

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
        while (found := _ESCAPE.match(cursor.unread, partial=True)) and found.partial:
            yield
        emit(_as_json_escape(cursor.skip(found.end())) if found else escape(cursor.skip(1)))


def _as_json_escape(written: str) -> str:
    letter = written[1]
    if letter in '"\\/bfnrtu':
        return written
    if letter in "xU":
        return json.dumps(chr(int(written[2:], 16)))[1:-1]
    return _PYTHON_ESCAPES.get(letter, written if letter.isprintable() else escape(written))
