"""Messages between two of our processes, as pickles on a socket that only they hold, and calls over those.

A call is `(number, name, arguments)`. Number 0 wants no answer, and a name of None cancels the call.
Answers travel in lists of `(number, kind, value)`, so one step of an engine is one message.
"""

import asyncio
import contextlib
import inspect
import itertools
import pickle
import socket
import struct
from collections.abc import AsyncGenerator, Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO, Literal, NoReturn, Self, TypeVar, cast

_SIZE = struct.Struct("!Q")
PING_S, _SILENT_PINGS = 1.0, 4
_Remote = TypeVar("_Remote")
CallAnswer = tuple[int, Literal["item", "end", "error"], Any]
Functions = Mapping[str, Callable[..., Any]]


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _SIZE.pack(len(body)) + body


def read_message(stream: BinaryIO) -> Any:
    """For a process that has no event loop. Raises `EOFError` once the other side has gone."""
    if len(header := stream.read(_SIZE.size)) < _SIZE.size:
        raise EOFError
    return pickle.loads(stream.read(*_SIZE.unpack(header)))


class Link:
    """One end of the socket, on an event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=connection))

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    def close(self) -> None:
        self._writer.transport.abort()

    def send(self, message: object) -> None:
        if not self.closed:
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        """Raises `EOFError` once the other side has gone."""
        try:
            (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
            return pickle.loads(await self._reader.readexactly(size))
        except ConnectionError:
            raise EOFError from None


class Caller:
    """Calls functions in the other process. `lost` makes the error for a call that it will never answer."""

    def __init__(self, link: Link, lost: Callable[[], Exception]) -> None:
        self.silent = False  # it lives, but has not answered `keep_in_touch` lately
        self._link = link
        self._lost = lost
        self._numbers = itertools.count(1)
        self._open: dict[int, asyncio.Queue[CallAnswer]] = {}
        self._unanswered: set[int] = set()

    async def listen(self) -> None:
        """Deliver answers until the other process has gone."""
        try:
            with contextlib.suppress(EOFError):
                while True:
                    for answer in await self._link.receive():
                        if answers := self._open.get(answer[0]):
                            answers.put_nowait(answer)
        finally:
            self._link.close()
            for number, answers in self._open.items():
                answers.put_nowait((number, "error", self._lost()))

    async def keep_in_touch(self) -> NoReturn:
        """Call "ping" each second. While that goes unanswered, calls fail and do not wait.

        Rounds are counted, and not seconds, since it may be this process that was paused.
        """
        while True:
            answering = asyncio.ensure_future(self.ask("ping"))
            for rounds in itertools.count(1):
                await asyncio.sleep(PING_S)
                if answering.done():
                    break
                if rounds == _SILENT_PINGS:
                    self.silent = True
                    for number in self._unanswered:
                        self._open[number].put_nowait((number, "error", self._lost()))
            self.silent = False
            answering.exception()

    def tell(self, name: str, *arguments: object) -> None:
        self._link.send((0, name, arguments))

    async def ask(self, name: str, *arguments: object) -> Any:
        (answer,) = [item async for item in self.stream(name, *arguments)]
        return answer

    async def stream(self, name: str, *arguments: object) -> AsyncGenerator[Any, None]:
        """The items of a generator there. Closing this one closes that one."""
        if self._link.closed or self.silent:
            raise self._lost()
        number, kind = next(self._numbers), "item"
        answers = self._open[number] = asyncio.Queue()
        if name != "ping":
            self._unanswered.add(number)
        self._link.send((number, name, arguments))
        try:
            while kind == "item":
                _, kind, value = await answers.get()
                self._unanswered.discard(number)
                if kind == "error":
                    raise value
                if kind == "item":
                    yield value
        finally:
            del self._open[number]
            self._unanswered.discard(number)
            if kind != "end":
                self._link.send((number, None, ()))

    def proxy(self, kind: type[_Remote]) -> _Remote:
        """Stands for an object whose `methods` the other process serves. Its plain methods return nothing."""

        def way(method: Callable[..., Any]) -> Callable[..., Any]:
            if inspect.isasyncgenfunction(method):
                return self.stream
            return self.ask if inspect.iscoroutinefunction(method) else self.tell

        calls = {name: partial(way(method), name) for name, method in methods(kind).items()}
        return cast(_Remote, SimpleNamespace(**calls))


def methods(owner: object) -> dict[str, Callable[..., Any]]:
    return {name: each for name, each in inspect.getmembers(owner, callable) if not name.startswith("_")}


async def answer_calls(link: Link, functions: Functions) -> None:
    """Serve a `Caller` until it has gone. Calls begin in the order in which they were made."""
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = functions[name](*arguments)
            if inspect.isasyncgen(result):
                async with contextlib.aclosing(result):
                    async for item in result:
                        link.send([(number, "item", item)])
                link.send([(number, "end", None)])
            elif number:
                result = await result if inspect.isawaitable(result) else result
                link.send([(number, "item", result), (number, "end", None)])
        except Exception as error:  # it is the caller's to handle
            link.send([(number, "error", error)])
        finally:
            calls.pop(number, None)

    with contextlib.closing(link):
        async with asyncio.TaskGroup() as group:
            with contextlib.suppress(EOFError):
                while True:
                    number, name, arguments = await link.receive()
                    if name is not None:
                        calls[number] = group.create_task(answer(number, name, arguments))
                    elif call := calls.pop(number, None):
                        call.cancel()
            for call in calls.values():
                call.cancel()
