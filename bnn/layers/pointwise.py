"""Layers that do float32 arithmetic on each element."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from bnn import operations
from bnn.errors import ModelError
from bnn.expressions import Expression, Operand, X
from bnn.layers.base import Layer, shapes_text
from bnn.layers.keys import Array, LayerKeys
from bnn.values import Value


@dataclass(frozen=True, eq=False)
class Pointwise(Layer):
    """A subclass gives an expression, and an array field for each constant that a channel has.

    Its checks, its place in model files, its kernels and its export all follow from those. `verify`
    takes it to be monotonic on either side of zero.
    """

    def __post_init__(self) -> None:
        for name in self._constants():
            self._keep(name, np.float32, 1)

    @classmethod
    def _constants(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.type is np.ndarray]

    @abstractmethod
    def expression(self) -> Expression: ...

    def output(self, sources: Sequence[Value]) -> Value:
        self._check_channels(sources[0], *self._constants())
        return Value(sources[0].shape, "float")

    def lower(self, source: Value) -> operations.Elementwise:
        return operations.Elementwise(self.expression())

    @classmethod
    def arrays(cls, keys: LayerKeys, channels: int) -> dict[str, Array]:
        return dict.fromkeys(cls._constants(), Array((channels,), "float"))


@dataclass(frozen=True, eq=False)
class Scale(Pointwise):
    """x * scale + shift for each channel, rounded to float32 after each operation."""

    type = "scale"
    scale: np.ndarray
    shift: np.ndarray

    def expression(self) -> Expression:
        return "add", ("multiply", X, self.scale), self.shift


@dataclass(frozen=True, eq=False)
class Relu(Pointwise):
    """max(x, 0), as float32."""

    type = "relu"

    def expression(self) -> Expression:
        return "maximum", X, 0


@dataclass(frozen=True, eq=False)
class Prelu(Pointwise):
    """x where it is positive, else x * its channel's slope, as float32."""

    type = "prelu"
    slope: np.ndarray

    def expression(self) -> Expression:
        return "prelu", X, self.slope


@dataclass(frozen=True, eq=False)
class Clip(Pointwise):
    """x, raised to its channel's `low` and then lowered to its `high`, as float32."""

    type = "clip"
    low: np.ndarray
    high: np.ndarray

    def expression(self) -> Expression:
        return "minimum", ("maximum", X, self.low), self.high


@dataclass(frozen=True, eq=False)
class Arithmetic(Pointwise):
    """Of two inputs. One of them may have size 1 along any axes, and then repeats along them."""

    joins = True

    def output(self, sources: Sequence[Value]) -> Value:
        whole = max(sources, key=lambda source: source.size).shape
        sizes = (pair for source in sources for pair in zip(source.shape, whole, strict=True))
        if len(sources) != 2 or any(size not in (1, wanted) for size, wanted in sizes):
            raise ModelError(
                "needs two inputs of one shape, or one with size 1 where they differ, "
                f"not {shapes_text(sources)}"
            )
        return Value(whole, "float")

    def expression(self) -> Expression:
        return self.type, X, Operand(1)


class Add(Arithmetic):
    type = "add"


class Subtract(Arithmetic):
    type = "subtract"


class Multiply(Arithmetic):
    type = "multiply"


class Divide(Arithmetic):
    type = "divide"


class Maximum(Arithmetic):
    type = "maximum"


class Minimum(Arithmetic):
    type = "minimum"


@dataclass(frozen=True, eq=False)
class Function(Pointwise):
    """A rising function, whose result is within the tolerance that float sums have."""

    def expression(self) -> Expression:
        return self.type, X


class Sqrt(Function):
    type = "sqrt"


class Exp(Function):
    type = "exp"


class Log(Function):
    type = "log"


class Tanh(Function):
    type = "tanh"


class Erf(Function):
    type = "erf"


class Round(Function):
    """The nearest whole number, and of two the even one."""

    type = "round"


class Sigmoid(Function):
    type = "sigmoid"

    def expression(self) -> Expression:
        return "divide", 1, ("add", ("exp", ("multiply", X, -1)), 1)
