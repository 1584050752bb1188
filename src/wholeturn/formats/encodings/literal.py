"""Arguments as nested literals: Python's `key="value"`, and Gemma's `key:<|"|>value<|"|>`.

Python's own parser would not do: `from` and `max-age` are valid keys here.
"""

import json
import re
from dataclasses import dataclass, field

import regex

from wholeturn.core.json_text import JsonToken, escape, lex, quote
from wholeturn.formats.cursor import END, Cursor, Reading, Sink, read_whole
from wholeturn.formats.description import LiteralArguments
from wholeturn.formats.encodings.json import PYTHON_WORDS
from wholeturn.formats.encodings.raw import Keys, RawText
from wholeturn.formats.pieces import BLANK, NEVER, Markers, Piece, literal, slot
from wholeturn.formats.value_schema import ValueSchema

# Any other key is quoted. What closes a call or opens a string must not be taken for more of one.
_PYTHON_KEY = r"""[^\s:=,<'"{})\]](?:[^\n:=,<{})]*[^\s:=,<{})])?"""
_PAIR = r"\{[^\n:=,<{}]*\}|<[^\n:=,<{}|>]*>|< ?[0-9]"
_GEMMA_KEY = rf"""(?:[^\s:=,<'"{{}})\]]|{_PAIR})(?:(?:[^\n:=,<{{}}]|{_PAIR})*(?:[^\s:=,<{{}}]|{_PAIR}))?"""
KEY_PART = r"""(?:[^<\s,:="'{}()\[\]]{1,128}[:=])"""  # of a bare key that holds colons
# After a comma, digits go on with a numeral, and words with a string that lacks its opening quote.
NUMERAL = re.compile("-?[0-9][0-9., ]*")
DIGIT_GROUP = "[0-9][0-9.]{0,12}"
BARE_WORDS = r"[^<,:={}\[\]\n]*[^<,:={}\[\]\s]"
_MORE_WORDS = re.compile(f"(?:,{BARE_WORDS})+")
_OPENERS = {"{": "{", "[": "[", "(": "["}  # each with JSON's
_CLOSERS = {")": "(", "]": "["}  # each with its opener
_JSON_WORDS = {word: python for python, word in PYTHON_WORDS.items()}
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_AFTER_KEY = literal(*"=:")
_AFTER_VALUE = literal(*",)]}\n", END)
_QUOTES = literal('"""', "'''", '"', "'")
_STRING_STOPS = {atoms[0]: literal(str(atoms[0]), "\\") for atoms in _QUOTES.alternatives}
_ESCAPE = regex.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^xuU])")
# Nobody means a bell by the `\a` of `C:\apps`, so Python's rarer escapes stay as they are written.
_PYTHON_ESCAPES = {"'": "'", "\n": ""}
_ANYTHING = ValueSchema(True, {})


@dataclass(slots=True)
class _Container:
    """A list or an object that is being read."""

    is_object: bool
    schema: ValueSchema
    keys: list[str] = field(default_factory=list)
    values: int = 0

    @property
    def wants_key(self) -> bool:
        return self.is_object and len(self.keys) == self.values

    @property
    def next_value(self) -> ValueSchema:
        return self.schema.member(self.keys[-1]) if self.keys else self.schema.item(self.values)


class LiteralEncoding:
    """Reads and writes arguments as Python's or Gemma's literals."""

    def __init__(self, arguments: LiteralArguments, markers: Markers, head: Piece, tail: Piece) -> None:
        self.python = arguments.encoding == "pythonic"
        self.raw_quote = NEVER if self.python else markers.piece(arguments.quote)
        key = BLANK + slot("bare_key") + _AFTER_KEY
        self.raw = RawText(
            markers,
            self.raw_quote,
            following=BLANK + (literal(*",:=)]}") | tail.marked) | key,
            next_key=literal(",") + key,
            tail=tail,
            quoted_call=(call := head.outline + literal("{")),
            nest=call,
            nest_end=tail.trimmed,
            closer_opens=True,
        )
        self.bare_key = _PYTHON_KEY if self.python else _GEMMA_KEY
        self.comma = ", " if self.python else ","
        self.tail = BLANK + tail
        self._bare_end = _AFTER_VALUE | self.raw_quote | tail.marked
        self._more_key = markers.piece(f"$/[:=]{KEY_PART}{{1,7}}/") + (self.raw_quote | literal("{", "["))
        self._more_digits = markers.piece(f"~,~$/{DIGIT_GROUP}/~") + self._bare_end
        self._words_end = literal(*"<:={}[]\n", END) | self.raw_quote | tail.marked

    def colon(self, top_level: bool) -> str:
        return ":" if not self.python else "=" if top_level else ": "

    def has_bare_keys(self, top_level: bool) -> bool:
        return top_level or not self.python

    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        yield from self._read_inside(cursor, emit, _Container(True, schema))

    def read_value(self, cursor: Cursor, emit: Sink, stop: Piece = _AFTER_VALUE) -> Reading[None]:
        """One value, which `stop` follows."""
        if (yield from cursor.skip_blanks()) in _OPENERS:
            yield from self._read_inside(cursor, emit, _Container(cursor.skip(1) == "{", _ANYTHING))
            cursor.skip(1)
        else:
            yield from self._read_scalar(cursor, emit, stop, _Container(False, _ANYTHING))

    def to_json(self, text: str) -> str:
        """Empty unless `text` is one whole list or object."""
        parts: list[str] = []
        length = read_whole(lambda cursor: self.read_value(cursor, parts.append), text)
        return "".join(parts) if length == len(text) else ""

    def _read_inside(self, cursor: Cursor, emit: Sink, outermost: _Container) -> Reading[None]:
        """Read up to what closes `outermost`. Members are counted, so commas do not matter."""
        containers = [outermost]
        emit("{" if outermost.is_object else "[")
        while containers:
            char, inner = (yield from cursor.skip_blanks()), containers[-1]
            if char in ",:=":
                cursor.skip(1)
                emit("" if char == "," else ": ")
            elif char in ")]}" or (inner is outermost and (yield from cursor.peek(self.tail.marked))):
                emit("}" if containers.pop().is_object else "]")
                if containers:
                    cursor.skip(1)
                    containers[-1].values += 1
            elif inner.wants_key:
                emit(", " * bool(inner.values))
                emit(key := (yield from self._read_key(cursor, inner)))
                inner.keys.append(key[1:-1])
            else:
                emit(", " * bool(inner.values and not inner.is_object))
                if char in _OPENERS:
                    containers.append(_Container(char == "{", _ANYTHING if self.python else inner.next_value))
                    emit(_OPENERS[cursor.skip(1)])
                else:
                    yield from self._read_scalar(cursor, emit, self._bare_end, inner)
                    inner.values += 1

    def _read_key(self, cursor: Cursor, inner: _Container) -> Reading[str]:
        """Gemma's template leaves a key such as `dc:title` bare, so the first colon may not end it."""
        listed = inner.schema.listed_keys
        with_signs = literal(*(key for key in listed if re.search("[:=,]", key)))
        if not self.python and (found := (yield from cursor.peek(with_signs + _AFTER_KEY))):
            return quote(cursor.skip(found.end() - 1))
        parts: list[str] = []
        yield from self._read_scalar(cursor, parts.append, _AFTER_KEY, None)
        key = "".join(parts)
        # A listed key is given at once, so that its value can be taken back alone.
        if not (self.python or key[1:-1] in listed) and (found := (yield from cursor.peek(self._more_key))):
            return key[:-1] + escape(cursor.skip(max(map(found[0].rfind, ":=")))) + '"'
        return key

    def _read_scalar(
        self, cursor: Cursor, emit: Sink, stop: Piece, inner: _Container | None
    ) -> Reading[None]:
        """A value in `inner`, or else a key."""
        if delimiter := (yield from cursor.take(_QUOTES)):
            yield from _read_quoted(cursor, delimiter[0], emit)
        elif (yield from cursor.take(self.raw_quote)):
            unwritten = inner.schema.listed_keys.difference(inner.keys) if inner else ()
            keys = Keys("", unwritten, inner.schema.required_keys if inner else ())
            emit('"')
            yield from self.raw.read(cursor, lambda text: emit(escape(text)), keys)
            emit('"')
        else:
            word = yield from self._read_bare(cursor, stop, in_object=bool(inner and inner.is_object))
            is_string = inner is None or (yield from cursor.take(self.raw_quote))
            emit(self._bare_value(word, inner) if inner and not is_string else quote(word))

    def _read_bare(self, cursor: Cursor, stop: Piece, in_object: bool) -> Reading[str]:
        """It goes on past a bracket that it opened, and past a comma that no key follows, as in `1,200`."""
        parts: list[str] = []
        while True:
            yield from cursor.until(stop, parts.append)
            word, sign = "".join(parts), cursor.unread[0]
            is_open = sign in _CLOSERS and word.count(_CLOSERS[sign]) > word.count(sign)
            is_numeral = NUMERAL.fullmatch(word)
            if not (is_open or (in_object and is_numeral and (yield from cursor.peek(self._more_digits)))):
                break
            parts.append(cursor.skip(1))
        if in_object and sign == "," and not (is_numeral or self.python):
            word += yield from self._read_more_words(cursor)
        return word.strip() or cursor.skip(1)

    def _read_more_words(self, cursor: Cursor) -> Reading[str]:
        """The rest of a string that lacks its opening quote. Only its closing one shows that it is that."""
        parts: list[str] = []
        yield from cursor.until(self._words_end, parts.append)
        if _MORE_WORDS.fullmatch(words := "".join(parts)) and (yield from cursor.peek(self.raw_quote)):
            return words
        cursor.put_back(words)
        return ""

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
        if token.kind == "key" and self.has_bare_keys(top_level) and re.fullmatch(self.bare_key, token.text):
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
