"""Integer inputs, embeddings, norms and matmuls: on the CPU, in files, and in other frameworks."""

from dataclasses import astuple

import cases
import numpy as np
import onnx_graphs
import pytest
import token_cases

import bnn
from bnn import DataError, Input, ModelError, Network, layers, reference
from bnn.data import open_data
from bnn.onnx import export_model, import_model
from bnn.plan.planner import make_plan
from bnn.profiles import Placement

MODEL = """
version: 2
input: {shape: [6], dtype: int32, range: [0, 49]}
layers:
  - {type: embedding, rows: 50, channels: 8}
  - {type: layernorm}
  - {type: step, name: bits}
  - {type: matmul, inputs: [bits, bits], transpose: true, groups: 2}
  - {type: step, name: weights}
  - {type: matmul, inputs: [weights, bits], groups: 2, unsigned: [true, false]}
"""


# Even seeds multiply bits. Each odd one, with its other numbers, takes seconds to compile.
@pytest.mark.parametrize("seed", [1, 3, *range(0, 24, 2)])
def test_random_transformers(seed):
    network, images = token_cases.random_case(seed, count=1 + seed % 3)
    cases.check(network, images, cases.everywhere(network))


@pytest.mark.parametrize("joined", range(3))
def test_a_concat_of_bits_may_be_the_queries_keys_or_values(joined):
    build = cases.Builder(0, (1, 5, 8), "float32")
    bits, parts = build.step().last, []
    for part in range(3):
        sizes = (16, 16) if part == joined else (32,)
        names = [build.conv(size, (1, 1), source=bits).step().last for size in sizes]
        parts.append(build.add(layers.Concat, inputs=names).last if part == joined else names[0])
    build.add(layers.MatMul, True, inputs=parts[:2]).add(layers.Step, np.zeros(5))
    network, images = build.add(layers.MatMul, inputs=(build.last, parts[2])).done()
    cases.check(network, images, cases.everywhere(network))
    attention = make_plan(network, cases.everywhere(network, "gpu:0"), "gpu:0").launches[-1]
    assert {tensor.layout.element for tensor in attention.inputs} == {"bit"}


@pytest.mark.parametrize("unsigned", [*np.ndindex(2, 2)])
def test_the_reference_multiplies_each_head_of_each_window(unsigned):
    a, b = np.random.default_rng(0).choice([-1, 1], (2, 1, 2, 3, 8))
    found = reference.evaluate(layers.MatMul(True, 2, 2, unsigned), [a, b])
    a, b = (x.clip(0) if flag else x for x, flag in zip((a, b), unsigned, strict=True))
    np.testing.assert_array_equal(found[0, 1, :, 3:], a[0, 1, :, 4:] @ b[0, 1, :, 4:].T)


def test_a_written_model_runs_on_random_weights_and_data(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL)
    network = bnn.load_model(tmp_path, random_weights=True)
    ids = open_data("random", network).head(20)
    assert (ids.min(), ids.max()) == (0, 49)
    cases.check(network, ids, cases.everywhere(network))


@pytest.mark.parametrize("seed", [0, 1, 2, 5])
def test_files_and_onnx_keep_a_transformer(seed, tmp_path):
    network, ids = token_cases.random_case(seed, tiny=True)
    bnn.save_model(network, tmp_path)
    expected, model = reference.scores(network, ids), export_model(network)
    np.testing.assert_array_equal(reference.scores(bnn.load_model(tmp_path), ids), expected)
    again = import_model(model, images=ids)
    assert again.input.range == network.input.range
    assert onnx_graphs.types(again).count("matmul") == 2


def test_onnxruntime_and_pytorch_give_the_same_scores():
    network, ids = token_cases.every_kernel()
    expected = reference.scores(network, ids)
    (found,) = onnx_graphs.run(export_model(network), ids.astype(np.int64))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    torch = pytest.importorskip("torch")
    from bnn.pytorch.modules import NetworkModule

    np.testing.assert_allclose(NetworkModule(network)(torch.tensor(ids)), expected, atol=1e-4)


@pytest.fixture(scope="module")
def net():
    table = np.arange(20).reshape(10, 2)
    with bnn.load(Network(Input((3,), "int32", range=(0, 9)), [layers.Embedding(table)])) as net:
        yield net


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64, np.float32, bool])
def test_ids_may_be_of_any_type(net, dtype):
    assert net.predict(np.array([[1, 0, 1]], dtype)).tolist() == [[2, 3, 0, 1, 2, 3]]


@pytest.mark.parametrize("stray", [10, -1, 2**32, 0.5, np.uint8(10)])
def test_an_id_outside_the_table_is_refused(net, stray, tmp_path):
    ids = np.array([[0, stray, 9]], type(stray))
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(DataError, match=rf"holds {stray}, but .* whole numbers from 0 to 9"):
        net.predict(ids)
    with pytest.raises(DataError, match="whole numbers from 0 to 9"):
        open_data(tmp_path / "ids.npy", net.network).head(1)


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        (", range: [0, 49]", "", "go together"),
        ("[0, 49]", "[49, 0]", "must be .low, high."),
        ("rows: 50", "rows: 49", "spans 0..49, but its rows are 0..48"),
        ("int32, range: [0, 49]", "float32", "must be integers"),
        ("true, groups: 2", "true, groups: 3", "3 groups don't divide 8 channels"),
        ("true, groups: 2", "true, batches: 4", "4 batches don't divide 6 pixels"),
        ("transpose: true, ", "", "4 channels in a group, but the second has 6 pixels"),
        ("step, name: weights", "relu, name: weights", "two inputs of bits"),
        ("layernorm", "layernorm, epsilon: -1", "at least 0"),
        ("layernorm", "softmax, groups: 3", "3 groups don't divide"),
    ],
)
def test_faults_in_a_model_are_named(right, wrong, words, tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL.replace(right, wrong))
    with pytest.raises(ModelError, match=words):
        bnn.load_model(tmp_path, random_weights=True)


def gpu_launches(network, **placement):
    placements = [Placement("gpu:0", **placement)] * len(network.layers)
    launches = make_plan(network, placements, "gpu:0").launches
    return " ".join(type(launch.operation).__name__ for launch in launches[1:])


@pytest.mark.parametrize(
    ("extras", "expected"),
    [
        (["softmax"], "Dot Attention"),
        (["split", "bias", "softmax"], "Dot Attention"),
        (["key mask"], "Dot Pool Dot Attention"),
    ],
)
def test_attention_and_its_projections_are_a_launch_each(extras, expected):
    network, _ = token_cases.binary_attention(8, 2, 16, 16, extras=extras)
    assert gpu_launches(network) == expected
    for apart in ({"fuse": False}, {"kernel": "popcount"}, {"profile": "XY"}):
        assert gpu_launches(network, **apart).count("MatMul") == 2


def test_a_band_takes_the_place_of_a_gelus_stages():
    network, images = token_cases.banded(50, count=40)
    _, launch, _ = make_plan(network, cases.everywhere(network, "gpu:0"), "gpu:0").launches
    bound, flip, span = astuple(launch.threshold)
    sums = reference.scores(Network(network.input, network.layers[:2]), images).reshape(-1, 50)
    bits = ((sums >= bound) & (sums < bound + span)) ^ flip
    assert not launch.stages
    np.testing.assert_array_equal(bits, reference.scores(network, images).reshape(-1, 50) > 0)
