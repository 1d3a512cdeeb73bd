"""A Dot's pass: its weights, laid out for the chosen arithmetic, and its tables."""

import math

import numpy as np

from bnn.kernels.alignment import CACHE_LINE
from bnn.kernels.cpu.arguments import (
    DotArguments,
)
from bnn.kernels.cpu.arithmetic import Arithmetic, fastest
from bnn.kernels.cpu.passes import BLOCK_VALUES, MAX_BLOCK_PIXELS, DotPlan, PassPlan, grid, wrapped
from bnn.kernels.cpu.records import LANES
from bnn.kernels.cpu.selection import plan_selection
from bnn.kernels.cpu.targets import Target
from bnn.kernels.cpu.weights import TiledWeights, nibble_tables, register_runs, tiled_weights
from bnn.kernels.layout import Layout
from bnn.kernels.operands import borders, window_walk
from bnn.kernels.steps import Dot, Tensor
from bnn.packing import pad_axis, round_up

_BLOCK_CHANNELS, _BLOCK_WINDOWS = 128, 1024
_COPY_CHANNELS, _COPY_BYTES = 512, 16 << 10


def plan_dot(dot: Dot, source: Tensor, target: Target, few_pixels: bool) -> DotPlan:
    """`few_pixels` says that the pass will seldom have more than one pixel to work on."""
    layout, outputs = source.layout, len(dot.weights)
    words, kind = window_walk(dot, layout).words // dot.groups, _operand_kind(dot, layout)
    arithmetic = fastest(target, kind, outputs, words, dot.groups > 1, few_pixels)
    cost = math.prod(dot.pool) * arithmetic.cost(outputs, words)
    return plan_selection(dot, source, target, cost) or _plan_tiles(dot, source, arithmetic, cost)


def _plan_tiles(dot: Dot, source: Tensor, arithmetic: Arithmetic, cost: float) -> DotPlan:
    layout, walk = source.layout, window_walk(dot, source.layout)
    weights = tiled_weights(dot, layout, arithmetic)

    # For each axis, the windows of each pool: [pools, members].
    rows, columns = (
        np.arange(count // size * size).reshape(-1, size)
        for count, size in zip(dot.window.positions(layout.shape), dot.pool, strict=True)
    )
    words, members = round_up(weights.offsets.shape[1], arithmetic.word_unit), math.prod(dot.pool)
    runs = register_runs(weights.offsets[0]) if arithmetic.copy_cost else np.empty(0)
    copy_bytes = 4 * words + CACHE_LINE if arithmetic.copy_cost else 0
    block = _block(dot, arithmetic, copy_bytes)
    biases, classes, spans = _border_tables(
        dot, layout, arithmetic, weights, rows, columns, block[0]
    )
    has_borders = len(biases) > 1 or bool((spans != (0, words)).any())
    row_bytes, column_bytes = 4 * walk.down * rows, 4 * walk.across * columns
    reader = PassPlan(
        ("dot.dot", arithmetic.name, arithmetic.rows, arithmetic.lanes, has_borders),
        DotArguments(
            weights=weights.packed,
            weight_bytes=weights.packed[0].nbytes,
            words=words,
            offsets=weights.offsets,
            members=members,
            member_offsets=grid(row_bytes[0], column_bytes[0]),
            member_stride=classes.shape[1],
            biases=biases,
            bias_offsets=classes * biases[0].nbytes if has_borders else 0,
            spans=spans if has_borders else 0,
            words_at_once=_words_at_once(dot, layout),
            tables=nibble_tables() if arithmetic.name == "nibble tables" else 0,
            runs=runs,
            run_count=len(runs),
            copy_bytes=copy_bytes,
        ),
        source.buffer,
        4 * walk.start + grid(row_bytes[:, 0], column_bytes[:, 0]),
    )
    scratch = block[0] * members * copy_bytes
    return DotPlan(arithmetic.name, reader, arithmetic.rows, arithmetic.lanes, cost, block, scratch)


def _block(dot: Dot, arithmetic: Arithmetic, copy_bytes: int) -> tuple[int, int]:
    """A block's pixels, in whole tiles, and its channels."""
    members, channels = (
        math.prod(dot.pool),
        round_up(len(dot.weights), max(LANES, arithmetic.lanes)),
    )
    if copy_bytes:
        # A copy of a window should serve many channels, and stay in the L1 cache meanwhile.
        channels = min(channels, _COPY_CHANNELS)
        pixels = min(_COPY_BYTES // (members * copy_bytes), 2 * BLOCK_VALUES // channels)
    else:
        channels = min(channels, _BLOCK_CHANNELS)
        pixels = min(_BLOCK_WINDOWS // members, BLOCK_VALUES // channels)
    return max(1, min(pixels, MAX_BLOCK_PIXELS) // arithmetic.rows) * arithmetic.rows, channels


def _operand_kind(dot: Dot, source: Layout) -> str:
    outputs, _, _, depth = dot.weights.shape
    if dot.groups > 1 and source.element == "bit":
        aligned = depth % source.per_word == 0 and outputs // dot.groups % LANES == 0
        return "bit" if aligned else "masked"
    if dot.groups == outputs and depth == 1 and source.is_float and outputs % 8 == 0:
        return "depthwise"
    return source.element


def _border_tables(
    dot: Dot,
    source: Layout,
    arithmetic: Arithmetic,
    weights: TiledWeights,
    rows: np.ndarray,
    columns: np.ndarray,
    reach: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of biases; and for each [member, pixel], which row it takes, and its span."""
    border, words = borders(dot, source), weights.offsets.shape[1]
    spans = np.tile([0, words], (len(border.rows), 1))
    row_words = words // dot.window.size[0]
    # A tile's windows share one span, so they must lie in one row of the image.
    if source.element == "bit" and len(columns) % arithmetic.rows == 0 and dot.groups == 1:
        spans = row_words * _taps_inside(dot, source)
    # No span is empty, even where a window sees only padding.
    unit = arithmetic.word_unit
    starts = np.minimum(spans[:, 0], words - 1) // unit
    spans = unit * np.c_[starts, np.maximum(starts + 1, (spans[:, 1] + unit - 1) // unit)]
    kinds, row_classes = np.unique(np.c_[border.rows, spans], axis=0, return_inverse=True)
    biases = pad_axis(border.bias, -1, arithmetic.lanes)[kinds[:, 0]]
    if source.element == "bit":
        # The bits that differ from the weights number (weights of +1) - dot(stored, weights).
        biases += 2 * np.stack([weights.count_of_zeros(*span) for _, *span in kinds])[:, None]

    def by_member(row_values: np.ndarray, column_values: np.ndarray) -> np.ndarray:
        table = np.add.outer(row_values[rows], column_values[columns]).swapaxes(1, 2)
        return wrapped(table.reshape(len(rows) * len(columns), -1), reach=reach).T

    classes = by_member(row_classes.ravel() * biases.shape[1], border.columns)
    spans = np.stack([by_member(edge, 0 * border.columns) for edge in spans.T], axis=-1)
    dtype = np.float32 if source.is_float else np.int32
    return biases.reshape(-1, biases.shape[2]).astype(dtype), classes, spans


def _taps_inside(dot: Dot, source: Layout) -> np.ndarray:
    """For each row of windows, the first row of taps that is inside the image, and the stop."""
    window = dot.window
    tops = np.arange(window.positions(source.shape)[0]) * window.stride[0] - window.padding[0]
    taps = np.add.outer(tops, np.arange(window.size[0]) * window.dilation[0])
    return np.stack([(taps < 0).sum(axis=1), (taps < source.shape[0]).sum(axis=1)], axis=1)


def _words_at_once(dot: Dot, source: Layout) -> int:
    """A byte counts 8 bits for each word; 16 bits add up two products of bytes for each."""
    if source.element != "uint8":
        return 255 // 8
    return np.iinfo(np.int16).max // (2 * 255 * max(1, int(np.abs(dot.weights).max())))
