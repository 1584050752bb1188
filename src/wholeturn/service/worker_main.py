"""The fork server, which workers are forked from, and a worker's loop.

It holds the model and the matcher's vocabulary, so a new worker is ready in milliseconds and shares
their memory. A worker sets a timer that kills it, which works even while it is stuck in native code.
"""

import contextlib
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from wholeturn.core import heap
from wholeturn.core.errors import RequestError, WholeturnError
from wholeturn.core.link import frame, read_message
from wholeturn.core.request import Chat, Constraint, Message, Request
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.service.tasks import OUT_OF_MEMORY, CompileTask, RenderTask, TaskHandler


def _serve(connection: socket.socket, handler: TaskHandler) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stream = connection.makefile("rb")
    while True:
        task, cpu_s = read_message(stream)
        _allow_memory(handler.limits.prepare_memory_bytes)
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
        return pickle.dumps(pickle.loads(task).run(handler))
    except WholeturnError as error:
        return pickle.dumps(error)
    except RecursionError:
        return pickle.dumps(RequestError("The request is nested too deeply to be prepared"))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except Exception as error:  # a fault of ours ends this request, loudly
        traceback.print_exc()
        return pickle.dumps(WholeturnError(f"Preparing the request failed: {type(error).__name__}"))


def _fork(descriptor: int, control: socket.socket, handler: TaskHandler) -> int:
    with socket.socket(fileno=descriptor) as connection:
        if pid := os.fork():
            return pid
        try:
            control.close()
            _serve(connection, handler)
        finally:
            os._exit(1)


def _reap(pid: int) -> int:
    """A worker is reaped only here, so until then its id cannot be another process's."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(control: socket.socket) -> None:
    """Answer 0 and a socket with a new worker's id, and a worker's id with its exit code once it is ended."""
    # A service manager may signal every process at once, and the front end needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    handler = TaskHandler(*read_message(control.makefile("rb")))
    # Whatever loads on first use should load once, here. The first prompt also makes their shared cache.
    schema = ConstraintSpec(True, Constraint("json", {"type": "object"}))
    for task in (CompileTask(schema, {}), RenderTask(Request("", Chat((Message("user", "Hello"),))))):
        _answer(handler, pickle.dumps(task))
    heap.settle()
    try:
        control.sendall(b"0")
        while (command := socket.recv_fds(control, 32, 1))[0]:
            pid, descriptors = int(command[0]), command[1]
            control.sendall(b"%d" % (_reap(pid) if pid else _fork(descriptors[0], control, handler)))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the front end is gone, so its workers go too


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main(socket.socket(fileno=int(sys.argv[1])))
