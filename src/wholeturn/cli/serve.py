"""`wholeturn serve`: load a model and answer HTTP until told to stop.

The port opens first, so that a taken one is reported at once. Until the model is ready it answers 503,
except on /live.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from wholeturn.api import HttpOptions, create_app
from wholeturn.api.store import open_store
from wholeturn.assembly import assemble_early
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.groups import AppFlags, EngineFlags, ListenFlags, ModelFlags
from wholeturn.assembly.settings import Settings, read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import flag_name, take
from wholeturn.cli.front_end import FrontEndConfig
from wholeturn.cli.lifetime import HttpServer, LoadingApp, Signals, in_daemon_thread, progress
from wholeturn.cli.listening import Listener, listening, server_config
from wholeturn.cli.supervisor import run_front_ends
from wholeturn.core import heap, logs
from wholeturn.core.http import StoreOptions
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.policy import Policy
from wholeturn.engines.local import LocalOptions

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
    logs.configure(app.log_level, app.log_format)
    http = take_http_options(args.options, app)
    settings = read_settings(args.options, keyed=bool(http.api_keys))
    if isinstance(listen.hf_token, str):
        os.environ["HF_TOKEN"] = listen.hf_token  # for our own downloads and the engine's alike
    loading = LoadingApp()
    config = server_config(loading, listen, settings.limits)
    with (
        listening(listen) as listener,
        asyncio.Runner(loop_factory=config.get_loop_factory()) as runner,
    ):
        server, signals = HttpServer(config), Signals()
        if listen.api_server_count > 1:
            each = FrontEndConfig(settings, http, listen, app.log_level)
            runner.run(signals.run(run_front_ends(each, server, listener, signals)))
        else:
            runner.run(signals.run(_serve(settings, http, loading, server, listener, signals)))
    return 0


async def _serve(
    settings: Settings,
    http: HttpOptions,
    app: LoadingApp,
    server: HttpServer,
    listener: Listener,
    signals: Signals,
) -> None:
    store = open_store(http.store)
    async with server.serving(listener.socket), contextlib.AsyncExitStack() as stack:
        async with progress(settings.source.model):
            service = await stack.enter_async_context(await assemble_early(settings, in_daemon_thread))
        app.app = create_app(service, http, store)
        heap.settle()
        logger.info("Serving %s at %s", service.names[0], listener.url)
        terminated = await signals.wait()
        logger.info(
            "Stopping: %d open, with up to %g s", service.open_choices, settings.limits.drain_timeout_s
        )
        await server.drain(service, terminated)
