"""The same network on OpenVINO and on onnxruntime, for `cpu.py`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from bnn import layers
from bnn.network import Network
from bnn.onnx.runtime import onnxruntime

os.environ["CI"] = "true"  # OpenVINO's switch for sending no telemetry, read on import

import openvino
from openvino import opset13 as ops

Call = Callable[[], np.ndarray]


def on_onnxruntime(model: bytes, images: np.ndarray, threads: int) -> Call:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls only
    session = onnxruntime().InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: images}
    return lambda: session.run(None, feed)[0]


def has_bfloat16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def on_openvino(model: bytes, images: np.ndarray, threads: int, precision: str = "f32") -> Call:
    graph = openvino.Core().read_model(model)
    graph.reshape(list(images.shape))
    return _compiled(graph, images, threads, precision)


def _compiled(graph: Any, images: np.ndarray, threads: int, precision: str = "f32") -> Call:
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(graph, "CPU", options).create_infer_request()
    request.set_input_tensor(openvino.Tensor(images))
    return lambda: request.infer(share_outputs=True)[0]


def on_binary_convolution(network: Network, images: np.ndarray, threads: int) -> Call:
    """A chain of conv, maxpool, step, flatten and gemm, built by hand for OpenVINO's best speed.

    Every product of bits is a BinaryConvolution, hidden gemms included. The first layer, which
    reads pixels, and the small last one stay in float32.
    """
    weighted = [layer for layer in network.layers if isinstance(layer, layers.Weighted)]
    pixels = ops.parameter(list(images.shape), np.uint8)
    x = ops.transpose(ops.convert(pixels, np.float32), np.array([0, 3, 1, 2]))
    step, shape = None, network.input.image_shape
    for layer in network.layers:
        if isinstance(layer, layers.Step):
            step = layer
        elif isinstance(layer, layers.MaxPool):
            x = ops.max_pool(x, layer.window.stride, [1, 1], [0, 0], [0, 0], layer.size).output(0)
        elif isinstance(layer, layers.Weighted):
            binary = layer in weighted[1:-1]
            x = _product(x, layer, step, shape, len(images), binary)
        if not isinstance(layer, layers.Flatten):
            shape = network.values[layer.name].shape
    return _compiled(openvino.Model([x], [pixels]), images, threads)


def _product(
    x: Any, layer: layers.Weighted, step: layers.Step | None, shape: Any, count: int, binary: bool
) -> Any:
    """`layer` over the bits that `step` makes of x, which is NCHW."""
    is_conv = isinstance(layer, layers.Conv)
    outputs = len(layer.weights)
    weights = layer.weights if is_conv else layer.weights.reshape(outputs, *shape)
    if step:
        # A channel that fires below its threshold gives negated bits, so negate its weights.
        weights = weights * np.where(step.below, -1, 1)
        exact = step.thresholds.astype(np.float64)
        edges = np.where(step.below, np.floor(exact) + 0.5, np.ceil(exact) - 0.5)
        edges = edges.repeat(1 if is_conv else shape[0] * shape[1]).astype(np.float32)
    weights = weights.transpose(0, 3, 1, 2)
    if not is_conv:
        weights = weights.reshape(outputs, -1, 1, 1)
        x = ops.reshape(x, np.array([count, -1, 1, 1]), False)
    if step and binary:
        edges = edges.reshape(1, -1, 1, 1)
        x = ops.fake_quantize(x, edges, edges, np.zeros_like(edges), np.ones_like(edges), 2)
    elif step:
        x = ops.clamp(
            ops.multiply(ops.subtract(x, edges.reshape(1, -1, 1, 1)), np.float32(2)), -1, 1
        )

    stride, padding = (1, 1), (0, 0, 0, 0)
    if isinstance(layer, layers.Conv):
        stride, padding = layer.stride, layer.padding
    geometry = (list(stride), list(padding[:2]), list(padding[2:]), [1, 1])
    if binary:
        packed = openvino.Tensor(openvino.Type.u1, openvino.Shape(weights.shape))
        packed.data.view(np.uint8)[:] = np.packbits(weights.ravel() > 0, bitorder="little")
        return ops.binary_convolution(x, ops.constant(packed), *geometry, "xnor-popcount", 0.0)
    floats = np.ascontiguousarray(weights, np.float32)
    if is_conv:
        return ops.convolution(x, floats, *geometry)
    rows = ops.reshape(x, np.array([count, -1]), False)
    sums = ops.matmul(rows, floats.reshape(outputs, -1), False, True)
    return ops.reshape(sums, np.array([count, -1, 1, 1]), False)
