"""llama-server's slots may share one context. When that overflows, it fails every request in it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class KvSemaphore:
    """Lets requests in, first come first served, while their tokens fit together."""

    def __init__(self, tokens: int) -> None:
        self.shared = False  # the server does not say, so this is learnt from its first overflow
        self._free = self._tokens = tokens
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, tokens: int) -> AsyncIterator[None]:
        tokens = min(tokens, self._tokens)
        async with self._queue:
            while self.shared and self._free < tokens:
                self._freed.clear()
                await self._freed.wait()
            self._free -= tokens
        try:
            yield
        finally:
            self._free += tokens
            self._freed.set()
