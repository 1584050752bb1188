"""The output file. Its rows are in the order of the inputs, so their count says where to go on.

A small file beside it says which job they came from.
"""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from wholeturn.core.errors import SetupError
from wholeturn.extract.inputs import Id, Item
from wholeturn.extract.rows import RowFormat
from wholeturn.library import Result

_VERSION = 1
_ADVICE = "Give another --output, or delete that file"


def job_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")


class ResultsFile:
    """An open output, with the count of its rows."""

    def __init__(self, file: BinaryIO, rows: RowFormat) -> None:
        self._file = file
        self._rows = rows
        self.count = self.failed = 0

    def add(self, own_id: Id, result: Result[Any]) -> None:
        self._file.write(self._rows.spell(own_id, result))
        self._file.flush()
        self.count += 1
        self.failed += result.error is not None

    def resume(self, items: Iterator[Item]) -> None:
        """Take from `items` those that have a row, and drop what follows the last whole row."""
        self._file.seek(0)
        size = len(header := self._rows.header)
        if (start := self._file.read(size)) != header[: len(start)]:
            raise self._changed("its header")
        for row in self._rows.whole(self._file):
            if (item := next(items, None)) is None or not self._rows.is_for(row, item.id):
                raise self._changed(f"row {self.count + 1}")
            size += len(row)
            self.count += 1
            self.failed += self._rows.failed(row)
        self._file.truncate(size if start == header else 0)
        self._file.write(b"" if start == header else header)
        self._file.flush()

    def _changed(self, where: str) -> SetupError:
        return SetupError(f"{self._file.name} has been changed since it was written: see {where}. {_ADVICE}")


@contextmanager
def results_in(
    output: Path, rows: RowFormat, job: Mapping[str, str], items: Iterator[Item]
) -> Iterator[ResultsFile]:
    """Open `output` to go on where it stops. `job` holds whatever must not differ from the last time."""
    with output.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another extraction is writing to {output}") from None
        file.seek(0)
        earlier = _earlier_job(output)
        # A try that ended before its first row, as for a wrong option, leaves nothing to keep.
        if not file.read(1) or (earlier and _holds_only_a_header(file, rows)):
            file.truncate(0)
            job_file(output).write_text(json.dumps({"version": _VERSION, **job}, indent=2) + "\n", "utf-8")
        elif earlier is None:
            raise SetupError(
                f"{output} exists, and has no {job_file(output).name} to say what it holds. {_ADVICE}"
            )
        elif changed := [name for name in job if earlier.get(name) != job[name]]:
            raise SetupError(f"{output} holds the results of another {' and '.join(changed)}. {_ADVICE}")
        results = ResultsFile(file, rows)
        results.resume(items)
        yield results


def _holds_only_a_header(file: BinaryIO, rows: RowFormat) -> bool:
    file.seek(0)
    return bool(rows.header) and next(rows.whole(file), None) is not None and not file.read(1)


def _earlier_job(output: Path) -> dict[str, Any] | None:
    try:
        job = json.loads(job_file(output).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(job, dict) or job.get("version") != _VERSION:
        raise SetupError(
            f"{job_file(output)} is not a job file of version {_VERSION}, which this release reads"
        )
    return job
