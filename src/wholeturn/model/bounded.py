"""Calls a function in a short-lived process, with limits on its time and memory."""

import pickle
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE, TimeoutExpired
from typing import Any, TypeVar, cast

from wholeturn.core.process import python, spawn

_CPU_S = 10
_WALL_S = 120  # the machine may be busy loading weights
_MEMORY_BYTES = 2 << 30
_T = TypeVar("_T")


class WorkerFailed(Exception):
    """The process ran past a limit, or crashed."""


def run_bounded(function: Callable[..., _T], *arguments: Any) -> _T:
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}  # each would take memory
    with spawn(python(__name__), environment=one_thread, stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
        try:
            result, errors = child.communicate(pickle.dumps((function, arguments)), _WALL_S)
        except TimeoutExpired as error:
            child.kill_group()
            raise WorkerFailed(f"it ran for more than {_WALL_S} s") from error
    if child.returncode:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise WorkerFailed(last_words or f"it was stopped, having had {_CPU_S} s of CPU time at most")
    return cast(_T, pickle.loads(result))


if __name__ == "__main__":
    for kind, limit in ((resource.RLIMIT_CPU, _CPU_S), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(kind, (limit, limit))
    function, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*arguments), sys.stdout.buffer)
