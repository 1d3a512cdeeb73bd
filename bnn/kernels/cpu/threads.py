"""The process's pool of worker threads. They live in compiled code, and never need the GIL."""

import ctypes
import itertools
import math
import os
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnn.kernels.cpu import records
from bnn.kernels.cpu.loader import kernel_address
from bnn.kernels.cpu.records import PoolThread, Request, aligned_zeros
from bnn.kernels.cpu.targets import PORTABLE
from bnn.kernels.locking import setup_lock

# Every kernel takes the addresses of two records. ctypes releases the GIL while it runs.
KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)

# How long after a run the workers are surely asleep, and about how long they take to wake.
_ASLEEP_SECONDS, _WAKING_SECONDS = 500e-6, 50e-6


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _integers(record: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * len(record))(*record)


def _yield_function() -> int:
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)


@dataclass(slots=True)
class JobHandle:
    """The address of a `Job`, the threads that it can use, and its quickest run so far."""

    address: int
    threads: int
    best_seconds: float = math.inf
    request: Any = field(default_factory=lambda: _integers(Request(0, 0, 0)))


class Backoff:
    """Rests workers when runs stall, which means that a thread has lost its core in mid-task."""

    _SHORTEST, _LONGEST, _SOON = 0.002, 2.0, 0.1  # in seconds

    def __init__(self) -> None:
        self._resting, self._seconds, self._until = 0, self._SHORTEST, -math.inf

    def resting(self, now: float) -> int:
        return self._resting if now < self._until else 0

    def note(self, job: JobHandle, start: float, stop: float) -> None:
        job.best_seconds = min(job.best_seconds, stop - start)
        if stop - start > 2 * job.best_seconds + 1e-3:
            # Stalls in quick succession mean another busy process; rare ones are only noise.
            self._seconds *= 4 if start < self._until + self._SOON else 1 / 4
            self._seconds = min(max(self._seconds, self._SHORTEST), self._LONGEST)
            self._resting = min(self.resting(start) + 1, job.threads - 1)
            self._until = stop + self._seconds


class ThreadPool:
    """Only compiled code locks the pool, so a KeyboardInterrupt can never leave it locked."""

    def __init__(self) -> None:
        self._work = KernelFunction(kernel_address("team.work", PORTABLE))
        self._last_start = 0.0
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers, as a forked child does."""
        self._backoff, self._numbers, self._size = Backoff(), itertools.count(1), 1
        self._board = aligned_zeros(records.BOARD_BYTES).view(np.int64)
        # A run marks the tasks it takes with its stamp, so a child must not reuse its parent's.
        self._board[records.STAMP // 8] = time.monotonic_ns()
        self._caller = self._thread_record(0)

    def try_run(self, job: JobHandle) -> bool:
        """Run a job, unless workers wouldn't pay, or another caller has them."""
        start = time.perf_counter()
        lone, self._last_start = start - self._last_start > _ASLEEP_SECONDS, start
        if lone and job.best_seconds < _WAKING_SECONDS:
            return False
        threads = job.threads - self._backoff.resting(start)
        if threads < 2:
            return False
        while self._size < threads:
            threading.Thread(target=self._serve, name="bnn", daemon=True).start()
            self._size += 1
        request = job.request
        request[:] = job.address, threads, ctypes.addressof(request)
        self._work(self._caller, request)
        if not request[0]:
            self._backoff.note(job, start, time.perf_counter())
        return not request[0]

    def _serve(self) -> None:
        """A worker numbers itself, so that even after an interrupt no two share their memory."""
        if (number := next(self._numbers)) < records.MAX_THREADS:
            self._work(self._thread_record(number), _integers(Request(0, 0, 0)))

    def _thread_record(self, number: int) -> Any:
        api = ctypes.pythonapi
        acquire, release = _address(api.PyThread_acquire_lock), _address(api.PyThread_release_lock)
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address(api.PyThread_allocate_lock))()
        KernelFunction(acquire)(lock, 1)  # held from the start: a thread sleeps by acquiring it
        self._board[records.LOCKS // 8 + number] = lock
        board = self._board.ctypes.data
        return _integers(PoolThread(board, number, acquire, release, _yield_function()))


_pools: list[ThreadPool] = []


def thread_pool() -> ThreadPool:
    if not _pools:
        with setup_lock:
            _pools[:] = _pools or [ThreadPool()]
    return _pools[0]
