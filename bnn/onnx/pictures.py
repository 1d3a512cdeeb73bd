"""Matching a tensor's arrangement to the pictures and rows that layers work on."""

from dataclasses import dataclass, replace

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx.builder import PADDING, Activation, Builder
from bnn.onnx.formulas import Formula
from bnn.onnx.graph import Node
from bnn.values import NO_MARGINS, Margins, Shape, shape_text

_MAX_SELECTING_WEIGHTS = 1 << 26


@dataclass(frozen=True, eq=False)
class Picture:
    """An NCHW tensor that is a layer's whole result, with a border and its channels in any order.

    The tensor's channel c is the layer's `order[c]`, and its border holds `fill[c]`.
    """

    x: Activation
    order: np.ndarray
    margins: Margins
    fill: np.ndarray


def places(shape: Shape) -> np.ndarray:
    """Each element's flat position in a layer's result: [height, width, channels]."""
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def channels_first(
    builder: Builder, layer: str, rank: int, order: np.ndarray | slice = slice(None)
) -> Activation:
    """A layer's result as [1, C, H, W], or as [1, C, W] for a rank of 3."""
    index = places(builder.values[layer].shape).transpose(2, 0, 1)[None, order]
    return Activation(layer, index if rank == 4 else index[:, :, 0], Formula())


def unpadded(index: np.ndarray) -> tuple[np.ndarray, Margins]:
    """An NCHW or NCW index as [C, H, W] without its border, and the border's widths."""
    if index.ndim not in (3, 4) or len(index) != 1:
        raise ModelError(f"one image makes a tensor of shape {list(index.shape)}, not 1xCxHxW")
    planes = index.reshape(index.shape[1], -1, index.shape[-1])
    rows, columns = (np.flatnonzero((planes != PADDING).any(axis=(0, a))) for a in (2, 1))
    top, left, bottom, right = map(int, (rows[0], columns[0], rows[-1] + 1, columns[-1] + 1))
    margins = top, left, planes.shape[1] - bottom, planes.shape[2] - right
    return planes[:, top:bottom, left:right], margins


def picture(builder: Builder, node: Node, x: Activation, any_order: bool = True) -> Picture:
    planes, margins = unpadded(x.index)
    if planes.shape[1:] == (1, 1):
        x = builder.flattened(x, node)
    whole, order = places(builder.values[x.layer].shape).transpose(2, 0, 1), planes[:, 0, 0]
    fill = _fill(x, len(planes))
    if (
        np.array_equal(np.sort(order) if any_order else order, whole[:, 0, 0])
        and np.array_equal(planes, whole[order])
        and fill is not None
    ):
        return Picture(x, order, margins, fill)
    return without_border(builder, node, x)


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


def without_border(builder: Builder, node: Node, x: Activation) -> Picture:
    """Compute a slice, a shuffle or a border, with a convolution whose weights select values."""
    planes, margins = unpadded(x.index)
    x = builder.computed(x)
    height, width, channels = shape = builder.values[x.layer].shape
    real = planes[:, 0, 0] != PADDING
    rows, columns, chosen = np.unravel_index(planes[real].clip(0), shape)
    top, left = rows[0, 0, 0], columns[0, 0, 0]
    down = int(rows[0, 1, 0] - top) if rows.shape[1] > 1 else 1
    across = int(columns[0, 0, 1] - left) if rows.shape[2] > 1 else 1
    expected = places(shape)[top :: max(down, 1), left :: max(across, 1), chosen[:, 0, 0]]
    expected = expected[: rows.shape[1], : rows.shape[2]].transpose(2, 0, 1)
    if not np.array_equal(planes[real], expected):
        if height * width == 1:
            raise ModelError(
                "its input comes from a dense layer, or from constants that differ from pixel to "
                "pixel (such as a mean image), and only a dense layer can read those"
            )
        raise ModelError(
            f"its input is a {shape_text(shape)} picture (height, width, channels) rearranged or "
            "mirrored across rows and columns, which only a dense layer can read"
        )
    kernel_height = max(top, height - rows.shape[1] * down) + 1
    kernel_width = max(left, width - rows.shape[2] * across) + 1
    weights = _zero_weights(len(planes), kernel_height, kernel_width, channels)
    weights[np.flatnonzero(real), top, left, chosen[:, 0, 0]] = 1
    fill = _fill(x, len(planes))
    if fill is None or fill[0] not in (-1, 0, 1) or (fill != fill[0] * real).any():
        raise ModelError("its input may be padded with one of 0, +1 and -1 only")
    if any(margins) and max(kernel_height, kernel_width, down, across) > 1:
        raise ModelError("its input is both cropped and padded")
    conv = layers.Conv(weights, (down, across), margins, pad_value=int(fill[0]))
    layer = builder.add(conv, [x.layer], node)
    if builder.values[x.layer].kind == "bits" and real.all() and (fill[0] or not any(margins)):
        layer = builder.add(layers.Step(np.zeros(len(planes), np.int32)), [layer], node)
    result = channels_first(builder, layer, x.index.ndim)
    return Picture(result, np.arange(len(planes)), NO_MARGINS, np.zeros(len(planes)))


def _fill(x: Activation, channels: int) -> np.ndarray | None:
    """Each channel's padding, if it is the same all round."""
    if x.fill is None:
        return np.zeros(channels)
    padding = (x.index == PADDING).reshape(channels, -1)
    fill = x.fill.reshape(channels, -1).astype(np.float64)
    first = np.where(padding.any(axis=1), fill[np.arange(channels), padding.argmax(axis=1)], 0)
    return first if ((fill == first[:, None]) | ~padding).all() else None


def in_order(builder: Builder, node: Node, x: Activation) -> str:
    """A layer whose flattened result is the flattened tensor."""
    x = builder.computed(x)
    value, wanted = builder.values[x.layer], x.index.ravel()
    whole = places(value.shape)
    if np.array_equal(wanted, whole.ravel()):
        return x.layer
    if x.fill is not None and x.fill[x.index == PADDING].any():
        raise ModelError("padding other than 0 is supported only ahead of a convolution or a pool")
    if np.array_equal(wanted, whole.transpose(2, 0, 1).ravel()):
        return _planes_in_a_row(builder, node, x.layer)
    weights = _zero_weights(len(wanted), value.size)
    weights[np.arange(len(wanted)), wanted] = wanted != PADDING
    flat = builder.flattened(x, node)
    return builder.add(layers.Gemm(weights), [flat.layer], node)


def _planes_in_a_row(builder: Builder, node: Node, layer: str) -> str:
    """Make each row of each channel a channel, and then each column: NCHW order, in few weights."""
    height, width, _ = builder.values[layer].shape
    for kernel in ((height, 1), (1, width)):
        if (taps := max(kernel)) > 1:
            groups = builder.values[layer].channels
            weights = _zero_weights(groups, taps, taps) + np.eye(taps, dtype=np.int8)
            conv = layers.Conv(weights.reshape(-1, *kernel, 1), groups=groups)
            layer = builder.add(conv, [layer], node)
    return layer


def _zero_weights(*shape: int) -> np.ndarray:
    if np.prod(shape) > _MAX_SELECTING_WEIGHTS:
        raise ModelError(
            "the tensor is too large to reorder; transpose it to NHWC in the source model"
        )
    return np.zeros(shape, np.int8)
