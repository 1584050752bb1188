"""What this process may use. In a container that is less than what it can see."""

import ctypes
import math
import mmap
import os
import platform
import re
import sys
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_GPU_DEVICES = ("nvidiactl", "dxg", "kfd", "nvmap")  # NVIDIA, WSL, AMD, Jetson
_MAPPED_WEIGHTS = re.compile(r"\.safetensors$|/blobs/\w+$")  # the second is the hub's cache
_libc = ctypes.CDLL(None)


def memory_bytes() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _limit("memory.max")
    return min(installed, limit[0]) if limit else installed


def cpu_quota() -> int:
    """Threads past the quota would spend it waiting for each other."""
    limit = _limit("cpu.max")
    return math.ceil(limit[0] / limit[1]) if limit else sys.maxsize


def threads() -> int:
    """As many as OMP_NUM_THREADS says, or one for each physical core."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked) if asked.isdecimal() and int(asked) else _physical_cores(), cpu_quota())


def may_have_gpu() -> bool:
    """Judged from outside, since asking torch takes seconds."""
    return sys.platform != "linux" or any(Path("/dev", name).exists() for name in _GPU_DEVICES)


def identity() -> tuple[str, ...]:
    """Equal on machines that can run each other's native code."""
    lines = _read(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    cpu = [line for line in lines if line.startswith(("flags", "Features", "model", "CPU part"))]
    return platform.machine(), *platform.libc_ver(), *(cpu or [platform.node()])


def is_in_file(address: int, size_bytes: int) -> bool:
    """Whether this memory is mapped from a file of weights. Only Linux says."""
    lines = [line for line in _read(Path("/proc/self/maps")).splitlines() if _MAPPED_WEIGHTS.search(line)]
    extents = ([int(end, 16) for end in line.partition(" ")[0].split("-")] for line in lines)
    return any(start <= address and address + size_bytes <= end for start, end in extents)


def drop_pages(address: int, size_bytes: int) -> None:
    """For memory that is mapped from a file and unchanged. It is read again if it is needed."""
    skipped = -address % mmap.PAGESIZE
    if (length := (size_bytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _physical_cores() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(Path(siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})


def _read(file: Path) -> str:
    return file.read_text() if file.is_file() else ""


def _limit(name: str) -> list[int] | None:
    words = _read(CGROUP / name).split() or ["max"]
    return None if words[0] == "max" else [int(word) for word in words]
