"""Networks as PyTorch modules, against the reference."""

import copy
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch", reason="the torch extra isn't installed")

import torch
from cases import CASES, Builder
from ends_cases import assert_same, branching, enlarging

from bnn import DataError, ModelError, layers, load, load_model, reference, to_torch
from bnn.pytorch.layers import layer_module
from bnn.pytorch.modules import NetworkModule

STORED = Path(__file__).parent / "stored" / "version1"


def check_each_layer(network, images):
    """On the reference's own inputs, so that a float's rounding can't flip a later bit."""
    values = reference.activations(network, images)
    for layer in network.layers:
        inputs = [torch.tensor(values[name]).double().permute(0, 3, 1, 2) for name in layer.inputs]
        found = layer_module(layer, torch.float64)(*inputs).permute(0, 2, 3, 1)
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
    scores = NetworkModule(network, torch.float64)(torch.from_numpy(images))
    np.testing.assert_array_equal(scores, reference.scores(network, images))


def test_a_network_with_branches_compiles_as_one_graph():
    network, images = CASES["branching"](1, tiny=True)
    forward, images = NetworkModule(network), torch.from_numpy(images)
    whole = torch.compile(forward, fullgraph=True, backend="eager")
    assert torch.equal(whole(images), forward(images))


def test_an_unknown_layer_is_refused_by_name():
    @dataclass(frozen=True, eq=False)
    class Swirl(layers.Layer):
        type = "swirl"
        output = lower = None

    with pytest.raises(ModelError, match="layer L7: swirl"):
        layer_module(Swirl(name="L7"))


@pytest.mark.parametrize("kernels", [True, False])
def test_several_inputs_go_in_order_or_by_name(kernels):
    network, images = branching(1)
    module, wanted = to_torch(network, kernels=kernels), reference.scores(network, images)
    tensors = {name: torch.from_numpy(array) for name, array in images.items()}
    first, *others = tensors.values()
    named = {"scaled": tensors["scaled"], "row": tensors["row"]}
    for found in (module(first, *others), module(tensors), module(first, **named)):
        assert {type(output) for output in found.values()} == {torch.Tensor}
        assert_same(found, wanted)
    for wrong in ([first], [first[:2], *others], [images["input"], *others]):
        with pytest.raises(DataError):
            module(*wrong)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_module_works_among_others_and_refuses_what_it_would_mangle(kernels):
    images = torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    with load(enlarging(), device="cpu") as net:
        module = torch.nn.Sequential(to_torch(net, kernels=kernels), torch.nn.Identity())
        wanted = images.repeat_interleave(2, 3).float()
        for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert torch.equal(each(images), wanted)
        assert module(images[:0]).shape == (0, 3, 4, 10)
        with pytest.raises(DataError, match="channels first"):
            module(images.permute(0, 2, 3, 1))
        with pytest.raises(DataError, match="pixels"):
            module(images / 255)


def test_kernels_take_what_earlier_modules_give():
    network, _ = Builder(0, (4, 4, 8), dtype="float32").step().flatten().gemm(3).done()
    images = torch.randn(5, 8, 4, 4, requires_grad=True).bfloat16().permute(0, 2, 3, 1)
    wanted = reference.scores(network, images.detach().float().numpy())
    np.testing.assert_array_equal(to_torch(network)(images), wanted)


@pytest.mark.parametrize("family", CASES)
def test_plain_modules_can_be_saved_and_moved(family):
    network, images = CASES[family](2, tiny=True)
    module = pickle.loads(pickle.dumps(to_torch(network, kernels=False)))
    images = torch.from_numpy(images)
    found = module.double()(images)
    torch.testing.assert_close(found, NetworkModule(network, torch.float64)(images))
    assert module.to("meta")(images.to("meta")).shape == found.shape
