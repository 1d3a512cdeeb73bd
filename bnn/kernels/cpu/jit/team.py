"""How the pool's threads share a job, one phase of tasks after another.

A thread first claims one of the open tasks, and only then looks at which. It claims only what can
start at once, so a thread that is late, or has lost its core, holds up nobody; and it reads a
job's memory only while it holds a claim, which keeps the job from ending.
"""

from bnn.kernels.alignment import CACHE_LINE
from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.primitives import atomic, atomic_load, call, entry, pause, record
from bnn.kernels.cpu.records import (
    ASLEEP,
    IN_USE,
    JOB,
    LOCKS,
    OPEN,
    PHASE,
    STAMP,
    THREADS,
    UNFINISHED,
    Job,
    Member,
    Phase,
    Post,
    Seat,
    Task,
)
from bnn.kernels.cpu.targets import Target

SPINS = 4096  # about 0.1 ms: longer than the gap between two calls in a loop
YIELD_BETWEEN_JOBS, YIELD_IN_A_JOB = 64, 1024  # spins; powers of two
PHASE_BYTES = 8 * len(Phase._fields)


@inline
def _wake(me: Member, number: int) -> bool:
    flag = me.board + ASLEEP + 8 * number
    woken = atomic_load(flag) != 0 and atomic("xchg", flag, 0) != 0
    if woken:
        call(me.release, entry(me.board + LOCKS, number))
    return woken


@inline
def _open(board: int, phase: int) -> None:
    count = record(Phase, phase, 0).task_count
    atomic("xchg", board + PHASE, phase)
    atomic("xchg", board + UNFINISHED, count)
    atomic("add", board + OPEN, count)


@inline
def _take(phase: Phase, stamp: int, index: int) -> int:
    """Mark the first free task from `index` on as taken. A claim means that one is left."""
    while True:
        mark = phase.marks + CACHE_LINE * index
        if atomic_load(mark) != stamp and atomic("xchg", mark, stamp) != stamp:
            return index
        index = index + 1 if index + 1 < phase.task_count else 0


@inline
def _run_claimed(me: Member, threads: int, still_open: int) -> None:
    job, current = record(Job, atomic_load(me.board + JOB), 0), atomic_load(me.board + PHASE)
    phase = record(Phase, current, 0)
    # Each thread wakes two more at most, so that none spends long on it.
    wanted = min(2, still_open)
    for number in range(threads):
        if wanted > 0:
            wanted -= _wake(me, number)
    # A thread looks first in its own part, whose data its cache may hold from the phase before.
    index = _take(phase, atomic_load(me.board + STAMP), me.number * phase.task_count // threads)
    call(job.run_task, record(Task, phase.tasks, index), record(Seat, job.seats, me.number))
    if atomic("add", me.board + UNFINISHED, -1) == 1:
        if current == job.last_phase:
            atomic("xchg", me.board + PHASE, 0)
            _wake(me, 0)
        else:
            _open(me.board, current + PHASE_BYTES)


@inline
def _claim_and_run(me: Member) -> None:
    # Subtracting first and giving back on failure never retries, however many threads race.
    still_open = atomic("add", me.board + OPEN, -1) - 1
    threads = atomic_load(me.board + THREADS)
    if still_open >= 0 and me.number < threads:
        _run_claimed(me, threads, still_open)
    elif atomic("add", me.board + OPEN, 1) >= 0:
        _wake(me, 0)  # this claim hid a task, and the others may have gone to sleep meanwhile


def work(target: Target) -> Kernel:
    """The caller posts a job and works until it is done. The others never return."""

    def kernel(me: Member, post: Post) -> None:
        board = me.board
        if me.number == 0:
            if atomic("xchg", board + IN_USE, 1):
                return
            atomic("xchg", post.address, 0)
            atomic("xchg", board + JOB, post.job)
            atomic("xchg", board + THREADS, post.threads)
            atomic("add", board + STAMP, 1)
            _open(board, record(Job, post.job, 0).first_phase)
        flag, idle = board + ASLEEP + 8 * me.number, 0
        while True:
            wanted = atomic_load(board + OPEN) > 0 and me.number < atomic_load(board + THREADS)
            over = me.number == 0 and atomic_load(board + PHASE) == 0
            if idle > SPINS:
                # The flag went up before that last look, so no wake-up can be lost.
                if not ((wanted or over) and atomic("xchg", flag, 0)):
                    call(me.acquire, entry(board + LOCKS, me.number), 1)
                idle = 0
            elif over:
                atomic("xchg", board + IN_USE, 0)
                return
            elif wanted:
                _claim_and_run(me)
                idle = 0
            else:
                pause()
                idle += 1
                # An idle worker is best taken off its core now, and not later in mid-task.
                patience = YIELD_IN_A_JOB if atomic_load(board + PHASE) else YIELD_BETWEEN_JOBS
                if me.number and idle & patience - 1 == 0:
                    call(me.give_way)
                if idle > SPINS:
                    atomic("xchg", flag, 1)

    return kernel
