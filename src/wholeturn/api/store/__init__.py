"""Stored responses: one SQLite database, bounded in size and age, that every front end shares.

database.py  the tables, and what is done to them
opening.py   creating a file, and bringing one of version 1 up to date
"""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from wholeturn.api.store.opening import open_database
from wholeturn.core.errors import SetupError, WholeturnError
from wholeturn.core.http import StoreOptions

logger = logging.getLogger(__name__)

Operation = Literal["save", "response", "conversation", "items", "delete"]
# Runs the method of `ResponseDatabase` of that name: here, in the supervisor, or in a Ray deployment.
Store = Callable[..., Awaitable[Any]]

_WAIT_S = 5.0  # for a lock that another program holds, counted from the call
_SWEEP_EVERY_S = 600.0


class StoreUnavailable(WholeturnError):
    """The store is locked by another program, or its disk has failed or is full."""

    status = 503
    code = "store_unavailable"


class ResponseStore:
    """A `ResponseDatabase` on a thread of its own, so that a lock holds up only those who use the store."""

    def __init__(self, options: StoreOptions, clock: Callable[[], float] = time.time) -> None:
        self._thread = ThreadPoolExecutor(1, "wholeturn-store")
        self._next_sweep: asyncio.TimerHandle | None = None
        try:
            self._database = open_database(options, clock)
        except (sqlite3.Error, OSError) as error:
            raise SetupError(f"--store {options.store} cannot be used: {error}") from error

    async def run(self, operation: Operation, *arguments: object) -> Any:
        deadline_s = time.monotonic() + _WAIT_S
        self._next_sweep = self._next_sweep or self._sweep_later()

        def work() -> Any:
            self._database.wait_for_locks(deadline_s - time.monotonic())
            return getattr(self._database, operation)(*arguments)

        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except sqlite3.Error as error:
            logger.error("The store of responses failed: %s", error)
            raise StoreUnavailable(f"The store of responses cannot be used now: {error}.") from error

    def _sweep_later(self) -> asyncio.TimerHandle:
        """Each write removes what has expired, but an idle server must forget too."""

        def sweep() -> None:
            self._thread.submit(self._database.remove_expired)  # if it fails, the next one tries again
            self._next_sweep = self._sweep_later()

        return asyncio.get_running_loop().call_later(_SWEEP_EVERY_S, sweep)


def open_store(options: StoreOptions) -> Store | None:
    return None if options.store == "off" else ResponseStore(options).run
