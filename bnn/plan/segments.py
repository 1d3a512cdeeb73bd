"""A plan, cut into unbroken runs of launches on one device."""

from itertools import groupby

from bnn.kernels.device import Segment
from bnn.plan.planner import Plan


def segments(plan: Plan, keep_results: bool = False) -> list[Segment]:
    """With `keep_results`, every layer's result is a boundary buffer, which can be read back."""
    runs = [tuple(run) for _, run in groupby(plan.launches, lambda launch: launch.placement.device)]
    used = [dict.fromkeys(buffer for launch in run for buffer in launch.buffers) for run in runs]
    shared = set(plan.ends)
    if keep_results:
        shared |= {tensor.buffer for tensor in plan.results.values()}
    seen: set[object] = set()
    for run, buffers in zip(runs, used, strict=True):
        device = run[0].placement.device
        shared |= {buffer for buffer in buffers if buffer in seen or buffer.device != device}
        seen.update(buffers)
    return [
        Segment(run[0].placement.device, run, tuple(b for b in buffers if b in shared))
        for run, buffers in zip(runs, used, strict=True)
    ]
