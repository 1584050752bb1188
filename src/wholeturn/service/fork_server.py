"""Makes and ends worker processes, through the one that they are forked from. That is replaced if lost."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
from dataclasses import dataclass

from wholeturn.core.errors import EngineUnavailable, SetupError
from wholeturn.core.limits import Limits
from wholeturn.model.loading import Model
from wholeturn.service.tasks import PreparationFailed
from wholeturn.service.worker_main import HEADER, NUMBER, frame

logger = logging.getLogger(__name__)

_ENTRY = "import sys; from wholeturn.service.worker_main import main; main(int(sys.argv[1]))"
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_ANSWER_TIMEOUT_S = 10.0


@dataclass(frozen=True, slots=True)
class _Parent:
    process: asyncio.subprocess.Process
    control: socket.socket


@dataclass(slots=True)
class Worker:
    pid: int
    parent: _Parent
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    tasks: int = 0

    async def ask(self, task: bytes, cpu_s: float) -> bytes | None:
        """The answer, or None if the worker died."""
        self.tasks += 1
        try:
            self.writer.write(frame(task, cpu_s))
            size, _ = HEADER.unpack(await self.reader.readexactly(HEADER.size))
            return await self.reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None


class ForkServer:
    """`fork` and `reap` must run to their end: an order that is half given would confuse the next."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._setup = model, limits
        self._parent: _Parent | None = None
        self._ordering = asyncio.Lock()
        self._stopped = False

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _ENTRY, str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        self._parent = _Parent(process, ours)
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(ours, frame(pickle.dumps(self._setup)))
            if await loop.sock_recv(ours, NUMBER.size):
                return
        raise SetupError("the process that prepares requests did not start: its error is above")

    async def stop(self) -> None:
        self._stopped = True
        if self._parent:
            _kill_group(self._parent)
        async with self._ordering:
            await self._end_parent()

    async def fork(self) -> Worker:
        async with self._ordering:
            ours, theirs = socket.socketpair()
            with theirs:
                pid = await self._order(0, theirs)
                if pid is None and not self._stopped:
                    logger.error("The process that forks workers was lost: starting another")
                    with contextlib.suppress(SetupError, OSError):
                        await self.start()
                        pid = await self._order(0, theirs)
            if pid is None or self._parent is None:
                ours.close()
                if self._stopped:
                    raise EngineUnavailable("The server is shutting down")
                raise PreparationFailed("No worker could be started: try again shortly")
            return Worker(pid, self._parent, *await asyncio.open_connection(sock=ours))

    async def reap(self, worker: Worker) -> int:
        """End a worker, and return its exit code: a negative one is a signal."""
        worker.writer.transport.abort()
        async with self._ordering:
            code = await self._order(worker.pid) if worker.parent is self._parent else None
        return -signal.SIGKILL if code is None else code

    async def _order(self, number: int, *sockets: socket.socket) -> int | None:
        """None if the parent is lost, and its workers with it."""
        if self._parent is None:
            return None
        with contextlib.suppress(OSError):  # a time-out too
            socket.send_fds(self._parent.control, [NUMBER.pack(number)], [s.fileno() for s in sockets])
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                if answer := await asyncio.get_running_loop().sock_recv(self._parent.control, NUMBER.size):
                    return int(NUMBER.unpack(answer)[0])
        await self._end_parent()
        return None

    async def _end_parent(self) -> None:
        if parent := self._parent:
            self._parent = None
            _kill_group(parent)
            parent.control.close()
            await parent.process.wait()


def _kill_group(parent: _Parent) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(parent.process.pid, signal.SIGKILL)
