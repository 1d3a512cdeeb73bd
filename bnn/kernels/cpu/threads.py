"""The process's pool of worker threads. They live in compiled code, and never need the GIL."""

import ctypes
import os
import sys
import threading
import time
from functools import cache
from typing import Any

import numpy as np

from bnn.kernels.cpu.loader import kernel_address
from bnn.kernels.cpu.records import (
    BOARD_BYTES,
    CLAIMED,
    FINISHED,
    LOCKS,
    OPENED,
    Member,
    Operands,
    Store,
    aligned_zeros,
)
from bnn.kernels.cpu.targets import PORTABLE

# Every kernel takes the addresses of two records. ctypes releases the GIL while it runs.
KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python_api(name: str) -> int:
    return _address(getattr(ctypes.pythonapi, name))


def _yield_function() -> int:
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)


class ThreadPool:
    def __init__(self) -> None:
        self._work = KernelFunction(kernel_address("team.work", PORTABLE))
        self._store = Store()
        self._nothing = self._store.records(Operands())
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers, as a forked child does."""
        self._in_use = threading.Lock()
        self._board = aligned_zeros(BOARD_BYTES)
        # A job's start marks its tasks as taken, so it must be new, in a child too.
        self._board.view(np.int64)[np.array([CLAIMED, OPENED, FINISHED]) // 8] = time.monotonic_ns()
        self._members: list[int] = []

    def try_run(self, post: int, threads: int) -> bool:
        """Run a job, unless another caller has the pool: the cores are then busy as it is."""
        if not self._in_use.acquire(False):
            return False
        try:
            while len(self._members) < threads:
                self._add_member()
            self._work(self._members[0], post)
        finally:
            self._in_use.release()
        return True

    def _add_member(self) -> None:
        number = len(self._members)
        acquire, release = (
            _python_api("PyThread_acquire_lock"),
            _python_api("PyThread_release_lock"),
        )
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_python_api("PyThread_allocate_lock"))()
        KernelFunction(acquire)(lock, 1)  # a sleeper waits for someone to release it
        self._board[LOCKS:].view(np.int64)[number] = lock
        member = self._store.records(
            Member(self._board.ctypes.data, number, acquire, release, _yield_function())
        )
        self._members.append(member)
        if number:
            threading.Thread(target=self._serve, args=[member], name="bnn", daemon=True).start()

    def _serve(self, member: int) -> None:
        self._work(member, self._nothing)


thread_pool = cache(ThreadPool)
