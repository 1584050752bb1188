"""The process that workers are forked from, and a worker's loop.

It holds the model and the matcher's vocabulary, so a new worker is ready in milliseconds and shares
their memory. A worker sets timers that kill it, which works even while it is stuck in native code.
"""

import gc
import os
import pickle
import resource
import signal
import socket
import struct
import traceback
from pathlib import Path
from typing import BinaryIO

from wholeturn.core.errors import RequestError, WholeturnError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Chat, Constraint, Message, Request
from wholeturn.service.planning import Workshop
from wholeturn.turn.offer import Terms

HEADER = struct.Struct("!Qdd")  # the size of what follows, then the seconds and CPU seconds that it may take


def frame(payload: bytes, timeout_s: float = 0, cpu_s: float = 0) -> bytes:
    """A time of 0 is no limit."""
    return HEADER.pack(len(payload), timeout_s, cpu_s) + payload


def _receive(stream: BinaryIO) -> tuple[bytes, float, float] | None:
    if len(header := stream.read(HEADER.size)) < HEADER.size:
        return None
    size, timeout_s, cpu_s = HEADER.unpack(header)
    return stream.read(size), timeout_s, cpu_s


def _serve(connection: socket.socket, workshop: Workshop, limits: Limits) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if (statm := Path("/proc/self/statm")).exists():  # only Linux enforces the cap
        cap = int(statm.read_text().split()[0]) * resource.getpagesize() + limits.prepare_memory_bytes
        _, inherited = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (cap if inherited < 0 else min(cap, inherited), inherited))
    stream = connection.makefile("rb")
    while message := _receive(stream):
        task, timeout_s, cpu_s = message
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        answer = _answer(workshop, task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.sendall(frame(answer))


def _answer(workshop: Workshop, task: bytes) -> bytes:
    try:
        return pickle.dumps(workshop.do(pickle.loads(task)))
    except WholeturnError as error:
        return pickle.dumps(error)
    except RecursionError:
        return pickle.dumps(RequestError("The request is nested too deeply to be prepared"))
    except MemoryError:
        raise
    except Exception as error:  # a fault of ours ends this request, loudly
        traceback.print_exc()
        return pickle.dumps(WholeturnError(f"Preparing the request failed: {type(error).__name__}"))


def main(descriptor: int) -> None:
    control = socket.socket(fileno=descriptor)
    if (message := _receive(control.makefile("rb"))) is None:
        return
    model, limits = pickle.loads(message[0])
    workshop = Workshop(model, limits)
    # Whatever loads on first use should load once, here.
    _answer(workshop, pickle.dumps(Terms(True, Constraint("json", {"type": "object"}))))
    _answer(workshop, pickle.dumps(Request("", Chat((Message("user", "Hello"),)))))
    gc.freeze()  # a collection would write to every shared page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.sendall(b"!")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(connection, workshop, limits)
                finally:
                    os._exit(0)
