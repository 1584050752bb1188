"""`wholeturn serve`: load a model and answer HTTP until told to stop.

The port opens first, so that a taken one is reported at once. It answers 503 until the model is ready.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import itertools
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from wholeturn.api import HttpOptions, create_app
from wholeturn.api.gate import error_response
from wholeturn.assembly import assemble
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.settings import (
    AppFlags,
    EngineFlags,
    ListenFlags,
    ModelFlags,
    Settings,
    flag_name,
    read_settings,
    take,
    take_app_flags,
)
from wholeturn.cli.listening import Listener, listening, server_config
from wholeturn.core import logs
from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Policy
from wholeturn.engines.local import LocalOptions
from wholeturn.service import Service

logger = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 15.0
_LAST_WORDS_S = 0.5  # after the drain time, for the streams that it ended to say so
_GROUPS = {
    "model": ModelFlags,
    "engine": EngineFlags,
    "embedded engine": LocalOptions,
    "HTTP": AppFlags,
    "listening": ListenFlags,
    "defaults of request fields": Policy,
    "limits": Limits,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Only for --help: `parse` reads the words."""
    parser.usage = "%(prog)s MODEL [options] [vLLM's engine flags]"
    parser.epilog = "With --engine vllm, every other flag goes to `vllm serve` unchanged."
    parser.add_argument("--config", metavar="FILE", help="options in YAML; the command line outranks them")
    for title, options in _GROUPS.items():
        group = parser.add_argument_group(title)
        for option in dataclasses.fields(options):
            how: dict[str, Any] = {"metavar": "X", "help": option.metadata["help"]}
            if option.type is bool:
                how = {"action": argparse.BooleanOptionalAction, "help": how["help"]}
            if option.default:
                how["help"] += f" (default: {option.default})"
            group.add_argument(f"--{flag_name(option)}", **how)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    if any(word == "-h" or word.partition("=")[0] == "--help" for word in words):
        parser.parse_args(["--help"])
    return argparse.Namespace(options=from_command_line(words))


def run(args: argparse.Namespace) -> int:
    app, listen = take_app_flags(args.options), take(args.options, ListenFlags)
    logs.configure(app.log_level)
    settings = read_settings(args.options)
    if isinstance(listen.hf_token, str):
        os.environ["HF_TOKEN"] = listen.hf_token  # for our own downloads and the engine's alike
    door = _Door()
    config = server_config(door, listen, settings.limits.drain_timeout_s + _LAST_WORDS_S)
    with listening(listen) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        http = HttpOptions(app.api_key, app.allowed_origins, app.root_path)
        runner.run(_serve(settings, http, door, _Server(config), listener))
    return 0


class _Door:
    """The app that uvicorn holds, from before there is a service."""

    def __init__(self) -> None:
        self.app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app or error_response(scope, EngineUnavailable("The model is still loading."))
        await app(scope, receive, send)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again afterwards, and the exit status would show it


async def _serve(
    settings: Settings, http: HttpOptions, door: _Door, server: _Server, listener: Listener
) -> None:
    """The first signal drains. One during loading, or a second, stops at once."""
    service: Service | None = None

    async def live() -> None:
        nonlocal service
        async with _progress(settings.source.model):
            service = await _assemble(settings)
            await service.start()
        door.app = create_app(service, http)
        gc.freeze()  # or each full collection would hold all streams while it walks the imported modules
        logger.info("Serving %s at %s", service.names[0], listener.url)
        await signalled.wait()
        logger.info(
            "Stopping: %d open, with up to %g s", service.open_choices, settings.limits.drain_timeout_s
        )
        server.should_exit = True
        await service.drain()
        await asyncio.wait([serving])

    def on_signal() -> None:
        if signalled.is_set() or door.app is None:
            living.cancel()
        signalled.set()

    signalled = asyncio.Event()
    serving, living = asyncio.create_task(server.serve([listener.socket])), asyncio.create_task(live())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await living
    finally:
        server.should_exit = server.force_exit = True
        if service:
            await service.stop()
        await serving


async def _assemble(settings: Settings) -> Service:
    """On a daemon thread, so that a signal does not have to wait for a download."""
    outcome = Future[Service]()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(assemble(settings))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


@contextlib.asynccontextmanager
async def _progress(model: str) -> AsyncIterator[None]:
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
