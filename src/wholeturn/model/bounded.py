"""Runs one of our modules as a short process with limits, passing JSON in and out."""

import json
import os
import resource
import subprocess
import sys
from contextlib import suppress
from typing import Any

_CPU_S = 10
_WALL_S = 120  # the machine may be busy loading weights
_MEMORY_BYTES = 2 << 30


class WorkerFailed(Exception):
    """The process ran past a limit, or crashed."""


def run_bounded(module: str, given: Any) -> Any:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", module],
            input=json.dumps(given).encode(),
            capture_output=True,
            timeout=_WALL_S,
            env=environment,
        )
    except subprocess.TimeoutExpired as error:
        raise WorkerFailed(f"it ran for more than {_WALL_S} s") from error
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise WorkerFailed(last_words or f"it was stopped, having had {_CPU_S} s of CPU time at most")
    return json.loads(done.stdout)


def limit_this_process() -> None:
    for kind, limit in ((resource.RLIMIT_CPU, _CPU_S), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(kind, (limit, limit))
