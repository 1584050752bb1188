"""`wholeturn serve`: load a model and answer HTTP until told to stop."""

import argparse
import asyncio
import dataclasses
import json
import logging
import os
import signal
import socket
import typing
from collections.abc import Sequence
from typing import Any

import uvicorn

from wholeturn.api import HttpOptions, create_app
from wholeturn.core import logs
from wholeturn.core.errors import SetupError
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines.local import LocalEngine, LocalOptions
from wholeturn.model.loading import load_model
from wholeturn.service import Service

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME")
    parser.add_argument("--api-key", nargs="+", metavar="KEY")
    parser.add_argument("--on-limit", choices=["report", "accept", "truncate"], default="report")
    parser.add_argument("--chat-template", help="a file, or the template itself")
    parser.add_argument("--default-chat-template-kwargs", type=json.loads, default={})
    parser.add_argument("--tool-call-parser", help="a family, vLLM's name for it, or a .toml file")
    parser.add_argument("--reasoning-parser")
    _add_fields(parser.add_argument_group("embedded engine"), LocalOptions)
    _add_fields(parser.add_argument_group("limits"), Limits)


def _add_fields(group: Any, options: type) -> None:
    for field in dataclasses.fields(options):
        kind = next(iter(typing.get_args(field.type)), field.type)
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        group.add_argument(
            f"--{field.name.replace('_', '-')}", default=field.default, **field.metadata, **how
        )


def _read_fields(args: argparse.Namespace, options: type) -> Any:
    return options(**{field.name: getattr(args, field.name) for field in dataclasses.fields(options)})


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), self._service.drain())


def run(args: argparse.Namespace) -> int:
    logs.configure()
    source = ModelSource(
        args.model,
        chat_template=args.chat_template,
        template_kwargs=args.default_chat_template_kwargs,
        format=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
    )
    limits = _read_fields(args, Limits)
    try:
        listener = socket.create_server((args.host, args.port))
    except OSError as error:
        raise SetupError(f"cannot listen on {args.host}:{args.port}: {error.strerror}") from error
    logger.info("Loading %s", args.model)
    model = load_model(source)
    engine = LocalEngine(source, model.vocabulary, _read_fields(args, LocalOptions), limits)
    service = Service(model, engine, args.served_model_name or [args.model], limits, args.on_limit)
    keys: Sequence[str] = args.api_key or os.environ.get("VLLM_API_KEY", "").split()
    config = uvicorn.Config(create_app(service, HttpOptions(tuple(keys))), log_config=None, access_log=False)

    async def serve() -> None:
        async with service:
            logger.info("Serving %s at http://%s:%d/v1", service.names[0], *listener.getsockname()[:2])
            await _Server(config, service).serve([listener])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(serve())
    return 0
