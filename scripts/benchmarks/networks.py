"""Seeded binary networks for benchmarks, in shapes that nobody tuned for.

Weights are random. Each threshold is near the median of what its channel sees, as after training,
so about half of all bits are set.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from bnn import layers, reference
from bnn.network import Input, Network
from bnn.values import Shape


def seeded_images(shape: tuple[int, ...], count: int, seed: int = 0) -> np.ndarray:
    """uint8 NHWC pictures of 4x4 patches under noise."""
    rng = np.random.default_rng(seed)
    height, width, channels = shape
    patches = rng.integers(0, 192, (count, height // 4 + 1, width // 4 + 1, channels), np.uint8)
    coarse = patches.repeat(4, axis=1).repeat(4, axis=2)[:, :height, :width]
    return coarse + rng.integers(0, 64, coarse.shape, np.uint8)


def images(network: Network, count: int, seed: int = 0) -> np.ndarray:
    return seeded_images(network.input.shape, count, seed)


class _Stack:
    """Layers in a row, and what the last one makes of a few images."""

    def __init__(self, shape: Shape) -> None:
        self.input = Input(shape)
        self.layers: list[layers.Layer] = []
        self.rng = np.random.default_rng(0)
        count = int(np.clip(12_000 // (shape[0] * shape[1]), 2, 16))
        self.seen = seeded_images(shape, count, seed=1).astype(np.int64)

    def _add(self, layer: layers.Layer) -> Self:
        self.layers.append(layer)
        self.seen = reference.evaluate(layer, [self.seen])
        return self

    def _signs(self, *shape: int) -> np.ndarray:
        return self.rng.choice(np.array([-1, 1], np.int8), (*shape, self.seen.shape[3]))

    def _step(self) -> Self:
        middle = np.median(self.seen, axis=(0, 1, 2))
        spread = (self.seen - middle).std()
        thresholds = middle + self.rng.normal(0, 0.25 * spread, len(middle))
        return self._add(layers.Step(thresholds.round().astype(np.int32)))

    def conv(self, channels: int, size: int = 3, stride: int = 1, pool: bool = False) -> Self:
        margin = size // 2
        weights = self._signs(channels, size, size)
        self._add(layers.Conv(weights, (stride, stride), (margin, margin, margin, margin)))
        if pool:
            self._add(layers.MaxPool())
        return self._step()

    def classify(self, *hidden: int, classes: int = 10) -> Network:
        self._add(layers.Flatten())
        for channels in hidden:
            self._add(layers.Gemm(self._signs(channels)))._step()
        self._add(layers.Gemm(self._signs(classes)))
        return Network(self.input, self.layers)


def mlp() -> Network:
    return _Stack((28, 28, 1)).classify(1024, 1024, 1024)


def odd_channels() -> Network:
    stack = _Stack((32, 32, 3)).conv(48).conv(96, pool=True).conv(96).conv(200, pool=True)
    return stack.conv(200, pool=True).classify(500, classes=43)


def five_by_five() -> Network:
    stack = _Stack((28, 28, 1)).conv(32, 5, pool=True).conv(64, 5, pool=True)
    return stack.conv(128, 5).classify(512)


def strided() -> Network:
    stack = _Stack((48, 48, 3)).conv(64, stride=2).conv(128, stride=2).conv(128, 1)
    return stack.conv(256, stride=2).conv(512, stride=2).classify(512, classes=100)


def image64() -> Network:
    stack = _Stack((64, 64, 3))
    for channels in (64, 128, 256, 384):
        stack.conv(channels, pool=True)
    return stack.classify(1024, classes=200)


def image224() -> Network:
    stack = _Stack((224, 224, 3)).conv(64, 7, stride=2, pool=True).conv(128, pool=True)
    stack.conv(256).conv(256, pool=True).conv(512, pool=True)
    return stack.conv(128, 1).classify(1024, classes=1000)


SHIPPED = ("fashion", "cifar10")
UNTUNED: dict[str, Callable[[], Network]] = {
    build.__name__: build for build in (mlp, odd_channels, five_by_five, strided, image64, image224)
}
