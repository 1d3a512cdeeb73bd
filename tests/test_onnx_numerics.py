"""Curves, binarisers and quantisers are imported by what they compute."""

import numpy as np
import pytest
from onnx import TensorProto

import bnn
from bnn import layers, reference
from bnn.errors import ModelError
from bnn.network import PixelScale
from bnn.onnx import export_model, import_model
from bnn.onnx.check import check
from bnn.onnx.conversion import convert
from bnn.onnx.files import read_model
from bnn.report.imports import import_json
from tests.onnx_graphs import Graph, types

SAME = {"pads": [1, 1, 1, 1]}

CURVES = {
    **{op: lambda g, op=op: g.op(op) for op in ("Sigmoid", "Tanh", "Erf", "Exp", "Softplus")},
    **{op: lambda g, op=op: g.op(op) for op in ("Softsign", "Selu", "Gelu", "Mish", "HardSwish")},
    **{op: lambda g, op=op: g.op(op, alpha=0.7) for op in ("Elu", "Celu", "HardSigmoid")},
    **{op: lambda g, op=op: g.op("Abs").op("Add", 0.5).op(op) for op in ("Sqrt", "Log")},
    **{f"x ** {p}": lambda g, p=p: g.op("Pow", p) for p in (0.0, 1.0, 2.0, 3.0)},
    **{f"|x| ** {p}": lambda g, p=p: g.op("Abs").op("Pow", p) for p in (0.5, 1.7)},
    "x ** -2": lambda g: g.op("Add", 9.0).op("Pow", -2.0),
    "2 ** x": lambda g: g.op("Pow", of=[2.0, g.last]),
    "Reciprocal": lambda g: g.op("Add", 9.0).op("Reciprocal"),
    "c / x": lambda g: g.op("Add", 9.0).op("Div", of=[g.rng.normal(size=(4, 1, 1)), g.last]),
    "Gelu by tanh": lambda g: g.op("Gelu", approximate="tanh"),
}


@pytest.mark.parametrize("curve", CURVES)
def test_a_curve_that_no_binariser_absorbs_becomes_layers(curve):
    graph = Graph(3, 4, 4, opset=20).conv(4).op("Mul", 0.1)
    CURVES[curve](graph).flatten().op("Mul", graph.rng.normal(size=16)).imported()


@pytest.mark.parametrize("curve", CURVES)
def test_a_binariser_follows_any_curve(curve):
    graph = Graph(3, 4, 4, opset=20).conv(4).op("Mul", 0.1)
    network = CURVES[curve](graph).compare(threshold=0.1234).flatten().dense(3).imported()
    if curve in ("Sigmoid", "Exp", "Softplus", "Elu", "Selu", "Celu"):
        assert types(network) == "conv step flatten gemm"


def floats(graph, channels=8, bias=True):
    """A float convolution, whose sums meet no round number."""
    graph.conv(channels, weights=lambda *shape: graph.rng.normal(size=shape) / 8, **SAME)
    return graph.op("Add", graph.rng.normal(size=(channels, 1, 1)) / 4) if bias else graph


def as_floats(graph):
    return graph.op("Cast", to=TensorProto.FLOAT)


def is_binary(network):
    """Whether the product with the most weights multiplies bits by bits."""
    products = [layer for layer in network.layers if isinstance(layer, layers.Weighted)]
    largest = max(products, key=lambda layer: layer.weights.size)
    return largest.binary and network.values[largest.inputs[0]].kind == "bits"


def band(g):
    x = g.last
    inside = g.op("Abs").op("Less", g.rng.uniform(0.2, 0.6, (8, 1, 1))).last
    return g.op("Greater", of=[x, 0.9]).op("Or", inside).op("Where", 1.0, -1.0)


def qkeras_binary(g):
    x, signs = g.last, g.op("Sign").last
    hard = g.op("Abs").op("Sub", of=[1.0, g.last]).op("Add", signs).last
    soft = g.op("Tanh", of=[x]).last
    return g.op("Neg").op("Add", hard).op("Add", soft)


def pairs(g, op="ArgMax", **attributes):
    floats(g, 16).op("Reshape", np.array([-1, 8, 2, 5, 5])).op(op, axis=2, **attributes)
    return as_floats(g).op("Reshape", np.array([-1, 8, 5, 5])).op("Mul", 2.0).op("Sub", 1.0)


def logic(g, op):
    first = g.op("Greater", 0.0).last
    return floats(g.op("Identity", of=["x"])).op("Less", 0.1).op(op, first).op("Where", 1.0, -1.0)


def masked_signs(g):
    above = as_floats(g.op("Greater", 0.0)).last
    return g.op("Sub", of=[1.0, above]).op("Neg").op("Add", above).op("Mul", 0.5)


SPELLINGS = {
    "a band": band,
    "two ranges": lambda g: g.op("Abs").op("Sub", 0.5).op("Abs").compare("Less", 0.2),
    "QKeras": qkeras_binary,
    "masks": masked_signs,
    "ArgMax": lambda g: pairs(g, keepdims=0),
    "ArgMin": lambda g: pairs(g, "ArgMin"),
    "the last of a tie": lambda g: pairs(g.op("Floor").op("Clip", 0.0, 0.0), select_last_index=1),
    **{op: lambda g, op=op: logic(g, op) for op in ("And", "Or", "Xor")},
    "a rounded sigmoid": lambda g: g.op("Sigmoid").op("Round").op("Mul", 2.0).op("Sub", 1.0),
    "a curve of bits": lambda g: g.compare().pool(size=(1, 1)).op("Gelu"),
    "the Sign of a pooled ReLU": lambda g: g.op("Relu").pool("AveragePool").op("Sign"),
    "a rounded mean": lambda g: g.op("Sigmoid").pool("AveragePool").op("Round"),
    "one tap": lambda g: g.compare().conv(8, (1, 1), group=8),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_binariser_is_known_by_what_it_computes(spelling):
    graph = SPELLINGS[spelling](floats(Graph(3, 5, 5, opset=20)))
    assert is_binary(graph.conv(40, **SAME).imported())


@pytest.mark.parametrize("source", [Graph, lambda size: Graph(6).compare().dense(size)])
def test_a_bands_edges_are_exact(source):
    graph = source(4)
    x = graph.last
    inside = graph.op("GreaterOrEqual", -2.0).last
    graph.op("Less", of=[x, np.array([2.0, 3, -2, 1e30])]).op("And", inside)
    assert types(graph.op("Where", 1.0, -1.0).imported()).endswith("minimum step")
    source(4).compare("Equal").imported()


def test_a_ternary_quantiser_made_of_masks_is_one_layer():
    graph = floats(Graph(3, 5, 5))
    x = graph.last
    mask = as_floats(graph.op("Abs").op("GreaterOrEqual", 0.3)).last
    graph.op("Sign", of=[x]).op("Mul", mask).flatten().dense(3)
    assert types(graph.imported()) == "conv scale quantize flatten gemm"


CHOICES = {
    "an assignment": lambda g, x: g.op("Greater", 0.0).op("Where", 1.0, x),
    "a mask": lambda g, x: as_floats(g.op("Greater", 0.2)).op("Mul", x),
    "an overflow": lambda g, x: g.op(
        "Where", of=[g.op("Less", 0.0).last, g.op("Mul", of=[x, 200.0]).op("Exp").last, x]
    ),
    "two branches": lambda g, x: g.op(
        "Where", of=[floats(g).op("Less", 0.0).last, x, floats(g.op("Relu", of=[x])).last]
    ),
    "a constant mask": lambda g, x: g.op("Where", of=[g.rng.random((8, 1, 1)) < 0.5, x, 2.0]),
    "a sum that cancels": lambda g, x: g.op("Sub", x).op("Add", 0.5),
    "logic on many levels": lambda g, x: g.op(
        "Xor", of=[g.op("Round").op("Sub", x).op("Less", 0.0).last, g.op("Less", of=[x, 0.1]).last]
    ).op("Where", 1.0, 3.0),
    "uneven levels": lambda g, x: g.quant(3).op("Tanh"),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_stairs_that_give_no_even_levels_become_floats(choice):
    graph = floats(Graph(3, 5, 5))
    CHOICES[choice](graph, graph.last).imported()


def test_a_choice_that_passes_over_nan_is_refused():
    graph = Graph(4).op("Log")
    graph.op("Where", of=[graph.op("Greater", of=["x", 0.0]).last, "Log_0", 0.0])
    with pytest.raises(ModelError, match=r"\(Where\).*NaN"):
        import_model(graph.model())


@pytest.mark.parametrize("op", ["Add", "Sub"])
def test_two_relus_of_one_value_are_a_prelu(op):
    graph = floats(Graph(3, 5, 5))
    x, slopes = graph.last, graph.rng.normal(size=(2, 8, 1, 1))
    rising = graph.op("Relu").op("Mul", slopes[0]).last
    graph.op("Neg", of=[x]).op("Relu").op("Mul", slopes[1]).op(op, rising).flatten().dense(2)
    assert types(graph.imported()) == "conv scale prelu scale flatten gemm"


def two_valued(graph):
    def weights(*shape):
        scale, centre = graph.rng.normal(size=(2, shape[0], *[1] * (len(shape) - 1))) / 8
        return graph.signs(*shape) * scale + centre

    return weights


@pytest.mark.parametrize("shift", [0.0, 0.37])
@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize(
    "geometry",
    [{}, SAME, {"pads": [2, 0, 1, 3], "strides": [2, 1], "dilations": [1, 2], "group": 2}],
)
def test_any_two_values_run_on_the_binary_kernels(shift, is_centred, geometry):
    graph = Graph(8, 6, 6).compare().op("Mul", 0.8).op("Add", shift * np.arange(8).reshape(8, 1, 1))
    network = graph.conv(
        6, weights=two_valued(graph) if is_centred else None, **geometry
    ).imported()
    assert is_binary(network)
    with bnn.load(network, "cpu") as net:
        found = net.predict(graph.images)
    np.testing.assert_allclose(found.ravel(), graph.values().ravel(), atol=1e-4)


def test_two_valued_dense_weights_run_on_the_binary_kernels():
    graph = Graph(4, 3, 3).compare().op("Add", 0.3).flatten()
    assert is_binary(graph.dense(5, lambda *shape: two_valued(graph)(*shape[::-1]).T).imported())


@pytest.mark.parametrize(("low", "high"), [(-16, 15), (-128, 127), (-127, 128), (-40, 215)])
def test_weights_of_up_to_8_bits_are_integers(low, high):
    graph = Graph(6, 5, 5).quant(8, scale=1 / 32)
    levels = graph.rng.integers(low, high, (4, 6, 3, 3))
    levels[:, 0, 0, :2] = low, high
    network = graph.op("Conv", levels / 512, **SAME).imported()
    assert network.layers[1].weights.dtype == np.int8
    assert network.values[network.layers[1].name].kind == "integer"


def rounded(mode):
    def halves_up(size):
        return np.floor(size + 0.5)

    sizes = {
        "DOWN": np.floor,
        "UP": np.ceil,
        "HALF_UP": halves_up,
        "HALF_DOWN": lambda x: np.ceil(x - 0.5),
    }
    if mode in sizes:
        return lambda x: np.sign(x) * sizes[mode](abs(x))
    return {"ROUND": np.rint, "FLOOR": np.floor, "CEIL": np.ceil}[mode]


@pytest.mark.parametrize("mode", ["ROUND", "FLOOR", "CEIL", "DOWN", "UP", "HALF_UP", "HALF_DOWN"])
def test_a_quantiser_wider_than_8_bits_rounds_in_floats(mode):
    graph = Graph(41)
    graph.qonnx(
        "Quant", 0.25, 3.0, 10.0, spelled=lambda: graph.op("Neg"), signed=1, rounding_mode=mode
    )
    network = import_model(graph.model())
    x = np.float32([np.arange(-20, 21) / 16, np.linspace(-200, 200, 41)])
    expected = (rounded(mode)(np.clip(4 * x + 3, -512, 511)) - 3) / 4
    for each in (network, import_model(export_model(network))):
        np.testing.assert_array_equal(reference.scores(each, x), expected)
    with bnn.load(network, "cpu") as net:
        np.testing.assert_array_equal(net.predict(x), expected)


WIDE = {
    "Quant": lambda g: g.quant(16, scale=2.0**-12),
    "int16": lambda g: g.op("QuantizeLinear", 2.0**-7, np.int16(5)).op(
        "DequantizeLinear", 2.0**-7, np.int16(5)
    ),
    "Floor": lambda g: g.op("Mul", 64.0).op("Floor"),
    "MultiThreshold": lambda g: g.multi_threshold([np.linspace(-4, 4, 300)], 0.01),
}


@pytest.mark.parametrize("quantiser", WIDE)
def test_the_check_allows_a_wide_quantiser_its_borderline_levels(quantiser):
    graph = floats(Graph(3, 12, 12, opset=21))
    network = import_model(floats(WIDE[quantiser](graph)).compare().conv(4).model())
    assert "step conv" in types(network)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("size", "signed", "shift"), [(2, 0, 2), (3, 1, 4), (7, 0, 6)])
def test_finns_average_pool_drops_the_low_bits_of_its_sums(size, signed, shift, layout):
    graph = Graph(7, 7, 7).quant(4, scale=0.3, signed=signed).op("Div", 0.3).op("Round")
    levels = graph.values() if layout == "NCHW" else graph.values().transpose(0, 3, 1, 2)
    options = {"kernel": size, "stride": size, "ibits": 4, "obits": 4, "signed": signed}
    graph.qonnx("QuantAvgPool2d", spelled=lambda: graph.op("Neg"), data_layout=layout, **options)
    network = import_model(graph.model(), layout=layout)
    windows = np.lib.stride_tricks.sliding_window_view(levels, (size, size), axis=(2, 3))
    expected = windows[:, :, ::size, ::size].sum(axis=(4, 5)).astype(int) >> shift
    expected = expected if layout == "NCHW" else expected.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(reference.scores(network, graph.images).ravel(), expected.ravel())
    assert "avgpool quantize" in types(network)


def branches(g, first, second):
    x = g.last
    result = first(g).last
    return second(g.op("Identity", of=[x])).op("Add", result)


def sums(g):
    return g.compare().conv(8, **SAME)


ACCIDENTAL_ZEROS = {
    "a bias": floats,
    "a batch norm after a ReLU": lambda g: floats(g).op("Relu").op("Mul", 1.3).op("Sub", 0.41),
    "a float shortcut": lambda g: branches(g, floats, sums),
    "a ReLU beside floats": lambda g: branches(g, floats, lambda g: floats(g).op("Relu")),
    "a PReLU": lambda g: floats(g).op("LeakyRelu"),
}
MEANT_ZEROS = {
    "black pixels": lambda g: floats(g, bias=False),
    "a grey": lambda g: g.op("Sub", 128.0),
    "whole sums": sums,
    "sums of sums": lambda g: branches(g, sums, sums).op("Add", 2.0),
    "scaled sums": lambda g: branches(g, *[lambda g: sums(g).op("Mul", g.rng.normal())] * 2),
    "a mean of bits": lambda g: floats(g).compare().pool("AveragePool"),
    "two ReLUs": lambda g: branches(
        g, lambda g: floats(g).op("Relu"), lambda g: floats(g).op("Relu").op("Neg")
    ),
    "two clips": lambda g: branches(g, *[lambda g: floats(g).op("Clip", -0.2, 0.2)] * 2),
    "a product of a ReLU": lambda g: floats(floats(g).op("Relu"), bias=False),
    "a dead channel": lambda g: floats(g).op("Mul", np.arange(8.0).reshape(8, 1, 1)),
    "a fine quantiser": lambda g: floats(g).quant(16, scale=2.0**-12),
    "padding": lambda g: floats(g).op("Pad", np.array([0, 0, 1, 1] * 2)).pool(size=(1, 1)),
}


@pytest.mark.parametrize("before", ACCIDENTAL_ZEROS)
def test_a_bare_sign_is_a_step_where_only_rounding_gives_zero(before):
    assert is_binary(ACCIDENTAL_ZEROS[before](Graph(3, 6, 6)).op("Sign").conv(40).imported())


@pytest.mark.parametrize("before", MEANT_ZEROS)
def test_a_bare_sign_keeps_zeros_that_are_meant(before):
    graph = MEANT_ZEROS[before](Graph(3, 6, 6)).op("Sign").conv(40)
    graph.images[0], graph.images[1] = 0, 128
    assert not is_binary(graph.imported())
    assert len(convert(graph.model()).ternary_signs) == 1
    assert is_binary(import_model(graph.model(), sign_zero=-1))


def test_a_bare_sign_knows_which_pixels_reach_zero():
    model = Graph(3, 6, 6).op("Sub", float(np.float32(77) / 255)).op("Sign").conv(4).model()
    assert not is_binary(import_model(model, pixels=PixelScale(0, 1)))
    assert is_binary(import_model(model, pixels=PixelScale(-1, 1)))


@pytest.mark.parametrize(
    "name", ["adabin_resnet20", "bireal_resnet20", "bisrnet", "bsrc2023_x4_v1"]
)
def test_published_networks_keep_their_binary_layers(test_data, name):
    folder = test_data / "published" / name
    conversion = convert(read_model(folder / "model.onnx.gz"))
    check(conversion, np.load(folder / "expected.npz")["inputs"][:1])
    summary = import_json(folder, folder, conversion, 1, None, None)
    count = sum(layer["binary"] for layer in summary["layers"])
    assert f"binary layers: {count}" in (folder / "SOURCE.txt").read_text().splitlines()
