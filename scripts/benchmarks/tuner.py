"""Check the tuner on this machine, with timings of its own, and exit 1 if a target is missed.

1. `bnn tune` of CIFAR-10 at one batch size, with an empty cache and then again.
2. Each shipped network as tuned, beside every uniform and hybrid placement.
3. A small network as tuned, beside every assignment of its layers to the CPU and the GPU.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from networks import images as seeded_images

from bnn import layers
from bnn.cli import run_script
from bnn.config import load_config
from bnn.kernels import devices
from bnn.network import Input, Network
from bnn.profiles import CPU, Placement
from bnn.report.output import table
from bnn.scheduler.net import Net
from bnn.stopwatch import in_turns, wall_times
from bnn.tuning.candidates import candidates, hybrid, uniform
from bnn.tuning.study import SAMPLE_IMAGES, Study
from bnn.tuning.tuner import Race, tune

BATCHES = (1, 64, 1024)
PROBES = (1, 16, 128)
HOPELESS = 2.0  # times the tuned net's time
FINALISTS, ROUNDS, TURN_MS = 3, 15, 5.0

Rivals = Mapping[str, tuple[Placement, ...]]


class Check(NamedTuple):
    name: str
    detail: str
    found: float
    limit: float


def tuning_times(folder: Path) -> Iterator[Check]:
    command = [sys.executable, "-m", "bnn", "tune", "cifar10_xyz", "--batch", "64"]
    for name, limit in (("cold", 180), ("again", 15)):
        printed = None if name == "cold" else subprocess.DEVNULL
        line = [*command, "--output", str(folder / "tuned.yaml")]
        (ms,) = wall_times(partial(subprocess.run, line, stdout=printed, check=True))
        yield Check(f"tune cifar10, {name}", "seconds", ms / 1e3, limit)


def usual_placements(network: Network, gpu: str | None) -> Rivals:
    tried = candidates(gpu)
    mixed = [each for each in tried if each.placement.on_gpu]
    return {f"uniform {each.label}": uniform(network, each.placement) for each in tried} | {
        f"hybrid {each.label}": hybrid(network, each.placement) for each in mixed
    }


def every_assignment(network: Network, gpu: str) -> Rivals:
    assignments = itertools.product([Placement(CPU), Placement(gpu)], repeat=len(network.layers))
    return {letters(placements): placements for placements in assignments}


def letters(placements: tuple[Placement, ...]) -> str:
    return "".join("G" if each.on_gpu else "c" for each in placements)


def small_network() -> Network:
    rng = np.random.default_rng(0)

    def signs(*shape: int) -> np.ndarray:
        return rng.choice(np.array([-1, 1], np.int8), shape)

    stack = [
        layers.Conv(signs(64, 3, 3, 3), padding=(1, 1, 1, 1)),
        layers.MaxPool(),
        layers.Step(np.zeros(64, np.int32)),
        layers.Flatten(),
        layers.Gemm(signs(512, 8 * 8 * 64)),
        layers.Step(np.zeros(512, np.int32)),
        layers.Gemm(signs(10, 512)),
    ]
    return Network(Input((16, 16, 3)), stack)


def caller(net: Net, images: np.ndarray) -> Callable[[], object]:
    return partial(net.predict, images, net.predict(images))


def quick_ms(net: Net, images: np.ndarray, hopeless_ms: float = np.inf) -> float:
    """More images take no less time, so a few may show that a net is hopeless."""
    for count in [*(count for count in PROBES if count < len(images)), len(images)]:
        ms = statistics.median(wall_times(caller(net, images[:count]), for_ms=1.5))
        if ms > hopeless_ms:
            return np.inf
    return ms


def compare(network: Network, race: Race, rivals: Rivals) -> tuple[str, float]:
    """Screen the rivals, then time the best few in turns with the tuned net."""
    images, setup = seeded_images(network, race.batch), race.winner.setup
    with ExitStack() as stack:
        tuned = stack.enter_context(Net(network, setup.placements, setup.threads, race.batch))
        hopeless_ms, screened = HOPELESS * quick_ms(tuned, images), {}
        for name, placements in rivals.items():
            with Net(network, placements, batch=race.batch) as net:
                screened[name] = quick_ms(net, images, hopeless_ms)
        best, *others = sorted(screened, key=screened.__getitem__)[:FINALISTS]
        calls = {"tuned": caller(tuned, images)}
        for name in [best, *(name for name in others if screened[name] < np.inf)]:
            net = stack.enter_context(Net(network, rivals[name], batch=race.batch))
            calls[name] = caller(net, images)
        samples = in_turns(calls, ROUNDS, TURN_MS)
    ms = {name: statistics.median(times) for name, times in samples.items()}
    tuned_ms, best = ms.pop("tuned"), min(ms, key=ms.__getitem__)
    tuned_text = f"{race.winner.name} ({letters(setup.placements)}) {tuned_ms:.4f} ms"
    return f"{tuned_text} / {best} {ms[best]:.4f} ms", tuned_ms / ms[best]


def gaps(
    name: str, network: Network, gpu: str | None, rivals: Rivals, limit: float
) -> Iterator[Check]:
    tuning = tune(Study(network, seeded_images(network, SAMPLE_IMAGES), gpu), BATCHES)
    for what, failure in tuning.failures.items():
        yield Check(f"{name}: {what}", failure.reason[:200], 1, 0)
    for race in tuning.races:
        yield Check(f"{name}, batch {race.batch}", *compare(network, race, rivals), limit)


def all_checks(folder: Path) -> Iterator[Check]:
    yield from tuning_times(folder)
    gpu = None if devices.gpu_problem() else "gpu:0"
    for name in ("cifar10", "fashion"):
        network = load_config(f"{name}_cpu").network
        yield from gaps(name, network, gpu, usual_placements(network, gpu), 1.03)
    if gpu:
        network = small_network()
        yield from gaps("small", network, gpu, every_assignment(network, gpu), 1.05)


def main(
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the cache in this new folder.")
    ] = None,
) -> None:
    checks, started = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if cache:
            cache.mkdir(parents=True)
        os.environ["BNN_CACHE_DIR"] = str(cache or folder)
        for check in all_checks(Path(folder)):
            checks.append(check)
            seconds = time.perf_counter() - started
            print(f"[{seconds:3.0f} s] {check.name}: {check.found:.3f}", file=sys.stderr)
    rows = [
        [name, detail, f"{found:.3f}", f"{limit:g}", "ok" if found <= limit else "MISSED"]
        for name, detail, found, limit in checks
    ]
    print(table(["check", "tuned / best rival", "found", "limit", ""], rows, 2))
    raise typer.Exit(any(check.found > check.limit for check in checks))


if __name__ == "__main__":
    run_script(main, __doc__)
