"""Matching a tensor's arrangement to the pictures and rows that layers work on."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx import gathers, indices
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.formulas import Formula
from bnn.onnx.graph import Node
from bnn.onnx.indices import PADDING, places
from bnn.values import NO_MARGINS, Margins


@dataclass(frozen=True, eq=False)
class Picture:
    """An NCHW tensor that is a layer's whole result, with a border and its channels in any order.

    The tensor's channel c is the layer's `order[c]`, and its border holds `fill[c]`.
    """

    x: Activation
    order: np.ndarray
    margins: Margins
    fill: np.ndarray


def channels_first(
    builder: Builder, layer: str, rank: int, order: np.ndarray | None = None
) -> Activation:
    """A layer's result as [1, C, H, W], or as [1, C, W] for a rank of 3."""
    index = places(builder.values[layer].shape).transpose(2, 0, 1)[None]
    if order is not None and (np.diff(order) < 0).any():
        index = index[:, order]
    return Activation(layer, index if rank == 4 else index[:, :, 0], Formula())


def unpadded(index: np.ndarray) -> tuple[np.ndarray, Margins]:
    """An NCHW or NCW index as [C, H, W] without its border, and the border's widths."""
    if index.ndim not in (3, 4) or len(index) != 1:
        raise ModelError(f"one image makes a tensor of shape {list(index.shape)}, not 1xCxHxW")
    planes = index.reshape(index.shape[1], -1, index.shape[-1])
    if not indices.has_padding(index):
        return planes, NO_MARGINS
    rows, columns = (np.flatnonzero((planes != PADDING).any(axis=(0, a))) for a in (2, 1))
    top, left, bottom, right = map(int, (rows[0], columns[0], rows[-1] + 1, columns[-1] + 1))
    margins = top, left, planes.shape[1] - bottom, planes.shape[2] - right
    return planes[:, top:bottom, left:right], margins


def picture(builder: Builder, node: Node, x: Activation, any_order: bool = True) -> Picture:
    """The border is left to the reader, whose own padding costs nothing and keeps bits binary."""
    planes, margins = unpadded(x.index)
    fill = np.full(len(planes), gathers.fill_of(x))
    whole, order = places(builder.values[x.layer].shape).transpose(2, 0, 1), planes[:, 0, 0]
    if indices.equal(planes, whole) or (
        any_order
        and np.array_equal(np.sort(order), whole[:, 0, 0])
        and np.array_equal(planes, whole[order])
    ):
        return Picture(x, order, margins, fill)
    inside = gathers.gathered(builder, node, x, planes.transpose(1, 2, 0))
    widths = (0, 0), margins[::2], margins[1::2]
    index = np.pad(inside.index.transpose(2, 0, 1), widths, constant_values=PADDING)
    x = replace(inside, index=index.reshape(x.index.shape), fill=x.fill if any(margins) else None)
    return Picture(x, np.arange(len(planes)), margins, fill)


def is_padding_of_conv(builder: Builder, source: Picture) -> bool:
    """Whether a border other than 0 is +1 or -1, or a level next to 0 of whole numbers."""
    scaled = builder.scaled(source.x)
    is_whole = builder.values[scaled.layer].kind != "float"
    level = gathers.level(scaled.scale, scaled.shift, source.fill[0])
    return abs(source.fill[0]) == 1 or (is_whole and level is not None)


def without_border(builder: Builder, node: Node, x: Activation) -> Picture:
    """The tensor as a picture whose pixels include its border."""
    channels = x.index.shape[1]
    x = along(builder, node, x, 1)
    return Picture(x, np.arange(channels), NO_MARGINS, np.zeros(channels))


def is_transposed(builder: Builder, x: Activation) -> bool:
    """Whether the tensor's rows are the layer's columns, as in Keras' 1-D pools."""
    planes, (_, width, channels) = unpadded(x.index)[0], builder.values[x.layer].shape
    if x.index.ndim == 3 or width == 1 or planes.shape[1] == 1:
        return False
    return bool(planes[0, 1, 0] - planes[0, 0, 0] == channels)


def mirrored(x: Activation) -> Activation:
    """The tensor with its rows and columns exchanged."""
    fill = None if x.fill is None else x.fill.swapaxes(2, 3)
    return replace(x, index=x.index.swapaxes(2, 3), fill=fill)


def is_whole(builder: Builder, x: Activation) -> bool:
    """Whether the tensor holds each value of its layer once, and nothing else."""
    return indices.covers(x.index, builder.values[x.layer].size)


def is_settled(builder: Builder, x: Activation) -> bool:
    """Whether the tensor is whole, and is a row or has its layer's channels as one of its axes."""
    channels = builder.values[x.layer].channels
    axes = (axis for axis, size in enumerate(x.index.shape) if size == channels)
    return is_whole(builder, x) and (
        x.index.ndim <= 2
        or any(indices.is_level(x.index, axis, channels) for axis in axes)
        or has_heads(builder, x)
    )


def has_heads(builder: Builder, x: Activation) -> bool:
    """Whether the tensor is whole, and its last axis is one of equal runs of a pixel's channels."""
    value, width = builder.values[x.layer], x.index.shape[-1]
    if not 1 < width < value.channels < value.size or value.channels % width:
        return False
    return is_whole(builder, x) and indices.is_level(x.index, -1, width)


def unflattened(builder: Builder, node: Node, x: Activation) -> Activation:
    """Scores that were flattened to get a bias of each element, back in their product's shape."""
    maker = builder.layers.get(x.layer)
    while isinstance(maker, layers.Scale | layers.Flatten):
        maker = builder.layers.get(maker.inputs[0])
    if not (isinstance(maker, layers.MatMul) and is_whole(builder, x)):
        return x
    shape = builder.values[maker.name].shape
    if shape == builder.values[x.layer].shape or not indices.is_level(
        x.index, -1, x.index.shape[-1]
    ):
        return x
    return replace(gathers.gathered(builder, node, x, places(shape)), index=x.index)


def settled(builder: Builder, node: Node, x: Activation) -> Activation:
    """The tensor over a layer that holds just it."""
    return x if is_settled(builder, x) else along(builder, node, x, channel_axis(builder, x))


def channel_axis(builder: Builder, x: Activation) -> int:
    """Axis 1, unless only the last axis runs along the channels of the layer's pixels."""

    def runs_along_channels(axis: int) -> bool:
        lines = np.moveaxis(x.index, axis, -1).reshape(-1, x.index.shape[axis])
        line = lines[lines.max(axis=1).argmax()]
        line = line[line != PADDING]
        return bool(np.ptp(line) and not np.ptp(line // builder.values[x.layer].channels))

    last = x.index.ndim - 1
    return last if last < 2 or (runs_along_channels(last) and not runs_along_channels(1)) else 1


def along(builder: Builder, node: Node, x: Activation, axis: int) -> Activation:
    """The tensor over a layer whose channels are this axis, and whose pixels are the others."""
    index = np.moveaxis(np.atleast_1d(x.index), axis, -1)
    *pixels, channels = index.shape
    shapes = [(*pair, channels) for pair in _groupings(pixels, 2)]
    own = builder.values[x.layer].shape
    if len(pixels) != 3 and own[2] == channels and np.prod(own) == index.size:
        shapes.insert(0, own)
    # Windows need rows and columns as they are.
    result = in_best_shape(builder, node, x, index, shapes[:1] if x.index.ndim == 4 else shapes)
    return replace(result, index=np.moveaxis(result.index, -1, axis).reshape(x.index.shape))


def rows_as_pixels(builder: Builder, node: Node, x: Activation) -> Activation:
    """The tensor over a layer that has a pixel for each row, with channels in one order for all."""
    channels = builder.values[x.layer].channels
    if is_whole(builder, x) and x.index.shape[-1] == channels:
        pixels, order = np.divmod(x.index.reshape(-1, channels), channels)
        if not (np.ptp(pixels, axis=1).any() or np.ptp(order, axis=0).any()):
            return x
    return along(builder, node, x, -1)


def in_order(builder: Builder, node: Node, x: Activation) -> str:
    """A layer whose flattened result is the flattened tensor."""
    x = builder.computed(x)
    own = builder.values[x.layer].shape
    shapes = [own, *_groupings(x.index.shape, 3), *itertools.permutations(own)]
    fitting = [shape for shape in shapes if np.prod(shape) == x.index.size]
    return in_best_shape(builder, node, x, x.index, fitting).layer


def _groupings(sizes: Iterable[int], count: int) -> list[tuple[int, ...]]:
    """Each way to merge neighbouring axes into `count` axes. The last axes stay apart at first."""
    sizes = [*[1] * count, *sizes]
    cuts = itertools.combinations(range(len(sizes) - 1, 0, -1), count - 1)
    return [tuple(int(part.prod()) for part in np.split(sizes, cut[::-1])) for cut in cuts]


def in_best_shape(
    builder: Builder, node: Node, x: Activation, index: np.ndarray, shapes: list[tuple[int, ...]]
) -> Activation:
    """Gather `index` in the first of the shapes that takes one pass, if any does."""
    own = builder.values[x.layer].shape
    easy = (
        shape
        for source in (own, (1, 1, int(np.prod(own))))
        for shape in shapes
        if gathers.tables(index.reshape(shape), source)
    )
    result = gathers.gathered(builder, node, x, index.reshape(next(easy, shapes[0])))
    return replace(result, index=result.index.reshape(index.shape))
