"""An object's members, as JSON, where the markup does not say what type a value has.

In a union, the members read so far decide how the next is read. If they cannot yet, as when `12` comes
before the tag that makes it a string, that member waits, and is written after the one that decides it.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from wholeturn.core.json_text import quote
from wholeturn.formats.cursor import Reading, Sink
from wholeturn.formats.encodings.untyped import UntypedText
from wholeturn.formats.value_schema import ValueSchema

Reader = Callable[[Sink], Reading[None]]


class Members:
    """Writes the members of one object as JSON, as they are read."""

    def __init__(self, schema: ValueSchema, untyped: UntypedText, emit: Sink) -> None:
        self.schema = schema  # the alternatives that are left
        self._untyped = untyped
        self._emit = emit
        self._keys: list[str] = []  # those emitted
        self._value: list[str] = []
        self._waiting: dict[str, str] = {}
        emit("{")

    def read_json(self, key: str, read: Reader) -> Reading[None]:
        self._begin(key)
        yield from read(self._add)
        self._narrow()
        self._release(self._is_decided)

    def read_text(self, key: str, read: Reader) -> Reading[None]:
        value = self.schema.member(key)
        if len({member.kinds for member in self._alternatives(key)}) <= 1:
            yield from self.read_json(key, partial(self._untyped.read, read, value))
            return
        count = len(self._keys)

        def add(text: str) -> None:
            if len(self._keys) == count:
                self._begin(key)
            self._add(text)

        if (held := (yield from self._untyped.stream(read, value, add))) is None:
            self._narrow()
        else:
            self._waiting[key] = held
        self._release(self._is_decided)

    def close(self) -> None:
        if self._waiting:
            present = {*self._keys, *self._waiting}
            whole = [node for node in self.schema.objects if present.issuperset(node.get("required", ()))]
            self.schema = self.schema.child({"anyOf": whole}) if whole else self.schema
            self._release(lambda key: True)
        self._emit("}")

    def _begin(self, key: str) -> None:
        self._emit(f"{', ' * bool(self._keys)}{quote(key)}: ")
        self._keys.append(key)
        self._value.clear()

    def _add(self, text: str) -> None:
        self._value.append(text)
        self._emit(text)

    def _narrow(self) -> None:
        if len(self.schema.objects) > 1:
            with suppress(ValueError, RecursionError):
                self.schema = self.schema.having(self._keys[-1], self._load("".join(self._value)))

    def _release(self, is_due: Callable[[str], bool]) -> None:
        while (key := next(filter(is_due, self._waiting), None)) is not None:
            self._begin(key)
            self._add(self._untyped.settle(self._waiting.pop(key), self.schema.member(key)))
            self._narrow()

    def _is_decided(self, key: str) -> bool:
        readings = ((self._untyped.judge(self._waiting[key], each), each) for each in self._alternatives(key))
        return len({text for text, member in readings if member.accepts(self._load(text))}) <= 1

    def _alternatives(self, key: str) -> list[ValueSchema]:
        members = (self.schema.child(node).member(key) for node in self.schema.objects)
        return [member for member in members if member.kinds]

    def _load(self, text: str) -> object:
        return json.loads(self._untyped.markers.spell_out(text, in_json=True))
