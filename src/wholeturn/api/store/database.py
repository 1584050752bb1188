"""The tables of stored responses. Every row has an owner, and no query crosses owners.

A conversation is a chain of *segments*, each a run of items named by the hash of the conversation up to
its end. Turns therefore share their history, whether a client refers to it or sends it again. A segment
lives as long as some response's conversation holds it.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec

from wholeturn.core.http import StoreOptions

_ROW_BYTES = 256  # a row's keys and index entries
_MAX_NEW_ITEMS = 4096  # a history is looked for only this far before the end of the input

SCHEMA = [
    "CREATE TABLE responses (owner, id, made_s, used_s, last_segment, size, body, UNIQUE (owner, id))",
    "CREATE INDEX responses_by_use ON responses (owner, used_s)",
    "CREATE INDEX responses_by_age ON responses (made_s)",
    "CREATE INDEX responses_by_segment ON responses (last_segment)",
    "CREATE TABLE items (owner, id, response, size, body, UNIQUE (owner, id))",
    "CREATE INDEX items_by_response ON items (owner, response)",
    "CREATE TABLE segments (owner, digest UNIQUE, parent, size, body)",
    "CREATE INDEX segments_by_parent ON segments (parent)",
    "CREATE TABLE sizes (owner PRIMARY KEY, size)",
    *(
        f"CREATE TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN "
        f"INSERT OR IGNORE INTO sizes VALUES ({row}.owner, 0); "
        f"UPDATE sizes SET size = size {sign} {row}.size WHERE owner = {row}.owner; END"
        for table in ("responses", "items", "segments")
        for event, row, sign in (("INSERT", "new", "+"), ("DELETE", "old", "-"))
    ),
]
# The key that holds the most gives way, so that one caller cannot push out the others' sessions.
_LEAST_WANTED = """SELECT owner, id FROM responses
WHERE owner = (SELECT owner FROM sizes ORDER BY size DESC LIMIT 1) ORDER BY used_s, rowid LIMIT 1"""
_UNUSED_SEGMENT = """SELECT parent FROM segments WHERE digest = :digest
AND NOT EXISTS (SELECT 1 FROM segments WHERE parent = :digest)
AND NOT EXISTS (SELECT 1 FROM responses WHERE last_segment = :digest)"""


class ResponseDatabase:
    """Saves, reads and deletes responses, each as a whole. Reading writes nothing, so it needs no space."""

    def __init__(
        self, connection: sqlite3.Connection, options: StoreOptions, clock: Callable[[], float]
    ) -> None:
        self._connection = connection
        self._execute = connection.execute
        self._options = options
        self._clock = clock
        self._read_s: dict[tuple[str, str], float] = {}  # recorded as `used_s` by the next save

    def wait_for_locks(self, wait_s: float) -> None:
        self._execute(f"PRAGMA busy_timeout = {max(0, int(wait_s * 1000))}")

    def save(
        self, owner: str, response_id: str, body: bytes, given: bytes, output: Mapping[str, bytes]
    ) -> bool:
        """Store a response, its input as a JSON array, and its output by id. False if it is too large."""
        if len(body) + len(given) > self._options.store_bytes:
            return False
        with self._writing():
            self._connection.executemany(
                "UPDATE responses SET used_s = ? WHERE owner = ? AND id = ?",
                [(read_s, *key) for key, read_s in self._read_s.items()],
            )
            self._read_s.clear()
            self._remove(owner, response_id)  # a caller may choose the id, and use it again
            last = self.add_conversation(owner, split(given), list(output.values()))
            self.add_response(owner, response_id, self._clock(), self._clock(), last, body, output)
            while self._execute("SELECT total(size) FROM sizes").fetchone()[0] > self._options.store_bytes:
                evicted = self._execute(_LEAST_WANTED).fetchone()
                if evicted == (owner, response_id):
                    self._connection.rollback()
                    return False
                self._remove(*evicted)
        return True

    def response(self, owner: str, response_id: str) -> bytes | None:
        return self._column("body", owner, response_id)

    def conversation(self, owner: str, response_id: str) -> bytes | None:
        """Every item up to the end of the response, as a JSON array."""
        bodies = []
        with self._connection:
            self._execute("BEGIN")  # so that no other process removes a segment meanwhile
            digest = self._column("last_segment", owner, response_id)
            while digest:
                query = "SELECT parent, body FROM segments WHERE digest = ?"
                digest, body = self._execute(query, (digest,)).fetchone()
                bodies.append(body)
        return b"[%b]" % b",".join(reversed(bodies)) if bodies else None

    def items(self, owner: str, item_ids: Sequence[str]) -> dict[str, bytes]:
        query = "SELECT id, response, body FROM items WHERE owner = ? AND id = ?"
        with self._connection:
            self._execute("BEGIN")
            rows = [row for item_id in item_ids for row in self._execute(query, (owner, item_id))]
            return {item_id: body for item_id, response, body in rows if self._column("id", owner, response)}

    def delete(self, owner: str, response_id: str) -> bool:
        if not self._column("id", owner, response_id):
            return False
        with self._writing():
            self._remove(owner, response_id)
        return True

    def remove_expired(self) -> None:
        with self._writing():
            pass

    def add_response(
        self,
        owner: str,
        response_id: str,
        made_s: float,
        used_s: float,
        last_segment: bytes | None,
        body: bytes | None,
        output: Mapping[str, bytes],
    ) -> None:
        row = (owner, response_id, made_s, used_s, last_segment, len(body or b"") + _ROW_BYTES, body)
        self._execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self._connection.executemany(
            "INSERT INTO items VALUES (?, ?, ?, ?, ?)",
            [(owner, item_id, response_id, len(item) + _ROW_BYTES, item) for item_id, item in output.items()],
        )

    def add_conversation(self, owner: str, given: Sequence[bytes], output: Sequence[bytes]) -> bytes | None:
        """Add the items that no segment holds yet, and return the last segment's digest.

        Input and output get a segment each, since clients that send a history again respell the output.
        """
        items, running = [*given, *output], hashlib.sha256(owner.encode())
        digests: list[bytes | None] = [None]  # of each number of items
        for item in items:
            running.update(b"\n" + item)
            digests.append(running.digest())
        query = "SELECT 1 FROM segments WHERE digest = ?"
        lengths = range(len(items), 0, -1)[:_MAX_NEW_ITEMS]
        stored = next((n for n in lengths if self._execute(query, (digests[n],)).fetchone()), 0)
        for end in (len(given), len(items)):
            if end > stored:
                body = b",".join(items[stored:end])
                row = (owner, digests[end], digests[stored], len(body) + _ROW_BYTES, body)
                self._execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?)", row)
                stored = end
        return digests[-1]

    def _column(self, name: str, owner: str, response_id: str) -> bytes | None:
        """A column of a response that has not expired, which then counts as used."""
        query = f"SELECT {name} FROM responses WHERE owner = ? AND id = ? AND made_s >= ?"
        for (value,) in self._execute(query, (owner, response_id, self._oldest_s())).fetchall():
            self._read_s[owner, response_id] = self._clock()
            return value  # type: ignore[no-any-return]
        return None

    def _oldest_s(self) -> float:
        return self._clock() - self._options.store_age_s

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A transaction that begins by removing what has expired."""
        with self._connection:
            self._execute("BEGIN IMMEDIATE")
            query = "SELECT owner, id FROM responses WHERE made_s < ?"
            for expired in self._execute(query, (self._oldest_s(),)).fetchall():
                self._remove(*expired)
            yield

    def _remove(self, *key: str) -> None:
        row = self._execute("SELECT last_segment FROM responses WHERE owner = ? AND id = ?", key).fetchone()
        self._execute("DELETE FROM responses WHERE owner = ? AND id = ?", key)
        self._execute("DELETE FROM items WHERE owner = ? AND response = ?", key)
        while row and (digest := row[0]):
            if row := self._execute(_UNUSED_SEGMENT, {"digest": digest}).fetchone():
                self._execute("DELETE FROM segments WHERE digest = ?", (digest,))


def split(array: bytes) -> list[bytes]:
    """The items of a JSON array, as they are spelled."""
    return [bytes(item) for item in msgspec.json.decode(array, type=list[msgspec.Raw])]
