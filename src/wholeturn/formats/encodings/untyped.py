"""Raw text whose type only the schema can tell: `7` may be a number or a string."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wholeturn.core.json_text import escape, quote
from wholeturn.formats.cursor import Reading, Sink
from wholeturn.formats.encodings.json import PYTHON_WORDS
from wholeturn.formats.encodings.literal import LiteralEncoding
from wholeturn.formats.pieces import Markers, literal
from wholeturn.formats.value_schema import ValueSchema

_WORDS = literal(*PYTHON_WORDS, *PYTHON_WORDS.values())
_JSON_STARTS = {"object": r"\{", "array": r"\[", "number": r"[-\d][-+.\deE]*\Z"}
_SCALAR = re.compile(
    r'true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|"(?:[^"\\\x00-\x1f]|\\.)*"'
)
_EMPTY = {"array": "[]", "object": "{}"}
_EXACT_INTEGERS = 2**53  # past this, a JavaScript client would round


@dataclass(frozen=True, slots=True)
class UntypedText:
    """Turns raw text into JSON of a type that its schema allows."""

    markers: Markers
    python_words: bool = False
    python_values: LiteralEncoding | None = None

    def read(
        self, read_text: Callable[[Sink], Reading[None]], value: ValueSchema | None, emit: Sink
    ) -> Reading[None]:
        """With no `value`, it is a string."""
        if (held := (yield from self.stream(read_text, value, emit))) is not None:
            emit(self.settle(held, value))

    def stream(
        self, read_text: Callable[[Sink], Reading[None]], value: ValueSchema | None, emit: Sink
    ) -> Reading[str | None]:
        """Emits a string once the text can be no other type of `value`. If it can to its end, returns it."""
        held: str | None = ""

        def receive(text: str) -> None:
            nonlocal held
            if held is None:
                emit(escape(text))
            elif value and _may_be_json(held + text, value):
                held += text
            else:
                emit('"' + escape(held + text))
                held = None

        yield from read_text(receive)
        if held is None:
            emit('"')
        return held

    def settle(self, text: str, value: ValueSchema | None) -> str:
        return (value and self._as_json(text, value)) or quote(text)

    def judge(self, text: str, value: ValueSchema) -> str:
        """Well-formed JSON for whole text that no grammar has held to `value`."""
        return self._if_valid(text, value) or quote(text)

    def _as_json(self, text: str, value: ValueSchema) -> str | None:
        if "string" in value.kinds:
            return self._if_valid(text, value)
        if value.has_containers:
            return text.strip() or next(empty for kind, empty in _EMPTY.items() if kind in value.kinds)
        return as_scalar(text)

    def _if_valid(self, text: str, value: ValueSchema) -> str | None:
        """Where both readings are valid, the one that is not a string wins, as in vLLM.

        But a string that the schema lists wins, and so does one that a number could not keep, like 3.10.
        """
        string = self.markers.spell_out(text)
        if self.python_values and text.startswith(("[", "{")):
            text = self.python_values.to_json(text)
        elif self.python_words:
            text = PYTHON_WORDS.get(text, text)
        try:
            parsed = json.loads(self.markers.spell_out(text, in_json=True))
            json.dumps(parsed, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        yields = isinstance(parsed, str) or _loses_digits(parsed, text)
        if string in value.listed_values or (yields and value.accepts(string)):
            return None
        return text if value.accepts(parsed) else None


def as_scalar(text: str) -> str:
    """JSON for text that the markup or the schema says is no raw string. The turn judges it."""
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    return word if _SCALAR.fullmatch(word) else quote(word)


def _may_be_json(text: str, value: ValueSchema) -> bool:
    if "string" not in value.kinds or (text.startswith('"') and not value.accepts_any_string):
        return True
    starts = (_JSON_STARTS[kind] for kind in value.kinds & _JSON_STARTS.keys())
    is_word = len(value.kinds) > 1 and _WORDS.pattern.fullmatch(text, partial=True)
    return bool(is_word) or any(re.match(start, text) for start in starts)


def _loses_digits(parsed: Any, text: str) -> bool:
    if isinstance(parsed, bool) or not isinstance(parsed, int | float):
        return False
    return json.dumps(parsed) != text or (isinstance(parsed, int) and abs(parsed) > _EXACT_INTEGERS)
