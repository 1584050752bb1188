"""An `.xlsx` file as the output, in which text stays text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from wholeturn.extract.journal import Journal
from wholeturn.extract.outputs import part_file, replace_with_part

# What XML cannot hold, and an underscore that would be read as the start of Excel's escape for that.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_COLUMN_CHARS = 24


class WorkbookOutput:
    """An Excel workbook, which can only be written whole. Its rows come as JSON arrays of cells."""

    replaces = True

    def __init__(self, path: Path, journal: Journal) -> None:
        self._path = path
        self._journal = journal
        self._workbook = Workbook(write_only=True)
        self._sheet = self._workbook.create_sheet("Results")
        self._count = self._width = 0

    def pieces(self) -> Iterator[bytes]:
        yield from filter(None, [self._path.read_bytes()])

    def write(self, row: bytes) -> None:
        cells = json.loads(row)
        if not self._count:
            self._width, self._sheet.freeze_panes = len(cells), "B2"
            for number in range(1, self._width + 1):
                self._sheet.column_dimensions[get_column_letter(number)].width = _COLUMN_CHARS
        self._sheet.append([self._text(cell) if isinstance(cell, str) else cell for cell in cells])
        self._count += 1
        self._journal.commit()

    def publish(self) -> None:
        self._sheet.auto_filter.ref = f"A1:{get_column_letter(self._width)}{self._count}"
        self._workbook.save(part_file(self._path))
        self._journal.will_write(0, part_file(self._path).read_bytes())
        self._journal.commit()
        replace_with_part(self._path)

    def close(self) -> None:
        if self._count and not self._sheet.closed:
            self._sheet.close()
        part_file(self._path).unlink(missing_ok=True)

    def _text(self, text: str) -> Any:
        """A cell that is text whatever it looks like, and stays so when someone edits it."""
        cell = WriteOnlyCell(self._sheet, _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
        cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error
        if not text[:1].isalpha():
            cell.quotePrefix = True
        return cell
