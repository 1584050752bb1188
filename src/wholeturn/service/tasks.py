"""The work on a caller's input that may hang or crash, and so runs in worker processes."""

import hashlib
import io
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

from cachetools import LRUCache

from wholeturn.constraints import JsonChecker
from wholeturn.core.errors import EngineUnavailable, RequestError
from wholeturn.core.job import ImageFile
from wholeturn.core.limits import Limits
from wholeturn.core.request import Request, Tool
from wholeturn.grammar.guide import Compiler
from wholeturn.images.decoding import decode
from wholeturn.model.loading import Model
from wholeturn.planning.check import CheckReport, examine
from wholeturn.planning.compiling import CompiledConstraint, compile_constraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt, render_prompt
from wholeturn.planning.tool_admission import ConstraintSpec, admit_offered, admit_tools

Result = TypeVar("Result")
_TOOLS_PER_TIMEOUT = 128  # each tool is a schema of its own, so a long list needs longer
_WORKERS_TOOL_BYTES = 4 << 20  # as pickles; they are ten times that in memory
_WORKERS_GRAMMARS = 2  # one that only names a list's tools, and one with the tools that were called
OUT_OF_MEMORY = 12  # a worker's exit code


class WorkerLost(RequestError):
    """The request itself took its worker's time or memory, or crashed it twice. It would do so again."""

    code = "too_complex"


class PreparationFailed(EngineUnavailable):
    """Workers were killed or held up from outside. That says nothing about the request."""

    code = "preparation_failed"


class PackedTool(NamedTuple):
    """One tool's checker, as it travels between processes."""

    pickled: bytes
    cpu_s: float  # what admitting it took


@dataclass(frozen=True, slots=True)
class CompileResult:
    """A compiled constraint without its tools' checkers, which the front end shares between constraints."""

    compiled: CompiledConstraint
    tool_keys: Mapping[str, bytes]
    admitted: Mapping[bytes, PackedTool]
    cpu_s: float


class WorkerTask(ABC, Generic[Result]):
    """Work for a worker process. Each kind has lanes of its own."""

    kind: ClassVar[str] = "schema"
    new_tools = 0  # with the size of the task, this suggests its cost

    @abstractmethod
    def run(self, handler: "TaskHandler") -> Result: ...

    def limit_s(self, limits: Limits, size_s: float) -> float:
        """The CPU time that it may take. `size_s` is a generous guess at what its size alone costs."""
        return limits.prepare_timeout_s + size_s


@dataclass(frozen=True)
class RenderTask(WorkerTask[Prompt]):
    """Render and tokenise a request's prompt."""

    kind = "prompt"
    request: Request

    def run(self, handler: "TaskHandler") -> Prompt:
        return render_prompt(self.request, handler.model)


@dataclass(frozen=True)
class DecodeTask(WorkerTask[ImageFile]):
    """Decode an image from its bytes or its data URL."""

    kind = "image"
    source: str | bytes = field(repr=False)

    def run(self, handler: "TaskHandler") -> ImageFile:
        return decode(self.source, handler.limits)


@dataclass(frozen=True)
class ToolsTask(WorkerTask[Mapping[bytes, PackedTool]]):
    """Admit some of a list of `all_tools` tools. Those that are refused are left out of the answer."""

    spec: ConstraintSpec
    all_tools: int
    new_tools: int = 0

    def run(self, handler: "TaskHandler") -> Mapping[bytes, PackedTool]:
        admit_tools(self.spec, handler.limits, packer := _ToolPacker(handler, {}))
        return packer.admitted

    def limit_s(self, limits: Limits, size_s: float) -> float:
        return time_limit_s(self.all_tools, limits)


@dataclass(frozen=True)
class CompileTask(WorkerTask[CompileResult]):
    """Compile a constraint, and admit only those of its tools that are not `known`."""

    spec: ConstraintSpec
    known: Mapping[bytes, PackedTool]
    new_tools: int = 0

    def run(self, handler: "TaskHandler") -> CompileResult:
        started, packer = time.thread_time(), _ToolPacker(handler, self.known)
        compiled = compile_constraint(self.spec, handler.model, handler.compiler, handler.limits, packer)
        return CompileResult(
            replace(compiled, answer=replace(compiled.answer, tools={})),
            {name: packer.keys[name] for name in compiled.answer.tools},
            packer.admitted,
            time.thread_time() - started,
        )

    def limit_s(self, limits: Limits, size_s: float) -> float:
        return time_limit_s(len(self.spec.tools), limits)


@dataclass(frozen=True)
class CheckTask(WorkerTask[CheckReport]):
    """Say what `wholeturn check` would of this chat request, which has so many tools."""

    request: Request
    tools: int

    def run(self, handler: "TaskHandler") -> CheckReport:
        return examine(self.request, handler.limits, handler.least_budget)

    def limit_s(self, limits: Limits, size_s: float) -> float:
        return 2 * time_limit_s(self.tools, limits)  # each part, and then the whole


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
    return digest((tool.parameters, tool.grammar, spacing))


def time_limit_s(tools: int, limits: Limits) -> float:
    return limits.prepare_timeout_s * max(-(-min(tools, limits.max_tools) // _TOOLS_PER_TIMEOUT), 1)


class TaskHandler:
    """What tasks work with in the process that runs them: the model, a compiler, and unpickled tools."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model = model
        self.limits = limits
        self.compiler = Compiler(model.vocabulary, _WORKERS_GRAMMARS)
        self.unpacked: LRUCache[bytes, tuple[JsonChecker, int]] = LRUCache(
            _WORKERS_TOOL_BYTES, lambda kept: min(kept[1], _WORKERS_TOOL_BYTES)
        )

    def least_budget(self, request: Request) -> int:
        """The least `max_tokens` that the request needs. Raises `RequestError` if it cannot be served."""
        compiled = compile_constraint(ConstraintSpec.of(request), self.model, self.compiler, self.limits)
        prompt = render_prompt(request, self.model)
        plan = Plan(request, self.model, compiled, prompt, sys.maxsize, request.on_limit or "report")
        if request.max_tokens is not None:
            plan.check_budget()
        return plan.needed_tokens


class _ToolPacker:
    """Admits one task's tools, but for those that are `known`, and records what it did."""

    def __init__(self, handler: TaskHandler, known: Mapping[bytes, PackedTool]) -> None:
        self.admitted: dict[bytes, PackedTool] = {}
        self.keys: dict[str, bytes] = {}
        self._known = known
        self._unpacked = handler.unpacked

    def __call__(self, tool: Tool, param: str, spec: ConstraintSpec, limits: Limits) -> JsonChecker:
        key = self.keys[tool.name] = tool_key(tool, spec)
        if packed := self._known.get(key) or self.admitted.get(key):
            kept = self._unpacked.get(key)
            checker: JsonChecker = kept[0] if kept else pickle.loads(packed.pickled)
        else:
            began = time.thread_time()
            checker = admit_offered(tool, param, spec, limits)
            packed = self.admitted[key] = PackedTool(pickle.dumps(checker), time.thread_time() - began)
        self._unpacked[key] = checker, len(packed.pickled)
        return checker


class Workers(Protocol):
    """Runs tasks elsewhere. Cancelling `do` stops the work."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def do(self, task: WorkerTask[Result], tenant: str = "") -> Result: ...
