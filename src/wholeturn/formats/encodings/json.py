"""Arguments as one JSON object, and the pieces of JSON text that the other encodings need."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.value_schema import ValueSchema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRUCTURE = re.compile(r'[{}"\\]')
_WHOLE_ESCAPES = re.compile(r'"(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.?)*+(?P<closed>")?|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)


class JsonEncoding:
    def read(self, cursor: Cursor, schema: ValueSchema, emit: Sink) -> Reading[None]:
        """The arguments end where the object does: a closing tag inside a string is data."""
        if (yield from cursor.skip_blanks()) != "{":
            return
        depth, in_string, position = 0, False, 0
        while True:
            while found := _STRUCTURE.search(cursor.unread, position):
                position = found.end() + (found[0] == "\\")
                if found[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if found[0] == "{" else -1
                    if depth == 0:
                        emit(cursor.skip(position))
                        return
            position = max(position - len(cursor.unread), 0)  # an escape can span two tokens
            emit(cursor.skip(len(cursor.unread)))
            yield

    def write(self, prefix: str) -> str:
        return prefix


@dataclass(frozen=True, slots=True)
class JsonToken:
    kind: Literal["key", "string", "other"]
    source: str
    depth: int  # of the containers around it; a bracket is outside its own
    closed: bool = True

    @property
    def text(self) -> str:
        """A string's value, as far as its escapes are whole."""
        whole = _WHOLE_ESCAPES.match(self.source)
        assert whole
        return str(json.loads(whole[0] + '"'))


def lex(prefix: str) -> Iterator[JsonToken]:
    containers: list[str] = []
    previous = ""
    for found in _TOKEN.finditer(prefix):
        source = found[0]
        if source in ("}", "]"):
            containers.pop()
        if source.startswith('"'):
            is_key = containers[-1] == "{" and previous != ":"
            yield JsonToken("key" if is_key else "string", source, len(containers), bool(found["closed"]))
        else:
            yield JsonToken("other", source, len(containers))
        if source in ("{", "["):
            containers.append(source)
        previous = source


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escape(text: str) -> str:
    return quote(text)[1:-1]
