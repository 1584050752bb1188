"""With --api-server-count, this process supervises the engine and several front ends, and keeps their books.

All front ends accept from the one socket. One that is lost is replaced, while the others take its share.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from wholeturn.api import HttpOptions
from wholeturn.api.store import Store
from wholeturn.assembly import engine_for
from wholeturn.assembly.groups import ListenFlags
from wholeturn.assembly.settings import Settings
from wholeturn.cli.front_end import METRICS_FOLDER, FrontEndConfig
from wholeturn.cli.lifetime import HttpServer, Signals, in_daemon_thread, progress
from wholeturn.cli.listening import Listener
from wholeturn.core.errors import SetupError
from wholeturn.core.link import Answerer
from wholeturn.engines.backoff import Backoff
from wholeturn.model.loading import load_model
from wholeturn.service.shared_state import Books, LocalLedger
from wholeturn.service.sharing import shared_functions

logger = logging.getLogger(__name__)
_EXIT_S = 10.0  # for a front end to go, once it has no more reason to stay


async def supervise(
    settings: Settings,
    http: HttpOptions,
    store: Store | None,
    listen: ListenFlags,
    log_level: str,
    door: HttpServer,
    listener: Listener,
) -> None:
    """`door` answers 503 until every front end is ready."""

    async def live() -> None:
        async with contextlib.AsyncExitStack() as stack:
            async with progress(settings.source.model):
                model = await in_daemon_thread(lambda: load_model(settings.source))
                engine, _ = await in_daemon_thread(lambda: engine_for(settings, model))
                stack.push_async_callback(engine.stop)
                info = await engine.start()
                address = (lambda: engine.address) if hasattr(engine, "address") else None
                front_ends = _FrontEnds(
                    FrontEndConfig(settings, model, http, listen, log_level),
                    listener.socket,
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="wholeturn-")),
                    lambda ledger: (
                        shared_functions(engine, info, address, ledger) | ({"store": store} if store else {})
                    ),
                )
                stack.push_async_callback(front_ends.stop)
                await front_ends.start()
            door.should_exit = True
            await asyncio.wait([answering])
            front_ends.open()
            logger.info("%d front ends share the engine", listen.api_server_count)
            logger.info("Serving %s at %s", settings.names[0], listener.url)
            await signals.wait()
            logger.info("Stopping, with up to %g s for open requests", settings.limits.drain_timeout_s)
            await front_ends.drain()

    answering, signals = asyncio.create_task(door.serve([listener.socket.dup()])), Signals()
    try:
        await signals.run(live())
    finally:
        door.should_exit = door.force_exit = True
        await answering


class _FrontEnds:
    def __init__(
        self,
        orders: FrontEndConfig,
        listener: socket.socket,
        metrics_folder: str,
        functions: Callable[[LocalLedger], dict[str, Callable[..., Any]]],
    ) -> None:
        self._orders = orders
        self._listener = listener
        self._environment = {
            METRICS_FOLDER: metrics_folder,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        self._functions = functions
        self._books = Books(orders.settings.limits)
        self._keepers: list[asyncio.Task[None]] = []
        self._processes: set[asyncio.subprocess.Process] = set()
        self._readiness = asyncio.Queue[bool]()
        self._opened = asyncio.Event()
        self._draining = False

    async def start(self) -> None:
        self._keepers = [
            asyncio.create_task(self._keep()) for _ in range(self._orders.listen.api_server_count)
        ]
        for _ in self._keepers:
            if not await self._readiness.get():
                raise SetupError("a front end ended while starting; its own messages are above")

    def open(self) -> None:
        self._opened.set()

    async def drain(self) -> None:
        self._draining = True
        self._listener.close()
        for process in self._processes:
            _signal(process, signal.SIGTERM)
        await asyncio.wait(self._keepers, timeout=self._orders.settings.limits.drain_timeout_s + _EXIT_S)

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self) -> None:
        backoff, now = Backoff(longest_s=10.0), asyncio.get_running_loop().time
        while not self._draining:
            started = now()
            try:
                ending = await self._run_one()
            except OSError as error:
                ending = str(error)
            if not self._opened.is_set():
                self._readiness.put_nowait(False)
                return
            if not self._draining:
                logger.error("A front end was lost, with its open requests (%s): replacing it", ending)
                await asyncio.sleep(backoff.delay_s(now() - started))

    async def _run_one(self) -> str:
        ours, theirs = socket.socketpair()
        link, ledger = await Answerer.over(ours), LocalLedger(self._books)
        with theirs:
            descriptors = theirs.fileno(), self._listener.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "wholeturn.cli.front_end", *map(str, descriptors)),
                pass_fds=descriptors,
                stdin=asyncio.subprocess.DEVNULL,
                env=os.environ | self._environment,
                start_new_session=True,  # Ctrl-C is for us
            )
        self._processes.add(process)
        try:
            await link.serve(self._functions(ledger) | {"orders": lambda: self._orders, "ready": self._ready})
        finally:
            ledger.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_S)
            _signal(process, signal.SIGKILL)
            self._processes.remove(process)
        status = await process.wait()
        return f"signal {-status}" if status < 0 else f"exit status {status}"

    async def _ready(self) -> None:
        if not self._opened.is_set():
            self._readiness.put_nowait(True)
        await self._opened.wait()


def _signal(process: asyncio.subprocess.Process, number: int) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)
