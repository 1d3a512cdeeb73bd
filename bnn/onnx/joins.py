"""Where branches meet: sums and concatenations."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.onnx import pictures
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.formulas import Formula, affine
from bnn.onnx.graph import Node


def add(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    """Add, Sum or Sub of computed tensors."""
    if not all(isinstance(x, Activation) for x in inputs):
        raise ModelError("it mixes a constant with several computed inputs; use Add for each")
    if node.op == "Sub":
        negated = inputs[1].formula.then(affine(node, -1))
        fill = None if inputs[1].fill is None else -inputs[1].fill
        inputs = [inputs[0], replace(inputs[1], formula=negated, fill=fill, tensor=None)]
    return reduce(lambda total, x: _add_two(builder, node, total, x), inputs)


def _add_two(builder: Builder, node: Node, *both: Activation) -> Activation:
    if len({x.index.shape for x in both}) > 1:
        shapes = " and ".join(str(list(x.index.shape)) for x in both)
        raise ModelError(f"its computed inputs must have one shape, not {shapes}")
    first, second = (builder.computed(x) for x in both)
    if not _alike(builder, first, second):
        first, second = (_rearranged(builder, node, x, first, second) for x in (first, second))
    return Activation(
        builder.add(layers.Add(), [first.layer, second.layer], node), first.index, Formula()
    )


def _alike(builder: Builder, first: Activation, second: Activation) -> bool:
    same_shape = builder.values[first.layer].shape == builder.values[second.layer].shape
    padded = first.fill is not None or second.fill is not None
    return same_shape and not padded and np.array_equal(first.index, second.index)


def _is_whole(builder: Builder, x: Activation) -> bool:
    return np.array_equal(np.sort(x.index, axis=None), np.arange(builder.values[x.layer].size))


def _rearranged(builder: Builder, node: Node, x: Activation, *group: Activation) -> Activation:
    """The tensor over a layer that holds just it, arranged as the others of its group will be."""
    if x.index.ndim != 4:
        flat = Activation(pictures.in_order(builder, node, x), x.index, Formula())
        index = np.arange(x.index.size).reshape(x.index.shape)
        return replace(builder.flattened(flat, node), index=index)
    channels_last = any(
        other.index.shape[1:] == builder.values[other.layer].shape
        and np.array_equal(other.index[0], pictures.places(other.index.shape[1:]))
        for other in group
    )
    axes = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)
    fill = None if x.fill is None else x.fill.transpose(axes)
    turned = replace(x, index=x.index.transpose(axes), fill=fill)
    found = pictures.picture(builder, node, turned, any_order=False)
    if any(found.margins):
        found = pictures.without_border(builder, node, found.x)
    return replace(found.x, index=found.x.index.transpose(np.argsort(axes)), fill=None)


def concat(builder: Builder, node: Node, inputs: list[Any]) -> Activation:
    if not all(isinstance(x, Activation) for x in inputs):
        raise ModelError("it joins a constant to computed values")
    if node.attributes["axis"] % inputs[0].index.ndim == 0:
        raise ModelError("it joins along the batch axis")
    parts = [x if _is_whole(builder, x) else _rearranged(builder, node, x, *inputs) for x in inputs]
    # Bits and whole numbers are joined as they are, and their scales wait for the next reader.
    whole = all(builder.values[builder.scaled(x).layer].kind != "float" for x in parts)
    parts = [builder.reduced(x, node) if whole else builder.computed(x) for x in parts]
    if len({builder.values[x.layer].shape[:2] for x in parts}) > 1:
        parts = [builder.flattened(x, node) for x in parts]
    layer = builder.add(layers.Concat(), [x.layer for x in parts], node)
    total, first, indices = builder.values[layer].channels, 0, []
    for x in parts:
        channels = builder.values[x.layer].channels
        indices.append(x.index // channels * total + first + x.index % channels)
        first += channels
    scaled = [builder.scaled(x) for x in parts]
    scale = np.concatenate([part.scale for part in scaled])
    shift = np.concatenate([part.shift for part in scaled])
    index = np.concatenate(indices, axis=node.attributes["axis"])
    return builder.reduced(Activation(layer, index, Formula((affine(node, scale, shift),))), node)
