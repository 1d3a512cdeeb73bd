"""Queries, keys and values as ranges of one value's channels, which attention reads in place."""

from dataclasses import replace
from functools import partial

import numpy as np

from bnn import operations as ops
from bnn.kernels.launch import Launch, Tensor, Threshold
from bnn.kernels.layout import Layout
from bnn.packing import WORD_BITS
from bnn.plan.flow import Flow, Use, can_join, channel_range, sliced


def join_projections(flow: Flow) -> None:
    """Dots of one input become one Dot, and gathers that split such a Dot's result go."""
    for launch in list(flow.launches.values()):
        if isinstance(launch.operation, ops.Attention):
            _join_operands(flow, launch)


def _join_operands(flow: Flow, attention: Launch) -> None:
    alike: dict[object, list[Use]] = {}
    for operand in attention.inputs[: ops.Attention.operands]:
        use = flow.only_writer(operand)
        if not use or use.launch.shape[2] != operand.layout.shape[2]:
            continue
        if not can_join(use.launch, attention):
            continue
        if part := _whole_words(use.launch):
            del flow.launches[use.at]
            flow.relocate(operand.buffer, partial(_within, part, 0))
        elif kind := _kind(use.launch):
            alike.setdefault(kind, []).append(use)
    for uses in alike.values():
        _join(flow, sorted(uses, key=lambda use: use.at))


def _whole_words(launch: Launch) -> Tensor | None:
    """The bits that a launch only copies, if they are a range of channels that starts a word."""
    part = channel_range(launch)
    if not part or launch.stages or launch.threshold or part.layout.element != "bit":
        return None
    return None if part.layout.first_slot % WORD_BITS else part


def _kind(launch: Launch) -> object:
    """What Dots must share to be joined, or None for any other launch."""
    dot = launch.operation
    if not isinstance(dot, ops.Dot) or dot.groups > 1 or launch.shape[2] % WORD_BITS:
        return None
    if launch.stages or launch.value or not launch.threshold:
        return None
    return launch.source, launch.placement, dot.window, dot.pad_value, dot.pool, dot.weights.dtype


def _join(flow: Flow, uses: list[Use]) -> None:
    at, first = uses[0].at, uses[0].launch
    if len(uses) == 1 or flow.is_replaced(first.source, at, uses[-1].at):
        return
    launches = [use.launch for use in uses]
    dots = [each.operation for each in launches if isinstance(each.operation, ops.Dot)]
    dot = replace(dots[0], weights=np.concatenate([each.weights for each in dots]))
    thresholds = [each.threshold for each in launches if each.threshold]
    bound = np.concatenate([each.bound for each in thresholds])
    threshold = Threshold(bound, np.concatenate([each.flip for each in thresholds]))
    bits = Tensor.new(first.placement.device, Layout.dense((*first.shape[:2], len(bound)), "bit"))
    start = 0
    for use in uses:
        flow.relocate(use.tensor.buffer, partial(_within, bits, start))
        start += use.launch.shape[2]
    for use in uses[1:]:
        del flow.launches[use.at]
    layers = tuple(name for each in launches for name in each.layers)
    flow.put(at, replace(first, operation=dot, bits=bits, threshold=threshold, layers=layers))


def _within(whole: Tensor, start: int, part: Tensor) -> Tensor:
    return sliced(whole, start, part.layout.shape[2])
