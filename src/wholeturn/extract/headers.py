"""Finds a table's header below its titles, and joins a header of several rows into one name a column."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise, repeat, zip_longest
from statistics import median_high

from wholeturn.core.errors import SetupError
from wholeturn.extract.layout import NO_VALUE, Row, TableOptions, ambiguous, has_digit, is_figure

TOP_ROWS = 40  # hold the titles, the header, and enough records to show what each column's values look like

_PERIOD = re.compile(r"(?:[A-Z][a-z]{2,8}[ -])(?:\d\d){1,2}|(?:19|20)\d\d(?:-\d\d)?")  # may head a column
_SENTENCE = re.compile(r"(?s)(?:\S+\s+){2,}\S*[.!]")
_CODE = re.compile(r"(?=\S*(?:\d|@|://))\S+")  # also a mail address or a URL
_UNIT = re.compile(
    r"[(\[].{1,15}[)\]]|(?:in )?(?:[A-Z]{3}|[%$€£¥]|°[CF]|[kcmµ]?[gmlsWVA][23²³]?(?:/\w+)?|kWh|"
    r"h|min|t|ft|in|lbs?|oz|pcs|units?|years?|days?)|[YMDymd]{2,4}[-/.][YMDymd/.-]+"
)
_COLUMN_NAME = re.compile(
    r"(?i)(?:[\w-]+[ _]){0,2}(?:(?:sur|vor|nach)?name|nom|nombre|customer|kunde|client|company|firma|address|"
    r"adresse|street|city|town|ort|stadt|ville|ciudad|country|land|pays|país|e-?mail|phone|title|subject|"
    r"description|beschreibung|comments?|kommentar|commentaire|comentario|notes?|notiz|remarks?|bemerkung|"
    r"message|nachricht|text|string|category|status|response)|"
    r"product|item|type|review|feedback|question|answer|required|optional|e\.g\. .+"
)
_TRAITS = (str.isupper, str.islower, has_digit, lambda cell: len(cell.split()) > 3)
_TELLING_VALUES = 8  # fewer often have a trait in common by chance
_TELLING_LABELS = 24  # among fewer, a record often has a label of its own


def find_header(top: Sequence[Row], options: TableOptions) -> int:
    """The header's index among a table's first rows. In a table that has none, that of the first record."""
    if options.header_line:
        lines = [row.line for row in top]
        if options.header_line not in lines:
            raise SetupError(f"--header-line {options.header_line} is empty, or past the end of the table")
        return lines.index(options.header_line)
    if options.header_line == 0:
        return 0
    return next(
        chain(_by_name(top, options), _after_preamble(top), _below_titles(top), _in_one_column(top)), 0
    )


def split_header(rows: Iterator[Row], options: TableOptions) -> tuple[Row, Iterator[Row]]:
    """The header as one row, and the rows below it. A table that has none gets one without names."""
    rows = _without_skipped(rows, options)
    top = list(islice(rows, TOP_ROWS + (options.header_line or 0)))
    if not top or options.header_line == 0:
        return Row(0, [""] * max((len(row.cells) for row in top), default=0)), chain(top, rows)
    at = find_header(top, options)
    titles, header, below = top[:at], top[at], top[at + 1 :]
    if header.fault:
        raise SetupError(f"the header in line {header.line} {header.fault}")
    names = [cell.strip() for cell in header.cells]
    if not (options.header_line or header.line in options.keep_lines):
        if _may_be_a_record(header, below, options):
            raise SetupError(
                f"line {header.line} may be a record, and not the header: {', '.join(names)!r:.200}. "
                f"Give --header-line 0 if there is no header, or --header-line {header.line} if that is it"
            )
        if titles and _names_groups(titles[-1], header):
            options.note(f"Line {titles[-1].line} is read as a part of the header.")
            names = _joined(titles.pop().cells, names, options)
    if titles and not options.header_line:
        options.note(f"Line {header.line} is read as the header, and the text above it is skipped.")
    while below and below[0].line not in options.keep_lines and _extends(names, below, options):
        options.note(f"Line {below[0].line} is read as a part of the header.")
        names = _joined(names, below.pop(0).cells, options)
    return Row(header.line, names), chain(below, rows)


def _without_skipped(rows: Iterator[Row], options: TableOptions) -> Iterator[Row]:
    """Lines that the user leaves out are counted, so that they do not pass for empty ones."""
    skipped = 0
    for row in rows:
        if row.line in options.skip_lines:
            skipped += row.height
        else:
            yield replace(row, skipped_above=skipped) if skipped else row
            skipped = 0


def _by_name(rows: Sequence[Row], options: TableOptions) -> Iterator[int]:
    """Rows that name a known column. Inside a table, one such word may be a value, so it takes two."""
    for at, row in enumerate(rows):
        full = (each for each in rows[:at] if len({0, *each.filled}) >= len(row.filled) and not each.is_prose)
        needed = 2 if any(map(_may_head, full, repeat(row))) else 1
        if len(options.known_among(row.cells)) >= min(needed, len(options.known)):
            yield at


def _after_preamble(rows: Sequence[Row]) -> Iterator[int]:
    """A row of words above figures, after an empty line and pairs such as "Account", "DE89"."""
    for at, (above, row, below) in enumerate(zip(rows, rows[1:], rows[2:], strict=False), 1):
        if len(above.filled) > 2:
            return
        is_words = len(row.filled) > 2 and not any(map(has_digit, row.cells))
        if is_words and row.stands_apart_from(above) and any(map(is_figure, below.cells)):
            yield at


def _below_titles(rows: Sequence[Row]) -> Iterator[int]:
    """The first row that is more than half as full as most below it, unless that is plainly a record."""
    for at, row in enumerate(rows[:-1]):
        usual = median_high(len(below.filled) for below in rows[at + 1 :])
        is_dated = len(row.filled) < usual and any(map(_is_value, row.filled.values()))
        is_title = row.is_labelled_value or is_dated or (row.is_prose and len(row.cells) < usual)
        if len(row.filled) > max(1, usual / 2) and not is_title:
            if not (row.first[0].isdigit() or any(map(_may_head, rows[:at], repeat(row)))):
                yield at
            return


def _in_one_column(rows: Sequence[Row]) -> Iterator[int]:
    """A short name that an empty line parts from longer titles, and none from its values."""
    if all(len(row.filled) == 1 for row in rows[-2:]):
        apart = [at for at in range(1, len(rows)) if rows[at].stands_apart_from(rows[at - 1])]
        if apart and apart[0] < min(4, len(rows) - 1) and apart[0] + 1 not in apart:
            name = rows[apart[0]].first
            if len(name.split()) < min(3, len(rows[0].first.split())) and not has_digit(name):
                yield apart[0]


def _may_head(above: Row, row: Row) -> bool:
    """Whether `above` is a row of words that reaches as far to the right, and so may be the header."""
    if len(above.filled) < 2 or above.is_labelled_value or any(map(_is_value, above.filled.values())):
        return False
    return max(above.filled) >= max(row.filled, default=0)


def _is_value(cell: str) -> bool:
    return is_figure(cell) and not _PERIOD.fullmatch(cell)


def _may_be_a_record(header: Row, below: Sequence[Row], options: TableOptions) -> bool:
    """Whether one of its cells is of the same kind as all that stand below it, or is one of their labels."""
    if options.known_among(header.cells):
        return False
    below = [row for row in below if row.filled != header.filled]
    for at, name in header.filled.items():
        values = _column(below, at)
        if not values or _PERIOD.fullmatch(name) or name == str(at):  # pandas numbers unnamed columns
            continue
        if is_figure(name):
            alike = all(map(is_figure, values)) and _marks(name) in map(_marks, values)
        elif _CODE.fullmatch(name):
            alike = len({"@" in cell or re.sub(r"\d", "0", cell) for cell in (name, *values)}) == 1
        else:
            is_label = {name} < set(values) and not _COLUMN_NAME.fullmatch(name)
            alike = is_label or all(map(_SENTENCE.fullmatch, (name, *values)))
        if alike:
            return True
    return False


def _marks(figure: str) -> str:
    """Tells a date from a number."""
    return re.sub(r"[^-/:]", "", figure.lstrip("-"))


def _names_groups(above: Row, header: Row) -> bool:
    """Whether the row above the header is no title, and names groups of columns, as "Price" over "net"."""
    if header.stands_apart_from(above) or above.is_labelled_value or set(above.filled) - set(header.filled):
        return False
    edges = [*above.filled, max(header.filled) + 1]
    each_spans = all(end - start > 1 for start, end in pairwise(edges))
    return each_spans and edges[:-1] != [min(header.filled)]


def _extends(names: list[str], rows: Sequence[Row], options: TableOptions) -> bool:
    """Whether the first of these rows holds units or more names. Raises `SetupError` if it only may."""
    row, *below = rows
    above = dict(enumerate(names))
    # A cell that is merged with the one above it repeats that.
    cells = {at: cell for at, cell in row.filled.items() if cell.lower() != above.get(at, "").lower()}
    ids = [at for at, name in above.items() if name.lower() == options.id_column.lower()]
    if row.fault or not (below and cells) or any(has_digit(cells.get(at, "")) for at in ids):
        return False
    if any(map(_is_value, cells.values())):
        return False
    if row.is_bold and len(cells) > 1 and not any(each.is_bold for each in below[:1]):
        return True

    misfits = {at for at, cell in cells.items() if _is_misfit(cell, _column(below, at), at in ids)}
    has_gaps = any(at not in cells and len(_column(below, at)) == len(below) for at in range(len(names)))
    units = {at for at, cell in cells.items() if _UNIT.fullmatch(cell) or cell == "-"}
    # One name above two of these cells leaves the second without a name, or is repeated.
    divides_a_name = any(
        above.get(at - 1)
        and at - 1 in cells
        and above.get(at, "") in ("", above[at - 1])
        and _column(below, at)
        for at in cells
    )
    if has_gaps and (divides_a_name or misfits & units or misfits == set(cells)):
        return True
    if misfits and (divides_a_name or units == set(cells) or len(misfits) == len(cells) > 1):
        return True
    if any(map(is_figure, cells.values())):
        return False
    if (
        divides_a_name
        or _reads_as_names(row, names, below)
        or misfits & units
        or (misfits and len(below) > 1)
    ):
        raise ambiguous(row, "a second header or a row of units")
    return False


def _is_misfit(cell: str, values: Sequence[str], is_id: bool) -> bool:
    """Whether it is a word or a unit, in a column that otherwise holds figures, ids or mail addresses."""
    is_word = not (_CODE.fullmatch(cell) or has_digit(cell) or NO_VALUE.fullmatch(cell))
    if not values or not (is_word or _UNIT.fullmatch(cell)):
        return False
    return all(is_figure(each) or (_CODE.fullmatch(each) and (is_id or "@" in each)) for each in values)


def _reads_as_names(row: Row, names: Sequence[str], below: Sequence[Row]) -> bool:
    """Whether a cell repeats its column's name, or half of them are like names or unlike their columns."""
    signs = 0
    for at, name in enumerate(names):
        if cell := row.filled.get(at):
            values = _column(below, at)
            if _letters(cell) == _letters(name) != "" and cell not in values:
                return True
            is_name = _is_like_a_name(cell, name) and not any(_is_like_a_name(each, name) for each in values)
            signs += is_name or _is_odd(cell, values)
    if len(names) == 1:
        is_name = bool(_COLUMN_NAME.fullmatch(row.first)) and " " not in row.first
        return is_name and not any(map(_COLUMN_NAME.fullmatch, _column(below, 0)))
    return signs >= max(2, len(row.filled) / 2)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _is_like_a_name(cell: str, name: str) -> bool:
    """Whether it is a usual name, "Full name" under "name", or a survey's question under "Q1"."""
    words = cell.lower().split()
    spells_out = (len(words) < 4 and words[-1] == name.lower()) or (cell.endswith("?") and has_digit(name))
    return spells_out or bool(_COLUMN_NAME.fullmatch(cell))


def _is_odd(cell: str, values: Sequence[str]) -> bool:
    """Whether the values below have a trait in common, or all recur, and this one does not."""
    if len(values) < _TELLING_VALUES:
        return False
    counts = Counter(values)
    is_new_label = len(values) >= _TELLING_LABELS and min(counts.values()) > 1 and cell not in counts
    return is_new_label or any(trait(cell) not in map(trait, values) for trait in _TRAITS)


def _column(rows: Sequence[Row], at: int) -> list[str]:
    return [cell for row in rows if not NO_VALUE.fullmatch(cell := row.filled.get(at, ""))]


def _joined(upper: Sequence[str], lower: Sequence[str], options: TableOptions) -> list[str]:
    """Two header rows as one. A name above several columns stands only over the first of them."""
    names, group = [], ""
    for above, below in zip_longest(map(str.strip, upper), map(str.strip, lower), fillvalue=""):
        group = above or (group if below else "")
        if kept := [name for name in (above, below) if name.lower() in {*options.known, "id"}]:
            names.append(kept[0])  # the options find a column by this name
        elif below in ("", "-", above):
            names.append(group)
        else:
            names.append(f"{group} ({below.strip('()[]')})" if _UNIT.fullmatch(below) else f"{group} {below}")
    return [name.strip() for name in names]
