"""A stand-in for `Gpu` that keeps its memory on the host, and calls into the simulator."""

import ctypes
import sys
from functools import cache

import numpy as np
from numba import cuda

from simulator import primitives

sys.modules["bnn.kernels.cuda.ptx"] = primitives

from bnn.kernels.cuda.compiler import kernel_function  # noqa: E402
from bnn.kernels.cuda.device import Gpu  # noqa: E402
from bnn.kernels.cuda.program import GpuProgram  # noqa: E402
from bnn.kernels.cuda.streams import Transfer  # noqa: E402
from bnn.kernels.cuda.tensor_specs import block_threads, shared_bytes  # noqa: E402
from bnn.kernels.device import HostMemory  # noqa: E402
from bnn.kernels.gpu.specs import Arguments  # noqa: E402


class Kernel:
    resident_blocks = 2

    def __init__(self, spec):
        self.spec, function = spec, kernel_function(spec)

        def entry(*arguments):
            with np.errstate(all="ignore"):
                function(Arguments(*arguments))

        self.simulated = cuda.jit(entry)


class Graph:
    def __init__(self, calls):
        self.calls = list(calls)

    def update(self, index, grid, arguments):
        self.calls[index] = self.calls[index]._replace(grid=grid, arguments=arguments)


class Stream:
    graph = Graph

    def __init__(self):
        self.kept = []

    def lone(self, call):
        return Graph([call])

    def finish(self):
        self.kept.clear()

    def run(self, work, instead=None):
        for item in work:
            if isinstance(item, Transfer):
                ctypes.memmove(*item)
                continue
            for kernel, grid, arguments in item.calls:
                assert np.prod(grid.threads) <= block_threads(kernel.spec)
                primitives.shared_size = shared_bytes(kernel.spec)
                kernel.simulated[grid.blocks, grid.threads](*arguments)

    queue = run_briefly = run


class SimulatedGpu:
    stream, shares_host_memory = Stream, False
    allocate = allocate_on_host = staticmethod(lambda size: HostMemory(primitives.new_memory(size)))

    hardware, notices, flip, _flip_kernel = Gpu.hardware, Gpu.notices, Gpu.flip, Gpu._flip_kernel
    service_stream = Stream()

    def __init__(self, card):
        self.card = card
        self._kernel = cache(Kernel)

    def synchronize(self):
        pass

    def kernels(self, specs):
        return [self._kernel(spec) for spec in specs]

    def program(self, segment, threads):
        return GpuProgram(self, segment)
