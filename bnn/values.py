"""What flows between layers, and the windows that slide over it."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bnn.errors import ModelError

Shape = tuple[int, int, int]  # height, width, channels
Pair = tuple[int, int]  # down, across
Margins = tuple[int, int, int, int]  # top, left, bottom, right
NO_MARGINS: Margins = (0, 0, 0, 0)
INPUT = "input"  # the name by which a layer reads the network's input

# Kernels index within one image, and hold sums, in 32 bits. These limits leave them room to spare.
MAX_ELEMENTS = 1 << 27
MAX_SUM = 1 << 29
MAX_WHOLE_FLOAT = 1 << 24  # float32 holds every whole number up to here
MAX_REACH = 1 << 12
MAX_OPERATIONS = 1 << 40  # of a layer for one image, which nothing can interrupt


@dataclass(frozen=True)
class Value:
    """One image's worth of a layer's output. Bits are +1 or -1; integers lie in low..high."""

    shape: Shape
    kind: Literal["bits", "integer", "float"]
    low: int = -1
    high: int = 1

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or self.size > MAX_ELEMENTS:
            raise ModelError(
                f"shape {shape_text(self.shape)} must hold between 1 and {MAX_ELEMENTS:,} values"
            )
        if self.magnitude > MAX_SUM:
            raise ModelError(
                f"sums could reach {self.magnitude:,}, past the limit of {MAX_SUM:,}; "
                "put a step before this layer"
            )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[2]

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pool."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Margins = NO_MARGINS
    dilation: Pair = (1, 1)
    is_global: bool = False  # one window, which is as large as its input

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
            numbers = getattr(self, name)
            most = MAX_ELEMENTS if name == "size" and self.is_global else MAX_REACH
            if min(numbers) < least or max(numbers) > most:
                raise ModelError(f"{name} {list(numbers)} must lie in {least}..{most}")

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def reach(self, axis: int) -> int:
        """How many input positions one window spans along `axis`."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, shape: Shape) -> Pair:
        """How many windows fit down and across an input of this shape."""
        padded = [shape[axis] + self.padding[axis] + self.padding[axis + 2] for axis in (0, 1)]
        if padded[0] * padded[1] * shape[2] > MAX_ELEMENTS:
            raise ModelError(f"the padded input holds more than {MAX_ELEMENTS:,} values")
        down, across = ((padded[a] - self.reach(a)) // self.stride[a] + 1 for a in (0, 1))
        if min(down, across) < 1:
            raise ModelError(
                f"a {self.reach(0)}x{self.reach(1)} window doesn't fit its "
                f"{shape[0]}x{shape[1]} input; use a smaller window or more padding"
            )
        return down, across


def whole_numbers(given: object, name: str, count: int | None = None) -> tuple[int, ...]:
    """A tuple of Python's integers. Fewer than `count` are repeated, as one for each axis."""
    array = np.atleast_1d(np.asarray(given, object))
    whole = array.ndim == 1 and all(isinstance(number, int | np.integer) for number in array)
    if not whole or not len(array) or (count or len(array)) % len(array):
        raise ModelError(
            f"{name} must be {f'1 to {count} ' if count else ''}whole numbers, not {given!r}"
        )
    return tuple(map(int, array)) * ((count or len(array)) // len(array))


def is_small_integer(number: float) -> bool:
    return float(number).is_integer() and abs(number) <= MAX_SUM


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
