"""How a result is spelled as a row of JSON Lines, of CSV or of a workbook."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from wholeturn.core.errors import WholeturnError
from wholeturn.extract.inputs import Id
from wholeturn.library import Result

# Some line readers also split at these.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_CELL_CHARS = 32_767  # Excel's limits
_EXACT_DIGITS = 15
# These follow the id and the schema's own keys.
COLUMNS = (
    *("unsupported", "sources", "confidence", "least_sure"),
    *("closure", "overruled", "corrections", "error", "value"),
)


class TooLongForCell(WholeturnError):
    """A value cannot be written to a workbook."""

    code = "too_long_for_a_cell"


@dataclass(frozen=True, slots=True)
class Place:
    """Where a value stands in its input."""

    section: str | None  # a column, a page, or a part of a mail
    start: int  # in characters of that section's text
    end: int
    context: str  # the passage in square brackets, with the words around it


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one input."""

    id: Id
    result: Result[Any]
    sources: Mapping[str, Place | None] = field(default_factory=dict)  # by JSON Pointer


class RowFormat(Protocol):
    """How rows are written."""

    @property
    def header(self) -> bytes: ...

    def spell(self, outcome: Outcome) -> bytes: ...


class LineFormat(RowFormat, Protocol):
    """A format whose rows can be told apart in its file."""

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The rows in these lines, without a last one that a kill has torn."""


class JsonRows:
    """One JSON object in each line."""

    header = b""

    def spell(self, outcome: Outcome) -> bytes:
        return _encoded(_json(_fields(outcome)) + "\n")

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))


class _TableRows:
    """A column for each of the schema's own keys. The last holds the whole value, exactly, as JSON."""

    def __init__(self, keys: Sequence[str], columns: Sequence[str] = COLUMNS) -> None:
        self._keys = keys
        self._columns = columns
        self._names = ["id", *(f"value.{key}" if key in ("id", *columns) else key for key in keys), *columns]

    def _cells(self, outcome: Outcome) -> list[Any]:
        fields = _fields(outcome)
        value, confidence, error = fields["value"], fields["confidence"] or {}, fields["error"]
        containers = {pointer.rpartition("/")[0] for pointer in confidence if pointer}
        leaves = (pointer for pointer in confidence if pointer not in containers)
        least_sure = min(leaves, key=confidence.__getitem__, default=None)
        places = [(pointer or "value", place) for pointer, place in outcome.sources.items()]
        own = fields | {
            "unsupported": ", ".join(pointer for pointer, place in places if not place),
            "sources": "\n".join(_source_line(pointer, place) for pointer, place in places if place),
            "confidence": confidence.get(least_sure),
            "least_sure": least_sure,
            "error": error and f"{error['code']}: {error['message']}",
            "value": None if error else value if type(value) in (int, float) else _json(value),
        }
        return [
            outcome.id,
            *(value.get(key) if isinstance(value, dict) else None for key in self._keys),
            *(None if own[name] in ("", []) else own[name] for name in self._columns),
        ]


class CsvRows(_TableRows):
    """CSV that a spreadsheet opens as UTF-8, and in which it finds no formula."""

    @property
    def header(self) -> bytes:
        return "\ufeff".encode() + _csv(self._names)

    def spell(self, outcome: Outcome) -> bytes:
        return _csv(self._cells(outcome))

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        row, quotes = [], 0
        for line in lines:
            row.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(row)
                row.clear()


class SheetRows(_TableRows):
    """The cells of a workbook's row, as a JSON array. Raises `TooLongForCell` rather than cut a value."""

    @property
    def header(self) -> bytes:
        return json.dumps(self._names).encode()

    def spell(self, outcome: Outcome) -> bytes:
        cells = list(map(_sheet_cell, self._cells(outcome)))
        for at, cell in enumerate(cells):
            if isinstance(cell, str) and len(cell.encode("utf-16-le")) > 2 * _CELL_CHARS:
                if 0 < at <= len(self._keys) or (self._names[at] == "value" and not self._keys):
                    raise TooLongForCell(
                        f"{self._names[at]} has over {_CELL_CHARS:,} characters: write a .jsonl or .csv file"
                    )
                cells[at] = f"{cell[: _CELL_CHARS // 4]} … (too long for a cell)"
        return json.dumps(cells).encode()


def _fields(outcome: Outcome) -> dict[str, Any]:
    result = outcome.result
    dumped, confidence = result.dump(), None if result.error else result.confidence
    sources = {
        pointer: place
        and {"in": place.section, "start": place.start, "end": place.end, "context": place.context}
        for pointer, place in outcome.sources.items()
    }
    return {
        "id": outcome.id,
        "value": dumped["value"],
        "closure": dumped["closure"],
        "overruled": dumped["overruled"],
        "corrections": dumped["corrections"],
        "confidence": confidence and {key: round(each.probability, 4) for key, each in confidence.items()},
        "sources": None if result.error else sources,
        "error": dumped["error"],
    }


def _source_line(pointer: str, place: Place) -> str:
    return f"{pointer}{f' ({place.section})' if place.section else ''}: {place.context}"


def _csv(values: Iterable[Any]) -> bytes:
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_csv_cell, values))
    return _encoded(line.getvalue())


def _csv_cell(value: Any) -> str | int | float:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value  # or a spreadsheet would run it
    if isinstance(value, bool | dict | list):
        return _json(value)
    return "" if value is None else value


def _sheet_cell(value: Any) -> str | int | float | None:
    """A number with more digits than a spreadsheet keeps, as a long id has, becomes text."""
    if isinstance(value, dict | list) or (isinstance(value, int) and abs(value) >= 10**_EXACT_DIGITS):
        value = _json(value)
    return _encoded(value).decode() if isinstance(value, str) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid text
