"""Elementwise operators with constant operands: each extends its input's formula."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from bnn.errors import ModelError
from bnn.onnx import curves, gathers, moves, pictures
from bnn.onnx.builder import PADDING, Activation, Builder
from bnn.onnx.formulas import Formula, Kind, Operation
from bnn.onnx.graph import Node
from bnn.onnx.operators import batch_norm_factors, evaluate, threshold_axis

ARITHMETIC = {"Add", "Sum", "Sub", "Mul", "Div"}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
STAIRS = {
    *_COMPARISONS,
    *("Sign", "Round", "Floor", "Ceil"),
    *("BipolarQuant", "Quant", "IntQuant", "MultiThreshold", "QuantizeLinear", "Trunc"),
}
_OF_LEVELS = {"Where", "Not", "And", "Or", "Xor", "Pow"}
OPERATORS = {
    *("Neg", "BatchNormalization", "DequantizeLinear", "Cast"),
    *("CastLike", "Relu", "LeakyRelu", "PRelu", "Abs", "Clip", "Min", "Max"),
    *ARITHMETIC,
    *STAIRS,
    *curves.CURVES,
    *_OF_LEVELS,
}
_ORDER_KEEPING_TYPES = {
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.FLOAT16,
    TensorProto.INT64,
}
_ALONG_AN_AXIS = {"BatchNormalization", "MultiThreshold", "QuantizeLinear", "DequantizeLinear"}


def share_levels(node: Node, operands: Sequence[Activation]) -> bool:
    """Whether a node mixes discrete functions of the same values, as in (x > 0) - (x <= 0)."""
    first = operands[0]
    if any(x.layer != first.layer or not np.array_equal(x.index, first.index) for x in operands):
        return False
    formulas = [x.formula for x in operands]
    if node.op == "Where":
        return formulas[0].discrete and all(each.discrete or each.monotone for each in formulas)
    return all(each.discrete and not each.unassigned for each in formulas)


def apply(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    operands = [x for x in inputs if isinstance(x, Activation)]
    if len(operands) > 1 and not share_levels(node, operands):
        raise ModelError("it is supported with one computed input only; the rest must be constant")
    if node.get("block_size"):
        raise ModelError("scales in blocks are supported for weights only")
    x = operands[0]
    if node.op == "Cast" and not x.formula.discrete and node.get("to") == TensorProto.FLOAT:
        return x
    if node.op in STAIRS and not x.formula.discrete and not x.formula.monotone:
        return apply(builder, node, _with_operand(inputs, builder.computed(x)))
    x = _broadcast(node, x, inputs)
    channels = builder.values[x.layer].channels
    arguments = _for_each_channel(node, x, inputs, channels)
    fill = None
    if x.fill is not None:
        fill = evaluate(node, [i.fill if isinstance(i, Activation) else i for i in inputs])[0]
    is_uneven = arguments is None or len(gathers.fills(x.index, fill)) > 1
    if is_uneven and len(operands) == 1 and not pictures.is_settled(builder, x):
        own = replace(pictures.settled(builder, node, x), tensor=None)
        return apply(builder, node, _with_operand(inputs, own))
    if arguments is None:
        flat = builder.flattened(x, node)
        if flat is x:
            raise ModelError("it treats copies of one value differently")
        copies = builder.values[x.layer].size // channels
        moved = [
            replace(flat, formula=i.formula.tiled(channels, copies))
            if isinstance(i, Activation)
            else i
            for i in inputs
        ]
        return apply(builder, node, moved)
    return replace(x, formula=_extended(_over_rows(node), arguments), fill=fill)


def _with_operand(inputs: Sequence[Any], operand: Any) -> list[Any]:
    return [operand if isinstance(given, Activation) else given for given in inputs]


def _broadcast(node: Node, x: Activation, inputs: Sequence[Any]) -> Activation:
    if node.op in _ALONG_AN_AXIS:
        return x
    shapes = [given.shape for given in inputs if isinstance(given, np.ndarray)]
    shape = np.broadcast_shapes(x.index.shape, *shapes)
    return x if shape == x.index.shape else moves.spread(x, shape)


def _for_each_channel(
    node: Node, x: Activation, inputs: Sequence[Any], channels: int
) -> list[Any] | None:
    """The inputs, with one entry of each constant for each of the layer's channels, if it can."""
    arguments = []
    for given in inputs:
        if not isinstance(given, np.ndarray):
            found = given
        elif node.op in _ALONG_AN_AXIS and given.ndim and len(given) > 1:
            rank = x.index.ndim
            axis = node.get("axis", 1)
            if node.op == "MultiThreshold":
                axis = threshold_axis(node, x.index.shape, given)
            rows = np.arange(len(given)).reshape(-1, *[1] * (rank - 1 - axis % rank))
            chosen = _by_channel(rows, x.index, channels)
            found = None if chosen is None else given[chosen]
        elif given.size == 1 or node.op in _ALONG_AN_AXIS:
            found = given if node.op == "MultiThreshold" else given.reshape(())
        else:
            found = _by_channel(given, x.index, channels)
        if found is None and given is not None:
            return None
        arguments.append(found)
    return arguments


def _by_channel(constant: np.ndarray, index: np.ndarray, channels: int) -> np.ndarray | None:
    inside = index != PADDING
    spread, channel = np.broadcast_to(constant, index.shape)[inside], index[inside] % channels
    found = np.full(channels, spread[0])
    found[channel] = spread
    return found if np.array_equal(found[channel], spread, equal_nan=True) else None


def _over_rows(node: Node) -> Node:
    """The node as it applies to [rows, channels]."""
    if node.op == "MultiThreshold":
        return replace(node, attributes={**node.attributes, "data_layout": "NC"})
    if "axis" in node.attributes:
        return replace(node, attributes={**node.attributes, "axis": 1})
    return node


def _extended(node: Node, arguments: list[Any]) -> Formula:
    first, *others = [x for x in arguments if isinstance(x, Activation)]
    formula = first.formula

    def run(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        values = [
            (y if given is first else given.formula(x)) if isinstance(given, Activation) else given
            for given in arguments
        ]
        return evaluate(node, values)[0]

    if others:
        operation = Operation(node, "curve", run, monotone=False)
        return formula.then(operation, *(other.formula for other in others))
    if node.op == "Equal" and not formula.discrete:
        sides = [_extended(replace(node, op=op), arguments) for op in ("Greater", "Less")]
        operation = Operation(node, "stairs", run, monotone=False)
        return Formula((*formula.operations, operation), tuple(sides))
    kind, parameters, monotone = _meaning(node, _with_operand(arguments, None), formula.discrete)
    wide = tuple(np.asarray(parameter, np.float64) for parameter in parameters)
    if kind in ("affine", "prelu") and not all(np.isfinite(each).all() for each in wide):
        raise ModelError("its constants hold NaN, infinity or a negative variance")
    branches = [
        _extended(node, _with_operand(arguments, replace(first, formula=branch)))
        for branch in formula.unassigned
    ]
    if not all(branch.discrete or branch.monotone for branch in branches):
        raise ModelError("it follows a masked assignment, and both rises and falls")
    spelling = curves.spelled(node, _with_operand(arguments, None))
    return replace(formula, unassigned=()).then(
        Operation(node, kind, run, wide, monotone, spelling), *branches
    )


def is_narrow(dtype: np.dtype) -> bool:
    """Whether this integer type is unsigned or small, so that its arithmetic may overflow."""
    return dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4)


def _meaning(node: Node, inputs: list[Any], discrete: bool) -> tuple[Kind, Sequence[Any], bool]:
    """An operation's kind, its parameters, and whether it is monotone.

    In `inputs`, None marks the place of the computed operand.
    """
    constants = [given for given in inputs if given is not None]
    may_wrap = node.op in ARITHMETIC and any(is_narrow(each.dtype) for each in constants)
    if discrete and may_wrap:
        return "curve", (), False
    match node.op, inputs:
        case "Add" | "Sum", _:
            return "affine", (1, sum(constants)), True
        case "Sub", [None, constant]:
            return "affine", (1, -constant.astype(np.float64)), True
        case "Sub", [constant, None]:
            return "affine", (-1, constant), True
        case "Mul", _:
            return "affine", (constants[0], 0), True
        case "Div", [None, constant] if constant.all():
            return "affine", (1 / constant.astype(np.float64), 0), True
        case "Neg", _:
            return "affine", (-1, 0), True
        case "BatchNormalization", [None, *parameters]:
            with np.errstate(all="ignore"):
                return "affine", batch_norm_factors(node, *parameters), True
        case "DequantizeLinear", [None, scale, *_]:
            return "affine", (scale, -scale * node.setting("zero_point", inputs, 2, 0)), True
        case "Relu", _:
            return "prelu", (0,), True
        case "LeakyRelu" | "PRelu" | "Abs", [None, *_]:
            slope = -1 if node.op == "Abs" else node.setting("alpha", inputs, 1, 0.01)
            return "prelu", (slope,), bool(np.all(slope >= 0))
        case "Clip", [None, *_]:
            low = node.setting("min", inputs, 1, -np.inf)
            return "clip", (low, node.setting("max", inputs, 2, np.inf)), True
        case "Max", [_, _]:
            return "clip", (constants[0], np.inf), True
        case "Min", [_, _]:
            return "clip", (-np.inf, constants[0]), True
    if node.op in STAIRS and (inputs[0] is None or node.op in _COMPARISONS):
        return "stairs", (), node.op != "Equal"
    if node.op in curves.CURVES or curves.spelled(node, inputs):
        return "curve", (), node.op in curves.RISING
    if discrete:
        # A choice between two constants keeps the order; anything else is judged level by level.
        choice = node.op == "Where" and inputs[0] is None
        return "curve", (), choice or (node.op == "Cast" and node.get("to") in _ORDER_KEEPING_TYPES)
    raise ModelError("in this form it is supported only on the result of a binariser or quantiser")
