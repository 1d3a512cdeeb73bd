"""Pools, reductions over pixels, and softmax."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx import geometry, pictures
from bnn.onnx.builder import PADDING, Activation, Builder
from bnn.onnx.formulas import Formula, affine
from bnn.onnx.graph import Node
from bnn.values import Window


def pool(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    (x,) = inputs
    sizes = x.index.shape[2:]
    declared = geometry.window(node, node.attributes["kernel_shape"], sizes)
    window = geometry.with_overhang(node, declared, sizes)
    if window.dilation != (1, 1):
        raise ModelError("dilated pools are not supported")
    counts_padding = bool(node.get("count_include_pad") and any(declared.padding))
    source = pictures.picture(builder, node, x)
    if counts_padding and window != declared:
        # The declared padding counts towards the mean, and the overhang doesn't.
        source = pictures.without_border(builder, node, _padded(source.x, declared))
        overhang = np.subtract(window.padding, declared.padding).tolist()
        window, counts_padding = replace(window, padding=tuple(overhang)), False
    elif any(source.margins):
        if _takes_border(builder, node, source, window):
            padding = np.add(window.padding, source.margins).tolist()
            window, counts_padding = replace(window, padding=tuple(padding)), True
        else:
            source = pictures.without_border(builder, node, source.x)
    if node.op == "MaxPool":
        layer, formula = _max_pool(builder, node, source.x, window)
    else:
        layer, formula = _mean(builder, node, source.x, window, counts_padding), Formula()
    result = pictures.channels_first(builder, layer, x.index.ndim, source.order)
    return replace(result, formula=formula)


def _padded(x: Activation, window: Window) -> Activation:
    widths = [(0, 0), (0, 0), window.padding[::2], window.padding[1::2]]
    if x.index.ndim == 3:
        del widths[2]
    fill = np.pad(np.zeros(x.index.shape) if x.fill is None else x.fill, widths)
    return replace(x, index=np.pad(x.index, widths, constant_values=PADDING), fill=fill)


def _takes_border(builder: Builder, node: Node, source: pictures.Picture, window: Window) -> bool:
    """Whether the pool's own padding does what an earlier Pad did."""
    if any(window.padding) or (np.array(source.margins) >= window.size * 2).any():
        return False
    if node.op == "AveragePool":
        return not source.fill.any()
    domain, formula = builder.domain(source.x.layer), source.x.formula
    lowest = formula(domain.numbers(domain.ends)).min(axis=0)
    return formula.monotone and bool((source.fill <= lowest[source.order]).all())


def _max_pool(builder: Builder, node: Node, x: Activation, window: Window) -> tuple[str, Formula]:
    """A max pool, moved ahead of a monotone formula so that integer sums reach their thresholds.

    Where the formula falls, the largest f(x) is f(-(the largest -x)).
    """
    if x.formula.discrete or not x.formula.monotone:
        x = builder.reduced(x, node)
    domain = builder.domain(x.layer)
    first, last = x.formula(domain.numbers(domain.ends))
    source, formula, sign = x.layer, x.formula, np.where(first > last, -1, 1).astype(np.int16)
    if (sign < 0).any():
        maker = builder.layers.get(source)
        if isinstance(maker, layers.Conv):
            turned = replace(maker, weights=maker.weights * sign[:, None, None, None])
            source = builder.add(turned, list(maker.inputs), *builder.origins[x.layer])
            builder.parities[source] = builder.parities.get(x.layer)
            if x.layer in builder.exact:
                builder.exact.add(source)
        elif domain.value.kind == "bits":
            turned_bits = layers.Step(np.zeros(len(sign), np.int32), sign < 0)
            source = builder.add(turned_bits, [source], node)
        else:
            source = builder.add(layers.Scale(sign, 0 * sign), [source], node)
        formula = Formula((affine(node, sign), *formula.operations))
    layer = layers.MaxPool(window.size, window.stride, window.padding)
    return builder.add(layer, [source], node), formula


def _mean(builder: Builder, node: Node, x: Activation, window: Window, counts_padding: bool) -> str:
    source = builder.computed(x).layer
    if window.size == builder.values[source].shape[:2] and not any(window.padding):
        return builder.add(layers.GlobalAvgPool(), [source], node)
    layer = layers.AvgPool(window.size, window.stride, window.padding, counts_padding)
    return builder.add(layer, [source], node)


def reduce(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    """The mean, sum or maximum of each channel's pixels, rows or columns."""
    x = inputs[0]
    axes = sorted(int(axis) % x.index.ndim for axis in node.setting("axes", inputs, 1, ()))
    if not axes and node.get("noop_with_empty_axes"):
        return x
    axes = axes or list(range(2 if node.op.startswith("Global") else 0, x.index.ndim))
    rows = _rows(x.index, axes)
    height, width, channels = shape = builder.values[x.layer].shape
    for size, spanned in (((height, width), [0, 1]), ((1, width), [1]), ((height, 1), [0])):
        windows = _rows(pictures.places(shape), spanned)
        found = np.searchsorted(windows[:, 0], rows[:, 0]).clip(0, len(windows) - 1)
        if 0 not in axes and np.array_equal(windows[found], rows):
            window = Window(size)
            break
    else:
        raise ModelError(f"it may span rows and columns, but not the batch or {channels} channels")
    if "Max" in node.op:
        layer, formula = _max_pool(builder, node, x, window)
    else:
        layer = _mean(builder, node, x, window, counts_padding=False)
        formula = Formula((affine(node, window.taps),) if node.op == "ReduceSum" else ())
    index = found.reshape([1 if axis in axes else n for axis, n in enumerate(x.index.shape)])
    return Activation(
        layer, index if node.get("keepdims", 1) else index.squeeze(tuple(axes)), formula
    )


def softmax(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    x = builder.computed(inputs[0])
    rows = np.sort(_rows(x.index, _softmax_axes(node, x.index.ndim)), axis=1)
    if rows.shape[1] == 1:
        raise ModelError("it must span the scores, but spans the batch or a single value")
    if len(rows) == 1:
        x = builder.flattened(x, node)
    pixels = _rows(pictures.places(builder.values[x.layer].shape), [2])
    if not np.array_equal(rows[rows[:, 0].argsort()], pixels):
        raise ModelError("it must span either a whole image or each pixel's channels")
    return replace(x, layer=builder.add(layers.Softmax(node.op == "LogSoftmax"), [x.layer], node))


def _softmax_axes(node: Node, rank: int) -> list[int]:
    """Before opset 13, a softmax spans every axis from its own onwards."""
    if node.opset < 13:
        return list(range(node.get("axis", 1) % rank, rank))
    return [node.get("axis", -1) % rank]


def _rows(index: np.ndarray, axes: list[int]) -> np.ndarray:
    """One row for each set of elements that an operator over these axes takes together."""
    moved = np.moveaxis(index, axes, range(-len(axes), 0))
    return moved.reshape(-1, int(np.prod([index.shape[axis] for axis in axes])))
