"""A pass as Python describes it, and the tables that tell it where pixels lie."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnn.kernels.cpu.arguments import NoArguments
from bnn.kernels.cpu.records import LANES
from bnn.kernels.launch import Buffer
from bnn.kernels.layout import ELEMENT_BITS, Layout
from bnn.kernels.operands import Walk
from bnn.packing import ceil_div, pad_axis, round_up

# No block has more pixels. Tables with an entry for each pixel run this far into the next images.
MAX_BLOCK_PIXELS = 96
BLOCK_VALUES = 3072  # 12 KiB, which leaves most of the L1 cache to weights
PASS_COST = 1.0  # nanoseconds for a row of lanes


@dataclass(frozen=True, eq=False)
class PassPlan:
    """`kernel` is a name in `jit`, then its constants. Arrays in `arguments` become addresses."""

    kernel: tuple[Any, ...]
    arguments: tuple[Any, ...] = field(default_factory=NoArguments)
    buffer: Buffer | None = None
    places: np.ndarray | None = None  # for each pixel of one image, its distance in bytes


@dataclass(frozen=True, eq=False)
class RoutinePlan:
    """A launch's passes, and the blocks that cut its output of `positions` pixels an image."""

    name: str
    passes: list[PassPlan]
    positions: int
    channels: int
    block_pixels: int
    block_channels: int
    cost: float  # roughly, in nanoseconds for each image
    channel_unit: int = LANES  # threads split the channels at multiples of this
    pixel_unit: int = 1
    scratch_bytes: int = 0


@dataclass(frozen=True, eq=False)
class DotPlan:
    """The pass that computes a Dot, and what it asks of the blocks."""

    name: str
    reader: PassPlan
    rows: int
    lanes: int
    cost: float  # nanoseconds for each output pixel
    block_shape: tuple[int, int]  # pixels and channels
    scratch_bytes: int


def plain_routine(
    name: str, passes: list[PassPlan], channels: int, pixel_cost: float = 0
) -> RoutinePlan:
    assert passes[0].places is not None
    positions = len(passes[0].places)
    width = min(round_up(channels, LANES), BLOCK_VALUES // 4)
    cost = positions * (pixel_cost + PASS_COST * len(passes) * ceil_div(channels, LANES))
    pixels = min(MAX_BLOCK_PIXELS, BLOCK_VALUES // width)
    return RoutinePlan(name, passes, positions, channels, pixels, width, cost)


def in_bytes(layout: Layout, elements: Any) -> Any:
    return elements * ELEMENT_BITS[layout.element] // 8


def grid(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Every row's number plus every column's, in the order of an image's pixels."""
    return np.add.outer(rows, columns).ravel().astype(np.int64)


def word_offsets(walk: Walk, depth: int) -> np.ndarray:
    """Bytes from a window's start to the first `depth` words of each tap."""
    taps = grid(walk.row_step * np.arange(walk.rows), walk.column_step * np.arange(walk.columns))
    return 4 * grid(taps, np.arange(depth))


def pixel_places(layout: Layout) -> np.ndarray:
    _, row, pixel, _ = layout.strides
    height, width, _ = layout.shape
    return in_bytes(layout, layout.origin + grid(row * np.arange(height), pixel * np.arange(width)))


def wrapped(table: np.ndarray, image_bytes: int = 0, reach: int = MAX_BLOCK_PIXELS) -> np.ndarray:
    """A table for one image's pixels, continued into the next images as far as a block reaches."""
    images, positions = np.divmod(np.arange(len(table) + reach), len(table))
    return (table[positions].T + images * image_bytes).T.astype(np.int64)


def channel_row(numbers: np.ndarray, dtype: str = "float32") -> np.ndarray:
    """Numbers for each channel along the last axis, filled up to whole rows of lanes."""
    return pad_axis(numbers.astype(dtype), -1, LANES)
