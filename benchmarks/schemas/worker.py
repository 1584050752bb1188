"""A process that measures one schema at a time, and can be killed when one hangs or crashes it."""

import json
import os
import resource
import select
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

MEMORY_BYTES = 4 << 30
_PATIENCE_S = 600  # the real limit is on CPU time, so that a busy machine does not change the results
_WARM_UP = {"id": "warm-up", "schema": {"type": "null"}, "tests": []}


class Worker:
    def __init__(self, measure, python, timeout_s):
        """`measure` is a function of this package, as `module.name`."""
        self._command = [python, "-m", "benchmarks.schemas.worker", measure, str(timeout_s)]
        self._timeout_s = timeout_s
        self._process = None

    def measure(self, row):
        if self._process is None:
            pipe, root = subprocess.PIPE, Path(__file__).parents[2]
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, cwd=root)
            if self._ask(_WARM_UP) is None:
                raise SystemExit(f"{' '.join(self._command)} does not start")
        return self._ask(row) or {"accepted": None, "lost": True}

    def _ask(self, row):
        print(json.dumps(row), file=self._process.stdin, flush=True)
        if select.select([self._process.stdout], [], [], _PATIENCE_S)[0] and (
            line := self._process.stdout.readline()
        ):
            return json.loads(line)
        self.close()
        return None

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _serve(measure, timeout_s):
    module, name = measure.split(".")
    function = getattr(import_module(f"benchmarks.schemas.{module}"), name)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        row = json.loads(line)
        signal.setitimer(
            signal.ITIMER_PROF, 0 if row == _WARM_UP else timeout_s
        )  # its signal ends the process
        print(json.dumps(function(row)), flush=True)
        if name == "xgrammar":  # it warns about every keyword that it ignores
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]))
