"""Servers as real processes, started as an operator would start them."""

import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

_MARK = "WHOLETURN_TEST_COMMAND"


def wait_for(condition, timeout_s=240.0):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def status_of(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, **options).status_code
    return None


class Command:
    def __init__(self, words, environment, log):
        self._mark, self._log = uuid.uuid4().hex, log
        environment = os.environ | environment | {_MARK: self._mark}
        with log.open("w") as output:
            self.process = subprocess.Popen(words, env=environment, stdout=output, stderr=output)
        self._seen = set()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, condition):
        def met():
            assert self.process.poll() is None, f"it ended:\n{self.log[-20_000:]}"
            return condition()

        return wait_for(met)

    @property
    def url(self):
        """Waits until `wholeturn serve` is ready."""
        return self.wait_for(lambda: re.search(r'Serving .* at (\S+?)(/v1)?("})?$', self.log, re.MULTILINE))[
            1
        ]

    def family(self):
        """Every living process that this command started, orphans included."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    self._seen |= {
                        process,
                        *process.children(recursive=True),
                    }  # some overwrite their environment
        living = []
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living


@contextmanager
def running(*words, environment=None):
    with tempfile.TemporaryDirectory() as folder:
        command = Command([str(word) for word in words], environment or {}, Path(folder, "log"))
        try:
            yield command
        except BaseException as error:
            error.add_note(command.log[-20_000:])
            raise
        finally:
            command.family()
            command.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                command.process.wait(20)
            for process in command.family():
                with suppress(psutil.Error):
                    process.kill()
            command.process.wait()


def serve(*words, python=sys.executable, environment=None, port=0):
    return running(
        python, "-m", "wholeturn", "serve", "--port", port, "--unready-s", 0, *words, environment=environment
    )
