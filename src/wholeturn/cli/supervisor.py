"""With --api-server-count, this process supervises the engine and several front ends.

All front ends accept from the one socket. One that is lost or hangs is replaced, and others take over.
"""

import asyncio
import contextlib
import logging
import signal
import socket

from wholeturn.api.store import open_store
from wholeturn.assembly import engine_for
from wholeturn.cli.front_end import FrontEndConfig
from wholeturn.cli.lifetime import HttpServer, Signals, in_daemon_thread, progress
from wholeturn.cli.listening import Listener
from wholeturn.core.errors import SetupError
from wholeturn.core.link import PING_S, Functions, Link, answer_calls
from wholeturn.core.process import Backoff, Child, python, spawn, supervise
from wholeturn.model.loading import Model, load_model
from wholeturn.service.exposition import MetricsHub
from wholeturn.service.shared_engine import engine_functions
from wholeturn.service.shared_state import SharedState

logger = logging.getLogger(__name__)
_EXIT_S = 10.0  # for a front end to go, once it has no more reason to stay
_MISSED_PINGS = 15


async def run_front_ends(
    config: FrontEndConfig, loading: HttpServer, listener: Listener, signals: Signals
) -> None:
    """`loading` answers 503 until every front end is ready."""
    settings, store = config.settings, open_store(config.http.store)
    async with contextlib.AsyncExitStack() as stack:
        async with loading.serving(listener.socket.dup()), progress(settings.source.model):
            model = await in_daemon_thread(lambda: load_model(settings.source))
            functions: Functions = {"store": store} if store else {}
            engine, _ = await in_daemon_thread(lambda: engine_for(settings, model))
            if not callable(engine):  # each front end finds the upstreams by itself
                stack.push_async_callback(engine.stop)
                await engine.start()
                functions = {**functions, **engine_functions(engine)}
            front_ends = _FrontEnds(config, model, listener.socket, functions)
            stack.push_async_callback(front_ends.stop)
            await front_ends.start()
            await loading.close()
        front_ends.opened.set()
        logger.info("%d front ends share the engine", config.listen.api_server_count)
        logger.info("Serving %s at %s", settings.names[0], listener.url)
        terminated = await signals.wait()
        logger.info("Stopping, with up to %g s for open requests", settings.limits.drain_timeout_s)
        await front_ends.drain(signal.SIGTERM if terminated else signal.SIGINT)


class _FrontEnds:
    """The front-end processes, and the calls that they make to us."""

    def __init__(
        self, config: FrontEndConfig, model: Model, listener: socket.socket, functions: Functions
    ) -> None:
        self.opened = asyncio.Event()  # front ends take no connection before
        self._config = config
        self._listener = listener
        self._hub = MetricsHub()
        self._state = SharedState.here(config.settings.limits, self._hub)
        self._functions = {**functions, **self._state.functions(), "config": lambda: (config, model)}
        self._running: dict[Child, asyncio.Task[str]] = {}  # each task says how its process ended
        self._supervisors: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        timeout_s = self._config.settings.limits.restart_timeout_s
        for first in await asyncio.gather(
            *(self._launch() for _ in range(self._config.listen.api_server_count))
        ):
            replacing = supervise(
                "The front end", first, asyncio.shield, self._launch, Backoff(longest_s=10), timeout_s, logger
            )
            self._supervisors.append(asyncio.create_task(replacing))

    async def drain(self, number: int) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        self._listener.close()
        for child in self._running:
            child.send_signal(number)
        if self._running:
            limits = self._config.settings.limits
            limit_s = limits.unready_s + limits.drain_timeout_s + _EXIT_S
            await asyncio.wait(self._running.values(), timeout=limit_s)

    async def stop(self) -> None:
        for task in (tasks := [*self._supervisors, *self._running.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _launch(self) -> asyncio.Task[str]:
        ours, theirs = socket.socketpair()
        link, ready = await Link.over(ours), asyncio.get_running_loop().create_future()
        with theirs:
            child = spawn(python("wholeturn.cli.front_end"), [theirs, self._listener])
        serving = self._running[child] = asyncio.create_task(self._serve(child, link, ready))
        await asyncio.wait([serving, ready], return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            raise SetupError("a front end ended while starting; its own messages are above")
        return serving

    async def _serve(self, child: Child, link: Link, ready: asyncio.Future[None]) -> str:
        missed = 0

        async def on_ready() -> None:
            ready.set_result(None)
            await self.opened.wait()

        def on_ping() -> None:
            nonlocal missed
            missed = 0

        async def kill_if_silent() -> None:
            """Rounds are counted, and not seconds, since it may be we who were paused."""
            nonlocal missed
            while missed < _MISSED_PINGS:
                await asyncio.sleep(PING_S)
                missed += 1 if ready.done() and self.opened.is_set() else 0
            logger.error("A front end has been silent for %g s: killing it", missed * PING_S)
            child.kill_group()

        watching = asyncio.create_task(kill_if_silent())
        try:
            await answer_calls(link, {**self._functions, "ready": on_ready, "ping": on_ping})
        finally:
            watching.cancel()
            self._state.admission.forget(str(child.pid))
            self._hub.retire(str(child.pid))
            ending = await child.end(_EXIT_S)
            del self._running[child]
        return f"A front end was lost, with its open requests ({ending})"
