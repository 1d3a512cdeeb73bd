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
        if self.picture_range is not None:
            _checked_range("--picture-range", self.picture_range)

    @classmethod
    def parse(cls, layout: str | None, picture_range: str | None) -> Self:
        """From the texts of --data-layout and --picture-range."""
        ends = parse_range("--picture-range", picture_range)
        return cls(cast(AxisOrder | None, layout and layout.upper()), ends)


def parse_range(option: str, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        ends = tuple(map(float, text.split(",")))
    except ValueError:
        ends = ()
    return _checked_range(option, ends)


def _checked_range(option: str, ends: tuple[float, ...]) -> tuple[float, float]:
    if len(ends) != 2 or not 0 < ends[1] - ends[0] < math.inf:
        raise DataError(f"{option} takes two numbers, the lower first, such as 0,4095")
    return ends[0], ends[1]


NO_HINTS = Hints()
