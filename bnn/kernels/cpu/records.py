"""What Python tells the kernels. Every field is a 64-bit integer, and many are addresses."""

from typing import NamedTuple

import numpy as np

from bnn.packing import WORD_BITS

# Passes work through a block's channels this many at a time: one word of bits.
LANES = WORD_BITS
CACHE_LINE = 64


class Block(NamedTuple):
    """A few pixels by a few channels of a step's output, as 32-bit numbers in the L1 cache.

    Its pixels are consecutive, and may run on from one image into the next.
    """

    values: int
    row: int  # bytes from one pixel's values to the next one's
    position: int  # the first pixel's number within its image
    pixels: int
    channel: int
    channels: int
    data: int  # the first pixel's image, in the tensor that this pass reads or writes
    places: int  # for each pixel, its int64 distance in bytes from `data`
    scratch: int


class Pass(NamedTuple):
    """One kernel, which fills a block, transforms it or stores it."""

    kernel: int
    arguments: int
    boundary: int  # which of the caller's buffers holds its tensor, or -1
    arena_offset: int  # otherwise where the tensor lies in an arena, for each image of capacity
    image_bytes: int
    places: int


class Routine(NamedTuple):
    """A step: the passes that each of its blocks goes through."""

    passes: int
    pass_count: int
    positions: int
    channels: int
    block_pixels: int
    block_channels: int


class Task(NamedTuple):
    """One thread's share of some steps. It takes its images through them, `capacity` at a time."""

    routines: int
    routine_count: int
    boundary: int  # the addresses of the caller's buffers
    arena: int  # the memory of all other buffers; 0 stands for the thread's own
    arena_image: int  # which of the arena's images the task starts at
    capacity: int
    image: int
    images: int
    position: int
    position_stop: int
    channel: int
    channel_stop: int
    # A phase's tasks may run at once. These are the job's tasks up to its end, and the next one's.
    phase_stop: int = 0
    next_phase_stop: int = 0


class Seat(NamedTuple):
    """The memory that one thread has to itself."""

    arena: int
    values: int
    scratch: int


class Job(NamedTuple):
    tasks: int
    task_count: int
    seats: int
    threads: int
    run_task: int


class Member(NamedTuple):
    """A thread of the pool; number 0 is the caller. The two functions work on Python's C locks."""

    board: int
    number: int
    acquire: int
    release: int


# The pool's shared board, in bytes. What changes often has a cache line to itself.
MAX_THREADS = 256
CLAIMED, OPENED, FINISHED, JOB = (line * CACHE_LINE for line in range(4))
JOB_START, JOB_THREADS = JOB + 8, JOB + 16
ASLEEP = JOB + CACHE_LINE
LOCKS = ASLEEP + 8 * MAX_THREADS
BOARD_BYTES = LOCKS + 8 * MAX_THREADS


class Operands(NamedTuple):
    """The arguments of the simpler passes: up to two arrays with a row of channels, and numbers."""

    first: int = 0
    second: int = 0
    stride: int = 0
    number: int = 0
    offset: int = 0


class PoolArguments(NamedTuple):
    windows: int  # a PoolWindow for each pixel
    row_step: int
    column_step: int
    offset: int


class PoolWindow(NamedTuple):
    """The part of a window that lies inside the image."""

    rows: int
    columns: int
    divisor: int


class DotArguments(NamedTuple):
    """A window's sum is its bias plus what the arithmetic makes of its words and their weights."""

    weights: int  # [channel groups, words, ...]
    weight_bytes: int  # for each channel group
    words: int
    offsets: int  # [channel groups, words]: each word's int64 distance from the window's start
    members: int  # how many windows a pool has
    member_offsets: int
    biases: int  # [border classes, channels]
    bias_offsets: int  # [pixels, members]: int64 bytes to each window's row of biases
    words_at_once: int  # how many words narrow accumulators can take without overflow
    tables: int


def record_bytes(kind: type[tuple[int, ...]]) -> int:
    return 8 * len(kind._fields)  # type: ignore[attr-defined]


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


class Store:
    """Keeps arrays alive while records point at them."""

    def __init__(self) -> None:
        self._kept: list[np.ndarray] = []

    def zeros(self, size: int) -> int:
        self._kept.append(aligned_zeros(size))
        return self._kept[-1].ctypes.data

    def array(self, array: np.ndarray) -> int:
        address = self.zeros(array.nbytes)
        self._kept[-1].view(array.dtype).reshape(array.shape)[...] = array
        return address

    def records(self, *records: tuple[int, ...]) -> int:
        return self.array(np.array(records, np.int64))
