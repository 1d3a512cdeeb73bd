"""Thresholds as kernels compare with them."""

import numpy as np

from bnn.kernels.launch import Threshold
from bnn.operations import Binarize
from bnn.values import Value


def threshold(step: Binarize, source: Value, as_float: bool) -> Threshold:
    """Rewrite x <= t as not x >= (the next number after t), so that kernels compare one way."""
    exact, below = step.thresholds.astype(np.float64), step.below
    if source.kind != "float":
        bound = np.where(below, np.floor(exact) + 1, np.ceil(exact))
        bound = bound.clip(source.low, source.high + 1)
        return Threshold(bound.astype(np.float32 if as_float else np.int32), below)
    nearest = exact.astype(np.float32)
    too_low = np.where(below, nearest <= exact, nearest < exact)
    with np.errstate(over="ignore"):
        bound = np.where(too_low, np.nextafter(nearest, np.float32(np.inf)), nearest)
    return Threshold(bound, below)


def pool_before_step(weights: np.ndarray, step: Binarize) -> tuple[np.ndarray, Binarize]:
    """Weights and a step with which a max pool gives the same bits before it as after it.

    A pool of bits asks whether any sum passes, which is whether the largest does. For that to hold
    in a channel marked `below`, its weights and its threshold are negated.
    """
    sign = np.where(step.below, -1, 1).astype(np.int8)
    upward = Binarize(step.thresholds.astype(np.float64) * sign, np.zeros_like(step.below))
    return weights * sign[:, None, None, None], upward
