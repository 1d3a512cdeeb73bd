"""Quantisers of many levels give the reference's very levels, by arithmetic where they can."""

import numpy as np
import pytest
from test_cpu_kernels import target  # noqa: F401

import bnn
from bnn import layers, reference
from bnn.kernels.cpu.epilogue import _doubt
from bnn.network import Input, Network

pytestmark = pytest.mark.usefixtures("target")


def checked_levels(chain, images):
    network = Network(Input(images.shape[1:], images.dtype.name), chain)
    scores = bnn.load(network, "cpu").predict(images)
    np.testing.assert_array_equal(scores, reference.scores(network, images))
    return network.lowered(network.layers[-1])


@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize(("count", "jitter"), [(255, 0), (255, 0.2), (255, 30), (8, 0), (15, 0.4)])
def test_floats_on_either_side_of_every_threshold(channels, count, jitter):
    rng = np.random.default_rng(0)
    steps = np.arange(count) - 100 + jitter * rng.uniform(-1, 1, (channels, count))
    thresholds = np.float32(steps * 10 ** rng.uniform(-6, 6, (channels, 1)))
    near = [np.nextafter(thresholds, -np.inf), thresholds, np.nextafter(thresholds, np.inf)]
    images = np.concatenate([*near, 1e29 * thresholds], axis=1)
    # One channel at a time too, so that no neighbour's doubt hides a wrong estimate.
    alone = np.where(np.arange(channels)[:, None] == 1, images, -1e30)
    images = np.stack([images.T, alone.T]).reshape(2, 4, -1, channels)
    quantize = layers.Quantize(thresholds, np.arange(channels) % 3 == 1, low=-128)
    assert (checked_levels([quantize], images).guess() is None) == (jitter == 30)


@pytest.mark.parametrize("clipped", [False, True])
def test_whole_numbers_need_no_thresholds(clipped):
    """Lines that are steep, flat, or leave the input's range, rounded as an import rounds them."""
    rng = np.random.default_rng(0)
    spacing, start = 10 ** rng.uniform(-3, 3, (70, 1)), rng.uniform(-300, 400, (70, 1))
    thresholds = np.ceil(start + spacing * (np.arange(255) - rng.integers(255, size=(70, 1))))
    thresholds = (thresholds.clip(-1, 256) if clipped else thresholds).astype(int)
    images = np.arange(256, dtype=np.uint8).repeat(70).reshape(1, 16, 16, 70)
    levels = checked_levels([layers.Quantize(thresholds, rng.random(70) < 0.5)], images)
    assert (_doubt(levels, *levels.guess()) < 0).all()


def test_sums_that_float32_rounds():
    weights = np.r_[np.full(600, 127), 1][None]
    images = np.full((256, 601), 255, np.uint8)
    images[:, -1] = np.arange(256)
    thresholds = 600 * 127 * 255 + 7 * np.arange(40)[None]
    assert checked_levels([layers.Gemm(weights), layers.Quantize(thresholds)], images).guess()


@pytest.mark.parametrize("end", [-np.inf, np.inf])
def test_infinite_thresholds(end):
    thresholds = np.array([np.r_[end, np.arange(20)], np.full(21, end)])
    checked_levels(
        [layers.Quantize(thresholds)], np.linspace(-3, 23, 200, dtype="f").reshape(-1, 2)
    )
