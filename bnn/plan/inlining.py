"""Maps that their readers do, as they read. This needs every channel to be written only once."""

from dataclasses import replace
from typing import Any

from bnn import operations as ops
from bnn.expressions import Operand, X, with_leaves
from bnn.kernels.devices import backend
from bnn.kernels.launch import Launch
from bnn.plan.flow import (
    WHOLE_STORE,
    Flow,
    Use,
    can_join,
    channel_range,
    is_slice,
    only_moves,
    same_numbers,
)

_MOST_STAGES = 4  # a pool repeats them for each tap


def gathers_as_slices(flow: Flow) -> None:
    """A gather of a range of channels is a Map of that slice."""
    for at, launch in flow.launches.items():
        if launch.placement.fuse and (part := channel_range(launch)):
            first = part.layout.first_slot - launch.source.layout.first_slot
            mapped = replace(launch.reading(part), operation=ops.Map())
            same_kind = mapped.yields_floats == launch.yields_floats
            if same_kind and not first % WHOLE_STORE and part.layout.element != "bit":
                flow.put(at, mapped)


def inline_map(flow: Flow, at: int, launch: Launch) -> None:
    source, value = launch.source, launch.value
    if not value or launch.bits or value.buffer in flow.ends or not is_slice(source):
        return
    uses = flow.uses(value.buffer, but=at)
    if not all(use.tensor == value and use.takes_slices and not use.writes for use in uses):
        return
    if only_moves(launch):
        if same_numbers(source, value) and all(use.launch.placement.fuse for use in uses):
            del flow.launches[at]
            flow.forget(value.buffer, lambda held: held != value)
            flow.relocate(value.buffer, lambda _: source)
    elif len(uses) == 1 and value.layout.is_float and (reader := _doing(launch, *uses)):
        del flow.launches[at]
        flow.put(uses[0].at, reader)
        flow.forget(value.buffer)


def _doing(mapping: Launch, use: Use) -> Launch | None:
    """The reader of a Map's result, applying the Map's stages to its source instead."""
    reader, position = use.launch, use.position or 0
    expressions = [x.expression for x in mapping.stages if isinstance(x, ops.Elementwise)]
    if not can_join(mapping, reader) or not len(expressions) == len(mapping.stages) <= _MOST_STAGES:
        return None
    if mapping.inputs[1:] and reader.inputs[1:]:
        return None  # each numbers its own further inputs
    inputs = (*reader.inputs[:position], *mapping.inputs, *reader.inputs[position + 1 :])
    head = isinstance(reader.operation, ops.Dot)  # notices call a Dot by its first layer
    layers = (*reader.layers[:head], *mapping.layers, *reader.layers[head:])
    reader = replace(reader, inputs=inputs, layers=layers)
    if not position:
        is_pool = isinstance(reader.operation, ops.Pool)
        can = is_pool and backend(reader.placement.device).pools_after_stages
        return replace(reader, source_stages=mapping.stages) if can else None
    if mapping.shape != reader.shape:
        return None  # an input that repeats is cheaper to compute once
    term: Any = Operand(position)
    for expression in expressions:
        term = _replaced(expression, X, term)
    stages = tuple(
        ops.Elementwise(_replaced(stage.expression, Operand(position), term))
        if isinstance(stage, ops.Elementwise)
        else stage
        for stage in reader.stages
    )
    return replace(reader, stages=stages)


def _replaced(expression: Any, operand: Operand, term: Any) -> Any:
    return with_leaves(expression, lambda x: term if isinstance(x, Operand) and x == operand else x)
