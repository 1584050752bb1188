"""Turns a `.job` file of version 1 into a journal.

Version 1 was a JSON object with one digest of the whole input, as that release read it: a `text` column
alone, totals as records, and each file as plain text. Its rows stood in the output only, one for each input.
"""

import csv
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from wholeturn.core.errors import SetupError
from wholeturn.core.limits import MIB
from wholeturn.extract.documents import IMAGES, UNDECODED, encoding_of
from wholeturn.extract.inputs import Id, Inputs, Item, key_named
from wholeturn.extract.journal import Journal, job_file
from wholeturn.extract.layout import TableOptions
from wholeturn.extract.outputs import part_file
from wholeturn.extract.rows import CsvRows, JsonRows

_COLUMNS = ("confidence", "least_sure", "closure", "overruled", "error", "value")
_LARGEST_FILE_BYTES = 32 * MIB
_EVERY_ROW = TableOptions(keep_lines=range(sys.maxsize))


@dataclass(frozen=True, slots=True)
class _Row:
    data: bytes
    id: Id
    code: str | None  # of its error
    whole: bool


class _TextColumnAlone(Inputs):
    def chosen(self, fields: Mapping[str, Any]) -> Sequence[str]:
        return self.columns or ["text"] * (key_named(fields, "text") is not None)


def job_in(file: Path) -> dict[str, Any] | None:
    """None unless the file is of version 1."""
    with file.open("rb") as opened, suppress(ValueError):
        job = json.loads(opened.read(MIB))
        return job if isinstance(job, dict) and job.get("version") == 1 else None
    return None


def has_values(output: Path) -> bool:
    return any(not row.code for row in _rows(output))


def is_of(output: Path, job: Mapping[str, Any], inputs: Inputs) -> bool:
    """Whether the output's rows are those of these inputs, in their order."""
    encodings = {inputs.encoding, None}  # the option may be new, on an error's advice
    readings = (replace(inputs, encoding=encoding, table=_EVERY_ROW) for encoding in encodings)
    return any(_input_digest(output, reading) == job.get("input") for reading in readings)


def upgrade(output: Path, job: Mapping[str, Any], inputs: Inputs, digests: Sequence[int]) -> None:
    part, wanted = part_file(job_file(output)), set(digests)
    part.unlink(missing_ok=True)
    part.touch(output.stat().st_mode)
    with closing(Journal(part)) as journal:
        journal.update(
            {name: job.get(name) for name in ("schema", "prompt", "model")} | {"columns": _COLUMNS}
        )
        for number, piece in enumerate(_pieces(output)):
            journal.will_write(number, piece)
        for row, item in zip(_rows(output), replace(inputs, table=_EVERY_ROW), strict=False):
            # A total was a record in that release, and is no longer wanted.
            if row.whole and not row.code and (digest := inputs.digest(item)) in wanted:
                journal.save(digest, row.data, None)
    part.replace(job_file(output))


def _pieces(output: Path) -> Iterator[bytes]:
    with output.open("rb") as file:
        yield from (CsvRows(()) if _is_csv(output) else JsonRows()).whole(file)


def _is_csv(output: Path) -> bool:
    return output.suffix.lower() == ".csv"


def _rows(output: Path) -> Iterator[_Row]:
    csv.field_size_limit(sys.maxsize)
    for data in islice(_pieces(output), 1 if _is_csv(output) else 0, None):
        try:
            if _is_csv(output):
                own_id, *_, closure, _, error, _ = next(csv.reader([data.decode()]))
                own_id = own_id if data.startswith(b'"') else json.loads(own_id)
                closure, code = json.loads(closure or "null"), error.partition(":")[0]
            else:
                fields = json.loads(data)
                own_id, closure = fields["id"], fields["closure"]
                code = fields["error"] and fields["error"]["code"]
            whole = not closure or closure["cause"] == "reasoning"  # that release kept cut rows as good ones
        except (ValueError, LookupError, TypeError, csv.Error) as error:
            raise SetupError(f"{output} has been changed since it was written ({error})") from error
        yield _Row(data, own_id, code, whole)


def _input_digest(output: Path, inputs: Inputs) -> str | None:
    """None if the rows and the inputs do not go together."""
    running = hashlib.sha256()
    items = _TextColumnAlone(
        inputs.path, inputs.columns, inputs.id_column, inputs.encoding, inputs.ignored, table=inputs.table
    )
    try:
        for row, item in zip_longest(_rows(output), items):
            if item is None:
                return None
            same = row is None or row.id in (item.id, f"'{item.id}") or (row.id, item.id) == ("", None)
            if row and row.code == "bad_input":  # its input may have been mended since
                running.update(json.dumps([item.id if same else row.id or None, ""]).encode())
            elif same:
                running.update(json.dumps([item.id, _content(item, inputs.encoding)]).encode())
            else:
                return None
    except SetupError:
        return None
    return running.hexdigest()


def _content(item: Item, encoding: str | None) -> str:
    if item.file is None:
        return item.text
    if len(data := item.file.read_bytes()) > _LARGEST_FILE_BYTES:
        return ""
    if item.file.suffix.lower() in IMAGES:
        return hashlib.sha256(data).hexdigest()
    text = item.file.read_text(encoding_of(data, encoding), "surrogateescape").rstrip("\0").strip()
    return "" if text.startswith("%PDF") or UNDECODED.search(text) else text
