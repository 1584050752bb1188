"""The process that workers are forked from, and a worker's loop.

It holds the model and the matcher's vocabulary, so a new worker is ready in milliseconds and shares
their memory. A worker sets a timer that kills it, which works even while it is stuck in native code.
"""

import os
import pickle
import resource
import signal
import socket
import struct
import traceback
from pathlib import Path
from typing import BinaryIO

from wholeturn.core import heap
from wholeturn.core.errors import RequestError, WholeturnError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Chat, Constraint, Message, Request
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.service.tasks import CompileTask, TaskHandler

HEADER = struct.Struct("!Qd")  # the size of what follows, then the CPU seconds that it may take
# To the forking process: 0 and a socket to make a worker, or a worker's id to end it.
# From it: the new worker's id, or the exit code of the one that ended.
NUMBER = struct.Struct("!q")
OUT_OF_MEMORY = 12  # an exit code


def frame(payload: bytes, cpu_s: float = 0) -> bytes:
    return HEADER.pack(len(payload), cpu_s) + payload


def _receive(stream: BinaryIO) -> tuple[bytes, float] | None:
    if len(header := stream.read(HEADER.size)) < HEADER.size:
        return None
    size, cpu_s = HEADER.unpack(header)
    return stream.read(size), cpu_s


def _serve(connection: socket.socket, handler: TaskHandler, limits: Limits) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stream = connection.makefile("rb")
    while message := _receive(stream):
        task, cpu_s = message
        _allow_memory(limits.prepare_memory_bytes)
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        answer = _answer(handler, task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(frame(answer))


def _allow_memory(more_bytes: int) -> None:
    """Counted from now, so that what an earlier task left behind is not held against this one."""
    if (statm := Path("/proc/self/statm")).exists():  # only Linux enforces the cap
        cap = int(statm.read_bytes().split()[0]) * resource.getpagesize() + more_bytes
        _, inherited = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (cap if inherited < 0 else min(cap, inherited), inherited))


def _answer(handler: TaskHandler, task: bytes) -> bytes:
    try:
        return pickle.dumps(handler.do(pickle.loads(task)))
    except WholeturnError as error:
        return pickle.dumps(error)
    except RecursionError:
        return pickle.dumps(RequestError("The request is nested too deeply to be prepared"))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except Exception as error:  # a fault of ours ends this request, loudly
        traceback.print_exc()
        return pickle.dumps(WholeturnError(f"Preparing the request failed: {type(error).__name__}"))


def _fork(descriptor: int, control: socket.socket, handler: TaskHandler, limits: Limits) -> int:
    with socket.socket(fileno=descriptor) as connection:
        if pid := os.fork():
            return pid
        try:
            control.close()
            _serve(connection, handler, limits)
        finally:
            os._exit(1)


def _reap(pid: int) -> int:
    """A worker is reaped only here, so until then its id cannot be another process's."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(descriptor: int) -> None:
    # A service manager may signal every process at once, and the front end needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control = socket.socket(fileno=descriptor)
    if (message := _receive(control.makefile("rb"))) is None:
        return
    model, limits = pickle.loads(message[0])
    handler = TaskHandler(model, limits)
    # Whatever loads on first use should load once, here. The first prompt also makes their shared cache.
    _answer(
        handler, pickle.dumps(CompileTask(ConstraintSpec(True, Constraint("json", {"type": "object"})), {}))
    )
    _answer(handler, pickle.dumps(Request("", Chat((Message("user", "Hello"),)))))
    heap.settle()
    try:
        control.sendall(NUMBER.pack(0))
        while (order := socket.recv_fds(control, NUMBER.size, 1))[0]:
            (pid,), descriptors = NUMBER.unpack(order[0]), order[1]
            result = _reap(pid) if pid else _fork(descriptors[0], control, handler, limits)
            control.sendall(NUMBER.pack(result))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the front end is gone, so its workers go too
