"""From an ONNX model to a network, with a record of what became what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from bnn.errors import ModelError
from bnn.network import INPUT, AxisOrder, Input, Network, PixelScale
from bnn.onnx import rewrites
from bnn.onnx.builder import Landmark, Side
from bnn.onnx.graph import Graph, Node, read_graph
from bnn.onnx.metadata import read_metadata
from bnn.onnx.ordering import fusing_order
from bnn.onnx.pixels import scaling_pixels
from bnn.onnx.translation import find_input, translate

_CHANNELS_LAST_PRODUCERS = ("tf2onnx", "keras", "tflite")


@dataclass(frozen=True, eq=False)
class Conversion:
    """`origins`, `landmarks` and `exact` go by layer name, and `sided_signs` by tensor name."""

    network: Network
    source: Graph
    origins: Mapping[str, Sequence[Node]]
    landmarks: Mapping[str, Landmark]
    exact: frozenset[str]
    sided_signs: Mapping[str, Side]


def convert(
    model: onnx.ModelProto,
    pixels: PixelScale | None = None,
    layout: AxisOrder | None = None,
    sign_zero: Side | None = None,
    uint8: bool = False,
) -> Conversion:
    if sign_zero not in (None, 1, -1):
        raise ModelError(f"sign_zero must be +1 or -1, not {sign_zero!r}")
    metadata = read_metadata(model)
    source = rewrites.tidy(read_graph(model))
    graph = rewrites.drop_straight_through(source)
    channels_last = any(name in model.producer_name.lower() for name in _CHANNELS_LAST_PRODUCERS)
    given = find_input(graph, layout or metadata.layout, "NHWC" if channels_last else "NCHW")
    if layout and layout != given.layout:
        raise ModelError(f"the graph reads its input as {given.layout}; leave out --layout")
    given = _with_pixels(given, pixels or metadata.pixels)
    if uint8 and given.dtype != "uint8":
        if given.pixels is None:
            raise ModelError("--uint8 needs --input-range, to know what pixels become")
        source, graph = (scaling_pixels(each, given, given.pixels) for each in (source, graph))
        given = replace(given, dtype="uint8", pixels=None)

    builder, last = translate(graph, given, sign_zero)
    order = fusing_order(builder.layers, builder.values, last)
    names = {INPUT: INPUT} | {made: f"L{place + 1}" for place, made in enumerate(order)}
    layers = [
        replace(layer, name=names[layer.name], inputs=tuple(names[read] for read in layer.inputs))
        for layer in (builder.layers[made] for made in order)
    ]
    # A straight-through estimator leaves the source's bits a rounding away from +1 and -1.
    exact = builder.exact if len(graph.nodes) == len(source.nodes) else {INPUT}
    return Conversion(
        Network(given, layers, metadata.classes),
        source,
        {names[made]: builder.origins[made] for made in order},
        {names[made]: mark for made, mark in builder.landmarks.items() if made in names},
        frozenset(names[made] for made in exact if made in names),
        dict.fromkeys(builder.sided_signs, sign_zero) if sign_zero else {},
    )


def _with_pixels(given: Input, pixels: PixelScale | None) -> Input:
    if pixels is None:
        return given
    if given.dtype == "uint8":
        if pixels != PixelScale():
            raise ModelError("the graph takes uint8 pixels as they are; leave out --input-range")
        return given
    channels = given.image_shape[2]
    for option, numbers in (("--mean", pixels.mean), ("--std", pixels.std)):
        is_row = given.image_shape[:2] == (1, 1) and channels % len(numbers) == 0
        if len(numbers) not in (1, channels) and not is_row:
            raise ModelError(
                f"{option} has {len(numbers)} numbers, but the input has {channels} channel(s)"
            )
    return replace(given, pixels=pixels)
