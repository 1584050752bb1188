"""The public socket and uvicorn's settings. Every fault in them shows before the model loads."""

import contextlib
import logging
import os
import resource
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from wholeturn.api.connections import DeadlineProtocol
from wholeturn.assembly.groups import ListenFlags
from wholeturn.core.errors import SetupError
from wholeturn.core.limits import Limits

_OPEN_FILES = 65536  # a request takes two: the client's connection and the engine's
_LAST_WORDS_S = 0.5  # after the drain time, for the streams that it ended to say so


@dataclass(frozen=True, slots=True)
class Listener:
    """The public socket, and the URL at which clients reach it."""

    socket: socket.socket
    url: str


@contextlib.contextmanager
def listening(flags: ListenFlags) -> Iterator[Listener]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
    try:
        listener = _unix(flags.uds) if flags.uds else _tcp(flags)
    except OSError as error:
        place = flags.uds or f"{flags.host}:{flags.port}"
        raise SetupError(f"cannot listen on {place}: {error.strerror or error}") from error
    try:
        yield listener
    finally:
        listener.socket.close()
        if flags.uds:
            Path(flags.uds).unlink(missing_ok=True)


def server_config(app: ASGIApp, flags: ListenFlags, limits: Limits) -> uvicorn.Config:
    names = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
    tls: dict[str, Any] = {name: value for name in names if (value := getattr(flags, name))}
    if tls and not flags.ssl_certfile:  # uvicorn would serve plain HTTP
        raise SetupError(f"--{next(iter(tls)).replace('_', '-')} needs --ssl-certfile")
    if flags.ssl_cert_reqs and not flags.ssl_ca_certs:
        raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs")
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=partial(DeadlineProtocol, limits),  # type: ignore[arg-type]  # any factory serves
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=flags.uvicorn_log_level,
        access_log=not flags.disable_uvicorn_access_log,
        timeout_keep_alive=limits.idle_connection_s,  # type: ignore[arg-type]  # a float serves too
        timeout_graceful_shutdown=limits.drain_timeout_s + _LAST_WORDS_S,  # type: ignore[arg-type]
        **tls,
    )
    if flags.uvicorn_log_level == "info":  # its own start-up lines would say "running" while we load
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    if quiet := {path.strip() for path in flags.disable_access_log_for_endpoints.split(",")} - {""}:
        logging.getLogger("uvicorn.access").addFilter(
            lambda record: (
                not isinstance(record.args, tuple) or str(record.args[2]).partition("?")[0] not in quiet
            )
        )
    try:
        config.load()
    except OSError as error:
        raise SetupError(f"cannot use the files or ciphers in the --ssl flags: {error}") from error
    return config


def _tcp(flags: ListenFlags) -> Listener:
    host = flags.host.strip("[]")
    six = ":" in host
    listener = socket.create_server(
        (host, flags.port),
        family=socket.AF_INET6 if six else socket.AF_INET,
        dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    scheme = "https" if flags.ssl_certfile else "http"
    return Listener(listener, f"{scheme}://{f'[{host}]' if six else host}:{listener.getsockname()[1]}/v1")


def _unix(path: str) -> Listener:
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as knock:
            try:
                knock.connect(path)
            except ConnectionRefusedError:  # left by a server that was killed
                os.unlink(path)
    return Listener(socket.create_server(path, family=socket.AF_UNIX), f"unix:{path}")
