"""Reads documents in a child process, since a parser can hang or exhaust memory on a damaged file."""

import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

from wholeturn.core.limits import MIB, Limits
from wholeturn.core.link import frame, read_message
from wholeturn.core.process import Child, describe_exit, python, spawn
from wholeturn.extract.documents import Section, Unreadable, reason, sections

_MAX_BYTES = Limits().max_body_bytes  # of what is read from one file
_MAX_SCANS = 100


class DocumentReader:
    """Reads files one at a time in a child process, which is replaced if a file kills it."""

    def __init__(self, encoding: str | None, time_limit_s: int = 60, memory_bytes: int = 2048 * MIB) -> None:
        self._settings = (encoding, time_limit_s, memory_bytes)
        self._worker: tuple[Child, socket.socket] | None = None

    def read(self, path: Path) -> list[Section]:
        """Raises `Unreadable`."""
        if self._worker is None:
            ours, theirs = socket.socketpair()
            with theirs:
                child = spawn(python(__name__), [theirs], {"OPENBLAS_NUM_THREADS": "1"}, stderr=DEVNULL)
            self._worker = child, ours
        child, connection = self._worker
        try:
            connection.sendall(frame((path.absolute(), *self._settings)))
            with connection.makefile("rb") as stream:
                answer: list[Section] | str = read_message(stream)
        except (EOFError, OSError):
            status = child.wait()
            self.close()
            if status == -signal.SIGALRM:
                raise Unreadable(f"takes over {self._settings[1]} s to read: split it") from None
            raise Unreadable(f"crashed its reader ({describe_exit(status)})") from None
        if isinstance(answer, str):
            raise Unreadable(answer)
        return answer

    def close(self) -> None:
        if self._worker:
            (child, connection), self._worker = self._worker, None
            connection.close()
            child.kill()
            child.wait()


def _serve(connection: socket.socket) -> None:
    """The child's loop. It answers each path with its sections, or with the reason why there are none."""
    with suppress(EOFError), connection.makefile("rb") as stream:
        while True:
            path, encoding, time_limit_s, memory_bytes = read_message(stream)
            with suppress(ValueError):  # a lower limit is already in force
                resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
            signal.alarm(time_limit_s)
            answer = _sections_or_reason(path, encoding)
            signal.alarm(0)
            connection.sendall(frame(answer))


def _sections_or_reason(path: Path, encoding: str | None) -> list[Section] | str:
    found, size, scans = [], 0, 0
    try:
        for section in sections(path.name, path.read_bytes(), encoding):
            found.append(section)
            size, scans = size + len(section.content), scans + isinstance(section.content, bytes)
            if size > _MAX_BYTES or scans > _MAX_SCANS:
                return f"holds more than {_MAX_BYTES // MIB} MiB or {_MAX_SCANS} scanned pages: split it"
    except Exception as error:
        return reason(error, encoding)
    return found


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
