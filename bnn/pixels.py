"""The one rule by which arrays meet a model that records a pixel scale.

Integers are pixels, and are scaled. Floats are taken as already scaled, and must lie in its range.
"""

from typing import Any

import numpy as np

from bnn.errors import DataError, ModelError
from bnn.network import Input

# Resampling overshoots a little. Values much further out are on another scale.
_RANGE_SLACK = 0.5
_WIDE_RANGE = 100  # a model that takes values this large can't be meant to see just 0..1
_INVERSES: dict[np.ufunc, np.ufunc] = {np.add: np.subtract, np.multiply: np.divide}
_INVERSES |= {inverse: operation for operation, inverse in _INVERSES.items()}


def scaling(taken: Input) -> list[tuple[np.ufunc, np.ndarray]]:
    """The float32 operations that turn pixels into the input, with an operand for each channel.

    They are torchvision's, so that values round alike. Those that change nothing are left out.
    """
    scale, channels = taken.pixels, taken.image_shape[2]
    if not scale or taken.dtype == "uint8":
        return []
    operations: list[tuple[np.ufunc, float | tuple[float, ...]]] = []
    if (scale.low, scale.high) != (0, 255):
        operations = [(np.divide, 255), (np.multiply, scale.high - scale.low), (np.add, scale.low)]
    found = []
    for operation, numbers in (*operations, (np.subtract, scale.mean), (np.divide, scale.std)):
        operand = np.array(numbers, np.float32, ndmin=1)
        repeats, spare = divmod(channels, len(operand))
        if spare:
            raise ModelError(f"the input doesn't split into its scale's {len(operand)} channels")
        if (operand != (operation in (np.multiply, np.divide))).any():
            # A flat input holds a whole picture in its channels.
            spread = np.repeat if taken.layout == "NCHW" else np.tile
            found.append((operation, spread(operand, repeats)))
    return found


def input_values(images: np.ndarray, taken: Input) -> np.ndarray:
    """The images in the input's own type and scale, and in their own shape."""
    if images.dtype.kind == "f" or not (operations := scaling(taken)):
        return images.astype(taken.dtype, copy=False)
    values = images.astype(np.float32, order="C")
    by_channel = taken.to_nhwc(values)
    for operation, operand in operations:
        operation(by_channel, operand, out=by_channel)
    return values


def bit_values(booleans: np.ndarray, taken: Input) -> np.ndarray:
    """Boolean features as bits: +1 and -1. An input of integers takes 1 and 0."""
    values = booleans.astype(taken.dtype)
    return 2 * values - 1 if taken.dtype == "float32" else values


def as_pixels(values: np.ndarray, taken: Input) -> np.ndarray:
    """The nearest uint8 NHWC pixels to values that have this input's shape and scale."""
    values = taken.to_nhwc(values)
    for operation, operand in reversed(scaling(taken)):
        values = _INVERSES[operation](values, operand)
    return np.nan_to_num(values).clip(0, 255).round().astype(np.uint8)


class FloatRange:
    """The floats that a model's pixels become. A model with no pixel scale takes any."""

    dtype = "float32"
    is_strict = False  # whether a single stray value is a fault, so that no sample will do

    def __init__(self, taken: Input) -> None:
        self.is_known = taken.pixels is not None and taken.dtype != "uint8"
        ends = np.array([[0], [255]], np.float32)
        for operation, operand in scaling(taken):
            ends = operation(ends, operand)
        self._low, self._high = float(ends.min()), float(ends.max())
        slack = (self._high - self._low) * _RANGE_SLACK
        self._lowest, self._highest = self._low - slack, self._high + slack

    def excludes(self, values: np.ndarray, least: float, most: float) -> bool:
        """Whether values from `least` to `most` are plainly on another scale."""
        if not self.is_known:
            return False
        faint = self._high > _WIDE_RANGE and least >= 0 and most <= 1 and (values % 1).any()
        return bool(faint or not self._lowest <= least <= most <= self._highest)

    def excludes_on_device(self, array: Any, sampled: int) -> Any:
        """The same as a boolean of the array's own library, judged mostly by the first values."""
        sample = array.reshape(-1)[:sampled]
        # CuPy comes with `max` compiled, but not `any`.
        wrong = (sample.clip(self._lowest, self._highest) != sample).max()
        if self._high > _WIDE_RANGE:
            wrong |= ((sample % 1).max() > 0) & (array.min() >= 0) & (array.max() <= 1)
        return wrong

    def check(self, values: np.ndarray, least: float, most: float, title: str) -> None:
        if self.excludes(values, least, most):
            raise DataError(
                f"{title} holds floats from {least:g} to {most:g}, but the model takes "
                f"{self._low:g} to {self._high:g}; floats pass unscaled, so give pixels as uint8"
            )


class IntegerRange(FloatRange):
    """The whole numbers that an int32 input takes."""

    dtype, is_strict = "int32", True

    def __init__(self, taken: Input) -> None:
        self.is_known, (self._low, self._high) = True, taken.range

    def excludes(self, values: np.ndarray, least: float, most: float) -> bool:
        return not self._low <= least <= most <= self._high

    def excludes_on_device(self, array: Any, sampled: int) -> Any:
        return (array.min() < self._low) | (array.max() > self._high)

    def check(self, values: np.ndarray, least: float, most: float, title: str) -> None:
        if self.excludes(values, least, most):
            stray = most if least >= self._low else least
        elif values.dtype.kind == "f" and (fractions := values[values % 1 > 0]).size:
            stray = fractions[0]
        else:
            return
        raise DataError(
            f"{title} holds {stray:.10g}, but the model takes whole numbers from {self._low} to "
            f"{self._high}"
        )


def range_of(taken: Input) -> FloatRange:
    return IntegerRange(taken) if taken.range else FloatRange(taken)
