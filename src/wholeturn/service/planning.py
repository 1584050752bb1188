"""The work on a caller's input that may hang or crash, and so runs in worker processes."""

import time
from dataclasses import replace
from typing import Protocol, overload

from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Request
from wholeturn.grammar.guide import Compiler
from wholeturn.model.loading import Model
from wholeturn.turn.contract import Contract, draw_up
from wholeturn.turn.offer import Terms
from wholeturn.turn.prompt import Prompt, render_prompt

_HEAVY_CPU_S, _TOOL_CPU_S = 0.1, 0.02  # many light tools do not make a heavy contract


class WorkerLost(RequestError):
    """The worker ran out of time or memory on this request, or crashed."""

    code = "too_complex"


class Workshop:
    """Does the work in the calling process."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._compiler = Compiler(model.vocabulary)

    @overload
    def do(self, task: Terms) -> Contract: ...
    @overload
    def do(self, task: Request) -> Prompt: ...
    def do(self, task: Terms | Request) -> Contract | Prompt:
        if isinstance(task, Terms):
            started = time.thread_time()
            contract = draw_up(task, self._model, self._compiler, self._limits)
            allowed_s = _HEAVY_CPU_S + _TOOL_CPU_S * len(task.tools)
            return replace(contract, heavy=time.thread_time() - started > allowed_s)
        return render_prompt(task, self._model)


class Workers(Protocol):
    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def do(self, task: Terms | Request) -> Contract | Prompt:
        """As `Workshop.do`, or raises `WorkerLost`."""
