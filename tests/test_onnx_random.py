"""Seeded random graphs import with onnxruntime's scores, and random networks export with ours."""

import numpy as np
import onnx
import pytest

from bnn import reference
from bnn.onnx import export_model, import_model
from bnn.onnx.check import check
from bnn.onnx.conversion import convert
from bnn.verification import first_mismatch
from tests.cases import CASES
from tests.onnx_graphs import BINARISERS, Graph, run

CHANNELS = (1, 3, 8, 33)


def random_weights(graph):
    """Scales are powers of two, so that the source's sums are exact and its ties are real."""

    def per_channel(*shape):
        scales = graph.rng.choice([0.25, 1, -2], shape[0] if len(shape) > 2 else shape[1])
        return graph.signs(*shape) * scales.reshape(-1, *[1] * (len(shape) - 1) * (len(shape) > 2))

    def whole(low, high):
        return lambda *shape: graph.rng.integers(low, high + 1, shape) / 2

    return graph.pick([graph.signs] * 3 + [per_channel, whole(0, 1), whole(-2, 1), whole(-7, 7)])


def random_window(graph, sizes, pooling):
    size = [int(graph.rng.integers(1, min(3, limit) + 1)) for limit in sizes]
    options = {"strides": graph.rng.choice([1, 1, 2, 3], 2).tolist()}
    if graph.rng.random() < 0.3:
        options["strides"] = np.minimum(options["strides"], size).tolist()
        return size, options | {"auto_pad": graph.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    options["pads"] = graph.rng.integers(0, size * 2).tolist()
    if pooling:
        options["ceil_mode"] = graph.pick([0, 1])
    elif min(sizes) > 4:
        options["dilations"] = graph.rng.integers(1, 3, 2).tolist()
    return size, options


def random_conv(graph):
    if graph.rng.random() < 0.25:
        pads = np.insert(graph.rng.integers(0, 3, 4), [0, 0, 2, 2], 0)
        graph.op("Pad", pads, graph.pick([0.0, 1.0, -1.0]))
    _, depth, *sizes = graph.values().shape
    size, options = random_window(graph, sizes, pooling=False)
    group = graph.pick([1, 1, 1, depth])
    channels = graph.pick(CHANNELS) if group == 1 else depth * graph.pick([1, 2])
    graph.conv(channels, size, random_weights(graph), group=group, **options)


def random_pool(graph, op="MaxPool", **extra):
    size, options = random_window(graph, graph.values().shape[2:], pooling=True)
    graph.pool(op, size, **options, **extra)


def random_affine(graph):
    shape = graph.values().shape
    ones = [1] * (len(shape) - 2)
    if graph.pick([True, False]):
        graph.batch_norm()
    for op in graph.rng.choice(["Mul", "Add", "Sub", "Div"], graph.rng.integers(3)):
        graph.op(op, graph.rng.choice([-3, -0.7, 0.1, 1, 2], (graph.pick([1, shape[1]]), *ones)))


def random_activation(graph):
    if graph.rng.random() < 0.7:
        return graph.pick(list(BINARISERS.values()))[0](graph)
    if graph.pick([True, False]):
        graph.op(graph.pick(["Relu", "LeakyRelu"]))
    if graph.pick([True, False]):
        signed, narrow = graph.rng.integers(2, size=2).tolist()
        return graph.quant(graph.pick([2, 3, 4]), 0.5, signed, narrow, graph.pick([0.0, 0.0, 1.0]))
    thresholds = graph.rng.integers(-4, 5, (graph.values().shape[1], graph.pick([1, 3])))
    return graph.multi_threshold(thresholds, graph.pick([1.0, 2.0]), graph.pick([0.0, -1.0, -3.0]))


def random_start(seed):
    rng = np.random.default_rng([seed, 1])
    sizes, channels = rng.integers(4, 10, 2).tolist(), int(rng.choice([1, 3, 5]))
    options = {"seed": seed, "count": 6, "dtype": [np.float32, np.uint8][seed % 3 == 0]}
    options["opset"] = 22  # earlier ones infer the wrong shape for some pools with ceil_mode
    if seed % 2:
        return (
            Graph(*sizes, channels, **options).op("Cast", to=1).op("Transpose", perm=[0, 3, 1, 2])
        )
    return Graph(channels, *sizes, **options).op("Cast", to=1)


def chain(seed):
    graph = random_start(seed)
    for _ in range(graph.pick([0, 1, 2, 2])):
        random_conv(graph)
        stages = [random_affine, random_activation]
        stages.insert(graph.rng.integers(3), graph.pick([random_pool, lambda _: None]))
        for stage in stages:
            stage(graph)
    graph.op("Transpose", perm=[0, *graph.rng.permutation([1, 2, 3]).tolist()]).flatten()
    for dense in graph.rng.random(2) < 0.7:
        if dense:
            graph.dense(graph.pick(CHANNELS), random_weights(graph))
        random_affine(graph)
        random_activation(graph)
    graph.dense(5, random_weights(graph))
    random_affine(graph)
    return graph


def branches(seed):
    graph = random_start(seed)

    def floats(*shape):
        return graph.rng.normal(size=shape) / 4

    graph.conv(graph.pick(CHANNELS), weights=floats, pads=[1, 1, 1, 1]).batch_norm()
    for _ in range(3):
        trunk, depth = graph.last, graph.values().shape[1]
        graph.op("Add", floats(depth, 1, 1)).compare()
        join = graph.pick(["Add", "Sub", "Concat"])
        graph.conv(graph.pick(CHANNELS) if join == "Concat" else depth, pads=[1, 1, 1, 1])
        both = graph.rng.permutation([trunk, graph.batch_norm().last]).tolist()
        depth = graph.op(join, of=both, **{"axis": 1} if join == "Concat" else {}).values().shape[1]
        for op in graph.rng.choice(["PRelu", "Relu", "Clip", "MaxPool", "AveragePool", "Mul"], 2):
            if op == "MaxPool":
                random_pool(graph)
            elif op == "AveragePool":
                random_pool(graph, op, count_include_pad=graph.pick([0, 1]))
            else:
                graph.op(op, *{"Relu": [], "Clip": [-1.0, 2.0]}.get(op, [floats(depth, 1, 1) * 4]))
    graph.op(graph.pick(["GlobalAveragePool", "GlobalMaxPool", "Identity"])).flatten()
    return graph.dense(5, floats).op(graph.pick(["Softmax", "LogSoftmax", "Identity"]))


def with_outputs(model, names):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return exposed


@pytest.mark.parametrize("seed", range(100))
def test_random_chains(seed):
    chain(seed).imported()


@pytest.mark.parametrize("seed", range(30))
def test_random_branches_agree_layer_by_layer(seed):
    graph = branches(seed)

    def onnxruntime(image, names):
        return dict(zip(names, run(with_outputs(graph.model(), names), image), strict=True))

    conversion = convert(graph.model())
    scores = check(conversion, graph.images[:2], onnxruntime)
    np.testing.assert_allclose(scores, graph.values()[:2], rtol=1e-4, atol=1e-4)
    check(conversion, graph.images[:2])


@pytest.mark.parametrize("kind", ["binary", "quantized"])
@pytest.mark.parametrize("seed", range(15))
def test_exported_networks_give_the_same_scores_and_come_back(kind, seed):
    network, images = CASES[kind](seed, tiny=True)
    model, expected = export_model(network), reference.scores(network, images)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_array_equal(run(model, images)[0], expected)
    again = import_model(model, images=images)
    assert again.input == network.input
    np.testing.assert_array_equal(reference.scores(again, images), expected)


@pytest.mark.parametrize("seed", range(15))
def test_exported_branches_agree_layer_by_layer(seed):
    network, images = CASES["branching"](seed, tiny=True)
    model = export_model(network)
    onnx.checker.check_model(model, full_check=True)
    # A layer's nodes carry its name, and the last of them holds its result.
    last = {node.name.split("/")[0]: node.output[0] for node in model.graph.node[:-2]}
    names = [layer.name for layer in network.layers[:-1] if layer.type in ("step", "conv")]
    found = run(with_outputs(model, [*(last[name] for name in names), "scores"]), images)
    results = {name: x.transpose(0, 2, 3, 1) for name, x in zip(names, found, strict=False)}
    results["input"] = reference.activations(network, images)["input"]
    results[network.layers[-1].name] = found[-1][:, None, None]
    assert first_mismatch(network, results) is None
    import_model(model, images=images)
