"""Layers that compare with thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from bnn import operations
from bnn.errors import ModelError
from bnn.layers.base import Layer
from bnn.layers.keys import Array, LayerKeys
from bnn.values import Value

MAX_LEVELS = 256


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

    def lower(self, source: Value) -> operations.Binarize:
        return operations.Binarize(self.thresholds, self.below)

    @classmethod
    def arrays(cls, keys: LayerKeys, channels: int) -> dict[str, Array]:
        return {"thresholds": Array((channels,), "number"), "below": Array((channels,), "flag")}


@dataclass(frozen=True, eq=False)
class Quantize(Thresholded):
    """`low` plus how many of its channel's thresholds [channels, count] a value passes.

    Values and thresholds are compared as float32.
    """

    type = "quantize"
    dimensions = 2
    low: int = 0

    class Keys(LayerKeys):
        levels: Annotated[int, Field(ge=2, le=MAX_LEVELS)]
        low: int = 0

    def output(self, sources: Sequence[Value]) -> Value:
        self._check_channels(sources[0], "thresholds", "below")
        count = self.thresholds.shape[1]
        if count >= MAX_LEVELS or abs(self.low) > MAX_LEVELS:
            raise ModelError(f"at most {MAX_LEVELS} levels, starting within {MAX_LEVELS} of zero")
        return Value(sources[0].shape, "integer", self.low, self.low + count)

    def lower(self, source: Value) -> operations.Levels:
        sign = np.where(self.below, -1, 1).astype(np.float32)
        bounds = np.sort(self.thresholds.astype(np.float32) * sign[:, None], axis=1)
        whole = None if source.kind == "float" else (source.low, source.high)
        return operations.Levels(bounds, sign, self.low, whole)

    @classmethod
    def arrays(cls, keys: Keys, channels: int) -> dict[str, Array]:
        thresholds = Array((channels, keys.levels - 1), "number")
        return Step.arrays(keys, channels) | {"thresholds": thresholds}

    def array_keys(self) -> dict[str, Any]:
        return {"levels": self.thresholds.shape[1] + 1}
