"""Calls from a front end to its supervisor, over a socket that only the two of them hold."""

import asyncio
import contextlib
import inspect
import itertools
import pickle
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, Literal, Self

from wholeturn.core.errors import EngineUnavailable

_SIZE = struct.Struct("!Q")
_Kind = Literal["item", "end", "error"]


class _End:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=connection))

    def close(self) -> None:
        self._writer.transport.abort()

    def _send(self, *message: object) -> None:
        if not self._writer.is_closing():
            payload = pickle.dumps(message)
            self._writer.write(_SIZE.pack(len(payload)) + payload)

    async def _messages(self) -> AsyncIterator[Any]:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
                yield pickle.loads(await self._reader.readexactly(size))


class Caller(_End):
    """The front end's side. Nothing is answered unless `listen` runs."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(reader, writer)
        self._numbers = itertools.count(1)
        self._open: dict[int, asyncio.Queue[tuple[_Kind, Any]]] = {}

    async def listen(self) -> None:
        """Returns when the supervisor has gone."""
        async for number, kind, value in self._messages():
            if answers := self._open.get(number):
                answers.put_nowait((kind, value))
        self.close()
        for answers in self._open.values():
            answers.put_nowait(("error", _gone()))

    def tell(self, name: str, *arguments: object) -> None:
        self._send(0, name, arguments)

    async def ask(self, name: str, *arguments: object) -> Any:
        (answer,) = [item async for item in self.stream(name, *arguments)]
        return answer

    async def stream(self, name: str, *arguments: object) -> AsyncGenerator[Any, None]:
        if self._writer.is_closing():
            raise _gone()
        number, kind = next(self._numbers), "item"
        answers = self._open[number] = asyncio.Queue()
        self._send(number, name, arguments)
        try:
            while kind == "item":
                kind, value = await answers.get()
                if kind == "error":
                    raise value
                if kind == "item":
                    yield value
        finally:
            del self._open[number]
            if kind == "item":
                self._send(number, None, ())


class Answerer(_End):
    """The supervisor's side."""

    async def serve(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        """Calls begin in the order that they were made. Returns when the front end has gone."""
        calls: dict[int, asyncio.Task[None]] = {}
        try:
            async with asyncio.TaskGroup() as group:
                async for number, name, arguments in self._messages():
                    if name is not None:
                        call = group.create_task(self._answer(number, functions[name], arguments))
                        calls[number] = call
                        call.add_done_callback(lambda _, number=number: calls.pop(number, None))  # type: ignore[misc]
                    elif number in calls:
                        calls[number].cancel()
                for number, call in calls.items():
                    if number:
                        call.cancel()
        finally:
            self.close()

    async def _answer(self, number: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            result = function(*arguments)
            if inspect.isasyncgen(result):
                async with contextlib.aclosing(result):
                    async for item in result:
                        self._send(number, "item", item)
            elif number:
                self._send(number, "item", await result if inspect.isawaitable(result) else result)
            if number:
                self._send(number, "end", None)
        except Exception as error:  # it is the caller's to handle
            self._send(number, "error", error)


def _gone() -> EngineUnavailable:
    return EngineUnavailable("The server is shutting down")
