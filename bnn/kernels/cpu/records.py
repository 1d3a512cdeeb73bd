"""What Python tells the kernels. Every field is a 64-bit integer, and many are addresses."""

from typing import NamedTuple

import numpy as np

from bnn.kernels.alignment import CACHE_LINE, aligned_zeros
from bnn.packing import WORD_BITS

# Passes work through a block's channels this many at a time: one word of bits.
LANES = WORD_BITS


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


class Phase(NamedTuple):
    """Tasks that may run at once."""

    tasks: int
    task_count: int
    marks: int  # a cache line for each task, with the stamp of the last job that took it


class Seat(NamedTuple):
    """The memory that one thread has to itself."""

    arena: int
    values: int
    scratch: int


class Job(NamedTuple):
    first_phase: int
    last_phase: int
    seats: int
    run_task: int


class Post(NamedTuple):
    job: int
    threads: int


class Member(NamedTuple):
    """A thread of the pool; number 0 is the caller. The functions are C's, and need no GIL."""

    board: int
    number: int
    acquire: int
    release: int
    give_way: int


# The pool's shared board, in bytes. What idle threads watch shares one cache line.
MAX_THREADS = 256
OPEN, UNFINISHED, ASLEEP = (line * CACHE_LINE for line in (0, 2, 4))
PHASE, JOB, THREADS, STAMP = (OPEN + 8 * field for field in range(1, 5))
LOCKS = ASLEEP + 8 * MAX_THREADS
BOARD_BYTES = LOCKS + 8 * MAX_THREADS


class Operands(NamedTuple):
    """The arguments of the simpler passes: up to two arrays with a row of channels, and numbers."""

    first: int = 0
    second: int = 0
    stride: int = 0
    number: int = 0
    offset: int = 0


class SpreadArguments(NamedTuple):
    pixel_bytes: int
    row_bytes: int
    margin: int  # the words before the row's first pixel
    mask: int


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
    member_stride: int  # the pixels of the two tables below
    biases: int  # [border classes, channels]
    bias_offsets: int  # [members, pixels]: int64 bytes to each window's row of biases
    spans: int  # [members, pixels]: the Span of each window's words that are not just padding
    words_at_once: int  # how many words narrow accumulators can take without overflow
    tables: int
    # For an inner step that reads copies of the windows:
    runs: int  # Spans of bytes from the window's start, each of which fits a register
    run_count: int
    copy_bytes: int


class Span(NamedTuple):
    """A part of a window."""

    start: int
    stop: int


class TileWork(NamedTuple):
    """What a Dot's inner step needs for one tile, besides where its windows start."""

    start: int
    stop: int
    offsets: int
    weights: int
    words_at_once: int
    tables: int


class SelectionArguments(NamedTuple):
    """A sweep moves a stack of windows along a row of the image, or a gemm's from image to image.

    Its inputs are columns, each `rows` pixels high.
    """

    weights: int  # [channel groups, a window's columns, a column's bits] rows, then a row of zeros
    weight_bytes: int  # for each channel group
    channels: int  # in each group
    stack: int
    sweeps: int  # in a block
    sweep_step: int
    windows: int  # in a sweep; 0 for a gemm, which has one for each of the block's pixels
    window_columns: int
    window_rows: int
    stride_down: int
    stride_across: int
    column_step: int
    rows: int
    depth: int  # the words of a pixel
    offsets: int  # [rows, depth]: each word's int64 distance from the column's start
    outputs: int  # [sweeps of an image, windows, stack]: each window's Output
    block_pixels: int
    biases: int
    bit_numbers: int  # [256, 8] uint16: the numbers of each byte's set bits, then [32]: 0 to 31
    # Where the scratch memory's parts start.
    lists: int
    list_bytes: int
    starts: int
    counts: int


class Output(NamedTuple):
    """Where a window's sums go: to a pixel of the block, if `pooled` as a maximum with it."""

    pixel: int
    pooled: int
    bias_offset: int


def record_bytes(kind: type[tuple[int, ...]]) -> int:
    return 8 * len(kind._fields)  # type: ignore[attr-defined]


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
