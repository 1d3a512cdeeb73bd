"""Moving a scale that is computed for each image past a product, which then stays binary."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn import layers
from bnn.onnx import gathers
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.composites import Emit
from bnn.onnx.formulas import Formula, affine
from bnn.onnx.graph import Node

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def scaled_afterwards(
    builder: Builder, emit: Emit, node: Node, inputs: list[Any]
) -> Activation | None:
    """product(q * s) as product(q) * s, where q is whole numbers and s is one for the image."""
    x, weights, bias = *inputs[:2], node.setting("bias", inputs, 2, None)
    if not isinstance(x, Activation) or gathers.fill_of(x) or isinstance(bias, Activation):
        return None
    maker = builder.layers.get(x.layer)
    if not isinstance(maker, layers.Multiply) or x.formula.operations:
        return None
    factor, source = sorted(maker.inputs, key=lambda name: builder.values[name].size)
    levels = replace(x, layer=source, tensor=None)
    if isinstance(scale := builder.layers.get(source), layers.Scale):
        formula = Formula((affine(node, scale.scale, scale.shift),))
        levels = replace(levels, layer=scale.inputs[0], formula=formula)
    if builder.values[factor].size > 1 or builder.values[levels.layer].kind == "float":
        return None
    sums = emit(node.op, levels, weights, **node.attributes)
    result = emit("Mul", sums, Activation(factor, gathers.places((1,)), Formula()))
    if bias is None:
        return result
    if node.op == "Gemm":
        return emit("Add", result, bias * np.float32(node.get("beta", 1)))
    return emit("Add", result, bias.reshape(-1, *[1] * (result.index.ndim - 2)))
