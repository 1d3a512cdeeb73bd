"""Each way of spelling a layer imports as that layer, and what has none is refused by name."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from bnn import reference
from bnn.errors import ModelError
from bnn.network import Network, PixelScale
from bnn.onnx import export_model, import_model
from bnn.onnx.check import Disagreement, check, seeded_images
from bnn.onnx.conversion import convert
from tests.onnx_graphs import Graph, types

SAME = {"pads": [1, 1, 1, 1]}


def bits(*shape, **options):
    return Graph(*shape, **options).compare()


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("weights_first", [False, True])
def test_gemm_in_every_form(trans_a, trans_b, weights_first):
    graph = bits(7)
    weights, bias = graph.signs(7, 5), np.arange(5.0)
    turn_x, turn_weights = (1 - trans_b, 1 - trans_a) if weights_first else (trans_a, trans_b)
    x = graph.op("Transpose").last if turn_x else graph.last
    weights = weights.T if turn_weights else weights
    inputs = [weights, x, bias[:, None]] if weights_first else [x, weights, bias]
    graph.op("Gemm", of=inputs, transA=trans_a, transB=trans_b, alpha=-0.5, beta=2.0)
    network = (graph.op("Transpose") if weights_first else graph).compare().imported()
    assert types(network) == "step gemm step"


def test_weights_are_binary_however_they_are_spelled():
    def imported(spell):
        graph = bits(40)
        x, latent = graph.last, graph.rng.normal(size=(40, 6)).astype(np.float32)
        spell(graph.op("Identity", of=[latent]), latent)
        gemm = graph.op("MatMul", of=[x, graph.last]).imported().layers[1]
        np.testing.assert_array_equal(gemm.weights.T, np.sign(latent))

    imported(lambda g, _: g.op("Sign"))
    imported(lambda g, _: g.bipolar_quant(0.1))
    imported(lambda g, _: g.quant(1, scale=0.3))
    imported(lambda g, _: g.op("Greater", 0.0).op("Cast", to=1).op("Mul", 2.0).op("Sub", 1.0))
    imported(lambda g, w: g.op("Sign").op("Mul", abs(w).mean(0)).op("Sub", w).op("Add", w))


def test_xnor_popcount_counts_matches():
    graph = Graph(33).multi_threshold([[0]])
    weights = graph.rng.integers(2, size=(33, 5)).astype(np.float32)

    def matches():
        graph.op("Unsqueeze", np.array([2])).op("Equal", weights).op("Cast", to=1)
        graph.op("ReduceSum", np.array([1]), keepdims=0)

    network = graph.qonnx("XnorPopcountMatMul", weights, spelled=matches).imported()
    assert network.layers[1].binary


@pytest.mark.parametrize("width", [2, 3, 4])
def test_quantised_layers_stay_whole_numbers(width):
    graph = Graph(3, 5, 5).quant(width, 0.75)
    x = graph.last
    weights = graph.op("Identity", of=[graph.rng.normal(size=(6, 3, 3, 3))]).quant(width, 0.3).last
    graph.op("Conv", of=[x, weights], **SAME).op("Add", 0.01).op("Relu").quant(width, 0.7, signed=0)
    network = graph.flatten().dense(4).imported()
    assert types(network) == "quantize conv quantize flatten gemm scale"
    assert network.layers[2].thresholds.shape == (6, 2**width - 1)
    assert network.values["L5"].kind == "integer"


def test_quantize_and_dequantize_linear():
    graph = Graph(9).op("QuantizeLinear", 0.4, np.int8(0)).op("Clip", np.int8(-2), np.int8(1))
    network = graph.op("DequantizeLinear", 0.4, np.int8(0)).dense(3).imported()
    assert (network.values["L1"].low, network.values["L1"].high) == (-2, 1)


def test_trunc_drops_low_bits():
    graph = bits(30).dense(9)

    def spelled():
        graph.op("Div", 4.0).op("Clip", -2.0, 1.0).op("Floor").op("Mul", 4.0)

    network = graph.qonnx("Trunc", 1.0, 0.0, 6.0, 4.0, 2.0, spelled=spelled).dense(2).imported()
    assert types(network) == "step gemm quantize gemm scale"


def test_a_sum_of_signs_is_ternary():
    graph = bits(8).dense(9)
    sides = [graph.op("Add", of=["MatMul_2", shift]).op("Sign").last for shift in (-1.5, 1.5)]
    assert types(graph.op("Add", of=sides).op("Sign").imported()) == "step gemm quantize"


def test_input_scaling_leaves_the_first_sums_whole():
    graph = Graph(3, 6, 6).op("Div", 255.0).op("Sub", 0.47).conv(4).op("Add", 0.3).compare()
    network = graph.flatten().dense(2).imported().taking_bytes()
    assert types(network) == "conv step flatten gemm"
    assert network.values["L1"].kind == "integer"


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((3, 4, 5), "NCHW"), ((4, 5, 3), "NHWC"), ((60,), "NCHW"), ((60,), "NHWC")],
)
def test_folded_pixels_meet_a_quantiser_as_scaled_ones_do(shape, layout):
    graph, scale = Graph(*shape), PixelScale(-1, 1, (0.1, -0.2, 0.3), (0.5, 0.7, 0.3))
    model = graph.quant(4).flatten().dense(5).model()
    floats, folded = (
        import_model(model, pixels=scale, layout=layout, uint8=fold) for fold in (False, True)
    )
    pixels = graph.rng.integers(0, 256, (200, *shape), dtype=np.uint8)
    expected = reference.scores(floats, pixels)
    np.testing.assert_array_equal(reference.scores(folded, pixels), expected)


@pytest.mark.parametrize("low", [0, -1])
def test_folded_pixels_make_a_binary_first_layer_integer(low):
    graph = Graph(3, 6, 6).conv(4).op("Add", 0.001).compare().flatten().dense(5)
    network = import_model(graph.model(), pixels=PixelScale(low, 1), uint8=True)
    assert all(value.kind != "float" for value in network.values.values())
    pixels = graph.rng.integers(0, 256, (50, 3, 6, 6), dtype=np.uint8)
    graph.images = pixels / np.float32(255) * (1 - low) + low
    np.testing.assert_array_equal(reference.scores(network, pixels), graph.values())


def test_sums_too_large_for_integers_go_on_as_floats():
    graph = Graph(300, dtype=np.uint8).op("Cast", to=1).dense(300).dense(300).dense(2)
    assert types(graph.imported()) == "gemm gemm scale gemm"


@pytest.mark.parametrize(
    ("shape", "view", "perm", "layout"),
    [
        ((4, 5, 3), None, [0, 3, 1, 2], "NHWC"),
        ((6, 5, 7), None, [0, 3, 1, 2], "NHWC"),
        ((3, 4, 5), None, [0, 1, 3, 2], "NCHW"),
        ((60,), (3, 4, 5), [0, 1, 2, 3], "NCHW"),
        ((60,), (4, 5, 3), [0, 3, 1, 2], "NHWC"),
        ((4, 5), (1, 4, 5), [0, 1, 2, 3], "NCHW"),
    ],
)
def test_the_input_keeps_its_shape_and_records_its_layout(shape, view, perm, layout):
    graph = Graph(*shape).op("Reshape", np.array([-1, *(view or shape)]))
    graph.op("Transpose", perm=perm).conv(2, (2, 3), pads=[0, 1, 1, 0], strides=[1, 2])
    network = graph.compare().flatten().dense(3).imported()
    assert (network.input.shape, network.input.layout) == (shape, layout)
    assert types(network) == "conv step flatten gemm"


def test_a_layout_is_taken_where_the_graph_doesnt_show_one():
    assert Graph(12).dense(3).imported(layout="NHWC").input.layout == "NHWC"
    with pytest.raises(ModelError, match="reads its input as NCHW"):
        Graph(3, 4, 4).conv(2).imported(layout="NHWC")


def test_one_dimensional_windows():
    graph = Graph(3, 12).conv(5, (3,), pads=[1, 0]).pool(size=(2,)).batch_norm().compare()
    graph.op("Unsqueeze", np.array([3])).pool(size=(2, 1)).flatten().dense(2)
    assert types(graph.imported()) == "conv maxpool step maxpool flatten gemm"


def test_a_batch_norm_after_a_flatten_still_becomes_integer_thresholds():
    network = bits(2, 5, 5).conv(3).op("Add", 0.5).flatten().batch_norm().compare().imported()
    assert network.layers[2].type == "flatten"
    assert network.layers[3].thresholds.dtype == np.int32


def slices(graph, starts, ends, axes, steps):
    return graph.op("Slice", *map(np.array, (starts, ends, axes, steps)))


def shuffle(graph):
    graph.op("Reshape", np.array([-1, 2, 2, 6, 6])).op("Transpose", perm=[0, 2, 1, 3, 4])
    return graph.op("Reshape", np.array([-1, 4, 6, 6]))


def parameter_free_shortcut(graph):
    trunk = graph.last
    main = graph.compare().conv(8, strides=[2, 2], **SAME).last
    slices(graph.op("Identity", of=[trunk]), [0, 0], [6, 6], [2, 3], [2, 2])
    return graph.op("Pad", np.array([0, 2, 0, 0, 0, 2, 0, 0])).op("Add", main)


def joined_rows(graph):
    trunk = graph.last
    pooled = graph.pool().compare().flatten().last
    return graph.op("Flatten", of=[trunk]).compare().op("Concat", pooled, axis=1).dense(3)


PAD = np.array([0, 0, 1, 1, 0, 0, 1, 1])
REARRANGEMENTS = {
    "an NCHW output": lambda g: g,
    "reversed channels": lambda g: slices(g, [-1], [-9], [1], [-1]).conv(2),
    "a shuffle before groups": lambda g: shuffle(g.compare()).conv(4, group=2),
    "a crop": lambda g: slices(g, [1, 2], [5, 6], [2, 3], [1, 1]).conv(2),
    "chosen scores": lambda g: g.flatten().op("Gather", np.array([7, 3, 3]), axis=1),
    "a shortcut without weights": parameter_free_shortcut,
    "joined rows": joined_rows,
    "padding, then a max pool": lambda g: g.op("Pad", PAD).pool(size=(3, 3)),
    "padding that can't win": lambda g: g.op("Relu").op("Pad", PAD).pool(size=(3, 3)),
    "padding, then a mean": lambda g: g.op("Pad", PAD).pool("AveragePool", (3, 3)),
    "a mean of pixels": lambda g: g.op("ReduceMean", axes=[2, 3], keepdims=0),
    "a mean of rows": lambda g: g.op("ReduceMean", axes=[-1]).op("ReduceMax", axes=[2]),
    "a sum of pixels": lambda g: g.op("ReduceSum", np.array([2, 3])),
    "a product at each pixel": lambda g: g.op("Transpose", perm=[0, 2, 3, 1]).dense(3),
    "a softmax at each pixel": lambda g: g.op("Softmax", axis=1),
    "an idle Expand": lambda g: g.op("Expand", np.array([1, 4, 6, 6])).conv(2),
    "space to depth": lambda g: g.op("SpaceToDepth", blocksize=2).flatten().dense(2),
    "hard tanh": lambda g: g.op("Mul", 0.1).op("Clip", -1.0, 1.0),
    "tanh before a binariser": lambda g: g.op("Tanh").compare(),
    "a bend before a binariser": lambda g: g.op("Abs").compare(threshold=4.0),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rarer_spellings(name):
    network = REARRANGEMENTS[name](bits(3, 6, 6).conv(4, **SAME)).imported()
    assert network.layers[1].binary


def test_an_old_softmax_spans_the_remaining_axes():
    assert types(Graph(2, 3, 3, opset=11).op("Softmax").imported()).startswith("flatten softmax")


def test_local_functions_are_inlined():
    graph = bits(5).dense(3)
    model = graph.model()
    body = [helper.make_node("Relu", ["a"], ["b"])]
    model.functions.append(
        helper.make_function("mine", "F", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("mine", 1))
    model.graph.node.append(helper.make_node("F", [graph.last], ["y"], domain="mine"))
    model.graph.output[0].name = "y"
    assert types(import_model(model)) == "step gemm relu"


def test_branches_come_in_the_order_that_fuses():
    graph = Graph(3, 8, 8)

    def floats(*shape):
        return graph.rng.normal(size=shape)

    trunk = graph.conv(4, weights=floats, **SAME).batch_norm().last
    main = graph.op("Add", 0.1).compare().conv(8, strides=[2, 2], **SAME).batch_norm().last
    graph.op("Identity", of=[trunk]).pool("AveragePool").conv(8, (1, 1), floats)
    trunk = graph.op("Add", of=[main, graph.last]).op("PRelu", floats(8, 1, 1)).last
    graph.compare().conv(8, **SAME).op("Add", trunk).op("GlobalAveragePool")
    assert types(graph.imported()) == (
        "conv scale step avgpool conv conv scale add prelu step conv add globalavgpool"
    )


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (-np.inf, 1e6), (0.5, np.inf), (1, -1)])
def test_a_clip_stays_one_layer_through_an_export(low, high):
    network = Graph(3, 4, 4).op("Clip", float(low), float(high)).imported()
    again = import_model(export_model(network))
    clips = [[x for x in each.layers if x.type == "clip"] for each in (network, again)]
    assert list(map(len, clips)) == [1, 1]
    images = np.random.default_rng(0).normal(0, 3, (4, 3, 4, 4)).astype(np.float32)
    assert np.array_equal(reference.scores(again, images), reference.scores(network, images))


def test_pixel_scale_and_classes_survive_an_export():
    network = Graph(3, 4, 4).flatten().dense(2).imported(pixels=PixelScale(0, 1, (0.5,), (0.2,)))
    again = import_model(export_model(replace(network, classes=["a, b", "é"])))
    assert (again.input, again.classes) == (network.input, ("a, b", "é"))


REFUSALS = {
    "Atan.*ahead of a binariser": lambda g: g.op("Atan"),
    "Mul.*NaN": lambda g: g.op("Mul", np.nan).compare(),
    "Conv.*must be constants": lambda g: g.op("Conv", "x"),
    "Conv.*don't fit": lambda g: g.op("Conv", g.signs(2, 4, 1, 1)),
    "Conv.*NaN": lambda g: g.op("Conv", np.full((2, 3, 1, 1), np.nan)),
    "Dropout.*training mode": lambda g: g.op("Dropout", 0.5, np.True_),
    "MaxPool.*dilated": lambda g: g.pool(dilations=[2, 2]),
    "ReduceMean.*not the batch": lambda g: g.op("ReduceMean", axes=[0, 2, 3]),
    "Softmax.*must span": lambda g: g.op("Softmax", axis=0),
    "Concat.*batch axis": lambda g: g.op("Concat", "x", axis=0),
    "Reshape.*malformed": lambda g: g.op("Reshape", np.array([1, 7])),
    "Relu.*nothing makes its input 'lost'": lambda g: g.op("Relu", of=["lost"]),
    "Add.*its own result": lambda g: g.op("Add", "Add_0"),
    "ConstantOfShape.*more than": lambda g: g.op("ConstantOfShape", of=[np.array([1 << 40])]),
    "BatchNormalization.*eval": lambda g: g.op(
        "BatchNormalization", *np.ones((4, 3)), training_mode=1
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_node_its_operator_and_the_reason(message):
    with pytest.raises(ModelError, match=rf"node '\w+' \({message}"):
        import_model(REFUSALS[message](Graph(3, 6, 6)).model())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Graph(3, 6, 6, opset=6).op("Relu").model(), "opset 6 is too old"),
        (Graph(3, dtype=np.float64).op("Relu").model(), "float32 or uint8"),
        (Graph(1, 2, 2, 2).op("Relu").model(), "one to three fixed sizes"),
    ],
)
def test_unusable_inputs_are_refused(model, message):
    with pytest.raises(ModelError, match=message):
        import_model(model)


@pytest.mark.parametrize(
    ("place", "spoil"),
    [
        (1, lambda conv: replace(conv, pad_value=1)),
        (2, lambda step: replace(step, thresholds=step.thresholds + 2)),
        (2, lambda step: replace(step, below=~step.below)),
        (4, lambda gemm: replace(gemm, weights=gemm.weights[:, ::-1])),
        (5, lambda scale: replace(scale, shift=scale.shift + 0.01)),
    ],
)
def test_the_check_catches_a_wrong_layer(place, spoil):
    graph = bits(4, 5, 5).conv(4, **SAME).compare().flatten().dense(3).op("Mul", 0.3)
    conversion = convert(graph.model())
    layers = list(conversion.network.layers)
    layers[place] = spoil(layers[place])
    spoiled = replace(conversion, network=Network(conversion.network.input, layers))
    with pytest.raises(Disagreement, match=r"layer L\d \(\w+\) disagrees"):
        check(spoiled, seeded_images(spoiled.network))


def test_the_check_allows_for_ties_that_the_sources_rounding_breaks():
    graph = bits(200)
    graph.dense(50, lambda *shape: 0.1 * graph.signs(*shape)).compare()
    network = import_model(graph.model())
    sums = reference.activations(network, graph.images)["L2"][:, 0, 0]
    differ = reference.scores(network, graph.images) != graph.values()
    assert differ.any()
    assert not sums[differ].any()
