"""Leaves out what people put among and below a table's records: totals, headings, rules and notes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise

from wholeturn.extract.layout import (
    FIGURE_CHARS,
    NO_VALUE,
    NUMBER,
    Row,
    TableOptions,
    ambiguous,
    has_digit,
    is_figure,
)

_FOOTER_ROWS = 40
_LABEL_CHARS = 30  # within which a total's label says so
_LEAST_SUM = 50  # that marks a last row as a total when nothing else does
_TOTAL = re.compile(
    r"(?i)\b(?:grand |sub-? ?|sous-)?(?:total[est]?|totaal|sum|(?:zwischen|gesamt)?summe|gesamt|insgesamt|"
    r"(?:gesamt)?ergebnis|summa|suma|somme|razem|Σ|итого|всего|合计|合計|总计)\b"
)
_AVERAGE = re.compile(r"(?i)(?:average|avg|mean|median|overall|count|mittelwert|durchschnitt|moyenne)[.:]?")
_RULE = re.compile(r"[-=_:+]{4,}")
_NOTE_LABEL = re.compile(r"(?i)(?:sources?|notes?|quelle|total)(?::|\Z)|\(?\d+ (?:rows?|records?)\b")
_NOTE = re.compile(
    rf"{_NOTE_LABEL.pattern}|[#*©`]|(?:sources?|notes?|generated|exported|printed|end of|page \d+)\b"
)


def records_among(rows: Iterator[Row], header: Row, options: TableOptions) -> Iterator[Row]:
    """The rows that are records."""
    return _without_totals(_without_footer(rows, header, options), header, options)


def _without_footer(rows: Iterator[Row], header: Row, options: TableOptions) -> Iterator[Row]:
    """Leave out the last rows, if they are notes. Where a record might be as narrow, it takes two signs."""
    held: list[Row] = []
    previous, narrowest, margin = header, len(header.filled), min(header.filled, default=0)
    is_double_spaced = may_be_note = False
    for row in rows:
        is_lone = row.is_labelled_value or (len(row.filled) == 1 and min(row.filled) <= margin)
        is_narrow = is_lone or (narrowest > 2 and list(row.filled) == [margin, margin + 1])
        may_be_note = is_narrow and not (previous is header or row.fault or row.line in options.keep_lines)
        if held:  # several pairs may be another table
            is_note = len(held) < _FOOTER_ROWS and (is_lone or _NOTE.match(held[0].first))
        else:
            needed = 1 if is_lone and narrowest > 1 else 2
            is_note = may_be_note and sum(_signs_of_a_note(row, previous, is_double_spaced)) >= needed
        if may_be_note and is_note:
            held.append(row)
            continue
        if not (row.is_bold or row.fault or _RULE.match(row.first)):
            narrowest = min(narrowest, len(row.filled))
        yield from (*held, row)
        held.clear()
        previous, is_double_spaced = row, previous is not header and row.stands_apart_from(previous)
    if held:
        options.note(f"From line {held[0].line} on, the text is skipped as a note: {held[0].first!r:.80}")
    elif may_be_note and len(previous.filled) == 1 and _NOTE_LABEL.match(previous.first):
        raise ambiguous(previous, "a note")


def _signs_of_a_note(row: Row, record: Row, is_double_spaced: bool) -> list[bool]:
    """It reads like one, follows an empty line, or has words where the record above has a figure."""
    has_words = " " in row.first or len(row.filled) > 1
    return [
        bool(_NOTE.match(row.first)),
        has_words and row.stands_apart_from(record) and not is_double_spaced,
        has_words and is_figure(record.first) and not is_figure(row.first),
    ]


def _without_totals(rows: Iterator[Row], header: Row, options: TableOptions) -> Iterator[Row]:
    ids = [at for at, name in header.filled.items() if name.lower() == options.id_column.lower()]
    names = [name.lower() for name in header.filled.values()]
    sums, record, total = _Sums(), header, None  # the last record, and a total that has followed it

    def has_id(row: Row) -> bool:
        return any(has_digit(cell := row.filled.get(at, "")) and not _TOTAL.search(cell) for at in ids)

    for row, following in pairwise(chain(rows, [None])):
        assert row
        cells = list(row.filled.values())
        if row.line in options.keep_lines:
            pass
        elif has_id(row):
            if len(cells) < len(record.filled) and any(map(_says_total, cells)) and sums.match(row):
                raise ambiguous(row, "a total")
        elif [cell.lower() for cell in cells] == names or _RULE.fullmatch("".join(cells)):
            options.note("Repeats of the header and lines of dashes are skipped.")
            continue
        elif len(cells) == 1 and row.is_bold and following and len(following.filled) > 1:
            options.note(f"Line {row.line} is read as a heading, and skipped.")
            continue
        else:
            lacks_cells = len(cells) < len(record.filled) or has_id(record)
            # A tax or a count under a total has cells in the same columns as that total.
            adds_to_total = total and lacks_cells and row.filled.keys() == total.filled.keys()
            is_average = has_id(record) and _AVERAGE.fullmatch(row.first)
            if adds_to_total or is_average or _is_total(row, sums, lacks_cells, is_last=following is None):
                options.note(f"Line {row.line} is read as a total, and skipped.")
                sums.start_group()
                total = row
                continue
            if following and _starts_another_table(row, total or record, following):
                raise ambiguous(row, "the header of another table")
        sums.add(row)
        record, total = row, None
        yield row


def _says_total(cell: str) -> bool:
    """Whether it says that alone, unlike the name of a film or a firm."""
    return bool(_TOTAL.fullmatch(cell.strip(" :*")))


def _is_total(row: Row, sums: "_Sums", lacks_cells: bool, is_last: bool) -> bool:
    """A total's label stands before its figures. Raises `SetupError` if only some of the signs are there."""
    words = [cell for cell in row.filled.values() if not (NUMBER.fullmatch(cell) or NO_VALUE.fullmatch(cell))]
    if not (row.fault or any(map(has_digit, row.cells))):
        return False
    if _AVERAGE.fullmatch(row.first) and len(words) == 1 and (is_last or lacks_cells):  # it is also a rating
        raise ambiguous(row, "an average or a count")
    says_total = _says_total(row.first)
    is_labelled = says_total or (len(words) <= 2 and bool(_TOTAL.search(row.first[:_LABEL_CHARS])))
    is_short_end = is_last and lacks_cells
    adds_up = (is_labelled or is_last) and sums.match(row)
    adds_up_several = adds_up and sums.count > 1  # a row that equals the only one above it shows little
    if says_total and (adds_up or is_short_end or (lacks_cells and len(words) == 1)):
        return True
    if is_labelled and (adds_up_several or (adds_up and lacks_cells)):
        return True
    if adds_up_several and (row.is_bold or row.first == "All" or (is_short_end and not words)):
        return True
    # Small numbers often add up by chance, as 10, 20 and 30 do.
    is_no_chance = adds_up and len(words) < 2 < sums.count and sums.match(row, at_least=_LEAST_SUM)
    is_suspect = (says_total and (len(words) == 1 or is_last)) or is_no_chance
    if is_suspect or (is_short_end and (is_labelled or adds_up_several)):
        raise ambiguous(row, "a total")
    return False


def _starts_another_table(row: Row, above: Row, below: Row) -> bool:
    """Whether it follows an empty line, and holds only words where there were figures."""
    if not row.stands_apart_from(above) or below.stands_apart_from(row) or any(map(has_digit, row.cells)):
        return False
    words = [at for at, cell in row.filled.items() if not NO_VALUE.fullmatch(cell)]
    return len(words) > 1 and any(is_figure(above.filled.get(at, "")) for at in words)


class _Sums:
    """The sums of each column, over all records and over those since the last total.

    Each number is added twice: once read with a decimal point, and once with a decimal comma.
    """

    def __init__(self) -> None:
        self._all: dict[tuple[int, str], float] = defaultdict(float)
        self._group = self._all.copy()
        self.count = 0

    def start_group(self) -> None:
        self._group.clear()

    def add(self, row: Row) -> None:
        self.count += 1
        for key, number in _numbers(row):
            self._all[key] += number
            self._group[key] += number

    def match(self, row: Row, at_least: float = 0.02) -> bool:
        return any(
            abs(number) >= at_least and math.isclose(number, sums[key], abs_tol=0.011)
            for key, number in _numbers(row)
            for sums in (self._all, self._group)
        )


def _numbers(row: Row) -> Iterator[tuple[tuple[int, str], float]]:
    """The first column does not count, since it often numbers the rows: 1, 2 and then 3."""
    for at, cell in row.filled.items():
        if at and len(cell) < FIGURE_CHARS and NUMBER.fullmatch(cell):
            sign = -1 if "-" in cell or "(" in cell else 1
            for mark in ".,":
                digits = re.sub(rf"[^0-9{mark}]", "", cell)
                if digits.strip(mark) and digits.count(mark) < 2:
                    yield (at, mark), sign * float(digits.replace(",", "."))
