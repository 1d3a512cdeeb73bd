"""Products of 2- to 4-bit numbers as sums of binary products.

Write an activation as a0 + sum(a_p * A_p) and a weight as w0 + sum(w_q * W_q), where every plane
A_p and W_q is +1 or -1. Then a dot product is a constant plus sum(a_p * w_q * dot(A_p, W_q)), with
w0 as the factor of one more plane that is all +1. Each term runs on the binary kernels.
"""

from dataclasses import dataclass

import numpy as np

from bnn.operations import Dot
from bnn.values import Value

# Each term costs about a quarter of what the kernels for bytes do, which take over from here.
_MOST_TERMS = 4
# The terms are multiples of 1/4 and add up in float32, which is exact while they stay below this.
_EXACT_SUMS = 1 << 22


@dataclass(frozen=True, eq=False)
class Term:
    """factor * dot(activation plane, weights), where that plane's padding is `pad_value`."""

    plane: int
    weights: np.ndarray
    factor: float
    pad_value: int


def needs_planes(dot: Dot, source: Value) -> bool:
    if source.kind == "float" or dot.weights.dtype != np.int8:
        return False
    if source.kind == "bits" and dot.binary:
        return False
    padding = dot.pad_value if any(dot.window.padding) else None
    if padding is not None and not source.low <= padding <= source.high:
        return False
    largest_activation = 2 * source.magnitude + 2 * (source.high - source.low)
    largest_weight = 2 * dot.heaviest
    exact = dot.weights[0].size * largest_activation * largest_weight < _EXACT_SUMS
    planes = 1 if source.kind == "bits" else (source.high - source.low).bit_length()
    if not exact or not 0 < planes <= _MOST_TERMS:
        return False
    low, high = int(dot.weights.min()), int(dot.weights.max())
    return planes * (len(_plane_sizes(dot.weights)) + bool(low + high)) <= _MOST_TERMS


def split(weights: np.ndarray, source: Value, pad_value: int) -> tuple[list[Term], np.ndarray]:
    """The terms of a dot product, and each output channel's constant."""
    if source.kind == "bits":
        centre, planes = 0.0, [(1.0, pad_value)]
    else:
        count = (source.high - source.low).bit_length()
        centre = source.low + (2**count - 1) / 2
        padding = pad_value - source.low
        planes = [(2**p / 2, 1 if padding >> p & 1 else -1) for p in range(count)]
    terms = [
        Term(plane, signs, activation_factor * weight_factor, padding)
        for weight_factor, signs in _weight_planes(weights)
        for plane, (activation_factor, padding) in enumerate(planes)
    ]
    return terms, centre * weights.sum(axis=(1, 2, 3), dtype=np.int64)


def _plane_sizes(weights: np.ndarray) -> list[int]:
    """Powers of two, and on top what reaches the largest weight: symmetric ones need no w0."""
    low, high = int(weights.min()), int(weights.max())
    if ((weights == low) | (weights == high)).all():
        return [high - low]
    sizes = [2**q for q in range((high - low).bit_length() - 1)]
    return [*sizes, high - low - sum(sizes)]


def _weight_planes(weights: np.ndarray) -> list[tuple[float, np.ndarray]]:
    low, high = int(weights.min()), int(weights.max())
    rest, sizes = weights - np.int16(low), _plane_sizes(weights)
    planes = []
    for index in reversed(range(len(sizes))):
        taken = rest > sum(sizes[:index])
        rest = rest - taken * np.int16(sizes[index])
        planes.append((sizes[index] / 2, np.where(taken, 1, -1).astype(np.int8)))
    if low + high:
        planes.append(((low + high) / 2, np.ones_like(weights)))
    return planes
