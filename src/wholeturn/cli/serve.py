"""`wholeturn serve`: load a model and answer HTTP until told to stop.

The port opens first, so that a taken one is reported at once. It answers 503 until the model is ready.
"""

import argparse
import asyncio
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from wholeturn.api import HttpOptions, create_app
from wholeturn.api.store import Store, open_store
from wholeturn.assembly import assemble_early
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.groups import AppFlags, EngineFlags, ListenFlags, ModelFlags
from wholeturn.assembly.settings import Settings, read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import flag_name, take
from wholeturn.cli.lifetime import HttpServer, LoadingApp, Signals, in_daemon_thread, progress
from wholeturn.cli.listening import Listener, listening, server_config
from wholeturn.cli.supervisor import supervise
from wholeturn.core import heap, logs
from wholeturn.core.http import StoreOptions
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.policy import Policy
from wholeturn.engines.local import LocalOptions
from wholeturn.service import Service

logger = logging.getLogger(__name__)

_GROUPS = {
    "model": ModelFlags,
    "engine": EngineFlags,
    "embedded engine": LocalOptions,
    "HTTP": AppFlags,
    "stored responses": StoreOptions,
    "listening": ListenFlags,
    "defaults of request fields": Policy,
    "images": MediaOptions,
    "limits": Limits,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Only for --help: `parse` reads the words."""
    parser.usage = "%(prog)s MODEL [options] [the engine's flags]"
    parser.epilog = "Every other flag goes to `vllm serve` or `llama-server` unchanged."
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
    http, settings = take_http_options(args.options, app), read_settings(args.options)
    if isinstance(listen.hf_token, str):
        os.environ["HF_TOKEN"] = listen.hf_token  # for our own downloads and the engine's alike
    door, store = LoadingApp(), open_store(http.store)
    config = server_config(door, listen, settings.limits)
    with (
        listening(listen) as listener,
        asyncio.Runner(loop_factory=config.get_loop_factory()) as runner,
    ):
        server = HttpServer(config)
        if listen.api_server_count > 1:
            runner.run(supervise(settings, http, store, listen, app.log_level, server, listener))
        else:
            runner.run(_serve(settings, http, store, door, server, listener))
    return 0


async def _serve(
    settings: Settings,
    http: HttpOptions,
    store: Store | None,
    door: LoadingApp,
    server: HttpServer,
    listener: Listener,
) -> None:
    service: Service | None = None

    async def live() -> None:
        nonlocal service
        async with progress(settings.source.model):
            service = await assemble_early(settings, in_daemon_thread)
            await service.start()
        door.app = create_app(service, http, store)
        heap.settle()
        logger.info("Serving %s at %s", service.names[0], listener.url)
        await signals.wait()
        logger.info(
            "Stopping: %d open, with up to %g s", service.open_choices, settings.limits.drain_timeout_s
        )
        server.should_exit = True
        await service.drain()
        await asyncio.wait([serving])

    serving, signals = asyncio.create_task(server.serve([listener.socket])), Signals()
    try:
        await signals.run(live())
    finally:
        server.should_exit = server.force_exit = True
        if service:
            await service.stop()
        await serving
