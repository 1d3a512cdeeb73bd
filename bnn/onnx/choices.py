"""Choices and logic between different computed tensors, spelled in arithmetic and comparisons."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from bnn.errors import ModelError
from bnn.onnx import elementwise
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.composites import Emit
from bnn.onnx.graph import Node

_ARG_EXTREMES = ("ArgMax", "ArgMin")
# How the count of true operands is compared with 1.
_BY_COUNT = {"And": "Greater", "Or": "GreaterOrEqual", "Xor": "Equal"}


def _number(x: float) -> np.ndarray:
    return np.array(x, np.float32)


def _two_way_arg_max(_: Builder, emit: Emit, node: Node, x: Activation) -> Activation:
    """Of two values, the place of the larger is a comparison."""
    axis = node.get("axis", 0)
    if x.index.shape[axis] != 2:
        raise ModelError("within a network it may choose between two values only")
    places = np.arange(2).reshape(2, *[1] * node.get("keepdims", 1))
    first, second = (emit("Gather", x, np.asarray(place), axis=axis) for place in places)
    comparison = "Greater" if node.op == "ArgMax" else "Less"
    comparison += "OrEqual" * node.get("select_last_index", 0)
    return emit("Cast", emit(comparison, second, first), to=TensorProto.INT64)


def _logic(_: Builder, emit: Emit, node: Node, *both: Activation) -> Activation:
    count = emit("Add", *(emit("Cast", x, to=TensorProto.FLOAT) for x in both))
    return emit(_BY_COUNT[node.op], count, _number(1))


def _equal(_: Builder, emit: Emit, __: Node, *both: Activation) -> Activation:
    return emit("Equal", emit("Sub", *both), _number(0))


def _where(builder: Builder, emit: Emit, _: Node, condition: Any, *branches: Any) -> Activation:
    """Each branch times 0 or 1. Infinities are kept out, since 0 times one is NaN."""
    terms, largest = [], float(np.finfo(np.float32).max)
    for branch, factors in zip(branches, ((1, 0), (0, 1)), strict=True):
        if isinstance(branch, Activation):
            builder.require_no_nan(builder.scaled(branch).layer)
            finite: Any = emit("Clip", branch, _number(-largest), _number(largest))
        else:
            finite = branch.astype(np.float32).clip(-largest, largest)
        if isinstance(condition, Activation):
            terms.append(emit("Mul", finite, emit("Where", condition, *map(_number, factors))))
        else:
            share = np.where(condition, *factors).astype(np.float32)
            is_computed = isinstance(finite, Activation)
            terms.append(emit("Mul", finite, share) if is_computed else finite * share)
    return emit("Add", *terms)


def is_needed(node: Node, inputs: list[Any]) -> bool:
    """Whether a node is one of these, and no function of one value, which a formula could hold."""
    operands = [x for x in inputs if isinstance(x, Activation)]
    if node.op not in OPERATORS or node.op in _ARG_EXTREMES:
        return node.op in OPERATORS
    if len(operands) > 1:
        return not elementwise.share_levels(node, operands)
    return node.op == "Where" and not operands[0].formula.discrete


OPERATORS: dict[str, Callable[..., Activation]] = {
    **dict.fromkeys(_ARG_EXTREMES, _two_way_arg_max),
    **dict.fromkeys(_BY_COUNT, _logic),
    "Equal": _equal,
    "Where": _where,
}
