"""QONNX's and FINN's operators, spelled in standard ones as their definitions give them.

These are for the check alone. The importer has its own reading of each, and they share no code.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from bnn.onnx.graph import Node
from bnn.onnx.runtime import compute, run

_THRESHOLDS_AT_ONCE = 16


def _bipolar(x: np.ndarray) -> np.ndarray:
    return compute("Where", compute("GreaterOrEqual", x, 0), 1, -1)


def _to_whole(x: np.ndarray, mode: str) -> np.ndarray:
    plain = {"ROUND": "Round", "HALF_EVEN": "Round", "CEIL": "Ceil", "FLOOR": "Floor"}
    if mode in plain:
        return compute(plain[mode], x)
    op, nudge = {
        "UP": ("Ceil", 0),
        "DOWN": ("Floor", 0),
        "HALF_UP": ("Floor", 0.5),
        "HALF_DOWN": ("Ceil", -0.5),
    }[mode]
    return compute("Mul", compute("Sign", x), compute(op, compute("Add", compute("Abs", x), nudge)))


def _to_level(node: Node, x: np.ndarray, bits: np.ndarray, default_mode: str) -> np.ndarray:
    width, narrow = bits.item(), node.get("narrow", 0)
    low, high = 0, 2**width - 1 - narrow
    if node.get("signed", 1):
        low, high = narrow - 2 ** (width - 1), 2 ** (width - 1) - 1
    mode = node.get("rounding_mode", default_mode).upper()
    return _to_whole(compute("Clip", x, low, high), mode)


def _quant(node: Node, *inputs: np.ndarray) -> np.ndarray:
    x, scale, zero, bits = inputs
    y = compute("Add", compute("Div", x, scale), zero)
    binary = bits.item() == 1 and node.get("signed", 1)
    y = _bipolar(y) if binary else _to_level(node, y, bits, "ROUND")
    return compute("Mul", compute("Sub", y, zero), scale)


def _trunc(node: Node, *inputs: np.ndarray) -> np.ndarray:
    x, scale, zero, _, output_scale, output_bits = inputs
    doublings = compute("Div", compute("Log", compute("Div", output_scale, scale)), np.log(2))
    step = compute("Pow", 2, compute("Round", doublings))
    y = compute("Round", compute("Add", compute("Div", x, scale), zero))
    y = _to_level(node, compute("Div", y, step), output_bits, "FLOOR")
    return compute("Mul", compute("Sub", y, compute("Div", zero, step)), output_scale)


def _multi_threshold(node: Node, x: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    last = node.get("data_layout", "").endswith("C") or x.shape[1:2] != thresholds.shape[:1]
    rows = thresholds.reshape(len(thresholds), *[1] * (0 if last else x.ndim - 2), -1)
    count = np.zeros_like(x)
    for start in range(0, rows.shape[-1], _THRESHOLDS_AT_ONCE):
        met = compute("GreaterOrEqual", x[..., None], rows[..., start:][..., :_THRESHOLDS_AT_ONCE])
        ones = compute("Cast", met, to=TensorProto.FLOAT)
        count = compute("Add", count, compute("ReduceSum", ones, np.array([-1]), keepdims=0))
    scaled = compute("Mul", count, node.get("out_scale", 1))
    return compute("Add", scaled, node.get("out_bias", 0))


def _quant_avg_pool(node: Node, x: np.ndarray) -> np.ndarray:
    size, axis = node.attributes["kernel"], -1 if node.get("data_layout") == "NHWC" else 1
    window = {"kernel_shape": [size, size], "strides": [node.attributes["stride"]] * 2}
    means = compute("AveragePool", np.moveaxis(x, axis, 1), **window)
    sums = compute("Round", compute("Mul", means, size**2)).astype(np.int64)
    width = ((2 ** node.attributes["ibits"] - 1) * size**2).bit_length()
    return np.moveaxis(sums >> max(width - node.attributes["obits"], 0), 1, axis).astype(np.float32)


def _xnor_popcount(_: Node, *both: np.ndarray) -> np.ndarray:
    product = compute("MatMul", *(compute("Sub", compute("Mul", bits, 2), 1) for bits in both))
    return compute("Mul", compute("Add", product, both[0].shape[-1]), 0.5)


def _im2col(node: Node, x: np.ndarray) -> np.ndarray:
    """For each window of an NHWC picture, its pixels' channels, row after row."""
    pads = np.array(node.get("pad_amount", [0] * 4))
    padded = compute("Pad", x, pads, node.get("pad_value", 0), np.array([1, 2]))
    kernel, strides = (np.array(node.attributes[name]) for name in ("kernel_size", "stride"))
    gaps = np.array(node.get("dilations", [1, 1]))
    room = padded.shape[1:3] - gaps * (kernel - 1)
    taps = [
        compute("Slice", padded, gaps * tap, gaps * tap + room, np.array([1, 2]), strides)
        for tap in np.ndindex(*kernel)
    ]
    return compute("Concat", *taps, axis=3)


def _channels_last(node: Node, *inputs: np.ndarray) -> np.ndarray:
    op = node.op.removesuffix("NHWC")
    turned = 2 if op == "Conv" else 1
    first = [np.moveaxis(x, -1, 1) for x in inputs[:turned]]
    return np.moveaxis(run(replace(node, op=op), [*first, *inputs[turned:]])[0], 1, -1)


# Each takes the node and its inputs, in float32.
OPERATORS: dict[str, Callable[..., Any]] = {
    "BipolarQuant": lambda _, x, scale: compute("Mul", _bipolar(x), scale),
    "Quant": _quant,
    "IntQuant": _quant,
    "Trunc": _trunc,
    "MultiThreshold": _multi_threshold,
    "XnorPopcountMatMul": _xnor_popcount,
    "QuantAvgPool2d": _quant_avg_pool,
    "Im2Col": _im2col,
    **dict.fromkeys(("ConvNHWC", "MaxPoolNHWC", "BatchNormalizationNHWC"), _channels_last),
}
