"""How a result is spelled as a row of JSONL or of CSV, and how a row's id is read back."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from wholeturn.extract.inputs import Id
from wholeturn.library import Result

# Some line readers also split at these.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_OWN_COLUMNS = ("id", "confidence", "least_sure", "closure", "overruled", "error", "value")


class RowFormat(Protocol):
    """How rows are written, and recognised again."""

    @property
    def header(self) -> bytes: ...

    def spell(self, own_id: Id, result: Result[Any]) -> bytes: ...

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The rows in these lines, without a last one that a kill has torn."""

    def is_for(self, row: bytes, own_id: Id) -> bool: ...

    def failed(self, row: bytes) -> bool: ...


class JsonRows:
    """One JSON object in each line."""

    header = b""

    def spell(self, own_id: Id, result: Result[Any]) -> bytes:
        return _encoded(_json(_fields(own_id, result)) + "\n")

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    def is_for(self, row: bytes, own_id: Id) -> bool:
        return row.startswith(_encoded(f'{{"id": {_json(own_id)},'))

    def failed(self, row: bytes) -> bool:
        return not row.rstrip().endswith(b'"error": null}')


class CsvRows:
    """A column for each of the schema's own keys. The last holds the whole value, exactly, as JSON."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        names = [f"value.{key}" if key in _OWN_COLUMNS else key for key in keys]
        self.header = "\ufeff".encode() + _csv(["id", *names, *_OWN_COLUMNS[1:]])  # the mark is for Excel

    def spell(self, own_id: Id, result: Result[Any]) -> bytes:
        fields = _fields(own_id, result)
        value, confidence, error = fields["value"], fields["confidence"] or {}, fields["error"]
        containers = {pointer.rpartition("/")[0] for pointer in confidence if pointer}
        leaves = (pointer for pointer in confidence if pointer not in containers)
        least_sure = min(leaves, key=confidence.__getitem__, default=None)
        return _csv(
            [
                own_id,
                *(value.get(key) if isinstance(value, dict) else None for key in self._keys),
                confidence.get(least_sure),
                least_sure,
                fields["closure"],
                fields["overruled"] or None,
                error and f"{error['code']}: {error['message']}",
                None if error else value if isinstance(value, int | float) else _json(value),
            ]
        )

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        row, quotes = [], 0
        for line in lines:
            row.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(row)
                row.clear()

    def is_for(self, row: bytes, own_id: Id) -> bool:
        return row.startswith(_csv([own_id, None]).removesuffix(b'""\r\n'))

    def failed(self, row: bytes) -> bool:
        return row.endswith(b',""\r\n')  # it has no value


def _fields(own_id: Id, result: Result[Any]) -> dict[str, Any]:
    dumped, confidence = result.dump(), result.confidence
    return {
        "id": own_id,
        "value": dumped["value"],
        "closure": dumped["closure"],
        "overruled": dumped["overruled"],
        "confidence": confidence and {key: round(each.probability, 4) for key, each in confidence.items()},
        "error": dumped["error"],
    }


def _csv(values: Iterable[Any]) -> bytes:
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return _encoded(line.getvalue())


def _cell(value: Any) -> str | int | float:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value  # or a spreadsheet would run it
    if isinstance(value, bool | dict | list):
        return _json(value)
    return "" if value is None else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid text
