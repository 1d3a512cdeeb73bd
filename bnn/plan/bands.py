"""Stages that only decide in which band of whole sums a bit is set, as two comparisons.

That is what a GELU before a sign comes to, since it falls and then rises.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from bnn import operations as ops
from bnn.expressions import Operand, fold
from bnn.kernels.devices import backend
from bnn.kernels.launch import Launch, Threshold
from bnn.values import MAX_WHOLE_FLOAT

_EXACT: dict[str, Any] = {
    "add": np.add,
    "multiply": np.multiply,
    "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
}


def as_band(launch: Launch) -> Launch:
    """The same bits with no stages, if each channel's changes at most twice as its sum rises."""
    dot, levels = launch.operation, launch.stages[0] if launch.stages else None
    is_plain = isinstance(dot, ops.Dot) and dot.pool == (1, 1) and len(launch.inputs) == 1
    if not (is_plain and isinstance(levels, ops.Levels) and levels.whole) or launch.value:
        return launch
    low, high = levels.whole
    if not backend(launch.placement.device).compares_bands or high - low > MAX_WHOLE_FLOAT:
        return launch
    # The least sum of each level, in rising order.
    edges = np.where(levels.sign > 0, np.ceil(levels.bounds.T), np.floor(-levels.bounds.T) + 1)
    sums = np.sort(np.insert(edges, 0, low, axis=0).clip(low, high), axis=0)
    try:
        numbers = reduce(_after, launch.stages, sums.astype(np.float32))
    except KeyError:
        return launch
    threshold = launch.comparison(of_floats=True)
    bits = (numbers >= threshold.bound) ^ threshold.flip
    changes = bits[1:] != bits[:-1]
    if changes.sum(axis=0).max() > 2 or np.isnan(sums).any():
        return launch
    found = np.where(changes, sums[1:], high + 1).astype(np.int32)
    start, stop = np.sort(np.insert(found, 0, high + 1, axis=0), axis=0)[:2]
    span = stop - start if (stop <= high).any() else None
    return replace(launch, stages=(), threshold=Threshold(start, bits[0], span))


def _after(x: np.ndarray, stage: ops.Stage) -> np.ndarray:
    """Numbers [any, channels] after a stage. A KeyError says that it is none of the exact ones."""
    if isinstance(stage, ops.Levels):
        passed = (x * stage.sign)[..., None] >= stage.bounds
        return np.asarray(stage.low + passed.sum(axis=-1), np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(
            fold(
                stage.expression,
                lambda leaf: x if isinstance(leaf, Operand) else np.float32(leaf),
                lambda name, *arguments: _EXACT[name](*arguments),
            )
        )
