"""The output file. It changes only by growing or by being replaced whole, so a kill never costs a row."""

import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Protocol

from wholeturn.extract.journal import Journal
from wholeturn.extract.rows import LineFormat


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


def replace_with_part(output: Path) -> None:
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
            replace_with_part(self._path)

    def close(self) -> None:
        self._file.close()
        part_file(self._path).unlink(missing_ok=True)

    def _go_on_in_a_copy(self) -> None:
        self._file.close()
        self._file, self.replaces = part_file(self._path).open("wb"), True
        shutil.copymode(self._path, part_file(self._path))
        self._file.writelines(islice(self.pieces(), self._count))
