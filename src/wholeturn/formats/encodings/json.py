"""Arguments as one JSON object."""

import re

from wholeturn.formats.cursor import Cursor, Reading, Sink
from wholeturn.formats.value_schema import ValueSchema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRUCTURE = re.compile(r'[{}"\\]')


class JsonEncoding:
    """Reads and writes arguments as they are."""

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
