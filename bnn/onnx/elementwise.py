"""Elementwise operators that are functions of one value: each extends that value's formula."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from bnn.errors import ModelError
from bnn.expressions import Expression, Operand, X, fold
from bnn.onnx import gathers, indices, moves, pictures, spellings
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.formulas import Formula, Kind, Operation
from bnn.onnx.graph import Node
from bnn.onnx.indices import PADDING
from bnn.onnx.limits import LARGEST
from bnn.onnx.operators import evaluate, threshold_axis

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
    *spellings.CURVES,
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
    """Whether a node mixes functions of the same values, of which stairs may make levels.

    Examples are (x > 0) - (x <= 0), and x * (x > 0).
    """
    first = operands[0]
    if any(x.layer != first.layer or not indices.equal(x.index, first.index) for x in operands):
        return False
    smooth = sum(not x.formula.stepped for x in operands)
    if node.op == "Where":
        return first.formula.stepped
    return smooth <= (node.op in ("Add", "Sum", "Sub", "Mul", "Max", "Min"))


def apply(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    operands = [x for x in inputs if isinstance(x, Activation)]
    if len(operands) > 1 and not share_levels(node, operands):
        raise ModelError("it is supported with one computed input only; the rest must be constant")
    if node.get("block_size"):
        raise ModelError("scales in blocks are supported for weights only")
    x = operands[0]
    if node.op == "Add":  # a mask's -infinity would turn later scales of 0 into NaN
        inputs = [np.maximum(y, -LARGEST) if _is_masking(y) else y for y in inputs]
    if node.op == "Cast" and node.get("to") == TensorProto.FLOAT and not x.formula.retypes:
        return x
    for operand in operands:
        builder.note(operand)
    # Following a curve through all floats is slow, and gains no exactness.
    is_slow = x.formula.has_turning_curve and builder.values[x.layer].kind == "float"
    is_followed = x.formula.discrete or (x.formula.turns_are_known and not is_slow)
    if node.op in STAIRS | {"Cast"} and not is_followed:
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
        dtype = x.formula(np.zeros((1, channels), np.float32)).dtype
        return apply(builder, node, _with_operand(inputs, _retyped(node, own, dtype)))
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
    if node.op == "Sign" and fill is not None:
        builder.sign_padding[node.output] = x.index == PADDING
    return replace(x, formula=_extended(_over_rows(node), arguments), fill=fill)


def _is_masking(given: Any) -> bool:
    return isinstance(given, np.ndarray) and all(f(given).any() for f in (np.isneginf, np.isfinite))


def _retyped(node: Node, x: Activation, dtype: np.dtype) -> Activation:
    """A gather leaves floats, where the source's mask may be booleans or integers."""
    if dtype not in (bool, np.int32, np.int64) or x.formula.discrete:
        return x
    cast = node.becoming("Cast", to=helper.np_dtype_to_tensor_dtype(dtype))
    return replace(x, formula=x.formula.then(_cast(cast)))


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
    varying = {index.ndim - 1 - axis for axis, size in enumerate(constant.shape[::-1]) if size > 1}
    index = indices.thinned(index, channels, varying)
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
    operands = [x for x in arguments if isinstance(x, Activation)]
    operands.sort(key=lambda x: not x.formula.stepped)  # so that a mix follows its stairs
    first, formula = operands[0], operands[0].formula

    def run(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        values = [
            (y if given is first else given.formula(x)) if isinstance(given, Activation) else given
            for given in arguments
        ]
        return evaluate(node, values)[0]

    if node.op == "Cast" and not formula.discrete:
        return formula.then(_cast(node))
    inputs = [Operand(operands.index(x)) if isinstance(x, Activation) else x for x in arguments]
    spelling = spellings.spelled(node, inputs)
    if others := tuple(x.formula for x in operands[1:]):
        return formula.then(Operation(node, "mix", run, spelling, monotone=False, others=others))
    constants = [given for given in inputs if isinstance(given, np.ndarray)]
    if formula.discrete and any(_is_inexact(node, each.dtype) for each in constants):
        return formula.then(Operation(node, "curve", run, monotone=False))
    kind, monotone, turn = _meaning(node, inputs, formula.discrete, spelling)
    if kind in ("affine", "prelu") and not _is_finite(spelling):
        raise ModelError("its constants hold NaN, infinity or a negative variance")
    return formula.then(Operation(node, kind, run, spelling, monotone, turn))


def _cast(node: Node) -> Operation:
    """Floats to another type. ONNX leaves open what an integer too small for them holds."""
    dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"])
    if dtype.kind == "b":
        return Operation(node, "stairs", lambda y, _: y != 0, None, False, np.zeros(()))
    if dtype.kind in "iu":
        low, high = np.clip([np.iinfo(dtype).min, float(np.iinfo(dtype).max)], -(2**30), 2**30)
        spelling = spellings.whole(("clip", X, low, high), "DOWN")
        return Operation(node, "stairs", lambda y, _: y.clip(low, high).astype(dtype), spelling)
    kind: Kind = "affine" if dtype in (np.float32, np.float64) else "curve"
    return Operation(node, kind, lambda y, _: y.astype(dtype), spellings.spelled(node, [X]))


def is_narrow(dtype: np.dtype) -> bool:
    """Whether this integer type is unsigned or small, so that its arithmetic may overflow."""
    return dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4)


def _is_inexact(node: Node, dtype: np.dtype) -> bool:
    return (node.op in ARITHMETIC and is_narrow(dtype)) or (node.op, dtype.kind) == ("Div", "i")


def _is_finite(spelling: Expression | None) -> bool:
    return bool(
        fold(
            spelling,
            lambda leaf: isinstance(leaf, Operand) or np.isfinite(np.asarray(leaf, float)).all(),
            lambda _, *parts: all(parts),
        )
    )


def _meaning(
    node: Node, inputs: list[Any], discrete: bool, spelling: Expression | None
) -> tuple[Kind, bool, np.ndarray | None]:
    """An operation's kind, whether it is monotone, and if it isn't, where it turns."""
    constants = [given for given in inputs if isinstance(given, np.ndarray)]
    is_first = isinstance(inputs[0], Operand)
    match node.op:
        case "Add" | "Sum" | "Sub" | "Mul" | "Neg":
            return "affine", True, None
        case "BatchNormalization" | "DequantizeLinear" if is_first:
            return "affine", True, None
        case "Div" if is_first and constants[0].all():
            return "affine", True, None
        case "Div" if is_first:
            raise ModelError("it divides by 0")
        case "Relu" | "LeakyRelu" | "PRelu" | "Abs" if is_first:
            slope = -1 if node.op == "Abs" else node.setting("alpha", inputs, 1, 0)
            return "prelu", bool(np.all(slope >= 0)), np.zeros(())
        case "Clip" | "Max" | "Min" if spelling:
            return "clip", True, None
        case "Equal":
            return "stairs", False, constants[0]
    if node.op in STAIRS and (is_first or node.op in _COMPARISONS):
        return "stairs", True, None
    if node.op in spellings.CURVES or (spelling and node.op in ("Div", "Pow")):
        return "curve", node.op in spellings.RISING, spellings.turn_of(node)
    if discrete:
        # A choice between two constants keeps the order; anything else is judged level by level.
        choice = node.op == "Where" and is_first
        keeps_order = node.op == "Cast" and node.get("to") in _ORDER_KEEPING_TYPES
        return "curve", choice or keeps_order, None
    raise ModelError("in this form it is supported only on the result of a binariser or quantiser")
