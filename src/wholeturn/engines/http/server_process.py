"""One run of an engine's server, on a socket that only our user can reach."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import tempfile
from subprocess import PIPE

from wholeturn.core.errors import SetupError
from wholeturn.core.process import describe_exit, spawn
from wholeturn.engines.http import Launch, reaper
from wholeturn.engines.http.connection import Connection, ServerError

_OUR_SECRETS = ("VLLM_API_KEY", "LLAMA_API_KEY", "WHOLETURN_UPSTREAM_API_KEY")
_SOCKET = "engine.sock"  # llama-server knows a socket by this ending
_LAST_EXIT_S = 10.0


class ServerProcess:
    """A server that we have started, under a reaper that ends it if we are killed."""

    def __init__(self, launch: Launch) -> None:
        self._name = launch.name
        os.makedirs(tempfile.gettempdir(), exist_ok=True)  # a cleaner may have removed it
        self._folder = tempfile.mkdtemp(prefix="wholeturn-")  # new each time: vLLM never unlinks its socket
        self.url = f"unix:{self._folder}/{_SOCKET}"
        server = launch.command(f"{self._folder}/{_SOCKET}")
        environment: dict[str, str | None] = {**dict.fromkeys(_OUR_SECRETS), **launch.environment}
        if server[0] != sys.executable:  # our path would hide another interpreter's own packages
            environment["PYTHONPATH"] = os.environ.get("PYTHONPATH")
        command = [sys.executable, "-I", reaper.__file__, self._folder, *server]
        self.reaper = spawn(command, environment=environment, stdin=PIPE, stdout=PIPE)
        self._ending: asyncio.Task[str] | None = None

    @property
    def ended(self) -> bool:
        return self.reaper.poll() is not None

    async def until_listening(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((http := Connection(self.url, None)).close)
            while not self.ended:
                with contextlib.suppress(ServerError, TimeoutError):
                    await http.fetch("/health", timeout_s=5)
                    return
                await asyncio.sleep(0.1)
        raise SetupError(
            f"{self._name} ended while starting ({await self.end()}); its own messages are above"
        )

    async def end(self) -> str:
        """Return once it is gone and its GPUs are free, and say how it went. Safe to cancel and repeat."""
        self._ending = self._ending or asyncio.create_task(self._end())
        return await asyncio.shield(self._ending)

    async def _end(self) -> str:
        assert self.reaper.stdin and self.reaper.stdout
        self.reaper.stdin.close()
        await self.reaper.end(reaper.GRACE_S + 1)
        with self.reaper.stdout as report:
            status = int(report.read() or -signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError, TimeoutError):
            async with asyncio.timeout(_LAST_EXIT_S):
                while True:
                    os.killpg(self.reaper.pid, 0)
                    await asyncio.sleep(0.05)
        shutil.rmtree(self._folder, ignore_errors=True)
        return describe_exit(status)
