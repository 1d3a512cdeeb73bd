"""How many processor cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_VERSION_1_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def available_cores() -> int:
    """The cores that this process may use. A CPU quota counts, as threads past it stall."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    """In cores, the quota of the process's own cgroup and of each group above it."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = _VERSION_1_FILES if controllers else ("cpu.max",)
            own = PurePosixPath(group.lstrip("/"))
            for level in (own, *own.parents):
                folder = _CGROUPS / controllers / level
                # A container sees only some levels, and "max" or -1 stands for no quota.
                with suppress(OSError, ValueError):
                    text = " ".join((folder / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)
