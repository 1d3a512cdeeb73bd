"""Seeded parameters for a model that has none, so that it can be timed and verified.

Each channel's mean and spread are estimated from layer to layer, as if inputs were independent.
Thresholds are put near those means, so the bits keep depending on the image.
"""

import math
from statistics import NormalDist

import numpy as np

from bnn import layers
from bnn.model_files.schema import Array
from bnn.network import INPUT, Input
from bnn.packing import WORD_BITS, ceil_div, unpack_bits
from bnn.values import Value

_NOISE_MEAN, _NOISE_SPREAD = 127.5, 73.9  # of uniformly random pixels
_LARGEST = 1e30  # estimates stay finite in float32, however deep the network
_MOST_CHANNELS = 1 << 16  # beyond this, a concat's channels share one estimate

# Means and standard deviations. A short array repeats over the channels, so a flatten changes none.
Moments = tuple[np.ndarray, np.ndarray]


class RandomParameters:
    def __init__(self, taken: Input) -> None:
        self._random = np.random.default_rng(0)
        self._whole = {INPUT: taken.dtype == "uint8"}
        self._moments = {INPUT: _input_moments(taken)}

    def arrays(self, name: str, wanted: dict[str, Array], source: str) -> dict[str, np.ndarray]:
        return {field: self._array(field, array, source) for field, array in wanted.items()}

    def made(self, layer: layers.Layer, values: dict[str, Value]) -> None:
        sources = [self._moments[name] for name in layer.inputs]
        mean, spread = _moments(layer, sources, [values[name] for name in layer.inputs])
        self._moments[layer.name] = mean.clip(-_LARGEST, _LARGEST), spread.clip(1e-3, _LARGEST)
        self._whole[layer.name] = values[layer.name].kind != "float"

    def _array(self, field: str, wanted: Array, source: str) -> np.ndarray:
        random, shape = self._random, wanted.shape
        mean, spread = (np.resize(part, shape[0]) for part in self._moments[source])
        match field, wanted.storage:
            case "weights", "binary":
                count = math.prod(shape)
                words = random.integers(1 << WORD_BITS, size=ceil_div(count, WORD_BITS), dtype="u4")
                return unpack_bits(words, count).reshape(shape)
            case "weights", "integer":
                return random.integers(*wanted.range, shape, np.int8, endpoint=True)
            case "weights", _:
                return random.standard_normal(shape, np.float32) / math.prod(shape[1:]) ** 0.5
            case "thresholds", _:
                count = math.prod(shape[1:])
                even = [NormalDist().inv_cdf((k + 1) / (count + 1)) for k in range(count)]
                offsets = even + random.uniform(-0.2, 0.2, (shape[0], 1))
                found = (mean[:, None] + spread[:, None] * offsets).reshape(shape)
                whole = np.ceil(found).clip(-(2**30), 2**30).astype(np.int32)
                return whole if self._whole[source] else found
            case "below", _:
                return random.random(shape) < 0.25
            case "scale", _:
                return np.broadcast_to(1 / spread, shape)
            case "shift", _:
                return random.uniform(-0.2, 0.2, shape) - mean / spread
        return random.uniform(0.1, 0.4, shape)  # a slope


def _input_moments(taken: Input) -> Moments:
    mean, spread = _NOISE_MEAN, _NOISE_SPREAD
    if pixels := taken.pixels:
        step = (pixels.high - pixels.low) / 255
        mean = (pixels.low + mean * step - pixels.mean[0]) / pixels.std[0]
        spread = abs(spread * step / pixels.std[0])
    elif taken.dtype != "uint8":
        mean, spread = 0, 1
    return _same(float(np.clip(mean, -_LARGEST, _LARGEST)), float(np.clip(spread, 1e-3, _LARGEST)))


def _same(mean: float, spread: float) -> Moments:
    return np.array([mean], float), np.array([spread], float)


def _moments(layer: layers.Layer, inputs: list[Moments], sources: list[Value]) -> Moments:
    (mean, spread), source = inputs[0], sources[0]
    match layer:
        case layers.Weighted():
            groups = layer.groups if isinstance(layer, layers.Conv) else 1
            depth = layer.weights.shape[-1]
            weights = layer.weights.reshape(groups, len(layer.weights) // groups, -1, depth)
            mean, variance = (np.resize(x, (groups, depth)) for x in (mean, spread**2))
            mean = np.einsum("gotc,gc->go", weights, mean)
            variance = np.einsum("gotc,gotc,gc->go", weights, weights, variance)
            return mean.ravel(), np.sqrt(variance.ravel())
        case layers.MaxPool() if source.kind == "bits":
            mean = 1 - 2 * ((1 - mean) / 2) ** layer.window.taps
            return mean, np.sqrt(1 - mean**2)
        case layers.MaxPool():
            taps = layer.window.taps
            largest = NormalDist().inv_cdf((taps - 0.375) / (taps + 0.25))  # Blom's estimate
            return mean + largest * spread, spread / taps**0.25
        case layers.AvgPool():
            return mean, spread / layer.window.taps**0.5
        case layers.GlobalAvgPool():
            return mean, spread / (source.size / source.channels) ** 0.5
        case layers.Step() | layers.Scale():
            return _same(0, 1)
        case layers.Quantize():
            count = layer.thresholds.shape[1]
            return _same(layer.low + count / 2, (count * (count + 2) / 12) ** 0.5)
        case layers.Relu() | layers.Prelu():
            slope = layer.slope.mean() if isinstance(layer, layers.Prelu) else 0
            size = np.hypot(mean, 0.8 * spread)  # about the mean of |x|
            return ((1 + slope) * mean + (1 - slope) * size) / 2, (0.6 + 0.4 * slope) * spread
        case layers.Add():
            count = max(len(part) for moments in inputs for part in moments)
            means, spreads = ([np.resize(each[k], count) for each in inputs] for k in (0, 1))
            return means[0] + means[1], np.hypot(*spreads)
        case layers.Concat() if sum(value.channels for value in sources) <= _MOST_CHANNELS:
            pairs = list(zip(inputs, sources, strict=True))
            mean, spread = (
                np.concatenate([np.resize(each[k], value.channels) for each, value in pairs])
                for k in (0, 1)
            )
        case layers.Softmax():
            share = 1 / source.channels
            return _same(math.log(share), 1) if layer.log else _same(share, share)
    return mean, spread
