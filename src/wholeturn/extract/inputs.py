"""A JSONL file, a table or a folder, as items. An input that cannot be read is an item too, with an error."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from wholeturn.core.errors import SetupError
from wholeturn.core.limits import Limits
from wholeturn.extract.tables import read_table

_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".txt")
_IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_MOST_BYTES = Limits().max_body_bytes
_UNDECODED = re.compile("[\udc80-\udcff\0]")  # what `surrogateescape` leaves of a bad byte, and binary data

Id = str | int | float | None


@dataclass(frozen=True, slots=True)
class Item:
    """One input: a text, an image, or the reason why it cannot be read."""

    id: Id
    content: str | Path = ""  # a path is an image
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Inputs:
    """The items of a file or folder. They can be read more than once."""

    path: Path
    columns: Sequence[str] = ()
    id_column: str | None = None
    encoding: str | None = None
    ignored: Collection[Path] = ()  # our own files, which may lie in the input's folder
    notes: set[str] = field(default_factory=set)  # what was assumed while reading

    def __iter__(self) -> Iterator[Item]:
        suffix = self.path.suffix.lower()
        try:
            if self.path.is_dir():
                yield from self._of_folder(self.path)
            elif self.path.exists() and (suffix not in _JSON_LINES + _TABLES or not self.path.is_file()):
                raise SetupError(
                    f"{self.path} is not a .jsonl, .csv or .tsv file or a folder. "
                    "Save a spreadsheet as CSV, and JSON with one object in each line"
                )
            else:
                with self._open(self.path) as file:
                    yield from self._of_json_lines(file) if suffix in _JSON_LINES else self._of_table(file)
        except (OSError, UnicodeError, LookupError) as error:
            raise SetupError(f"cannot read {self.path}: {error}") from error

    def _open(self, path: Path) -> TextIO:
        with path.open("rb") as file:
            marked = json.detect_encoding(file.read(4))  # UTF-8, unless the first bytes say UTF-16 or 32
        # A byte-order mark outranks the option, as it does in browsers.
        return path.open(
            encoding=self.encoding if marked == "utf-8" and self.encoding else marked,
            errors="surrogateescape",
        )

    def _of_json_lines(self, file: TextIO) -> Iterator[Item]:
        filled = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for count, (number, line) in enumerate(filled, 1):
            try:
                # Files that were joined have a byte-order mark each, and pandas writes NaN for an empty cell.
                record = json.loads(line.lstrip("\ufeff"), parse_constant=lambda _: None)
            except (ValueError, RecursionError) as error:
                reason = (
                    error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or too long"
                )
                yield Item(None, error=f"Line {number} is not valid JSON: {reason}")
                continue
            if isinstance(record, dict):
                yield self._of_record(record, count, f"Line {number}")
            elif isinstance(record, str):
                yield self._of_text(count, record, f"Line {number}")
            else:
                yield Item(None, error=f"Line {number} is neither an object nor a string")

    def _of_table(self, file: TextIO) -> Iterator[Item]:
        csv.field_size_limit(_MOST_BYTES)
        asked = [*self.columns, *filter(None, [self.id_column])]
        header, rows = read_table(file, {name.lower() for name in asked} or {"id", "text"}, self.notes)
        if _UNDECODED.search("".join(header)):
            raise SetupError(f"the header of {self.path} {self._undecodable()}")
        if header and (missing := [name for name in asked if _key(header, name) is None]):
            raise SetupError(f"{self.path} has no column {missing[0]!r}. Its header is {header!r:.500}")
        names = [name or f"column {number}" for number, name in enumerate(header, 1)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise SetupError(f"{self.path} has two columns named {twice[0]!r}: rename one")
        if not self.columns and _key(names, "text") is None:  # a file with no header would lose a row unseen
            self.notes.add(f"No column is named text, so all are read. The header is {names!r:.500}")

        short = None
        for count, row in enumerate(rows, 1):
            where = f"Line {row.line}"
            item = self._of_record(
                dict.fromkeys(names, "") | dict(zip(names, row.cells, strict=False)), count, where
            )
            if row.fault:
                yield Item(item.id, error=f"{where} {row.fault}")
            elif any(map(str.strip, row.cells[len(names) :])):
                yield Item(
                    item.id,
                    error=f"{where} has more cells than the header: a separator in a cell needs quotes",
                )
            else:
                if not (short or item.error) and any(header[len(row.cells) :]):
                    short = (
                        f"{where} is the first with fewer cells than the header. Its last are read as empty."
                    )
                    self.notes.add(short)
                yield item

    def _of_record(self, record: Mapping[str, Any], count: int, where: str) -> Item:
        id_key = _key(record, self.id_column or "id")
        if id_key is None and self.id_column:
            return Item(None, error=f"{where} has no {self.id_column!r}")
        given = count if id_key is None else record[id_key]
        own_id = (
            given.strip()
            if isinstance(given, str)
            else _as_text(given)
            if isinstance(given, dict | list)
            else given
        )

        keys = [_key(record, name) for name in self.columns or ["text"]]
        if None in keys and self.columns:
            return Item(own_id, error=f"{where} has no {self.columns[keys.index(None)]!r}")
        chosen = [key for key in keys if key is not None] or [key for key in record if key != id_key]
        texts = {key: _as_text(record[key]).rstrip("\0").strip() for key in chosen}
        named = (f"{key}: {text}" for key, text in texts.items() if text)
        return self._of_text(own_id, "\n".join(texts.values() if len(texts) == 1 else named), where)

    def _of_folder(self, folder: Path) -> Iterator[Item]:
        for name in sorted(os.listdir(folder)):
            path = folder / name
            if name.startswith(".") or name.lower() in _CLUTTER or path.resolve() in self.ignored:
                continue
            if path.is_dir() and not path.is_symlink():
                yield from self._of_folder(path)
            else:
                yield self._of_file(path.relative_to(self.path).as_posix(), path)

    def _of_file(self, name: str, path: Path) -> Item:
        try:
            if not path.is_file():
                return Item(name, error="It is not a plain file")
            if path.stat().st_size > _MOST_BYTES:
                return Item(name, error=f"The file is larger than {_MOST_BYTES:,} bytes")
            with self._open(path) as file:
                if path.suffix.lower() in _IMAGES:
                    return Item(name, path)
                text = file.read()
            if text.startswith("%PDF") or "\0" in text.rstrip("\0"):
                return Item(
                    name, error="The file is neither plain text nor a PNG, JPEG, WebP, GIF, BMP or TIFF"
                )
            return self._of_text(name, text, "The file")
        except (OSError, UnicodeError) as error:
            return Item(name, error=f"The file cannot be read: {error}")

    def _of_text(self, own_id: Id, text: str, where: str) -> Item:
        text = text.rstrip("\0").strip()  # fixed-width exports pad with NULs
        if _UNDECODED.search(text):
            return Item(own_id, error=f"{where} {self._undecodable()}")
        return Item(own_id, text) if text else Item(own_id, error=f"{where} has no text")

    def _undecodable(self) -> str:
        return f"is not {self.encoding or 'UTF-8'} text: name its encoding, as in --encoding cp1252"


def _key(keys: Collection[str], name: str) -> str | None:
    return name if name in keys else next((key for key in keys if key.lower() == name.lower()), None)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
