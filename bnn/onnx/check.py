"""Comparing a converted network with its source, layer by layer.

Wherever a layer has a counterpart among the source's tensors, the two are compared, and the next
layers go on from the source's values. Results that neither side rounds must be identical. Floats
may be off by the tolerance, and so may a bit whose input lies within it of the threshold.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from bnn import layers, reference
from bnn.errors import RunError
from bnn.network import INPUT, Network
from bnn.onnx.builder import PADDING, Landmark, sided_sign
from bnn.onnx.conversion import Conversion
from bnn.onnx.operators import evaluate
from bnn.verification import TOLERANCES, magnitude

# Given one image as a batch of one, and the names of tensors, it returns those tensors.
Source = Callable[[np.ndarray, Collection[str]], Mapping[str, np.ndarray]]

_TOLERANCE = TOLERANCES["fp32"]
_MOST_IMAGES, _FEWEST_IMAGES = 64, 2
# Rough costs in NumPy, in units of one operation of a matrix product. The budget is a few seconds.
_BUDGET, _LAYER_COST, _VALUE_COST, _THRESHOLD_COST = 2e10, 2e6, 1000, 30


class Disagreement(RunError):
    """The converted network doesn't compute what its source does."""


def image_count(network: Network) -> int:
    """How many images make a quick check."""
    cost = 0.0
    for layer in network.layers:
        thresholds = layer.thresholds.shape[1] if isinstance(layer, layers.Quantize) else 0
        per_value = _VALUE_COST + _THRESHOLD_COST * thresholds
        cost += (
            network.operations(layer) + _LAYER_COST + network.values[layer.name].size * per_value
        )
    return int(np.clip(_BUDGET // cost, _FEWEST_IMAGES, _MOST_IMAGES))


def seeded_images(network: Network) -> np.ndarray:
    """Inputs on each of the usual scales. The small whole numbers bring out ties and zeros."""
    rng, given = np.random.default_rng(0), network.input
    pixels = rng.integers(0, 256, (image_count(network), *given.shape), dtype=np.uint8)
    if given.dtype == "uint8":
        return pixels
    images = pixels.astype(np.float32)
    images[0::4] = images[0::4] / 127.5 - 1
    images[2::4] /= 255
    images[3::4] = images[3::4] % 3 - 1
    return images


def check(conversion: Conversion, images: np.ndarray, source: Source | None = None) -> np.ndarray:
    """Raise a Disagreement at the first difference, or return the scores that both agree on.

    The source is run by `onnx.reference`, unless another runtime is given.
    """
    network, (output,) = conversion.network, conversion.source.outputs
    run = source or (lambda image, names: _run_source(conversion, image, names))
    names = {output, *(mark.tensor.name for mark in conversion.landmarks.values())}
    scores, chunk = [], reference.chunk_size(network)
    for start in range(0, len(images), chunk):
        part = images[start : start + chunk].astype(network.input.dtype)
        runs = [run(image[None], names) for image in part]
        tensors = {name: np.stack([each[name].ravel() for each in runs]) for name in names}
        with np.errstate(all="ignore"):  # NaN and infinity show as disagreements
            scores.append(_compare(conversion, part, tensors, start))
    return np.concatenate(scores)


def _run_source(
    conversion: Conversion, image: np.ndarray, names: Collection[str]
) -> Mapping[str, np.ndarray]:
    graph = conversion.source
    tensors = {**graph.constants, graph.input.name: image}
    for node in graph.nodes:
        inputs = [tensors.get(name) for name in node.inputs]
        if side := conversion.sided_signs.get(node.output):
            tensors[node.output] = sided_sign(tensors[node.inputs[0]], side)
        else:
            tensors.update(zip(node.outputs, evaluate(node, inputs), strict=False))
    return {name: tensors[name] for name in names}


def _compare(
    conversion: Conversion, images: np.ndarray, tensors: Mapping[str, np.ndarray], first: int
) -> np.ndarray:
    network, (output,) = conversion.network, conversion.source.outputs
    results = {INPUT: reference.input_values(network.input, images)}
    slacks = {INPUT: np.zeros((len(images), 1, 1, 1))}

    def require(agree: np.ndarray, ours: np.ndarray, name: str, layer: layers.Layer) -> None:
        if not agree.all():
            image, place = np.argwhere(~agree)[0]
            raise Disagreement(
                f"layer {layer.name} ({layer.type}) disagrees with the source's tensor {name!r} at "
                f"image {first + image}, element {place}: the source gives "
                f"{float(tensors[name][image, place]):.9g}, and the layer {ours[image, place]:.9g}"
            )

    for layer in network.layers:
        inputs = [results[name] for name in layer.inputs]
        result = reference.evaluate(layer, inputs)
        slack = _slack(layer, inputs, result, [slacks[name] for name in layer.inputs])
        if layer.name in conversion.exact or isinstance(layer, layers.Thresholded):
            slack = slacks[INPUT]
        if mark := conversion.landmarks.get(layer.name):
            name, index = mark.tensor.name, mark.tensor.index.ravel()
            ours = _picked(result * mark.result.scale + mark.result.shift, index)
            if isinstance(layer, layers.Thresholded):
                agree = np.abs(ours - tensors[name]) <= _TOLERANCE * np.abs(ours).max()
                if not agree.all():
                    agree |= _picked(_in_doubt(mark, inputs[0], slacks[layer.inputs[0]]), index)
            else:
                allowed = _picked(np.broadcast_to(slack, result.shape), index)
                agree = np.abs(ours - tensors[name]) <= allowed
            require(agree | (index == PADDING), ours, name, layer)
            result = _as_in_source(mark, result, tensors[name])
            if result.dtype.kind == "f" and np.count_nonzero(index != PADDING) == result[0].size:
                slack = slacks[INPUT]
        results[layer.name], slacks[layer.name] = result, slack

    scores = result.reshape(len(images), -1).astype(np.float32)
    allowed = np.broadcast_to(slack, result.shape).reshape(scores.shape)
    require(
        np.abs(scores - tensors[output]) <= allowed + _TOLERANCE * abs(scores),
        scores,
        output,
        layer,
    )
    return scores


def _slack(
    layer: layers.Layer, inputs: list[np.ndarray], result: np.ndarray, slacks: list[np.ndarray]
) -> np.ndarray:
    """How far a result may be off, for each image and perhaps each channel."""
    own = _TOLERANCE * magnitude(layer, inputs[0], result)
    if isinstance(layer, layers.Scale):
        return own + slacks[0] * np.abs(layer.scale) + _TOLERANCE * np.abs(layer.shift)
    carried = sum(slack.max(axis=-1, keepdims=True) for slack in slacks)
    if isinstance(layer, layers.Weighted):
        rows = layer.weights.reshape(len(layer.weights), -1).astype(np.float32)
        carried = carried * np.linalg.norm(rows, axis=1).max()
    return own + carried


def _picked(result: np.ndarray, index: np.ndarray) -> np.ndarray:
    return result.reshape(len(result), -1)[:, index]


def _in_doubt(mark: Landmark, x: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Where the source's formula has a threshold within `slack` of x."""
    low, high = (
        mark.formula((x + side * slack).astype(np.float32).reshape(-1, x.shape[-1]))
        for side in (-1, 1)
    )
    return (low != high).reshape(x.shape)


def _as_in_source(mark: Landmark, result: np.ndarray, tensor: np.ndarray) -> np.ndarray:
    index = mark.tensor.index.ravel()
    channels = index % result.shape[-1]
    known = (index != PADDING) & (mark.result.scale[channels] != 0)
    scale, shift = (each[channels[known]] for each in (mark.result.scale, mark.result.shift))
    values = (tensor[:, known] - shift) / scale
    forced = result.reshape(len(result), -1).copy()
    forced[:, index[known]] = values if result.dtype.kind == "f" else np.rint(values)
    return forced.reshape(result.shape)
