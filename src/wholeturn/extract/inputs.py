"""A table, a document or a folder, as items. An input that cannot be read is an item too, with an error."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from wholeturn.core.errors import SetupError
from wholeturn.core.limits import MIB, Limits
from wholeturn.extract.documents import UNDECODED, Section, Unreadable, encoding_of, needs_extra, undecodable
from wholeturn.extract.journal import digest
from wholeturn.extract.layout import TableOptions
from wholeturn.extract.reader import DocumentReader
from wholeturn.extract.records import Record, as_text, read_json, read_json_lines, read_parquet, read_table
from wholeturn.extract.tables import is_table, read_csv

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_MAX_BYTES = 256 * MIB  # of a file that is read whole

Id = str | int | float | None


@dataclass(frozen=True, slots=True)
class Item:
    """One input: its sections, a file that is yet to be read, or the reason why it cannot be."""

    id: Id
    sections: tuple[Section, ...] = ()
    file: Path | None = None
    error: str | None = None

    @property
    def text(self) -> str:
        """What the model reads, without the images."""
        return "\n".join(
            each.heading + each.content for each in self.sections if isinstance(each.content, str)
        )

    def loaded(self, reader: DocumentReader) -> "Item":
        if self.file is None:
            return self
        try:
            sections = reader.read(self.file)
        except Unreadable as error:
            return Item(self.id, error=f"The file {error}")
        return _item(self.id, sections, "The file")


@dataclass(frozen=True, slots=True)
class Inputs:
    """The items of a file or folder. They can be read more than once."""

    path: Path
    columns: Sequence[str] = ()
    id_column: str | None = None
    encoding: str | None = None
    ignored: Collection[Path] = ()  # our own files, which may lie in the input's folder
    sheet: str | None = None
    table: TableOptions = field(default_factory=TableOptions)

    def __iter__(self) -> Iterator[Item]:
        try:
            yield from self._of_folder(self.path) if self.path.is_dir() else self._of_path()
        except SetupError:
            raise
        except ImportError as error:
            raise SetupError(f"{self.path} {needs_extra(error)}") from error
        except Exception as error:  # each parser has its own types
            raise SetupError(f"cannot read {self.path}: {error}") from error

    def digest(self, item: Item) -> int:
        """Names an item's id and content, so that the same row in another kind of file is the same input."""
        if item.file:
            with item.file.open("rb") as file:
                return digest(json.dumps(item.id).encode() + hashlib.file_digest(file, "sha256").digest())
        # As bytes again, so that giving --encoding for some rows does not change those read before.
        return digest(
            json.dumps(item.id).encode() + item.text.encode(self.encoding or "utf-8", "backslashreplace")
        )

    def chosen(self, fields: Mapping[str, Any]) -> Sequence[str]:
        """The columns that the model reads. If there are none, it reads all but the id."""
        return self.columns

    def _of_path(self) -> Iterator[Item]:
        named = [*self.columns, *filter(None, [self.id_column])]
        options = replace(self.table, columns=named, id_column=self.id_column or "id")
        suffix, size = self.path.suffix.lower(), self.path.stat().st_size
        csv.field_size_limit(Limits().max_body_bytes)
        if not self.path.is_file():
            raise SetupError(f"{self.path} is neither a plain file nor a folder")
        if suffix in _OTHER_WORKBOOKS:
            raise SetupError(f"{suffix} files are not read: save {self.path} as .xlsx")
        if suffix == ".json" and size > _MAX_BYTES:
            raise SetupError(f"{self.path} is over {_MAX_BYTES // MIB} MiB: save it as JSON Lines")
        with self._open() as file:
            if suffix in (".xlsx", ".xlsm"):
                from wholeturn.extract.sheets import read_sheet

                records = read_table(read_sheet(self.path, self.sheet, options), options, ragged=True)
            elif suffix == ".parquet":
                records = read_parquet(self.path)
            elif suffix == ".json":
                records = read_json(file.read(), options)
            elif suffix in (".jsonl", ".ndjson"):
                records = read_json_lines(file)
            elif suffix in (".csv", ".tsv", ".tab") or (suffix == ".txt" and self._is_table(options)):
                records = read_table(read_csv(file, options), options)
            else:
                yield _of_file(self.path.name, self.path)
                return
            yield from (self._of_record(record, count) for count, record in enumerate(records, 1))

    def _open(self) -> TextIO:
        with self.path.open("rb") as file:
            return self.path.open(encoding=encoding_of(file.read(4), self.encoding), errors="surrogateescape")

    def _is_table(self, options: TableOptions) -> bool:
        with self._open() as file:
            return bool(options.columns) or options.header_line is not None or is_table(file, options)

    def _of_record(self, record: Record, count: int) -> Item:
        where, is_string = record.where, isinstance(record.value, str)
        fields = {"text": record.value} if is_string else record.value
        if not isinstance(fields, dict):
            return Item(None, error=f"{where} {record.fault or 'is neither an object nor a string'}")
        id_key = key_named(fields, self.id_column or "id")
        if id_key is None and self.id_column and not is_string:
            return Item(None, error=f"{where} has no {self.id_column!r}")
        given = count if id_key is None else fields[id_key]
        own_id = given if isinstance(given, int | float | None) else as_text(given).strip()
        if record.fault:
            return Item(own_id, error=f"{where} {record.fault}")

        columns = () if is_string else self.chosen(fields)
        keys = [key_named(fields, name) for name in columns]
        if None in keys:
            return Item(own_id, error=f"{where} has no {columns[keys.index(None)]!r}")
        chosen = [key for key in keys if key is not None] or [key for key in fields if key != id_key]
        # Fixed-width exports pad with NULs.
        texts = {key: as_text(fields[key]).rstrip("\0").strip() for key in chosen}
        if UNDECODED.search("".join([*texts, *texts.values()])):
            return Item(own_id, error=f"{where} {undecodable(self.encoding)}")
        filled = {key: text for key, text in texts.items() if text}
        # A lone column needs no name, whatever empty and unnamed ones a spreadsheet has left beside it.
        alone = len([key for key in texts if key in filled or not re.fullmatch(r"column \d+", key)]) == 1
        return _item(
            own_id, [Section(text, key, "" if alone else f"{key}: ") for key, text in filled.items()], where
        )

    def _of_folder(self, folder: Path) -> Iterator[Item]:
        for name in sorted(os.listdir(folder)):
            path = folder / name
            if name.startswith((".", "~$")) or name.lower() in _CLUTTER or path.resolve() in self.ignored:
                continue
            if path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK):
                yield from self._of_folder(path)
            else:
                yield _of_file(path.relative_to(self.path).as_posix(), path)


def _of_file(name: str, path: Path) -> Item:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return Item(name, error="It is not a plain file that can be opened")
    if path.stat().st_size > _MAX_BYTES:
        return Item(name, error=f"The file is larger than {_MAX_BYTES // MIB} MiB")
    return Item(name, file=path)


def _item(own_id: Id, sections: Sequence[Section], where: str) -> Item:
    if not any(section.content for section in sections):
        return Item(own_id, error=f"{where} has no text")
    return Item(own_id, tuple(sections))


def key_named(keys: Collection[str], name: str) -> str | None:
    """The key that is spelled so, or else so in another case."""
    return name if name in keys else next((key for key in keys if key.lower() == name.lower()), None)
