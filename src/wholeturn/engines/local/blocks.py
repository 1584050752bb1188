"""The KV cache's bookkeeping: who holds each block, and which blocks can be found again by content.

A block is free, held by one or more sequences, or idle: held by none but still worth finding. A
published block is full and is never written again, so sharing it needs no copy.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

_FIRST_SHARE = 32  # of a sparing pool's blocks, one in this many may be idle at first
_IDLE_CONVERSATIONS = 4  # or this many times the longest sequence


def chain_digest(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and by everything that precedes them."""
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()


class BlockPool:
    """Hands out KV blocks, counts their holders, and finds full ones by their content.

    A `sparing` pool is one whose blocks take memory only once they are used. It reuses idle blocks before it
    takes new ones, and keeps twice as many whenever it finds that it let go of one too soon.
    """

    def __init__(self, count: int, sparing: bool = False) -> None:
        self.count = count
        self._most_idle = count // _FIRST_SHARE if sparing else count
        self._let_go: set[bytes] = set()  # to spare memory
        self._holders = [0] * count
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.available / self.count

    def allocate(self) -> int:
        if not self._free:
            self.withdraw(next(iter(self._idle)))
        elif len(self._idle) > self._most_idle:
            if len(self._let_go) > self.count:
                self._let_go.clear()
            self._let_go.add(self._digests[oldest := next(iter(self._idle))])
            self.withdraw(oldest)
        block = self._free.pop()
        self._holders[block] = 1
        return block

    def share(self, digest: bytes) -> int | None:
        """Take a hold on the published block with this content, if there is one."""
        block = self._by_digest.get(digest)
        if block is not None:
            self._idle.pop(block, None)
            self._holders[block] += 1
        elif digest in self._let_go:
            self._most_idle *= 2
            self._let_go.clear()
        return block

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def withdraw(self, block: int) -> None:
        """Let nobody find this block again."""
        if (digest := self._digests.pop(block, None)) is not None:
            del self._by_digest[digest]
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        self._most_idle = max(self._most_idle, _IDLE_CONVERSATIONS * len(blocks))
        # Last first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            assert self._holders[block] > 0, "a block was released twice"
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._digests:
                self._idle[block] = None
            else:
                self._free.append(block)
