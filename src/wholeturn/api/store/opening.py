"""Opens a store's file, and creates or upgrades its tables. The SQL needs no newer SQLite than Python."""

import os
import sqlite3
import weakref
from collections.abc import Callable

import msgspec

from wholeturn.api.store.database import SCHEMA, ResponseDatabase, split
from wholeturn.core.http import StoreOptions

_VERSION = 2
_APPLICATION = int.from_bytes(b"WTRN")


def open_database(options: StoreOptions, clock: Callable[[], float]) -> ResponseDatabase:
    # A database with no name is in a file that SQLite has unlinked, so not even a kill leaves it behind.
    path = "" if options.store == "temporary" else os.path.expanduser(options.store)
    if path:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds whole conversations
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    database = ResponseDatabase(connection, options, clock)
    weakref.finalize(database, connection.close)
    version = _version(connection)

    # Deleted text is overwritten, and no write-ahead log keeps a copy of it.
    for pragma in ("secure_delete = ON", "journal_mode = DELETE", "synchronous = NORMAL"):
        connection.execute(f"PRAGMA {pragma}").fetchall()
    if version != _VERSION:
        _upgrade(connection, database)
    return database


def _version(connection: sqlite3.Connection) -> int:
    """0 for an empty file."""
    if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
        return 0
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    application = connection.execute("PRAGMA application_id").fetchone()  # None before SQLite 3.7.17
    if application not in (None, (_APPLICATION,)) or version not in (1, _VERSION):
        raise sqlite3.DatabaseError(f"it is not a store of responses in version 1 or {_VERSION}")
    return int(version)


def _upgrade(connection: sqlite3.Connection, database: ResponseDatabase) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if (version := _version(connection)) == _VERSION:
            return  # another process was quicker
        for statement in SCHEMA:
            connection.execute(statement)
        if version == 1:
            _copy_version_1(connection, database)
        connection.execute(f"PRAGMA application_id = {_APPLICATION}")
        connection.execute(f"PRAGMA user_version = {_VERSION}")
    if version == 1:
        connection.execute("VACUUM")  # frees the space of repeated histories, and of text deleted earlier


def _copy_version_1(connection: sqlite3.Connection, database: ResponseDatabase) -> None:
    """Version 1 had a record for a response, its conversation and each item, and evicted them singly."""
    responses = "SELECT owner, response, min(made_s), max(used_s) FROM records GROUP BY 1, 2 ORDER BY 3"
    for owner, response_id, made_s, used_s in connection.execute(responses).fetchall():
        query = "SELECT key, body FROM records WHERE owner = ? AND response = ?"
        records = dict(connection.execute(query, (owner, response_id)))
        body = records.pop(f"response/{response_id}", None)
        items = split(records.pop(f"conversation/{response_id}", b"[]"))
        given = len(items) - len(msgspec.json.decode(body)["output"] if body and items else ())
        last = database.add_conversation(owner, items[:given], items[given:])
        output = {key.removeprefix("item/"): item for key, item in records.items()}
        database.add_response(owner, response_id, made_s, used_s, last, body, output)
    connection.execute("DROP TABLE records")
    connection.execute("DROP TABLE owners")
