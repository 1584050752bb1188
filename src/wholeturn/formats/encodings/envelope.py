"""An *envelope* is one argument that the tool lacks, in which the model has put all the real ones."""

import json
from collections.abc import Iterable
from contextlib import suppress

from wholeturn.core.json_text import quote
from wholeturn.formats.cursor import Sink
from wholeturn.formats.pieces import Markers
from wholeturn.formats.value_schema import ValueSchema


def envelope_keys(usual: Iterable[str], schema: ValueSchema) -> list[str]:
    """A tool that lists no arguments has none to wrap, and one that lists such a key means it."""
    return [key for key in usual if schema.listed_keys and key not in schema.listed_keys]


class Unwrapper:
    """Passes a call's JSON on. If its first key may be an envelope, only the call's end can tell."""

    def __init__(self, keys: Iterable[str], schema: ValueSchema, markers: Markers, emit: Sink) -> None:
        self._starts = {f"{quote(key)}: " for key in keys}
        self._schema = schema
        self._markers = markers
        self._emit = emit
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if self._held or text in self._starts:
            self._held.append(text)
            return
        if text != "{":
            self._starts.clear()
        self._emit(text)

    def close(self) -> None:
        if self._held:
            written = self._markers.spell_out("{" + "".join(self._held), in_json=True)
            contents = self._contents(written, written[1 + len(self._held[0]) : -1])
            self._emit((contents or written)[1:])

    def _contents(self, written: str, value: str) -> str | None:
        """`value` is all that follows the first key, so it is JSON only if no other key came."""
        with suppress(ValueError, RecursionError):
            if isinstance(inner := json.loads(value), str):
                value, inner = inner, json.loads(inner)
            json.dumps(inner, allow_nan=False)
            if isinstance(inner, dict) and (
                inner.keys() <= self._schema.listed_keys or not self._schema.accepts(json.loads(written))
            ):
                return value.strip()
        return None
