"""A Map of floats, done by the launches that write them: each takes its own slice's channels."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn import operations as ops
from bnn.expressions import X, with_leaves
from bnn.kernels.launch import Launch, Tensor, Threshold
from bnn.packing import WORD_BITS
from bnn.plan.flow import WHOLE_STORE, Flow, Use, can_join, is_slice, only_moves, overlap, sliced
from bnn.plan.fusion import MOST_LAYERS

_WIDEST_TILE = 128  # channels
_AS_FLOAT = ops.Elementwise(("multiply", X, 1))


def hoist_map(flow: Flow, at: int, launch: Launch) -> None:
    """Hand out the channels from the last on. The Map keeps those before the first refusal."""
    source = launch.source
    if only_moves(launch) or launch.inputs[1:] or not (source.layout.is_float and is_slice(source)):
        return
    if source.buffer in flow.ends or not _can_write_in_parts(flow, at, launch):
        return
    while writer := _last_writer(flow, at, launch):
        first = writer.tensor.layout.first_slot - source.layout.first_slot
        part = _for_channels(launch, first, launch.shape[2])
        if not _can_take(flow, at, writer, part):
            return
        _hand_over(flow, at, writer, part)
        if not first:
            del flow.launches[at]
            return
        flow.put(at, launch := _for_channels(launch, 0, first))


def _can_write_in_parts(flow: Flow, at: int, launch: Launch) -> bool:
    """A reader that is kept apart, as a faulty net's are, expects its input from one launch."""
    uses = (use for tensor in launch.writes for use in flow.uses(tensor.buffer, but=at))
    return all(is_slice(x) and x.buffer not in flow.ends for x in launch.writes) and all(
        use.launch.placement.fuse and not isinstance(use.launch.operation, ops.Copy) for use in uses
    )


def _last_writer(flow: Flow, at: int, launch: Launch) -> Use | None:
    """The launch that wrote the Map's last channels, if it wrote none that the Map doesn't read."""
    source, count = launch.source, launch.shape[2]
    last = sliced(source, count - 1, 1)
    stores = [use for use in flow.uses(source.buffer, but=at) if use.writes and use.at < at]
    writer = next((use for use in reversed(stores) if overlap(use.tensor, last)), None)
    if not writer or (written := writer.tensor.layout.shape[2]) > count:
        return None
    later = (use for use in stores if use.at > writer.at)
    is_last = writer.tensor == sliced(source, count - written, written)
    return writer if is_last and not any(overlap(x.tensor, writer.tensor) for x in later) else None


def _can_take(flow: Flow, at: int, writer: Use, part: Launch) -> bool:
    launch = writer.launch
    has_room = len(launch.stages) + len(part.stages) <= MOST_LAYERS and not launch.bits
    is_open = writer.takes_slices and not isinstance(launch.operation, ops.Softmax)
    if not (has_room and is_open and can_join(launch, part) and _stores_cleanly(part)):
        return False
    for tensor in part.writes:
        uses = flow.uses(tensor.buffer, but=at)
        if any(writer.at <= use.at < at and overlap(use.tensor, tensor) for use in uses):
            return False
    # A kernel stores one value, after all its stages.
    return not ((part.stages or part.value) and _has_other_readers(flow, at, writer.tensor))


def _stores_cleanly(part: Launch) -> bool:
    """Whether its stores leave the neighbouring slices alone. A GPU stores bits by whole tiles."""
    count, value, bits = part.shape[2], part.value, part.bits
    if value and (count % WHOLE_STORE or value.layout.first_slot % WHOLE_STORE):
        return False
    fills_tiles = count in (WORD_BITS, 2 * WORD_BITS) or count % _WIDEST_TILE == 0
    return not bits or (fills_tiles and bits.layout.first_slot % WORD_BITS == 0)


def _has_other_readers(flow: Flow, at: int, tensor: Tensor) -> bool:
    return any(not x.writes and overlap(x.tensor, tensor) for x in flow.uses(tensor.buffer, but=at))


def _hand_over(flow: Flow, at: int, writer: Use, part: Launch) -> None:
    launch, value = writer.launch, part.value
    stages = (*launch.stages, *part.stages)
    if not (stages or launch.yields_floats):
        stages = (_AS_FLOAT,)  # the bounds are for floats
    if not _has_other_readers(flow, at, written := writer.tensor):
        flow.forget(written.buffer, lambda held: overlap(held, written))
    else:
        value = written
        if written.layout.element == "float16":
            # The bits now come before rounding, so a concat of these values doesn't explain them.
            flow.forget(written.buffer, lambda held: held != written and overlap(held, written))
    launch = replace(launch, stages=stages, layers=(*launch.layers, *part.layers))
    flow.put(writer.at, replace(launch, value=value, bits=part.bits, threshold=part.threshold))


def _for_channels(launch: Launch, first: int, stop: int) -> Launch:
    def own(constants: Any) -> Any:
        is_row = isinstance(constants, np.ndarray) and constants.shape[:1] == launch.shape[2:]
        return constants[first:stop] if is_row else constants

    stages = tuple(
        ops.Elementwise(with_leaves(stage.expression, own))
        if isinstance(stage, ops.Elementwise)
        else replace(stage, bounds=own(stage.bounds), sign=own(stage.sign))
        for stage in launch.stages
    )
    value, bits = (x and sliced(x, first, stop - first) for x in (launch.value, launch.bits))
    given = launch.comparison(of_floats=True)
    threshold = Threshold(own(given.bound), own(given.flip)) if bits else None
    launch = launch.reading(sliced(launch.source, first, stop - first))
    return replace(launch, stages=stages, value=value, bits=bits, threshold=threshold)
