"""Keeps tenants' prompts apart on llama-server, which has no salt for its prefix cache.

A job reuses what its slot read last. So we choose the slot, and allow reuse only if the same tenant was the
last to use it. That holds while this is the server's only client.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import eq


@dataclass(eq=False, slots=True)
class Slot:
    """One of the server's sequences, and whose prompt it holds."""

    id: int
    tenant: str | None = None  # None: not known
    tokens: Sequence[int] = ()


class Slots:
    """Lends each job the free slot that suits it best."""

    def __init__(self, count: int) -> None:
        self._free = [Slot(number) for number in range(count)]  # least recently used first
        self._available = asyncio.Semaphore(count)

    @asynccontextmanager
    async def lend(self, tenant: str, tokens: Sequence[int]) -> AsyncIterator[Slot]:
        """The caller sets the slot's tenant once the server has read the prompt, and not before."""

        def shared_tokens(slot: Slot) -> int:
            return sum(takewhile(bool, map(eq, slot.tokens, tokens))) if slot.tenant == tenant else 0

        async with self._available:
            slot = max(self._free, key=shared_tokens)
            if 10 * shared_tokens(slot) < len(tokens):  # llama-server's own threshold
                slot = self._free[0]
            self._free.remove(slot)
            slot.tokens = tokens
            try:
                yield slot
            finally:
                self._free.append(slot)
