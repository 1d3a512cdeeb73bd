"""Time the first OpenCL device: beside CUDA's popcount kernels, and beside empty launches.

    python scripts/benchmarks/opencl.py [shipped] [untuned] [latency]

Several processes fill the kernel cache, and then this one times each row's sides in turns. Kernels
are timed by the drivers' events, and whole calls by the wall clock, from NumPy and back. Needs the
opencl extra; without CUDA, its columns stay empty.
"""

import multiprocessing
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import networks
import numpy as np
from tabulate import tabulate

import bnn
from bnn.config import load_config
from bnn.kernels import devices
from bnn.kernels.cores import available_cores
from bnn.kernels.launch import Launch
from bnn.kernels.opencl.backend import BACKEND
from bnn.operations import Copy
from bnn.profiles import GPU, OPENCL
from bnn.scheduler.timing import time_steps
from bnn.stopwatch import in_turns

ROUNDS, TURN_MS = 5, 30
SECTIONS = {
    "shipped": [("cifar10", 4096)],
    "untuned": [(name, 1000) for name in networks.UNTUNED],
    "latency": [("fashion", 64)],
}


def network_named(name: str) -> bnn.Network:
    is_shipped = name in networks.SHIPPED
    return load_config(f"{name}_xyz").network if is_shipped else networks.UNTUNED[name]()


def loaded(network: bnn.Network, device: str, batch: int) -> bnn.Net:
    return bnn.load(network, device, "XYZ", batch=batch, kernel="popcount")


def launches(net: bnn.Net) -> Sequence[Launch]:
    return net.plan(net.network_for(True), True).launches


def precompile(device: str, batch: int, *wanted: bnn.Network) -> None:
    nets = [loaded(network, device, batch) for network in wanted]
    devices.precompile([launch for net in nets for launch in launches(net)], [batch])


def images_for(network: bnn.Network, count: int) -> np.ndarray:
    return networks.images(network, 61)[np.arange(count) % 61]


def medians(*calls: Callable[[], object]) -> list[float]:
    """In milliseconds."""
    samples = in_turns(dict(enumerate(calls)), ROUNDS, TURN_MS, enough_ms=ROUNDS * TURN_MS)
    return [statistics.median(times) for times in samples.values()]


def kernel_ms(net: bnn.Net, images: np.ndarray) -> float:
    """For all of the images, though a run may take fewer."""
    executable = net.bind(True)
    count, steps = time_steps(executable, images)
    executable.close()
    return sum(step.ms for step in steps if step.kind != "copy") * len(images) / count


def rates(network: bnn.Network, batch: int, kinds: Sequence[str]) -> list[float | None]:
    """In the kernels and then in whole calls: OpenCL's images a second, CUDA's, and their ratio."""
    images = images_for(network, batch)
    with ExitStack() as stack:
        nets = [stack.enter_context(loaded(network, kind, batch)) for kind in kinds]
        scores = [net.predict(images) for net in nets]
        np.testing.assert_array_equal(scores[0], scores[-1])
        in_kernels = [kernel_ms(net, images) for net in nets]
        in_calls = medians(*(partial(net.predict, images) for net in nets))
    row: list[float | None] = []
    for own, *cuda in (in_kernels, in_calls):
        row.append(1e3 * batch / own)
        row += [1e3 * batch / cuda[0], cuda[0] / own] if cuda else [None, None]
    return row


def latency(network: bnn.Network, batch: int) -> str:
    """A call, beside as many empty kernels as it has kernels, queued the same way, and one wait."""
    import pyopencl as cl

    context, images = BACKEND.open(0).context, images_for(network, batch)
    queue = cl.CommandQueue(context)
    empty = cl.Program(context, "__kernel void empty() {}").build().empty
    with loaded(network, OPENCL, batch) as net:
        count = sum(not isinstance(launch.operation, Copy) for launch in launches(net))

        def launch_empty() -> None:
            for _ in range(count):
                cl.enqueue_nd_range_kernel(queue, empty, (1,), (1,))
            queue.finish()

        in_kernels = kernel_ms(net, images)
        call, floor = medians(partial(net.predict, images), launch_empty)
    return (
        f"{1e3 * call:.1f} us, against {1e3 * floor:.1f} for {count} empty kernels and a wait: "
        f"{call / floor:.2f} times. Its kernels' events add up to {1e3 * in_kernels:.1f} us."
    )


def main(sections: Sequence[str]) -> None:
    if set(sections) - SECTIONS.keys():
        sys.exit(__doc__)
    if problem := devices.gpu_problem(OPENCL):
        sys.exit(f"No usable OpenCL device: {problem}")
    rows = [row for section in sections for row in SECTIONS[section]]
    rated = [row for row in rows if row not in SECTIONS["latency"]]
    kinds = [OPENCL, GPU] if rated and not devices.gpu_problem(GPU) else [OPENCL]
    with ProcessPoolExecutor(available_cores(), multiprocessing.get_context("spawn")) as pool:
        built = dict(zip(rows, pool.map(network_named, (name for name, _ in rows)), strict=True))
        # An OpenCL driver builds one kernel at a time, while CUDA's are shared among all cores.
        jobs = [pool.submit(precompile, OPENCL, row[1], built[row]) for row in rows]
        for batch in {batch for _, batch in rated if GPU in kinds}:
            alike = (built[row] for row in rated if row[1] == batch)
            jobs.append(pool.submit(precompile, GPU, batch, *alike))
        for job in jobs:
            job.result()
    print(devices.open_device(OPENCL).describe(), end="\n\n")
    if table := [[*row, *rates(built[row], row[1], kinds)] for row in rated]:
        headers = ["Network", "Batch", "Kernels, img/s", "CUDA's", "Ratio"]
        headers += ["Calls, img/s", "CUDA's", "Ratio"]
        formats = ("", "", *(",.0f", ",.0f", ".0%") * 2)
        print(tabulate(table, headers, "github", floatfmt=formats, intfmt=","), end="\n\n")
    for name, batch in (row for row in rows if row not in rated):
        print(f"{name}, batch {batch}: {latency(built[name, batch], batch)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(SECTIONS))
