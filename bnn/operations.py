"""The few operations that layers lower to. The planner and the kernels know only these."""

from dataclasses import dataclass

import numpy as np

from bnn.expressions import Expression
from bnn.values import Window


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
    log: bool


@dataclass(frozen=True)
class Copy:
    """The source's bytes, between the host and a GPU. The GPU's back end runs it."""


Operation = Dot | Pool | Map | Softmax | Copy


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Arithmetic on each element. In an epilogue, X is the number so far."""

    expression: Expression


@dataclass(frozen=True, eq=False)
class Levels:
    """`low` plus how many `bounds` [channels, count], in rising order, are <= x * sign."""

    bounds: np.ndarray
    sign: np.ndarray
    low: int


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


Lowered = Dot | Pool | Softmax | Stage | Binarize | Reshape | Concatenate
