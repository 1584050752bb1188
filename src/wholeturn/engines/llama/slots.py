"""Keeps tenants' prompts apart on llama-server, which has no salt for its prefix cache.

A job reuses what its slot read last. So we choose the slot, and allow reuse only if the same tenant was the
last to use it. The server may have other clients, so each job leaves a label, which /slots shows.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from wholeturn.engines.http.connection import UNREADABLE, Connection, ServerError

LABEL = "n_discard"  # a field that matters only when a context is shifted


def label_for(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


async def labels(http: Connection) -> dict[int, tuple[int | None, bool]]:
    """By slot: its last job's label, and whether that job still runs. Empty if the route is turned off."""
    with suppress(ServerError, *UNREADABLE):
        slots = await http.json("/slots")
        return {slot["id"]: (slot.get("params", {}).get(LABEL), slot["is_processing"]) for slot in slots}
    return {}


@dataclass(eq=False, slots=True)
class ServerSlot:
    """One of the server's sequences, and whose prompt it holds."""

    id: int
    tenant: str | None = None  # None: not known
    tokens: Sequence[int] = ()


class Slots:
    """Lends each job the free slot that suits it best."""

    def __init__(self, http: Connection, count: int) -> None:
        self._http = http
        self._free = [ServerSlot(number) for number in range(count)]  # least recently used first
        self._available = asyncio.Semaphore(count)

    @asynccontextmanager
    async def lend(self, tenant: str, tokens: Sequence[int]) -> AsyncIterator[ServerSlot]:
        """The caller sets the slot's tenant once the server has read the prompt, and not before."""

        def shared_tokens(slot: ServerSlot) -> int:
            return sum(takewhile(bool, map(eq, slot.tokens, tokens))) if slot.tenant == tenant else 0

        async with self._available:
            shown, idle = await labels(self._http), []
            for slot in self._free:
                label, running = shown.get(slot.id, (None, False))
                if shown and label != label_for(slot.tenant or ""):
                    slot.tenant = None
                idle += [slot] if slot.tenant or not running else []
            slot = max(self._free, key=shared_tokens)
            if 10 * shared_tokens(slot) < len(tokens):  # llama-server's own threshold
                slot = (idle or self._free)[0]
            self._free.remove(slot)
            slot.tokens = tokens
            try:
                yield slot
            finally:
                self._free.append(slot)
