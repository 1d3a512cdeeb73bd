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
from bnn.kernels.cuda.streams import LoneCall, Transfer  # noqa: E402
from bnn.kernels.cuda.tensor_specs import block_threads  # noqa: E402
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
    """Its calls are described to the driver as real ones are."""

    def __init__(self, calls):
        self.calls = list(map(LoneCall, calls))

    def follow(self, index, edge):
        return self.calls[index].follow(edge)


class Stream:
    graph, lone = Graph, LoneCall

    def __init__(self):
        self.kept = []

    def finish(self):
        self.kept.clear()

    def run(self, work, instead=None):
        for item in work:
            if isinstance(item, Transfer):
                ctypes.memmove(*item)
                continue
            for call in item.calls if isinstance(item, Graph) else [item]:
                kernel, given = call.kernel, call.parameters
                blocks = given.gridDimX, given.gridDimY, given.gridDimZ
                threads = given.blockDimX, given.blockDimY, given.blockDimZ
                assert np.prod(threads) <= block_threads(kernel.spec)
                primitives.shared_size = given.sharedMemBytes
                kernel.simulated[blocks, threads](*call.values)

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
