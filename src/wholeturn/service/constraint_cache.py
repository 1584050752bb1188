"""Constraints and tools that have been prepared, or refused, so that each is worked on only once.

A hit is quick, and so would show what others have sent. Each tenant therefore has entries of its own.
"""

import asyncio
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from cachetools import LRUCache, TTLCache

from wholeturn.constraints import JsonChecker
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.policy import JsonLayout
from wholeturn.core.request import Chat, NamedTool, Request, Tool
from wholeturn.planning.compiling import CompiledConstraint
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.service.clock import loop_time
from wholeturn.service.metrics import Metrics
from wholeturn.service.tasks import (
    CompileTask,
    PackedTool,
    ToolsTask,
    WorkerLost,
    Workers,
    digest,
    time_limit_s,
    tool_key,
)

# The memory of a checker or a compiled constraint for each byte of its pickle: rough, high guesses.
_BYTES_PER_PICKLED_BYTE, _BYTES_PER_TOOL, _BYTES_PER_ENTRY = 16, 8 * 1024, 128 * 1024
_TOOLS_PER_BATCH = 16  # long lists take turns at the workers, and what a caller leaves behind is kept
_HEAVY_CPU_S, _TOOL_CPU_S = 0.1, 0.02  # many light tools do not make a heavy constraint
# A long list of tools is compiled with only those that get called, until it has proved to be worth more.
_FEW_TOOLS, _USES_BEFORE_IN_FULL = 16, 8
_TOKEN_ALLOWANCE_S = 0.0005  # about ten times the usual
_SLOW_OVERRUN_S, _MAX_OVERRUN_S = 0.05, 5.0


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A compiled constraint, and what its turns have cost."""

    spec: ConstraintSpec
    compiled: CompiledConstraint
    size_bytes: int
    uses: int = 0
    heavy: bool = False  # it was slow to compile, so its turns may be slow too
    slip_rate: float | None = None  # the share of its unmasked turns that wrote an illegal token lately
    overrun_s: float = 0.0  # CPU time that its turns took lately, beyond their allowance
    compiling: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def slow(self) -> bool:
        """Whether its turns should do their work off the event loop."""
        return self.heavy or self.overrun_s > _SLOW_OVERRUN_S

    def charge(self, cpu_s: float, tokens: int) -> None:
        """Count a turn's work. Quick work lowers the overrun, so one garbage collection is soon forgotten."""
        self.overrun_s = min(max(self.overrun_s + cpu_s - tokens * _TOKEN_ALLOWANCE_S, 0), _MAX_OVERRUN_S)


@dataclass(slots=True)
class _KeptTool:
    """Its checker is many times as large as its pickle, so it lives only while a `CacheEntry` uses it."""

    packed: PackedTool
    _in_use: Callable[[], JsonChecker | None] = lambda: None

    @property
    def checker(self) -> JsonChecker:
        checker: JsonChecker = self._in_use() or pickle.loads(self.packed.pickled)
        self._in_use = weakref.ref(checker)
        return checker

    @property
    def size_bytes(self) -> int:
        return len(self.packed.pickled) * _BYTES_PER_PICKLED_BYTE + _BYTES_PER_TOOL


@dataclass(slots=True)
class _Pending:
    task: asyncio.Task[CacheEntry]
    waiters: int = 0


class ConstraintCache:
    """Gives the `CacheEntry` for a constraint, from memory or from a worker."""

    def __init__(self, workers: Workers, limits: Limits, metrics: Metrics) -> None:
        self._workers = workers
        self._limits = limits
        self._metrics = metrics
        self._ready: LRUCache[bytes, CacheEntry] = LRUCache(
            limits.plan_cache_bytes, lambda kept: kept.size_bytes
        )
        self._tools: LRUCache[tuple[str, bytes], _KeptTool] = LRUCache(
            limits.tool_cache_bytes, lambda kept: kept.size_bytes
        )
        self._refused: TTLCache[bytes, tuple[type[RequestError], str, str | None]] = TTLCache(
            limits.refusal_cache_entries, limits.refusal_life_s, loop_time
        )
        self._pending: dict[bytes, _Pending] = {}

    async def for_request(self, request: Request, json_layout: JsonLayout) -> CacheEntry:
        """Deferring a tool cuts a job in two, which would change a seeded answer and show in a trace."""
        spec, chat = ConstraintSpec.of(request, json_layout), request.prompt
        steady = request.sampling.seed is not None or request.extras.trace
        if (
            isinstance(chat, Chat)
            and len(self._callable(spec)) > _FEW_TOOLS
            and not (steady or spec.constraint)
        ):
            if entry := self._ready.get(digest((request.tenant, spec))):
                return entry
            called = (call.name for message in chat.messages for call in message.calls)
            entry = await self.with_tools(replace(spec, in_full=()), called, request.tenant)
            entry.uses += 1
            if entry.uses <= _USES_BEFORE_IN_FULL:
                return entry
        return await self.get(spec, request.tenant)

    async def with_tools(self, spec: ConstraintSpec, names: Iterable[str], tenant: str) -> CacheEntry:
        """The constraint with these tools in full too."""
        in_full = {*(spec.in_full or ()), *names}.intersection(tool.name for tool in spec.tools)
        return await self.get(replace(spec, in_full=tuple(sorted(in_full))), tenant)

    async def get(self, spec: ConstraintSpec, tenant: str = "") -> CacheEntry:
        """Callers with the same constraint share the work, which stops when the last of them leaves."""
        key = digest((tenant, spec))
        if entry := self._ready.get(key):
            return entry
        if refusal := self._refused.get(key):
            raise refusal[0](*refusal[1:])
        if (pending := self._pending.get(key)) is None:
            pending = self._pending[key] = _Pending(asyncio.create_task(self._prepare(key, spec, tenant)))
            pending.task.add_done_callback(lambda done: done.cancelled() or done.exception())
        pending.waiters += 1
        try:
            return await asyncio.shield(pending.task)
        finally:
            pending.waiters -= 1
            if not pending.waiters:
                self._pending.pop(key).task.cancel()

    async def _prepare(self, key: bytes, spec: ConstraintSpec, tenant: str) -> CacheEntry:
        param = spec.constraint.param if spec.constraint else "tools"
        try:
            tools, missing = await self._gather_tools(spec, tenant)
            known = {key: kept.packed for key, kept in tools.items()}
            result = await self._workers.do(CompileTask(spec, known, missing), tenant)
        except RequestError as error:
            if isinstance(error, WorkerLost):
                self._metrics.preparation_kills.inc()
                error = WorkerLost(f"{param} is too complex: {error}. Simplify it", param)
            self._refused[key] = type(error), error.message, error.param
            raise error from None
        cpu_s = result.cpu_s + sum(packed.cpu_s for packed in known.values())
        tools |= self._keep(result.admitted, tenant)
        compiled = result.compiled
        if tenant and (grammar := compiled.grammar):  # so that no compiler, here or in an engine, shares it
            compiled = replace(compiled, grammar=grammar.salted(digest(tenant).hex()))
        checkers = {name: tools[key].checker for name, key in result.tool_keys.items()}
        size_bytes = len(pickle.dumps(compiled)) * _BYTES_PER_PICKLED_BYTE + _BYTES_PER_ENTRY
        entry = CacheEntry(
            spec,
            replace(compiled, answer=replace(compiled.answer, tools=checkers)),
            size_bytes + sum(kept.size_bytes for kept in tools.values()),  # it keeps them alive
            heavy=cpu_s > _HEAVY_CPU_S + _TOOL_CPU_S * len(spec.tools),
        )
        if entry.size_bytes <= self._ready.maxsize:
            self._ready[key] = entry
        return entry

    async def _gather_tools(self, spec: ConstraintSpec, tenant: str) -> tuple[dict[bytes, _KeptTool], int]:
        """The tools that have been admitted, and how many are left for the `CompileTask`."""
        missing = {tool_key(tool, spec): tool for tool in self._callable(spec)}
        tools: dict[bytes, _KeptTool] = {}
        limit_s = left_s = time_limit_s(len(spec.tools), self._limits)
        while True:  # looked up each time, since another request may be admitting the same tools
            tools |= {key: kept for key in missing if (kept := self._tools.get((tenant, key)))}
            missing = {key: tool for key, tool in missing.items() if key not in tools}
            if len(missing) <= _TOOLS_PER_BATCH:
                return tools, len(missing)
            batch = tuple(missing.pop(key) for key in list(missing)[:_TOOLS_PER_BATCH])
            admitted = await self._workers.do(
                ToolsTask(replace(spec, tools=batch, tool_choice="auto"), len(spec.tools), len(batch)), tenant
            )
            tools |= self._keep(admitted, tenant)
            if (left_s := left_s - sum(packed.cpu_s for packed in admitted.values())) < 0:
                raise WorkerLost(f"it was not ready within {limit_s:g} s (--prepare-timeout-s)")

    def _callable(self, spec: ConstraintSpec) -> list[Tool]:
        choice = spec.tool_choice
        if choice == "none" or len(spec.tools) > self._limits.max_tools:
            return []
        return [tool for tool in spec.tools if not isinstance(choice, NamedTool) or tool.name == choice.name]

    def _keep(self, admitted: Mapping[bytes, PackedTool], tenant: str) -> dict[bytes, _KeptTool]:
        tools = {key: _KeptTool(packed) for key, packed in admitted.items()}
        self._tools.update(
            {(tenant, key): kept for key, kept in tools.items() if kept.size_bytes <= self._tools.maxsize}
        )
        self._metrics.tools_prepared.inc(len(tools))
        return tools
