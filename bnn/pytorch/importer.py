"""Importing a module: trace it, convert the trace, and check both steps."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bnn.batches import batch_of, each_part
from bnn.errors import ModelError
from bnn.network import AxisOrder, Network, PixelScale
from bnn.onnx.builder import Side
from bnn.onnx.check import check, image_count, seeded_images
from bnn.onnx.conversion import convert
from bnn.onnx.graph import read_graph
from bnn.onnx.importer import naming
from bnn.onnx.pixels import notice_stuck_thresholds
from bnn.pixels import input_values
from bnn.pytorch.check import check_trace, likely_cause
from bnn.pytorch.tracing import Subject

_TRACE_IMAGES = 8  # of each kind; what a trace has lost shows on nearly any image


def import_module(
    module: nn.Module,
    example: Any,
    pixels: PixelScale | None,
    layout: AxisOrder | None,
    sign_zero: Side | None,
    uint8: bool,
) -> Network:
    name = type(module).__name__
    with naming(name), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        subject = Subject(module, example)
        model = subject.traced()
        kept = {entry.name for entry in model.graph.input}
        if lost := [each for each in subject.input_names if each not in kept]:
            raise ModelError(
                f"no output of its trace depends on {lost[0]!r}; if the module doesn't use that, "
                f"leave it out of the example. {likely_cause(subject)}"
            )
        graph, given = read_graph(model), batch_of(subject.example)
        # First of all, since a trace that has lost its binarisers may not even convert.
        check_trace(subject, graph, given[:_TRACE_IMAGES])
        conversion = convert(model, pixels, layout, sign_zero, uint8)
        network = conversion.network
        # An example such as zeros would hide most faults.
        seeded = seeded_images(network)
        scaled = each_part(input_values, seeded[:_TRACE_IMAGES], conversion.source_inputs)
        check_trace(subject, graph, scaled)
        check(conversion, seeded)
        if not pixels:  # else the network may refuse the example, as it would torch.randn
            check(conversion, given[: image_count(network)])
    if pixels:
        notice_stuck_thresholds(network)
    names = dict(zip(graph.outputs, subject.output_names, strict=True))
    return replace(network, outputs=[replace(x, name=names[x.name]) for x in network.outputs])
