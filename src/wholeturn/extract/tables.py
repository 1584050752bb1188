"""CSV as spreadsheets save it, as a header and rows. A broken row costs only itself."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from wholeturn.core.errors import SetupError
from wholeturn.extract.layout import TITLE_LINES, Row, TableOptions, find_header

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n?')  # Excel's way to name it


def read_csv(lines: Iterable[str], options: TableOptions) -> Iterator[Row]:
    """The header, and then the rows that are not empty."""
    numbered = enumerate(lines, 1)
    top = list(islice((each for each in numbered if each[1].strip()), 1))
    separators = _SEPARATORS
    if top and (named := _SEPARATOR_LINE.fullmatch(top[0][1])):
        top, separators = [], named[1]
    top += islice(numbered, TITLE_LINES + (options.header_line or 0))

    splits = {number: _split(line, separators) for number, line in top}
    if not (filled := [Row(number, cells) for number, (_, cells) in splits.items() if any(cells)]):
        return
    prose = {number for number, line in top if f"{splits[number][0]} " in line}
    start = find_header(filled, options, prose).line
    separator, cells = splits[start]
    if len(cells) == 1 and len(separators) > 1:
        # One column has no separator, so a comma is text whether or not the cell is quoted.
        separator = "\x1f"

    rows = _rows(chain((each for each in top if each[0] >= start), numbered), separator)
    header = next(rows)
    if header.fault:
        raise SetupError(f"the header in line {header.line} {header.fault}")
    yield Row(header.line, [cell.strip() for cell in header.cells])
    yield from rows


def is_table(lines: Iterable[str], options: TableOptions) -> bool:
    """Whether a `.txt` file is a table: its header names a known column, or its rows are all as wide."""
    lines = list(islice(lines, 2 * TITLE_LINES))
    try:
        header, *rows = read_csv(lines, TableOptions(options.known))
    except (SetupError, ValueError):
        return False
    names = {cell.lower() for cell in header.cells}
    if len(names) == 1:
        return names <= set(options.known) and not "".join(lines[: header.line - 1]).strip()
    is_prose = re.search("[,;] ", lines[header.line - 1]) or len(names - {""}) < 2
    regular = all(len(row.cells) == len(header.cells) for row in rows if not row.fault)
    return bool(rows) and (names >= set(options.known) or (regular and not is_prose))


def _split(line: str, separators: str) -> tuple[str, list[str]]:
    """By the separator that gives the most cells."""
    ways = ((separator, _leniently(line, separator)) for separator in separators)
    return max(ways, key=lambda way: len(way[1]))


def _leniently(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _rows(numbered: Iterator[tuple[int, str]], separator: str) -> Iterator[Row]:
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def next_line() -> str | None:
        if line := again.popleft() if again else next(numbered, None):
            taken.append(line)
        return line[1] if line else None

    while True:
        taken.clear()
        reader = csv.reader(iter(next_line, None), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # A quote that is never closed has swallowed the lines after it, which may be good rows.
            again.extendleft(reversed(taken[1:]))
            number, line = taken[0]
            yield Row(
                number, _leniently(line, separator), f"is not valid CSV, often for a stray quote: {error}"
            )
            continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield Row(taken[0][0], cells)
