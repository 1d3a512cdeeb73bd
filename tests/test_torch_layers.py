"""Networks as PyTorch functions, against the reference."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch", reason="the train extra isn't installed")

import torch
from cases import CASES, Builder
from torch_layers import layer_forward, network_forward

from bnn import layers, load_model, reference

STORED = Path(__file__).parent / "stored" / "version1"


def check_each_layer(network, images):
    """On the reference's own inputs, so that a float's rounding can't flip a later bit."""
    values = reference.activations(network, images)
    for layer in network.layers:
        inputs = [torch.tensor(values[name]).double().permute(0, 3, 1, 2) for name in layer.inputs]
        found = layer_forward(layer, torch.float64, "cpu")(*inputs).permute(0, 2, 3, 1)
        error = 1e-5 * (network.values[layer.name].kind == "float")
        np.testing.assert_allclose(found, values[layer.name], error, error, err_msg=layer.type)


@pytest.mark.parametrize("family", CASES)
def test_every_layer_of_random_networks_agrees(family):
    for seed in range(10):
        check_each_layer(*CASES[family](seed, tiny=True))


def test_every_layer_of_a_stored_model_agrees():
    check_each_layer(load_model(STORED), np.load(STORED / "expected.npz")["images"])


@pytest.mark.parametrize(
    "options",
    [{"dilation": (2, 3)}, {"groups": 3}, {"pad_value": -1}, {"padding": (0, 1, 2, 3)}],
    ids=str,
)
def test_a_convolutions_options_count(options):
    check_each_layer(*Builder(0, (9, 9, 6)).step().conv(12, **options).done())


@pytest.mark.parametrize(
    ("family", "seed"),
    [*(("binary", seed) for seed in range(6)), *(("scaled", seed) for seed in (0, 1, 2, 3, 5))],
)
def test_whole_networks_take_the_images_that_predict_takes(family, seed):
    network, images = CASES[family](seed, tiny=True)
    scores = network_forward(network, torch.float64, "cpu")(torch.from_numpy(images))
    np.testing.assert_array_equal(scores, reference.scores(network, images))


def test_a_network_with_branches_compiles_as_one_graph():
    network, images = CASES["branching"](1, tiny=True)
    forward, images = network_forward(network, torch.float32, "cpu"), torch.from_numpy(images)
    whole = torch.compile(forward, fullgraph=True, backend="eager")
    assert torch.equal(whole(images), forward(images))


def test_an_unknown_layer_is_refused_by_name():
    @dataclass(frozen=True, eq=False)
    class Swirl(layers.Layer):
        type = "swirl"
        output = lower = None

    with pytest.raises(NotImplementedError, match="layer L7: swirl"):
        layer_forward(Swirl(name="L7"), torch.float32, "cpu")
