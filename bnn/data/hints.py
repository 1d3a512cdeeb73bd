"""Options that say how to read a file whose format is ambiguous."""

import math
from dataclasses import dataclass
from typing import Self, cast, get_args

from bnn.errors import DataError
from bnn.network import AxisOrder


@dataclass(frozen=True)
class Hints:
    """`layout` is how flat rows hold colour pictures. `picture_range` is the least and the greatest
    value of pictures that have more than 8 bits, or signed or float values.
    """

    layout: AxisOrder | None = None
    picture_range: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *get_args(AxisOrder)):
            raise DataError(f"--data-layout must be NCHW or NHWC, not {self.layout!r}")
        ends = self.picture_range
        if ends is not None and not (len(ends) == 2 and 0 < ends[1] - ends[0] < math.inf):
            raise DataError("--picture-range takes two numbers, the lower first, such as 0,4095")

    @classmethod
    def parse(cls, layout: str | None, picture_range: str | None) -> Self:
        """From the texts of --data-layout and --picture-range."""
        try:
            ends = None if picture_range is None else tuple(map(float, picture_range.split(",")))
        except ValueError:
            ends = ()
        return cls(cast(AxisOrder | None, layout and layout.upper()), ends)


NO_HINTS = Hints()
