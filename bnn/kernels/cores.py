"""How many processor cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def available_cores() -> int:
    """The cores that this process may use: a container's quota counts, as threads past it stall."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1
