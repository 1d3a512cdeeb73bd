"""Layers that take dot products: with weights, or of two computed values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import Field

from bnn import operations
from bnn.errors import ModelError
from bnn.layers.base import Layer, shapes_text
from bnn.layers.keys import Array, Count, LayerKeys, Padding, Sizes, repeated
from bnn.packing import are_signs
from bnn.values import NO_MARGINS, Margins, Pair, Shape, Value, Window, shape_text
from bnn.yaml_files import one_of

MIN_WEIGHT, MAX_WEIGHT = -128, 127  # integer weights take 1 to 8 bits
_MAX_WHOLE_FLOAT = 15  # larger floats stay floats, whose sums have no limit
_MOST_COLUMNS = 1 << 20  # of a matmul, whose plan has tables that grow with them
_Weight = Annotated[int, Field(ge=MIN_WEIGHT, le=MAX_WEIGHT)]
_WeightKind = Literal["binary", "integer", "float"]


@dataclass(frozen=True, eq=False)
class Weighted(Layer):
    """Dot products with weights, kept as int8 if they are such integers or small whole floats."""

    weights: np.ndarray

    class Keys(LayerKeys):
        channels: Count
        weights: Annotated[_WeightKind, one_of("kind of weights", get_args(_WeightKind))] = "binary"
        range: tuple[_Weight, _Weight] | None = None

    @staticmethod
    def _weights_array(keys: Keys, *neuron: int) -> dict[str, Array]:
        if (keys.weights == "integer") != bool(keys.range):
            raise ModelError("`weights: integer` and `range: [low, high]` go together")
        if keys.range and keys.range[0] > keys.range[1]:
            raise ModelError(f"range {list(keys.range)} must start with its lower end")
        return {"weights": Array((keys.channels, *neuron), keys.weights, keys.range or (-1, 1))}

    def array_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"channels": len(self.weights)}
        if self.weights.dtype.kind == "f":
            keys["weights"] = "float"
        elif not self.binary:
            keys["weights"] = "integer"
            keys["range"] = [int(self.weights.min()), int(self.weights.max())]
        return keys

    def _keep_weights(self, dimensions: int) -> None:
        given = np.asarray(self.weights)
        if given.dtype == bool:
            raise ModelError(f"{self.type} weights are booleans; use numpy.where(weights, 1, -1)")
        if given.dtype.kind == "f":
            fits = ((given == given.round()) & (np.abs(given) <= _MAX_WHOLE_FLOAT)).all()
        else:
            fits = given.dtype.kind in "iu" and (given.astype(np.int8) == given).all()
        self._keep("weights", np.int8 if fits else np.float32, dimensions)

    @property
    def binary(self) -> bool:
        return self.weights.dtype == np.int8 and are_signs(self.weights)

    def _sums(self, source: Value, positions: Pair) -> Value:
        shape = (*positions, len(self.weights))
        if source.kind == "float" or self.weights.dtype == np.float32:
            return Value(shape, "float")
        heaviest = max(-int(self.weights.min()), int(self.weights.max()))
        bound = self.weights[0].size * heaviest * max(source.magnitude, 1)
        return Value(shape, "integer", -bound, bound)

    def operation_count(self, source: Value, result: Value) -> int:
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

    class Keys(Weighted.Keys):
        size: Sizes
        stride: Sizes = (1, 1)
        padding: Padding = NO_MARGINS
        dilation: Sizes = (1, 1)
        groups: Count = 1
        pad_value: Annotated[int, Field(ge=-1, le=1)] = 0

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

    def lower(self, source: Value) -> operations.Dot:
        return operations.Dot(self.weights, self.window, self.groups, self.pad_value)

    @classmethod
    def arrays(cls, keys: Keys, channels: int) -> dict[str, Array]:
        if channels % keys.groups:
            raise ModelError(f"{keys.groups} groups don't divide the input's {channels} channels")
        return cls._weights_array(keys, *keys.size, channels // keys.groups)

    def array_keys(self) -> dict[str, Any]:
        return {**super().array_keys(), "size": self.weights.shape[1:3]}

    @classmethod
    def shape(cls, keys: Keys, sources: list[Value]) -> Shape:
        window = Window(keys.size, keys.stride, keys.padding, keys.dilation)
        return *window.positions(sources[0].shape), keys.channels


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

    def lower(self, source: Value) -> operations.Dot:
        return operations.Dot(self.weights[:, None, None, :], Window())

    @classmethod
    def arrays(cls, keys: Weighted.Keys, channels: int) -> dict[str, Array]:
        return cls._weights_array(keys, channels)

    @classmethod
    def shape(cls, keys: Weighted.Keys, sources: list[Value]) -> Shape:
        return 1, 1, keys.channels


@dataclass(frozen=True, eq=False)
class MatMul(Layer):
    """Matrix products of two inputs, each of which has a pixel for each row.

    Both are cut into `batches` equal runs of pixels, and into `groups` equal runs of channels, as
    attention is into windows and heads. Each part of the first multiplies the same part of the
    second, or with `transpose` its transpose. An input that is `unsigned` has bits of 1 and 0.
    """

    type = "matmul"
    joins = True
    transpose: bool = False
    groups: int = 1
    batches: int = 1
    unsigned: tuple[bool, bool] = (False, False)

    class Keys(LayerKeys):
        transpose: bool = False
        groups: Count = 1
        batches: Count = 1
        unsigned: Annotated[tuple[bool, bool], repeated(1, 2)] = (False, False)

    def __post_init__(self) -> None:
        if np.shape(self.unsigned) not in ((), (2,)):
            raise ModelError(f"unsigned takes one flag, or one for each input, not {self.unsigned}")
        object.__setattr__(self, "unsigned", tuple(map(bool, np.broadcast_to(self.unsigned, 2))))

    def output(self, sources: Sequence[Value]) -> Value:
        shape, kinds = self._shape(sources), {source.kind for source in sources}
        if any(self.unsigned) and kinds != {"bits"}:
            raise ModelError("unsigned is for two inputs of bits; put a step before each")
        if "float" in kinds:
            return Value(shape, "float")
        first, second = sources
        bound = first.channels // self.groups * first.magnitude * second.magnitude
        return Value(shape, "integer", -bound, bound)

    def _shape(self, sources: Sequence[Value]) -> Shape:
        if len(sources) != 2:
            raise ModelError(f"takes two inputs, not {len(sources)}")
        parts = []
        for source in sources:
            pixels = source.size // source.channels
            if self.groups < 1 or source.channels % self.groups:
                raise ModelError(f"{self.groups} groups don't divide {source.channels} channels")
            if self.batches < 1 or pixels % self.batches:
                raise ModelError(f"{self.batches} batches don't divide {pixels} pixels")
            parts.append((pixels // self.batches, source.channels // self.groups))
        (_, depth), (wanted, width) = parts[0], parts[1][:: -1 if self.transpose else 1]
        if depth != wanted:
            unit = "channels in one" if self.transpose else "pixels in a batch"
            raise ModelError(
                f"of {shapes_text(sources)}, the first has {depth} channels in a group, but the "
                f"second has {wanted} {unit}"
            )
        if self.groups * width > _MOST_COLUMNS:
            raise ModelError(f"its result would have more than {_MOST_COLUMNS:,} channels")
        return *sources[0].shape[:2], self.groups * width

    def operation_count(self, source: Value, result: Value) -> int:
        return 2 * result.size * source.channels // self.groups

    def lower(self, source: Value) -> operations.MatMul:
        depth = source.channels // self.groups
        return operations.MatMul(depth, self.groups, self.batches, self.unsigned, self.transpose)

    @classmethod
    def shape(cls, keys: Keys, sources: list[Value]) -> Shape:
        return cls(**cls.options(keys))._shape(sources)
