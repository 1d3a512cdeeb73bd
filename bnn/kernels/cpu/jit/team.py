"""How the pool's threads share a job, one phase of tasks after another.

A thread claims a task by counting OPEN down, and only then searches for a free one. Only tasks that
can start at once are open, so a thread that is late, or has lost its core, holds up nobody. A job
cannot end while a claim is held, and only then does a thread read the job's memory.
"""

from bnn.kernels.cpu import records
from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.primitives import atomic, atomic_load, call, entry, pause, record
from bnn.kernels.cpu.records import CACHE_LINE, Job, Phase, PoolThread, Request, Task, ThreadMemory
from bnn.kernels.cpu.targets import Target

SPINS = 4096  # about 0.1 ms: longer than the gap between two calls in a loop
YIELD_BETWEEN_JOBS, YIELD_IN_A_JOB = 64, 1024  # spins; powers of two
PHASE_BYTES = records.record_bytes(Phase)


@inline
def _wake(me: PoolThread, number: int) -> bool:
    flag = me.board + records.ASLEEP + 8 * number
    woken = atomic_load(flag) != 0 and atomic("xchg", flag, 0) != 0
    if woken:
        call(me.release, entry(me.board + records.LOCKS, number))
    return woken


@inline
def _open(board: int, phase: int) -> None:
    count = record(Phase, phase, 0).task_count
    atomic("xchg", board + records.PHASE, phase)
    atomic("xchg", board + records.UNFINISHED, count)
    atomic("add", board + records.OPEN, count)


@inline
def _take(phase: Phase, stamp: int, index: int) -> int:
    """Mark the first free task from `index` on as taken. A claim means that one is left."""
    while True:
        mark = phase.marks + CACHE_LINE * index
        if atomic_load(mark) != stamp and atomic("xchg", mark, stamp) != stamp:
            return index
        index = index + 1 if index + 1 < phase.task_count else 0


@inline
def _run_claimed(me: PoolThread, threads: int, still_open: int) -> None:
    current = atomic_load(me.board + records.PHASE)
    job, phase = record(Job, atomic_load(me.board + records.JOB), 0), record(Phase, current, 0)
    # Each thread wakes two more at most, so that none spends long on it.
    wanted = min(2, still_open)
    for number in range(threads):
        if wanted > 0:
            wanted -= _wake(me, number)
    # Each thread starts its search at its own share, whose data it may still have in cache.
    start = me.number * phase.task_count // threads
    index = _take(phase, atomic_load(me.board + records.STAMP), start)
    memory = record(ThreadMemory, job.memories, me.number)
    call(job.run_task, record(Task, phase.tasks, index), memory)
    if atomic("add", me.board + records.UNFINISHED, -1) == 1:
        if current == job.last_phase:
            atomic("xchg", me.board + records.PHASE, 0)
            _wake(me, 0)
        else:
            _open(me.board, current + PHASE_BYTES)


@inline
def _claim_and_run(me: PoolThread) -> None:
    # Unlike compare-and-swap, subtracting and undoing a failure needs no retry when threads race.
    still_open = atomic("add", me.board + records.OPEN, -1) - 1
    threads = atomic_load(me.board + records.THREADS)
    if still_open >= 0 and me.number < threads:
        _run_claimed(me, threads, still_open)
    elif atomic("add", me.board + records.OPEN, 1) >= 0:
        _wake(me, 0)  # OPEN was briefly too low, so the others may have slept with a task left


def work(target: Target) -> Kernel:
    """Thread 0, the caller, starts the job and returns when it is done. Workers never return."""

    def kernel(me: PoolThread, request: Request) -> None:
        board = me.board
        if me.number == 0:
            if atomic("xchg", board + records.IN_USE, 1):
                return
            atomic("xchg", request.address, 0)
            atomic("xchg", board + records.JOB, request.job)
            atomic("xchg", board + records.THREADS, request.threads)
            atomic("add", board + records.STAMP, 1)
            _open(board, record(Job, request.job, 0).first_phase)
        flag, idle = board + records.ASLEEP + 8 * me.number, 0
        while True:
            is_open = atomic_load(board + records.OPEN) > 0
            wanted = is_open and me.number < atomic_load(board + records.THREADS)
            over = me.number == 0 and atomic_load(board + records.PHASE) == 0
            if idle > SPINS:
                # ASLEEP was set before the checks above, so no wake-up can be lost.
                if not ((wanted or over) and atomic("xchg", flag, 0)):
                    call(me.acquire, entry(board + records.LOCKS, me.number), 1)
                idle = 0
            elif over:
                atomic("xchg", board + records.IN_USE, 0)
                return
            elif wanted:
                _claim_and_run(me)
                idle = 0
            else:
                pause()
                idle += 1
                # Yield while idle, so that the system is less likely to preempt a task.
                in_a_job = atomic_load(board + records.PHASE)
                patience = YIELD_IN_A_JOB if in_a_job else YIELD_BETWEEN_JOBS
                if me.number and idle & patience - 1 == 0:
                    call(me.yield_core)
                if idle > SPINS:
                    atomic("xchg", flag, 1)

    return kernel
