"""How the pool's threads share a job.

Tasks are numbered on from one job to the next. The board counts those that have been opened,
claimed and finished. A thread claims only a task that can start at once, so one that is late, or
has lost its core, holds up nobody; and it reads a job's memory only while it holds a claim.
"""

from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.primitives import (
    atomic,
    atomic_load,
    call,
    compare_and_swap,
    entry,
    pause,
    record,
)
from bnn.kernels.cpu.records import (
    ASLEEP,
    CLAIMED,
    FINISHED,
    JOB,
    JOB_START,
    JOB_THREADS,
    LOCKS,
    OPENED,
    Job,
    Member,
    Phase,
    Post,
    Seat,
    Task,
)
from bnn.kernels.cpu.targets import Target

# About 0.1 ms: longer than the gap between two calls in a loop.
SPINS = 4000
SPINS_BETWEEN_YIELDS = 64
NEVER = 1 << 62


@inline
def _wake(me: Member, number: int) -> bool:
    flag = me.board + ASLEEP + 8 * number
    woken = atomic_load(flag) != 0 and compare_and_swap(flag, 1, 0)
    if woken:
        call(me.release, entry(me.board + LOCKS, number))
    return woken


@inline
def _take(job: Job, stamp: int, first: int, count: int, index: int) -> int:
    """Mark a phase's first free task from `index` on as taken. A claim means that one is left."""
    while True:
        mark = job.marks + 8 * (first + index)
        if atomic_load(mark) != stamp and atomic("xchg", mark, stamp) != stamp:
            return first + index
        index = index + 1 if index + 1 < count else 0


@inline
def _run_claimed(me: Member, ticket: int) -> None:
    job = record(Job, atomic_load(me.board + JOB), 0)
    start, threads = atomic_load(me.board + JOB_START), atomic_load(me.board + JOB_THREADS)
    phase = record(Phase, job.phases, ticket - start)
    # Each thread wakes two more at most, so that none spends long on it.
    wanted = min(2, start + phase.stop - ticket - 1)
    for number in range(threads):
        if wanted > 0:
            wanted -= _wake(me, number)
    # A thread looks first in its own part, whose data its cache may hold from the phase before.
    count = phase.stop - phase.start
    index = _take(job, start, phase.start, count, me.number * count // threads)
    call(job.run_task, record(Task, job.tasks, index), record(Seat, job.seats, me.number))
    finished = atomic("add", me.board + FINISHED, 1) + 1 - start
    if finished == job.task_count:
        _wake(me, 0)
    elif finished == phase.stop:
        atomic("xchg", me.board + OPENED, start + phase.next_stop)


def work(target: Target) -> Kernel:
    """The caller posts a job and works until it is done. The others never return."""

    def kernel(me: Member, post: Post) -> None:
        board, stop = me.board, NEVER
        if me.number == 0:
            job, start = record(Job, post.job, 0), atomic_load(board + FINISHED)
            stop = start + job.task_count
            atomic("xchg", board + JOB, post.job)
            atomic("xchg", board + JOB_START, start)
            atomic("xchg", board + JOB_THREADS, post.threads)
            atomic("xchg", board + OPENED, start + record(Phase, job.phases, 0).stop)
        flag, idle = board + ASLEEP + 8 * me.number, 0
        while True:
            ticket = atomic_load(board + CLAIMED)
            wanted = ticket < atomic_load(board + OPENED)
            wanted = wanted and me.number < atomic_load(board + JOB_THREADS)
            over = me.number == 0 and atomic_load(board + FINISHED) == stop
            if idle > SPINS:
                # The flag went up before that last look, so no wake-up can be lost.
                if not ((wanted or over) and compare_and_swap(flag, 1, 0)):
                    call(me.acquire, entry(board + LOCKS, me.number), 1)
                idle = 0
            elif over:
                return
            elif not wanted:
                pause()
                idle += 1
                # An idle worker is best taken off its core now, and not later in mid-task.
                if me.number and idle % SPINS_BETWEEN_YIELDS == 0:
                    call(me.give_way)
                if idle > SPINS:
                    atomic("xchg", flag, 1)
            elif compare_and_swap(board + CLAIMED, ticket, ticket + 1):
                _run_claimed(me, ticket)
                idle = 0

    return kernel
