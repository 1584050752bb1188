"""Contracts, made once: the usual request finds its own here, and a bad one is refused at once."""

import asyncio
import hashlib
import pickle
from dataclasses import dataclass

from cachetools import LRUCache, TTLCache

from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.service.metrics import Metrics
from wholeturn.service.planning import WorkerLost, Workers
from wholeturn.turn.contract import Contract
from wholeturn.turn.offer import Terms

_REFUSAL_LIFE_S = 3600  # a time-out may have been the machine's fault
# A contract's objects, validators and grammars, against the size of its terms: a rough, high guess.
_BYTES_A_BYTE, _BYTES_AN_ENTRY = 64, 128 * 1024
_TOKEN_ALLOWANCE_S = 0.0005  # about ten times the usual
_SLOW_OVERRUN_S, _MAX_OVERRUN_S = 0.05, 5.0


@dataclass(eq=False, slots=True)
class Entry:
    key: bytes
    param: str
    contract: Contract
    size_bytes: int
    overrun_s: float = 0.0  # CPU time that its turns took lately, beyond their allowance

    @property
    def slow(self) -> bool:
        """Whether its turns should do their work off the event loop."""
        return self.contract.heavy or self.overrun_s > _SLOW_OVERRUN_S

    def charge(self, cpu_s: float, tokens: int) -> None:
        """Quick work pays off slow work, so one long output or one garbage collection is soon forgotten."""
        self.overrun_s = min(max(self.overrun_s + cpu_s - tokens * _TOKEN_ALLOWANCE_S, 0), _MAX_OVERRUN_S)


class Contracts:
    def __init__(self, workers: Workers, limits: Limits, metrics: Metrics) -> None:
        self._workers = workers
        self._limits = limits
        self._metrics = metrics
        self._ready: LRUCache[bytes, Entry] = LRUCache(
            limits.plan_cache_bytes, lambda entry: entry.size_bytes
        )
        self._refused: TTLCache[bytes, tuple[type[RequestError], str, str | None]] = TTLCache(
            limits.refusal_cache_entries, _REFUSAL_LIFE_S, lambda: asyncio.get_running_loop().time()
        )
        self._crashes: LRUCache[bytes, set[int]] = LRUCache(limits.refusal_cache_entries)
        self._pending: dict[bytes, asyncio.Task[Entry]] = {}

    async def get(self, terms: Terms) -> Entry:
        pickled = pickle.dumps(terms)
        key = hashlib.sha256(pickled).digest()
        param = terms.constraint.param if terms.constraint else "tools"
        if len(self._crashes.get(key, ())) >= self._limits.max_crashes:
            raise RequestError(
                f"{param} is refused: it was in use each of the last {self._limits.max_crashes} times "
                "that the engine crashed (--max-crashes)",
                param,
            )
        if refusal := self._refused.get(key):
            raise refusal[0](*refusal[1:])
        if entry := self._ready.get(key):
            return entry
        if key not in self._pending:
            task = self._pending[key] = asyncio.create_task(self._prepare(key, param, terms, len(pickled)))
            task.add_done_callback(
                lambda done: (self._pending.pop(key), done.cancelled() or done.exception())
            )
        return await asyncio.shield(self._pending[key])

    def blame(self, entry: Entry, crash: int) -> None:
        """`entry` was in flight at a crash. Masks run inside the engine, so it may have been the cause."""
        if entry.contract.grammar:
            self._crashes.setdefault(entry.key, set()).add(crash)

    def clear_of_blame(self, entry: Entry) -> None:
        self._crashes.pop(entry.key, None)

    async def _prepare(self, key: bytes, param: str, terms: Terms, size: int) -> Entry:
        try:
            contract = await self._workers.do(terms)
        except RequestError as error:
            if isinstance(error, WorkerLost):
                self._metrics.preparation_kills.inc()
                error = WorkerLost(f"{param} is too complex: {error}. Simplify it", param)
            self._refused[key] = type(error), error.message, error.param
            raise error from None
        assert isinstance(contract, Contract)
        entry = Entry(key, param, contract, size * _BYTES_A_BYTE + _BYTES_AN_ENTRY)
        if entry.size_bytes <= self._ready.maxsize:
            self._ready[key] = entry
        return entry
