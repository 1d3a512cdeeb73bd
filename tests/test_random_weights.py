"""Random weights keep every layer's result depending on the image, at any size."""

import tracemalloc

import numpy as np
import pytest

from bnn import load_model, reference

CONV = "{type: conv, channels: 16, size: 3, padding: 1}"
STEP, POOL, SCALE = "{type: step}", "{type: maxpool, size: 2}", "{type: scale}"
RELU = "{type: relu}"
CLASSIFY = f"{{type: flatten}}, {{type: gemm, channels: 64}}, {STEP}"
PIXELS = "dtype: float32, pixels: {low: 0, high: 1, mean: [0.1, 0.5, 0.9], std: 0.2}"


@pytest.fixture
def model(tmp_path):
    def load(taken, *layers):
        text = f"version: 1\ninput: {{{taken}}}\nlayers: [{', '.join(layers)}]"
        (tmp_path / "model.yaml").write_text(text)
        return load_model(tmp_path, random_weights=True)

    return load


def outputs(network, count=32):
    images = np.random.default_rng(7).integers(0, 256, (count, *network.input.shape), np.uint8)
    return reference.activations(network, images)


@pytest.mark.parametrize(
    ("taken", "layers"),
    [
        ("shape: [16, 16, 3]", [CONV, POOL, STEP, CONV, STEP, POOL, CLASSIFY]),
        (f"shape: [3, 8, 8], layout: NCHW, {PIXELS}", [STEP, CONV, STEP, CLASSIFY]),
        ("shape: [8, 8, 1]", [CONV, SCALE, RELU, STEP, CONV, "{type: globalavgpool}", STEP]),
        ("shape: [8, 8, 1]", [CONV, STEP] * 40),
        ("shape: [200, 150, 3]", [CONV, STEP, POOL, CONV, POOL, STEP]),
    ],
    ids=["plain", "scaled pixels", "relu", "deep", "cropped"],
)
def test_about_half_of_each_channels_bits_are_set(model, taken, layers):
    network = model(taken, *layers)
    found = outputs(network, 4 if "200" in taken else 64)
    for layer in (each for each in network.layers if each.type == "step"):
        shares = (found[layer.name] > 0).mean((0, 1, 2))
        assert np.mean((shares > 0.1) & (shares < 0.9)) > 0.8, layer.name


def test_a_quantize_uses_its_levels_alike_and_a_scale_normalises(model):
    found = outputs(model("shape: [12, 12, 3]", CONV, "{type: quantize, levels: 4}", CONV, SCALE))
    np.testing.assert_allclose(np.bincount(found["L2"].ravel()) / found["L2"].size, 0.25, atol=0.02)
    np.testing.assert_allclose(found["L4"].std((0, 1, 2)), 1, atol=0.1)
    np.testing.assert_allclose(found["L4"].mean((0, 1, 2)), 0, atol=0.3)


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ("4096, 4096, 3", ["{type: conv, channels: 8, size: 7}", STEP, "{type: globalavgpool}"]),
        ("2048, 2048, 1", ["{type: maxpool, size: 2000}", STEP]),
        ("8, 8, 1", ["{type: conv, channels: 1, size: 1, padding: 4000}", STEP]),
        ("1000000", [STEP, "{type: gemm, channels: 2}", SCALE]),
        ("128, 128, 16", ["{type: quantize, levels: 256}"]),
        ("64, 64, 16", [RELU] * 300),
    ],
)
def test_a_huge_model_is_calibrated_in_little_memory(model, shape, layers):
    tracemalloc.start()
    try:
        model(f"shape: [{shape}]", *layers)
        assert tracemalloc.get_traced_memory()[1] < 250 << 20
    finally:
        tracemalloc.stop()


def test_sums_that_overflow_float32_leave_the_parameters_finite(model):
    sums = ["{type: gemm, channels: 64}"] * 60
    scale = model("shape: [64], dtype: float32", *sums, SCALE).layers[-1]
    assert np.isfinite([scale.scale, scale.shift]).all()
