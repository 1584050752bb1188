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
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from wholeturn.api.gate import error_response
from wholeturn.core.errors import EngineUnavailable
from wholeturn.service import Service

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_PROGRESS_EVERY_S = 15.0


class LoadingApp:
    """The app that uvicorn holds. Until it is given the real one it answers 503, except on /live."""

    def __init__(self) -> None:
        self.app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.app:
            await self.app(scope, receive, send)
        elif scope["path"].endswith("/live"):
            await Response()(scope, receive, send)
        else:
            response = error_response(scope, EngineUnavailable("The model is still loading."))
            await response(scope, receive, send)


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

    async def close(self, timeout_s: float | None = None) -> None:
        """Take no more connections, and wait until the open requests have been answered."""
        self.should_exit = True
        await asyncio.wait([self._serving], timeout=timeout_s)

    async def drain(self, service: Service, terminated: bool) -> None:
        """After SIGTERM, load balancers first get time to notice, and clients to leave their connections."""
        service.turn_unready()
        self.config.encoded_headers.append((b"connection", b"close"))
        await asyncio.sleep(service.limits.unready_s if terminated else 0)
        await self.close(service.limits.drain_timeout_s)
        await service.end_requests()
        await self.close()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again afterwards, and the exit status would show it


class Signals:
    """SIGTERM and SIGINT. The first asks for a drain. One during loading, or a second, stops at once."""

    def __init__(self) -> None:
        self._asked = asyncio.Event()
        self._ready = self._terminated = False

    async def run(self, life: Coroutine[Any, Any, None]) -> None:
        def on_signal(number: int) -> None:
            self._terminated = number == signal.SIGTERM
            if self._asked.is_set() or not self._ready:
                living.cancel()
            self._asked.set()

        living = asyncio.create_task(life)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        with contextlib.suppress(asyncio.CancelledError):
            await living

    async def wait(self) -> bool:
        """Call it once loading is over. Says whether the signal was SIGTERM, and so not a person's Ctrl-C."""
        self._ready = True
        await self._asked.wait()
        return self._terminated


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
