"""Compiling the GPU kernels of many plans in one go, which shares the work among all cores."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from bnn.kernels.steps import Copy, Step
from bnn.scheduler import devices


def precompile(steps: Iterable[Step], counts: Collection[int]) -> list[object]:
    """Load what these steps need for these batch sizes. It stays loaded while the result is held.

    This only saves time, so a step that can't be built is left to fail when it runs.
    """
    wanted: dict[str, list[Step]] = {}
    for step in steps:
        if step.placement.on_gpu and not isinstance(step.operation, Copy):
            wanted.setdefault(step.placement.device, []).append(step)
    loaded: list[object] = []
    for device, its_steps in wanted.items():
        from bnn.kernels.cuda.launches import StepKernels

        gpu, specs = devices.open_gpu(device), []
        for step in its_steps:
            with suppress(Exception):
                choice = StepKernels(step, gpu.hardware)
                specs += [choice.build(wide)[0] for wide in set(map(choice.is_wide, counts))]
        with suppress(Exception):
            loaded += gpu.kernels(specs)
    return loaded
