"""Keeps tenants' prompts apart on llama-server, which has no salt for its prefix cache.

A job reuses what its slot read last. So we choose the slot, and allow reuse only if the same tenant was the
last to use it.

An upstream may have other front ends, so each job leaves its tenant's label, which /slots shows. Another
front end may have read that label just now, and be about to reuse the slot. So a slot changes tenants by
Fischer's protocol: we empty it under a label of our own, wait for such a job to land, and look again.
"""

import asyncio
import random
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from wholeturn.engines.http.connection import UNREADABLE, Connection, ServerError

LABEL = "n_discard"  # a field that matters only when a context is shifted
_LANDING_S = 0.2  # far more than lies between reading a label and sending the job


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

    def __init__(self, http: Connection, count: int, private: bool) -> None:
        self._http = http
        self._private = private
        self._free = [ServerSlot(number) for number in range(count)]  # least recently used first
        self._available = asyncio.Semaphore(count)

    @asynccontextmanager
    async def lend(self, tenant: str, tokens: Sequence[int]) -> AsyncIterator[ServerSlot]:
        """The caller sets the slot's tenant once the server has read the prompt, and not before."""

        def shared_tokens(slot: ServerSlot) -> int:
            return sum(takewhile(bool, map(eq, slot.tokens, tokens))) if slot.tenant == tenant else 0

        async with self._available:
            idle = self._free if self._private else await self._idle(tenant)
            slot = max(self._free, key=shared_tokens)
            if 10 * shared_tokens(slot) < len(tokens):  # llama-server's own threshold
                slot = (idle or self._free)[0]
            self._free.remove(slot)
            slot.tokens = tokens
            try:
                if not (self._private or slot.tenant == tenant):
                    await self._take_over(slot)
                yield slot
            finally:
                self._free.append(slot)

    async def _idle(self, tenant: str) -> list[ServerSlot]:
        """The free slots that run no other client's job. Their labels say whose prompts they hold."""
        shown, idle = await labels(self._http), []
        for slot in self._free:
            label, running = shown.get(slot.id, (None, False))
            if label != label_for(slot.tenant or ""):
                slot.tenant, slot.tokens = tenant if label == label_for(tenant) else None, ()
            idle += [slot] if slot.tokens or not running else []
        return idle

    async def _take_over(self, slot: ServerSlot) -> None:
        slot.tenant = None
        emptying = {"prompt": slot.tokens[:1], "n_predict": 1, "id_slot": slot.id, "cache_prompt": False}
        while True:
            await self._http.json("/completion", emptying | {LABEL: (ours := random.getrandbits(31))})
            await asyncio.sleep(_LANDING_S)
            if (await labels(self._http)).get(slot.id, (None,))[0] in (ours, None):
                return
            await asyncio.sleep(random.uniform(0, 4 * _LANDING_S))  # or two would undo each other for ever
