"""A layer's parameters in the terms that kernels use."""

import numpy as np

from bnn import layers
from bnn.kernels import steps
from bnn.values import Value, Window


def operation(layer: layers.Layer, source: Value) -> steps.Operation:
    """What a step that starts with this layer does before its stages."""
    match layer:
        case layers.Conv():
            return steps.Dot(layer.weights, layer.window, layer.groups, layer.pad_value)
        case layers.Gemm():
            return steps.Dot(layer.weights[:, None, None, :], Window())
        case layers.MaxPool():
            return steps.Pool(layer.window)
        case layers.AvgPool():
            return steps.Pool(layer.window, mean=True, count_padding=layer.count_padding)
        case layers.GlobalAvgPool():
            return steps.Pool(Window(source.shape[:2], is_global=True), mean=True)
        case layers.Softmax():
            return steps.Softmax(layer.log)
    return steps.Map()


def stage(layer: layers.Layer, channels: int) -> steps.Stage:
    match layer:
        case layers.Scale():
            return steps.Affine(layer.scale, layer.shift)
        case layers.Relu():
            return steps.Leak(np.zeros(channels, np.float32))
        case layers.Prelu():
            return steps.Leak(layer.slope)
        case layers.Add():
            return steps.Residual()
        case layers.Quantize():
            sign = np.where(layer.below, -1, 1).astype(np.float32)
            bounds = np.sort(layer.thresholds.astype(np.float32) * sign[:, None], axis=1)
            return steps.Levels(bounds, sign, layer.low)
    raise NotImplementedError(layer.type)


def pixel_stage(operation: np.ufunc, operand: np.ndarray) -> steps.Stage:
    """One operation of `pixels.scaling`."""
    if operation is np.divide:
        return steps.Quotient(operand)
    if operation is np.multiply:
        return steps.Affine(operand, 0 * operand)
    return steps.Affine(np.ones_like(operand), operation(np.float32(0), operand))


def threshold(
    thresholds: np.ndarray, below: np.ndarray, source: Value, as_float: bool
) -> steps.Threshold:
    """Rewrite x <= t as not x >= (the next number after t), so that kernels compare one way."""
    exact = thresholds.astype(np.float64)
    if source.kind != "float":
        bound = np.where(below, np.floor(exact) + 1, np.ceil(exact))
        bound = bound.clip(source.low, source.high + 1)
        return steps.Threshold(bound.astype(np.float32 if as_float else np.int32), below)
    nearest = exact.astype(np.float32)
    too_low = np.where(below, nearest <= exact, nearest < exact)
    with np.errstate(over="ignore"):
        bound = np.where(too_low, np.nextafter(nearest, np.float32(np.inf)), nearest)
    return steps.Threshold(bound, below)


def pool_before_step(
    weights: np.ndarray, layer: layers.Step
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weights, thresholds and directions with which a pool gives the same bits on either side.

    A pool of bits asks whether any sum passes. That is whether the largest does, once no channel
    is turned round, and negating a channel's weights and threshold turns it back.
    """
    sign = np.where(layer.below, -1, 1).astype(np.int8)
    thresholds = layer.thresholds.astype(np.float64) * sign
    return weights * sign[:, None, None, None], thresholds, np.zeros_like(layer.below)
