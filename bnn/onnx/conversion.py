"""From an ONNX model to a network, with a record of what became what."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from bnn.errors import ModelError
from bnn.network import INPUT, AxisOrder, Input, Network, PixelScale
from bnn.onnx import refusals, rewrites
from bnn.onnx.builder import Landmark, Side, SourceTensor
from bnn.onnx.graph import Graph, Node, read_graph
from bnn.onnx.metadata import read_metadata
from bnn.onnx.pixels import scaling_pixels
from bnn.onnx.translation import find_input, translate
from bnn.ordering import fusing_order

_PRODUCERS_LAYOUTS: dict[str, AxisOrder] = {
    "pytorch": "NCHW",
    "tf2onnx": "NHWC",
    "keras": "NHWC",
    "tflite": "NHWC",
}


@dataclass(frozen=True, eq=False)
class Conversion:
    """`origins`, `landmarks` and `exact` go by layer name, and `sided_signs` by tensor name.

    `source` ends at `scores`. It takes `source_input`, which is the network's input unless the
    pixel scale was folded in.
    """

    network: Network
    source: Graph
    source_input: Input
    scores: SourceTensor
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
    whole = rewrites.drop_identities(read_graph(model))
    # The check runs this graph, so it is rewritten no further. Log after Softmax would underflow.
    source = rewrites.drop_unused(rewrites.join_log_softmax(rewrites.drop_closing_choice(whole)))
    tidy = rewrites.tidy(source)
    graph = rewrites.drop_straight_through(tidy)
    # A straight-through estimator leaves the source's bits a rounding away from +1 and -1.
    estimated = len(graph.nodes) < len(tidy.nodes)
    producer, stated = model.producer_name.lower(), layout or metadata.layout
    usual = next((order for name, order in _PRODUCERS_LAYOUTS.items() if name in producer), None)
    given = find_input(graph, stated, usual or "NCHW")
    if layout and layout != given.layout:
        raise ModelError(f"the graph reads its input as {given.layout}; leave out --layout")
    given = _with_pixels(given, pixels or metadata.pixels)
    if not (stated or usual) and _is_colour_row(given):
        raise ModelError(
            "its input is a flat row, and nothing tells how a colour picture lies in it; give "
            "--layout NCHW for one plane after another, or --layout NHWC for pixel after pixel"
        )
    source_input = given
    if uint8 and given.dtype != "uint8":
        if given.pixels is None:
            raise ModelError("--uint8 needs --input-range, to know what pixels become")
        graph = scaling_pixels(graph, given)
        given = replace(given, dtype="uint8", pixels=None)

    builder, last, scores = translate(
        graph, given, sign_zero, {source.input.name, *source.producers}
    )
    refusals.require_single_images(builder.spanning_batch, source.input.batch)
    for choice in rewrites.closing_choices(whole).values():
        _check_choice_axis(choice, scores.index.shape)
    order = fusing_order(builder.layers, builder.values, [last])
    names = {INPUT: INPUT} | {made: f"L{place + 1}" for place, made in enumerate(order)}
    layers = [
        replace(layer, name=names[layer.name], inputs=tuple(names[read] for read in layer.inputs))
        for layer in (builder.layers[made] for made in order)
    ]
    exact = {INPUT} if estimated else builder.exact
    signs = [
        name for name in source.producers if tidy.aliases.get(name, name) in builder.sided_signs
    ]
    return Conversion(
        Network(replace(given, background=metadata.background), layers, metadata.classes),
        source,
        source_input,
        replace(scores, name=source.outputs[0]),
        {names[made]: builder.origins[made] for made in order},
        {names[made]: mark for made, mark in builder.landmarks.items() if made in names},
        frozenset(names[made] for made in exact if made in names),
        dict.fromkeys(signs, sign_zero) if sign_zero else {},
    )


def _check_choice_axis(choice: Node, shape: tuple[int, ...]) -> None:
    with choice.blamed():
        axis = choice.get("axis", 0 if choice.op == "ArgMax" else -1)
        if axis < len(shape) and shape[axis] == 1:  # a Squeeze may have taken the batch's axis
            raise ModelError(
                f"it chooses along axis {axis}, which holds the batch or a single value, and not "
                "the scores; export the model without this node"
            )


def _is_colour_row(given: Input) -> bool:
    """Whether pictures are to be fed to a flat input that seems to hold three colours."""
    if given.pixels is None or given.view or len(given.shape) > 1:
        return False
    size, counts = given.value.size, (len(given.pixels.mean), len(given.pixels.std))
    return 3 in counts or size == 3 * math.isqrt(size // 3) ** 2


def _with_pixels(given: Input, pixels: PixelScale | None) -> Input:
    if pixels is None:
        return given
    if given.dtype == "uint8":
        if pixels != PixelScale():
            raise ModelError("the graph takes uint8 pixels as they are; leave out --input-range")
        return given
    if not all(map(math.isfinite, (pixels.low, pixels.high, *pixels.mean, *pixels.std))):
        raise ModelError("--input-range, --mean and --std take finite numbers")
    if pixels.low == pixels.high:
        raise ModelError("--input-range takes two different numbers, like 0,1")
    if min(pixels.std) <= 0:
        raise ModelError(f"--std must be positive, not {min(pixels.std):g}")
    channels = given.image_shape[2]
    for option, numbers in (("--mean", pixels.mean), ("--std", pixels.std)):
        is_row = given.image_shape[:2] == (1, 1) and channels % len(numbers) == 0
        if len(numbers) not in (1, channels) and not is_row:
            raise ModelError(
                f"{option} has {len(numbers)} numbers, but the input has {channels} channel(s)"
            )
    return replace(given, pixels=pixels)
