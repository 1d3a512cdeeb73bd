"""A GPU for the tuner's tests: the CPU back end computes its results, and a formula its times."""

import ctypes
import math
from dataclasses import replace

import numpy as np

from bnn.kernels.cpu.backend import BACKEND as CPU
from bnn.kernels.cpu.program import CpuProgram
from bnn.kernels.cuda.device import Gpu
from bnn.kernels.cuda.hardware import Hardware
from bnn.kernels.cuda.selection import KernelChoice
from bnn.kernels.device import HostMemory, Segment
from bnn.kernels.launch import Launch, Tensor
from bnn.kernels.layout import Layout
from bnn.operations import Copy, Dot, Map
from bnn.profiles import Placement


def zeros(size):
    return HostMemory(np.zeros(size, np.uint8))


def modelled_ms(launch, count):
    """A launch, then the work, shared among as many blocks as the profile makes."""
    if isinstance(launch.operation, Copy):
        return 0.002 + count * launch.source.layout.image_bytes / 45e6
    (height, width, channels), placement = launch.shape, launch.placement
    axes = {"X": count, "Y": height * width, "Z": math.ceil(channels / 32)}
    blocks = math.prod(axes[axis] for axis in placement.profile)
    work = count * height * width * channels
    if isinstance(launch.operation, Dot):
        tensor = placement.profile == "XYZ" and placement.kernel != "popcount"
        work *= launch.operation.weights[0].size * math.prod(launch.operation.pool)
        work /= 2000 if tensor else 50
    return 0.002 + work / 2e7 / min(blocks, 132) * (1 if placement.profile == "XYZ" else 1.5)


def as_cpu_launches(launch):
    """The CPU has no stages ahead of a pool, and none in a Map that writes a halo."""
    launch = replace(launch, placement=Placement())
    between = Tensor.new("cpu", Layout.dense(launch.source.layout.shape, "float32"))
    if stages := launch.source_stages:
        first = Launch(Map(), Placement(), (launch.source,), between, stages=stages)
        return first, replace(launch.reading(between), source_stages=())
    if launch.operation == Map() and launch.stages and (value := launch.value):
        whole = value.buffer.layout
        if whole.stored_shape != whole.shape:
            return replace(launch, value=between), Launch(Map(), Placement(), (between,), value)
    return (launch,)


class StandInGpu:
    """`broken` and `garbled` pick launches that raise, and launches that write nothing."""

    hardware = Hardware((9, 0), 132, 227 << 10)
    shares_host_memory = False
    allocate = allocate_on_host = staticmethod(zeros)
    kernel_choices, notices, precompile = Gpu.kernel_choices, Gpu.notices, Gpu.precompile

    def __init__(self):
        self.requests, self.runs = [], []
        self.broken = self.garbled = lambda launch: False
        self.cost = modelled_ms

    def flip(self, flips):
        CPU.flip(flips)

    def describe(self):
        return {"name": "Stand-in"}

    def kernels(self, specs):
        self.requests.append(set(specs))
        return list(specs)

    def late_specs(self):
        """The kernels that ran without having been asked for ahead."""
        needed = set()
        for launch, count in self.runs:
            if not isinstance(launch.operation, Copy):
                choice = KernelChoice(launch, self.hardware)
                needed.add(choice.build(choice.is_wide(count))[0])
        return needed.difference(*self.requests)

    def program(self, segment, threads):
        return Program(self, segment)


class Program:
    def __init__(self, gpu, segment):
        self.gpu, self.segment = gpu, segment
        self.on_cpu = {}
        for launch in segment.launches:
            if gpu.broken(launch):
                raise RuntimeError("it blew a fuse")
            if not isinstance(launch.operation, Copy):
                buffers = tuple(launch.buffers)
                alone = Segment("cpu", as_cpu_launches(launch), buffers)
                self.on_cpu[launch] = CpuProgram(alone, 1)

    def runner(self, capacity):
        return Runner(self, capacity)

    def close(self):
        pass


class Runner:
    def __init__(self, program, capacity):
        self.gpu, self.segment, self.programs = program.gpu, program.segment, program.on_cpu
        self.runners = {launch: each.runner(capacity) for launch, each in program.on_cpu.items()}
        used = {buffer for launch in self.segment.launches for buffer in launch.buffers}
        private = used - set(self.segment.boundary)
        self.memory = {b: zeros(capacity * b.layout.image_bytes) for b in private}

    def kernels(self, count):
        return ["stand-in"] * len(self.segment.launches)

    def run(self, addresses, count, stream=None):
        places = {buffer: memory.address for buffer, memory in self.memory.items()}
        places |= dict(zip(self.segment.boundary, addresses, strict=True))
        for launch in self.segment.launches:
            self.gpu.runs.append((launch, count))
            if self.gpu.garbled(launch):
                continue
            if launch in self.runners:
                boundary = self.programs[launch].segment.boundary
                self.runners[launch].run(tuple(places[buffer] for buffer in boundary), count)
            else:
                size = count * launch.source.layout.image_bytes
                ctypes.memmove(places[launch.writes[0].buffer], places[launch.source.buffer], size)

    def time(self, addresses, count, repeats):
        return [[self.gpu.cost(launch, count)] * repeats for launch in self.segment.launches]

    def close(self):
        pass
