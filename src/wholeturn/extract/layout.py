"""Tells a table's records from what people put around them: titles, more header rows, totals and notes.

A row that may be either is never guessed at. The run stops, and names it.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, zip_longest

from wholeturn.core.errors import SetupError

TITLE_LINES = 20  # at most so many may stand above the header
_SAMPLE_ROWS = 20  # show what a column's values look like
_FOOTER_ROWS = 8
_LABEL_CHARS = 30  # within which a total's label says so

_NUMBER = re.compile(r"(?:[A-Z]{3} |[^\w\s(-]{1,2} ?)?[-+(]?[^\w\s]?\d[\d.,'\s]*\)? ?(?:[A-Z]{3}|[^\w\s])?")
_FIGURE = re.compile(r"[^\w\s]{0,2} ?\d[\d\W T]*")  # a number, a date or a time
_YEAR_OR_MONTH = re.compile(r"(?:19|20)\d\d(?:-\d\d)?")
_SENTENCE = re.compile(r"(?s)(?:\S+\s+){2,}\S*[.!]")
_NO_VALUE = re.compile(r"(?i)\W*|#?n/?a|nan|null|none|unknown|tbd|pending|missing")
_UNIT = re.compile(
    r"[(\[].{1,15}[)\]]|(?:in )?(?:[A-Z]{3}|[%$€£¥]|°[CF]|[kcmµ]?[gmlsWVA][23²³]?(?:/\w+)?|kWh|"
    r"h|min|t|ft|in|lbs?|oz|pcs|units?|years?|days?)|[YMDymd]{2,4}[-/.][YMDymd/.-]+"
)
_TOTAL = re.compile(
    r"(?i)\b(?:grand |sub-? ?|sous-)?(?:total[es]?|totaal|sum|summe|zwischensumme|gesamt(?:summe)?|summa|"
    r"suma|somme|overall|average|mean|Σ|итого|всего|合计|合計|总计)\b"
)
_RULE = re.compile(r"[-=_:+]{4,}")
_NOTE = re.compile(r"(?i)[#*©]|(?:sources?|notes?|generated|exported|printed|end of)\b")


@dataclass(frozen=True, slots=True)
class Row:
    """The cells of a row, with the number of the line at which it starts."""

    line: int
    cells: list[str]
    fault: str | None = None


@dataclass(frozen=True, slots=True)
class TableOptions:
    """What the user has said about a table. Lines are counted from 1, as in a spreadsheet."""

    known: Collection[str] = ("id", "text")  # likely names of columns, in lower case
    id_column: str = "id"
    header_line: int | None = None  # 0: the table has none
    skip_lines: Collection[int] = ()
    keep_lines: Collection[int] = ()
    notes: dict[str, None] = field(default_factory=dict)  # what was assumed while reading, in order

    def note(self, text: str) -> None:
        self.notes[text] = None


def find_header(top: Sequence[Row], options: TableOptions, prose: Collection[int] = ()) -> Row:
    """The header among a table's first rows. `prose` holds lines that read like sentences."""
    if options.header_line:
        if not (chosen := [row for row in top if row.line == options.header_line]):
            raise SetupError(f"--header-line {options.header_line} is empty, or past the end of the table")
        return chosen[0]
    if options.header_line == 0:
        return top[0]  # `records` reads it as a record
    header = _by_name(top, options.known) or _below_titles(top, prose) or top[0]
    if header is not top[0]:
        options.note(f"Line {header.line} is read as the header, and the text above it is skipped.")
    return header


def _by_name(rows: Sequence[Row], known: Collection[str]) -> Row | None:
    """The first row that names a known column. Under a row of its own width, `text` may be a value."""
    for number, row in enumerate(rows):
        names = {cell.lower() for cell in row.cells} & set(known)
        in_table = any(1 < len(above.cells) == len(row.cells) and above.cells[-1] for above in rows[:number])
        if len(names) >= (min(2, len(known)) if in_table else 1):
            return row
    return None


def _below_titles(rows: Sequence[Row], prose: Collection[int]) -> Row | None:
    """The first row of several cells, if it looks like a header and not like prose in a single column."""
    for number, (header, below) in enumerate(pairwise(rows)):
        filled, width = len(_filled(header)), len(header.cells)
        is_label = filled == 2 < len(_filled(below)) and header.cells[0].endswith(":")  # "Date:", "1 May"
        if filled < 2 or header.line in prose or (is_label or 2 * filled <= _widest(rows[number + 1 :])):
            continue
        is_record = any(cell[:1].isdigit() for cell in header.cells[:1]) or any(
            len(above.cells) == width and above.cells[-1] for above in rows[:number]
        )
        return None if is_record or len(below.cells) != width else header
    return None


def _widest(rows: Sequence[Row]) -> int:
    """The number of filled cells that most of these rows reach."""
    return sorted(len(_filled(row)) for row in rows)[len(rows) // 2]


def records(header: Row, rows: Iterator[Row], options: TableOptions) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns, and the rows that are records."""
    names, rows = header.cells, (row for row in rows if row.line not in options.skip_lines)
    top = list(islice(rows, _SAMPLE_ROWS))
    if options.header_line == 0:
        names, top = [""] * len(names), [header, *top]
        header = Row(0, names)
    elif not (options.header_line or header.line in options.keep_lines) and _may_be_a_record(
        header, top, options
    ):
        raise SetupError(
            f"line {header.line} may be a record, and not the header: {', '.join(_filled(header))!r:.200}. "
            f"Give --header-line 0 if there is no header, or --header-line {header.line} if that is it"
        )
    while (
        header.line and top and top[0].line not in options.keep_lines and _extends_header(names, top, options)
    ):
        options.note(f"Line {top[0].line} is read as a part of the header.")
        names = _joined(names, top.pop(0).cells)
    rows = _without_footer(chain(top, rows), len(names), options)
    return names, _without_totals(header, rows, options)


def _may_be_a_record(header: Row, below: Sequence[Row], options: TableOptions) -> bool:
    """Whether it holds a figure above figures, or a sentence above sentences. Years do head columns."""
    if {cell.lower() for cell in header.cells} & set(options.known):
        return False
    for at, name in enumerate(header.cells):
        values = [value for row in below for cell in row.cells[at : at + 1] if (value := cell.strip())]
        if values and _is_figure(name) and not _YEAR_OR_MONTH.fullmatch(name) and name != str(at):
            alike = all(map(_is_figure, values)) and any(_shape(value) == _shape(name) for value in values)
        else:
            alike = bool(values) and all(map(_SENTENCE.fullmatch, (name, *values)))
        if alike:
            return True
    return False


def _shape(figure: str) -> str:
    """Tells a date from a number."""
    return re.sub(r"[^-/:]", "", figure.lstrip("-"))


def _extends_header(names: list[str], top: Sequence[Row], options: TableOptions) -> bool:
    """Whether the first row under the header holds units or more names, where the others hold figures."""
    first, *below = top
    # A cell that is merged with the one above it repeats that.
    cells = [
        "" if cell.strip() == name else cell.strip() for cell, name in zip(first.cells, names, strict=False)
    ]
    if first.fault or not below or not any(cells) or any(map(_FIGURE.fullmatch, cells)):
        return False
    misfits, lacks_value, lacks_name = [], False, False
    for at, (name, cell) in enumerate(zip(names, cells, strict=False)):
        values = [row.cells[at].strip() for row in below if at < len(row.cells)]
        filled = [value for value in values if not _NO_VALUE.fullmatch(value)]
        is_id = name.lower() == options.id_column.lower()
        if is_id and _has_digit(cell):
            return False
        figures = bool(filled) and all(_has_digit(each) if is_id else _is_figure(each) for each in filled)
        if figures and not _has_digit(cell) and (_UNIT.fullmatch(cell) or not _NO_VALUE.fullmatch(cell)):
            misfits.append(cell)
        lacks_value |= not cell and len(filled) == len(below) and (is_id or figures)
        lacks_name |= bool(cell and not name and at and names[at - 1])
    units = [cell for cell in cells if cell and (_UNIT.fullmatch(cell) or cell == "-")]
    if set(misfits) & set(units) and (lacks_value or len(units) == len(list(filter(None, cells)))):
        return True
    if lacks_name and (lacks_value or misfits):
        return True
    if misfits and (len(below) > 1 or set(misfits) & set(units)):
        raise _ambiguous(first, "a second header or a row of units")
    return False


def _joined(upper: list[str], lower: list[str]) -> list[str]:
    """Two header rows as one. A name above several columns stands only over the first of them."""
    names, group = [], ""
    for above, below in zip_longest(upper, map(str.strip, lower), fillvalue=""):
        group = above or (group if below else "")
        if _UNIT.fullmatch(below):
            below = f"({below.strip('()[]')})"
        names.append(group if below in ("", "-", above) else f"{group} {below}".strip())
    return names


def _without_footer(rows: Iterator[Row], width: int, options: TableOptions) -> Iterator[Row]:
    """Leave out the last rows, if each has text in its first cell alone and they stand apart as notes."""
    held: deque[Row] = deque()
    last_line, always_wide = 0, width > 1
    for row in rows:
        lone = always_wide and len(_filled(row)) == 1 and row.cells[0].strip() and not row.fault
        apart = last_line and row.line > last_line + 1 and " " in row.cells[0].strip()
        if lone and (held or apart or _NOTE.match(row.cells[0])) and row.line not in options.keep_lines:
            held.append(row)
            if len(held) > _FOOTER_ROWS:
                yield held.popleft()
            continue
        always_wide = always_wide and not lone
        yield from (*held, row)
        held.clear()
        last_line = row.line + sum(cell.count("\n") for cell in row.cells)
    if held:
        options.note(
            f"From line {held[0].line} on, the text is read as a note and skipped: {held[0].cells[0]!r:.80}"
        )


def _without_totals(header: Row, rows: Iterator[Row], options: TableOptions) -> Iterator[Row]:
    """Leave out dashes, repeated headers, and rows that add up all above or all since the last total."""
    ids = [at for at, name in enumerate(header.cells) if name.lower() == options.id_column.lower()]
    names = [name.lower() for name in _filled(header)]
    whole, part, previous = _Sums(), _Sums(), None
    for row, following in pairwise(chain(rows, [None])):
        assert row
        own_ids = (cell for at in ids for cell in row.cells[at : at + 1])
        has_id = any(_has_digit(cell) and not _TOTAL.search(cell) for cell in own_ids)
        if not (has_id or row.line in options.keep_lines or len(header.cells) == 1):
            if [cell.lower() for cell in _filled(row)] == names or _RULE.fullmatch("".join(_filled(row))):
                options.note("Repeats of the header and lines of dashes are skipped.")
                continue
            adds_up = whole.match(row) or part.match(row)
            if _is_total(row, previous, adds_up, whole.count, is_last=following is None):
                options.note(f"Line {row.line} is read as a total, and skipped.")
                part = _Sums()
                continue
            if previous and following and _starts_another_table(row, previous):
                raise _ambiguous(row, "the header of another table")
        whole.add(row)
        part.add(row)
        previous = row
        yield row


def _is_total(row: Row, previous: Row | None, adds_up: bool, rows_above: int, is_last: bool) -> bool:
    """A total's label stands before its figures. Raises `SetupError` if only some of the signs are there."""
    filled = _filled(row)
    words = [cell for cell in filled if not (_NUMBER.fullmatch(cell) or _NO_VALUE.fullmatch(cell))]
    label = filled[0] if filled else ""
    is_plain = bool(_TOTAL.fullmatch(label.strip(" :*")))  # unlike the name of a film or a firm
    is_labelled = is_plain or (len(words) <= 2 and bool(_TOTAL.search(label[:_LABEL_CHARS])))
    is_sparse_end = is_last and previous is not None and len(filled) < len(_filled(previous))
    sums_several = adds_up and rows_above > 1  # a row that equals the only one above it shows nothing
    if (is_plain and adds_up) or (sums_several and (is_labelled or (is_sparse_end and not words))):
        return True
    if (is_plain and (len(words) == 1 or is_last)) or (is_sparse_end and (is_labelled or sums_several)):
        raise _ambiguous(row, "a total")
    return False


def _starts_another_table(row: Row, previous: Row) -> bool:
    """Whether it follows an empty line, has another width, and holds only words where there were figures."""
    gap = row.line > previous.line + 1 + sum(cell.count("\n") for cell in previous.cells)
    if not gap or len(_filled(row)) in (1, len(_filled(previous))) or any(map(_has_digit, row.cells)):
        return False
    pairs = zip(previous.cells, row.cells, strict=False)
    return any(_is_figure(above.strip()) and not _NO_VALUE.fullmatch(cell) for above, cell in pairs)


class _Sums:
    """The sum of each column's numbers, read both with a decimal point and with a decimal comma."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str], float] = defaultdict(float)
        self.count = 0

    def add(self, row: Row) -> None:
        self.count += 1
        for key, number in _numbers(row):
            self._sums[key] += number

    def match(self, row: Row) -> bool:
        """The first column does not count, since it often numbers the rows: 1, 2 and then 3."""
        numbers = ((key, number) for key, number in _numbers(row) if number and key[0])
        return any(math.isclose(number, self._sums[key], abs_tol=0.011) for key, number in numbers)


def _numbers(row: Row) -> Iterator[tuple[tuple[int, str], float]]:
    for at, cell in enumerate(row.cells):
        if len(cell) < 40 and _NUMBER.fullmatch(cell.strip()):
            for mark in ".,":
                digits = re.sub(rf"[^0-9{mark}]", "", cell)
                if digits.strip(mark) and digits.count(mark) < 2:
                    yield (
                        (at, mark),
                        float(digits.replace(",", ".")) * (-1 if "-" in cell or "(" in cell else 1),
                    )


def _is_figure(cell: str) -> bool:
    return len(cell) < 40 and bool(_FIGURE.fullmatch(cell) or _NUMBER.fullmatch(cell))


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _filled(row: Row) -> list[str]:
    return list(filter(None, map(str.strip, row.cells)))


def _ambiguous(row: Row, what: str) -> SetupError:
    return SetupError(
        f"line {row.line} may be {what}, and not a record: {', '.join(_filled(row))!r:.200}. "
        f"Give --skip-line {row.line} to leave it out, or --keep-line {row.line} to read it"
    )
