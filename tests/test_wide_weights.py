"""Weights of 5 to 8 bits."""

import cases
import numpy as np
import pytest

import bnn
from bnn import layers
from bnn.network import Input, Network
from bnn.plan import bitplanes


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        ([-128, 127], "int8"),
        ([-128, 128], "float32"),
        (np.uint8([0, 255]), "float32"),
        ([-15.0, 15.0], "int8"),
        ([-16.0, 15.0], "float32"),
    ],
)
def test_a_model_keeps_the_type_of_its_weights(tmp_path, weights, dtype):
    bnn.save_model(Network(Input((2,)), [layers.Gemm(np.array([weights]))]), tmp_path)
    (layer,) = bnn.load_model(tmp_path).layers
    assert layer.weights.dtype == dtype
    np.testing.assert_array_equal(layer.weights, [weights])


def test_stored_floats_that_are_whole_have_no_limit_on_their_sums(tmp_path):
    chain = [layers.Gemm(np.full((64, 64), 64.0)), layers.Gemm(np.ones((1, 64)))]
    chain.insert(1, layers.Gemm(np.full((64, 64), -128.0)))
    bnn.save_model(Network(Input((64,)), chain), tmp_path)
    assert "weights: float" in (tmp_path / "model.yaml").read_text()
    scores = bnn.load(tmp_path, "cpu").predict(np.full((1, 64), 128, np.uint8))
    assert scores.tolist() == [[-(2.0**38)]]


def test_two_distant_weights_are_one_bit_plane():
    build = cases.Builder(0, (4, 4, 40)).step()
    network, images = build.add(layers.Conv, build.rng.choice([-128, 127], (5, 3, 3, 40))).done()
    assert bitplanes.needs_planes(network.lowered(network.layers[1]), network.values["L1"])
    cases.check(network, images, cases.everywhere(network))
