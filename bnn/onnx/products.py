"""Conv, Gemm and MatMul: whole-number weights where there are any, with scales left for later."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx import geometry, pictures
from bnn.onnx.builder import PADDING, Activation, Builder, Scaled
from bnn.onnx.formulas import Formula, affine
from bnn.onnx.graph import Node
from bnn.onnx.multiples import whole_multiples
from bnn.onnx.rewrites import xnor_as_product
from bnn.values import MAX_SUM

_EXACT_IN_FLOAT32 = 1 << 24
_ONE = np.ones((1, 1, 1, 1), np.int8)  # stands in for the weights of a conv that is only a geometry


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
    layer, formula = _rows_times(builder, node, x, index.reshape(-1, len(weights)), weights)
    formula = _then_affine(formula, node, scale=node.get("alpha", 1))
    result = pictures.places(builder.values[layer].shape).reshape(*index.shape[:-1], -1)
    if weights_first and result.ndim > 1:
        result = np.swapaxes(result, -1, -2)
    return Activation(layer, result, _then_affine(formula, node, shift=bias.ravel()))


def _rows_times(
    builder: Builder, node: Node, x: Activation, rows: np.ndarray, weights: np.ndarray
) -> tuple[str, Formula]:
    value = builder.values[x.layer]
    if len(rows) > 1:  # the same product at every pixel
        if not np.array_equal(rows, pictures.places(value.shape).reshape(-1, value.channels)):
            raise ModelError("it must multiply either a whole image or each pixel's channels")
        return _product(builder, node, x, layers.Conv(_ONE), weights.T[:, None, None])
    if x.layer in builder.inputs and builder.values[builder.scaled(x).layer].kind == "bits":
        # A picture's few channels would fill a word for each pixel; a row packs them tightly.
        x = builder.flattened(x, node)
    places, value = rows[0], builder.values[x.layer]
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
    source, pad_value = _operand(builder, x, fill if like and any(like.padding) else None)
    rows, factors, offset, unrounded = _absorbed(source, weights, like.groups if like else 1)
    operand, value = source.layer, builder.values[source.layer]
    if (
        rows.dtype.kind == "i"
        and rows.shape[1] * int(np.abs(rows).max()) * value.magnitude > MAX_SUM
    ):
        as_floats = layers.Scale(np.ones(value.channels), np.zeros(value.channels))
        operand = builder.add(as_floats, [operand], node)
    if like:
        layer: layers.Weighted = replace(
            like, weights=rows.reshape(weights.shape), pad_value=pad_value
        )
    else:
        layer = layers.Gemm(rows)
        operand = builder.flattened(Activation(operand, x.index, Formula()), node).layer
    name = builder.add(layer, [operand], node)
    sums = builder.values[name]
    if sums.kind != "float":
        if unrounded and sums.magnitude < _EXACT_IN_FLOAT32 and operand in builder.exact:
            builder.exact.add(name)
        if value.kind == "bits":
            builder.parities[name] = _parity(layer)
    return name, _then_affine(Formula(), node, factors, offset)


def _absorbed(
    source: Scaled, weights: np.ndarray, groups: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | int, bool]:
    """Split weights . (scale * q + shift) into factors * (rows . q) + offset, for each output.

    The flag says that the source's own products are multiples of a power of two, and so exact.
    """
    scale, shift = (
        np.repeat(numbers.reshape(groups, -1), len(weights) // groups, axis=0)
        for numbers in (source.scale, source.shift)
    )
    offset = (weights.sum(axis=(1, 2), dtype=np.float64) * shift).sum(axis=1) if shift.any() else 0
    common = source.scale[0]
    if (source.scale != common).any():
        weights, common = weights * scale[:, None, None].astype(np.float32), 1
    rows = weights.reshape(len(weights), -1)
    if not (found := whole_multiples(rows, layers.MAX_WEIGHT)):
        return rows, np.full(len(rows), common), offset, False
    whole, factors = found[0], found[1].astype(np.float64) * common
    unrounded = (
        np.isin(np.abs(np.frexp(factors)[0]), (0, 0.5)).all()
        and not (2 * source.shift % np.where(source.scale, source.scale, 1)).any()
        and np.array_equal(whole * found[1][:, None], rows)
    )
    return whole, factors, offset, bool(unrounded)


def _operand(builder: Builder, x: Activation, fill: np.ndarray | int | None) -> tuple[Scaled, int]:
    """What a product reads, and its padding. Whole numbers are read unscaled where they can be."""
    source = builder.scaled(x)
    may_be_whole = source.layer in builder.inputs or builder.values[source.layer].kind != "float"
    if may_be_whole and (pad_value := _pad_value(source, fill)) is not None:
        return source, pad_value
    source = builder.scaled(builder.computed(x))
    if (pad_value := _pad_value(source, fill)) is None:
        raise ModelError("its input may be padded with one of 0, +1 and -1 only")
    return source, pad_value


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
