"""A layer's parameters in the terms that kernels use."""

import numpy as np

from bnn import layers, operations
from bnn.values import Value, Window


def operation(layer: layers.Layer, source: Value) -> operations.Operation:
    """What a step that starts with this layer does before its stages."""
    match layer:
        case layers.Conv():
            return operations.Dot(layer.weights, layer.window, layer.groups, layer.pad_value)
        case layers.Gemm():
            return operations.Dot(layer.weights[:, None, None, :], Window())
        case layers.MaxPool():
            return operations.Pool(layer.window)
        case layers.AvgPool():
            return operations.Pool(layer.window, mean=True, count_padding=layer.count_padding)
        case layers.GlobalAvgPool():
            return operations.Pool(Window(source.shape[:2], is_global=True), mean=True)
        case layers.Softmax():
            return operations.Softmax(layer.log)
    return operations.Map()


def stage(layer: layers.Layer, channels: int) -> operations.Stage:
    match layer:
        case layers.Scale():
            return operations.Affine(layer.scale, layer.shift)
        case layers.Relu():
            return operations.Leak(np.zeros(channels, np.float32))
        case layers.Prelu():
            return operations.Leak(layer.slope)
        case layers.Add():
            return operations.Residual()
        case layers.Quantize():
            sign = np.where(layer.below, -1, 1).astype(np.float32)
            bounds = np.sort(layer.thresholds.astype(np.float32) * sign[:, None], axis=1)
            return operations.Levels(bounds, sign, layer.low)
    raise NotImplementedError(layer.type)


def pixel_stage(operation: np.ufunc, operand: np.ndarray) -> operations.Stage:
    """One operation of `pixels.scaling`."""
    if operation is np.divide:
        return operations.Quotient(operand)
    if operation is np.multiply:
        return operations.Affine(operand, 0 * operand)
    return operations.Affine(np.ones_like(operand), operation(np.float32(0), operand))


def threshold(
    thresholds: np.ndarray, below: np.ndarray, source: Value, as_float: bool
) -> operations.Threshold:
    """Rewrite x <= t as not x >= (the next number after t), so that kernels compare one way."""
    exact = thresholds.astype(np.float64)
    if source.kind != "float":
        bound = np.where(below, np.floor(exact) + 1, np.ceil(exact))
        bound = bound.clip(source.low, source.high + 1)
        return operations.Threshold(bound.astype(np.float32 if as_float else np.int32), below)
    nearest = exact.astype(np.float32)
    too_low = np.where(below, nearest <= exact, nearest < exact)
    with np.errstate(over="ignore"):
        bound = np.where(too_low, np.nextafter(nearest, np.float32(np.inf)), nearest)
    return operations.Threshold(bound, below)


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
