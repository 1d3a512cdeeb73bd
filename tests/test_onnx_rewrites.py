"""Each rewrite on a tiny graph: what it leaves, and that the scores stay the same."""

import numpy as np
import pytest

from bnn.onnx import rewrites
from bnn.onnx.graph import read_graph
from bnn.onnx.operators import evaluate
from tests.onnx_graphs import Graph, types


def ops(graph):
    return " ".join(node.op for node in rewrites.drop_unused(graph).nodes)


def scores(graph, images):
    tensors = {**graph.constants, graph.inputs[0].name: images}
    for node in graph.nodes:
        results = evaluate(node, [tensors.get(name) for name in node.inputs])
        tensors.update(zip(node.outputs, results, strict=True))
    return tensors[graph.outputs[0]]


def masked_assignment():
    graph = Graph(4)
    count = graph.op("Less", 0.0).op("Cast", to=7).op("Flatten", axis=0).op("ReduceSum").last
    updates = graph.op("Reshape", of=[count, np.array([1])]).op("Expand", of=[9.0, graph.last]).last
    places = graph.op("NonZero", of=["Less_0"]).op("Transpose").last
    return graph.op("ScatterND", of=["x", places, updates])


def twice(op, first, second):
    graph = Graph(4)
    return graph.op("Add", of=[graph.op(op, of=["x", *x]).op("Neg").last for x in (first, second)])


@pytest.mark.parametrize(
    ("rewrite", "graph", "left"),
    [
        (rewrites.drop_identities, Graph(4).op("Relu").op("Identity"), "Relu"),
        (rewrites.drop_dropout, Graph(4).op("Dropout", 0.5, np.False_).op("Relu"), "Relu"),
        (rewrites.merge_duplicates, twice("Clip", [-1.0, 1.0], [-1.0, 1.0]), "Clip Neg Add"),
        (rewrites.merge_duplicates, twice("Mul", [2.0], [3.0]), "Mul Mul Neg Neg Add"),
        (rewrites.drop_unused, Graph(4).op("Exp").op("Relu", of=["x"]), "Relu"),
        (rewrites.fold_constants, Graph(4).op("Neg", of=[2.0]).op("Add", "x"), "Add"),
        (rewrites.join_log_softmax, Graph(4).op("Softmax").op("Log"), "LogSoftmax"),
        (rewrites.lower_masked_assignment, masked_assignment(), "Less Where"),
        (rewrites.drop_straight_through, Graph(4).op("Sign").op("Sub", "x").op("Add", "x"), "Sign"),
        (rewrites.drop_straight_through, Graph(4).op("Sign").op("Add", "x").op("Sub", "x"), "Sign"),
        (
            rewrites.drop_straight_through,
            Graph(4).op("Sub", "x").op("Sign", of=["x"]).op("Add", "Sub_0"),
            "Sign",
        ),
    ],
)
def test_a_rewrite_keeps_the_scores(rewrite, graph, left):
    after = rewrite(read_graph(graph.model()))
    assert ops(after) == left
    np.testing.assert_allclose(scores(after, graph.images), graph.values(), atol=1e-6)


@pytest.mark.parametrize("form", ["hard - soft + soft", "soft - (soft - hard)"])
def test_an_estimator_that_spells_its_soft_part_twice_stays_binary(form):
    graph = Graph(6).compare().dense(5).batch_norm()
    x, hard = graph.last, graph.compare().last
    soft, again = (graph.op("Clip", of=[x, -1.0, 1.0]).last for _ in range(2))
    if form.startswith("hard"):
        graph.op("Sub", of=[hard, soft]).op("Add", again)
    else:
        graph.op("Sub", of=[again, graph.op("Sub", of=[soft, hard]).last])
    assert types(graph.dense(3).imported()) == "step gemm step gemm"


def test_a_fixed_batch_leaves_a_gemms_bias():
    graph = Graph(4, batch=3)
    graph.op("Gemm", graph.signs(4, 2), np.tile([0.5, -1], (3, 1))).imported()


def test_nodes_may_come_in_any_order():
    model = Graph(4).op("Relu").op("Neg").op("Abs").model()
    model.graph.node.reverse()
    assert ops(read_graph(model)) == "Relu Neg Abs"


@pytest.mark.parametrize(
    "graph",
    [Graph(4).op("Relu").op("ArgMax").op("Cast", to=1), Graph(4).op("Relu").op("TopK", [1])],
)
def test_a_closing_choice_is_dropped(graph):
    assert ops(rewrites.drop_closing_choice(read_graph(graph.model()))) == "Relu"


def test_a_fixed_batch_leaves_the_constants():
    graph = Graph(2, 2, batch=3).op("Add", np.ones((3, 2, 2))).op("Reshape", np.array([3, 4]))
    freed = rewrites.free_batch(read_graph(graph.model()))
    np.testing.assert_array_equal(scores(freed, graph.images[:1]), graph.values()[:1])


def channels_first(graph, work):
    def spelled():
        work(graph.op("Transpose", perm=[0, 3, 1, 2])).op("Transpose", perm=[0, 2, 3, 1])

    return spelled


def test_finns_channels_last_convolution_and_pool():
    graph = Graph(6, 7, 3).multi_threshold([[0], [1], [2]], 2.0, -1.0, "NHWC")
    weights, x, count = graph.signs(4, 3, 2, 3), graph.last, len(graph.nodes)
    channels_first(graph, lambda g: g.op("Conv", weights, pads=[1, 0, 0, 1], strides=[1, 2]))()
    twin, result = list(graph.twin), graph.last
    graph.op("Im2Col", of=[x], kernel_size=[2, 3], stride=[1, 2], pad_amount=[1, 0, 0, 1])
    graph.op("MatMul", weights.transpose(2, 3, 1, 0).reshape(-1, 4))
    del graph.nodes[count:-2]
    graph.nodes[-1].output[0], graph.twin, graph.last = result, twin, result
    window = {"kernel_shape": [2, 1], "strides": [2, 1]}
    graph.qonnx(
        "MaxPoolNHWC", spelled=channels_first(graph, lambda g: g.pool(size=(2, 1))), **window
    )
    assert types(graph.imported()) == "step conv maxpool"


def test_qonnxs_channels_last_convolution():
    graph = Graph(5, 6, 3)
    weights = graph.signs(4, 3, 2, 3)
    spelled = channels_first(graph, lambda g: g.op("Conv", weights))
    graph.qonnx("Conv", weights.transpose(0, 2, 3, 1), spelled=spelled)
    graph.nodes[-1].domain = "qonnx.custom_op.channels_last"
    assert types(graph.imported()) == "conv"


@pytest.mark.parametrize("sizes", [(), (7,), (5, 6)])
def test_qonnxs_channels_last_operators_take_any_rank(sizes):
    graph, rank = Graph(*sizes, 3).compare(), len(sizes) + 2
    inward, outward = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]

    def channels_last(op, *constants, **attributes):
        def spelled():
            turned = [c.transpose(inward) if op == "Conv" else c for c in constants]
            graph.op("Transpose", perm=inward).op(op, *turned, **attributes)
            graph.op("Transpose", perm=outward)

        graph.qonnx(op, *constants, spelled=spelled, **attributes)
        graph.nodes[-1].domain = "qonnx.custom_op.channels_last"

    if sizes:
        kernel = [2] * len(sizes)
        channels_last("Conv", graph.signs(3, *kernel, 3), kernel_shape=kernel)
        channels_last("MaxPool", kernel_shape=kernel)
    channels_last("BatchNormalization", *graph.rng.normal(size=(3, 3)), np.ones(3))
    assert "scale" not in types(graph.compare().flatten().dense(4).imported())
