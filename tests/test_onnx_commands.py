"""bnn import and bnn export, as users meet them."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import bnn
from bnn import reference
from bnn.config import load_config
from bnn.errors import ModelError
from bnn.onnx import conversion, import_model
from tests.onnx_graphs import Graph, run

MEAN, STD = np.float32([0.5, 0.25, 0.4]), np.float32([0.2, 0.5, 0.3])


@pytest.fixture
def graph(command):
    made = Graph(3, 6, 6).conv(5).batch_norm().compare().flatten().dense(4).op("Mul", 0.5)
    onnx.save(made.model(), "m.onnx")
    return made


def labelled_pictures(graph):
    """Pictures whose labels are the source's own answers, given torchvision's preprocessing."""
    pixels = graph.rng.integers(0, 256, (60, 6, 6, 3), dtype=np.uint8)
    fed = ((pixels / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2)
    np.savez("data.npz", images=pixels, labels=run(graph.model(), fed)[0].argmax(axis=1))


def test_import_writes_a_model_and_says_what_stayed_float(command, graph):
    result = command("import m.onnx --output out --classes a,b,c,d")
    assert result.status == 0
    assert "BatchNormalization, GreaterOrEqual, Where" in result.out
    assert "L1 conv, L5 scale (L1: integer when fed uint8; see --uint8)" in result.out
    assert "--input-range" in result.err
    with bnn.load("out/config.yaml", device="cpu") as net:
        assert net.network.classes == tuple("abcd")
        np.testing.assert_array_equal(net.predict(graph.images), graph.values())


def test_random_data_is_called_seeded(command, graph):
    assert "on 2 seeded inputs" in command("import m.onnx --output out --data random --limit 2").out


def test_many_float_layers_are_counted(command):
    graph = Graph(4).dense(3)
    for _ in range(5):
        graph.op("Relu").op("Sub", 1.0)
    onnx.save(graph.model(), "m.onnx")
    assert "L1 gemm; 5 relu, 5 scale" in command("import m.onnx --output out").out


def test_run_feeds_pictures_through_the_recorded_scale(command, graph):
    labelled_pictures(graph)
    scale = "--input-range 0,1 --mean 0.5,0.25,0.4 --std 0.2,0.5,0.3"
    result = command(f"import m.onnx --output out {scale} --data data.npz --json")
    assert json.loads(result.out)["check"]["accuracy"] == 1
    assert json.loads(command("run out/config.yaml --device cpu --json").out)["accuracy"] == 1


def test_uint8_folds_the_scale_into_the_model(command, graph):
    labelled_pictures(graph)
    scale = "--input-range 0,1 --mean 0.5,0.25,0.4 --std 0.2,0.5,0.3"
    assert "3x6x6 uint8" in command(f"import m.onnx --output out {scale} --uint8").out
    assert json.loads(command("run out --data data.npz --json").out)["accuracy"] == 1


@pytest.mark.parametrize(
    ("given", "message"), [("0,1", ""), ("0,255", "same values"), ("-1,0", "same values")]
)
@pytest.mark.parametrize("fold", ["", "--uint8"])
def test_a_range_that_saturates_the_first_step_is_noticed(command, given, message, fold):
    onnx.save(Graph(1, 4, 4).op("Sub", 0.5).compare().flatten().dense(3).model(), "m.onnx")
    notice = command(f"import m.onnx --output out --input-range {given} {fold}").err
    assert message in notice if message else not notice


def test_a_wrong_or_missing_range_is_never_silent(command, graph):
    labelled_pictures(graph)
    assert (
        "near chance" in command("import m.onnx --output a --input-range 9,0 --data data.npz").err
    )
    assert command("import m.onnx --output b").status == 0
    result = command("run b --data data.npz")
    assert (result.status, "--input-range" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input-range 1", "two different numbers"),
        ("--input-range 0,x", "takes numbers"),
        ("--input-range 0,nan", "finite numbers"),
        ("--input-range 1,1", "two different numbers"),
        ("--mean 0.5", "go with --input-range"),
        ("--input-range 0,1 --mean 1,2", "2 numbers, but the input has 3"),
        ("--input-range 0,1 --std 0", "must be positive"),
        ("--uint8", "needs --input-range"),
        ("--sign-zero 0", "one of +1, 1, -1"),
        ("--layout chw", "one of NCHW, NHWC"),
        ("--classes a,b", "2 class names for 4 scores"),
        ("--data nowhere", "nowhere"),
    ],
)
def test_bad_options_write_nothing(command, graph, options, message):
    result = command(f"import m.onnx --output out {options}")
    assert (result.status, message in result.err, Path("out").exists()) == (2, True, False)


def test_an_unsupported_graph_exits_2(command):
    onnx.save(Graph(4).op("Sin").dense(2).model(), "m.onnx")
    result = command("import m.onnx --output out")
    assert (result.status, Path("out").exists()) == (2, False)
    assert "m.onnx: node 'Sin_0' (Sin)" in result.err


def test_the_summary_counts_binary_layers_and_tells_of_kept_zeros(command):
    graph = Graph(8).op("Sign")
    onnx.save(graph.op("MatMul", graph.signs(8, 3) + 0.123).model(), "m.onnx")
    kept = command("import m.onnx --output kept").out
    assert "--sign-zero +1 or -1 is faster" in kept
    assert "0 of 1 conv and gemm layers" in kept
    sided = command("import m.onnx --output sided --sign-zero -1").out
    assert "made to give -1 at 0" in sided
    assert "1 of 1 conv and gemm layers" in sided
    assert "faster" not in sided


def test_a_disagreement_exits_1_and_writes_nothing(command, graph, monkeypatch):
    def spoiled(*arguments, convert=conversion.convert):
        right = convert(*arguments)
        *rest, last = right.network.layers
        wrong = replace(right.network, layers=[*rest, replace(last, shift=last.shift + 1)])
        return replace(right, network=wrong)

    monkeypatch.setattr(conversion, "convert", spoiled)
    result = command("import m.onnx --output out")
    assert (result.status, "disagrees" in result.err, Path("out").exists()) == (1, True, False)


@pytest.mark.parametrize("name", ["model.yaml", "weights.safetensors", "config.yaml"])
def test_nothing_is_overwritten_unasked(command, graph, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert command("import m.onnx --output out").status == 2
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]
    assert command("import m.onnx --output out --overwrite").status == 0
    assert len(load_config("out/config.yaml").network.layers) == 5


def test_every_truncation_is_refused(command):
    whole = Graph(3).compare().dense(2).model().SerializeToString()
    for length in range(len(whole)):
        Path("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(ModelError, match=r"cut\.onnx: .*cut short"):
            import_model("cut.onnx")


@pytest.mark.parametrize("name", ["missing.onnx", "."])
def test_an_unreadable_file_is_named(command, name):
    result = command(f"import {name} --output out")
    assert (result.status, f"{name}: can't be read" in result.err) == (2, True)


def test_a_compressed_file_is_read(command, graph):
    Path("m.onnx.gz").write_bytes(gzip.compress(Path("m.onnx").read_bytes()))
    assert command("import m.onnx.gz --output out").status == 0


@pytest.mark.parametrize("place", ["beside", "parent", "absolute", "link", "missing", "short"])
def test_external_data_must_lie_in_the_models_folder(command, graph, place):
    Path("in").mkdir()
    onnx.save(
        graph.model(), "in/m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    if place == "short":
        Path("in/w").write_bytes(Path("in/w").read_bytes()[:-5])
    elif place != "beside":
        outside = Path("in/w").rename("w").resolve()
        if place == "link":
            Path("in/w").symlink_to(outside)
        model = onnx.load("in/m.onnx", load_external_data=False)
        for tensor in model.graph.initializer:
            (entry,) = (entry for entry in tensor.external_data if entry.key == "location")
            entry.value = {"parent": "../w", "absolute": str(outside)}.get(place, "w")
        Path("in/m.onnx").write_bytes(model.SerializeToString())
    result = command("import in/m.onnx --output out")
    assert (result.status, "external data" in result.err) == (
        (0, False) if place == "beside" else (2, True)
    )


def test_an_export_named_gz_is_compressed(command, graph):
    for line in ("import m.onnx --output a", "export a --output a.onnx.gz"):
        assert command(line).status == 0
    assert command("import a.onnx.gz --output b").status == 0


def test_export_gives_onnxruntime_the_same_scores(command):
    assert command("export fashion_cpu --random-weights --output f.onnx").status == 0
    network = load_config("fashion_cpu", random_weights=True).network
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28, 1), dtype=np.uint8)
    scores = run(onnx.load("f.onnx"), images)[0]
    np.testing.assert_array_equal(scores, reference.scores(network, images))
    assert command("export fashion_cpu --random-weights --output f.onnx").status == 2
    again = import_model("f.onnx", images=images)
    assert [layer.type for layer in again.layers] == [layer.type for layer in network.layers]
