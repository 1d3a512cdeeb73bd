"""ONNX's Attention operator, spelled out in products, masks and a softmax."""

from typing import Any

import numpy as np

from bnn.errors import ModelError
from bnn.onnx.builder import Activation
from bnn.onnx.composites import Emit, number
from bnn.onnx.graph import Node


def spelled_out(emit: Emit, node: Node, inputs: list[Any], is_boolean: bool) -> Activation:
    """The mask, if there is one, `is_boolean` or else is added to the scores."""
    queries, keys, values, mask, *cache = *inputs, None
    if any(each is not None for each in cache):
        raise ModelError("it reads a cache of keys; export the model for whole sequences")
    is_merged = len(_shape(queries)) == 3
    if is_merged:
        queries = _split(emit, queries, node.get("q_num_heads"))
        keys, values = (_split(emit, x, node.get("kv_num_heads")) for x in (keys, values))
    (batch, heads, rows, depth), (_, own_heads, columns, _) = _shape(queries), _shape(keys)
    if own_heads != heads:
        shared = np.arange(own_heads).repeat(heads // own_heads)
        keys, values = (emit("Gather", x, shared, axis=1) for x in (keys, values))

    # The operator scales both inputs, which would hide that they are bits.
    scores = emit("MatMul", queries, emit("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = emit("Mul", scores, number(node.get("scale", depth**-0.5)))
    if cap := node.get("softcap", 0):
        scores = emit("Mul", emit("Tanh", emit("Div", scores, number(cap))), number(cap))
    bias = np.where(_in_reach(node, rows, columns), number(0), number(-np.inf))
    if mask is not None:
        if _shape(mask)[-1] != columns:
            raise ModelError(f"its mask covers {_shape(mask)[-1]} keys, but there are {columns}")
        if is_boolean:
            mask = emit("Where", mask, number(0), number(-np.inf))
        if isinstance(mask, Activation):
            scores = emit("Add", scores, mask)
        else:
            bias = bias + mask
    if bias.any():
        scores = emit("Add", scores, bias)
    result = emit("MatMul", emit("Softmax", scores, axis=-1), values)
    if not is_merged:
        return result
    return emit(
        "Reshape", emit("Transpose", result, perm=[0, 2, 1, 3]), np.array([batch, rows, -1])
    )


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(x.index.shape if isinstance(x, Activation) else x.shape)


def _split(emit: Emit, x: Any, heads: int) -> Activation:
    by_head = emit("Reshape", x, np.array([*_shape(x)[:2], heads, -1]))
    return emit("Transpose", by_head, perm=[0, 2, 1, 3])


def _in_reach(node: Node, rows: int, columns: int) -> np.ndarray:
    """Which keys each query may see. A window's size of -1 sets no limit."""
    ahead = np.arange(columns) - np.arange(rows)[:, None]
    left, right = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if node.get("is_causal", 0) else right
    return np.asarray(((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right)))
