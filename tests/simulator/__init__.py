"""A pytest plugin that runs the GPU kernels' tests in Numba's CUDA simulator.

NUMBA_ENABLE_CUDASIM=1 PYTHONPATH=tests pytest -p simulator tests/test_gpu_kernels.py
"""

import sys
from functools import cache

from bnn.kernels.cuda.hardware import Hardware
from bnn.scheduler import devices


def pytest_configure():
    from simulator.gpu import SimulatedGpu

    sys.setswitchinterval(1e-4)  # the simulator polls its threads
    devices.open_gpu = cache(lambda device: SimulatedGpu(Hardware((9, 0), 132, 227 << 10)))
