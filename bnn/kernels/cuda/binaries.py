"""Machine code for specs: from the disk cache, or compiled. A warm cache never imports Numba."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from bnn.errors import RunError
from bnn.kernels.cache import KernelCache
from bnn.kernels.cores import available_cores
from bnn.kernels.cuda.probe import OLDEST_CUDA_13_CARD
from bnn.kernels.cuda.tensor_specs import Spec

Job = tuple[Spec, tuple[int, int]]
_WORTH_PROCESSES = 4  # each takes about as long to start as a kernel does to compile


def cubins(specs: Sequence[Spec], capability: tuple[int, int]) -> list[bytes]:
    keys = {spec: repr((spec, capability)) for spec in specs}
    found = {spec: _cache().get(key) for spec, key in keys.items()}
    missing = [spec for spec, code in found.items() if code is None]
    missing.sort(key=lambda spec: type(spec).__name__)  # so that processes get like shares
    for spec, code in zip(missing, _compile([(spec, capability) for spec in missing]), strict=True):
        _cache().put(keys[spec], code)
        found[spec] = code
    return [found[spec] or b"" for spec in specs]


@cache
def _cache() -> KernelCache:
    return KernelCache(Path(__file__).parent, on_gpu=True)


def _compile(jobs: list[Job]) -> list[bytes]:
    """Numba compiles under one lock, so only processes can share the work."""
    if not jobs:
        return []
    processes = min(len(jobs), available_cores())
    if processes < _WORTH_PROCESSES and jobs[0][1] >= OLDEST_CUDA_13_CARD:
        from bnn.kernels.cuda.compiler import to_cubin

        return [to_cubin(*job) for job in jobs]
    with ThreadPoolExecutor(processes) as pool:
        shares = list(pool.map(_compile_apart, (jobs[at::processes] for at in range(processes))))
    return [shares[index % processes][index // processes] for index in range(len(jobs))]


def _compile_apart(jobs: list[Job]) -> list[bytes]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "bnn.kernels.cuda.compiler"],
        input=pickle.dumps(jobs),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        check=False,
    )
    if done.returncode:
        raise RunError(f"a GPU kernel failed to compile: {done.stderr.decode(errors='replace')}")
    codes: list[bytes] = pickle.loads(done.stdout)
    return codes
