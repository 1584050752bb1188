"""CSV as spreadsheets save it. A broken row costs only itself."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

from wholeturn.core.errors import SetupError

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n?')  # Excel's way to name it
_TITLE_LINES = 20  # at most so many may stand above the header


@dataclass(frozen=True, slots=True)
class Row:
    """The cells of a row, with the line at which it starts."""

    line: int
    cells: list[str]
    fault: str | None = None


class _Line(NamedTuple):
    at: int
    text: str
    separator: str
    cells: list[str]


def read_table(
    lines: Iterable[str], known: Collection[str], notes: set[str]
) -> tuple[list[str], Iterator[Row]]:
    """The header and the rows that are not empty. `known` holds likely column names, in lower case."""
    numbered = enumerate(lines, 1)
    top = list(islice((each for each in numbered if each[1].strip()), 1))
    separators = _SEPARATORS
    if top and (named := _SEPARATOR_LINE.fullmatch(top[0][1])):
        top, separators = [], named[1]
    top += islice(numbered, _TITLE_LINES)

    splits = (_Line(at, line, *_split(line, separators)) for at, (_, line) in enumerate(top))
    filled = [line for line in splits if any(line.cells)]
    if not filled:
        return [], iter(())
    at, _, separator, cells = _by_name(filled, known) or _below_titles(filled) or filled[0]
    if at > filled[0].at:
        notes.add(f"Line {top[at][0]} is read as the header, and the text above it is skipped.")
    if len(cells) == 1 and len(separators) > 1:
        # One column has no separator, so a comma is text whether or not the cell is quoted.
        separator = "\x1f"

    rows = _rows(chain(top[at:], numbered), separator)
    header = next(rows)
    if header.fault:
        raise SetupError(f"the header in line {header.line} {header.fault}")
    return [cell.strip() for cell in header.cells], rows


def _by_name(lines: list[_Line], known: Collection[str]) -> _Line | None:
    """The first line that names a known column. Under a line of its own width, `text` may be a value."""
    for number, line in enumerate(lines):
        names = {cell.lower() for cell in line.cells} & set(known)
        in_table = any(
            1 < len(above.cells) == len(line.cells) and above.cells[-1] for above in lines[:number]
        )
        if len(names) >= (min(2, len(known)) if in_table else 1):
            return line
    return None


def _below_titles(lines: list[_Line]) -> _Line | None:
    """The first line of several cells, if it looks like a header and not like prose in a single column."""
    wide = (pair for pair in pairwise(lines) if sum(map(bool, pair[0].cells)) > 1 and not _is_prose(pair[0]))
    header, below = next(wide, (None, None))
    if not (header and below) or len(_leniently(below.text, header.separator)) != len(header.cells):
        return None
    above = [line for line in lines if line.at < header.at]
    is_row = any(cell[:1].isdigit() for cell in header.cells) or any(
        len(line.cells) == len(header.cells) and line.cells[-1] for line in above
    )
    return None if is_row else header


def _is_prose(line: _Line) -> bool:
    return f"{line.separator} " in line.text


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
