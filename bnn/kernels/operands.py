"""A Dot as every kernel sees it: a list of words to read, their weights, and border terms."""

from dataclasses import dataclass

import numpy as np

from bnn.kernels.layout import Layout
from bnn.operations import Dot
from bnn.packing import ceil_div, pack_bits, pad_axis
from bnn.values import Pair


@dataclass(frozen=True)
class Walk:
    """Where a window's words lie, counted in words from the start of the source buffer.

    The window at (y, x) of image n starts at n * image + y * down + x * across + start. It is
    `rows` x `columns` taps of `depth` words each, `row_step` and `column_step` apart.
    """

    image: int
    down: int
    across: int
    start: int
    rows: int
    columns: int
    depth: int
    row_step: int
    column_step: int

    @property
    def words(self) -> int:
        return self.rows * self.columns * self.depth

    @property
    def run(self) -> int:
        """How many words in a row of taps follow one another in memory."""
        return self.depth * (self.columns if self.column_step == self.depth else 1)


def window_walk(dot: Dot, source: Layout) -> Walk:
    image, row, pixel, _ = (stride // source.per_word for stride in source.strides)
    window = dot.window
    return Walk(
        image=image,
        down=row * window.stride[0],
        across=pixel * window.stride[1],
        start=source.origin // source.per_word
        - window.padding[0] * row
        - window.padding[1] * pixel,
        rows=window.size[0],
        columns=ceil_div(window.size[1], source.span),
        depth=pixel,
        row_step=row * window.dilation[0],
        column_step=pixel * window.dilation[1] * source.span,
    )


def slot_weights(dot: Dot, source: Layout) -> np.ndarray:
    """The weight of every slot that a window reads, as [out, words, elements of a word].

    Spare slots, and the channels of other groups, weigh zero.
    """
    return own_slot_weights(dot, source, len(dot.weights))[0]


def own_slot_weights(dot: Dot, source: Layout, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """`slot_weights` for just the words of each tap that hold the groups of `lanes` channels.

    All take equally many. The second array says at which word of a tap each channel's start.
    """
    weights, per_word, slots = dot.weights, source.per_word, source.slots
    outputs, height, width, depth = weights.shape
    starts = np.zeros(outputs, np.int32)
    if dot.groups > 1:
        channel = np.arange(outputs)
        own = channel // (outputs // dot.groups) * depth
        first = channel // lanes * lanes
        words = own[first] // per_word
        stops = -(-(own[np.minimum(first + lanes, outputs) - 1] + depth) // per_word)
        slots = int((stops - words).max()) * per_word
        starts[:] = np.minimum(words, (source.slots - slots) // per_word)
        weights = np.zeros((outputs, height, width, min(slots, source.shape[2])), weights.dtype)
        places = (own - starts * per_word)[:, None] + np.arange(depth)
        np.put_along_axis(weights, places[:, None, None], dot.weights, axis=3)
    spanned = pad_axis(weights, 2, source.span).reshape(outputs, -1, source.span * weights.shape[3])
    return pad_axis(spanned, 2, slots).reshape(outputs, -1, per_word), starts


def pack_weights(weights: np.ndarray, source: Layout) -> np.ndarray:
    """Slot weights as uint32 [out, words], in the type that multiplies the source's element."""
    if source.element == "bit":
        return pack_bits(weights.reshape(len(weights), -1))
    dtype = "int8" if source.element == "uint8" else source.element
    return np.ascontiguousarray(weights, dtype).view(np.uint32)[..., 0]


@dataclass(frozen=True)
class Borders:
    """Windows whose taps meet the padding alike form a class; a 3x3 convolution has nine.

    With each stored element read as a plain number (a bit as 0 or 1), the window at (y, x) sums to

        unit * dot(stored, weights) + bias[rows[y], columns[x]]

    where unit is 2 for bits and 1 otherwise. This holds for any padding value.
    """

    rows: np.ndarray
    columns: np.ndarray
    bias: np.ndarray  # [row classes, column classes, out]: int64, or float64 for float weights


def borders(dot: Dot, source: Layout) -> Borders:
    positions: Pair = dot.window.positions(source.shape)
    classes, padded = [], []
    for axis in (0, 1):
        starts = np.arange(positions[axis]) * dot.window.stride[axis] - dot.window.padding[axis]
        taps = starts[:, None] + np.arange(dot.window.size[axis]) * dot.window.dilation[axis]
        outside = ((taps < 0) | (taps >= source.shape[axis])) & (dot.pad_value != source.zero)
        # Sorting rows is slow, so only the first of each run of equal ones is sorted.
        is_first = np.r_[True, (outside[1:] != outside[:-1]).any(axis=1)]
        patterns, members = np.unique(outside[is_first], axis=0, return_inverse=True)
        classes.append(members.reshape(-1).astype(np.int32)[np.cumsum(is_first) - 1])
        padded.append(patterns)
    tap_sums = dot.weights.sum(axis=3, dtype=np.int64 if dot.weights.dtype == np.int8 else float)
    # One axis at a time, or the work would grow with the square of a window's taps.
    inside = np.einsum("ry,oyx->rox", ~padded[0], tap_sums, dtype=tap_sums.dtype)
    inside = np.einsum("cx,rox->rco", ~padded[1], inside, dtype=tap_sums.dtype)
    outside_sums = tap_sums.sum(axis=(1, 2)) - inside
    return Borders(classes[0], classes[1], source.zero * inside + dot.pad_value * outside_sums)
