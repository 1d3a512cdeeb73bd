"""Views, resizes, gates and functions, in model files and in exported graphs."""

import numpy as np
import onnx
import pytest
from cases import CASES, Builder, check, everywhere

import bnn
from bnn import layers, reference
from bnn.errors import ModelError
from bnn.onnx.exporter import export_model
from bnn.onnx.runtime import onnxruntime


def exported(network, images):
    model, wanted = export_model(network), reference.scores(network, images)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime().InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {"input": images})
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, atol=1e-5 * abs(wanted).max())
    return model


@pytest.mark.parametrize("seed", range(6))
def test_exported_views_agree_with_onnxruntime(seed):
    for shape in (5, 4, 8), (12,):
        build = Builder(seed, shape)
        exported(*build.random_view().random_view().random_view().done())


@pytest.mark.parametrize("shape", [(3, 4, 5), (7,)])
@pytest.mark.parametrize("function", layers.Function.__subclasses__())
def test_exported_gates_agree_with_onnxruntime(function, shape):
    build = Builder(0, shape).add(layers.Scale, *np.full((2, shape[-1]), 0.01))
    trunk = build.last
    pools = [layers.ChannelMean, layers.ChannelMax, layers.GlobalAvgPool]
    for join, pool in zip(layers.Arithmetic.__subclasses__(), 2 * pools, strict=True):
        before, gate = build.last, build.add(pool, inputs=(trunk,)).add(function).last
        build.add(join, inputs=(before, gate))
    exported(*build.done())


@pytest.mark.parametrize(
    ("coordinates", "is_standard"),
    [
        (np.clip((np.arange(12) + 0.5) / 3 - 0.5, 0, 3), True),
        (np.linspace(0, 3, 9), True),
        (np.minimum(np.arange(8) / 2, 3), True),
        (np.array([2.5, 0.125, 3]), False),
    ],
)
def test_a_resize_is_exported_as_one_where_it_can_be(coordinates, is_standard):
    model = exported(*Builder(0, (4, 4, 3)).add(layers.Resize, coordinates, coordinates).done())
    assert ("Resize" in {node.op_type for node in model.graph.node}) == is_standard


def test_a_large_gather_is_exported_in_few_bytes():
    tables = 64 * np.arange(64), np.arange(64), np.r_[4096 * np.arange(64), -1]
    assert exported(*Builder(0, (64, 64, 64)).add(layers.Gather, *tables).done()).ByteSize() < 4000


@pytest.mark.parametrize("family", ["gating", "view", "wide"])
@pytest.mark.parametrize("seed", range(5))
def test_models_come_back_with_their_own_or_with_random_weights(tmp_path, family, seed):
    network, images = CASES[family](seed, tiny=True)
    bnn.save_model(network, tmp_path)
    found = reference.scores(bnn.load_model(tmp_path), images)
    np.testing.assert_array_equal(found, reference.scores(network, images))
    untrained = bnn.load_model(tmp_path, random_weights=True)
    assert [x.shape for x in untrained.values.values()] == [
        x.shape for x in network.values.values()
    ]


def written(folder, *entries):
    (folder / "model.yaml").write_text(
        f"version: 1\ninput: {{shape: [6, 6, 3]}}\nlayers: [{', '.join(entries)}]"
    )
    return folder


def test_random_weights_keep_a_variance_positive(tmp_path):
    entries = [
        "{type: gather, shape: [4, 9, 5]}",
        "{type: resize, size: 7, name: x}",
        "{type: multiply, inputs: [x, x]}",
        *(f"{{type: {kind}}}" for kind in ("channelmean", "scale")),
        "{type: sqrt, name: root}",
        "{type: divide, inputs: [x, root]}",
    ]
    network = bnn.load_model(written(tmp_path, *entries), random_weights=True)
    images = Builder(0, (6, 6, 3)).images
    assert reference.scores(network, images).std(axis=0).min() > 0
    check(network, images, everywhere(network))


@pytest.mark.parametrize(
    "entry",
    ["{type: gather, shape: [50000000, 50000000, 3]}", "{type: resize, size: 100000000}"],
)
def test_absurd_sizes_are_refused_before_any_array_is_made(tmp_path, monkeypatch, entry):
    monkeypatch.delattr("bnn.model_files.untrained.RandomParameters.arrays")
    with pytest.raises(ModelError, match="must hold between 1 and"):
        bnn.load_model(written(tmp_path, entry), random_weights=True)
