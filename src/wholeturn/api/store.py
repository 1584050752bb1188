"""Where stored responses are kept: one SQLite file, bounded in size and age, that front ends share."""

import asyncio
import os
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from wholeturn.core.errors import SetupError
from wholeturn.core.http import StoreOptions
from wholeturn.core.limits import MIB

_T = TypeVar("_T")
_VERSION = 1
_APPLICATION = int.from_bytes(b"WTRN")
_BUSY_S = 10.0
_ROW_BYTES = 256  # a record's keys and index entries

_TABLES = """
CREATE TABLE records (owner, key, response, made_s, used_s, size, body, UNIQUE (owner, key))
CREATE INDEX by_response ON records (owner, response)
CREATE INDEX by_use ON records (owner, used_s)
CREATE INDEX by_age ON records (made_s)
CREATE TABLE owners (owner PRIMARY KEY, size)
CREATE TRIGGER added AFTER INSERT ON records BEGIN \
INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT DO UPDATE SET size = size + new.size; END
CREATE TRIGGER removed AFTER DELETE ON records BEGIN \
UPDATE owners SET size = size - old.size WHERE owner = old.owner; END
"""
# The key that holds the most gives way, so that one caller cannot push out the others' sessions.
_EVICT = """
DELETE FROM records WHERE rowid = (
    SELECT rowid FROM records WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1)
    ORDER BY used_s, rowid LIMIT 1
)"""


class Store(Protocol):
    """Records by key, apart for each owner. Each belongs to one response."""

    async def save(self, owner: str, response_id: str, records: Mapping[str, bytes]) -> bool:
        """False if they are too large to keep."""

    async def load(self, owner: str, keys: Sequence[str]) -> dict[str, bytes]: ...

    async def delete(self, owner: str, response_id: str) -> None: ...


class ResponseStore:
    """A `Store` in an SQLite file."""

    def __init__(self, options: StoreOptions, clock: Callable[[], float] = time.time) -> None:
        self._options = options
        self._clock = clock
        self._lock = threading.Lock()
        try:
            self._database = _open(options.store)
        except (sqlite3.Error, OSError) as error:
            raise SetupError(f"--store {options.store} cannot be used: {error}") from error
        weakref.finalize(self, self._database.close)

    async def save(self, owner: str, response_id: str, records: Mapping[str, bytes]) -> bool:
        database, limit = self._database, self._options.store_bytes
        if sum(len(body) + _ROW_BYTES for body in records.values()) > limit:
            return False

        def insert(now_s: float) -> bool:
            database.executemany(
                "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)",
                [
                    (owner, key, response_id, now_s, now_s, len(body) + _ROW_BYTES, body)
                    for key, body in records.items()
                ],
            )
            while database.execute("SELECT total(size) FROM owners").fetchone()[0] > limit:
                database.execute(_EVICT)
            kept = database.execute(
                "SELECT count(*) FROM records WHERE owner = ? AND response = ?", (owner, response_id)
            )
            return bool(kept.fetchone()[0] == len(records))

        return await self._transaction(insert)

    async def load(self, owner: str, keys: Sequence[str]) -> dict[str, bytes]:
        def select(now_s: float) -> dict[str, bytes]:
            query = "UPDATE records SET used_s = ? WHERE owner = ? AND key = ? RETURNING key, body"
            return dict(row for key in keys for row in self._database.execute(query, (now_s, owner, key)))

        return await self._transaction(select)

    async def delete(self, owner: str, response_id: str) -> None:
        query = "DELETE FROM records WHERE owner = ? AND response = ?"
        await self._transaction(lambda _: self._database.execute(query, (owner, response_id)))

    async def _transaction(self, work: Callable[[float], _T]) -> _T:
        def run() -> _T:
            with self._lock, self._database as database:
                now_s = self._clock()
                database.execute("BEGIN IMMEDIATE")
                database.execute("DELETE FROM records WHERE made_s < ?", (now_s - self._options.store_age_s,))
                return work(now_s)

        return await asyncio.to_thread(run)


class RemoteStore:
    """A `ResponseStore` that runs as a Ray Serve deployment, through its handle."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def save(self, owner: str, response_id: str, records: Mapping[str, bytes]) -> bool:
        return bool(await self._handle.save.remote(owner, response_id, records))

    async def load(self, owner: str, keys: Sequence[str]) -> dict[str, bytes]:
        return dict(await self._handle.load.remote(owner, keys))

    async def delete(self, owner: str, response_id: str) -> None:
        await self._handle.delete.remote(owner, response_id)


@contextmanager
def shared(options: StoreOptions) -> Iterator[StoreOptions]:
    """Options under which several processes open the same store. A temporary one lasts for the block."""
    if options.store == "off":
        yield options
        return
    with tempfile.TemporaryDirectory(prefix="wholeturn-store-") as folder:
        if options.store == "temporary":
            options = replace(options, store=str(Path(folder, "responses.sqlite")))
        ResponseStore(options)  # so that a bad file is refused once, and the children find the tables made
        yield options


def _open(place: str) -> sqlite3.Connection:
    path = "" if place == "temporary" else os.path.expanduser(place)  # SQLite removes a nameless file itself
    if path:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds whole conversations
    database = sqlite3.connect(path, timeout=_BUSY_S, isolation_level=None, check_same_thread=False)
    with database:
        database.execute("BEGIN IMMEDIATE")
        if not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
            for statement in _TABLES.strip().splitlines():
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {_VERSION}")
    marks = database.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    if marks != (_APPLICATION, _VERSION):
        raise sqlite3.DatabaseError(f"it is not a store of responses in version {_VERSION}")
    for pragma in ("journal_mode = WAL", "synchronous = NORMAL", f"journal_size_limit = {16 * MIB}"):
        database.execute(f"PRAGMA {pragma}")
    return database
