"""Runs a command until it ends or our standard input closes, then kills our whole process group.

The front end holds the other end of that pipe, so the engine goes even when the front end is killed
outright. Arguments: a folder to remove at the end, then the command. Prints the command's status.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys

GRACE_S = 10.0


def run(folder: str, command: list[str]) -> None:
    try:
        # A service manager may signal every process at once. The front end drains first, then tells us.
        signal.signal(signal.SIGTERM, lambda *_: None)
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        while child.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        child.terminate()  # vLLM then frees its shared memory, which a kill would leave
        with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
            os.write(1, b"%d" % child.wait(GRACE_S))
    except OSError as error:
        print(error, file=sys.stderr)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2:])
