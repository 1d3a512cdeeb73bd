"""Means, sums, maxima, softmax and layer norm, along any axes of an image."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx import indices, pictures, pooling
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.formulas import Formula, affine
from bnn.onnx.graph import Node
from bnn.values import Window


def reduce(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    """A pool takes whole pictures, rows or columns, and then the rest is taken as channels."""
    x, rank = inputs[0], inputs[0].index.ndim
    if isinstance(given := node.setting("axes", inputs, 1, ()), Activation):
        raise ModelError("its axes must be constants")
    axes = sorted(int(axis) % rank for axis in given)
    if not axes and node.get("noop_with_empty_axes"):
        return x
    axes = axes or list(range(2 if node.op.startswith("Global") else 0, rank))
    if 0 in axes and len(axes) < rank:
        raise ModelError("it may span an image's axes, or the whole tensor, but not the batch")
    if 0 in axes:
        builder.spanning_batch.append(node)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.index.shape)]
    if not pictures.is_whole(builder, x):
        x = pictures.settled(builder, node, x)
    x = replace(x, index=_in_rows(x.index, axes))
    count = x.index.shape[-1]
    x, scale, shift = _unscaled(builder, x) if node.op == "ReduceSum" else (x, 1, 0)
    is_whole_sum = builder.values[x.layer].kind != "float" and not x.formula.operations
    x = _over_channels(builder, node, _over_pixels(builder, node, x))
    if node.op == "ReduceSum":
        total = affine(node, count)
        if is_whole_sum:  # a threshold must see the whole number, and not the mean's rounding
            total = replace(total, apply=lambda mean, _: np.rint(mean * count))
        x = replace(x, formula=x.formula.then(total).then(affine(node, scale, shift * count)))
    index = x.index.reshape(shape)
    return replace(x, index=index if node.get("keepdims", 1) else index.squeeze(tuple(axes)))


def _unscaled(builder: Builder, x: Activation) -> tuple[Activation, float, float]:
    """Whole numbers without the scale and shift that all their channels share."""
    source = builder.scaled(x)
    if (
        builder.values[source.layer].kind == "float"
        or np.ptp([source.scale, source.shift], 1).any()
    ):
        return x, 1, 0
    return Activation(source.layer, x.index, Formula()), source.scale[0], source.shift[0]


def _over_pixels(builder: Builder, node: Node, x: Activation) -> Activation:
    """Pool with the largest window that each row of the tensor holds a whole number of."""
    height, width, channels = shape = builder.values[x.layer].shape
    rows, columns, depths = np.unravel_index(x.index, shape)
    for down, across in ((height, width), (1, width), (height, 1)):
        if down * across == 1 or x.index.shape[-1] % (down * across):
            continue
        pooled = (rows // down * (width // across) + columns // across) * channels + depths
        runs = np.sort(pooled).reshape(*x.index.shape[:-1], -1, down * across)
        if not np.ptp(runs, axis=-1).any():
            window = Window((down, across), is_global=(down, across) == (height, width))
            if "Max" in node.op:
                layer, formula = pooling.max_pool(builder, node, x, window)
            else:
                layer, formula = pooling.mean(builder, node, x, window, False), Formula()
            return Activation(layer, runs[..., 0].astype(np.int32), formula)
    return x


def _over_channels(builder: Builder, node: Node, x: Activation) -> Activation:
    if (count := x.index.shape[-1]) == 1:
        return x
    x = _as_channels(builder, node, x)
    layer = layers.ChannelMax() if "Max" in node.op else layers.ChannelMean()
    return Activation(builder.add(layer, [x.layer], node), x.index[..., :1] // count, Formula())


def _as_channels(builder: Builder, node: Node, x: Activation) -> Activation:
    """The tensor over a layer that has a pixel for each of its rows."""
    x = builder.computed(x)
    if pictures.is_whole(builder, x):
        x = builder.flattened(x, node) if x.index.size == x.index.shape[-1] else x
        channels = builder.values[x.layer].channels
        if channels == x.index.shape[-1] and indices.is_level(x.index, -1, channels):
            return x
    return pictures.along(builder, node, x, -1)


def softmax(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    (x,), rank = inputs, inputs[0].index.ndim
    # Before opset 13, a softmax spans every axis from its own onwards.
    first = node.get("axis", 1 if node.opset < 13 else -1) % rank
    axes = list(range(first, rank)) if node.opset < 13 else [first]
    rows = _in_rows(x.index, axes)
    if rows.shape[-1] == 1:
        raise ModelError("it must span the scores, but spans the batch or a single value")
    fill = None if x.fill is None else _in_rows(x.fill, axes)
    source = replace(builder.computed(x), index=rows, fill=fill, tensor=None)
    source = pictures.unflattened(builder, node, source)
    if not pictures.has_heads(builder, source):
        source = _as_channels(builder, node, source)
    groups = builder.values[source.layer].channels // rows.shape[-1]
    layer = builder.add(layers.Softmax(node.op == "LogSoftmax", groups), [source.layer], node)
    index = source.index.reshape(np.moveaxis(x.index, axes, range(-len(axes), 0)).shape)
    return Activation(layer, np.moveaxis(index, range(-len(axes), 0), axes), Formula())


def layer_norm(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    source = _as_channels(builder, node, inputs[0])
    norm = layers.LayerNorm(node.get("epsilon"), node.get("centred"))
    return Activation(builder.add(norm, [source.layer], node), source.index, Formula())


def _in_rows(array: np.ndarray, axes: list[int]) -> np.ndarray:
    """These axes as one, after the others: a row is what an operator takes together."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: array.ndim - len(axes)], -1)
