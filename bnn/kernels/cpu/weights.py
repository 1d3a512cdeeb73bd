"""A Dot's weights in the order that its inner step reads them, with where their inputs lie."""

from dataclasses import dataclass

import numpy as np

from bnn.kernels.cpu.arithmetic import Arithmetic
from bnn.kernels.cpu.passes import grid
from bnn.kernels.layout import Layout
from bnn.kernels.operands import Walk, own_slot_weights, pack_weights, window_walk
from bnn.kernels.steps import Dot
from bnn.packing import ceil_div, pad_axis


@dataclass(frozen=True, eq=False)
class TiledWeights:
    """Each tile has `lanes` output channels, and walks over the words that they read."""

    offsets: np.ndarray  # [tiles, words]: bytes from the window's start
    packed: np.ndarray  # [tiles, words, ..., lanes]
    ones: np.ndarray  # [tiles * lanes, words]: for bits, how many weights are +1
    head_starts: np.ndarray | None = None  # what the inner step overcounts if it starts at a word

    def count_of_zeros(self, start: int, stop: int) -> np.ndarray:
        """What the inner step counts for each channel in a window with no bit set."""
        count = self.ones[:, start:stop].sum(axis=1, dtype=int)
        return count if self.head_starts is None else count + self.head_starts[:, start]


def word_offsets(walk: Walk, depth: int) -> np.ndarray:
    """Bytes from a window's start to the first `depth` words of each tap."""
    taps = grid(walk.row_step * np.arange(walk.rows), walk.column_step * np.arange(walk.columns))
    return 4 * grid(taps, np.arange(depth))


def tiled_weights(dot: Dot, source: Layout, arithmetic: Arithmetic) -> TiledWeights:
    walk, lanes = window_walk(dot, source), arithmetic.lanes
    if arithmetic.name == "float depthwise":
        offsets = np.add.outer(4 * np.arange(0, dot.groups, lanes), word_offsets(walk, 1))
        weights = dot.weights.reshape(len(offsets), lanes, -1).astype(np.float32)
        return TiledWeights(offsets, weights.swapaxes(1, 2), np.empty(0))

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
    if arithmetic.name == "parity falls":
        return _as_parities(offsets, words)
    ones = np.bitwise_count(planes[0]).reshape(-1, offsets.shape[1])
    return TiledWeights(offsets, np.stack(planes).transpose(1, 3, 0, 2), ones)


def _as_parities(offsets: np.ndarray, words: np.ndarray) -> TiledWeights:
    words = pad_axis(words, 2, 4)
    parities = np.bitwise_xor.accumulate(np.pad(words, [(0, 0), (0, 0), (1, 0)]), axis=2)
    ones, head_starts = (np.bitwise_count(np.concatenate(each)) for each in (words, parities))
    return TiledWeights(offsets, parities.swapaxes(1, 2), ones, head_starts)


def register_runs(offsets: np.ndarray) -> np.ndarray:
    """The start and stop of each run of consecutive words, of 16 at most."""
    runs = np.split(offsets, np.flatnonzero(np.diff(offsets) != 4) + 1)
    pieces = (run[start : start + 16] for run in runs for start in range(0, len(run), 16))
    return np.array([(piece[0], piece[-1] + 4) for piece in pieces])


def _in_nibbles(offsets: np.ndarray, words: np.ndarray, source: Layout) -> TiledWeights:
    """A word becomes those of its bytes that hold channels, and a byte of weights two indices."""
    pixels = np.arange(0, 4 * len(offsets), 4 * source.pixel_words)
    used = grid(pixels, np.arange(ceil_div(source.shape[2], 8)))
    octets = words.view(np.uint8)[:, :, used]
    places = np.tile(grid(offsets, np.arange(4))[used], (len(words), 1))
    indices = np.stack([octets & 15, octets >> 4]).transpose(1, 3, 0, 2)
    return TiledWeights(places, indices, np.bitwise_count(octets).reshape(-1, len(used)))


def nibble_tables() -> np.ndarray:
    """For each byte, in how many bits its low and its high nibble differ from each of 16 others."""
    numbers = np.arange(16, dtype=np.uint8)
    counts = np.bitwise_count(numbers[:, None] ^ numbers)
    high, low = np.divmod(np.arange(256), 16)
    return np.stack([counts[low], counts[high]], axis=1)
