"""A loaded model. The service runs on a thread of its own, so this works from any code, notebooks too."""

import asyncio
import re
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from tqdm.auto import tqdm

from wholeturn.assembly import build_service
from wholeturn.core.errors import Cancelled, EngineUnavailable, WholeturnError
from wholeturn.core.events import Event, TextDelta
from wholeturn.library.asking import BatchAsker, ask
from wholeturn.library.backend import Backend, InProcessBackend
from wholeturn.library.prompts import Prompt
from wholeturn.library.question import Options, Question
from wholeturn.library.result import Rejected, Result, Value_co, collect
from wholeturn.service import Service

_Value = TypeVar("_Value")
_Text = re.Pattern[str] | None
_Prompts = Iterable[Prompt] | AsyncIterable[Prompt]
# Results come in order, so later prompts go on behind a long answer: this many times the engine's capacity.
_READ_AHEAD = 8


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

    def __init__(self, service: Service | Backend) -> None:
        self._backend = backend = InProcessBackend(service) if isinstance(service, Service) else service
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_until_stopped, args=[self._loop], name="wholeturn", daemon=True).start()
        self._close = weakref.finalize(self, _shut_down, backend, self._loop)
        try:
            self._run(backend.start())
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
    def ask(self, prompt: Prompt, *, output: type[_Value], **options: Unpack[Options]) -> Result[_Value]: ...
    @overload
    def ask(self, prompt: Prompt, *, output: _Text = None, **options: Unpack[Options]) -> Result[str]: ...
    @overload
    def ask(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Result[Any]: ...
    def ask(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Result[Any]:
        """One turn. `output` is a type that Pydantic knows, a JSON Schema or a compiled regex."""
        return self._run(ask(self._backend, Question(output, options), prompt))

    @overload
    async def ask_async(
        self, prompt: Prompt, *, output: type[_Value], **options: Unpack[Options]
    ) -> Result[_Value]: ...
    @overload
    async def ask_async(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> Result[Any]: ...
    async def ask_async(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> Result[Any]:
        """As `ask`, from any event loop. Cancelling it ends the generation."""
        return await asyncio.wrap_future(self._start(ask(self._backend, Question(output, options), prompt)))

    @overload
    def stream(
        self, prompt: Prompt, *, output: type[_Value], **options: Unpack[Options]
    ) -> Stream[_Value]: ...
    @overload
    def stream(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Stream[Any]: ...
    def stream(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Stream[Any]:
        """As `ask`, with the text as it comes. Generation starts when the stream is first read."""
        if options.get("retries"):
            raise TypeError("a stream takes nothing back, so it cannot have retries: use ask")
        return Stream(self._pieces(Question(output, options), prompt))

    @overload
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        output: type[_Value],
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result[_Value]]: ...
    @overload
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        output: object = None,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        output: object = None,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result[Any]]:
        """`ask` for each prompt, in order. One that fails has its `error` set, and costs no other.

        After Ctrl-C, the `results` of the `KeyboardInterrupt` hold the answers that had come.
        """
        asker, waiting = self._asker(prompts, output, options), list(prompts)
        results: list[Result[Any]] = [Result(error=Cancelled("The batch was interrupted"))] * len(waiting)
        numbered = enumerate(waiting)

        async def work() -> None:
            for number, prompt in numbered:
                results[number] = await asker.ask(prompt)
                bar.update()

        async def share_out() -> None:
            await asyncio.gather(*(work() for _ in range(min(self._backend.capacity, len(waiting)))))

        with tqdm(total=len(waiting), unit="prompt", disable=not progress) as bar:
            try:
                self._run(share_out())
            except KeyboardInterrupt as interrupt:
                interrupt.results = results  # type: ignore[attr-defined]
                interrupt.add_note("The answers so far are in this exception's `results`.")
                raise
        return results

    @overload
    def map(
        self, prompts: Iterable[Prompt], *, output: type[_Value], **options: Unpack[Options]
    ) -> Iterator[Result[_Value]]: ...
    @overload
    def map(
        self, prompts: Iterable[Prompt], *, output: object = None, **options: Unpack[Options]
    ) -> Iterator[Result[Any]]: ...
    def map(
        self, prompts: Iterable[Prompt], *, output: object = None, **options: Unpack[Options]
    ) -> Iterator[Result[Any]]:
        """As `batch`, but it reads prompts as it needs them, and yields each result when its turn comes."""
        return self._in_order(self._asker(prompts, output, options), prompts)

    @overload
    def map_async(
        self, prompts: _Prompts, *, output: type[_Value], **options: Unpack[Options]
    ) -> AsyncIterator[Result[_Value]]: ...
    @overload
    def map_async(
        self, prompts: _Prompts, *, output: object = None, **options: Unpack[Options]
    ) -> AsyncIterator[Result[Any]]: ...
    def map_async(
        self, prompts: _Prompts, *, output: object = None, **options: Unpack[Options]
    ) -> AsyncIterator[Result[Any]]:
        """As `map`, for `async for`."""
        return self._in_order_async(self._asker(prompts, output, options), prompts)

    def _start(self, work: Coroutine[Any, Any, _Value]) -> Future[_Value]:
        if not self._close.alive:
            work.close()
            raise EngineUnavailable("This model has been closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _asker(self, prompts: _Prompts, output: object, options: Options) -> BatchAsker:
        if isinstance(prompts, str | bytes):
            raise TypeError("this takes a list of prompts: use ask for one")
        return BatchAsker(self._backend, Question(output, options))

    def _is_due(self, started: deque[Future[Result[Any]]]) -> bool:
        return bool(started) and (started[0].done() or len(started) >= self._backend.capacity * _READ_AHEAD)

    def _in_order(self, asker: BatchAsker, prompts: Iterable[Prompt]) -> Iterator[Result[Any]]:
        started: deque[Future[Result[Any]]] = deque()

        def oldest() -> Result[Any]:
            started[0].result()  # it stays in the queue until then, so that Ctrl-C cancels it too
            return started.popleft().result()

        try:
            for prompt in prompts:
                started.append(self._start(asker.ask(prompt)))
                while self._is_due(started):
                    yield oldest()
            while started:
                yield oldest()
        finally:
            self._cancel(started)

    async def _in_order_async(self, asker: BatchAsker, prompts: _Prompts) -> AsyncIterator[Result[Any]]:
        """Prompts are read by a task of their own, so that a slow source holds back no finished result."""
        started: asyncio.Queue[Future[Result[Any]] | None] = asyncio.Queue()
        slots = asyncio.Semaphore(self._backend.capacity * _READ_AHEAD)

        async def read() -> None:
            try:
                async for prompt in prompts if isinstance(prompts, AsyncIterable) else _each(prompts):
                    await slots.acquire()
                    started.put_nowait(self._start(asker.ask(prompt)))
            finally:
                started.put_nowait(None)

        reader = asyncio.create_task(read())
        try:
            while future := await started.get():
                yield await asyncio.wrap_future(future)
                slots.release()
            await reader  # for the source's own error
        finally:
            reader.cancel()
            self._cancel(filter(None, (started.get_nowait() for _ in range(started.qsize()))))

    def _cancel(self, started: Iterable[Future[Result[Any]]]) -> None:
        if self._close.alive:
            for future in started:
                future.cancel()

    def _pieces(self, question: Question, prompt: Prompt) -> Generator[str, None, Result[Any]]:
        events: list[Event] = []
        reply = self._run(self._backend.submit(question.body(self._run(question.messages(prompt)))))
        try:
            while arrived := self._run(reply.read()):
                events += (event for _, event in arrived)
                yield from (event.text for _, event in arrived if isinstance(event, TextDelta))
        finally:
            if self._close.alive:
                self._loop.call_soon_threadsafe(reply.close)
        try:
            return collect(question, events, reply.prompt_tokens, reply.warnings)
        except Rejected as rejected:
            raise rejected.error() from rejected.faults


async def _each(prompts: Iterable[Prompt]) -> AsyncIterator[Prompt]:
    for prompt in prompts:
        yield prompt


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _shut_down(backend: Backend, loop: asyncio.AbstractEventLoop) -> None:
    async def stop() -> None:
        await backend.stop()
        # Callers on other threads must get their errors before the loop goes.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    stopped = asyncio.run_coroutine_threadsafe(stop(), loop)
    stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread().name != "wholeturn":  # the collector may run on the loop's own thread
        stopped.result()
