"""A pytest plugin that runs the GPU kernels' tests in Numba's CUDA simulator.

NUMBA_ENABLE_CUDASIM=1 PYTHONPATH=tests pytest -p simulator tests/test_gpu_kernels.py
"""

import sys
from functools import cache

from bnn.kernels import devices
from bnn.kernels.cuda.hardware import Hardware


def pytest_configure():
    from simulator.gpu import SimulatedGpu

    sys.setswitchinterval(1e-4)  # the simulator polls its threads
    cuda = devices.backend("gpu")
    cuda.open = cache(lambda ordinal: SimulatedGpu(Hardware((9, 0), 132, 227 << 10)))
    cuda.count = lambda: 2
