"""An Excel workbook as rows of text, with each cell as the sheet shows it."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from io import BytesIO
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from wholeturn.core.errors import SetupError
from wholeturn.core.limits import MIB
from wholeturn.extract.headers import TOP_ROWS
from wholeturn.extract.layout import Row, TableOptions

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
# A quoted text, an escaped character, a currency, something that shows nothing, or a single character.
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*]|\[[^]]*]|[_*].|(.)')
_EAST_ASIAN_DATES = {*range(27, 32), 36, *range(50, 59)}
_READ_WHOLE = ("sharedStrings.xml", "styles.xml", "workbook.xml")
_MAX_HELD_BYTES = 512 * MIB
_NO_VALUE = "has a formula whose value was never saved: recalculate and save the file in a spreadsheet"


def read_sheet(path: Path, name: str | None, options: TableOptions) -> Iterator[Row]:
    """The rows of the sheet that holds the table."""
    with closing(_open(path, data_only=True)) as workbook:
        yield from _rows(path, _chosen(path, workbook, name, options))


def workbook_text(data: bytes) -> str:
    """Every visible sheet, for a workbook that is one document among others."""
    lines = []
    with closing(_open(data, data_only=True)) as workbook:
        for sheet in _visible(workbook):
            lines.append(f"Sheet: {sheet.title}")
            for row in _rows(data, sheet):
                if row.fault:
                    raise ValueError(f"row {row.line} {row.fault}")
                lines.append(" | ".join(row.cells))
    return "\n".join(lines)


def _open(source: Path | bytes, data_only: bool) -> Any:
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it does not read
    file = source if isinstance(source, Path) else BytesIO(source)
    with ZipFile(file) as archive:  # only the sheets are read piece by piece
        held = sum(part.file_size for part in archive.infolist() if part.filename.endswith(_READ_WHOLE))
    if held > _MAX_HELD_BYTES:
        raise ValueError(f"its texts unpack to over {_MAX_HELD_BYTES // MIB} MiB: save it as CSV")
    return load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _visible(workbook: Any) -> list[Any]:
    return [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def _chosen(path: Path, workbook: Any, name: str | None, options: TableOptions) -> Any:
    """The sheet that was named, or the only one that is likely to be the table."""
    if name:
        if name not in workbook.sheetnames:
            raise SetupError(f"{path} has no sheet {name!r}. It has {workbook.sheetnames!r:.500}")
        return workbook[name]

    def likelihood(sheet: Any) -> tuple[bool, bool, bool]:
        sheet.reset_dimensions()
        top = islice(sheet.iter_rows(values_only=True), TOP_ROWS)
        rows = [cells for row in top if (cells := [str(cell) for cell in row if cell is not None])]
        return any(map(options.known_among, rows[:-1])), sum(len(row) > 1 for row in rows) > 1, bool(rows)

    scores = {sheet.title: likelihood(sheet) for sheet in _visible(workbook)}
    first, *others = [title for title, score in scores.items() if score == max(scores.values())]
    if others and any(scores[first]):
        raise SetupError(f"{path} has several tables: choose among {[first, *others]!r:.500} with --sheet")
    if unread := [title for title, score in scores.items() if any(score) and title != first]:
        options.note(f"The sheet {first!r} is read, and not {unread!r:.200}. Choose another with --sheet.")
    return workbook[first]


def _rows(source: Path | bytes, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs write wrong ones, which would hide rows
    merged, carried = _merged_downwards(sheet), dict[int, tuple[int, str]]()
    unsaved = (None, 0) if _asks_to_be_computed(sheet.parent._archive) else (None,)
    with ExitStack() as stack:
        formulas: Iterator[tuple[int, Any]] | None = None
        for line, row in enumerate(sheet.iter_rows(), 1):
            cells, fault = [_text(cell) for cell in row], None
            # Only a second reading, with formulas, tells an empty cell from one that was never computed.
            if blank := [at for at, cell in enumerate(row) if _may_be_formula(cell, unsaved)]:
                if formulas is None:
                    written = stack.enter_context(closing(_open(source, data_only=False)))[sheet.title]
                    written.reset_dimensions()
                    formulas = enumerate(written.iter_rows(values_only=True), 1)
                same = next(values for number, values in formulas if number == line)
                for at in blank:
                    if same[at] != row[at].value:
                        cells[at], fault = "", _NO_VALUE

            carried = {at: (last, text) for at, (last, text) in carried.items() if line <= last}
            carried |= {at: (last, cells[at]) for at, last in merged.get(line, ()) if at < len(cells)}
            if any(cells) or fault:
                for at, (_, text) in carried.items():
                    cells += [""] * (at + 1 - len(cells))
                    cells[at] = text
                while cells and not cells[-1]:
                    cells.pop()
                yield Row(line, cells, fault, all(_is_bold(cell) for cell in row if cell.value is not None))


def _text(cell: Any) -> str:
    if cell.data_type != "n" or cell.value is None:
        return shown(cell.value, cell.number_format or "General")
    # Of Excel's built-in formats, openpyxl 3.1 lacks the East Asian dates, and garbles "Accounting".
    if cell.style_array.numFmtId in _EAST_ASIAN_DATES:
        return shown(from_excel(cell.value, cell.parent.parent.epoch), "y-m-d")
    return shown(cell.value, cell.number_format.replace("_)_(", "_);_("))


def _asks_to_be_computed(archive: ZipFile) -> bool:
    """XlsxWriter does, and saves 0 as the value of each formula."""
    parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
    return any(b'fullCalcOnLoad="1"' in part for part in parts)


def _may_be_formula(cell: Any, unsaved: tuple[int | None, ...]) -> bool:
    return cell is not EMPTY_CELL and cell.value in unsaved and cell.data_type == "n"


def _is_bold(cell: Any) -> bool:
    return bool(cell.has_style and cell.font.b)


def _merged_downwards(sheet: Any) -> dict[int, set[tuple[int, int]]]:
    """By first row, the column and last row of each merged cell. openpyxl's streaming reader drops them."""
    merged: dict[int, set[tuple[int, int]]] = {}
    with sheet._get_source() as xml:
        text = b""
        while chunk := xml.read(1 << 20):
            text = text[-64:] + chunk
            for reference in _MERGED.findall(text):
                column, first, _, last = (each or 0 for each in range_boundaries(reference.decode()))
                merged.setdefault(first, set()).add((column - 1, last))
    return merged


def shown(value: object, number_format: str) -> str:
    """A cell's text. So that it has one reading, a date is in ISO order and a number is not grouped."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, number_format)
        case datetime() if re.fullmatch(r"(?i)[^dh]*m[^dh]*y[^dh]*|[^dh]*y[^dh]*m[^dh]*", number_format):
            return f"{value:%Y-%m}"
        case datetime() if value.time() == time() or not re.search("[hH]", number_format):
            return value.date().isoformat()
        case datetime():
            return value.isoformat(" ", "seconds")
        case date() | time():
            return value.isoformat()
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return unescape(str(value)).replace("\r\n", "\n").strip()


def _number(value: float, number_format: str) -> str:
    """The number with its format's zeros, decimals, percent sign, currency and other text."""
    general = str(value) if isinstance(value, int) else f"{value:.15g}"
    if number_format in ("General", "@"):
        return general
    while bound := re.match(r"\[<=?(\d+)]([^;]*);", number_format):  # as for phone numbers of two lengths
        number_format = bound[2] if value <= int(bound[1]) else number_format[bound.end() :]
    parts = _FORMAT_PART.findall(number_format.replace("General", "0.###############"))
    parts = list(takewhile(lambda part: part[3] != ";", parts))  # a negative number keeps a plain minus
    code = "".join(part[3] or " " for part in parts)
    if not re.search("[0#?]", code) or re.search(r"[Ee][+-]|/|,(?![0#?])", code) or abs(value) >= 1e15:
        return general  # scientific notation, a fraction, or thousands that stand for units

    point = code.find(".") if "." in code else len(code)
    decimals = re.findall("[0#?]", code[point:])
    exact = abs(Decimal(general)) * 100 ** code.count("%")
    whole, _, fraction = f"{exact.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP):f}".partition(".")
    digits = list(whole.zfill(len(re.sub("^[^0]*|[^0#?]", "", code[:point]))))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    places = [at for at in range(point) if code[at] in "0#?"] or [point]
    texts = ["" if part[3] and part[3] in "0#?,." else "".join(part) for part in parts] + [""]
    for at in reversed(places[1:]):
        texts[at] = digits.pop() if digits else ""
    texts[places[0]] = "".join(digits)
    texts[point] += f".{fraction}" if fraction else ""
    return "-" * (value < 0) + "".join(texts).strip()
