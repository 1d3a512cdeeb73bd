"""The least and the greatest value of a layer's result, where they are known."""

from collections.abc import Sequence

import numpy as np

from bnn import layers, reference
from bnn.values import Value

Limits = tuple[float, float]
LARGEST = float(np.finfo(np.float32).max)
UNLIMITED: Limits = -np.inf, np.inf
_MONOTONE = layers.Scale | layers.Relu | layers.Clip | layers.Function
_MONOTONE_JOINS = layers.Add | layers.Maximum | layers.Minimum
_AMONG_THEIR_INPUTS = (
    *(layers.Pooling, layers.GlobalAvgPool, layers.ChannelMean, layers.ChannelMax),
    *(layers.Flatten, layers.Concat, layers.Gather, layers.Resize),
)


def limits_of(layer: layers.Layer, result: Value, inputs: Sequence[Limits]) -> Limits:
    if result.kind != "float":
        return result.low, result.high
    if isinstance(layer, _MONOTONE | _MONOTONE_JOINS):
        with np.errstate(all="ignore"):
            ends = reference.evaluate(layer, [np.array(each)[:, None] for each in inputs])
    elif isinstance(layer, layers.Prelu):
        with np.errstate(all="ignore"):
            ends = reference.evaluate(
                layer, [np.array([*inputs[0], np.clip(0, *inputs[0])])[:, None]]
            )
    elif isinstance(layer, layers.Multiply) and len({*layer.inputs}) == 1:  # a square
        return 0, np.inf
    elif isinstance(layer, layers.Multiply) and len(inputs) == 2:
        with np.errstate(all="ignore"):
            ends = np.outer(inputs[0], inputs[1]).astype(np.float32)
    elif isinstance(layer, _AMONG_THEIR_INPUTS):
        ends = np.array(inputs)
        if isinstance(layer, layers.Gather) and layer.uses_fill:
            ends = np.append(ends, layer.fill)
        elif isinstance(layer, layers.AvgPool) and any(layer.padding):
            ends = np.append(ends, 0)
    else:
        return UNLIMITED
    return UNLIMITED if np.isnan(ends).any() else (float(ends.min()), float(ends.max()))


def may_make_nan(layer: layers.Layer, last_input: Limits) -> bool:
    """Whether a divisor may be 0, or the input of a root or a logarithm negative."""
    low, high = last_input
    if isinstance(layer, layers.Divide):
        return low <= 0 <= high
    return isinstance(layer, layers.Sqrt | layers.Log) and low < 0
