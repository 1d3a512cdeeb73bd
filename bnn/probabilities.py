"""From scores to probabilities, and the temperature that makes those match how often they hold."""

import math
from typing import Literal

import numpy as np

from bnn.errors import DataError
from bnn.network import Network

# What stands behind a model's probabilities: a fitted temperature, its own last layer, or nothing.
Calibration = Literal["temperature", "model", "none"]

_FEWEST_MISTAKES = 10  # with fewer, the temperature is mostly chance
_SEARCH_OCTAVES = 40  # either side of 1
_SEARCH_STEPS = 40
_BINS = 15
_TINY, _EPSILON = float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).epsneg)


def calibration(network: Network) -> Calibration:
    if network.temperature:
        return "temperature"
    return "model" if network.closing_layer else "none"


def logits(network: Network, scores: np.ndarray) -> np.ndarray:
    """Float64 [N, classes]. A closing softmax or sigmoid is undone, as far as float32 allows."""
    values = scores.reshape(len(scores), network.score_count).astype(np.float64)
    closing = network.closing_layer
    if closing and not getattr(closing, "log", False):
        rest = (1 - values).clip(_EPSILON) if closing.type == "sigmoid" else 1
        values = np.log(values.clip(_TINY) / rest)
    # A single score is the second class's lead over the first.
    return values if network.score_count > 1 else np.hstack([np.zeros_like(values), values])


def probabilities(network: Network, logits: np.ndarray) -> np.ndarray:
    return _probabilities(network, logits / (network.temperature or 1))


def _probabilities(network: Network, logits: np.ndarray) -> np.ndarray:
    closing = network.closing_layer
    if closing and closing.type == "sigmoid" and network.score_count > 1:  # each class on its own
        return np.exp(-np.logaddexp(0, -logits))
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


def fit_temperature(network: Network, scores: np.ndarray, labels: np.ndarray) -> float:
    """The temperature under which the labels are likeliest, to four digits.

    `scores` must come from images that the network wasn't trained on.
    """
    values = logits(network, scores)
    labels = np.asarray(labels)
    if labels.shape != (len(values),) or not np.isin(labels, range(network.class_count)).all():
        raise DataError(f"give each of the {len(values):,} images the index of its class")
    if not np.isfinite(values).all():
        raise DataError("some scores are NaN or infinite; leave out those images")
    if (mistakes := np.count_nonzero(values.argmax(axis=1) != labels)) < _FEWEST_MISTAKES:
        raise DataError(
            f"the model gets {mistakes} of the {len(labels):,} images wrong, and a temperature "
            f"needs {_FEWEST_MISTAKES} mistakes; give more images that it wasn't trained on"
        )
    truth = labels[:, None] == np.arange(network.class_count)
    # The loss is convex in 1 / temperature, so bisect on the sign of its slope.
    low, high = -float(_SEARCH_OCTAVES), float(_SEARCH_OCTAVES)
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        too_sure = ((_probabilities(network, values / 2**middle) - truth) * values).sum() > 0
        low, high = (middle, high) if too_sure else (low, middle)
    if math.isclose(low, _SEARCH_OCTAVES):
        raise DataError(
            "the scores tell nothing about these labels; check that they are the right ones"
        )
    return float(f"{2**low:.4g}")


def calibration_error(shares: np.ndarray, labels: np.ndarray) -> float:
    """The mean gap between the best class's probability and its accuracy, over equal bins."""
    claimed, right = shares.max(axis=1), shares.argmax(axis=1) == labels
    bins = (claimed * _BINS).astype(int).clip(max=_BINS - 1)
    return float(np.abs(np.bincount(bins, claimed - right)).sum() / len(labels))
