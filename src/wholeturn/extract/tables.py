"""CSV as spreadsheets save it, as rows. A broken row costs only itself."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, tee

from wholeturn.extract.headers import TOP_ROWS, find_header
from wholeturn.extract.layout import Row, TableOptions

_SEPARATORS = "\t;|,"  # the comma comes last, since text and numbers hold it too
_NO_SEPARATOR = "\x1f"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n?')  # Excel's way to name it
_AS_TEXT = re.compile(r'\A="([^"]*)"\Z')  # how an export makes Excel keep the zeros of 007

_Lines = Iterator[tuple[int, str]]


def read_csv(lines: Iterable[str], options: TableOptions) -> Iterator[Row]:
    numbered: _Lines = enumerate(lines, 1)
    first = list(islice((each for each in numbered if each[1].strip()), 1))
    if first and (named := _SEPARATOR_LINE.fullmatch(first[0][1])):
        return _rows(numbered, named[1])
    numbered, ahead = tee(chain(first, numbered))
    return _rows(numbered, _separator(ahead, options))


def is_table(lines: Iterable[str], options: TableOptions) -> bool:
    """Whether a `.txt` file is a table: its header names a known column, or its rows are all as wide."""
    if len(top := list(islice(read_csv(lines, options), TOP_ROWS))) < 2:
        return False
    at = find_header(top, options)
    header, rows = top[at], top[at + 1 :]
    known = options.known_among(header.cells)
    if len(header.cells) == 1:
        return bool(known) and at == 0
    is_prose = header.is_prose or len(header.filled) < 2
    is_regular = all(len(row.cells) == len(header.cells) for row in rows if not row.fault)
    return bool(rows) and (known == options.known or (is_regular and not is_prose))


def _separator(numbered: _Lines, options: TableOptions) -> str:
    """The one that shows a known column, or else gives the most rows of one width."""
    copies = tee(numbered, len(_SEPARATORS))
    count = TOP_ROWS + (options.header_line or 0)
    tops = {
        each: list(islice(_rows(copy, each), count)) for each, copy in zip(_SEPARATORS, copies, strict=True)
    }

    def fit(separator: str) -> tuple[bool, int]:
        rows = [row.cells for row in tops[separator] if len(row.cells) > 1 and not row.fault]
        return any(map(options.known_among, rows)), max(Counter(map(len, rows)).values(), default=0)

    separator = max(_SEPARATORS, key=fit)
    # One column has no separator, so a comma in it is text whether or not the cell is quoted.
    return _NO_SEPARATOR if tops[separator] and _is_one_column(tops[separator], options) else separator


def _is_one_column(top: Sequence[Row], options: TableOptions) -> bool:
    """A row of one cell above wider ones is a title, or else the header of texts that hold commas."""
    header, *below = top[find_header(top, options) :]
    width, mostly_one = len(header.cells), sum(len(row.cells) == 1 for row in below) > len(below) / 2
    if width == 1 or len(top[0].cells) > 1 or options.known_among(header.cells) or options.header_line:
        return width == 1 or (header.is_prose and mostly_one)
    is_regular = all(len(row.cells) == width for row in below[: 3 if header.is_prose else 1])
    return not is_regular or (header.is_prose and width == 2)


def _rows(numbered: _Lines, separator: str) -> Iterator[Row]:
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
            cells, fault = next(reader, None), None
        except csv.Error as error:
            # A quote that is never closed has swallowed the lines after it, which may be good rows.
            again.extendleft(reversed(taken[1:]))
            cells, fault = taken[0][1].split(separator), f"is not valid CSV, often for a stray quote: {error}"
            if separator == "\t" and taken[0][1].count('"') % 2 == 0:
                fault = None  # Google Sheets quotes no cell of a .tsv, so a text may begin with a quote
            else:
                cells = [cell.strip().strip('"') for cell in cells]
        if cells is None:
            return
        if fault or any(map(str.strip, cells)):
            cells = [_AS_TEXT.sub(r"\1", cell) if cell.startswith("=") else cell for cell in cells]
            yield Row(taken[0][0], cells, fault, is_prose=f"{separator} " in taken[0][1])
