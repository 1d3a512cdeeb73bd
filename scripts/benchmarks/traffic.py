"""Time `predict` on the GPU under changing batch sizes, long hybrid inputs and many threads.

    python scripts/benchmarks/traffic.py [sizes] [hybrid] [threads]

Images are seeded. A row that fails prints its error, and the others still run. Needs the cuda and
train extras.
"""

import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import networks
import numpy as np

import bnn
from bnn.kernels import devices
from bnn.kernels.cores import available_cores
from bnn.packing import ceil_div
from bnn.stopwatch import in_turns, wall_times

CALLS, ROUNDS, ENOUGH_MS, THREAD_SECONDS = 600, 5, 500, 0.4
LONG_INPUTS = {"fashion": 100_000, "cifar10": 16_384}
Row = tuple[str, Callable[[], str]]


@cache
def on_gpu(name: str) -> bnn.Net:
    return bnn.load(f"{name}_xyz", fall_back=False)


@cache
def images_of(name: str, count: int) -> np.ndarray:
    return networks.images(on_gpu(name).network, 509)[np.arange(count) % 509]


def placed(images: np.ndarray, place: str) -> tuple[Any, Callable[[], object]]:
    """The images as that library's array, and what waits for its results."""
    if place == "NumPy":
        return images, lambda: None
    import torch

    return torch.from_numpy(images).cuda(), torch.cuda.current_stream().synchronize


def changing_sizes(place: str, most: int, waits: bool) -> str:
    net, (images, wait) = on_gpu("fashion"), placed(images_of("fashion", most), place)

    def calls(batches: Sequence[Any]) -> None:
        for batch in batches:
            net.predict(batch)
            if waits:
                wait()
        wait()

    net.predict(images)
    # Every size comes equally often, in a random order, so their mean is the fixed size.
    changing_counts = np.random.default_rng(0).permutation(most) + 1
    counts = {"changing": np.tile(changing_counts, ceil_div(CALLS, most))}
    counts["fixed"] = np.full(made := len(counts["changing"]), most // 2)
    rivals = {name: partial(calls, [images[:n] for n in each]) for name, each in counts.items()}
    (first,) = wall_times(rivals["changing"])
    samples = in_turns(rivals, ROUNDS, 0, enough_ms=ENOUGH_MS)
    changing, fixed = (1e3 * statistics.median(times) / made for times in samples.values())
    return (
        f"{changing:.1f} us, against {fixed:.1f} at {most // 2}: {changing / fixed:.2f} times; "
        f"{1e3 * first / made:.1f} us over the first {made:,} calls"
    )


def fixed_size(place: str, count: int) -> str:
    net, (images, wait) = on_gpu("fashion"), placed(images_of("fashion", count), place)
    times = wall_times(lambda: (net.predict(images), wait()), 1000)
    return f"{1e3 * statistics.median(times):.1f} us"


def hybrid(name: str, threads: int) -> str:
    images = images_of(name, LONG_INPUTS[name])
    with bnn.load(f"{name}_hybrid", threads=threads, fall_back=False) as net:
        np.testing.assert_array_equal(net.predict(images), on_gpu(name).predict(images))
        ms = statistics.median(wall_times(partial(net.predict, images), 3))
    return f"{1e3 * len(images) / ms:,.0f} img/s"


def single_images(place: str, threads: int) -> str:
    net, (image, wait) = on_gpu("fashion"), placed(images_of("fashion", 1), place)
    ready = threading.Barrier(threads)

    def calls(until: float) -> int:
        ready.wait()
        made = 0
        while time.perf_counter() < until:
            net.predict(image)
            made += 1
        wait()
        return made

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(2):  # the first round makes each thread's workspace
            started = time.perf_counter()
            made = sum(pool.map(calls, [started + THREAD_SECONDS] * threads))
            seconds = time.perf_counter() - started
    return f"{made / seconds:,.0f} calls a second"


def size_rows() -> Iterator[Row]:
    for place, waits in (("NumPy", True), ("PyTorch", True), ("PyTorch", False)):
        for most in (300, 4096):
            title = f"Fashion, 1 to {most} images, {place}{'' if waits else ', only queued'}"
            yield title, partial(changing_sizes, place, most, waits)
    for place, count in (("NumPy", 1), ("NumPy", 64), ("PyTorch", 64), ("PyTorch", 4096)):
        yield f"Fashion, always {count}, {place}", partial(fixed_size, place, count)


def hybrid_rows() -> Iterator[Row]:
    for name, count in LONG_INPUTS.items():
        for threads in dict.fromkeys(max(1, available_cores() // part) for part in (1, 2, 4)):
            title = f"{name}_hybrid, {count:,} images, {threads} threads"
            yield title, partial(hybrid, name, threads)


def thread_rows() -> Iterator[Row]:
    for place, counts in (("NumPy", (1, 2, 8, 32)), ("PyTorch", (1, 8))):
        for threads in counts:
            title = f"Fashion, single images, {place}, {threads} threads"
            yield title, partial(single_images, place, threads)


SECTIONS = {"sizes": size_rows, "hybrid": hybrid_rows, "threads": thread_rows}


def main(sections: Sequence[str]) -> None:
    if set(sections) - SECTIONS.keys():
        sys.exit(__doc__)
    if problem := devices.gpu_problem():
        sys.exit(f"No usable GPU: {problem}")
    print(devices.describe_gpus()[0], end="\n\n")
    failed = False
    for title, measure in (row for section in sections for row in SECTIONS[section]()):
        try:
            print(f"{title}: {measure()}", flush=True)
        except Exception:
            print(f"{title} failed:\n{traceback.format_exc()}", flush=True)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main(sys.argv[1:] or list(SECTIONS))
