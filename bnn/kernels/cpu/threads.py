"""The process's pool of worker threads. They live in compiled code, and never need the GIL."""

import ctypes
import math
import os
import sys
import threading
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bnn.kernels.alignment import aligned_zeros
from bnn.kernels.cpu import records
from bnn.kernels.cpu.loader import kernel_address
from bnn.kernels.cpu.records import Member, Post, Store
from bnn.kernels.cpu.targets import PORTABLE

# Every kernel takes the addresses of two records. ctypes releases the GIL while it runs.
KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)

# After this long the workers are surely asleep, and waking them takes about that long.
_ASLEEP_SECONDS, _WAKING_SECONDS = 500e-6, 50e-6


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _yield_function() -> int:
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)


@dataclass(slots=True)
class PoolJob:
    """The address of a `Job`, the threads that it can use, and its quickest run so far."""

    address: int
    threads: int
    best_seconds: float = math.inf


class Backoff:
    """Rests workers when runs stall, which means that a thread has lost its core in mid-task."""

    _SHORTEST, _LONGEST, _SOON = 0.002, 2.0, 0.1  # in seconds

    def __init__(self) -> None:
        self._resting, self._seconds, self._until = 0, self._SHORTEST, -math.inf

    def resting(self, now: float) -> int:
        return self._resting if now < self._until else 0

    def note(self, job: PoolJob, start: float, stop: float) -> None:
        job.best_seconds = min(job.best_seconds, stop - start)
        if stop - start > 2 * job.best_seconds + 1e-3:
            # Stalls in quick succession show a neighbour that stays; rare ones are only noise.
            self._seconds *= 4 if start < self._until + self._SOON else 1 / 4
            self._seconds = min(max(self._seconds, self._SHORTEST), self._LONGEST)
            self._resting = min(self.resting(start) + 1, job.threads - 1)
            self._until = stop + self._seconds


class ThreadPool:
    def __init__(self) -> None:
        self._work = KernelFunction(kernel_address("team.work", PORTABLE))
        self._store, self._last_start = Store(), 0.0
        self._post: Any = (ctypes.c_int64 * len(Post._fields))()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers, as a forked child does."""
        self._in_use, self._backoff = threading.Lock(), Backoff()
        self._members: list[int] = []
        self._board = aligned_zeros(records.BOARD_BYTES).view(np.int64)
        # A job's stamp marks its tasks as taken, so it must be new, in a child too.
        self._board[records.STAMP // 8] = time.monotonic_ns()

    def try_run(self, job: PoolJob) -> bool:
        """Run a job, unless workers wouldn't pay, or another caller has them."""
        start = time.perf_counter()
        lone, self._last_start = start - self._last_start > _ASLEEP_SECONDS, start
        if lone and job.best_seconds < _WAKING_SECONDS:
            return False
        threads = job.threads - self._backoff.resting(start)
        if threads < 2 or not self._in_use.acquire(False):
            return False
        try:
            while len(self._members) < threads:
                self._add_member()
            self._post[:] = job.address, threads
            self._work(self._members[0], self._post)
            self._backoff.note(job, start, time.perf_counter())
        finally:
            self._in_use.release()
        return True

    def _add_member(self) -> None:
        number, api = len(self._members), ctypes.pythonapi
        acquire, release = _address(api.PyThread_acquire_lock), _address(api.PyThread_release_lock)
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address(api.PyThread_allocate_lock))()
        KernelFunction(acquire)(lock, 1)  # a sleeper waits for someone to release it
        self._board[records.LOCKS // 8 + number] = lock
        member = Member(self._board.ctypes.data, number, acquire, release, _yield_function())
        self._members.append(self._store.records(member))
        if number:
            arguments = self._members[-1], self._post
            threading.Thread(target=self._work, args=arguments, name="bnn", daemon=True).start()


thread_pool = cache(ThreadPool)
