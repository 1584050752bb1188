"""The results of one job: its output and its journal, and the rules by which a later run may go on."""

import fcntl
import glob
import json
import shutil
import sqlite3
import sys
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from wholeturn.constraints import admit
from wholeturn.core.errors import SetupError, ValueConflict
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint
from wholeturn.extract import version_1
from wholeturn.extract.inputs import Inputs
from wholeturn.extract.journal import Journal, job_file
from wholeturn.extract.outputs import Output, TextOutput
from wholeturn.extract.rows import (
    COLUMNS,
    CsvRows,
    JsonRows,
    Outcome,
    RowFormat,
    SheetRows,
    TooLongForCell,
)
from wholeturn.library import Result

_SPREADSHEETS = (".csv", ".xlsx")
SUFFIXES = (".jsonl", ".ndjson", *_SPREADSHEETS)
_MAX_SHEET_ROWS = 1_048_575  # below the header
_ADVICE = "Give another --output, or delete that file"


@dataclass(frozen=True, slots=True)
class Task:
    """What is asked of every input."""

    schema: dict[str, Any]
    keys: list[str]  # of a value, as it is written out
    prompt: list[str | None]  # the system message and the instruction
    model: str

    @property
    def settings(self) -> dict[str, str]:
        """What must not differ from one run to the next."""
        schema, prompt = (
            sha256(json.dumps(each).encode()).hexdigest() for each in (self.schema, self.prompt)
        )
        return {"schema": schema, "prompt": prompt, "model": self.model}


class Results:
    """An open output. `done` says for each input whether an earlier run has its row."""

    def __init__(self, output: Output, rows: RowFormat, journal: Journal, digests: Sequence[int]) -> None:
        self._output = output
        self._rows = rows
        self._journal = journal
        self._digests = digests
        self.done = bytes(journal.row(each) is not None for each in digests)
        self.errors: Counter[str] = Counter()  # by code

    def fill(self, outcomes: Iterable[Outcome]) -> None:
        """Write every row. `outcomes` has one for each input that is not done, in order."""
        pending, is_news = iter(outcomes), False
        inputs = zip(self._digests, self.done, strict=True)
        self._output.write(self._rows.header)
        try:
            for digest, done in inputs:
                saved = self._journal.row(digest) if done else None
                self._output.write(saved or self._new_row(digest, next(pending, None)))
                is_news = is_news or not done
        except BaseException:
            if is_news and self._output.replaces:  # show what this run has done, with all that was there
                for row in filter(None, (self._journal.row(digest) for digest, _ in inputs)):
                    self._output.write(row)
                self._output.publish()
            raise
        self._output.publish()
        complete = None if self.errors else _digest_of_all(self._digests)
        self._journal.update({"declined": ValueConflict.code in self.errors, "complete": complete})

    def _new_row(self, digest: int, outcome: Outcome | None) -> bytes:
        if outcome is None:
            raise SetupError("the input has changed while it was being read")
        try:
            row = self._rows.spell(outcome)
        except TooLongForCell as error:
            row = self._rows.spell(outcome := Outcome(outcome.id, Result(error=error)))
        if outcome.result.error:
            self.errors[outcome.result.error.code] += 1
            if isinstance(outcome.result.error, ValueConflict):
                self._journal.update({"declined": True})
        else:
            self._journal.save(digest, row, outcome.result.text)
        return row


def own_files(output: Path) -> set[Path]:
    """Those that an extraction makes, which are no inputs if they lie in the input's folder."""
    job = job_file(output)
    copies = output.parent.glob(f"{glob.escape(output.stem)}.saved-*{output.suffix}")
    return {each.resolve() for each in (output, job, job.with_name(f"{job.name}-wal"), *copies)}


@contextmanager
def results_in(path: Path, task: Task, inputs: Inputs, digests: Sequence[int]) -> Iterator[Results | None]:
    """Open an output to go on with it. None stands for a finished one that its user has since worked on."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx" and len(digests) > _MAX_SHEET_ROWS:
        raise SetupError(f"a workbook holds {_MAX_SHEET_ROWS:,} rows at most: write a .jsonl or .csv file")
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another extraction is writing to {path}") from None
        journal = stack.enter_context(closing(_journal_of(path, task.settings, inputs, digests)))
        adopted = {"schema": task.settings["schema"]} if _is_widened(journal, task) else {}
        _require_same(path, journal.settings | adopted, task.settings, not journal.has_rows_outside(digests))
        journal.update({**adopted, "keys": task.keys})
        rows, open_output = _format_of(path, task.keys, journal)
        output = stack.enter_context(closing(open_output()))
        pieces = enumerate(output.pieces(), 1)
        changed = next((number for number, piece in pieces if not journal.wrote(number - 1, piece)), None)
        if changed and suffix not in _SPREADSHEETS:
            raise SetupError(f"{path} has been changed since it was written: see row {changed}. {_ADVICE}")
        if changed and journal.settings.get("complete") == _digest_of_all(digests):
            yield None
            return
        if changed:
            print(
                f"{path} has been saved since it was written. That version is kept as {_copied(path)}.",
                file=sys.stderr,
            )
        if output.replaces and not path.stat().st_size:  # an empty file would make the next run start again
            with closing(open_output()) as empty:
                empty.write(rows.header)
                empty.publish()
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield Results(output, rows, journal, digests)


def _copied(path: Path) -> Path:
    """A spreadsheet rewrites a file that it saves, so an edit cannot be told from a mere save."""
    saved = time.strftime("%Y%m%d-%H%M%S", time.localtime(path.stat().st_mtime))
    return Path(shutil.copy2(path, path.with_stem(f"{path.stem}.saved-{saved}")))


def _digest_of_all(digests: Sequence[int]) -> str:
    return sha256(array("q", digests)).hexdigest()


def _format_of(path: Path, keys: Sequence[str], journal: Journal) -> tuple[RowFormat, Callable[[], Output]]:
    columns, suffix = journal.settings["columns"], path.suffix.lower()
    if suffix == ".xlsx":
        from wholeturn.extract.workbook_output import WorkbookOutput  # needs the `files` extra

        return SheetRows(keys, columns), partial(WorkbookOutput, path.resolve(), journal)
    rows = CsvRows(keys, columns) if suffix == ".csv" else JsonRows()
    return rows, partial(TextOutput, path.resolve(), rows, journal)


def _journal_of(path: Path, settings: Mapping[str, str], inputs: Inputs, digests: Sequence[int]) -> Journal:
    job = job_file(path)
    if not path.stat().st_size:
        job.unlink(missing_ok=True)
    elif not job.exists():
        raise SetupError(f"{path} exists, and has no {job.name} to say what it holds. {_ADVICE}")
    elif earlier := version_1.job_in(job):
        if version_1.has_values(path):
            _require_same(path, earlier, settings, version_1.is_of(path, earlier, inputs))
        version_1.upgrade(path, earlier, inputs, digests)
    job.touch(path.stat().st_mode)  # it holds the same rows, so it is no less private
    try:
        journal = Journal(job)
    except sqlite3.Error as error:
        raise SetupError(f"{job} cannot be used: {error}. {_ADVICE}") from error
    # A try that ended before its first good row, as for a wrong option, leaves nothing to keep.
    if journal.is_empty:
        journal.update({**settings, "columns": COLUMNS})
    return journal


def _is_widened(journal: Journal, task: Task) -> bool:
    """Whether the schema was changed as a declined row advises, and the other rows still meet it."""
    earlier = journal.settings
    is_changed = earlier["schema"] != task.settings["schema"]
    if not (is_changed and earlier.get("declined") and earlier["keys"] == task.keys):
        return False
    checker = admit(Constraint("json", task.schema), Limits())
    return all(answer and checker.accepts(answer) for answer in journal.answers())


def _require_same(path: Path, earlier: Mapping[str, Any], now: Mapping[str, str], same_input: bool) -> None:
    changed = [name for name in now if earlier.get(name) != now[name]] + ([] if same_input else ["input"])
    if changed:
        raise SetupError(f"{path} holds the results of another {' and '.join(changed)}. {_ADVICE}")
