"""One of the several front ends that --api-server-count asks for. `front_ends.py` starts it.

It takes connections only while it can serve them. SIGTERM drains it. Without its supervisor, it stops.
"""

import asyncio
import os
import signal
import socket
import sys
from dataclasses import dataclass
from functools import partial

import uvloop

from wholeturn.api import HttpOptions, create_app
from wholeturn.assembly import service_for
from wholeturn.assembly.groups import ListenFlags
from wholeturn.assembly.settings import Settings
from wholeturn.cli.lifetime import HttpServer
from wholeturn.cli.listening import server_config
from wholeturn.core import heap, logs
from wholeturn.core.errors import SetupError
from wholeturn.core.link import Caller
from wholeturn.model.loading import Model
from wholeturn.service.metrics import Metrics

METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it when it is imported


@dataclass(frozen=True, slots=True)
class FrontEndConfig:
    settings: Settings
    model: Model
    http: HttpOptions
    listen: ListenFlags
    log_level: str


async def _serve(supervisor: Caller, listener: socket.socket) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (asked := asyncio.Event()).set)
    orders: FrontEndConfig = await supervisor.ask("orders")
    logs.configure(orders.log_level)
    settings = orders.settings
    metrics = Metrics(settings.names[0], os.environ[METRICS_FOLDER])
    async with service_for(settings, orders.model, supervisor, metrics) as service:
        store = None if orders.http.store.store == "off" else partial(supervisor.ask, "store")
        server = HttpServer(
            server_config(create_app(service, orders.http, store), orders.listen, settings.limits)
        )
        heap.settle()
        await supervisor.ask("ready")
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await asked.wait()
            server.should_exit = True
            await service.drain()
            await asyncio.wait([serving])
        finally:
            server.should_exit = server.force_exit = True
    await serving


async def _main(link: int, listener: int) -> None:
    supervisor = await Caller.over(socket.socket(fileno=link))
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
