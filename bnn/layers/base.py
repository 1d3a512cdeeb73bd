"""What every kind of layer provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from bnn.errors import ModelError
from bnn.layers.keys import Array, LayerKeys
from bnn.operations import Lowered
from bnn.values import Shape, Value, shape_text, whole_numbers


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """A named computation. With no `inputs` it reads the layer before.

    Each of its `Keys` in model.yaml sets the field of that name, or else describes its arrays.
    """

    type: ClassVar[str]
    joins: ClassVar[bool] = False  # whether it takes several inputs
    Keys: ClassVar[Any] = LayerKeys
    _: KW_ONLY
    name: str = ""
    inputs: tuple[str, ...] = ()

    @abstractmethod
    def output(self, sources: Sequence[Value]) -> Value:
        """Check the layer against its inputs, and describe its result."""

    @abstractmethod
    def lower(self, source: Value) -> Lowered:
        """What the engine computes for this layer, whose first input is `source`."""

    @classmethod
    def arrays(cls, keys: Any, channels: int) -> dict[str, Array]:
        """The arrays that an entry needs, by field name, for an input of so many channels."""
        return {}

    def array_keys(self) -> dict[str, Any]:
        """The keys that describe this layer's arrays."""
        return {}

    @classmethod
    def options(cls, holder: Any) -> dict[str, Any]:
        """The fields that keys set, as an entry or a layer holds them."""
        plain = {field.name for field in fields(cls) if field.type is not np.ndarray}
        own = plain - LayerKeys.model_fields.keys()
        return {key: getattr(holder, key) for key in cls.Keys.model_fields if key in own}

    @classmethod
    def shape(cls, keys: Any, sources: list[Value]) -> Shape:
        """An entry's output shape, found without making any of its arrays."""
        if cls.arrays(keys, sources[0].channels):
            return sources[0].shape
        return cls(**cls.options(keys)).output(sources if cls.joins else sources[:1]).shape

    def operation_count(self, source: Value, result: Value) -> int:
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

    def _check_channels(self, source: Value, *names: str) -> None:
        for field in names:
            if (count := len(getattr(self, field))) != source.channels:
                raise ModelError(
                    f"{field} covers {count} channels, but the input has {source.channels}"
                )


def shapes_text(sources: Sequence[Value]) -> str:
    return ", ".join(shape_text(source.shape) for source in sources)
