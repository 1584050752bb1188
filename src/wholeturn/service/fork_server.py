"""Makes and ends worker processes, through the fork server, which is itself replaced if it is lost."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass

from wholeturn.core.errors import EngineUnavailable, SetupError
from wholeturn.core.limits import Limits
from wholeturn.core.link import Link, frame
from wholeturn.core.process import Child, python, spawn
from wholeturn.model.loading import Model
from wholeturn.service.tasks import PreparationFailed

logger = logging.getLogger(__name__)

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_ANSWER_TIMEOUT_S = 10.0
_NUMBER_BYTES = 32  # a command and its answer are each one number, in decimal


@dataclass(eq=False, slots=True)
class Worker:
    """A forked process that does one task at a time."""

    pid: int
    parent: Child
    link: Link
    tasks: int = 0

    async def ask(self, task: bytes, cpu_s: float) -> bytes | None:
        """The pickled answer to a pickled task, or None if the worker died."""
        self.tasks += 1
        self.link.send((task, cpu_s))
        with contextlib.suppress(EOFError):
            return bytes(await self.link.receive())
        return None


class ForkServer:
    """The front end's side of `worker_main`. `fork` and `reap` must not be cancelled in mid-command."""

    def __init__(self, model: Model | Callable[[], Model], limits: Limits) -> None:
        """`model` may be a function, so that `preload` can come before there is one."""
        self._model = model
        self._limits = limits
        self._process: Child | None = None
        self._commanding = asyncio.Lock()
        self._stopped = False

    def preload(self) -> None:
        """Have the process begin its imports. `start` or `stop` must follow."""
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self._process = spawn(python("wholeturn.service.worker_main"), [theirs], _ONE_THREAD)

    async def start(self) -> None:
        loop, model = asyncio.get_running_loop(), self._model() if callable(self._model) else self._model
        if self._process is None:
            self.preload()
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(self._control, frame((model, self._limits)))
            if await loop.sock_recv(self._control, _NUMBER_BYTES):
                return
        raise SetupError("the process that prepares requests did not start: its error is above")

    async def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.kill_group()
        async with self._commanding:
            await self._end_process()

    async def fork(self) -> Worker:
        async with self._commanding:
            ours, theirs = socket.socketpair()
            with theirs:
                pid = await self._command(0, theirs)
                if pid is None and not self._stopped:
                    logger.error("The process that forks workers was lost: starting another")
                    with contextlib.suppress(SetupError, OSError):
                        await self.start()
                        pid = await self._command(0, theirs)
            if pid is None or self._process is None:
                ours.close()
                if self._stopped:
                    raise EngineUnavailable("The server is shutting down")
                raise PreparationFailed("No worker could be started: try again shortly")
            return Worker(pid, self._process, await Link.over(ours))

    async def reap(self, worker: Worker) -> int:
        """End a worker, and return its exit code: a negative one is a signal."""
        worker.link.close()
        async with self._commanding:
            code = await self._command(worker.pid) if worker.parent is self._process else None
        return -signal.SIGKILL if code is None else code

    async def _command(self, number: int, *sockets: socket.socket) -> int | None:
        """The fork server's answer, or None if it is lost, and its workers with it."""
        if self._process is None:
            return None
        with contextlib.suppress(OSError):  # a time-out too
            socket.send_fds(self._control, [b"%d" % number], [s.fileno() for s in sockets])
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                if answer := await asyncio.get_running_loop().sock_recv(self._control, _NUMBER_BYTES):
                    return int(answer)
        await self._end_process()
        return None

    async def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            self._control.close()
            await process.end()
