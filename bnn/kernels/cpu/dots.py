"""A Dot's pass: its weights, laid out for the chosen arithmetic, and its tables."""

import math
from typing import Any

import numpy as np

from bnn.kernels.cpu.arithmetic import Arithmetic, fastest
from bnn.kernels.cpu.passes import DotPlan, PassPlan, grid, wrapped
from bnn.kernels.cpu.records import LANES, DotArguments
from bnn.kernels.cpu.selection import plan_selection
from bnn.kernels.cpu.targets import Target
from bnn.kernels.cpu.weights import TiledWeights, nibble_tables, tiled_weights
from bnn.kernels.layout import Layout
from bnn.kernels.operands import borders, window_walk
from bnn.kernels.steps import Dot, Tensor
from bnn.packing import pad_axis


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
    biases, classes, spans = _border_tables(dot, layout, arithmetic, weights, rows, columns)
    words, members = weights.offsets.shape[1], len(classes)
    has_borders = len(biases) > 1 or bool((spans != (0, words)).any())
    row_bytes, column_bytes = 4 * walk.down * rows, 4 * walk.across * columns
    arguments: Any = DotArguments
    reader = PassPlan(
        ("dot.dot", arithmetic.name, arithmetic.rows, arithmetic.lanes, has_borders),
        arguments(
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
            words_at_once=_words_in_16_bits(dot) if layout.element == "uint8" else 0,
            tables=nibble_tables() if arithmetic.name == "nibble tables" else 0,
        ),
        source.buffer,
        4 * walk.start + grid(row_bytes[:, 0], column_bytes[:, 0]),
    )
    return DotPlan(arithmetic.name, reader, arithmetic.rows, arithmetic.lanes, cost)


def _operand_kind(dot: Dot, source: Layout) -> str:
    outputs, _, _, depth = dot.weights.shape
    if dot.groups > 1 and source.element == "bit":
        aligned = depth % source.per_word == 0 and outputs // dot.groups % LANES == 0
        return "bit" if aligned else "masked"
    if dot.groups == outputs and depth == 1 and source.is_float and outputs % LANES == 0:
        return "depthwise"
    return source.element


def _border_tables(
    dot: Dot,
    source: Layout,
    arithmetic: Arithmetic,
    weights: TiledWeights,
    rows: np.ndarray,
    columns: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of biases; and for each [member, pixel], which row it takes, and its span."""
    border, words = borders(dot, source), weights.offsets.shape[1]
    spans = np.tile([0, words], (len(border.rows), 1))
    row_words = words // dot.window.size[0]
    # A tile's windows share one span, so they must lie in one row of the image.
    if source.element == "bit" and len(columns) % arithmetic.rows == 0 and dot.groups == 1:
        spans = row_words * _taps_inside(dot, source)
    kinds, row_classes = np.unique(np.c_[border.rows, spans], axis=0, return_inverse=True)
    biases = pad_axis(border.bias, -1, arithmetic.lanes)[kinds[:, 0]]
    if source.element == "bit":
        # The bits that differ from the weights number (weights of +1) - dot(stored, weights).
        ones = weights.ones
        biases += 2 * np.stack([ones[:, a:b].sum(axis=1, dtype=int) for _, a, b in kinds])[:, None]

    def by_member(row_values: np.ndarray, column_values: np.ndarray) -> np.ndarray:
        table = np.add.outer(row_values[rows], column_values[columns]).swapaxes(1, 2)
        return wrapped(table.reshape(len(rows) * len(columns), -1)).T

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


def _words_in_16_bits(dot: Dot) -> int:
    return np.iinfo(np.int16).max // (2 * 255 * max(1, int(np.abs(dot.weights).max())))
