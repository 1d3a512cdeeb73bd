"""Conv, Gemm and MatMul: whole-number weights where there are any, with scales left for later."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx import gathers, geometry, indices, moves, pictures
from bnn.onnx.assembly import Scaled
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.formulas import Formula, affine
from bnn.onnx.graph import Node
from bnn.onnx.indices import PADDING
from bnn.onnx.multiples import whole_weights
from bnn.onnx.rewrites import xnor_as_product
from bnn.values import MAX_SUM, MAX_WHOLE_FLOAT

_ONE = np.ones((1, 1, 1, 1), np.int8)  # stands in for the weights of a conv that is only a geometry


@dataclass(frozen=True, eq=False)
class _Split:
    """weights . (scale * q + shift) as factors * (rows . q) + centres * sum(q) + offset.

    `unrounded` says that the source's own products are multiples of a power of two, and so exact.
    """

    rows: np.ndarray
    factors: np.ndarray
    centres: np.ndarray
    offset: np.ndarray
    unrounded: bool = False


def conv(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    x, weights, bias = *inputs[:2], _constant(node.setting("bias", inputs, 2, 0))
    weights, groups = _constant(weights), node.get("group", 1)
    window = geometry.window(node, weights.shape[2:], x.index.shape[2:])
    if weights.shape[1] * groups != x.index.shape[1]:
        raise ModelError(f"its weights don't fit the input's {x.index.shape[1]} channels")
    source = pictures.picture(builder, node, x, any_order=groups == 1)
    if source.fill.any() and (
        any(window.padding) or not pictures.is_padding_of_conv(builder, source)
    ):
        source = pictures.without_border(builder, node, source.x)
    weights = weights.reshape(*weights.shape[:2], *window.size).transpose(0, 2, 3, 1)
    back = np.argsort(source.order)
    if groups == 1:
        weights = weights[..., back]
    top, left, bottom, right = np.add(window.padding, source.margins).tolist()
    like = layers.Conv(_ONE, window.stride, (top, left, bottom, right), window.dilation, groups)
    layer, formula = _product(builder, node, source.x, like, weights, source.fill[back])
    result = pictures.channels_first(builder, layer, x.index.ndim)
    return replace(result, formula=_then_affine(formula, node, shift=bias))


def matrix_product(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    """Gemm in its four forms, MatMul and XnorPopcountMatMul, with the weights on either side."""
    weights_first = not isinstance(inputs[0], Activation)
    x, weights = inputs[1::-1] if weights_first else inputs[:2]
    turned = [node.get("transA", 0), node.get("transB", 0)]
    # W x is the transpose of x' W'.
    turn_x, turn_weights = [not flag for flag in turned[::-1]] if weights_first else turned
    weights = _constant(weights)
    if node.op == "MatMul" and weights.ndim != 2 and weights.size == math.prod(weights.shape[-2:]):
        return _with_matrix(builder, node, x, weights, weights_first)
    if weights.ndim != 2:
        raise ModelError(f"its weights must be a matrix, not of shape {list(weights.shape)}")
    weights = weights.T if turn_weights else weights
    index = np.swapaxes(x.index, -1, -2) if turn_x and x.index.ndim > 1 else x.index
    if index.shape[-1] != len(weights):
        raise ModelError(f"its weights take {len(weights)} inputs, not {index.shape[-1]}")
    bias = _constant(node.setting("bias", inputs, 2, 0)) * np.float32(node.get("beta", 1))
    if node.op == "XnorPopcountMatMul":
        weights, bias = xnor_as_product(weights)
    if bias.size > 1 and bias.size != weights.shape[1]:
        raise ModelError(f"its bias of shape {list(bias.shape)} is not one for each output")
    x = moves.viewed(x, index, gathers.fill_of(x))
    if index.size == len(weights):
        layer, formula = _row_times(builder, node, x, weights)
        pixels = np.zeros((*index.shape[:-1], 1), np.int32)
    else:  # the same product at every pixel
        x = pictures.rows_as_pixels(builder, node, x)
        pixels, order = x.index[..., :1] // len(weights), x.index.reshape(-1, len(weights))[0]
        arranged = weights[np.argsort(order)].T[:, None, None]
        layer, formula = _product(builder, node, x, layers.Conv(_ONE), arranged)
    formula = _then_affine(formula, node, scale=node.get("alpha", 1))
    result = pixels * weights.shape[1] + indices.places(weights.shape[1:])
    if weights_first and result.ndim > 1:
        result = np.swapaxes(result, -1, -2)
    return Activation(layer, result, _then_affine(formula, node, shift=bias.ravel()))


def _with_matrix(
    builder: Builder, node: Node, x: Activation, weights: np.ndarray, weights_first: bool
) -> Activation:
    """A MatMul whose weights are a vector, or a matrix behind axes of size 1."""
    axis = -2 if weights_first else -1
    is_vector = weights.ndim == 1
    matrix = np.expand_dims(weights, axis) if is_vector else weights.reshape(weights.shape[-2:])
    result = matrix_product(builder, node, [matrix, x] if weights_first else [x, matrix])
    added = (None,) * (weights.ndim - x.index.ndim)
    return replace(result, index=result.index.squeeze(axis) if is_vector else result.index[added])


def _row_times(
    builder: Builder, node: Node, x: Activation, weights: np.ndarray
) -> tuple[str, Formula]:
    if x.layer in builder.inputs and builder.values[builder.scaled(x).layer].kind == "bits":
        # A picture's few channels would fill a word for each pixel; a row packs them tightly.
        x = builder.flattened(x, node)
    value = builder.values[x.layer]
    if value.size > value.channels and not np.ptp(x.index // value.channels):
        # One token of many is copied out. Zeros for all the others would spoil binary weights.
        x = pictures.along(builder, node, replace(x, index=x.index.reshape(1, -1)), -1)
    places, value = x.index.ravel(), builder.values[x.layer]
    if x.fill is not None and x.fill[x.index == PADDING].any():
        raise ModelError("its input may be padded with 0 only")
    # Earlier transposes and reshapes are absorbed by reordering the weights' rows.
    if np.array_equal(np.sort(places), np.arange(value.size)):
        arranged = weights[np.argsort(places)]
    else:
        arranged = np.zeros((value.size, weights.shape[1]), np.float32)
        np.add.at(arranged, places[places != PADDING], weights[places != PADDING])
    return _product(builder, node, x, None, arranged.T.reshape(-1, *value.shape))


def _product(
    builder: Builder,
    node: Node,
    x: Activation,
    like: layers.Conv | None,
    weights: np.ndarray,
    fill: np.ndarray | int = 0,
) -> tuple[str, Formula]:
    """A conv of the geometry of `like`, or else a gemm, and the formula that completes it."""
    padding, groups = fill if like and any(like.padding) else None, like.groups if like else 1
    source = _as_bits(builder, node, builder.scaled(x))
    value = builder.values[source.layer]
    is_input = source.layer in builder.inputs
    if not is_input and value.kind != "float" and value.high - value.low < layers.MAX_LEVELS:
        split, pad_value = _split(source, weights, groups, True), _pad_value(source, padding)
        needs_border = pad_value is None or (pad_value != 0 and split.centres.any())
        if split.rows.dtype.kind == "i" and (needs_border or split.centres.any()):
            border = np.broadcast_to(fill, value.channels) if needs_border else None
            return _corrected(builder, node, source, like, weights, split, border)
    else:
        split, pad_value = None, _pad_value(source, padding)
    if pad_value is None or not (is_input or value.kind != "float"):
        source, split = builder.scaled(builder.computed(x)), None
        if (pad_value := _pad_value(source, padding)) is None:
            raise ModelError("its input may be padded with one of 0, +1 and -1 only")
    split = split or _split(source, weights, groups, False)
    like = like and replace(like, pad_value=pad_value)
    name = _sums(builder, node, source.layer, like, split.rows.reshape(weights.shape))
    note_if_exact(builder, name, split.unrounded)
    return name, _then_affine(Formula(), node, split.factors, split.offset)


def note_if_exact(builder: Builder, name: str, unrounded: bool) -> None:
    """The source's sums are exact too, if its terms are `unrounded` and float32 holds them all."""
    sums = builder.values[name]
    fits = sums.kind != "float" and sums.magnitude < MAX_WHOLE_FLOAT
    if fits and unrounded and builder.exact.issuperset(builder.layers[name].inputs):
        builder.exact.add(name)


def are_powers_of_two(factors: np.ndarray) -> bool:
    """Or zeros: whatever multiplies without rounding."""
    return bool(np.isin(np.abs(np.frexp(factors)[0]), (0, 0.5)).all())


def _as_bits(builder: Builder, node: Node, source: Scaled) -> Scaled:
    """Sums of a single bit, as a depthwise 1x1 convolution gives, are bits themselves."""
    value, parity = builder.values[source.layer], builder.parities.get(source.layer)
    if value.magnitude > 1 or parity is None or not parity.all():
        return source
    step = layers.Step(np.zeros(value.channels, np.int32))
    return replace(source, layer=builder.add(step, [source.layer], node))


def _sums(
    builder: Builder, node: Node, operand: str, like: layers.Conv | None, weights: np.ndarray
) -> str:
    value = builder.values[operand]
    is_whole = weights.dtype.kind == "i"
    if is_whole and weights[0].size * int(np.abs(weights).max()) * value.magnitude > MAX_SUM:
        as_floats = layers.Scale(np.ones(value.channels), np.zeros(value.channels))
        operand = builder.add(as_floats, [operand], node)
    if like:
        layer: layers.Weighted = replace(like, weights=weights)
    else:
        layer = layers.Gemm(weights.reshape(len(weights), -1))
        whole = Activation(operand, indices.places(value.shape), Formula())
        operand = builder.flattened(whole, node).layer
    name = builder.add(layer, [operand], node)
    if value.kind == "bits" and builder.values[name].kind != "float":
        builder.parities[name] = _parity(layer)
    return name


def _corrected(
    builder: Builder,
    node: Node,
    source: Scaled,
    like: layers.Conv | None,
    weights: np.ndarray,
    split: _Split,
    fill: np.ndarray | None,
) -> tuple[str, Formula]:
    """A product of whole numbers, plus a thin float one for what isn't symmetric about 0.

    The thin one reads two channels for each group. One is each pixel's sum, which the weights'
    centres multiply. The other is 1, and so tells the picture from padding that is no level.
    """
    groups, offset = like.groups if like else 1, split.offset
    main = _sums(builder, node, source.layer, like, split.rows.reshape(weights.shape))
    main = builder.add(layers.Scale(split.factors, 0 * split.factors), [main], node)
    taps = weights.shape[1:3] if like else (1, 1)
    summed = (1, 1, weights.shape[3]) if like else weights.shape[1:]
    columns, is_sum = [], []
    if split.centres.any():
        columns.append(split.centres[:, None, None] * np.ones(taps))
        is_sum.append(1)
    if fill is not None:
        columns.append(_times(weights, source.shift - fill, groups))
        offset = _times(weights, fill, groups).sum(axis=(1, 2))
        is_sum.append(0)
    ones = np.ones((groups * len(columns), *summed), np.int8)
    pixelwise = like and layers.Conv(ones, groups=groups)
    read = totals = _sums(builder, node, source.layer, pixelwise, ones)
    if fill is not None:
        kept = np.tile(is_sum, groups)
        read = builder.add(layers.Scale(kept, 1 - kept), [totals], node)
    thin = _sums(builder, node, read, like, np.stack(columns, axis=-1))
    builder.corrections |= {totals, thin}
    return builder.add(layers.Add(), [main, thin], node), _then_affine(
        Formula(), node, shift=offset
    )


def _for_outputs(numbers: np.ndarray, outputs: int, groups: int) -> np.ndarray:
    """The numbers of the channels that each output reads: [out, 1, 1, in / groups]."""
    return np.repeat(numbers.reshape(groups, 1, 1, -1), outputs // groups, axis=0)


def _times(weights: np.ndarray, numbers: np.ndarray, groups: int) -> np.ndarray:
    """What each tap makes of a pixel of these numbers: [out, height, width]."""
    spread = _for_outputs(numbers, len(weights), groups)[:, 0, 0]
    return np.einsum("ohwc,oc->ohw", weights, spread, dtype=np.float64)


def _split(source: Scaled, weights: np.ndarray, groups: int, may_centre: bool) -> _Split:
    zeros, common = np.zeros(len(weights)), source.scale[0]
    offset = _times(weights, source.shift, groups).sum(axis=(1, 2)) if source.shift.any() else zeros
    if (source.scale != common).any():
        scale = _for_outputs(source.scale, len(weights), groups)
        weights, common = weights * scale.astype(np.float32), 1
    rows = weights.reshape(len(weights), -1)
    if not (found := whole_weights(rows, may_centre)):
        return _Split(rows, zeros + common, zeros, offset)
    whole, scale, centres = found
    factors = scale.astype(np.float64) * common
    unrounded = (
        are_powers_of_two(factors)
        and not (2 * source.shift % np.where(source.scale, source.scale, 1)).any()
        and np.array_equal(whole * scale[:, None], rows)
    )
    return _Split(whole, factors, centres * common, offset, bool(unrounded))


def _pad_value(source: Scaled, fill: np.ndarray | int | None) -> int | None:
    """The padding that becomes `fill` once it is scaled."""
    if fill is None:
        return 0
    fitting = (
        padding
        for padding in (0, -1, 1)
        if (np.abs(padding * source.scale + source.shift - fill) <= 1e-6 * abs(source.scale)).all()
    )
    return next(fitting, None)


def _parity(layer: layers.Weighted) -> np.ndarray | None:
    """Whether each channel's sums of bits are odd, if that is the same at every position."""
    taps = layer.weights.sum(axis=-1).reshape(len(layer.weights), -1) % 2
    if isinstance(layer, layers.Conv) and any(layer.padding) and not layer.pad_value and taps.any():
        return None
    return taps.sum(axis=1) % 2


def _then_affine(formula: Formula, node: Node, scale: Any = 1, shift: Any = 0) -> Formula:
    if np.all(scale == 1) and not np.any(shift):
        return formula
    return formula.then(affine(node, scale, shift))


def _constant(given: Any) -> np.ndarray:
    if isinstance(given, Activation):
        raise ModelError("its weights and bias must be constants, but depend on the input")
    array = np.asarray(given, np.float32)
    if not np.isfinite(array).all():
        raise ModelError("its weights or bias hold NaN or infinity")
    return array
