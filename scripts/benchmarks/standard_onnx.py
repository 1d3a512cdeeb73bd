"""QONNX's quantisers and channels-last operators in standard ONNX, so that peers can run them."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ROUND_OPSET = 11
_TO_FRONT, _TO_BACK = [0, 3, 1, 2], [0, 2, 3, 1]


def standard(model: onnx.ModelProto) -> tuple[bytes, int]:
    """The model with its weights as constants, and its batch: 1, unless the file fixes another."""
    graph = model.graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in constants]
    nodes = [part for node in graph.node for part in _lowered(node, constants)]
    batch = inputs[0].type.tensor_type.shape.dim[0].dim_value or 1
    outputs = [helper.make_empty_tensor_value_info(each.name) for each in graph.output]
    stored = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    opsets = [helper.make_opsetid("", max(opset, _ROUND_OPSET))]
    graph = helper.make_graph(nodes, "peer", inputs, outputs, stored)
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString(), batch


def _lowered(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> Iterator[onnx.NodeProto]:
    if node.op_type == "Quant":
        yield from _quantiser(node, constants)
    elif node.domain.endswith("channels_last"):
        (result,), turned = node.output, 2 if node.op_type == "Conv" else 1
        for place, name in enumerate(node.input[:turned]):
            node.input[place] = f"{result}/{place}"
            yield helper.make_node("Transpose", [name], [node.input[place]], perm=_TO_FRONT)
        node.domain, node.output[0] = "", f"{result}/first"
        yield node
        yield helper.make_node("Transpose", node.output, [result], perm=_TO_BACK)
    else:
        yield node


def _quantiser(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> Iterator[onnx.NodeProto]:
    """As few nodes as its definition allows. The peers fold those that quantise weights."""
    (x, scale, zero, bits), (result,) = node.input, node.output
    for name in constants.keys() & {x, scale, zero}:
        constants[name] = constants[name].astype(np.float32)
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    levels, narrow = 2 ** constants[bits].item(), given.get("narrow", 0)
    ends = (narrow - levels / 2, levels / 2 - 1) if given["signed"] else (0, levels - 1 - narrow)
    limits = [f"{result}/low", f"{result}/high"]
    constants.update(zip(limits, np.array(ends, np.float32), strict=True))
    steps = [("Clip", *limits), ("Round",)]
    if constants[zero].any():
        steps = [("Add", zero), *steps, ("Sub", zero)]
    for op, *others in [("Div", scale), *steps]:
        yield helper.make_node(op, [x, *others], [x := f"{result}/{op}"])
    yield helper.make_node("Mul", [x, scale], [result])
