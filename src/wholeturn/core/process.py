"""Child processes: how one is started and ended, and the loop that replaces one that is lost."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from wholeturn.core.errors import SetupError

_Running = TypeVar("_Running")
_POLL_S = 0.01


class Child(subprocess.Popen[bytes]):
    """A process that leads a session of its own, so Ctrl-C reaches only its parent, which drains first."""

    async def end(self, grace_s: float = 0) -> str:
        """Give it `grace_s` to exit, kill what is left of its process group, and say how it ended."""
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exited(), grace_s)
        finally:
            self.kill_group()
        return describe_exit(await self._exited())

    def kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def _exited(self) -> int:
        while (status := self.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return status


def python(module: str) -> list[str]:
    """The command that runs one of our modules."""
    return [sys.executable, "-P", "-m", module]


def spawn(
    command: Sequence[str],
    sockets: Sequence[socket.socket] = (),
    environment: Mapping[str, str | None] | None = None,
    **streams: Any,
) -> Child:
    """Start `command`, with the descriptors of `sockets` as its last arguments.

    `environment` adds to ours, and None there removes a variable. `streams` are `Popen`'s. By default the
    child reads nothing and prints to standard error, since our standard output may be our answer.
    """
    descriptors = [each.fileno() for each in sockets]
    streams = {"stdin": subprocess.DEVNULL, "stdout": 2, **streams}
    variables = {**os.environ, **(environment or {})}
    if command[0] == sys.executable:  # Ray, for one, extends the path after start-up
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    return Child(
        [*command, *map(str, descriptors)],
        pass_fds=descriptors,
        env={name: value for name, value in variables.items() if value is not None},
        start_new_session=True,
        **streams,
    )


def describe_exit(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"


@dataclass(slots=True)
class Backoff:
    """The wait before a restart: none after a lone crash, and a doubling one while crashes go on."""

    first_s: float = 1.0
    longest_s: float = 30.0
    stable_after_s: float = 60.0
    _next_s: float = 0.0

    def delay_s(self, uptime_s: float) -> float:
        if uptime_s >= self.stable_after_s:
            self._next_s = 0.0
        delay_s = self._next_s
        self._next_s = min(max(2 * delay_s, self.first_s), self.longest_s)
        return delay_s


async def supervise(
    name: str,
    running: _Running,
    watch: Callable[[_Running], Awaitable[str]],
    start: Callable[[], Awaitable[_Running]],
    backoff: Backoff,
    timeout_s: float,
    log: logging.Logger,
) -> NoReturn:
    """Replace `running` each time that it is lost. `watch` returns then, with what happened."""
    now = asyncio.get_running_loop().time
    while True:
        began = now()
        news = await watch(running)
        delay_s = backoff.delay_s(now() - began)
        said = None
        while True:
            log.log(logging.DEBUG if news == said else logging.ERROR, "%s; next try in %g s", news, delay_s)
            said = news
            await asyncio.sleep(delay_s)
            try:
                running = await asyncio.wait_for(start(), timeout_s)
                break
            except (SetupError, OSError) as error:
                news, delay_s = f"{name} is not back ({str(error) or 'timed out'})", backoff.delay_s(0)
        log.info("%s is back", name)
