"""A plan, cut into unbroken runs of launches on one device."""

from collections.abc import Collection

from bnn.kernels.device import Segment
from bnn.kernels.launch import Launch
from bnn.plan.planner import Plan


def segments(plan: Plan, keep_results: bool = False, pauses: Collection[str] = ()) -> list[Segment]:
    """With `keep_results`, every layer's result is a boundary buffer, which can be read back.

    A segment also ends with the launch that writes the bits of a layer named in `pauses`.
    """
    last_bits = {plan.results[name] for name in pauses}
    runs: list[list[Launch]] = []
    for before, launch in zip((None, *plan.launches), plan.launches, strict=False):
        moves = not before or before.placement.device != launch.placement.device
        if moves or (before and before.bits in last_bits):
            runs.append([])
        runs[-1].append(launch)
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
        Segment(run[0].placement.device, tuple(run), tuple(b for b in buffers if b in shared))
        for run, buffers in zip(runs, used, strict=True)
    ]
