"""Layers that only rearrange values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnn import operations
from bnn.errors import ModelError
from bnn.layers.base import Layer, shapes_text
from bnn.values import Value


@dataclass(frozen=True, eq=False)
class Flatten(Layer):
    """One row of values, in height, width, channel order."""

    type = "flatten"

    def output(self, sources: Sequence[Value]) -> Value:
        return replace(sources[0], shape=(1, 1, sources[0].size))

    def operation_count(self, source: Value, result: Value) -> int:
        return 0

    def lower(self, source: Value) -> operations.Reshape:
        return operations.Reshape()


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """The inputs' channels, one input after another."""

    type = "concat"
    joins = True

    def output(self, sources: Sequence[Value]) -> Value:
        if len({source.shape[:2] for source in sources}) != 1:
            raise ModelError(f"needs inputs of one height and width, not {shapes_text(sources)}")
        shape = (*sources[0].shape[:2], sum(source.channels for source in sources))
        kinds = {source.kind for source in sources}
        if "float" in kinds:
            return Value(shape, "float")
        low, high = min(s.low for s in sources), max(s.high for s in sources)
        return Value(shape, "bits" if kinds == {"bits"} else "integer", low, high)

    def operation_count(self, source: Value, result: Value) -> int:
        return 0

    def lower(self, source: Value) -> operations.Concatenate:
        return operations.Concatenate()
