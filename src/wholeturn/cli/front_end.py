"""One of the several front ends that --api-server-count asks for. `supervisor.py` starts it.

It takes connections only while it can serve them. A signal drains it. Without its supervisor, it stops.
"""

import asyncio
import contextlib
import signal
import socket
import sys
from dataclasses import dataclass
from functools import partial

import uvloop

from wholeturn.api import HttpOptions, create_app
from wholeturn.assembly import engine_for, service_for
from wholeturn.assembly.groups import ListenFlags
from wholeturn.assembly.settings import Settings
from wholeturn.cli.lifetime import HttpServer
from wholeturn.cli.listening import server_config
from wholeturn.core import heap, logs
from wholeturn.core.errors import SetupError
from wholeturn.core.link import Caller, Link
from wholeturn.engines import EngineAway
from wholeturn.service.shared_state import SharedState


@dataclass(frozen=True, slots=True)
class FrontEndConfig:
    """What the supervisor gives each front end, along with the model."""

    settings: Settings
    http: HttpOptions
    listen: ListenFlags
    log_level: str


async def _serve(supervisor: Caller, listener: socket.socket) -> None:
    asked = asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, asked.put_nowait, number)
    config, model = await supervisor.ask("config")
    logs.configure(config.log_level)
    settings = config.settings
    engine, compiler = engine_for(settings, model, supervisor)
    service = service_for(settings, model, engine, SharedState.behind(supervisor), compiler)
    store = None if config.http.store.store == "off" else partial(supervisor.ask, "store")
    server = HttpServer(
        server_config(create_app(service, config.http, store), config.listen, settings.limits)
    )
    # On the way out the service stops first, so that open streams are told why they end.
    async with contextlib.AsyncExitStack() as serving, service:
        heap.settle()
        await supervisor.ask("ready")
        serving.callback(asyncio.create_task(supervisor.keep_in_touch()).cancel)
        await serving.enter_async_context(server.serving(listener))
        await server.drain(service, terminated=await asked.get() == signal.SIGTERM)


async def _main(link: int, listener: int) -> None:
    supervisor = Caller(
        await Link.over(socket.socket(fileno=link)),
        lambda: EngineAway("The server's supervisor does not answer"),
    )
    serving = asyncio.create_task(_serve(supervisor, socket.socket(fileno=listener)))
    listening = asyncio.create_task(supervisor.listen())
    listening.add_done_callback(lambda _: serving.cancel())
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


if __name__ == "__main__":
    try:
        uvloop.run(_main(*map(int, sys.argv[1:])))
    except SetupError as error:
        sys.exit(f"wholeturn serve: {error}")
