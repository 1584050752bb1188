"""From a prompt to its result, with the second tries that a caller asked for or would expect."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from wholeturn.core.errors import EngineUnavailable, Overloaded, WholeturnError
from wholeturn.core.events import Event
from wholeturn.library.backend import Backend
from wholeturn.library.prompts import Prompt
from wholeturn.library.question import Question
from wholeturn.library.result import Rejected, Result, collect

_RETRY_FOR_S = 120.0  # for an engine that is restarting or a queue that is full
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0


async def ask(backend: Backend, question: Question, prompt: Prompt) -> Result[Any]:
    messages = await question.messages(prompt)
    attempt, read, written = 1, 0, 0
    while True:
        events: list[Event] = []
        async with await backend.submit(question.body(messages)) as reply:
            while arrived := await reply.read():
                events += (event for _, event in arrived)
        try:
            result = collect(question, events, reply.prompt_tokens + read, reply.warnings)
        except Rejected as rejected:
            if attempt > question.retries:
                raise rejected.error() from rejected.faults
            messages += rejected.messages()
            attempt, read, written = attempt + 1, read + reply.prompt_tokens, written + rejected.tokens
        else:
            return replace(result, completion_tokens=result.completion_tokens + written, attempts=attempt)


class BatchAsker:
    """Asks one question of many prompts. A prompt's failure is its result, and costs no other."""

    def __init__(self, backend: Backend, question: Question) -> None:
        self._backend = backend
        self._question = question
        # No more at once than the engine takes, so that none runs out of time in the queue.
        self._slots = asyncio.Semaphore(backend.capacity)
        self._down_since: float | None = None

    async def ask(self, prompt: Prompt) -> Result[Any]:
        async with self._slots:
            try:
                return await self._ask_with_retries(prompt)
            except WholeturnError as error:
                return Result(error=error.with_traceback(None))  # its frames would keep the prompt alive
            except Exception as error:  # a caller's validator may raise anything
                return Result(error=WholeturnError(f"{type(error).__name__}: {error}"))

    async def _ask_with_retries(self, prompt: Prompt) -> Result[Any]:
        """Wait out a restart or a full queue, which would otherwise fail every remaining prompt at once."""
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                result = await ask(self._backend, self._question, prompt)
            except (EngineUnavailable, Overloaded):
                self._down_since = self._down_since or time.monotonic()
                if self._backend.stopped or time.monotonic() - self._down_since > _RETRY_FOR_S:
                    raise
                await asyncio.sleep(pause_s)
                pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
            else:
                self._down_since = None
                return result
