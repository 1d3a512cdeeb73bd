"""Evaluating one node: `onnx.reference`, with the QONNX operators added.

Batch norm, the pools and softmax are here too. The reference's batch norm learns from its input
in old opsets, its pools loop in Python over every output, and its softmax ignores the opset.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bnn.errors import ModelError
from bnn.onnx import geometry
from bnn.onnx.graph import Node
from bnn.values import MAX_ELEMENTS, Window

_evaluators: WeakKeyDictionary[Node, ReferenceEvaluator] = WeakKeyDictionary()

# These mean the same in earlier opsets, for which the reference has no code.
_FIRST_IMPLEMENTED = {"DequantizeLinear": 19}
_SPREADING = ("ConstantOfShape", "Expand", "Tile")
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ROUND": np.rint,
    "HALF_EVEN": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "DOWN": np.trunc,
    "UP": lambda x: np.copysign(np.ceil(abs(x)), x),
    "HALF_UP": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "HALF_DOWN": lambda x: np.copysign(np.ceil(abs(x) - 0.5), x),
}


def evaluate(node: Node, inputs: Sequence[Any]) -> list[np.ndarray]:
    """The node's outputs. An input that is left out is None."""
    with node.blamed(), np.errstate(all="ignore"):
        if node.op in _SPREADING and np.prod(inputs[-1], dtype=float) > MAX_ELEMENTS:
            raise ModelError(f"its result would hold more than {MAX_ELEMENTS:,} values")
        if node.op in _ADDED:
            return [np.asarray(_ADDED[node.op](node, *inputs))]
        return _by_reference(node, inputs)


def _by_reference(node: Node, inputs: Sequence[Any]) -> list[np.ndarray]:
    names = ["" if given is None else f"in{place}" for place, given in enumerate(inputs)]
    if node not in _evaluators:
        if not onnx.defs.has(node.op):
            raise ModelError("this operator isn't supported")
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in node.attributes.items()
            if not (isinstance(value, list) and not value)
        }
        outputs = [f"out{place}" for place in range(len(node.outputs))]
        proto = helper.make_node(node.op, names, outputs, **attributes)
        # Given a bare node, the evaluator would take it to be of the newest opset.
        takes, gives = ([*map(helper.make_empty_tensor_value_info, n)] for n in (names, outputs))
        graph = helper.make_graph([proto], "node", takes, gives)
        opset = max(node.opset, _FIRST_IMPLEMENTED.get(node.op, 0))
        _evaluators[node] = ReferenceEvaluator(graph, opsets={"": opset})
    results = _evaluators[node].run(None, dict(zip(names, inputs, strict=True)))
    return [np.asarray(result) for result in results]


def _bipolar(x: np.ndarray) -> np.ndarray:
    return np.where(x >= 0, np.float32(1), np.float32(-1))


def _rounded(node: Node, x: np.ndarray, default: str) -> np.ndarray:
    mode = node.get("rounding_mode", default).upper()
    if mode not in _ROUNDINGS:
        raise ModelError(f"rounding mode {mode!r} is not one of {', '.join(_ROUNDINGS)}")
    return _ROUNDINGS[mode](x)


def _level_range(node: Node, bits: np.ndarray, narrow: int) -> tuple[int, int]:
    count, narrow = 2 ** min(int(bits.item()), 32), node.get("narrow", narrow)
    return (
        (narrow - count // 2, count // 2 - 1) if node.get("signed", 1) else (0, count - 1 - narrow)
    )


def _quant(
    node: Node, x: np.ndarray, scale: np.ndarray, zero: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    level = x / scale + zero
    if bits.item() == 1 and node.get("signed", 1):
        level = _bipolar(level)
    else:
        level = _rounded(node, level.clip(*_level_range(node, bits, narrow=1)), "ROUND")
    return ((level - zero) * scale).astype(np.float32)


def _trunc(
    node: Node, x: np.ndarray, scale: np.ndarray, zero: np.ndarray, *rest: Any
) -> np.ndarray:
    """Drop a sum's low bits, as Brevitas does after an average pool."""
    if len(rest) != 3:
        raise ModelError("it has no output scale; export it with a newer Brevitas")
    _, result_scale, bits = rest
    divisor = 2 ** np.rint(np.log2(result_scale / scale))
    level = (np.rint(x / scale + zero) / divisor).clip(*_level_range(node, bits, narrow=0))
    return ((_rounded(node, level, "FLOOR") - zero / divisor) * result_scale).astype(np.float32)


def _quantize_linear(node: Node, x: np.ndarray, scale: np.ndarray, zero: Any = None) -> np.ndarray:
    """The reference casts before it saturates, so that large inputs would wrap round."""
    along_axis = [-1] + [1] * (x.ndim - 1 - node.get("axis", 1) % x.ndim)
    reach = (1 << 17) * np.abs(scale.reshape(along_axis) if scale.size > 1 else scale)
    return _by_reference(node, [x.clip(-reach, reach), scale, zero])[0]


def threshold_axis(node: Node, rank: int) -> int:
    """The axis along which a MultiThreshold's rows apply."""
    layout = node.get("data_layout") or ("NWC" if rank == 3 else "NC")
    return min(layout.index("C"), rank - 1)


def _multi_threshold(node: Node, x: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    axis = threshold_axis(node, x.ndim)
    passed = np.zeros(np.moveaxis(x, axis, -1).shape, np.float32)
    for column in thresholds.T:
        passed += np.moveaxis(x, axis, -1) >= column
    return np.moveaxis(passed, -1, axis) * node.get("out_scale", 1.0) + node.get("out_bias", 0.0)


def batch_norm_factors(node: Node, *parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift, rounded as onnxruntime rounds them."""
    if node.get("training_mode"):
        raise ModelError("it is in training mode; call model.eval() before exporting")
    weight, bias, mean, variance = parameters
    scale = 1 / np.sqrt(variance + np.float32(node.get("epsilon", 1e-5))) * weight
    return scale, bias - mean * scale


def _batch_norm(node: Node, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    scale, shift = batch_norm_factors(node, *parameters)
    return np.moveaxis(np.moveaxis(x, 1, -1) * scale + shift, -1, 1)


def _conv(node: Node, x: np.ndarray, weights: np.ndarray, bias: Any = None) -> np.ndarray:
    pads = geometry.window(node, weights.shape[2:], x.shape[2:]).padding
    explicit = {"auto_pad": "NOTSET", "pads": pads if x.ndim == 4 else pads[1::2]}
    node = replace(node, attributes={**node.attributes, **explicit})
    return _by_reference(node, [x, weights, bias])[0]


def _padded(x: np.ndarray, margins: Sequence[int], fill: float) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), margins[::2], margins[1::2]], constant_values=fill)


def _taps(x: np.ndarray, window: Window) -> np.ndarray:
    """[taps, N, C, down, across] of an input that is already padded."""
    seen = np.lib.stride_tricks.sliding_window_view(x, window.size, axis=(2, 3))
    seen = seen[:, :, :: window.stride[0], :: window.stride[1]]
    return np.stack([seen[..., row, column] for row, column in np.ndindex(*window.size)])


def _pool(node: Node, x: np.ndarray) -> np.ndarray:
    declared = geometry.window(node, node.attributes["kernel_shape"], x.shape[2:])
    window = geometry.with_overhang(node, declared, x.shape[2:])
    picture = x.reshape(*x.shape[:2], -1, x.shape[-1]).astype(np.float32)
    if node.op == "MaxPool":
        result = _taps(_padded(picture, window.padding, -np.inf), window).max(axis=0)
    else:
        counted = _padded(np.ones_like(picture), declared.padding, node.get("count_include_pad", 0))
        counted = _padded(counted, np.subtract(window.padding, declared.padding).tolist(), 0)
        sums = _taps(_padded(picture, window.padding, 0), window).sum(axis=0)
        result = sums / _taps(counted, window).sum(axis=0)
    return (result if x.ndim == 4 else result[:, :, 0]).astype(x.dtype)


def softmax_axes(node: Node, rank: int) -> tuple[int, ...]:
    """Before opset 13, a softmax spans every axis from its own onwards."""
    if node.opset < 13:
        return tuple(range(node.get("axis", 1) % rank, rank))
    return (node.get("axis", -1) % rank,)


def _softmax(node: Node, x: np.ndarray) -> np.ndarray:
    axes = softmax_axes(node, x.ndim)
    shifted = x - x.max(axis=axes, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=axes, keepdims=True))
    return logs if node.op == "LogSoftmax" else np.exp(logs)


_ADDED: dict[str, Callable[..., np.ndarray]] = {
    "BipolarQuant": lambda _, x, scale: _bipolar(x) * scale,
    "Quant": _quant,
    "IntQuant": _quant,
    "Trunc": _trunc,
    "QuantizeLinear": _quantize_linear,
    "MultiThreshold": _multi_threshold,
    "XnorPopcountMatMul": lambda _, a, b: a @ b + (1 - a) @ (1 - b),
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
}
