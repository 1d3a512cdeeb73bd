"""Check that every placement of a shipped model gives exactly the reference's scores.

    python scripts/check_placements.py MODEL DATA [LIMIT]
    python scripts/check_placements.py cifar10 cifar10-test.npz

It tries the CPU, and CUDA and OpenCL under every profile. It names those that this machine lacks.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from tabulate import tabulate

import bnn
from bnn import reference
from bnn.config import load_config
from bnn.data import open_data
from bnn.kernels import devices
from bnn.kernels.cores import available_cores
from bnn.profiles import BACKENDS, CPU, GPU, PROFILES

PARTS_FOR_A_CORE = 4  # so that the cores that first run placements can still take a share


def placements(model: str, kind: str) -> dict[str, Callable[[], bnn.Net]]:
    if kind == CPU:
        return {kind: partial(bnn.load, f"{model}_cpu")}
    on_device = partial(bnn.load, f"{model}_xyz", kind)
    found: dict[str, Callable[[], bnn.Net]] = {
        f"{kind} {profile}": partial(on_device, profile, kernel="popcount") for profile in PROFILES
    }
    found[f"{kind} XYZ, batch 64"] = partial(on_device, batch=64)
    if kind == GPU:
        found[f"{kind} XYZ, default kernels"] = on_device
        found["hybrid"] = partial(bnn.load, f"{model}_hybrid", fall_back=False)
    return found


def scores_on(model: str, kind: str, images: np.ndarray) -> dict[str, np.ndarray]:
    if problem := devices.gpu_problem(kind):
        if devices.describe_gpus(kind):  # it is there, but fails
            raise bnn.DeviceError(problem)
        print(f"Not checked on {kind}: {problem}", flush=True)
        return {}
    found = {}
    for name, load in placements(model, kind).items():
        with load() as net:
            found[name] = net.predict(images)
    return found


def main(model: str, source: str, limit: str | None = None) -> None:
    network = load_config(f"{model}_cpu").network
    data = open_data(source, network)
    images = data.head(int(limit or len(data)))
    parts = np.array_split(images, min(len(images), PARTS_FOR_A_CORE * available_cores()))
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # processes fill the cores
    with ProcessPoolExecutor(available_cores(), multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(scores_on, model, kind, images) for kind in BACKENDS]
        expected = np.concatenate(list(pool.map(partial(reference.scores, network), parts)))
    wrong = {
        name: np.any(scores != expected, axis=1).sum()
        for run in runs
        for name, scores in run.result().items()
    }
    print(tabulate(wrong.items(), [model, f"images of {len(images):,} that differ"]))
    sys.exit(int(any(wrong.values())))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
