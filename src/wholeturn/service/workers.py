"""Worker processes in two lanes, so that a small request never waits behind a large one.

Size does not tell cost (`a{300000}|b` is short). So a task that outruns a short allowance in the
quick lane loses its worker and starts again in the slow lane, where it gets the whole time limit.
"""

import asyncio
import contextlib
import math
import os
import pickle
import signal
import socket
import sys
import time
from dataclasses import dataclass

from wholeturn.core.errors import EngineUnavailable, Overloaded, SetupError, WholeturnError
from wholeturn.core.limits import MIB, Limits
from wholeturn.core.request import Request
from wholeturn.model.loading import Model
from wholeturn.service.planning import WorkerLost
from wholeturn.service.worker_main import HEADER, frame
from wholeturn.turn.contract import Contract
from wholeturn.turn.offer import Terms
from wholeturn.turn.prompt import Prompt

_QUICK_CPU_S = 0.2
_QUICK_BYTES = 256 * 1024
_TOOLS_A_TIMEOUT = 128  # each tool is a schema of its own, so a long list honestly needs longer
_TASKS_A_WORKER = 2000  # then it is replaced, so that nothing it leaks can add up
_ENTRY = "import sys; from wholeturn.service.worker_main import main; main(int(sys.argv[1]))"
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(slots=True)
class _Worker:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    tasks: int = 0

    async def ask(self, task: bytes, timeout_s: float, cpu_s: float) -> bytes | None:
        """The answer, or None if the worker died."""
        self.tasks += 1
        try:
            self.writer.write(frame(task, timeout_s, cpu_s))
            size, *_ = HEADER.unpack(await self.reader.readexactly(HEADER.size))
            return await self.reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None


class WorkerPool:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._quick = asyncio.Semaphore(limits.prepare_workers)
        self._slow = asyncio.Semaphore(limits.prepare_workers)
        self._idle: list[_Worker] = []
        self._parent: tuple[asyncio.subprocess.Process, socket.socket] | None = None
        self._forking = asyncio.Lock()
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
        self._parent = process, ours
        setup = pickle.dumps((self._model, self._limits))
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(ours, frame(setup))
            if await loop.sock_recv(ours, 1):
                return
        raise SetupError("the process that prepares requests did not start: its error is above")

    async def stop(self) -> None:
        self._stopped = True
        await self._end_processes()

    async def do(self, task: Terms | Request) -> Contract | Prompt:
        payload, limits = pickle.dumps(task), self._limits
        tools = min(len(task.tools), limits.max_tools) if isinstance(task, Terms) else 0
        timeout_s = limits.prepare_timeout_s * max(math.ceil(tools / _TOOLS_A_TIMEOUT), 1)
        answer = None
        if len(payload) <= _QUICK_BYTES:
            answer, elapsed_s = await self._in_lane(self._quick, payload, timeout_s, _QUICK_CPU_S)
        if answer is None:
            answer, elapsed_s = await self._in_lane(self._slow, payload, timeout_s, 0)
        if answer is None:
            raise WorkerLost(
                f"it was not ready within {timeout_s:g} s (--prepare-timeout-s)"
                if elapsed_s >= timeout_s * 0.95
                else f"it crashed its worker, or needed over {limits.prepare_memory_bytes // MIB} MiB "
                "(--prepare-memory-bytes)"
            )
        result: Contract | Prompt | WholeturnError = pickle.loads(answer)
        if isinstance(result, WholeturnError):
            raise result
        return result

    async def _in_lane(
        self, lane: asyncio.Semaphore, task: bytes, timeout_s: float, cpu_s: float
    ) -> tuple[bytes | None, float]:
        try:
            async with asyncio.timeout(self._limits.queue_timeout_s):
                await lane.acquire()
        except TimeoutError:
            raise Overloaded(
                "No worker was free to prepare the request in time (--queue-timeout-s)"
            ) from None
        # A caller who leaves must not free the lane while the worker is still busy.
        asking = asyncio.ensure_future(self._ask(task, timeout_s, cpu_s))
        asking.add_done_callback(lambda _: lane.release())
        return await asyncio.shield(asking)

    async def _ask(self, task: bytes, timeout_s: float, cpu_s: float) -> tuple[bytes | None, float]:
        worker = self._idle.pop() if self._idle and cpu_s else await self._fork()
        started, answer = time.monotonic(), None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s + 1):  # in case its own timer cannot fire
                answer = await worker.ask(task, timeout_s, cpu_s)
        # A slow task leaves its worker large, so that one is not kept.
        if answer is not None and cpu_s and worker.tasks < _TASKS_A_WORKER and not self._stopped:
            self._idle.append(worker)
        else:
            worker.writer.close()
        return answer, time.monotonic() - started

    async def _fork(self) -> _Worker:
        async with self._forking:
            if self._stopped:
                raise EngineUnavailable("The server is shutting down")
            ours, theirs = socket.socketpair()
            with theirs:
                if not self._hand_over(theirs):
                    await self._end_processes()
                    await self.start()
                    self._hand_over(theirs)
            return _Worker(*await asyncio.open_connection(sock=ours))

    def _hand_over(self, connection: socket.socket) -> bool:
        try:
            return self._parent is not None and bool(
                socket.send_fds(self._parent[1], [b"+"], [connection.fileno()])
            )
        except ConnectionError:
            return False

    async def _end_processes(self) -> None:
        while self._idle:
            self._idle.pop().writer.close()
        if self._parent:
            (process, control), self._parent = self._parent, None
            control.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
