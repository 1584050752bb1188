"""A loaded model. The service runs on a thread of its own, so this works from any code, notebooks too."""

import asyncio
import re
import threading
import weakref
from collections.abc import Coroutine, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from tqdm.auto import tqdm

from wholeturn.assembly import build_service
from wholeturn.core.errors import EngineUnavailable, WholeturnError
from wholeturn.core.events import Event, TextDelta
from wholeturn.library.question import Function, Options, Prompt, Question
from wholeturn.library.result import Result, Value_co, collect
from wholeturn.service import Service

_Value = TypeVar("_Value")
_Text = re.Pattern[str] | None


def load(model: str, **options: Any) -> "LLM":
    """Load a hub name or a folder. `options` are the flags of `wholeturn serve`, as keywords.

    >>> with wholeturn.load("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048) as llm:
    ...     llm.ask("Is snow cold?", output=bool).value
    """
    return LLM(build_service(model, **options))


class Stream(Generic[Value_co]):
    """An answer's text as it comes. What has been yielded is never taken back."""

    def __init__(self, pieces: Generator[str, None, Result[Value_co]]) -> None:
        self._pieces = pieces
        self._result: Result[Value_co] | None = None

    def __iter__(self) -> Iterator[str]:
        """Leaving the loop early ends the generation."""
        if result := (yield from self._pieces):
            self._result = result

    @property
    def result(self) -> Result[Value_co]:
        """The whole answer. Waits for the rest, if the stream has not been read."""
        for _ in self:
            pass
        if self._result is None:
            raise WholeturnError("The stream ended early, so it has no result")
        return self._result


class LLM:
    """Made by `load`. Safe to share between threads, whose requests are batched together."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_until_stopped, args=[self._loop], name="wholeturn", daemon=True).start()
        self._close = weakref.finalize(self, _shut_down, service, self._loop)
        try:
            self._run(service.start())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the engine and free its memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def ask(
        self,
        prompt: Prompt,
        *,
        output: type[_Value],
        tools: Sequence[Function] = (),
        **options: Unpack[Options],
    ) -> Result[_Value]: ...
    @overload
    def ask(
        self,
        prompt: Prompt,
        *,
        output: _Text = None,
        tools: Sequence[Function] = (),
        **options: Unpack[Options],
    ) -> Result[str]: ...
    @overload
    def ask(
        self, prompt: Prompt, *, output: object, tools: Sequence[Function] = (), **options: Unpack[Options]
    ) -> Result[Any]: ...
    def ask(
        self,
        prompt: Prompt,
        *,
        output: object = None,
        tools: Sequence[Function] = (),
        **options: Unpack[Options],
    ) -> Result[Any]:
        """One turn. `output` is a type that Pydantic knows, a JSON Schema or a compiled regex."""
        return self._run(self._answer(Question(output, tools, options), prompt))

    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        output: type[_Value],
        tools: Sequence[Function] = (),
        **options: Unpack[Options],
    ) -> Stream[_Value]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        output: object = None,
        tools: Sequence[Function] = (),
        **options: Unpack[Options],
    ) -> Stream[Any]: ...
    def stream(
        self,
        prompt: Prompt,
        *,
        output: object = None,
        tools: Sequence[Function] = (),
        **options: Unpack[Options],
    ) -> Stream[Any]:
        """As `ask`, with the text as it comes. Generation starts when the stream is first read."""
        return Stream(self._pieces(Question(output, tools, options), prompt))

    @overload
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        output: type[_Value],
        tools: Sequence[Function] = (),
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result[_Value]]: ...
    @overload
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        output: object = None,
        tools: Sequence[Function] = (),
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        output: object = None,
        tools: Sequence[Function] = (),
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result[Any]]:
        """`ask` for each prompt, in order. One that fails has its `error` set, and costs no other."""
        if isinstance(prompts, str):
            raise TypeError("batch takes a list of prompts: use ask for one")
        question, waiting = Question(output, tools, options), list(prompts)
        with tqdm(total=len(waiting), unit="prompt", disable=not progress) as bar:
            return self._run(self._answer_all(question, waiting, bar.update))

    def _run(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        if not self._close.alive:
            work.close()
            raise EngineUnavailable("This model has been closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def _answer(self, question: Question, prompt: Prompt) -> Result[Any]:
        events: list[Event] = []
        async with await self._service.submit(question.request(prompt)) as reply:
            while arrived := await reply.read():
                events += (event for _, event in arrived)
        return collect(question, events, reply.prompt_tokens, reply.warnings)

    async def _answer_all(
        self, question: Question, prompts: list[Prompt], count_one: Function
    ) -> list[Result[Any]]:
        results: dict[int, Result[Any]] = {}
        waiting = enumerate(prompts)

        async def work() -> None:
            for number, prompt in waiting:
                try:
                    results[number] = await self._answer(question, prompt)
                except WholeturnError as error:
                    results[number] = Result(error=error)
                count_one()

        # No more at once than the engine takes, so that none runs out of time in the queue.
        async with asyncio.TaskGroup() as group:
            for _ in range(min(self._service.capacity, len(prompts))):
                group.create_task(work())
        return [results[number] for number in range(len(prompts))]

    def _pieces(self, question: Question, prompt: Prompt) -> Generator[str, None, Result[Any]]:
        events: list[Event] = []
        reply = self._run(self._service.submit(question.request(prompt)))
        try:
            while arrived := self._run(reply.read()):
                events += (event for _, event in arrived)
                yield from (event.text for _, event in arrived if isinstance(event, TextDelta))
        finally:
            if self._close.alive:
                self._loop.call_soon_threadsafe(reply.close)
        return collect(question, events, reply.prompt_tokens, reply.warnings)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _shut_down(service: Service, loop: asyncio.AbstractEventLoop) -> None:
    async def stop() -> None:
        await service.stop()
        # Callers on other threads must get their errors before the loop goes.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    stopped = asyncio.run_coroutine_threadsafe(stop(), loop)
    stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread().name != "wholeturn":  # the collector may run on the loop's own thread
        stopped.result()
