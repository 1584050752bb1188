"""JSON Lines, JSON and Parquet, whose records name their own fields."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wholeturn.core.errors import SetupError
from wholeturn.extract.layout import TableOptions

_PARQUET_ROWS = 1024  # read at once


@dataclass(frozen=True, slots=True)
class Record:
    """An object or a string, with its place in the file, or else the reason why it cannot be read."""

    where: str
    value: Any = None
    fault: str | None = None


def read_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield Record(
                f"Line {number}", _parsed(line.lstrip("\ufeff").strip())
            )  # joined files have a mark each
        except (ValueError, RecursionError) as error:
            reason = "it is too deep or too long"
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            yield Record(f"Line {number}", fault=f"is not valid JSON: {reason}")


def read_json(text: str, options: TableOptions) -> Iterator[Record]:
    try:
        document = _parsed(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or error.lineno != 2 + text[: -len(text.lstrip())].count("\n"):
            line = text.split("\n")[error.lineno - 1][max(error.colno - 20, 0) : error.colno + 20]
            raise ValueError(f"it is not valid JSON: {error}, near {line.strip()!r}") from error
        return read_json_lines(text.split("\n"))
    return (Record(f"Record {number}", each) for number, each in enumerate(_listed(document, options), 1))


def read_parquet(path: Path) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        columns = [
            name for name in file.schema_arrow.names if not name.startswith("__index_level_")
        ]  # pandas'
        rows = (
            row for batch in file.iter_batches(_PARQUET_ROWS, columns=columns) for row in batch.to_pylist()
        )
        for number, row in enumerate(rows, 1):
            yield Record(
                f"Row {number}", {key: None if value != value else value for key, value in row.items()}
            )


def _parsed(text: str) -> Any:
    return json.loads(text, parse_constant=lambda _: None)  # pandas writes NaN for an empty cell


def _listed(document: Any, options: TableOptions) -> Iterable[Any]:
    """The records of a document, in the shapes that APIs and pandas give them."""
    match document:
        case [[str(), *_] as header, *rows] if _are_rows_of(header, rows):
            return (dict(zip(header, row, strict=True)) for row in rows)
        case {"columns": [str(), *_] as header, "data": list(rows)} if _are_rows_of(header, rows):
            return (dict(zip(header, row, strict=True)) for row in rows)
        case list():
            return document
        case dict() if document:
            return _in_object(document, options)
    return [document]


def _in_object(document: dict[str, Any], options: TableOptions) -> Iterable[Any]:
    values, first = list(document.values()), next(iter(document.values()))
    if all(isinstance(each, dict) for each in values) and first:
        if all(each.keys() == first.keys() for each in values) and all(map(str.isdigit, first)):  # by column
            return ({name: column[row] for name, column in document.items()} for row in first)
        if len(values) > 1 and all(each.keys() & first.keys() for each in values):  # by id
            return (
                each if options.id_column in each else {"id": key, **each} for key, each in document.items()
            )
    if len(values) > 1 and _are_rows_of(first, values) and not isinstance(first[0], dict):  # by column
        return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    if {key.lower() for key in document} >= set(options.known):
        return [document]
    lists = [key for key, each in document.items() if isinstance(each, list) and each]
    lists = [key for key in lists if len(values) == 1 or isinstance(document[key][0], dict)]
    if len(lists) > 1:
        raise SetupError(
            f"the records may be those under any of {lists!r:.200}: save one of these lists alone"
        )
    if lists:
        options.note(f"The records are read from the list under {lists[0]!r}.")
        return _listed(document[lists[0]], options)
    return _listed(first, options) if len(values) == 1 and isinstance(first, dict) else [document]


def _are_rows_of(header: Any, rows: list[Any]) -> bool:
    if not (isinstance(header, list) and header):
        return False
    return all(isinstance(row, list) and len(row) == len(header) for row in rows)
