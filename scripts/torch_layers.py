"""A network's layers as PyTorch functions of NCHW tensors, for the GPU peer and for training.

Each function holds only tensors and plain numbers, so that torch.compile sees a network whole.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bnn import layers, pixels
from bnn.expressions import Operand
from bnn.network import INPUT, Network
from bnn.values import Margins

Function = Callable[..., Tensor]
_ALIGNMENT = 8  # cuDNN and cuBLAS take the tensor cores only for such multiples of channels


def network_forward(network: Network, dtype: torch.dtype, device: str) -> Function:
    """From images as `predict` takes them to their scores, with all values in `dtype`."""
    steps = [(x.name, x.inputs, layer_forward(x, dtype, device)) for x in network.layers]
    height, width, channels = network.input.image_shape
    planar, last = network.input.planar, network.layers[-1].name
    scaling = [
        (getattr(torch, operation.__name__), torch.tensor(operand, device=device)[:, None, None])
        for operation, operand in pixels.scaling(network.input)
    ]

    def forward(images: Tensor) -> Tensor:
        if planar:
            x = images.reshape(-1, channels, height, width)
        else:
            x = images.reshape(-1, height, width, channels).permute(0, 3, 1, 2)
        if not images.is_floating_point():
            for operation, operand in scaling:
                x = operation(x, operand)
        values = {INPUT: x.to(dtype)}
        for name, inputs, function in steps:
            values[name] = function(*[values[source] for source in inputs])
        return as_rows(values[last])

    return forward


def layer_forward(layer: layers.Layer, dtype: torch.dtype, device: str) -> Function:
    """A function of the layer's inputs."""

    def tensor(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=device).to(dtype)

    def by_channel(array: np.ndarray) -> Tensor:
        return tensor(array[..., None, None])

    match layer:
        case layers.Conv():
            spare = -layer.weights.shape[3] % _ALIGNMENT if layer.groups == 1 else 0
            kernel = functional.pad(tensor(layer.weights), (0, spare)).permute(0, 3, 1, 2)
            convolve = convolution(layer)
            return lambda x: convolve(
                functional.pad(x.permute(0, 2, 3, 1), (0, spare)).permute(0, 3, 1, 2), kernel
            )
        case layers.Gemm():
            outputs = len(layer.weights)
            matrix = functional.pad(tensor(layer.weights), (0, 0, 0, -outputs % _ALIGNMENT))
            return lambda x: gemm(x, matrix)[:, :outputs]
        case layers.MaxPool():
            size, stride, margins = layer.size, layer.window.stride, layer.padding
            return lambda x: functional.max_pool2d(_pad(x, margins, -math.inf), size, stride)
        case layers.AvgPool():
            return _average_pool(layer)
        case layers.GlobalAvgPool():
            return lambda x: x.mean((2, 3), keepdim=True)
        case layers.Step() | layers.Quantize():
            directions = np.where(layer.below, -1, 1)
            signs, bounds = by_channel(directions), by_channel(layer.thresholds.T * directions)
            if isinstance(layer, layers.Step):
                return lambda x: step(x, signs, bounds)
            low = layer.low
            return lambda x: low + (x[:, None] * signs >= bounds).sum(1).to(dtype)
        case layers.Flatten():
            return lambda x: as_rows(x)[:, :, None, None]
        case layers.ChannelMean():
            return lambda x: x.mean(1, keepdim=True)
        case layers.ChannelMax():
            return lambda x: x.amax(1, keepdim=True)
        case layers.Gather():
            return _gather(layer, device)
        case layers.Resize():
            down = _interpolation(layer.rows, 2, dtype, device)
            across = _interpolation(layer.columns, 3, dtype, device)
            return lambda x: across(down(x))
        case layers.Function():
            return partial(getattr(torch, layer.type))
        case layers.Pointwise():
            return _pointwise(layer.expression(), by_channel)
        case layers.Concat():
            return lambda *inputs: torch.cat(inputs, 1)
        case layers.Softmax():
            return partial(functional.log_softmax if layer.log else functional.softmax, dim=1)
    raise NotImplementedError(f"layer {layer.name}: {layer.type} has no conversion to PyTorch")


def _gather(layer: layers.Gather, device: str) -> Function:
    rows, columns, channels = np.ix_(layer.rows, layer.columns, layer.channels)
    is_filled, fill = (rows < 0) | (columns < 0) | (channels < 0), layer.fill
    places = torch.tensor(np.where(is_filled, -1, rows + columns + channels), device=device)
    return lambda x: torch.where(places < 0, fill, as_rows(x)[:, places]).permute(0, 3, 1, 2)


def _interpolation(coordinates: np.ndarray, axis: int, dtype: torch.dtype, device: str) -> Function:
    places = torch.tensor(coordinates, device=device)
    before, after = places.floor().long(), places.ceil().long()
    shares = places.frac().to(dtype).reshape(-1, *[1] * (3 - axis))
    return lambda x: torch.lerp(x.index_select(axis, before), x.index_select(axis, after), shares)


def _pointwise(term: Any, by_channel: Callable[[np.ndarray], Tensor]) -> Function:
    if isinstance(term, Operand):
        index = term.index
        return lambda *inputs: inputs[index]
    if not isinstance(term, tuple):
        constant = by_channel(np.atleast_1d(term))
        return lambda *inputs: constant
    primitive = _prelu if term[0] == "prelu" else getattr(torch, term[0])
    first, second = (_pointwise(argument, by_channel) for argument in term[1:])
    return lambda *inputs: primitive(first(*inputs), second(*inputs))


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return functional.prelu(x, slope.flatten())


def convolution(layer: layers.Conv) -> Function:
    """A function of the input and of a kernel, which is [out, in / groups, height, width]."""
    margins, fill = layer.padding, layer.pad_value
    if fill or margins[:2] != margins[2:]:
        own_padding = (0, 0)
    else:  # conv2d pads with zeros, and opposite sides alike, without a copy
        own_padding, margins = margins[:2], (0, 0, 0, 0)
    geometry = layer.stride, own_padding, layer.dilation, layer.groups
    return lambda x, kernel: functional.conv2d(_pad(x, margins, fill), kernel, None, *geometry)


def gemm(x: Tensor, matrix: Tensor) -> Tensor:
    return functional.linear(x.flatten(1), matrix)[:, :, None, None]


def _average_pool(layer: layers.AvgPool) -> Function:
    size, stride, margins = layer.size, layer.window.stride, layer.padding

    def mean(x: Tensor) -> Tensor:
        return functional.avg_pool2d(_pad(x, margins, 0), size, stride)

    if layer.count_padding or not any(margins):
        return mean
    return lambda x: mean(x) / mean(torch.ones_like(x[:1, :1]))


def step(x: Tensor, signs: Tensor, bounds: Tensor) -> Tensor:
    """`signs` are -1 for the channels marked `below`, and `bounds` are thresholds times signs."""
    return (x * signs >= bounds).to(x.dtype) * 2 - 1


def as_rows(x: Tensor) -> Tensor:
    """A row for each image, in height, width, channel order."""
    return x.permute(0, 2, 3, 1).flatten(1)


def _pad(x: Tensor, margins: Margins, fill: float) -> Tensor:
    top, left, bottom, right = margins
    return functional.pad(x, (left, right, top, bottom), value=fill) if any(margins) else x
