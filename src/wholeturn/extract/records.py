"""Records, which name their own fields, from a table's rows, JSON Lines, JSON and Parquet."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest
from pathlib import Path
from typing import Any

from wholeturn.core.errors import SetupError
from wholeturn.extract.documents import UNDECODED
from wholeturn.extract.headers import split_header
from wholeturn.extract.layout import Row, TableOptions
from wholeturn.extract.totals import records_among

_LIST_NAMES = ("data", "items", "results", "records", "rows", "value", "values", "hits")  # as APIs give them
_PARQUET_ROWS = 1024  # read at once


@dataclass(frozen=True, slots=True)
class Record:
    """An object or a string, with its place in the file, and the reason if it cannot be read."""

    where: str
    value: Any = None
    fault: str | None = None


def read_table(rows: Iterator[Row], options: TableOptions, ragged: bool = False) -> Iterator[Record]:
    """`ragged` is for sheets, whose rows end at their last filled cell. In CSV, that would be a mistake."""
    header, rows = split_header(rows, options)
    names, has_short_rows = _column_names(header.cells, options), False
    for row in records_among(rows, header, options):
        where, fault = f"Line {row.line}", row.fault
        fields = dict(zip_longest(names, row.cells[: len(names)], fillvalue=""))
        beyond = {f"column {at + 1}": cell for at, cell in row.filled.items() if at >= len(names)}
        if not (ragged or fault):
            if beyond:
                fault = "has more cells than the header: a separator in a cell needs quotes"
            elif not has_short_rows and (has_short_rows := any(header.cells[len(row.cells) :])):
                options.note(f"{where} is the first with fewer cells than the header. Its last are empty.")
        yield Record(where, fields | beyond, fault)


def _column_names(header: Sequence[str], options: TableOptions) -> list[str]:
    """A name of its own for each column."""
    if UNDECODED.search("".join(header)):
        raise SetupError("the table's header is in another encoding: name it, as in --encoding cp1252")
    counts = Counter(name.lower() for name in header)
    for name in (*options.columns, options.id_column):
        if counts[name.lower()] > 1 and header.count(name) != 1:
            raise SetupError(f"the table has two columns named {name!r}: rename one")
    if header and (missing := [name for name in options.columns if not counts[name.lower()]]):
        raise SetupError(f"the table has no column {missing[0]!r}. Its header is {header!r:.500}")
    if header and options.header_line is None and not options.known_among(header):
        options.note(f"The header is {header!r:.500}")
    names, seen = [], Counter[str]()
    for number, name in enumerate(header, 1):
        seen[name] += 1
        names.append(
            f"column {number}" if not name else name if seen[name] == 1 else f"{name} ({seen[name]})"
        )
    return names


def read_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            # Files that were joined have a byte-order mark each.
            yield Record(f"Line {number}", _parsed(line.lstrip("\ufeff").strip()))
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
    return _records_in(document, options)


def read_parquet(path: Path) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        # pandas stores its index in a column of this name.
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        batches = file.iter_batches(_PARQUET_ROWS, columns=columns)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            without_nan = {key: None if value != value else value for key, value in row.items()}
            yield Record(f"Row {number}", without_nan)


def as_text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)


def _parsed(text: str) -> Any:
    return json.loads(text, parse_constant=lambda _: None)  # pandas writes NaN for an empty cell


def _records_in(document: Any, options: TableOptions) -> Iterator[Record]:
    """The records of a JSON document, in the shapes that APIs and pandas give them."""
    match document:
        case {"columns": [str(), *_] as header, "data": [list(), *_] as rows}:
            records = (dict(zip(header, row, strict=True)) for row in rows)
            document = list(map(_with_id, document.get("index") or repeat("0"), records))
        case dict() if document:
            document = _list_in(document, options)
    values = document if isinstance(document, list) else [document]
    if values and all(isinstance(each, list) for each in values):
        table = (Row(number, list(map(as_text, cells))) for number, cells in enumerate(values, 1))
        return read_table((row for row in table if row.filled), options, ragged=True)
    return (Record(f"Record {number}", each) for number, each in enumerate(values, 1))


def _list_in(document: dict[str, Any], options: TableOptions) -> list[Any]:
    """An object is a table by columns or by ids, or holds the list of records, or is itself the only one."""
    values, first = list(document.values()), next(iter(document.values()))
    names_columns = options.known_among(document)
    if first and all(isinstance(each, dict) for each in values):
        is_indexed = all(map(str.isdigit, first)) or (names_columns and len(values) > 1)
        if is_indexed and all(each.keys() == first.keys() for each in values):
            return [_with_id(row, {name: column[row] for name, column in document.items()}) for row in first]
        if len(values) > 1 and all(each.keys() & first.keys() for each in values):
            return [
                each if options.id_column in each else {"id": key, **each} for key, each in document.items()
            ]
    is_by_column = all(isinstance(each, list) and each and len(each) == len(first) for each in values)
    if is_by_column and len(values) > 1 and not isinstance(first[0], dict):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if names_columns == options.known:
        return [document]
    lists = dict(_lists_in(document))
    if options.id_column in document:  # as an order does, whose lines have no ids of their own
        lists = {
            path: each
            for path, each in lists.items()
            if isinstance(each[0], dict) and options.id_column in each[0]
        }
    likely = [path for path in lists if path.rpartition("/")[2] in _LIST_NAMES] or list(lists)
    if len(likely) > 1:
        raise SetupError(f"the records may be under any of {likely!r:.200}: save one of these lists alone")
    if likely:
        options.note(f"The records are read from the list under {likely[0]!r}.")
    return lists[likely[0]] if likely else [document]


def _with_id(index: Any, record: dict[str, Any]) -> dict[str, Any]:
    """pandas' index is the id, unless it only counts the rows."""
    return record if str(index).isdigit() and str(index) == str(int(index)) else {"id": index, **record}


def _lists_in(document: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each list that may hold the records, with the keys that lead to it."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from ((f"{key}/{path}", found) for path, found in _lists_in(value))
        elif isinstance(value, list) and value:
            is_named = (
                key in _LIST_NAMES or sum(isinstance(each, str | list) for each in document.values()) == 1
            )
            if is_named or isinstance(value[0], dict | list):
                yield key, value
