"""Contracts and tools, prepared once: most requests find their own here, and a bad one is refused at once."""

import asyncio
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from cachetools import LRUCache, TTLCache

from wholeturn.constraints import JsonChecker
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import NamedTool, Tool
from wholeturn.planning.compiling import Contract
from wholeturn.planning.tool_admission import Terms
from wholeturn.service.metrics import Metrics
from wholeturn.service.tasks import (
    Commission,
    PackedTool,
    ToolBatch,
    WorkerLost,
    Workers,
    digest,
    time_limit_s,
    tool_key,
)

# The memory of a checker against its pickle, and of a contract against its grammar: rough, high guesses.
_BYTES_A_BYTE, _BYTES_A_TOOL, _BYTES_AN_ENTRY = 16, 8 * 1024, 128 * 1024
_TOOLS_A_BATCH = 16  # long lists take turns at the workers, and what a caller leaves behind is kept
_HEAVY_CPU_S, _TOOL_CPU_S = 0.1, 0.02  # many light tools do not make a heavy contract
_TOKEN_ALLOWANCE_S = 0.0005  # about ten times the usual
_SLOW_OVERRUN_S, _MAX_OVERRUN_S = 0.05, 5.0


@dataclass(eq=False, slots=True)
class Entry:
    key: bytes
    param: str
    contract: Contract
    size_bytes: int
    heavy: bool = False  # it was slow to draw up, so its turns may be slow too
    overrun_s: float = 0.0  # CPU time that its turns took lately, beyond their allowance
    compiling: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def slow(self) -> bool:
        """Whether its turns should do their work off the event loop."""
        return self.heavy or self.overrun_s > _SLOW_OVERRUN_S

    def charge(self, cpu_s: float, tokens: int) -> None:
        """Quick work pays off slow work, so one long output or one garbage collection is soon forgotten."""
        self.overrun_s = min(max(self.overrun_s + cpu_s - tokens * _TOKEN_ALLOWANCE_S, 0), _MAX_OVERRUN_S)


@dataclass(frozen=True)
class _KeptTool:
    packed: PackedTool

    @cached_property
    def checker(self) -> JsonChecker:
        checker: JsonChecker = pickle.loads(self.packed.pickled)
        return checker

    @property
    def size_bytes(self) -> int:
        return len(self.packed.pickled) * _BYTES_A_BYTE + _BYTES_A_TOOL


@dataclass(slots=True)
class _Pending:
    task: asyncio.Task[Entry]
    waiters: int = 0


class Contracts:
    def __init__(self, workers: Workers, limits: Limits, metrics: Metrics) -> None:
        self._workers = workers
        self._limits = limits
        self._metrics = metrics
        self._ready: LRUCache[bytes, Entry] = LRUCache(limits.plan_cache_bytes, lambda kept: kept.size_bytes)
        self._tools: LRUCache[bytes, _KeptTool] = LRUCache(
            limits.tool_cache_bytes, lambda kept: kept.size_bytes
        )
        self._refused: TTLCache[bytes, tuple[type[RequestError], str, str | None]] = TTLCache(
            limits.refusal_cache_entries, limits.refusal_life_s, lambda: asyncio.get_running_loop().time()
        )
        self._pending: dict[bytes, _Pending] = {}

    async def get(self, terms: Terms) -> Entry:
        """Callers with the same terms share the work, which stops when the last of them leaves."""
        key = digest(terms)
        if entry := self._ready.get(key):
            return entry
        if refusal := self._refused.get(key):
            raise refusal[0](*refusal[1:])
        if (pending := self._pending.get(key)) is None:
            pending = self._pending[key] = _Pending(asyncio.create_task(self._prepare(key, terms)))
            pending.task.add_done_callback(lambda done: done.cancelled() or done.exception())
        pending.waiters += 1
        try:
            return await asyncio.shield(pending.task)
        finally:
            pending.waiters -= 1
            if not pending.waiters:
                self._pending.pop(key).task.cancel()

    async def _prepare(self, key: bytes, terms: Terms) -> Entry:
        param = terms.constraint.param if terms.constraint else "tools"
        try:
            tools, missing = await self._gather_tools(terms)
            known = {key: kept.packed for key, kept in tools.items()}
            draft = await self._workers.do(Commission(terms, known, missing))
        except RequestError as error:
            if isinstance(error, WorkerLost):
                self._metrics.preparation_kills.inc()
                error = WorkerLost(f"{param} is too complex: {error}. Simplify it", param)
            self._refused[key] = type(error), error.message, error.param
            raise error from None
        cpu_s = draft.cpu_s + sum(packed.cpu_s for packed in known.values())
        tools |= self._keep(draft.admitted)
        contract = draft.contract
        checkers = {name: tools[key].checker for name, key in draft.tool_keys.items()}
        size_bytes = len(pickle.dumps(contract)) * _BYTES_A_BYTE + _BYTES_AN_ENTRY
        entry = Entry(
            key,
            param,
            replace(contract, answer=replace(contract.answer, tools=checkers)),
            size_bytes + sum(kept.size_bytes for kept in tools.values()),  # it may outlive their places
            heavy=cpu_s > _HEAVY_CPU_S + _TOOL_CPU_S * len(terms.tools),
        )
        if entry.size_bytes <= self._ready.maxsize:
            self._ready[key] = entry
        return entry

    async def _gather_tools(self, terms: Terms) -> tuple[dict[bytes, _KeptTool], int]:
        """The tools that have been admitted, and how many are left for the contract's own task."""
        missing = {tool_key(tool, terms): tool for tool in self._callable(terms)}
        tools: dict[bytes, _KeptTool] = {}
        limit_s = left_s = time_limit_s(len(terms.tools), self._limits)
        while True:  # looked up each time, since another request may be admitting the same tools
            tools |= {key: kept for key in missing if (kept := self._tools.get(key))}
            missing = {key: tool for key, tool in missing.items() if key not in tools}
            if len(missing) <= _TOOLS_A_BATCH:
                return tools, len(missing)
            batch = tuple(missing.pop(key) for key in list(missing)[:_TOOLS_A_BATCH])
            admitted = await self._workers.do(
                ToolBatch(replace(terms, tools=batch, tool_choice="auto"), limit_s)
            )
            tools |= self._keep(admitted)
            if (left_s := left_s - sum(packed.cpu_s for packed in admitted.values())) < 0:
                raise WorkerLost(f"it was not ready within {limit_s:g} s (--prepare-timeout-s)")

    def _callable(self, terms: Terms) -> list[Tool]:
        choice = terms.tool_choice
        if choice == "none" or len(terms.tools) > self._limits.max_tools:
            return []
        return [tool for tool in terms.tools if not isinstance(choice, NamedTool) or tool.name == choice.name]

    def _keep(self, admitted: Mapping[bytes, PackedTool]) -> dict[bytes, _KeptTool]:
        tools = {key: _KeptTool(packed) for key, packed in admitted.items()}
        self._tools.update(
            {key: kept for key, kept in tools.items() if kept.size_bytes <= self._tools.maxsize}
        )
        self._metrics.tools_prepared.inc(len(tools))
        return tools
