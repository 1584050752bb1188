"""Packed weights, kept on disk so that the next start only has to map them into memory.

A file is the packed matrices end to end. Its name is a digest of all that they depend on, so a stale file is
never opened. It goes, like any other, once newer ones need its room.
"""

import hashlib
import logging
import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray

from wholeturn.core.limits import MIB

logger = logging.getLogger(__name__)

VERSION = 1  # of the order and the alignment of the matrices; the kernels' own layout is in their name
_LEAST_BYTES = 64 * MIB  # less is packed in no time
_DISK_SHARE = 4  # a file takes at most one part in this many of the free space


class WeightCache:
    """The place of one model's packed weights, in a folder that holds at most `limit_bytes`."""

    def __init__(self, files: Sequence[Path], settings: object, limit_bytes: int) -> None:
        """`files` are the checkpoint's, and `settings` is whatever else decides how they are packed."""
        stamps = [(str(file.resolve()), *_stamp(file)) for file in files]
        digest = hashlib.sha256(repr((stamps, settings)).encode()).hexdigest()
        self._name = f"{digest[:32]}.v{VERSION}"
        self._limit_bytes = limit_bytes

    def load(self) -> NDArray[np.uint8] | None:
        if not self._limit_bytes:
            return None
        try:
            with (file := _folder() / self._name).open("rb") as stream:
                memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # the second is for an empty file
            return None
        with suppress(OSError):
            os.utime(file)  # the longest unused go first
        with suppress(OSError, AttributeError):  # only Linux has it
            memory.madvise(mmap.MADV_HUGEPAGE)
        weights = np.frombuffer(memory, np.uint8)
        weights[:: mmap.PAGESIZE].max()  # read every page now, or the first request would wait for the disk
        return weights

    def save(self, matrices: Sequence[NDArray[np.uint8]]) -> None:
        """Write them on a thread, so that the model serves meanwhile."""
        threading.Thread(target=self._save, args=(matrices,), name="weight cache", daemon=True).start()

    def _save(self, matrices: Sequence[NDArray[np.uint8]]) -> None:
        size_bytes = sum(map(len, matrices))
        if not _LEAST_BYTES <= size_bytes <= self._limit_bytes:
            return
        try:
            folder = _folder()
            _evict(folder, self._limit_bytes - size_bytes)
            if size_bytes > shutil.disk_usage(folder).free // _DISK_SHARE:
                return
            (folder / self._name).unlink(missing_ok=True)  # one that was cut short
            with tempfile.NamedTemporaryFile(dir=folder) as stream:
                stream.writelines(matrix.data for matrix in matrices)
                stream.flush()
                os.fsync(stream.fileno())  # whole or not at all, even if the power fails
                os.link(stream.name, folder / self._name)
        except OSError as error:
            logger.debug("the packed weights cannot be kept for the next start: %s", error)


def _folder() -> Path:
    return cached_assets_path("wholeturn", "weights")


def _stamp(file: Path) -> tuple[int, ...]:
    """A copy can keep a file's time of modification, but not that of its last change."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _evict(folder: Path, most_bytes: int) -> None:
    """This also takes what a killed server left half written. One that has mapped a file keeps its pages."""
    kept_bytes = 0
    for file in sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns):
        kept_bytes += file.stat().st_size
        if kept_bytes > most_bytes:
            file.unlink(missing_ok=True)
