"""Views, arithmetic between branches, reductions, resizing and transposed convolutions."""

import itertools

import numpy as np
import pytest

from bnn import reference
from bnn.errors import ModelError
from bnn.layers import Weighted
from bnn.onnx import import_model
from bnn.onnx.graph import read_graph
from bnn.onnx.rewrites import free_batch
from tests.onnx_graphs import Graph, types

SAME = {"pads": [1, 1, 1, 1]}
PAD = np.array([0, 0, 1, 2, 0, 0, 2, 1])


def ints(*numbers):
    return np.array(numbers, np.int64)


def sums(*shape, channels=8, opset=19):
    """A binary convolution's sums, as [N, channels, H, W]."""
    return Graph(3, *(shape or (4, 6)), opset=opset, count=3).compare().conv(channels, **SAME)


def floats(opset=19):
    graph = Graph(8, 4, 6, opset=opset, count=3)
    graph.images = graph.rng.normal(size=graph.images.shape).astype(np.float32)
    return graph.conv(8, (1, 1), lambda *shape: graph.rng.normal(size=shape) / 3)


def normal(graph, *shape):
    return graph.rng.normal(size=shape)


def assert_all_binary(network, count):
    products = [layer for layer in network.layers if isinstance(layer, Weighted)]
    assert len(products) == count
    assert all(x.binary and network.values[x.inputs[0]].kind == "bits" for x in products)


def sliced(graph, *numbers):
    return graph.op("Slice", *map(np.array, numbers))


def shuffled(graph):
    graph.op("Reshape", ints(-1, 2, 4, 4, 6)).op("Transpose", perm=[0, 2, 1, 3, 4])
    return graph.op("Reshape", ints(-1, 8, 4, 6))


def rolled(graph):
    x = graph.last
    parts = [graph.op("Slice", of=[x, ints(a), ints(b), ints(3)]).last for a, b in ((2, 6), (0, 2))]
    return graph.op("Concat", of=parts, axis=3)


VIEWS = {
    "channels": lambda g: sliced(g, [2], [6], [1]),
    "a strided crop": lambda g: sliced(g, [1, 1], [4, 6], [2, 3], [2, 2]),
    "a mirror": lambda g: sliced(g, [-1], [-99], [3], [-1]),
    "a crop with padding": lambda g: g.op("Pad", ints(0, 0, -1, 2, 0, 0, 1, -2)),
    "a border of ones around a crop": lambda g: sliced(g, [1], [4], [3]).op("Pad", PAD, 1.0),
    "reflection": lambda g: g.op("Pad", PAD, mode="reflect"),
    "edges": lambda g: g.op("Pad", ints(1, 2, 2, 1), "", ints(-2, -1), mode="edge"),
    "wrapping": lambda g: g.op("Pad", PAD, mode="wrap"),
    "channels of ones": lambda g: g.op("Pad", ints(0, 1, 0, 0, 0, 3, 0, 0), 1.0),
    "a shuffle": shuffled,
    "a roll": rolled,
    "depth to space": lambda g: g.op("DepthToSpace", blocksize=2),
    "a pixel shuffle": lambda g: g.op("DepthToSpace", blocksize=2, mode="CRD"),
    "space to depth": lambda g: g.op("SpaceToDepth", blocksize=2),
    "rows as channels": lambda g: g.op("Transpose", perm=[0, 2, 1, 3]),
    "tiles": lambda g: g.op("Tile", ints(1, 2, 2, 1)),
    "a spread column": lambda g: sliced(g, [1], [2], [3]).op("Expand", ints(1, 1, 1, 5)),
    "nearest pixels": lambda g: g.op("Resize", "", np.array([1, 1, 2, 1.5])),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("levels", [(1.0, -1.0), (1.0, 0.0)])
def test_a_view_of_bits_is_one_gather_and_stays_binary(name, levels):
    graph = VIEWS[name](sums().op("GreaterOrEqual", 0.0).op("Where", *levels))
    network = graph.conv(2, (2, 2), group=2).compare().flatten().dense(2).imported()
    assert types(network).startswith("step conv step gather conv")
    assert_all_binary(network, 3)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_may_be_scaled_added_pooled_and_returned(name):
    graph = VIEWS[name](sums().op("Mul", 0.25))
    view = graph.last
    graph.batch_norm().op("Relu").op("Add", view).pool(size=(2, 1))
    assert_all_binary(graph.imported(), 1)


@pytest.mark.parametrize("seed", range(40))
def test_views_of_views(seed):
    graph = sums()
    graph.rng = np.random.default_rng(seed)
    for _ in range(4):
        shape = graph.values().shape
        axis = graph.pick([1, 2, 3])
        widths = graph.rng.integers(0, 2, 8) * ints(0, 1, 1, 1, 0, 1, 1, 1)
        match graph.rng.integers(7):
            case 0:
                graph.op("Transpose", perm=[0, *graph.rng.permutation([1, 2, 3]).tolist()])
            case 1:
                graph.op("Reshape", ints(-1, *graph.rng.permutation(shape[1:])))
            case 2:
                graph.op("Gather", graph.rng.permutation(shape[axis] + 1) - 1, axis=axis)
            case 3:
                graph.op("Pad", widths, graph.pick([0.0, 1.0, 0.3]))
            case 4:
                graph.op("Concat", graph.last, axis=axis)
            case 5:
                graph.op("Add", normal(graph, shape[axis], *[1] * (3 - axis)))
            case 6:
                graph.conv(2, (1, 1), pads=[0, 1, 0, 0]).compare(threshold=0.123)
    graph.imported()


def test_an_idle_pad_makes_no_layer():
    graph = sums().compare().op("Pad", 0 * PAD, mode="reflect").conv(1)
    assert types(graph.imported()) == "step conv step conv"


def test_a_dense_layers_result_may_become_a_picture():
    graph = Graph(5).compare().dense(24).compare().op("Reshape", ints(-1, 2, 3, 4)).conv(1)
    assert types(graph.imported()) == "step gemm step gather conv"


def test_a_mean_image_ahead_of_a_convolution():
    graph = Graph(3, 4, 4)
    network = graph.op("Sub", normal(graph, 3, 4, 4)).conv(1).imported()
    assert types(network) == "flatten scale gather conv"


def test_zeros_joined_to_channels_are_padding():
    graph = Graph(2, 3, 3, batch=1)
    graph.op("Concat", np.zeros((1, 2, 3, 3)), axis=1).op("Transpose", perm=[0, 2, 3, 1])
    assert types(graph.imported()) == "gather"


def test_a_pixel_unshuffle_of_the_input_leaves_its_shape_alone():
    network = Graph(3, 4, 4).op("SpaceToDepth", blocksize=2).conv(2, (1, 1)).imported()
    assert network.input.image_shape == (4, 4, 3)


AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations((1, 2, 3), count)]


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "Less"])
def test_arithmetic_spreads_either_operand_or_both(op):
    for axes in [((), (2, 3)), ((1,), ()), ((1, 2, 3), ()), ((2,), (1, 3)), ((1,), (2, 3))]:
        graph = floats().op("Abs").op("Add", 1.0)
        x = graph.last
        both = [graph.op("ReduceMean", of=[x, ints(*a)]).last if a else x for a in axes]
        network = graph.op(op, of=both).imported()
        assert [x.type for x in network.layers[:-1]].count("gather") == all(axes)


def test_a_sum_may_mix_branches_and_constants():
    graph = floats()
    graph.op("Sum", 2.0, "x", normal(graph, 8, 1, 1)).imported()


def test_a_product_of_bits_is_bits():
    graph = sums()
    first = graph.compare().last
    graph.conv(8, **SAME).compare().op("Mul", first).conv(2)
    assert_all_binary(graph.imported(), 3)


def test_a_gate_makes_no_copies():
    graph = floats()
    x = graph.last
    graph.op("GlobalAveragePool").flatten().dense(8).op("Sigmoid").op("Reshape", ints(-1, 8, 1, 1))
    network = graph.op("Mul", x).conv(1).imported()
    assert types(network).endswith("globalavgpool gemm sigmoid multiply conv")


@pytest.mark.parametrize("kind", ["Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare"])
@pytest.mark.parametrize("make", [floats, sums])
def test_reductions_along_any_axes(kind, make):
    for keep, axes in enumerate(AXES):
        graph = make().op("Mul", -0.25).op(f"Reduce{kind}", ints(*axes), keepdims=keep % 2)
        assert "gather" not in types(graph.imported()).split()[:-1]


@pytest.mark.parametrize("name", VIEWS)
def test_reductions_and_softmax_of_views(name):
    VIEWS[name](floats()).op("ReduceMean", ints(1, 3)).imported()
    VIEWS[name](floats()).op("Softmax", axis=2).imported()


def test_a_count_of_bits_meets_its_threshold_exactly():
    for count in range(1, 41):
        graph = Graph(41, count=2)
        graph.images = np.float32(np.arange(41) < [[count], [count - 1]])
        graph.op("Greater", 0.0).op("Cast", to=1).op("ReduceSum", ints(1))
        graph.compare(threshold=float(count)).imported()


def test_a_statistic_of_the_whole_tensor_is_each_images_own():
    with pytest.raises(ModelError, match="spans a batch of 2; export"):
        import_model(Graph(2, 3, 3, batch=2).op("ReduceMean").model())
    graph = Graph(2, 3, 3)
    network = import_model(graph.op("ReduceMean", keepdims=0).op("Sub", "x").model())
    expected = graph.images.mean(axis=(1, 2, 3), keepdims=True) - graph.images
    found = reference.scores(network, graph.images)
    np.testing.assert_allclose(found.ravel(), expected.ravel(), atol=1e-6)


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("steps", [1.0, 3.0])
def test_dorefas_quantiser_has_few_levels(is_guarded, steps):
    graph = floats()
    x = graph.op("Tanh").last
    peak = graph.op("Abs").op("ReduceMax", ints(1, 2, 3)).op("Mul", 2.0).last
    ratio = graph.op("Div", of=[x, peak]).last
    if is_guarded:
        graph.op("Equal", of=[peak, 0.0]).op("Where", 0.0, ratio)
    network = graph.op("Add", 0.5).op("Mul", steps).op("Round").conv(1).imported()
    levels = network.values[[x for x in network.layers if x.type == "conv"][-1].inputs[0]]
    assert (levels.kind, levels.high) == ("bits" if steps == 1 else "integer", steps)


@pytest.mark.parametrize("product", ["Conv", "ConvTranspose", "Gemm"])
def test_an_images_own_scale_moves_past_a_binary_product(product):
    graph = sums()
    x = graph.last
    scale = graph.op("Abs").op("ReduceMean", ints(1, 2, 3)).last
    graph.op("Greater", of=[x, 0.0]).op("Where", 0.5, -0.5).op("Mul", scale)
    if product == "Gemm":
        graph.flatten().op("Gemm", graph.signs(192, 8), normal(graph, 8), alpha=0.1, beta=2.0)
    else:
        graph.op(product, graph.signs(8, 8, 3, 3) / 16, normal(graph, 8), **SAME)
    assert_all_binary(graph.imported(), 2)


def test_a_fixed_batch_may_be_spelled_size_by_size():
    graph = Graph(2, 3, batch=2)
    sizes = [graph.op("Unsqueeze", of=[np.int64(size), ints(0)]).last for size in (2, -1)]
    shape = graph.op("Concat", of=sizes, axis=0).last
    freed = free_batch(read_graph(graph.op("Reshape", of=["x", shape]).model()))
    assert freed.constants[freed.nodes[-1].inputs[1]].tolist() == [1, -1]


NORMS = {
    "layer, over channels": lambda g: g.op("Transpose", perm=[0, 2, 3, 1]).op(
        "LayerNormalization", normal(g, 8), normal(g, 8)
    ),
    "layer, over columns": lambda g: g.op("LayerNormalization", normal(g, 6), epsilon=0.1),
    "layer, over an image": lambda g: g.op("LayerNormalization", *normal(g, 2, 8, 4, 6), axis=1),
    "instance": lambda g: g.op("InstanceNormalization", *normal(g, 2, 8)),
    "group": lambda g: g.op("GroupNormalization", *normal(g, 2, 8), num_groups=2),
    "L1": lambda g: g.op("LpNormalization", axis=1, p=1),
    "L2 of zeros": lambda g: g.op("Sub", 1.5).op("Relu").op("LpNormalization", axis=1),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    network = NORMS[name](floats(opset=21)).imported()
    assert sum(isinstance(layer, Weighted) for layer in network.layers) == 1


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
SAMPLINGS = [
    {"mode": "linear"},
    *({"nearest_mode": x} for x in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
]


@pytest.mark.parametrize("coordinates", [*COORDINATES, "asymmetric", "tf_crop_and_resize"])
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_resizing_in_every_mode(coordinates, sampling):
    region = np.array([0, 0, 0.1, -0.2, 1, 1, 0.8, 1.3]) if "crop" in coordinates else ""
    options = {"coordinate_transformation_mode": coordinates, "extrapolation_value": 3.0}
    for scales in ([2, 2], [0.5, 1.7], [3, 0.6], [0.25, 2]):
        floats().op("Resize", region, np.array([1.0, 1, *scales]), **options, **sampling).imported()


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_in_other_spellings(mode):
    scales = np.array([1, 1, 2, 1.5])
    floats(opset=7).op("Upsample", scales=scales.tolist(), mode=mode).imported()
    floats(opset=9).op("Upsample", scales, mode=mode).imported()
    floats(opset=10).op("Resize", np.array([1, 1, 0.6, 2.5]), mode=mode).imported()
    floats(opset=11).op("Resize", np.zeros(0), scales, mode=mode).imported()
    for policy in ("stretch", "not_larger", "not_smaller"):
        options = {"axes": [3, 2], "keep_aspect_ratio_policy": policy}
        floats().op("Resize", "", "", ints(7, 9), mode=mode, **options).imported()
    graph = floats().op("Transpose", perm=[0, 2, 3, 1])
    network = graph.op("Resize", "", np.array([1, 1, 2.0, 1]), mode=mode).imported()
    assert types(network) == {"nearest": "conv gather", "linear": "conv resize"}[mode]


@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolutions_stay_binary(seed):
    graph = sums(4, 5, channels=4)
    rng = graph.rng = np.random.default_rng(seed)
    graph.op("Greater", 0.0).op("Where", 1.0, graph.pick([0.0, -1.0]))
    groups, strides = graph.pick([1, 2, 4]), rng.integers(1, 4, 2)
    options = {
        "strides": strides,
        "dilations": rng.integers(1, 3, 2),
        "pads": rng.integers(0, 2, 4),
    }
    options["output_padding"] = rng.integers(0, strides)
    weights = 0.5 * graph.signs(4, 3, *rng.integers(1, 6, 2))
    bias = normal(graph, 3 * groups) if seed % 2 else ""
    attributes = {name: numbers.tolist() for name, numbers in options.items()}
    graph.op("ConvTranspose", weights, bias, group=groups, **attributes)
    network = graph.compare().conv(1, (1, 1)).imported()
    assert_all_binary(network, types(network).count("conv"))


@pytest.mark.parametrize(
    "options",
    [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [8, 11]}],
    ids=str,
)
def test_a_transposed_convolutions_implied_pads(options):
    graph = floats()
    graph.op("ConvTranspose", normal(graph, 8, 2, 3, 3), strides=[2, 2], **options).imported()


def test_phases_of_one_size_are_one_convolution():
    graph = sums().compare()
    graph.op("ConvTranspose", graph.signs(8, 2, 4, 4), strides=[2, 2], **SAME).compare().conv(1)
    assert types(graph.imported()) == "step conv step conv step gather conv"


def test_a_transposed_convolution_of_a_line():
    graph = Graph(3, 7)
    graph.op("ConvTranspose", normal(graph, 3, 2, 3), normal(graph, 2), strides=[2]).imported()


def test_a_refusal_lists_every_unsupported_node():
    graph = Graph(3, 6, 6).op("LRN", size=3).conv(2)
    graph.op("Resize", "", np.array([1, 1, 2, 2.0]), mode="area").op("PartitionedCall")
    x = graph.last
    zeros = graph.op("Shape").op("ConstantOfShape").last
    model = graph.op("Add", of=[x, zeros]).op("Hardmax").model()
    with pytest.raises(ModelError) as caught:
        import_model(model)
    heading, *lines = str(caught.value).splitlines()
    assert heading.endswith("4 nodes can't be imported:")
    assert [line.split()[2] for line in lines] == [
        f"({op}):" for op in ("LRN", "Resize", "PartitionedCall", "Hardmax")
    ]
    assert "area" in lines[1]
    assert "_jit_compiled_convolution_op = layer.convolution_op" in lines[2]
