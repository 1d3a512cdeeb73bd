"""Choosing a Dot's arithmetic, and laying out its weights for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bnn.kernels.cpu.passes import PassPlan, grid, wrapped
from bnn.kernels.cpu.records import LANES, DotArguments
from bnn.kernels.cpu.targets import Target
from bnn.kernels.layout import Layout
from bnn.kernels.operands import Walk, borders, pack_weights, slot_weights, window_walk
from bnn.kernels.steps import Dot, Tensor
from bnn.packing import pad_axis, round_up


@dataclass(frozen=True)
class Arithmetic:
    """An inner step of `jit.dot`, and the tiles (rows, lanes) that suit it, widest first."""

    name: str
    tiles: tuple[tuple[int, int], ...]
    speed: float  # roughly, pairs of a word and an output channel in a nanosecond


_ARITHMETIC = {
    "avx512": {
        "bit": Arithmetic("parity", ((4, 32),), 64),
        "masked": Arithmetic("masked", ((4, 32),), 48),
        "uint8": Arithmetic("vnni", ((4, 64), (8, 32)), 80),
        "int32": Arithmetic("int32", ((4, 32),), 40),
        "float32": Arithmetic("float", ((6, 64), (8, 32)), 80),
        "depthwise": Arithmetic("float depthwise", ((4, 32),), 40),
    },
    "avx2": {
        "bit": Arithmetic("nibbles", ((4, 64), (4, 32)), 16),
        "masked": Arithmetic("masked", ((2, 16),), 8),
        "uint8": Arithmetic("byte pairs", ((4, 16),), 32),
        "int32": Arithmetic("int32", ((4, 16),), 16),
        "float32": Arithmetic("float", ((6, 16),), 40),
        "depthwise": Arithmetic("float depthwise", ((4, 16),), 20),
    },
    "portable": {
        "bit": Arithmetic("popcount", ((2, 16),), 6),
        "masked": Arithmetic("masked", ((2, 16),), 5),
        "uint8": Arithmetic("bytes", ((2, 16),), 8),
        "int32": Arithmetic("int32", ((2, 16),), 6),
        "float32": Arithmetic("float", ((3, 16),), 16),
        "depthwise": Arithmetic("float depthwise", ((2, 16),), 10),
    },
}


@dataclass(frozen=True, eq=False)
class DotPlan:
    """The pass that computes a Dot, and what it asks of the blocks."""

    name: str
    reader: PassPlan
    rows: int
    lanes: int
    cost: float  # nanoseconds for each output pixel
    scratch_bytes: int = 0


def plan_dot(dot: Dot, source: Tensor, target: Target, few_pixels: bool) -> DotPlan:
    layout, outputs = source.layout, len(dot.weights)
    walk = window_walk(dot, layout)
    kind = _operand_kind(dot, layout)
    arithmetic = _ARITHMETIC[target.name][kind]
    fitting = (tile for tile in arithmetic.tiles if round_up(outputs, LANES) % tile[1] == 0)
    rows, lanes = next(fitting)
    rows = 1 if few_pixels else rows
    if kind == "depthwise":
        offsets, weights = _depthwise_weights(dot, walk, lanes)
    else:
        offsets, weights = _used_weights(dot, layout, walk, lanes)
    packed = _packed(weights, layout, arithmetic.name)

    border = borders(dot, layout)
    bias = pad_axis(border.bias, -1, lanes)
    if layout.element == "bit":
        # The bits that differ from the weights number (weights of +1) - dot(stored, weights).
        bias = bias + 2 * (weights > 0).sum(axis=(2, 3)).ravel()
    bias = bias.astype(np.float32 if layout.is_float else np.int32)

    pool_rows, pool_columns = (
        np.arange(count // size * size).reshape(-1, size)
        for count, size in zip(dot.window.positions(layout.shape), dot.pool, strict=True)
    )
    row_bytes, column_bytes = 4 * walk.down * pool_rows, 4 * walk.across * pool_columns
    classes = np.add.outer(border.rows[pool_rows] * bias.shape[1], border.columns[pool_columns])
    members = dot.pool[0] * dot.pool[1]
    arguments: Any = DotArguments
    reader = PassPlan(
        ("dot.dot", arithmetic.name, rows, lanes),
        arguments(
            weights=packed,
            weight_bytes=packed[0].nbytes,
            words=offsets.shape[1],
            offsets=4 * offsets,
            members=members,
            member_offsets=grid(row_bytes[0], column_bytes[0]),
            biases=bias,
            bias_offsets=wrapped(classes.swapaxes(1, 2).reshape(-1, members)) * bias[0, 0].nbytes,
            words_at_once=_words_at_once(dot, arithmetic.name),
            tables=_nibble_tables() if arithmetic.name == "nibbles" else 0,
        ),
        source.buffer,
        4 * walk.start + grid(row_bytes[:, 0], column_bytes[:, 0]),
    )
    cost = members * (offsets.size + 4 * len(offsets)) * lanes / arithmetic.speed
    return DotPlan(arithmetic.name, reader, rows, lanes, cost)


def _operand_kind(dot: Dot, source: Layout) -> str:
    outputs, _, _, depth = dot.weights.shape
    if dot.groups > 1 and source.element == "bit":
        aligned = depth % source.per_word == 0 and outputs // dot.groups % 64 == 0
        return "bit" if aligned else "masked"
    if dot.groups == outputs and depth == 1 and source.is_float and outputs % LANES == 0:
        return "depthwise"
    return source.element


def _word_offsets(walk: Walk, depth: int) -> np.ndarray:
    taps = grid(walk.row_step * np.arange(walk.rows), walk.column_step * np.arange(walk.columns))
    return grid(taps, np.arange(depth))


def _used_weights(dot: Dot, source: Layout, walk: Walk, lanes: int) -> tuple[Any, Any]:
    """For each `lanes` output channels, the words that they read, and those words' weights.

    They are [sets of channels, words] and [sets of channels, lanes, words, elements].
    """
    weights = pad_axis(slot_weights(dot, source), 0, lanes)
    weights = weights.reshape(-1, lanes, *weights.shape[1:])
    offsets = _word_offsets(walk, walk.depth)
    if dot.groups == 1:
        return np.tile(offsets, (len(weights), 1)), weights
    used = weights.any(axis=(1, 3))
    words = np.argsort(~used, axis=1, kind="stable")[:, : used.sum(axis=1).max()]
    return offsets[words], np.take_along_axis(weights, words[:, None, :, None], axis=2)


def _depthwise_weights(dot: Dot, walk: Walk, lanes: int) -> tuple[Any, Any]:
    offsets = np.add.outer(np.arange(0, dot.groups, lanes), _word_offsets(walk, 1))
    return offsets, dot.weights.reshape(len(offsets), lanes, -1, 1)


def _packed(weights: np.ndarray, source: Layout, arithmetic: str) -> np.ndarray:
    """Weights in the order that the kernel reads them: [sets of channels, words, ..., lanes]."""

    def words(slots: np.ndarray) -> np.ndarray:
        packed = pack_weights(slots.reshape(-1, *slots.shape[2:]), source)
        return packed.reshape(slots.shape[:3])

    if arithmetic == "masked":
        return np.stack([words(weights), words(weights != 0)], axis=-1).transpose(0, 2, 3, 1)
    if arithmetic == "nibbles":
        octets = words(weights).view(np.uint8)
        return np.stack([octets & 15, octets >> 4], axis=-1).transpose(0, 2, 3, 1)
    return words(weights).transpose(0, 2, 1)


def _words_at_once(dot: Dot, arithmetic: str) -> int:
    if arithmetic in ("byte pairs", "bytes"):
        return np.iinfo(np.int16).max // (2 * 255 * max(1, int(np.abs(dot.weights).max())))
    return 255 // (32 if arithmetic == "nibbles" else 8)


def _nibble_tables() -> np.ndarray:
    """For each byte, in how many bits its low and its high nibble differ from each of 16 others."""
    octets = np.arange(256, dtype=np.uint8)
    nibbles = np.stack([octets & 15, octets >> 4], axis=1)
    return np.unpackbits((nibbles[..., None] ^ octets[:16])[..., None], axis=-1).sum(-1, np.uint8)
