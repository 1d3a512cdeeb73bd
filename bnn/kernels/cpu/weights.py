"""A Dot's weights in the order that its microkernel reads them, with where their inputs lie."""

from dataclasses import dataclass

import numpy as np

from bnn.kernels.cpu.arguments import PIXEL_MIDDLE, SINGLES, TABLE_GROWTH
from bnn.kernels.cpu.arithmetic import Arithmetic
from bnn.kernels.cpu.passes import grid
from bnn.kernels.layout import Layout
from bnn.kernels.operands import Walk, own_slot_weights, pack_weights, slot_weights, window_walk
from bnn.operations import Dot
from bnn.packing import ceil_div, pad_axis


@dataclass(frozen=True, eq=False)
class TiledWeights:
    """Each tile has `lanes` output channels, and walks over the words that they read."""

    offsets: np.ndarray  # [tiles, words]: bytes from the window's start
    packed: np.ndarray  # [tiles, words, ..., lanes]
    # [tiles * lanes, words]: how far below zero the microkernel comes for a word of zeros
    shortfalls: np.ndarray | None = None
    tables: np.ndarray | int = 0  # whatever constants the microkernel needs besides
    growth: int = 1  # how many times larger than the source is the copy that it reads


def word_offsets(walk: Walk, depth: int) -> np.ndarray:
    """Bytes from a window's start to the first `depth` words of each tap."""
    taps = grid(walk.row_step * np.arange(walk.rows), walk.column_step * np.arange(walk.columns))
    return 4 * grid(taps, np.arange(depth))


def tiled_weights(dot: Dot, source: Layout, arithmetic: Arithmetic) -> TiledWeights:
    walk, lanes = window_walk(dot, source), arithmetic.lanes
    if arithmetic.name == "float depthwise":
        offsets = np.add.outer(4 * np.arange(0, dot.groups, lanes), word_offsets(walk, 1))
        weights = dot.weights.reshape(len(offsets), lanes, -1).astype(np.float32)
        return TiledWeights(offsets, weights.swapaxes(1, 2))

    slots, first_words = own_slot_weights(dot, source, lanes)
    count = slots.shape[1]

    def tiled(weights: np.ndarray) -> np.ndarray:
        return pad_axis(pack_weights(weights, source), 0, lanes).reshape(-1, lanes, count)

    words = tiled(slots)
    taps = walk.rows * walk.columns
    offsets = np.add.outer(4 * first_words[::lanes], word_offsets(walk, count // taps))
    planes = [words, tiled(slots != 0)] if arithmetic.name.startswith("masked") else [words]
    if arithmetic.name == "nibble tables":
        return _in_nibbles(offsets[0], words, source)
    if arithmetic.name == "pixel tables":
        return _as_table_entries(offsets, words)
    if arithmetic.name == "pair counts":
        return _in_pairs(offsets[0], words, walk.run)
    shortfalls = _twice_the_ones(words) if source.element == "bit" else None
    return TiledWeights(offsets, np.stack(planes).transpose(1, 3, 0, 2), shortfalls)


def _twice_the_ones(words: np.ndarray) -> np.ndarray:
    """An microkernel on bits takes two off for each that differs: in zeros, each weight of +1."""
    return 2 * np.bitwise_count(words).reshape(-1, words[0, 0].size)


def _in_pairs(offsets: np.ndarray, words: np.ndarray, run: int) -> TiledWeights:
    """Two words become the first and their XOR. The last of an odd `run` is paired with zero."""
    tiles, lanes, _ = words.shape
    starts = offsets.reshape(-1, run)[:, ::2].copy()
    starts[:, -1] += SINGLES * (run % 2)
    pairs = pad_axis(words.reshape(tiles, lanes, -1, run), 3, 2).reshape(tiles, lanes, -1, 2)
    first, parity = pairs[..., 0], pairs[..., 0] ^ pairs[..., 1]
    shortfalls = 2 * _twice_the_ones(first | parity)
    packed = np.stack([first, parity]).transpose(1, 3, 0, 2)
    return TiledWeights(np.tile(starts.ravel(), (tiles, 1)), packed, shortfalls)


def _in_nibbles(offsets: np.ndarray, words: np.ndarray, source: Layout) -> TiledWeights:
    """A word becomes those of its bytes that hold channels, and a byte of weights two indices."""
    pixels = np.arange(0, 4 * len(offsets), 4 * source.pixel_words)
    used = grid(pixels, np.arange(ceil_div(source.shape[2], 8)))
    octets = words.view(np.uint8)[:, :, used]
    places = np.tile(grid(offsets, np.arange(4))[used], (len(words), 1))
    indices = np.stack([octets & 15, octets >> 4]).transpose(1, 3, 0, 2)
    return TiledWeights(places, indices, _twice_the_ones(octets), _nibble_tables())


def _nibble_tables() -> np.ndarray:
    """For each byte, in how many bits its low and its high nibble differ from each of 16 others."""
    numbers = np.arange(16, dtype=np.uint8)
    counts = np.bitwise_count(numbers[:, None] ^ numbers)
    high, low = np.divmod(np.arange(256), 16)
    return np.stack([counts[low], counts[high]], axis=1)


def has_three_signs(dot: Dot, source: Layout) -> bool:
    if source.element != "uint8" or source.slots != 4 or dot.groups > 1:
        return False
    return bool((np.abs(slot_weights(dot, source)) == (1, 1, 1, 0)).all())


def _as_table_entries(offsets: np.ndarray, words: np.ndarray) -> TiledWeights:
    """A word of three signs becomes the two bytes of a table that hold the sum under them."""
    weights = words[..., None].view(np.int8)
    entries = (weights > 0) @ (1, 2, 4, 0)
    indices = (2 * entries[..., None] + (0, 1)).astype(np.uint8).swapaxes(1, 2)
    # For four tables at once: the signs of each entry's first two bytes, of its other two, and
    # what those make of pixels at the middle.
    signs = np.where(np.arange(32)[:, None] & (1, 2, 4), 1, -1)
    halves = pad_axis(signs, 1, 4).astype(np.int8).view(np.int16).T
    tables = np.vstack([halves, PIXEL_MIDDLE * signs.sum(axis=1)]).astype(np.int16)
    shortfalls = PIXEL_MIDDLE * np.concatenate(weights.sum(axis=3))
    return TiledWeights(offsets, indices, shortfalls, tables, TABLE_GROWTH)
