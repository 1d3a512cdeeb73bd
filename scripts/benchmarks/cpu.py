"""Time the CPU back end through `predict`, beside OpenVINO and onnxruntime.

    python scripts/benchmarks/cpu.py [--only shipped avx2 threads neighbour untuned modern start]
    python scripts/benchmarks/cpu.py --scaling
    python scripts/benchmarks/cpu.py MODEL.onnx...

The sides take turns in short rounds, and each figure is the median of its calls. Every peer must
give our scores. The peers need `pip install openvino onnxruntime onnx`, and `modern` needs torch.
`--scaling` needs none of them: it times our own kernels on more and more threads.
Given ONNX or QONNX files, it times each on one thread, and takes each side's best call.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import networks
import numpy as np
from tabulate import tabulate

import bnn
from bnn.data import open_data
from bnn.kernels import devices
from bnn.kernels.cores import available_cores
from bnn.kernels.cpu.targets import ISA_VARIABLE
from bnn.network import Network
from bnn.stopwatch import in_turns, wall_times

Call = Callable[[], np.ndarray]
Row = dict[str, Any]
_ROUNDS, _TURN_MS = 7, 40
_REST_MS = 10  # lets the last side's idle threads stop spinning
_IMAGE_SETS = 16  # our speed depends a little on the images, so successive calls get different ones


def seconds(calls: dict[str, Call]) -> dict[str, float]:
    samples = in_turns(calls, _ROUNDS, _TURN_MS, _REST_MS)
    return {name: statistics.median(times) / 1e3 for name, times in samples.items()}


def ours(
    network: Network, images: np.ndarray, batch: int, threads: int = 1, **options: Any
) -> Call:
    return batch_by_batch(bnn.load(network, "cpu", threads=threads, **options), images, batch)


def batch_by_batch(net: bnn.Net, images: np.ndarray, batch: int) -> Call:
    """Each call takes the next batch of the images, starting with the first."""
    batches = itertools.cycle(np.split(images, len(images) // batch)[:_IMAGE_SETS])
    return lambda: net.predict(next(batches))


def shipped(name: str, cifar10: Path | None) -> tuple[Network, np.ndarray]:
    """A trained network, with real images where there are any to hand."""
    network = bnn.load(f"{name}_cpu").network
    source = "fashion-mnist" if name == "fashion" else cifar10
    if source is None:
        return network, networks.images(network, 256)
    return network, open_data(source, network, prefer_sample=True).head(256)


def against(peers: dict[str, Call], calls: dict[str, Call], batch: int, exact: bool = True) -> Row:
    """Our rates, the fastest peer's, and how many times faster we are."""
    scores = [call().reshape(batch, -1) for call in (calls | peers).values()]
    for name, theirs in zip(calls | peers, scores, strict=True):
        # A float sum's rounding can flip a bit, which moves all later values a little.
        agree = (scores[0] == theirs).all() if exact else _correlation(scores[0], theirs) > 0.9
        if not agree:
            sys.exit(f"{name} gives other scores than bnn")
    times = seconds(calls | peers)
    best = min(peers, key=times.__getitem__)
    row: Row = {"batch": batch, "fastest peer": best, "peer img/s": round(batch / times[best])}
    for name in calls:
        row |= {f"{name} img/s": round(batch / times[name]), f"{name} x": times[best] / times[name]}
    return row


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a.ravel(), b.ravel())[0, 1])


def shipped_rows(cifar10: Path | None) -> Iterator[Row]:
    from cpu_peers import on_binary_convolution

    for name in networks.SHIPPED:
        network, images = shipped(name, cifar10)
        for batch in (1, 64):
            peer = {"OpenVINO binary": on_binary_convolution(network, images[:batch], 1)}
            yield {"network": name} | against(peer, {"bnn": ours(network, images, batch)}, batch)


def thread_counts(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def gains(rates: dict[int, float]) -> Row:
    """From images a second on each number of threads."""
    more = {f"{count} threads x": rate / rates[1] for count, rate in rates.items() if count > 1}
    return {"1 thread img/s": round(rates[1])} | more


def thread_rows(
    name: str, network: Network, images: np.ndarray, most: int, batches: Sequence[int]
) -> Iterator[Row]:
    counts = thread_counts(most)
    nets = {str(count): bnn.load(network, "cpu", threads=count) for count in counts}
    for batch in batches:
        times = seconds({count: batch_by_batch(net, images, batch) for count, net in nets.items()})
        yield {"network": name, "batch": batch} | gains({n: batch / times[str(n)] for n in counts})


def two_thread_rows(cifar10: Path | None) -> Iterator[Row]:
    for name in networks.SHIPPED:
        yield from thread_rows(name, *shipped(name, cifar10), 2, (1, 64))


def unshared_row(network: Network, images: np.ndarray, most: int) -> Row:
    """The machine's own limit: threads that share nothing, each with a net of its own."""
    counts = thread_counts(most)
    nets = [bnn.load(network, "cpu", threads=1) for _ in range(most)]
    with ThreadPoolExecutor(most) as pool:

        def side_by_side(count: int) -> np.ndarray:
            return np.stack([*pool.map(lambda net: net.predict(images), nets[:count])])

        times = seconds({str(count): partial(side_by_side, count) for count in counts})
    rates = {count: count * len(images) / times[str(count)] for count in counts}
    return {"unshared, batch": len(images)} | gains(rates)


def show_scaling(cifar10: Path | None, cores: int) -> None:
    for name in networks.SHIPPED:
        show(thread_rows(name, *shipped(name, cifar10), cores, (1, 64, 256)))
    network = networks.image224()
    show(thread_rows("image224", network, networks.images(network, 64), cores, (1, 64)))
    network, images = shipped("cifar10", cifar10)
    show(iter([unshared_row(network, images[:32], cores)]))


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def neighbour_rows(cifar10: Path | None) -> Iterator[Row]:
    """Latencies with a thread for each core, while another process wants one of those cores."""
    from cpu_peers import on_binary_convolution

    cores = available_cores()
    for name, batch in (("fashion", 64), ("cifar10", 1), ("cifar10", 8)):
        network, images = shipped(name, cifar10)
        calls = {
            "bnn, 1 thread": ours(network, images, batch),
            f"bnn, {cores} threads": ours(network, images, batch, cores),
            f"OpenVINO, {cores} threads": on_binary_convolution(network, images[:batch], cores),
        }
        for call in calls.values():
            call()  # a first call may compile, which would count as the worst latency
        with busy_neighbour():
            samples = in_turns(calls, 3, 1000, _REST_MS)
        for side, times in samples.items():
            row: Row = {"network": name, "batch": batch, "side": side, "calls": len(times)}
            row |= {f"p{rank} ms": np.percentile(times, rank) for rank in (50, 99, 99.9)}
            yield row | {"% of calls 1 ms late": 100 * np.mean(times > row["p50 ms"] + 1)}


def untuned_rows() -> Iterator[Row]:
    import cpu_peers

    from bnn.onnx import export_model

    for name, build in networks.UNTUNED.items():
        network = build()
        model, images = export_model(network).SerializeToString(), networks.images(network, 64)
        for batch in (1, 16 if name == "image224" else 64):
            peers = {
                "OpenVINO binary": cpu_peers.on_binary_convolution(network, images[:batch], 1),
                "OpenVINO fp32": cpu_peers.on_openvino(model, images[:batch], 1),
                "onnxruntime": cpu_peers.on_onnxruntime(model, images[:batch], 1),
            }
            calls = {
                "fused": ours(network, images, batch),
                "unfused": ours(network, images, batch, fuse=False),
            }
            yield {"network": name} | against(peers, calls, batch)


def modern_rows() -> Iterator[Row]:
    import cpu_peers
    import modern_networks

    from bnn.onnx import import_model

    images = modern_networks.images(8).numpy()
    for name in modern_networks.NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            path = modern_networks.write_onnx(name, Path(folder, "model.onnx"))
            network, model = import_model(path), path.read_bytes()
        for batch, threads in ((1, 1), (8, 1), (1, 2)):
            peers = {
                "OpenVINO fp32": cpu_peers.on_openvino(model, images[:batch], threads),
                "onnxruntime": cpu_peers.on_onnxruntime(model, images[:batch], threads),
            }
            calls = {"bnn": ours(network, images, batch, threads)}
            row = {"network": name, "threads": threads} | against(peers, calls, batch, exact=False)
            if cpu_peers.has_bfloat16():
                # OpenVINO's default on such processors. Its scores stray too far to be checked.
                calls["bf16"] = cpu_peers.on_openvino(model, images[:batch], threads, "bf16")
                times = seconds(calls)
                row["x OpenVINO bf16"] = times["bf16"] / times["bnn"]
            yield row


def file_row(network: Network, model: bytes, batch: int) -> Row:
    """A float sum's rounding can flip a bit, so this shows how well the scores agree."""
    import cpu_peers

    shape = (batch, *network.input.shape)
    images: np.ndarray = np.random.default_rng(0).random(shape, np.float32)
    if network.input.dtype == "uint8":
        images = (256 * images).astype(np.uint8)
    if network.input.range:
        low, high = network.input.range
        images = np.random.default_rng(0).integers(low, high + 1, shape)
    net = bnn.load(network, "cpu", threads=1)
    peers = {
        "OpenVINO": cpu_peers.on_openvino(model, images, 1),
        "onnxruntime": cpu_peers.on_onnxruntime(model, images, 1),
    }
    scores = net.predict(images)
    first = scores[network.output_names[0]] if isinstance(scores, dict) else scores
    samples = in_turns({"bnn": partial(net.predict, images)} | peers, _ROUNDS, _TURN_MS)
    ms = {name: min(times) for name, times in samples.items()}
    return {
        "batch": batch,
        **{f"{name} us": round(1e3 * best) for name, best in ms.items()},
        "x OpenVINO": ms["OpenVINO"] / ms["bnn"],
        "x the faster": min(ms[name] for name in peers) / ms["bnn"],
        "correlation": min(_correlation(first, peer()) for peer in peers.values()),
    }


def file_rows(paths: Sequence[Path]) -> Iterator[Row]:
    from standard_onnx import standard

    from bnn.onnx import import_model
    from bnn.onnx.files import read_model

    for path in paths:
        yield {"file": str(path)} | file_row(import_model(path), *standard(read_model(path)))


def start_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "bnn", "run", "fashion_cpu", "--limit", "1000"]
        environment = os.environ | {"BNN_CACHE_DIR": cache}
        run = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
        times = [ms / 1e3 for ms in wall_times(run, 6)]
    warm = statistics.median(times[1:])
    yield {"command": "bnn run fashion_cpu", "first, s": times[0], "after, s": warm}


def show(rows: Iterator[Row]) -> None:
    print(
        tabulate(list(rows), "keys", "github", floatfmt=".2f", intfmt=","), end="\n\n", flush=True
    )


def held_to_avx2(cifar10: Path | None) -> None:
    """OpenVINO reads its limit once, so this takes a process of its own."""
    limits = {ISA_VARIABLE: "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, __file__, "--only", "shipped"]
    command += ["--cifar10", str(cifar10)] if cifar10 else []
    subprocess.run(command, env=os.environ | limits, check=True)


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "shipped": lambda: show(shipped_rows(options.cifar10)),
        "threads": lambda: show(two_thread_rows(options.cifar10)),
        "neighbour": lambda: show(neighbour_rows(options.cifar10)),
        "untuned": lambda: show(untuned_rows()),
        "modern": lambda: show(modern_rows()),
        "start": lambda: show(start_rows()),
        "avx2": lambda: held_to_avx2(options.cifar10),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="ONNX files with one input each")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--cifar10", type=Path, help="CIFAR-10 images; seeded ones otherwise")
    options = parser.parse_args()

    cpu = devices.open_device("cpu").describe()
    print(f"{cpu['name']}, {cpu['cores']} cores, {cpu['isa']}\n", flush=True)
    if options.files:
        show(file_rows(options.files))
        return
    if options.scaling:
        show_scaling(options.cifar10, available_cores())
        return
    for part in options.only:
        parts[part]()


if __name__ == "__main__":
    main()
