"""Importing transformers: embeddings, masks, attention, norms and GELU."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import Graph, types

import bnn
from bnn import ModelError, reference
from bnn.onnx import import_model

TOKENS, HEADS, DEPTH = 5, 2, 4


def embedded(opset=20, **options):
    graph = Graph(TOKENS, dtype=np.int64, opset=opset, count=6, **options)
    graph.images = graph.rng.integers(20, size=graph.images.shape)
    graph.images[:, 0] = 7  # so that no mask hides every token
    return graph.op("Gather", of=[graph.rng.normal(size=(20, HEADS * DEPTH)), "x"])


def heads(graph, bits, order):
    graph.op("MatMul", of=[bits, graph.signs(HEADS * DEPTH, HEADS * DEPTH)]).compare(threshold=0.5)
    graph.op("Reshape", np.array([0, TOKENS, HEADS, DEPTH]))
    return graph.op("Transpose", perm=order).last


def attention(weigh, **options):
    graph = embedded(**options)
    bits = graph.compare().last
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    queries, keys, values = (heads(graph, bits, order) for order in orders)
    weigh(graph.op("MatMul", of=[queries, keys]).op("Div", 2.0))
    graph.op("MatMul", values).op("Transpose", perm=[0, 2, 1, 3])
    return graph.op("Reshape", np.array([0, TOKENS, -1]))


def products(network):
    found = (layer for layer in network.layers if layer.type == "matmul")
    return [" x ".join(network.values[name].kind for name in layer.inputs) for layer in found]


def kept(graph):
    return graph.op("GreaterOrEqual", 0.0).op("Cast", to=TensorProto.FLOAT)


def rounded(graph, top):
    scales = np.array([0.23, 0.37]).reshape(HEADS, 1, 1)
    return graph.op("Softmax").op("Div", scales).op("Round").op("Clip", 0.0, top).op("Mul", scales)


@pytest.mark.parametrize(
    ("weigh", "weights"),
    [
        (kept, "bits"),
        (Graph.compare, "bits"),
        (lambda g: rounded(g, 1.0), "bits"),
        (lambda g: rounded(g, 3.0), "integer"),
        (lambda g: g.op("Softmax"), "float"),
        (lambda g: kept(g).op("Add", 0.25), "float"),
    ],
)
def test_attention_keeps_its_bits_and_moves_no_head(weigh, weights):
    network = attention(weigh, batch=2).imported()
    assert products(network) == ["bits x bits", f"{weights} x bits"]
    assert "gather" not in types(network)


def test_a_bias_of_each_score_leaves_the_heads_where_they_are():
    def weigh(graph):
        rounded(graph.op("Add", graph.rng.normal(size=(HEADS, TOKENS, TOKENS))), 1.0)

    assert "matmul flatten scale gather softmax step conv" in types(attention(weigh).imported())


def padding(graph):
    return graph.op("Less", of=["x", np.int64(5)]).op("Unsqueeze", np.array([1, 2]))


FUTURE = np.triu(np.ones((TOKENS, TOKENS), bool), 1)
MASKS = {
    "added": lambda g, x: padding(g).op("Cast", to=1).op("Mul", -1e4).op("Add", x),
    "filled": lambda g, x: padding(g).op("Where", -np.inf, x),
    "causal": lambda g, x: g.op("Add", np.where(FUTURE, -np.inf, 0)),
    "both": lambda g, x: padding(g).op("Or", FUTURE).op("Where", -1e9, x),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask):
    def weigh(graph):
        weights = MASKS[mask](graph, graph.last).op("Softmax").last
        graph.op("IsNaN").op("Where", 0.0, weights)

    assert products(attention(weigh).imported()) == ["bits x bits", "float x bits"]


def real_keys(graph):
    return graph.op("Not", of=[padding(graph).last]).op("Expand", np.array([1, 1, TOKENS, 1])).last


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (None, {"is_causal": 1}),
        (real_keys, {"scale": 0.3}),
        (real_keys, {"is_causal": 1, "softcap": 2.0}),
        (lambda g: ~FUTURE, {}),
        (lambda g: g.rng.normal(size=(HEADS, TOKENS, TOKENS)), {}),
        (lambda g: g.op("Cast", of=[real_keys(g)], to=TensorProto.FLOAT).last, {}),
    ],
)
def test_the_attention_operator(mask, attributes):
    graph = embedded(opset=23)
    bits = graph.compare().last
    inputs = [heads(graph, bits, [0, 2, 1, 3]) for _ in range(3)] + ([mask(graph)] if mask else [])
    network = graph.op("Attention", of=inputs, **attributes).imported()
    assert products(network) == ["bits x bits", "float x bits"]


def test_the_attention_operator_splits_and_shares_heads():
    graph = embedded(opset=23)
    queries, shared = graph.last, graph.dense(DEPTH).last
    graph.op(
        "Attention", of=[queries, shared, shared], q_num_heads=HEADS, kv_num_heads=1
    ).imported()
    past = np.ones((1, 1, 2, DEPTH))
    graph.op(
        "Attention", of=[queries, shared, shared, "", past, past], q_num_heads=2, kv_num_heads=1
    )
    with pytest.raises(ModelError, match="reads a cache of keys"):
        import_model(graph.model())


@pytest.mark.parametrize("equation", ["bhid,bhjd->bhij", "bhid,bhie->bedh", "bhid,bgjd->bhigj"])
def test_an_einsum_of_two_computed_tensors(equation):
    graph = embedded()
    bits = graph.compare().last
    both = [heads(graph, bits, [0, 2, 1, 3]) for _ in range(2)]
    assert products(graph.op("Einsum", of=both, equation=equation).imported()) == ["bits x bits"]


def test_a_computed_scale_moves_past_a_matmul():
    graph = embedded()
    x, scales = graph.last, graph.op("Abs").op("ReduceMean", np.array([2])).last
    scaled = graph.op("Add", of=[x, 0.1]).compare().op("Mul", scales).last
    graph.op("MatMul", of=[scaled, graph.op("Transpose", perm=[0, 2, 1]).last])
    assert products(graph.imported()) == ["bits x bits"]


def test_the_class_token_keeps_its_weights_binary():
    network = embedded().compare().op("Gather", np.int64(0), axis=1).dense(3).imported()
    assert network.layers[-1].binary and network.input.range == (0, 19)


@pytest.mark.parametrize(("op", "allowed"), [("Add", (0, 6)), ("Sub", (2, 10))])
def test_a_number_added_to_ids_moves_their_table(op, allowed):
    graph = Graph(TOKENS, dtype=np.int64).op(op, np.int64(2))
    graph.images = graph.rng.integers(allowed[0], allowed[1] + 1, graph.images.shape)
    network = graph.op("Gather", of=[graph.rng.normal(size=(9, 2)), graph.last]).imported()
    assert (types(network), network.input.range) == ("embedding", allowed)


def test_positions_are_counted_as_roberta_counts_them():
    graph = embedded()
    words = graph.last
    real = graph.op("Equal", of=["x", np.int64(1)]).op("Not").op("Cast", to=TensorProto.INT32).last
    graph.op("CumSum", np.array(1)).op("Cast", to=TensorProto.INT32).op("Add", np.int32(0))
    graph.op("Mul", real).op("Cast", to=TensorProto.INT64).op("Add", np.int64(1))
    graph.images[:, 2:4] %= 3
    graph.op("Gather", of=[graph.rng.normal(size=(514, HEADS * DEPTH)), graph.last])
    assert types(graph.op("Add", words).imported()).count("embedding") == 2


def test_ids_computed_from_floats_must_be_few():
    graph = Graph(TOKENS).op("Abs").op("Cast", to=TensorProto.INT64)
    with pytest.raises(ModelError, match="must stay below 256"):
        import_model(graph.op("Gather", of=[np.ones((999, 2)), graph.last]).model())


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("epsilon", [1e-3, 0])
def test_a_spelled_out_norm_is_one_layer(centred, epsilon):
    graph, axes = embedded(), np.array([-1])
    if centred:
        graph.op("Sub", of=[graph.last, graph.op("ReduceMean", axes).last])
    x = graph.last
    graph.op("Pow", 2.0).op("ReduceMean", axes)
    (graph.op("Add", epsilon) if epsilon else graph).op("Sqrt")
    graph.op("Div", of=[x, graph.last]) if centred else graph.op("Reciprocal").op("Mul", x)
    graph.op("Mul", graph.rng.normal(size=HEADS * DEPTH)).op("Add", 0.1)
    assert types(graph.compare().imported()) == "embedding layernorm step"


def spelled_gelu(graph):
    x = graph.last
    gate = graph.op("Div", np.sqrt(2)).op("Erf").op("Add", 1.0).last
    return graph.op("Mul", of=[x, 0.5]).op("Mul", gate)


@pytest.mark.parametrize("gelu", [spelled_gelu, lambda g: g.op("Gelu")])
@pytest.mark.parametrize(
    "binarise",
    [
        lambda g: g.op("Sign"),
        Graph.compare,
        lambda g: g.op("Mul", g.signs(30)).compare(threshold=g.rng.normal(size=30) / 5),
        lambda g: g.op("Mul", 20.0).op("Round").op("Clip", -2.0, 5.0),
    ],
)
def test_thresholds_follow_a_gelu_down_and_up(gelu, binarise):
    graph = embedded().compare().dense(30)
    gelu(graph.op("Mul", graph.rng.normal(size=30) * 2).op("Add", 0.05))
    assert {0, -1} <= {*np.sign(graph.values()).flat}  # its tail, and its valley
    assert "erf" not in types(binarise(graph).imported())


@pytest.mark.parametrize(("form", "shortcut"), [("tanh", False), ("none", True)])
def test_a_computed_gelu_keeps_the_zeros_of_its_tail(form, shortcut):
    graph = embedded()
    graph.op("Mul", 9.0).op("Add", 0.1) if shortcut else graph.compare().dense(9).op("Add", 0.5)
    network = import_model(graph.op("Gelu", approximate=form).op("Sign").model())
    assert types(network).endswith("multiply quantize")


def test_a_traced_module_may_take_ids_and_a_mask():
    torch = pytest.importorskip("torch")

    class Pooled(torch.nn.Embedding):
        def forward(self, ids, mask):
            x = torch.where(super().forward(ids) >= 0, 1.0, -1.0)
            return mask[:, None].float() @ x

    ids, mask = torch.tensor([[3, 0, 8]]), torch.tensor([[True, True, False]])
    module = Pooled(9, 4)
    network = bnn.from_torch(module, (ids, mask))
    assert [taken.range for taken in network.inputs] == [(0, 8), (0, 1)]
    assert products(network) == ["bits x bits"]
    found = reference.scores(network, {"ids": ids.numpy(), "mask": mask.numpy()})
    np.testing.assert_array_equal(found, module(ids, mask).detach())


def test_a_published_transformer(test_data):
    folder = test_data / "published" / "finnt_transformer_int2"
    network, expected = import_model(folder / "model.onnx.gz"), np.load(folder / "expected.npz")
    assert products(network) == ["integer x integer"] * 2
    found = reference.scores(network, expected["inputs"])
    np.testing.assert_allclose(found, expected["outputs"], atol=1e-5)
