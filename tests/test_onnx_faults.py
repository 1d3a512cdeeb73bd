"""The faults that users of other binary engines report, with onnxruntime as the judge."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from bnn import reference
from bnn.model_files import save_model
from bnn.onnx import import_model
from tests.onnx_graphs import BINARISERS, Graph, types

BORDER = np.array([0, 0, 1, 2, 0, 0, 2, 1])


def test_padding_zeros_stay_zeros():
    network = Graph(5, 6, 6).compare().conv(4, pads=[1, 1, 1, 1]).imported()
    assert network.layers[1].pad_value == 0


@pytest.mark.parametrize("value", [0.0, 1.0, -1.0])
def test_a_pad_node_keeps_its_value(value):
    graph = Graph(5, 6, 6).compare().op("Pad", BORDER, value).conv(4).compare().flatten().dense(3)
    network = graph.imported()
    assert types(network) == "step conv step flatten gemm"
    assert (network.layers[1].pad_value, network.layers[1].padding) == (value, (1, 2, 2, 1))


def test_zeros_padded_before_the_binariser_become_its_answer_at_zero():
    network = Graph(5, 6, 6).op("Pad", BORDER).compare("Greater").conv(4).imported()
    assert network.layers[1].pad_value == -1


def test_zero_padding_of_zero_one_activations_is_a_clear_bit():
    network = Graph(5, 6, 6).multi_threshold([[0]]).conv(4, pads=[1, 1, 1, 1]).imported()
    assert network.layers[1].binary
    assert network.layers[1].pad_value == -1


def test_padding_comes_after_input_scaling():
    Graph(3, 6, 6).op("Mul", 2.0).op("Sub", 1.0).conv(4, pads=[1, 1, 1, 1]).imported()


def test_a_border_of_ones_inside_a_border_of_zeros():
    Graph(5, 6, 6).compare().op("Pad", BORDER, 1.0).conv(4, pads=[1, 1, 1, 1]).imported()


@pytest.mark.parametrize("channels", [1, 3, 31, 33, 65])
def test_channels_need_not_fill_words(channels):
    graph = Graph(channels, 5, 5).compare().conv(channels, pads=[1, 1, 1, 1]).batch_norm()
    network = graph.compare().flatten().dense(channels).compare().dense(7).imported()
    assert types(network) == "step conv step flatten gemm step gemm"


@pytest.mark.parametrize("name", BINARISERS)
def test_each_binariser_has_its_own_answer_at_zero(name):
    binarise, at_zero = BINARISERS[name]
    network = binarise(Graph(5)).imported()
    inputs = np.float32([[-1e-45, -0.0, 0.0, 1e-45, 1e30]])
    assert reference.scores(network, inputs).tolist() == [[-1, at_zero, at_zero, 1, 1]]
    network = binarise(Graph(6).compare().dense(9)).dense(4).imported()
    assert types(network) == "step gemm step gemm"
    assert network.layers[2].thresholds.dtype == np.int32


@pytest.mark.parametrize("name", BINARISERS)
def test_a_scale_for_each_channel_may_follow_a_binariser(name):
    graph = BINARISERS[name][0](Graph(3)).op("Mul", np.array([0.5, -2, 3]))
    assert types(graph.imported()) == "step scale"


def test_the_sign_of_a_relu_is_a_bit():
    graph = Graph(3).op("Relu").op("Sign").op("Mul", np.array([0.5, -2, 3]))
    assert types(graph.imported()) == "step scale"


def test_a_bare_sign_is_accepted_where_zero_cannot_occur():
    odd_sums = Graph(7).compare().dense(9).op("Sign").dense(4)
    off_zero = Graph(8).compare().dense(9).op("Add", 0.5).op("Sign").dense(4)
    assert types(odd_sums.imported()) == types(off_zero.imported()) == "step gemm step gemm"


@pytest.mark.parametrize(
    "graph",
    [
        Graph(8),
        Graph(8).compare().dense(9),
        Graph(1, 4, 4).compare().conv(2, pads=[1, 1, 1, 1]),  # odd inside, even at the border
    ],
)
def test_a_bare_sign_keeps_its_zero_where_that_can_occur(graph):
    network = graph.op("Sign").flatten().imported()
    assert set(reference.scores(network, graph.images).flat) == {-1, 0, 1}


@pytest.mark.parametrize(("side", "comparison"), [(1, "GreaterOrEqual"), (-1, "Greater")])
def test_the_user_chooses_the_side_of_a_bare_sign(side, comparison):
    bare = Graph(8).compare().dense(9).op("Neg").op("Sign").dense(4)
    meant = Graph(8).compare().dense(9).op("Neg").compare(comparison).dense(4)
    network = import_model(bare.model(), sign_zero=side)
    np.testing.assert_array_equal(reference.scores(network, meant.images), meant.values())


@pytest.mark.parametrize("order", ["pool norm step", "norm pool step", "norm step pool"])
def test_negative_and_zero_scales_across_a_pool(order):
    graph = Graph(3, 8, 8).compare().conv(6, pads=[1, 1, 1, 1])
    stages = {
        "pool": graph.pool,
        "norm": lambda: graph.batch_norm(np.array([1.5, -0.7, 0, -2, 0, 1])),
        "step": graph.compare,
    }
    for name in order.split():
        stages[name]()
    network = graph.flatten().dense(5).imported()
    assert len(network.layers) == 6
    assert all(network.values[layer.name].kind != "float" for layer in network.layers)


@pytest.mark.parametrize("perm", [[0, 1, 2, 3], [0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2]])
def test_dense_weights_follow_the_flatten_order(perm):
    graph = Graph(3, 5, 6).conv(4).compare().op("Transpose", perm=perm).flatten().dense(5)
    assert types(graph.imported()) == "conv step flatten gemm"


@pytest.mark.parametrize("threshold", [3e9, -3e9, 40000.0, 3e38, -np.inf])
def test_thresholds_beyond_every_sum_dont_overflow(threshold):
    graph = Graph(9).compare().dense(4).compare(threshold=np.array([0, 1, threshold, -threshold]))
    assert np.abs(graph.imported().layers[2].thresholds).max() <= 11


def test_a_tiny_scale_doesnt_overflow_its_threshold():
    Graph(9).compare().dense(40).batch_norm(scale=1e-30).compare().imported()


@pytest.mark.parametrize("comparison", ["Greater", "GreaterOrEqual"])
def test_thresholds_dont_move_by_float_rounding(comparison):
    """Each channel's exact threshold lies on a sum, so only rounding decides its side."""
    graph = Graph(1, dtype=np.uint8)
    graph.images = np.arange(256, dtype=np.uint8)[:, None]
    scale, at = graph.rng.normal(size=300), graph.rng.integers(0, 256, 300)
    graph.op("Cast", to=1).op("MatMul", np.ones((1, 300))).op("Mul", scale).op("Div", 3.0)
    network = graph.op("Sub", at * scale / 3).compare(comparison).imported()
    assert types(network) == "gemm step"


def test_batch_norm_rounds_as_onnxruntime_does():
    graph = Graph(1, dtype=np.uint8)
    graph.images = np.arange(256, dtype=np.uint8)[:, None]
    scale, variance = graph.rng.normal(size=300), graph.rng.random(300) * 100
    bias = graph.rng.integers(-9, 9, 300) * scale / np.sqrt(variance + 1e-5)
    graph.op("Cast", to=1).op("MatMul", np.ones((1, 300)))
    graph.op("BatchNormalization", scale, bias, np.full(300, 100.0), variance).compare().imported()


def test_a_dynamic_batch_and_its_shape_arithmetic():
    graph = Graph(2, 4, 4).conv(3).compare()
    bits = graph.last
    count = graph.op("Shape").op("Gather", np.int64(0)).op("Unsqueeze", np.array([0])).last
    shape = graph.op("Concat", of=[count, np.array([-1])], axis=0).last
    network = graph.op("Reshape", of=[bits, shape]).dense(5).imported()
    assert types(network) == "conv step flatten gemm"


@pytest.mark.parametrize("batch", [1, 3, 12])
def test_a_fixed_batch_is_freed(batch):
    def graph(batch, first):
        made = Graph(2, 4, 4, batch=batch)
        made.rng = np.random.default_rng(1)
        return made.conv(3).compare().op("Reshape", np.array([first, 12])).dense(5)

    network, free = graph(batch, batch).imported(), graph("N", -1)
    np.testing.assert_array_equal(reference.scores(network, free.images), free.values())


def test_packing_is_the_same_in_every_run(tmp_path):
    graph = Graph(3, 6, 6).conv(33).batch_norm().compare().flatten().dense(7)
    onnx.save(graph.model(), tmp_path / "m.onnx")
    save_model(graph.imported(), tmp_path / "here")
    command = [sys.executable, "-m", "bnn", "import", tmp_path / "m.onnx", "--output"]
    subprocess.run([*command, tmp_path / "there"], check=True, capture_output=True)
    for name in ("model.yaml", "weights.safetensors"):
        assert (tmp_path / "here" / name).read_bytes() == (tmp_path / "there" / name).read_bytes()
