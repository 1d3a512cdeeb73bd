"""How pictures reach a graph: scaling them inside it, and noticing a scale that can't be right."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from bnn import layers, reference
from bnn.errors import notices
from bnn.network import Input, Network
from bnn.onnx.graph import Graph, Node
from bnn.pixels import scaling

_OPERATORS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
}
_PICTURES, _DARKEST, _OVEREXPOSED = 16, 4, (-128, 384)
_STUCK_SHARE = 0.98  # of a channel's values
_MOST_STUCK = 0.75  # of the channels


def scaling_pixels(graph: Graph, name: str, given: Input) -> Graph:
    """The graph with nodes that scale uint8 pixels for its input `name`, as `predict` would."""
    pixels = f"{name}/pixels"
    nodes = [Node(pixels, "Cast", (pixels,), (f"{pixels}/0",), {"to": TensorProto.FLOAT})]
    constants = {}
    for place, (operation, by_channel) in enumerate(scaling(given), 1):
        operand, op = f"{pixels}/{place}/by", _OPERATORS[operation]
        constants[operand] = np.empty((1, *given.shape), np.float32)
        given.to_nhwc(constants[operand])[:] = by_channel
        nodes.append(Node(pixels, op, (nodes[-1].output, operand), (f"{pixels}/{place}",)))
    nodes[-1] = replace(nodes[-1], outputs=(name,))
    taking = (replace(x, name=pixels, dtype="uint8") if x.name == name else x for x in graph.inputs)
    return replace(graph.with_nodes([*nodes, *graph.nodes], **constants), inputs=tuple(taking))


def notice_stuck_thresholds(network: Network) -> None:
    """Warn if pictures barely move the first thresholds, as when they come on the wrong scale."""
    given = network.input
    first = next((each for each in network.layers if isinstance(each, layers.Thresholded)), None)
    if first is None or network.other_inputs:  # what goes with the pictures is unknown
        return
    # Noise at every brightness and contrast. Too wide a range leaves only black distinct from
    # white, so the darkest pixels are left out.
    rng, count = np.random.default_rng(0), min(_PICTURES, reference.chunk_size(network))
    ends = rng.uniform(*_OVEREXPOSED, (2, count))
    ends[:, 0] = _OVEREXPOSED
    darkest, brightest = np.sort(ends, axis=0)[..., None]
    pixels = rng.uniform(darkest, brightest, (count, given.value.size))
    images = pixels.clip(_DARKEST, 255).astype(np.uint8)
    results = {given.name: reference.input_values(given, images).astype(np.float32)}
    for layer in network.layers[: network.layers.index(first) + 1]:
        results[layer.name] = reference.evaluate(layer, [results[name] for name in layer.inputs])
    levels = results[first.name].reshape(-1, network.values[first.name].channels)
    if len(levels) < _PICTURES:  # too few values to tell
        return
    usual = (levels == np.median(levels, axis=0)).mean(axis=0)
    if (usual >= _STUCK_SHARE).mean() >= _MOST_STUCK:
        notices.warning(
            "Layer %s (%s) gives nearly the same values for every picture; "
            "check --input-range, --mean and --std.",
            first.name,
            first.type,
        )
