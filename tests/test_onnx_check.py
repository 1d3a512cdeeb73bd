"""The check is independent of the importer, and what once passed it wrongly is right or refused."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import bnn
from bnn import reference
from bnn.errors import DataError, ModelError
from bnn.network import PixelScale
from bnn.onnx import import_model, operators, rewrites
from bnn.onnx.check import Disagreement
from tests.onnx_graphs import QONNX, Graph, run, types


def with_node(graph, op, *constants, outputs, result, **attributes):
    """A model that ends in a node with several outputs, and gives the one named `result`."""
    model = graph.op(op, *constants, **attributes).model()
    model.graph.node[-1].output[:] = outputs
    model.graph.output[0].name = result
    return model


def qonnx_model(graph, op, *constants, **attributes):
    return graph.op(op, *constants, domain=QONNX, **attributes).model()


@pytest.mark.parametrize(
    ("op", "wrong", "spell"),
    [
        ("Greater", lambda _, x, y: x >= y, lambda g: g.compare("Greater")),
        ("Transpose", lambda _, x: x, lambda g: g.op("MatMul", of=["x", turned_weights(g)])),
        ("Tanh", lambda _, x: x, lambda g: g.op("Tanh").compare(threshold=0.7)),
        ("BipolarQuant", lambda _, x, scale: np.where(x > 0, scale, -scale), Graph.bipolar_quant),
        ("Quant", lambda _, x, *rest: np.floor(x.clip(-2, 1)), lambda g: g.quant(2, 1.0)),
    ],
)
def test_a_fault_in_the_importers_evaluator_is_caught(monkeypatch, op, wrong, spell):
    model = spell(Graph(6).op("Identity")).model()
    import_model(model)
    monkeypatch.setitem(operators._ADDED, op, wrong)
    with pytest.raises(Disagreement):
        import_model(model)


def turned_weights(graph):
    return graph.op("Transpose", of=[graph.signs(6, 6)]).last


def test_a_fault_in_a_rewrite_is_caught(monkeypatch):
    def drop_relu(graph):
        return rewrites._bypassing(graph, lambda node: node.op == "Relu" and node.inputs[0])

    monkeypatch.setattr(rewrites, "merge_duplicates", drop_relu)
    with pytest.raises(Disagreement):
        import_model(Graph(6).dense(4).op("Relu").model())


def test_only_the_last_bits_come_from_onnxruntime():
    ours = np.float32([1, 1, 0])
    theirs = np.float32([np.nextafter(ours[0], 2), 1.001, 0.5])
    assert operators._rounded_like(ours, theirs).tolist() == [theirs[0], 1, 0]


def test_weights_at_their_own_mean_get_onnxruntimes_sign():
    graph = Graph(300).compare()
    x, latent = graph.last, graph.rng.normal(size=(300, 40)).astype(np.float32)
    latent[0] = latent[1:].mean(axis=0)
    mean = graph.op("ReduceMean", of=[latent], axes=[0]).last
    graph.op("Sub", of=[latent, mean]).compare()
    assert graph.op("MatMul", of=[x, graph.last]).imported().layers[1].binary


def test_telemetry_is_off_before_onnxruntime_loads(tmp_path):
    onnx.save(Graph(4).compare().dense(2).model(), tmp_path / "m.onnx")
    program = """
import os, sys
class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ["ORT_DISABLE_TELEMETRY"])
sys.meta_path.insert(0, Watcher())
from bnn.onnx import import_model
import_model(sys.argv[1])
"""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "0"}
    command = [sys.executable, "-c", program, tmp_path / "m.onnx"]
    assert subprocess.run(command, env=environment, capture_output=True, text=True).stderr == "1\n"


def test_a_file_that_onnxruntime_rejects_whole_is_still_checked():
    model = Graph(4).bipolar_quant().dense(3).model()
    model.ir_version = 99
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(model.graph.output[0].name, TensorProto.FLOAT, [7, 7, 7])
    )
    assert types(import_model(model)) == "step gemm"


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axes", [[-2, -1], [-1, -2], [2, 1], [2, 0], [-1, 0], [-3, -2]])
def test_unsqueeze_and_squeeze_take_their_axes_all_at_once(opset, axes):
    def moved(graph, op, x, axes):
        given = {"of": [x, np.array(axes)]} if opset >= 13 else {"of": [x], "axes": axes}
        return graph.op(op, **given)

    graph = Graph(4, 4, 4, opset=opset)
    moved(graph, "Unsqueeze", np.arange(4.0), axes).op("Mul", "x").imported()
    graph = Graph(4, 4, 4, opset=opset)
    constant = np.expand_dims(np.arange(4.0), axes)[:, :, :, None]
    moved(graph, "Squeeze", constant, [axis - (axis < 0) for axis in axes]).op(
        "Mul", "x"
    ).imported()


def test_a_squeeze_without_axes_may_lose_the_batch_of_one_image():
    graph = Graph(4, 3, 3).op("GlobalAveragePool").op("Squeeze")
    graph.op("Gemm", graph.signs(4, 2)).imported()
    assert import_model(graph.op("ArgMax", axis=1).model()).score_count == 2


@pytest.mark.parametrize("opset", [7, 9, 13])
def test_further_outputs_put_an_old_batch_norm_in_training_mode(opset):
    def model(*further):
        graph, outputs = Graph(3, 4, 4, opset=opset), ["y", *further]
        return with_node(graph, "BatchNormalization", *np.ones((4, 3)), outputs=outputs, result="y")

    with pytest.raises(ModelError, match=r"training mode; call model\.eval"):
        import_model(model("mean", "var", "saved_mean", "saved_var"))
    import_model(model("", "", "", ""))


@pytest.mark.parametrize(
    ("message", "graph"),
    [
        ("random numbers", Graph(4).op("RandomUniformLike", of=[np.ones(4)]).op("Add", "x")),
        ("training mode", Graph(4).op("Not", of=[np.False_]).op("Dropout", of=["x", 0.5, "Not_0"])),
        ("each channel", Graph(2, 3, opset=7).op("BatchNormalization", *np.ones((4, 2, 3)))),
        ("last of equal scores", Graph(4).dense(3).op("ArgMax", axis=1, select_last_index=1)),
        ("holds the batch", Graph(4).dense(3).op("ArgMax")),
        ("ArgMin", Graph(4).dense(3).op("ArgMin", axis=1)),
        ("spans the batch", Graph(4).dense(1).op("Softmax", axis=0)),
        ("wraps or rounds", Graph(4, dtype=np.uint8, opset=14).op("Sub", np.uint8(3))),
        ("wraps or rounds", Graph(4, dtype=np.uint8, opset=14).op("Div", np.uint8(3))),
    ],
)
def test_what_would_give_other_answers_is_refused(message, graph):
    with pytest.raises(ModelError, match=message):
        import_model(graph.model())


@pytest.mark.parametrize(
    ("result", "attributes", "message"),
    [
        ("classes", {"largest": 0}, "smallest scores"),
        ("classes", {"axis": 0}, "holds the batch"),
        ("best", {}, "without their classes"),
    ],
)
def test_a_closing_topk_must_choose_the_largest_scores_classes(result, attributes, message):
    def model(result, **attributes):
        graph, outputs = Graph(5).dense(4), ["best", "classes"]
        return with_node(graph, "TopK", [1], outputs=outputs, result=result, **attributes)

    with pytest.raises(ModelError, match=message):
        import_model(model(result, **attributes))
    images = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    found = reference.scores(import_model(model("classes")), images).argmax(axis=1)
    np.testing.assert_array_equal(found, run(model("classes"), images)[0][:, 0])


@pytest.mark.parametrize(("op", "window"), [("MaxPool", {"kernel_shape": [2, 2]}), ("Dropout", {})])
def test_a_second_output_is_not_taken_for_the_first(op, window):
    model = with_node(Graph(1, 4, 4), op, outputs=["first", "second"], result="second", **window)
    with pytest.raises(ModelError, match=op):
        import_model(model)


def test_a_reduction_over_no_axes_may_do_nothing():
    Graph(2, 3, 3).op("Relu").op("ReduceSum", noop_with_empty_axes=1).imported()


def test_a_fixed_batch_is_checked_whole():
    """Here the second image is read in place of the first, which a batch of one can't show."""
    graph = Graph(4, batch=2).op("Slice", *np.array([[-1], [-9], [0], [-1]])).dense(3)
    with pytest.raises(Disagreement):
        import_model(graph.model())


THRESHOLDS = np.float32([[-1], [0], [1], [2]])


@pytest.mark.parametrize("layout", [{}, {"data_layout": "NCHW"}])
def test_a_multi_threshold_that_fits_two_axes_is_refused(layout):
    with pytest.raises(ModelError, match="data_layout to NCW or NWC"):
        import_model(qonnx_model(Graph(4, 4), "MultiThreshold", THRESHOLDS, **layout))


@pytest.mark.parametrize(
    ("shape", "layout", "thresholds", "axis"),
    [
        ((4, 4), "NCW", THRESHOLDS, 1),
        ((4, 4), "NWC", THRESHOLDS, 2),
        ((4, 5), "NCHW", THRESHOLDS, 1),
        ((5, 4), "NCHW", THRESHOLDS, 2),
        ((5, 4), None, THRESHOLDS, 2),
        ((4, 4), None, THRESHOLDS[:1], 1),
        ((4, 4, 4), None, THRESHOLDS, 1),
        ((4, 4, 4), "NHWC", THRESHOLDS, 3),
    ],
)
def test_a_multi_threshold_takes_the_axis_that_is_plain(shape, layout, thresholds, axis):
    graph = Graph(*shape)
    network = import_model(qonnx_model(graph, "MultiThreshold", thresholds, data_layout=layout))
    expected = np.moveaxis(np.moveaxis(graph.images, axis, -1) >= thresholds[:, 0], -1, axis)
    np.testing.assert_array_equal(reference.scores(network, graph.images), expected)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, [-4, -2, -2, 0, 1, 2, 3]),
        ({"narrow": 1}, [-3, -2, -2, 0, 1, 2, 3]),
        ({"signed": 0, "narrow": 1}, [0, 0, 0, 0, 1, 2, 6]),
        ({"rounding_mode": "floor"}, [-4, -3, -2, -1, 1, 2, 3]),
        ({"rounding_mode": "CEIL"}, [-4, -2, -1, 0, 2, 3, 3]),
        ({"rounding_mode": "UP"}, [-4, -3, -2, -1, 2, 3, 3]),
        ({"rounding_mode": "DOWN"}, [-4, -2, -1, 0, 1, 2, 3]),
        ({"rounding_mode": "HALF_UP"}, [-4, -3, -2, -1, 1, 3, 3]),
        ({"rounding_mode": "HALF_DOWN"}, [-4, -2, -2, 0, 1, 2, 3]),
    ],
)
def test_quant_follows_its_specification(attributes, expected):
    inputs = np.float32([[-9, -2.5, -1.6, -0.5, 1.1, 2.5, 9]])
    model = qonnx_model(Graph(7), "Quant", 1.0, 0.0, 3.0, **attributes)
    assert reference.scores(import_model(model, images=inputs), inputs).tolist() == [expected]


@pytest.mark.parametrize(
    ("activate", "warned"),
    [
        (lambda g: g.op("Clip", -1.0, 1.0), True),
        (lambda g: g.quant(5), True),
        (lambda g: g.quant(4), False),
        (Graph.compare, False),
    ],
)
def test_a_graph_without_low_bit_activations_is_pointed_out(command, caplog, activate, warned):
    model = activate(Graph(20).dense(6)).dense(3).model()
    import_model(model)
    assert ("x.data = " in caplog.text) == warned
    onnx.save(model, "m.onnx")
    result = command("import m.onnx --output a")
    assert ("no binary or low-bit" in result.out, "x.data = " in result.err) == (warned, warned)
    about = json.loads(command("import m.onnx --output b --json").out)
    assert about["low_bit_activations"] != warned


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_the_check_and_predict_scale_pixels_as_the_source_expects(fold, dtype):
    graph, mean, std = Graph(3, 5, 5), np.float32([0.5, 0.25, 0.4]), np.float32([0.2, 0.5, 0.3])
    model, scale = graph.quant(3).flatten().dense(4).model(), PixelScale(0, 1, (*mean,), (*std,))
    pixels = graph.rng.integers(0, 256, (9, 3, 5, 5), dtype=dtype)
    graph.images = (pixels.astype(np.float32) / 255 - mean[:, None, None]) / std[:, None, None]
    network = import_model(model, pixels=scale, uint8=fold, images=pixels)
    with bnn.load(network, device="cpu") as net:
        np.testing.assert_array_equal(net.predict(pixels), graph.values())


@pytest.mark.parametrize(
    ("images", "fold", "message"),
    [
        (np.full((2, 4), 200.0), False, "floats pass unscaled"),
        (np.full((2, 4), 0.5), True, "takes pixels 0..255"),
        (np.zeros((2, 5)), False, "have shape"),
        (np.zeros((0, 4)), False, "no images"),
    ],
)
def test_the_check_refuses_the_images_that_predict_would(images, fold, message):
    model = Graph(4).compare(threshold=0.5).model()
    with pytest.raises(DataError, match=message):
        import_model(model, pixels=PixelScale(0, 1), uint8=fold, images=images)


@pytest.mark.parametrize("scale", [PixelScale(1, 1), PixelScale(std=(0,)), PixelScale(np.nan)])
def test_a_scale_that_loses_the_pixels_is_refused(scale):
    with pytest.raises(ModelError, match=r"--input-range|--std"):
        import_model(Graph(4).compare().model(), pixels=scale)


def test_a_flat_colour_picture_needs_a_known_layout():
    model, scale = Graph(3 * 4 * 4).compare(threshold=0.5).dense(2).model(), PixelScale(0, 1)
    with pytest.raises(ModelError, match="--layout NCHW"):
        import_model(model, pixels=scale)
    assert import_model(model, pixels=scale, layout="NHWC").input.layout == "NHWC"
    for model.producer_name, layout in (("pytorch", "NCHW"), ("tf2onnx", "NHWC")):
        assert import_model(model, pixels=scale).input.layout == layout
