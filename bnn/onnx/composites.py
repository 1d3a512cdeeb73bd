"""Operators that ONNX defines by simpler ones, such as norms, spelled out in those."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from bnn.errors import ModelError
from bnn.onnx.builder import Activation
from bnn.onnx.graph import Node

# It takes an operator's name, its inputs and its attributes, and returns its result.
Emit = Callable[..., Activation]
STANDARDISE = "bnn.Standardise"  # a layer norm along the last axis, without its scale and bias
_OF_TOKENS = "LayerNormalization", "RMSNormalization"
_WIDE_PIXEL = 128  # channels
_LONGEST_RUNNING_SUM = 4096


def number(x: Any) -> np.ndarray:
    return np.array(x, np.float32)


def _reduced(emit: Emit, node: Node, x: Activation, *axes: Any) -> Activation:
    if node.op == "ReduceMin":
        return emit("Neg", emit("ReduceMax", emit("Neg", x), *axes, **node.attributes))
    if node.op == "ReduceLogSum":
        return emit("Log", emit("ReduceSum", x, *axes, **node.attributes))
    if node.op == "ReduceLogSumExp":  # less the largest, so that no term overflows
        peak = emit("ReduceMax", x, *axes, **{**node.attributes, "keepdims": 1})
        rest = emit("ReduceLogSum", emit("Exp", emit("Sub", x, peak)), *axes, **node.attributes)
        return emit("Add", rest, emit("Reshape", peak, np.array(rest.index.shape, np.int64)))
    terms = emit("Abs", x) if node.op == "ReduceL1" else emit("Mul", x, x)
    total = emit("ReduceSum", terms, *axes, **node.attributes)
    return emit("Sqrt", total) if node.op == "ReduceL2" else total


def _norm(emit: Emit, node: Node, x: Activation, axes: list[int] | None = None) -> Activation:
    """Along these axes, or else over all pixels."""
    if node.get("p", 2) not in (1, 2):
        raise ModelError(f"its p must be 1 or 2, not {node.get('p')}")
    return emit(f"ReduceL{node.get('p', 2)}", x, axes=axes or list(range(2, x.index.ndim)))


def _lp_norm(emit: Emit, node: Node, x: Activation) -> Activation:
    norm = _norm(emit, node, x, [node.get("axis", -1)])
    return emit("Div", x, emit("Max", norm, np.array(np.finfo(np.float32).tiny)))  # 0 / 0 gives 0


def _standardised(emit: Emit, node: Node, x: Activation, first_axis: int) -> Activation:
    """Mean 0 and variance 1, over this axis and the later ones. An RMS norm keeps its mean.

    A norm that was spelled out in its file names its `axes` instead.
    """
    rank = x.index.ndim
    axes = [axis % rank for axis in node.get("axes", range(first_axis % rank, rank))]
    is_centred = node.op != "RMSNormalization"
    epsilon = node.get("epsilon", 1e-5)
    # A picture's narrow pixels go through the simple layers, which take whole rows at once.
    is_narrow = rank != 3 and x.index.shape[-1] < _WIDE_PIXEL
    if node.op in _OF_TOKENS and axes == [rank - 1] and rank > 1 and not is_narrow:
        return emit(STANDARDISE, x, epsilon=epsilon, centred=is_centred)
    centred = emit("Sub", x, emit("ReduceMean", x, axes=axes)) if is_centred else x
    variance = emit("ReduceMean", emit("Mul", centred, centred), axes=axes)
    return emit("Div", centred, emit("Sqrt", emit("Add", variance, number(epsilon))))


def _layer_norm(emit: Emit, node: Node, x: Activation, scale: Any, bias: Any = None) -> Activation:
    scaled = emit("Mul", _standardised(emit, node, x, node.get("axis", -1)), scale)
    return scaled if bias is None else emit("Add", scaled, bias)


def _group_norm(emit: Emit, node: Node, x: Activation, scale: Any, bias: Any) -> Activation:
    """An instance norm has a group for each channel. Opset 18 has a scale for each group."""
    if isinstance(scale, Activation) or isinstance(bias, Activation):
        raise ModelError("its scale and bias must be constants")
    batch, channels, *pixels = x.index.shape
    groups = emit("Reshape", x, np.array([batch, node.get("num_groups", channels), -1]))
    normal = emit("Reshape", _standardised(emit, node, groups, 2), np.array(x.index.shape))
    scale, bias = (
        each.repeat(channels // len(each)).reshape(-1, *[1] * len(pixels)) for each in (scale, bias)
    )
    return emit("Add", emit("Mul", normal, scale), bias)


def _mean(emit: Emit, _: Node, *inputs: Any) -> Activation:
    return emit("Div", emit("Sum", *inputs), number(len(inputs)))


def _running_sum(emit: Emit, node: Node, x: Activation, axis: Any) -> Activation:
    """A product with a triangle of ones."""
    if isinstance(axis, Activation) or axis.item() % x.index.ndim != x.index.ndim - 1:
        raise ModelError("it must sum along the last axis")
    if x.index.shape[-1] > _LONGEST_RUNNING_SUM:
        raise ModelError(f"it may span at most {_LONGEST_RUNNING_SUM:,} values")
    ones = np.triu(np.ones((x.index.shape[-1],) * 2, np.float32), node.get("exclusive", 0))
    floats = emit("Cast", x, to=TensorProto.FLOAT)
    return emit("MatMul", floats, ones.T if node.get("reverse", 0) else ones)


def _beyond(emit: Emit, node: Node, x: Activation) -> Activation:
    """ThresholdedRelu keeps what lies above a limit, and Shrink what lies beyond it either way."""
    if node.op == "ThresholdedRelu":
        return emit("Where", emit("Greater", x, number(node.get("alpha", 1))), x, number(0))
    limit, bias = node.get("lambd", 0.5), number(node.get("bias", 0))
    below = emit("Where", emit("Less", x, number(-limit)), emit("Add", x, bias), number(0))
    return emit("Where", emit("Greater", x, number(limit)), emit("Sub", x, bias), below)


OPERATORS: dict[str, Callable[..., Activation]] = {
    **dict.fromkeys(("ReduceMin", "ReduceL1", "ReduceL2", "ReduceSumSquare"), _reduced),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    **dict.fromkeys(_OF_TOKENS, _layer_norm),
    "LpNormalization": _lp_norm,
    "GlobalLpPool": _norm,
    "Mean": _mean,
    "CumSum": _running_sum,
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp"), _reduced),
    **dict.fromkeys(("ThresholdedRelu", "Shrink"), _beyond),
}
