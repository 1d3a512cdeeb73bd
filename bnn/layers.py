"""The layer types: their parameters, their rules, and the value that each one yields."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from bnn.errors import ModelError
from bnn.values import NO_MARGINS, Margins, Pair, Value, Window, shape_text, whole_numbers

MAX_WEIGHT = 15  # integer weights take 1 to 4 bits
MAX_LEVELS = 256


@dataclass(frozen=True, eq=False)
class Layer:
    """A named computation. With no `inputs` it reads the layer before."""

    type: ClassVar[str]
    joins: ClassVar[bool] = False  # whether it takes several inputs
    _: KW_ONLY
    name: str = ""
    inputs: tuple[str, ...] = ()

    def output(self, sources: Sequence[Value]) -> Value:
        """Check the layer against its inputs, and describe its result."""
        raise NotImplementedError

    def operations(self, source: Value, result: Value) -> int:
        """Arithmetic operations for one image; a multiply-add counts two."""
        return result.size

    def _keep(self, field: str, dtype: DTypeLike, dimensions: int) -> None:
        """Replace an array field by a private, read-only copy of exactly the same numbers."""
        given = np.asarray(getattr(self, field))
        if given.ndim != dimensions or not given.size or given.dtype.kind not in "biuf":
            raise ModelError(
                f"{self.type} {field} must be a {dimensions}-dimensional array of numbers, "
                f"not {given.dtype} of shape {list(given.shape)}"
            )
        with np.errstate(invalid="ignore", over="ignore"):
            kept: np.ndarray = given.astype(dtype, order="C")
        if dtype is np.float32:
            if np.isnan(kept).any():
                raise ModelError(f"{self.type} {field} holds NaN")
        elif not np.array_equal(kept, given):
            raise ModelError(f"{self.type} {field} doesn't fit {kept.dtype}")
        kept.flags.writeable = False
        object.__setattr__(self, field, kept)

    def _keep_sizes(self, **counts: int) -> None:
        for field, count in counts.items():
            object.__setattr__(self, field, whole_numbers(getattr(self, field), field, count))

    def _check_channels(self, source: Value, *fields: str) -> None:
        for field in fields:
            if (count := len(getattr(self, field))) != source.channels:
                raise ModelError(
                    f"{field} covers {count} channels, but the input has {source.channels}"
                )


@dataclass(frozen=True, eq=False)
class Weighted(Layer):
    """Dot products with weights, which are kept as int8 if all are small whole numbers."""

    weights: np.ndarray

    def _keep_weights(self, dimensions: int) -> None:
        given = np.asarray(self.weights)
        if given.dtype == bool:
            raise ModelError(f"{self.type} weights are booleans; use numpy.where(weights, 1, -1)")
        whole = given.dtype.kind in "iu" or (
            given.dtype.kind == "f" and (given == given.round()).all()
        )
        small = whole and given.size and given.min() >= -MAX_WEIGHT and given.max() <= MAX_WEIGHT
        self._keep("weights", np.int8 if small else np.float32, dimensions)

    @property
    def binary(self) -> bool:
        return self.weights.dtype == np.int8 and bool((np.abs(self.weights) == 1).all())

    def _sums(self, source: Value, positions: Pair) -> Value:
        shape = (*positions, len(self.weights))
        if source.kind == "float" or self.weights.dtype == np.float32:
            return Value(shape, "float")
        heaviest = max(-int(self.weights.min()), int(self.weights.max()))
        bound = self.weights[0].size * heaviest * max(source.magnitude, 1)
        return Value(shape, "integer", -bound, bound)

    def operations(self, source: Value, result: Value) -> int:
        return 2 * result.size * int(self.weights[0].size)


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    """Weights are [out, height, width, in / groups]. Padding contributes `pad_value`."""

    type = "conv"
    stride: Pair = (1, 1)
    padding: Margins = NO_MARGINS
    dilation: Pair = (1, 1)
    groups: int = 1
    pad_value: int = 0

    def __post_init__(self) -> None:
        self._keep_weights(4)
        self._keep_sizes(stride=2, padding=4, dilation=2)

    @property
    def window(self) -> Window:
        _, height, width, _ = self.weights.shape
        return Window((height, width), self.stride, self.padding, self.dilation)

    def output(self, sources: Sequence[Value]) -> Value:
        (source,) = sources
        if self.pad_value not in (-1, 0, 1):
            raise ModelError(f"pad_value {self.pad_value} must be 0, 1 or -1")
        if self.groups < 1 or len(self.weights) % self.groups:
            raise ModelError(f"{self.groups} groups don't divide {len(self.weights)} channels")
        if (wanted := self.weights.shape[3] * self.groups) != source.channels:
            raise ModelError(f"weights take {wanted} channels, but the input has {source.channels}")
        return self._sums(source, self.window.positions(source.shape))


@dataclass(frozen=True, eq=False)
class Gemm(Weighted):
    """Weights are [out, in], over a flat input."""

    type = "gemm"

    def __post_init__(self) -> None:
        self._keep_weights(2)

    def output(self, sources: Sequence[Value]) -> Value:
        (source,) = sources
        if source.shape[:2] != (1, 1):
            raise ModelError(f"the input is {shape_text(source.shape)}; put a flatten before it")
        if self.weights.shape[1] != source.channels:
            raise ModelError(
                f"weights take {self.weights.shape[1]} inputs, but there are {source.channels}"
            )
        return self._sums(source, (1, 1))


@dataclass(frozen=True, eq=False)
class Pooling(Layer):
    """A pool's stride defaults to its size."""

    size: Pair = (2, 2)
    stride: Pair | None = None
    padding: Margins = NO_MARGINS

    def __post_init__(self) -> None:
        self._keep_sizes(size=2, padding=4)
        if self.stride is not None:
            self._keep_sizes(stride=2)

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride or self.size, self.padding)

    def output(self, sources: Sequence[Value]) -> Value:
        (source,) = sources
        if any(margin >= self.size[side % 2] for side, margin in enumerate(self.padding)):
            raise ModelError(f"padding {list(self.padding)} must be smaller than the window")
        return replace(source, shape=(*self.window.positions(source.shape), source.channels))

    def operations(self, source: Value, result: Value) -> int:
        return result.size * self.window.taps


@dataclass(frozen=True, eq=False)
class MaxPool(Pooling):
    """The largest value of each window. Padding never wins."""

    type = "maxpool"


@dataclass(frozen=True, eq=False)
class AvgPool(Pooling):
    """The float32 mean of each window; padding counts as zeros only if `count_padding`."""

    type = "avgpool"
    count_padding: bool = False

    def output(self, sources: Sequence[Value]) -> Value:
        return Value(super().output(sources).shape, "float")


@dataclass(frozen=True, eq=False)
class GlobalAvgPool(Layer):
    """The float32 mean of each channel."""

    type = "globalavgpool"

    def output(self, sources: Sequence[Value]) -> Value:
        return Value((1, 1, sources[0].channels), "float")

    def operations(self, source: Value, result: Value) -> int:
        return source.size


@dataclass(frozen=True, eq=False)
class Thresholded(Layer):
    """A value passes a threshold if it is >= it, or <= it in a channel marked `below`."""

    dimensions: ClassVar[int]
    thresholds: np.ndarray
    below: np.ndarray = None  # type: ignore[assignment]  # no channel is turned round

    def __post_init__(self) -> None:
        whole = np.asarray(self.thresholds).dtype.kind in "iu"
        self._keep("thresholds", np.int32 if whole else np.float32, self.dimensions)
        if self.below is None:
            object.__setattr__(self, "below", np.zeros(len(self.thresholds), bool))
        self._keep("below", np.bool_, 1)


@dataclass(frozen=True, eq=False)
class Step(Thresholded):
    """+1 where a value passes its channel's threshold, else -1."""

    type = "step"
    dimensions = 1

    def output(self, sources: Sequence[Value]) -> Value:
        self._check_channels(sources[0], "thresholds", "below")
        return Value(sources[0].shape, "bits")


@dataclass(frozen=True, eq=False)
class Quantize(Thresholded):
    """`low` plus how many of its channel's thresholds [channels, count] a value passes.

    Values and thresholds are compared as float32.
    """

    type = "quantize"
    dimensions = 2
    low: int = 0

    def output(self, sources: Sequence[Value]) -> Value:
        self._check_channels(sources[0], "thresholds", "below")
        count = self.thresholds.shape[1]
        if count >= MAX_LEVELS or abs(self.low) > MAX_LEVELS:
            raise ModelError(f"at most {MAX_LEVELS} levels, starting within {MAX_LEVELS} of zero")
        return Value(sources[0].shape, "integer", self.low, self.low + count)


@dataclass(frozen=True, eq=False)
class Flatten(Layer):
    """One row of values, in height, width, channel order."""

    type = "flatten"

    def output(self, sources: Sequence[Value]) -> Value:
        return replace(sources[0], shape=(1, 1, sources[0].size))

    def operations(self, source: Value, result: Value) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class Scale(Layer):
    """x * scale + shift for each channel, rounded to float32 after each operation."""

    type = "scale"
    scale: np.ndarray
    shift: np.ndarray

    def __post_init__(self) -> None:
        self._keep("scale", np.float32, 1)
        self._keep("shift", np.float32, 1)

    def output(self, sources: Sequence[Value]) -> Value:
        self._check_channels(sources[0], "scale", "shift")
        return Value(sources[0].shape, "float")


@dataclass(frozen=True, eq=False)
class Relu(Layer):
    """max(x, 0), as float32."""

    type = "relu"

    def output(self, sources: Sequence[Value]) -> Value:
        return Value(sources[0].shape, "float")


@dataclass(frozen=True, eq=False)
class Prelu(Layer):
    """x where it is positive, else x * its channel's slope, as float32."""

    type = "prelu"
    slope: np.ndarray

    def __post_init__(self) -> None:
        self._keep("slope", np.float32, 1)

    def output(self, sources: Sequence[Value]) -> Value:
        self._check_channels(sources[0], "slope")
        return Value(sources[0].shape, "float")


@dataclass(frozen=True, eq=False)
class Add(Layer):
    """The float32 sum of two inputs of one shape."""

    type = "add"
    joins = True

    def output(self, sources: Sequence[Value]) -> Value:
        if len(sources) != 2 or sources[0].shape != sources[1].shape:
            raise ModelError(f"needs two inputs of one shape, not {_shapes(sources)}")
        return Value(sources[0].shape, "float")


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """The inputs' channels, one input after another."""

    type = "concat"
    joins = True

    def output(self, sources: Sequence[Value]) -> Value:
        if len({source.shape[:2] for source in sources}) != 1:
            raise ModelError(f"needs inputs of one height and width, not {_shapes(sources)}")
        shape = (*sources[0].shape[:2], sum(source.channels for source in sources))
        kinds = {source.kind for source in sources}
        if "float" in kinds:
            return Value(shape, "float")
        low, high = min(s.low for s in sources), max(s.high for s in sources)
        return Value(shape, "bits" if kinds == {"bits"} else "integer", low, high)

    def operations(self, source: Value, result: Value) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class Softmax(Layer):
    """Softmax over the channels, or its logarithm."""

    type = "softmax"
    log: bool = False

    def output(self, sources: Sequence[Value]) -> Value:
        return Value(sources[0].shape, "float")


def _shapes(sources: Sequence[Value]) -> str:
    return ", ".join(shape_text(source.shape) for source in sources)


LAYER_TYPES: dict[str, type[Layer]] = {
    kind.type: kind
    for kind in (
        *(Conv, MaxPool, Step, Flatten, Gemm, Quantize, Scale, Relu, Prelu),
        *(Add, Concat, AvgPool, GlobalAvgPool, Softmax),
    )
}
