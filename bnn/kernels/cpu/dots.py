"""A Dot's pass: its weights, laid out for the chosen arithmetic, and its tables."""

from dataclasses import dataclass

import numpy as np

from bnn.kernels.alignment import CACHE_LINE
from bnn.kernels.cpu.arguments import PLANE_BYTES, SINGLES, DotArguments
from bnn.kernels.cpu.arithmetic import Arithmetic, Problem, fastest
from bnn.kernels.cpu.passes import BLOCK_VALUES, MAX_BLOCK_PIXELS, DotPlan, PassPlan, grid, wrapped
from bnn.kernels.cpu.records import LANES
from bnn.kernels.cpu.selection import plan_selection
from bnn.kernels.cpu.targets import Target
from bnn.kernels.cpu.weights import TiledWeights, has_three_signs, tiled_weights
from bnn.kernels.launch import Tensor
from bnn.kernels.layout import Layout
from bnn.kernels.operands import borders, window_walk
from bnn.operations import Dot
from bnn.packing import pad_axis, round_up

_BLOCK_CHANNELS, _BLOCK_WINDOWS = 128, 1024
_COPIED_BYTES = 16 << 10  # of the source for a block, so that its copy stays in the L1 cache


@dataclass(frozen=True, eq=False)
class _Windows:
    """Where each output pixel's windows lie, in bytes. A pooled pixel has several."""

    rows: np.ndarray  # the windows down the image, as [pools, members]
    columns: np.ndarray
    places: np.ndarray  # of each pixel's first window
    members: np.ndarray  # from there to each of its windows
    bands: np.ndarray  # from there to the start and the stop of each row that they cover
    most_copied: int  # how many consecutive pixels always have room for their words in a plane

    @staticmethod
    def of(dot: Dot, source: Layout) -> "_Windows":
        walk = window_walk(dot, source)
        rows, columns = (
            np.arange(count // size * size).reshape(-1, size)
            for count, size in zip(dot.window.positions(source.shape), dot.pool, strict=True)
        )
        down, across = 4 * walk.down * rows, 4 * walk.across * columns
        tops = np.unique(grid(down[0], 4 * walk.row_step * np.arange(walk.rows)))
        width = across[0, -1] + 4 * ((walk.columns - 1) * walk.column_step + walk.depth)
        places = 4 * walk.start + grid(down[:, 0], across[:, 0])
        bands = np.c_[tops, tops + width]
        room = PLANE_BYTES - CACHE_LINE - bands[-1, 1]
        stops = np.searchsorted(wrapped(places, source.image_bytes), places + room)
        most_copied = int((stops - np.arange(len(stops))).min())
        return _Windows(rows, columns, places, grid(down[0], across[0]), bands, most_copied)


def plan_dot(dot: Dot, source: Tensor, target: Target, few_pixels: bool) -> DotPlan:
    """`few_pixels` says that the pass will seldom have more than one pixel to work on."""
    layout, walk = source.layout, window_walk(dot, source.layout)
    windows = _Windows.of(dot, layout)
    problem = Problem(
        _operand_kind(dot, layout),
        len(dot.weights),
        walk.words // dot.groups,
        walk.run,
        grouped=dot.groups > 1,
        few_pixels=few_pixels,
        most_copied=windows.most_copied,
        three_signs=has_three_signs(dot, layout),
    )
    arithmetic = fastest(target, problem)
    cost = len(windows.members) * problem.cost(arithmetic)
    selected = plan_selection(dot, source, target, cost)
    return selected or _plan_tiles(dot, source, windows, arithmetic, cost)


def _plan_tiles(
    dot: Dot, source: Tensor, windows: _Windows, arithmetic: Arithmetic, cost: float
) -> DotPlan:
    layout = source.layout
    weights = tiled_weights(dot, layout, arithmetic)
    words, block = weights.offsets.shape[1], _block(dot, layout, windows, arithmetic)
    biases, classes, spans = _border_tables(dot, layout, arithmetic, weights, windows, block[0])
    has_borders = len(biases) > 1 or bool((spans != (0, words)).any())
    reader = PassPlan(
        ("dot.dot", arithmetic.name, arithmetic.rows, arithmetic.lanes, has_borders),
        DotArguments(
            weights=weights.packed,
            weight_bytes=weights.packed[0].nbytes,
            words=words,
            offsets=weights.growth * weights.offsets,
            members=len(windows.members),
            member_offsets=weights.growth * windows.members,
            member_stride=classes.shape[1],
            biases=biases,
            bias_offsets=classes * biases[0].nbytes if has_borders else 0,
            spans=spans if has_borders else 0,
            words_at_once=_words_at_once(dot, layout),
            tables=weights.tables,
            bands=windows.bands,
            band_count=len(windows.bands),
            has_singles=window_walk(dot, layout).run % 2,
        ),
        source.buffer,
        windows.places,
    )
    scratch = 2 * SINGLES * arithmetic.reads_copy
    return DotPlan(arithmetic.name, reader, arithmetic.rows, arithmetic.lanes, cost, block, scratch)


def _block(dot: Dot, source: Layout, windows: _Windows, arithmetic: Arithmetic) -> tuple[int, int]:
    """A block's pixels, in whole tiles, and its channels."""
    channels = min(round_up(len(dot.weights), max(LANES, arithmetic.lanes)), _BLOCK_CHANNELS)
    pixels = min(_BLOCK_WINDOWS // len(windows.members), BLOCK_VALUES // channels, MAX_BLOCK_PIXELS)
    if arithmetic.reads_copy:
        cached = _COPIED_BYTES * len(windows.places) // source.image_bytes
        pixels = min(pixels, cached, windows.most_copied)
    return max(1, pixels // arithmetic.rows) * arithmetic.rows, channels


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
    windows: _Windows,
    reach: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of biases; and for each [member, pixel], which row it takes, and its span."""
    border, words = borders(dot, source), weights.offsets.shape[1]
    rows, columns = windows.rows, windows.columns
    spans = np.tile([0, words], (len(border.rows), 1))
    row_words = words // dot.window.size[0]
    # A tile's windows share one span, so they must lie in one row of the image.
    if source.element == "bit" and len(columns) % arithmetic.rows == 0 and dot.groups == 1:
        spans = row_words * _taps_inside(dot, source)
    # No span is empty, even where a window sees only padding.
    starts = np.minimum(spans[:, 0], words - 1)
    spans = np.c_[starts, np.maximum(starts + 1, spans[:, 1])]
    kinds, row_classes = np.unique(np.c_[border.rows, spans], axis=0, return_inverse=True)
    biases = pad_axis(border.bias, -1, arithmetic.lanes)[kinds[:, 0]]
    if weights.shortfalls is not None:
        owed = [weights.shortfalls[:, slice(*span)].sum(axis=1, dtype=int) for _, *span in kinds]
        biases += np.stack(owed)[:, None]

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
