"""The `.job` file beside an output: an SQLite database of the rows that succeeded, by their input's digest.

A later run asks only for the inputs that have no such row. The journal also remembers a digest of whatever
was written to the output, so that a file which someone has edited since is never replaced.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

_VERSION = 2
_SCHEMA = f"""
CREATE TABLE job (settings);
CREATE TABLE rows (input INTEGER PRIMARY KEY, row, answer);
CREATE TABLE written (digest INTEGER PRIMARY KEY);
PRAGMA user_version = {_VERSION};
"""


def job_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")


def digest(data: bytes) -> int:
    """64 bits, so that SQLite takes it as a key."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


class Journal:
    """An open `.job` file. Raises `sqlite3.DatabaseError` for a file of another kind or version."""

    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path)
        self._execute = self._connection.execute
        # With these, a commit survives a kill and does not wait for the disk.
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
            self._execute(f"PRAGMA {pragma}")
        if not self._execute("SELECT 1 FROM sqlite_master").fetchone():
            self._connection.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        if self._execute("PRAGMA user_version").fetchone() != (_VERSION,):
            self.close()
            raise sqlite3.DatabaseError(f"it is not a job file of version 1 or {_VERSION}")

    def close(self) -> None:
        self.commit()
        self._connection.close()

    def commit(self) -> None:
        self._connection.commit()

    @property
    def settings(self) -> dict[str, Any]:
        """What all rows have in common, such as the schema and the model."""
        found = self._execute("SELECT settings FROM job").fetchone()
        return json.loads(found[0]) if found else {}

    @property
    def is_empty(self) -> bool:
        return not self._execute("SELECT 1 FROM rows").fetchone()

    def update(self, settings: Mapping[str, Any]) -> None:
        merged = json.dumps({**self.settings, **settings})
        self._execute("DELETE FROM job")
        self._execute("INSERT INTO job VALUES (?)", [merged])
        self.commit()

    def save(self, input_digest: int, row: bytes, answer: str | None) -> None:
        """`answer` is the model's own text, where that is known."""
        self._execute("REPLACE INTO rows VALUES (?, ?, ?)", [input_digest, row, answer])

    def answers(self) -> Iterator[str | None]:
        return (answer for (answer,) in self._execute("SELECT answer FROM rows"))

    def row(self, input_digest: int) -> bytes | None:
        found = self._execute("SELECT row FROM rows WHERE input = ?", [input_digest]).fetchone()
        return found[0] if found else None

    def has_rows_outside(self, input_digests: Iterable[int]) -> bool:
        """Whether some row belongs to none of these inputs."""
        self._execute("CREATE TEMP TABLE inputs (input INTEGER PRIMARY KEY)")
        self._connection.executemany("REPLACE INTO inputs VALUES (?)", zip(input_digests))
        (count,) = self._execute("SELECT count(*) FROM rows WHERE input NOT IN inputs").fetchone()
        self._execute("DROP TABLE inputs")
        return bool(count)

    def will_write(self, number: int, piece: bytes) -> None:
        self._execute("REPLACE INTO written VALUES (?)", [_placed(number, piece)])

    def wrote(self, number: int, piece: bytes) -> bool:
        """Whether some run wrote these very bytes as the output's piece of that number."""
        return bool(
            self._execute("SELECT 1 FROM written WHERE digest = ?", [_placed(number, piece)]).fetchone()
        )


def _placed(number: int, piece: bytes) -> int:
    return digest(b"%d %b" % (number, piece))
