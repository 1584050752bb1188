"""The output file. It changes only by growing or by being replaced whole, so a kill never costs a row."""

import json
import re
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from wholeturn.extract.journal import Journal
from wholeturn.extract.rows import LineFormat

MAX_SHEET_ROWS = 1_048_575  # below the header
# What XML cannot hold, and an underscore that would be read as the start of Excel's escape for that.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_COLUMN_CHARS = 24


class Output(Protocol):
    """Takes the header and then every row in order, also those that an earlier run wrote."""

    @property
    def replaces(self) -> bool:
        """Whether the rows so far show only once `publish` is called."""

    def pieces(self) -> Iterator[bytes]:
        """What the file holds now, in the pieces in which it was written."""

    def write(self, row: bytes) -> None: ...

    def publish(self) -> None:
        """Make the file hold the rows that were written, and no others."""

    def close(self) -> None: ...


def part_file(output: Path) -> Path:
    return output.with_name(f".{output.name}.part")


def _replace(output: Path) -> None:
    shutil.copymode(output, part_file(output))
    part_file(output).replace(output)


class TextOutput:
    """JSON Lines or CSV. Rows that the file already has stay, and further ones are appended.

    From the first row that differs, as one that failed earlier does, the rows go to a copy.
    """

    def __init__(self, path: Path, rows: LineFormat, journal: Journal) -> None:
        self._path = path
        self._rows = rows
        self._journal = journal
        self._file: BinaryIO = path.open("r+b")
        self._earlier = self.pieces()
        self._count = self._size = 0
        self.replaces = False

    def pieces(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from self._rows.whole(file)

    def write(self, row: bytes) -> None:
        if not row:  # JSON Lines have no header
            return
        earlier = None if self.replaces else next(self._earlier, None)
        if earlier != row:
            if earlier is not None:
                self._go_on_in_a_copy()
            self._journal.will_write(self._count, row)
            self._journal.commit()
            self._file.truncate(self._size)  # a kill may have left half a row
            self._file.seek(self._size)
            self._file.write(row)
            self._file.flush()
        self._count, self._size = self._count + 1, self._size + len(row)

    def publish(self) -> None:
        if self._file.seek(0, 2) != self._size:
            self._file.truncate(self._size)
        if self.replaces:
            _replace(self._path)

    def close(self) -> None:
        self._file.close()
        part_file(self._path).unlink(missing_ok=True)

    def _go_on_in_a_copy(self) -> None:
        self._file.close()
        self._file, self.replaces = part_file(self._path).open("wb"), True
        shutil.copymode(self._path, part_file(self._path))
        self._file.writelines(islice(self.pieces(), self._count))


class WorkbookOutput:
    """An Excel workbook, which can only be written whole. Its rows come as JSON arrays of cells."""

    replaces = True

    def __init__(self, path: Path, journal: Journal) -> None:
        from openpyxl import Workbook

        self._path = path
        self._journal = journal
        self._workbook = Workbook(write_only=True)
        self._sheet = self._workbook.create_sheet("Results")
        self._count = self._width = 0

    def pieces(self) -> Iterator[bytes]:
        yield from filter(None, [self._path.read_bytes()])

    def write(self, row: bytes) -> None:
        from openpyxl.utils import get_column_letter

        cells = json.loads(row)
        if not self._count:
            self._width, self._sheet.freeze_panes = len(cells), "B2"
            for number in range(1, self._width + 1):
                self._sheet.column_dimensions[get_column_letter(number)].width = _COLUMN_CHARS
        self._sheet.append([self._text(cell) if isinstance(cell, str) else cell for cell in cells])
        self._count += 1
        self._journal.commit()

    def publish(self) -> None:
        from openpyxl.utils import get_column_letter

        self._sheet.auto_filter.ref = f"A1:{get_column_letter(self._width)}{self._count}"
        self._workbook.save(part_file(self._path))
        self._journal.will_write(0, part_file(self._path).read_bytes())
        self._journal.commit()
        _replace(self._path)

    def close(self) -> None:
        if self._count and not self._sheet.closed:
            self._sheet.close()
        part_file(self._path).unlink(missing_ok=True)

    def _text(self, text: str) -> Any:
        """A cell that is text whatever it looks like, and stays so when someone edits it."""
        from openpyxl.cell import WriteOnlyCell

        cell = WriteOnlyCell(self._sheet, _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
        cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error
        if not text[:1].isalpha():
            cell.quotePrefix = True
        return cell
