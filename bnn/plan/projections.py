"""The Dots that make attention's queries, keys and values from one input, as one launch."""

from dataclasses import replace
from functools import partial

import numpy as np

from bnn import operations as ops
from bnn.kernels.launch import Tensor, Threshold
from bnn.kernels.layout import Layout
from bnn.packing import WORD_BITS
from bnn.plan.flow import Flow, Use, can_join, sliced


def join_projections(flow: Flow) -> None:
    """Attention reads ranges of channels where they lie, which other products don't."""
    for launch in list(flow.launches.values()):
        if isinstance(launch.operation, ops.Attention):
            alike: dict[object, list[Use]] = {}
            for use in filter(None, map(flow.only_writer, launch.inputs[: ops.Attention.operands])):
                if can_join(use.launch, launch) and (kind := _kind(use)):
                    alike.setdefault(kind, []).append(use)
            for uses in alike.values():
                _join(flow, sorted(uses, key=lambda use: use.at))


def _kind(use: Use) -> object:
    """What Dots must share to be joined, or None for any other launch."""
    launch, dot = use.launch, use.launch.operation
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
