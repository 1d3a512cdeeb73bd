"""Compiling the GPU kernels of many plans in one go, which shares the work among all cores."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from bnn.kernels.launch import Launch
from bnn.operations import Copy
from bnn.scheduler import devices


def precompile(launches: Iterable[Launch], counts: Collection[int]) -> list[object]:
    """Load what these launches need for these batch sizes. It stays loaded while the result is held.

    This only saves time, so a launch that can't be built is left to fail when it runs.
    """
    wanted: dict[str, list[Launch]] = {}
    for launch in launches:
        if launch.placement.on_gpu and not isinstance(launch.operation, Copy):
            wanted.setdefault(launch.placement.device, []).append(launch)
    loaded: list[object] = []
    for device, its_launches in wanted.items():
        from bnn.kernels.cuda.choice import KernelChoice

        gpu, specs = devices.open_gpu(device), []
        for launch in its_launches:
            with suppress(Exception):
                choice = KernelChoice(launch, gpu.hardware)
                specs += [choice.build(wide)[0] for wide in set(map(choice.is_wide, counts))]
        with suppress(Exception):
            loaded += gpu.kernels(specs)
    return loaded
