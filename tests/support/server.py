"""The real HTTP server around a service, on a thread and a free loopback port."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn

from wholeturn.api import HttpOptions, create_app


@contextmanager
def serving(service, options=None, port=0):
    """Start `service`, and yield the server's URL."""
    config = uvicorn.Config(
        create_app(service, options or HttpOptions()), log_config=None, timeout_graceful_shutdown=2
    )
    server, listener, started = uvicorn.Server(config), socket.create_server(("127.0.0.1", port)), Future()

    async def serve():
        try:
            async with service:
                started.set_result(None)
                await server.serve([listener])
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    thread.start()
    try:
        started.result(timeout=300)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(30)
        listener.close()
