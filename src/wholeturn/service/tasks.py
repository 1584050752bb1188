"""The work on a caller's input that may hang or crash, and so runs in worker processes."""

import hashlib
import io
import pickle
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, overload

from cachetools import LRUCache

from wholeturn.constraints import JsonChecker
from wholeturn.core.errors import EngineUnavailable, RequestError
from wholeturn.core.job import ImageFile
from wholeturn.core.limits import Limits
from wholeturn.core.request import ImageInput, Request, Tool
from wholeturn.grammar.guide import Compiler
from wholeturn.images.decoding import decode
from wholeturn.model.loading import Model
from wholeturn.planning.check import CheckReport, examine
from wholeturn.planning.compiling import CompiledConstraint, compile_constraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt, render_prompt
from wholeturn.planning.tool_admission import ConstraintSpec, admit_offered, admit_tools

_TOOLS_PER_TIMEOUT = 128  # each tool is a schema of its own, so a long list honestly needs longer
_WORKERS_TOOL_BYTES = 4 << 20  # as pickles; they are ten times that in memory


class WorkerLost(RequestError):
    """The request itself took its worker's time or memory, or crashed it twice. It would do so again."""

    code = "too_complex"


class PreparationFailed(EngineUnavailable):
    """Workers were killed or held up from outside. That says nothing about the request."""

    code = "preparation_failed"


@dataclass(frozen=True, slots=True)
class PackedTool:
    """One tool's checker, as it travels between processes."""

    pickled: bytes
    cpu_s: float  # what admitting it took


@dataclass(frozen=True, slots=True)
class ToolBatch:
    """Admit some of a long list's tools. Those that are refused are left out of the answer."""

    spec: ConstraintSpec
    limit_s: float


@dataclass(frozen=True, slots=True)
class CompileTask:
    """Draw up a compiled constraint, and admit only those of its tools that are not `known`."""

    spec: ConstraintSpec
    known: Mapping[bytes, PackedTool]
    new_tools: int = 0


@dataclass(frozen=True, slots=True)
class CompileResult:
    """A contract without its tools' checkers, which the front end shares between contracts."""

    compiled: CompiledConstraint
    tool_keys: Mapping[str, bytes]
    admitted: Mapping[bytes, PackedTool]
    cpu_s: float


@dataclass(frozen=True, slots=True)
class CheckTask:
    """Say what `wholeturn check` would of this chat request."""

    request: Request
    limit_s: float


Task = Request | ImageInput | ToolBatch | CompileTask | CheckTask


def digest(value: object) -> bytes:
    """Equal for equal plain values, in any process."""
    pickler = pickle.Pickler(written := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal strings are the same object
    try:
        pickler.dump(value)
    except ValueError:  # how it reports a value that contains itself
        raise RecursionError from None
    return hashlib.sha256(written.getbuffer()).digest()


def tool_key(tool: Tool, spec: ConstraintSpec) -> bytes:
    """All that a tool's checker depends on."""
    spacing = spec.constraint.whitespace_pattern if spec.constraint else None
    return digest((tool.parameters, tool.grammar, spec.json_layout, spacing))


def time_limit_s(tools: int, limits: Limits) -> float:
    return limits.prepare_timeout_s * max(-(-min(tools, limits.max_tools) // _TOOLS_PER_TIMEOUT), 1)


class TaskHandler:
    """Does the work in the calling process."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._compiler = Compiler(model.vocabulary)
        self._unpacked: LRUCache[bytes, tuple[JsonChecker, int]] = LRUCache(
            _WORKERS_TOOL_BYTES, lambda kept: min(kept[1], _WORKERS_TOOL_BYTES)
        )

    def do(self, task: Task) -> Any:
        if isinstance(task, Request):
            return render_prompt(task, self._model)
        if isinstance(task, CheckTask):
            return examine(task.request, self._limits, self.least_budget)
        if isinstance(task, ImageInput):
            return decode(task.source, self._limits)
        started = time.thread_time()
        known = task.known if isinstance(task, CompileTask) else {}
        admitted: dict[bytes, PackedTool] = {}
        keys: dict[str, bytes] = {}

        def admit(tool: Tool, param: str, spec: ConstraintSpec, limits: Limits) -> JsonChecker:
            key = keys[tool.name] = tool_key(tool, spec)
            if packed := known.get(key) or admitted.get(key):
                kept = self._unpacked.get(key)
                checker: JsonChecker = kept[0] if kept else pickle.loads(packed.pickled)
            else:
                began = time.thread_time()
                checker = admit_offered(tool, param, spec, limits)
                packed = admitted[key] = PackedTool(pickle.dumps(checker), time.thread_time() - began)
            self._unpacked[key] = checker, len(packed.pickled)
            return checker

        if isinstance(task, ToolBatch):
            admit_tools(task.spec, self._limits, admit)
            return admitted
        compiled = compile_constraint(task.spec, self._model, self._compiler, self._limits, admit)
        return CompileResult(
            replace(compiled, answer=replace(compiled.answer, tools={})),
            {name: keys[name] for name in compiled.answer.tools},
            admitted,
            time.thread_time() - started,
        )

    def least_budget(self, request: Request) -> int:
        """The least `max_tokens` that the request needs. Raises `RequestError` if it cannot be served."""
        compiled = compile_constraint(ConstraintSpec.of(request), self._model, self._compiler, self._limits)
        prompt = render_prompt(request, self._model)
        plan = Plan(request, self._model, compiled, prompt, sys.maxsize, request.on_limit or "report")
        if request.max_tokens is not None:
            plan.check_budget()
        return plan.needed_tokens


class Workers(Protocol):
    """Runs `TaskHandler.do` elsewhere. Cancelling `do` stops the work."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    @overload
    async def do(self, task: Request) -> Prompt: ...
    @overload
    async def do(self, task: ImageInput) -> ImageFile: ...
    @overload
    async def do(self, task: ToolBatch) -> Mapping[bytes, PackedTool]: ...
    @overload
    async def do(self, task: CompileTask) -> CompileResult: ...
    @overload
    async def do(self, task: CheckTask) -> CheckReport: ...
