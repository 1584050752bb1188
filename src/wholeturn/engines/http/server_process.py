"""One run of an engine's server, on a socket that only our user can reach."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE

from wholeturn.engines.http import Launch, reaper

_OUR_SECRETS = ("VLLM_API_KEY", "LLAMA_API_KEY", "WHOLETURN_UPSTREAM_API_KEY")
_SOCKET = "engine.sock"  # llama-server knows a socket by this ending
_LAST_EXIT_S = 10.0


class ServerProcess:
    def __init__(self, reaper_process: asyncio.subprocess.Process, folder: str) -> None:
        self.url = f"unix:{folder}/{_SOCKET}"
        self.group = reaper_process.pid
        self._reaper = reaper_process
        self._folder = folder
        self._ending: asyncio.Task[str] | None = None

    @classmethod
    async def spawn(cls, launch: Launch) -> "ServerProcess":
        folder = tempfile.mkdtemp(prefix="wholeturn-")  # new each time: vLLM never unlinks its socket
        environment = {name: value for name, value in os.environ.items() if name not in _OUR_SECRETS}
        command = launch.command(f"{folder}/{_SOCKET}")
        if command[0] == sys.executable:  # Ray, for one, extends the path after start-up
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", reaper.__file__, folder, *command),
            stdin=PIPE,
            stdout=PIPE,
            env=environment,
            start_new_session=True,  # one group to kill; and Ctrl-C is for the front end, which drains first
        )
        return cls(process, folder)

    @property
    def ended(self) -> bool:
        return self._reaper.returncode is not None

    async def end(self) -> str:
        """Return once it is gone and its GPUs are free, and say how it went. Safe to cancel and repeat."""
        self._ending = self._ending or asyncio.create_task(self._end())
        return await asyncio.shield(self._ending)

    async def _end(self) -> str:
        assert self._reaper.stdin and self._reaper.stdout
        self._reaper.stdin.close()
        report = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(reaper.GRACE_S + 1):
                report = await self._reaper.stdout.read()
        with contextlib.suppress(ProcessLookupError, PermissionError, TimeoutError):
            os.killpg(self.group, signal.SIGKILL)  # in case the keeper itself was killed
            async with asyncio.timeout(_LAST_EXIT_S):
                await self._reaper.wait()
                while True:
                    os.killpg(self.group, 0)
                    await asyncio.sleep(0.05)
        shutil.rmtree(self._folder, ignore_errors=True)
        status = int(report or -signal.SIGKILL)
        return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
