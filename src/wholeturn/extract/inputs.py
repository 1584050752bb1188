"""A table, a document or a folder, as items. An input that cannot be read is an item too, with an error."""

import csv
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from wholeturn.core.errors import SetupError
from wholeturn.core.limits import MIB, Limits
from wholeturn.extract.documents import Section, Unreadable, encoding_of, needs_extra, undecodable
from wholeturn.extract.journal import digest
from wholeturn.extract.layout import Row, TableOptions, records
from wholeturn.extract.reader import DocumentReader
from wholeturn.extract.records import Record, read_json, read_json_lines, read_parquet
from wholeturn.extract.tables import is_table, read_csv

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_MAX_BYTES = 256 * MIB  # of a file that is read whole
UNDECODED = re.compile("[\udc80-\udcff\0]")  # what `surrogateescape` leaves of a bad byte, and binary data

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
        asked = [*self.columns, *filter(None, [self.id_column])]
        known = {name.lower() for name in asked} or self.table.known
        options = replace(self.table, known=known, id_column=self.id_column or "id")
        suffix = self.path.suffix.lower()
        if self.path.exists() and not self.path.is_file():
            raise SetupError(f"{self.path} is neither a plain file nor a folder")
        if suffix in (".xlsx", ".xlsm"):
            from wholeturn.extract.sheets import read_sheet

            yield from self._of_table(read_sheet(self.path, self.sheet, options), options, asked)
        elif suffix == ".parquet":
            yield from self._of_records(read_parquet(self.path))
        elif suffix in (".jsonl", ".ndjson", ".json"):
            with self._open() as file:
                if suffix == ".json" and self.path.stat().st_size > _MAX_BYTES:
                    raise SetupError(f"{self.path} is over {_MAX_BYTES // MIB} MiB: save it as JSON Lines")
                found = read_json(file.read(), options) if suffix == ".json" else read_json_lines(file)
                yield from self._of_records(found)
        elif suffix in (".csv", ".tsv") or (suffix == ".txt" and (asked or self._looks_like_table(options))):
            csv.field_size_limit(Limits().max_body_bytes)
            with self._open() as file:
                yield from self._of_table(read_csv(file, options), options, asked)
        else:
            self.path.stat()  # a missing file is the command's mistake, and not a row's
            yield _of_file(self.path.name, self.path)

    def _open(self) -> TextIO:
        with self.path.open("rb") as file:
            return self.path.open(encoding=encoding_of(file.read(4), self.encoding), errors="surrogateescape")

    def _looks_like_table(self, options: TableOptions) -> bool:
        with self._open() as file:
            return options.header_line is not None or is_table(file, options)

    def _of_records(self, found: Iterable[Record]) -> Iterator[Item]:
        for count, record in enumerate(found, 1):
            if isinstance(record.value, dict):
                yield self._of_fields(record.value, count, record.where)
            elif isinstance(record.value, str):
                yield self._of_fields({"text": record.value}, count, record.where, whole=True)
            else:
                yield Item(
                    None, error=f"{record.where} {record.fault or 'is neither an object nor a string'}"
                )

    def _of_table(self, rows: Iterator[Row], options: TableOptions, asked: Sequence[str]) -> Iterator[Item]:
        if (first := next(rows, None)) is None:
            return
        header, rows = records(first, rows, options)
        if UNDECODED.search("".join(header)):
            raise SetupError(f"the header of {self.path} {undecodable(self.encoding)}")
        if missing := [name for name in asked if key_named(header, name) is None]:
            raise SetupError(f"{self.path} has no column {missing[0]!r}. Its header is {header!r:.500}")
        names = [name or f"column {number}" for number, name in enumerate(header, 1)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise SetupError(f"{self.path} has two columns named {twice[0]!r}: rename one")
        if options.header_line is None and not any(key_named(names, name) for name in options.known):
            options.note(f"The header is {names!r:.500}")

        short = None
        for count, row in enumerate(rows, 1):
            where = f"Line {row.line}"
            fields = dict.fromkeys(names, "") | dict(zip(names, row.cells, strict=False))
            item = self._of_fields(fields, count, where)
            if row.fault:
                yield Item(item.id, error=f"{where} {row.fault}")
            elif any(map(str.strip, row.cells[len(names) :])):
                advice = "a separator in a cell needs quotes"
                yield Item(item.id, error=f"{where} has more cells than the header: {advice}")
            else:
                if not (short or item.error) and any(header[len(row.cells) :]):
                    short = (
                        f"{where} is the first with fewer cells than the header. Its last are read as empty."
                    )
                    options.note(short)
                yield item

    def _of_fields(self, fields: Mapping[str, Any], count: int, where: str, whole: bool = False) -> Item:
        """`whole` is for a record that is one string, and has no columns to choose from."""
        id_key = key_named(fields, self.id_column or "id")
        if id_key is None and self.id_column and not whole:
            return Item(None, error=f"{where} has no {self.id_column!r}")
        given = count if id_key is None else fields[id_key]
        own_id = given if isinstance(given, int | float | None) else _as_text(given).strip()

        columns = () if whole else self.chosen(fields)
        keys = [key_named(fields, name) for name in columns]
        if None in keys:
            return Item(own_id, error=f"{where} has no {columns[keys.index(None)]!r}")
        chosen = [key for key in keys if key is not None] or [key for key in fields if key != id_key]
        # Fixed-width exports pad with NULs.
        texts = {key: _as_text(fields[key]).rstrip("\0").strip() for key in chosen}
        if UNDECODED.search("".join(texts.values())):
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


def _as_text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=_as_text)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)
