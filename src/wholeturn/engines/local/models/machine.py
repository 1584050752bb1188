"""What this process may use. In a container that is less than what it can see."""

import math
import os
import sys
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _limit("memory.max")
    return min(installed, limit[0]) if limit else installed


def cpu_quota() -> int:
    """Threads past the quota would spend it waiting for each other."""
    limit = _limit("cpu.max")
    return math.ceil(limit[0] / limit[1]) if limit else sys.maxsize


def _limit(name: str) -> list[int] | None:
    words = (CGROUP / name).read_text().split() if (CGROUP / name).is_file() else ["max"]
    return None if words[0] == "max" else [int(word) for word in words]
