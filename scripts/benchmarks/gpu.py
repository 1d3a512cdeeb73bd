"""Time `predict` on the GPU beside torch.compile fp16 under a CUDA graph.

    python scripts/benchmarks/gpu.py [shipped] [untuned] [residual] [transformers] [MODEL.onnx ...]
    python scripts/benchmarks/gpu.py --start MODEL.onnx

Several processes compile at once. They then take turns on the GPU, and each row's two sides are
timed in alternation, by the wall clock, from the same array. Needs the cuda and train extras.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import networks
import numpy as np
from tabulate import tabulate

import bnn
from bnn import reference
from bnn.kernels import devices
from bnn.kernels.cores import available_cores
from bnn.kernels.cuda.backend import BACKEND as CUDA
from bnn.kernels.cuda.hardware import FAMILIES, FAMILY_VARIABLE
from bnn.stopwatch import in_turns

ROUNDS, TURN_MS = 5, 15
LONG_INPUT = 200_000
RESIDUAL = ("bireal18", "reactnet", "densenet28")
TRANSFORMERS = ("bert_base", "deit_small")
SECTIONS = ("shipped", "untuned", "residual", "transformers")
LARGE_IMAGE = 20_000  # numbers; a file with larger images is timed at batch 256, not 4,096
INT8_TOPS = 1979  # the H100 SXM's data sheet, dense; one-bit instructions do eight times as much


@dataclass(frozen=True)
class Row:
    """`variant` is empty, or a family of kernels, popcount, hybrid, fp16 or fp32."""

    place: str
    variant: str = ""


@dataclass(frozen=True)
class Job:
    """`network` is a name or an ONNX file. With no `batch`, one is chosen to suit its images."""

    network: str
    batch: int | None
    rows: tuple[Row, ...]


def jobs(section: str) -> list[Job]:
    gpu, host, blackwell = Row("gpu"), Row("host"), Row("gpu", "blackwell")
    variants = Row("gpu", "ampere"), blackwell, Row("gpu", "popcount")
    precisions = Row("gpu", "fp32"), Row("gpu", "fp16")
    if section not in SECTIONS:
        return [Job(section, None, precisions)]
    if names := {"residual": RESIDUAL, "transformers": TRANSFORMERS}.get(section):
        return [Job(name, batch, precisions) for name in names for batch in (256, 1)]
    if section == "untuned":
        batches = (1, 64, 4096)
        return [
            Job(name, batch, (gpu, host) if batch <= 64 else (gpu, blackwell))
            for name in networks.UNTUNED
            for batch in batches
        ]
    found = []
    for name in ("cifar10", "fashion"):
        found.append(Job(name, 4096, (gpu, Row("long"), *variants)))
        found += [Job(name, 64, (host, Row("host", "hybrid"))), Job(name, 1, (host,))]
    return found


@cache
def subject(name: str) -> tuple[bnn.Network, Any]:
    """The network, and the peer's function for it."""
    import binary_transformers
    import gpu_peer
    import modern_networks
    import torch

    from bnn.onnx import import_model
    from bnn.pytorch.modules import NetworkModule

    if name in RESIDUAL + TRANSFORMERS:
        maker = modern_networks if name in RESIDUAL else binary_transformers
        with tempfile.TemporaryDirectory() as folder:
            network = import_model(maker.write_onnx(name, Path(folder, "model.onnx")))
        if name in TRANSFORMERS:
            return network, gpu_peer.transformer_forward(name)
        return network, gpu_peer.module_forward(modern_networks.build(name))
    if name in networks.SHIPPED:
        network = bnn.load_model(Path(__file__).parents[2] / "models" / name)
    elif name in networks.UNTUNED:
        network = networks.UNTUNED[name]()
    else:
        network = import_model(name)
        return network, NetworkModule(network, torch.half).cuda()
    # fp16 rounds long sums, so it is in float64 that the peer must prove to be the same network.
    few = networks.images(network, 2)
    exact = NetworkModule(network, torch.float64)(torch.from_numpy(few))
    np.testing.assert_array_equal(exact, reference.scores(network, few))
    return network, NetworkModule(network, torch.half).cuda()


def images_for(network: bnn.Network, count: int | None) -> np.ndarray:
    is_large = np.prod(network.input.shape) > LARGE_IMAGE or network.input.range
    count = count or (256 if is_large else 4096)
    few = (min(count, 509), *network.input.shape)
    if network.input.dtype == "float32":
        some = np.random.default_rng(0).standard_normal(few, np.float32)
    elif network.input.range:
        low, high = network.input.range
        some = np.random.default_rng(0).integers(low, high + 1, few, np.int32)
    else:
        some = networks.images(network, few[0])
    return some[np.arange(count) % len(some)]


@contextmanager
def family_in_force(variant: str) -> Iterator[None]:
    os.environ[FAMILY_VARIABLE] = variant if variant in FAMILIES else ""
    try:
        yield
    finally:
        del os.environ[FAMILY_VARIABLE]


def prepare(job: Job, row: Row) -> tuple[bnn.Net, Any]:
    """A warm net, checked against the reference, and the array that it is timed on."""
    import torch

    network = subject(job.network)[0]
    images = images_for(network, LONG_INPUT if row.place == "long" else job.batch)
    given = torch.from_numpy(images).cuda() if row.place == "gpu" else images
    with family_in_force(row.variant):
        if row.variant == "hybrid":
            net = bnn.load(f"{job.network}_hybrid", fall_back=False)
        else:
            kernel = "popcount" if row.variant == "popcount" else None
            precision = "fp16" if row.variant == "fp16" else None
            net = bnn.load(network, "gpu", kernel=kernel, precision=precision)
        scores = net.predict(given)
    if network.input.dtype == "uint8":
        last = (scores.cpu().numpy() if row.place == "gpu" else scores)[-2:]
        np.testing.assert_array_equal(last, reference.scores(network, images[-2:]))
    return net, given


def medians(*calls: Callable[[], object]) -> list[float]:
    """Each call's median in microseconds, over rounds that alternate between them."""
    samples = in_turns(dict(enumerate(calls)), ROUNDS, TURN_MS)
    return [1e3 * statistics.median(times) for times in samples.values()]


def measure(job: Job, row: Row, peer: Any, net: bnn.Net, given: Any) -> list[object]:
    if row.place == "gpu":
        import torch

        wait = torch.cuda.current_stream().synchronize
        ours, theirs = medians(lambda: (net.predict(given), wait()), peer.on_gpu(given))
    else:
        predict = peer.on_host()
        ours, theirs = medians(lambda: net.predict(given), lambda: predict(given))
    net.close()
    count, place = len(given), "GPU" if row.place == "gpu" else "NumPy"
    return [
        job.network,
        row.variant,
        count,
        place,
        ours,
        theirs,
        round(count / ours * 1e6),
        theirs / ours,
    ]


def _remember(barrier: Any, lock: Any) -> None:
    global all_compiled, turn
    all_compiled, turn = barrier, lock


all_compiled: Any = None
turn: Any = None


@contextmanager
def reported(job: Job) -> Iterator[None]:
    """A job that fails prints its error, and the others still run."""
    try:
        yield
    except Exception:
        print(f"{job.network} failed:\n{traceback.format_exc()}", file=sys.stderr)


def work(share: Sequence[Job]) -> list[tuple[Job, list[object]]]:
    import gpu_peer
    import torch

    ready, results = [], []
    for job in share:
        with reported(job):
            network, forward = subject(job.network)
            # cuDNN remembers its choices by thread, so this one's, made on a busy GPU, are dropped.
            with ThreadPoolExecutor(1) as apart:
                peer = apart.submit(gpu_peer.Peer, forward, images_for(network, job.batch)).result()
            ready += [(job, row, peer, *prepare(job, row)) for row in job.rows]
    all_compiled.wait()
    with turn:
        for entry in ready:
            with reported(entry[0]):
                results.append((entry[0], measure(*entry)))
            torch.cuda.empty_cache()
        return results


def layer_table(name: str, batch: int = 4096) -> str:
    """Each step's time, and its share of the tensor cores' limit for its input's type."""
    with bnn.load(f"{name}_xyz", batch=batch, fall_back=False) as net:
        timings = net.time_layers(images_for(net.network, batch))
        by_name = {layer.name: layer for layer in net.network.layers}
        rows: list[list[object]] = []
        for step in timings.steps:
            if step.kind == "repack":
                rows.append(["repack", 1e3 * step.ms, None, None])
            elif step.kind == "compute":
                head = by_name[step.layers[0]]
                tops = batch * net.network.operations(head) / step.ms / 1e9
                on_bits = net.network.values[head.inputs[0]].kind == "bits"
                label = f"{head.name} " + "+".join(by_name[each].type for each in step.layers)
                rows.append(
                    [label, 1e3 * step.ms, tops, tops / (INT8_TOPS * (8 if on_bits else 1))]
                )
    headers = [f"{name}, batch {batch}", "us", "TOPS", "of the limit"]
    return tabulate(rows, headers, "github", floatfmt=("", ".1f", ",.0f", ".0%"))


def empty_graph_microseconds(kernels: int = 5) -> float:
    from bnn.kernels.cuda.streams import KernelCall
    from bnn.kernels.cuda.tensor_specs import CopyKernel
    from bnn.kernels.gpu.choice import Grid
    from bnn.kernels.gpu.specs import Arguments

    gpu = CUDA.open(0)
    nothing = KernelCall(gpu.kernels([CopyKernel()])[0], Grid((1, 1, 1), (32, 1, 1)), Arguments())
    stream = gpu.stream()
    graph = stream.graph([nothing] * kernels)
    return medians(lambda: stream.run([graph]))[0]


def cold_start(path: str) -> str:
    """The seconds to import a file and to make a first call, with an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["BNN_CACHE_DIR"]:
        started = time.perf_counter()
        from bnn.onnx import import_model

        network, imported = import_model(path), time.perf_counter()
        images, ready = images_for(network, None), time.perf_counter()
        with bnn.load(network, "gpu", fall_back=False) as net:
            net.predict(images)
            called = time.perf_counter() - ready
    return f"Import {imported - started:.1f} s, and a first call of {len(images)}: {called:.1f} s"


def main(sections: Sequence[str]) -> None:
    if sections[0] == "--start" and len(sections) == 2:
        return print(cold_start(sections[1]))
    if not all(each in SECTIONS or Path(each).is_file() for each in sections):
        sys.exit(__doc__)
    if problem := devices.gpu_problem():
        sys.exit(f"No usable GPU: {problem}")
    wanted = [job for section in sections for job in jobs(section)]
    processes, context = min(len(wanted), available_cores()), multiprocessing.get_context("spawn")
    gates = (context.Barrier(processes), context.Lock())
    with ProcessPoolExecutor(processes, context, _remember, gates) as pool:
        shares = list(pool.map(work, (wanted[at::processes] for at in range(processes))))
    results = sorted((row for share in shares for row in share), key=lambda r: wanted.index(r[0]))
    print(devices.describe_gpus()[0], end="\n\n")
    headers = ["Network", "Variant", "Images", "Data", "bnn us", "Peer us", "img/s", "Ratio"]
    formats = (*[",.1f"] * 7, ".2f")
    print(tabulate([row for _, row in results], headers, "github", floatfmt=formats, intfmt=","))
    if "shipped" in sections:
        print(f"\nA graph of five empty kernels takes {empty_graph_microseconds():.1f} us.")
        for name in ("cifar10", "fashion"):
            print("\n" + layer_table(name))
    if missing := sum(len(job.rows) for job in wanted) - len(results):
        sys.exit(f"{missing} of the rows failed; their errors are above.")


if __name__ == "__main__":
    main(sys.argv[1:] or SECTIONS)
