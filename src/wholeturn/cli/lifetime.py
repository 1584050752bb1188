"""The life of a process that holds the port: loading, serving, and stopping on a signal."""

import asyncio
import contextlib
import itertools
import logging
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from wholeturn.api.gate import error_response
from wholeturn.core.errors import EngineUnavailable
from wholeturn.service import Service

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_PROGRESS_EVERY_S = 15.0


class LoadingApp:
    """The app that uvicorn holds. It answers 503 until it is given the real one."""

    def __init__(self) -> None:
        self.app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app or error_response(scope, EngineUnavailable("The model is still loading."))
        await app(scope, receive, send)


class HttpServer(uvicorn.Server):
    """uvicorn as a task on our own event loop, with signals left to us."""

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        self._serving = asyncio.create_task(self.serve([listener]))
        try:
            yield
        finally:
            self.should_exit = self.force_exit = True
            await self._serving

    async def close(self, service: Service | None = None) -> None:
        """Take no more connections, and give the open requests time to finish."""
        self.should_exit = True
        if service:
            await service.drain()
        await asyncio.wait([self._serving])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again afterwards, and the exit status would show it


class Signals:
    """SIGTERM and SIGINT. The first asks for a drain. One during loading, or a second, stops at once."""

    def __init__(self) -> None:
        self._asked = asyncio.Event()
        self._ready = False

    async def run(self, life: Coroutine[Any, Any, None]) -> None:
        def on_signal() -> None:
            if self._asked.is_set() or not self._ready:
                living.cancel()
            self._asked.set()

        living = asyncio.create_task(life)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        with contextlib.suppress(asyncio.CancelledError):
            await living

    async def wait(self) -> None:
        """Call it once loading is over."""
        self._ready = True
        await self._asked.wait()


async def in_daemon_thread(work: Callable[[], _Result]) -> _Result:
    """Run `work` on a thread that is not waited for at exit, so that a download cannot delay a signal."""
    outcome = Future[_Result]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


@contextlib.asynccontextmanager
async def progress(model: str) -> AsyncIterator[None]:
    async def report() -> None:
        for ticks in itertools.count(1):
            await asyncio.sleep(_PROGRESS_EVERY_S)
            logger.info("Still loading, after %d s", ticks * _PROGRESS_EVERY_S)

    logger.info("Loading %s", model)
    reporting = asyncio.create_task(report())
    try:
        yield
    finally:
        reporting.cancel()
