"""The few operations that layers lower to. The planner and the kernels know only these."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bnn.expressions import Expression
from bnn.packing import WORD_BITS, are_signs
from bnn.values import Shape, Window

_FEW_BOUNDS = 7  # comparing with this many costs no more than a guess


@dataclass(frozen=True, eq=False)
class Dot:
    """A convolution (a gemm is 1x1), then the maximum over each `pool` of its sums.

    The source holds whole words for each pixel, and a halo that covers the padding. Its element
    picks the arithmetic. Bits take weights of +1 and -1, uint8 and int32 take int8 weights, and
    all three give exact int32 sums. Floats take either type of weight and give float32 sums.
    """

    weights: np.ndarray  # [out, height, width, in / groups]
    window: Window
    groups: int = 1
    pad_value: int = 0
    pool: tuple[int, int] = (1, 1)  # pools lie side by side; a ragged edge is dropped

    @cached_property
    def binary(self) -> bool:
        return are_signs(self.weights)

    @cached_property
    def heaviest(self) -> float:
        """The largest magnitude of a weight. As an int8, that of -128 would wrap."""
        return max(-float(self.weights.min()), float(self.weights.max()))


@dataclass(frozen=True)
class MatMul:
    """Dot products of two computed values, each of `depth` terms. The first is the source.

    Its channels are `groups` equal runs, and so are the result's. Its pixels, in their order, are
    `batches` equal runs. The second input is laid out like weights: it has a row for each batch,
    and in that a pixel for each word of the depth, which holds a 32-bit word for each of the
    result's channels. These words are int32 or float32, or else bits if the source is bits too.
    Then the first word takes the `first_bits` terms that don't fill one.
    """

    depth: int
    groups: int = 1
    batches: int = 1
    unsigned: tuple[bool, bool] = (False, False)  # whether each input's bits are 1 and 0
    transpose: bool = False  # how the second input lies before the planner lays it out

    @property
    def first_bits(self) -> int:
        return (self.depth - 1) % WORD_BITS + 1

    @property
    def bit_terms(self) -> tuple[int, int, int]:
        """(p, q, r), such that a sum over bits a and b is p * count + q * popcount(a) + r.

        The count is popcount(a & b) if a is unsigned, and else popcount(a ^ b). An unsigned a adds
        1 where both bits are set, and takes 1 off for its other set bits if b is signed. The case
        of a signed a follows from popcount(a ^ b) = popcount(a) + popcount(b) - 2 popcount(a & b).
        """
        if self.unsigned[0]:
            return (1, 0, 0) if self.unsigned[1] else (2, -1, 0)
        return (-1, 1, 0) if self.unsigned[1] else (-2, 0, self.depth)


@dataclass(frozen=True, eq=False)
class Attention:
    """Two products of bits, `scores` and `mixing`, with nothing stored between them.

    The first three inputs are the queries, the keys and the values, as their layers wrote them.
    Each score goes through `logit`, whose constants are [pixels or 1, channels or 1], and then
    perhaps through a softmax over its group. Its bit, the weight of a value, is (that >= bound)
    XOR flip. These two are one for each group.
    """

    operands: ClassVar[int] = 3
    scores: MatMul
    mixing: MatMul
    logit: Expression
    softmax: bool
    bound: np.ndarray
    flip: np.ndarray


@dataclass(frozen=True)
class Pool:
    """The maximum or the float32 mean of each window. A maximum of bits is stored as bits."""

    window: Window
    mean: bool = False
    count_padding: bool = False


@dataclass(frozen=True)
class Map:
    """Each element as it is, from any layout to any other. A flat target flattens the source."""


@dataclass(frozen=True)
class Softmax:
    """Over each of `groups` equal runs of a pixel's channels."""

    log: bool
    groups: int = 1


@dataclass(frozen=True)
class LayerNorm:
    """Each pixel's channels, less their mean if `centred`, over sqrt(mean square + epsilon)."""

    epsilon: float
    centred: bool


@dataclass(frozen=True, eq=False)
class Lookup:
    """A pixel for each of the source's elements: the float32 row of the table that it numbers."""

    table: np.ndarray


@dataclass(frozen=True, eq=False)
class Gather:
    """Each element from elsewhere in the source, or else `fill`.

    The tables have a (row, column, channel) for each row, column and channel of the result. An
    element's three add up to its place in the source, unless one of them is -1 throughout.
    """

    rows: np.ndarray
    columns: np.ndarray
    channels: np.ndarray
    fill: float

    @property
    def unflattens(self) -> bool:
        """Whether it only cuts the channels of one pixel into pixels."""
        channels = len(self.channels)
        return self.has_steps((0, 0, len(self.columns) * channels), (0, 0, channels))

    def has_steps(self, row: Shape, column: Shape, first: int = 0) -> bool:
        """Whether its rows and columns take these steps, and its channels count up from `first`."""
        tables = self.rows, self.columns, self.channels - (0, 0, first)
        return all(
            np.array_equal(table, np.outer(np.arange(len(table)), step))
            for table, step in zip(tables, (row, column, (0, 0, 1)), strict=True)
        )


@dataclass(frozen=True, eq=False)
class Interpolate:
    """Bilinear samples at these float32 coordinates, which lie within the source."""

    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class ChannelPool:
    """The maximum or the float32 mean of each pixel's channels."""

    mean: bool


@dataclass(frozen=True)
class Copy:
    """The source's bytes, between the host and a GPU. The GPU's back end runs it."""


Computation = (
    Dot | MatMul | Pool | Softmax | LayerNorm | Gather | Lookup | Interpolate | ChannelPool
)
Operation = Computation | Attention | Map | Copy


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Arithmetic on each element. In an epilogue, X is the number so far.

    Another input may have size 1 along any axes, and then repeats along them.
    """

    expression: Expression


@dataclass(frozen=True, eq=False)
class Levels:
    """`low` plus how many `bounds` [channels, count], in rising order, are <= y = x * sign.

    If x is a whole number, `whole` holds its least and its greatest value.
    """

    bounds: np.ndarray
    sign: np.ndarray
    low: int
    whole: tuple[int, int] | None = None

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """For each bound, the least y that passes and the greatest that fails, or an infinity."""
        with np.errstate(over="ignore"):
            passing, failing = self.bounds, np.nextafter(self.bounds, -np.inf)
        if not self.whole:
            return passing, failing
        least, most = np.sort(np.outer(self.sign, self.whole).astype(np.float32)).T[..., None]
        passing, failing = np.maximum(np.ceil(passing), least), np.minimum(np.floor(failing), most)
        passing[passing > most], failing[failing < least] = np.inf, -np.inf
        return passing, failing

    def guess(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each channel's origin and slope, if the bounds are many and nearly evenly spaced.

        (y - origin) * slope, in float32, is near k - 0.5 at bound k. Let g be that, clamped to
        0..count - 2 and rounded down. Then y passes all bounds before g and none after g + 1, so a
        kernel need compare only with those two.
        """
        numbers = np.arange(self.bounds.shape[1])
        if len(numbers) <= _FEW_BOUNDS:
            return None
        with np.errstate(all="ignore"):
            origin, slope = _separating_line(*(edges := self.edges()), numbers - 0.5)
            at, below = ((y - origin) * slope for y in edges)
        # Guesses rise with y, so all are good if those on either side of each bound are.
        is_good = (at >= numbers - 1) & (below < numbers + 1)
        return (origin[:, 0], slope[:, 0]) if is_good.all() else None


def _separating_line(passing: np.ndarray, failing: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The origins and slopes that put `passing` above the marks, and `failing` below, most clearly.

    That margin is concave in the slope, so each round halves the range of the slope's exponent.
    """
    slope, channels = np.ones((len(passing), 1)), np.arange(len(passing))
    for step in 2.0 ** np.arange(5, -25, -1):
        above, below = passing * slope - marks, failing * slope - marks
        gain = passing[channels, above.argmin(axis=1)] - failing[channels, below.argmax(axis=1)]
        slope[:, 0] *= 2 ** np.where(np.isfinite(gain) & (gain > 0), step, -step)
    above, below = (passing * slope - marks).min(axis=1), (failing * slope - marks).max(axis=1)
    # A channel that never changes has only one of the two.
    middle = np.select(
        [np.isinf(above), np.isinf(below)], [below + 0.5, above - 0.5], (above + below) / 2
    )
    return np.array([middle[:, None] / slope, slope], np.float32)


Stage = Elementwise | Levels


@dataclass(frozen=True, eq=False)
class Binarize:
    """+1 where x >= its channel's threshold, or <= it in a channel marked `below`; else -1."""

    thresholds: np.ndarray
    below: np.ndarray


@dataclass(frozen=True)
class Reshape:
    """The same elements in the same order."""


@dataclass(frozen=True)
class Concatenate:
    """The inputs' channels, one input after another."""


Lowered = Computation | Stage | Binarize | Reshape | Concatenate
