"""Curves, binarisers and quantisers are imported by what they compute."""

import pytest

from tests.onnx_graphs import Graph, types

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
