"""A GPU for the tuner's tests: the CPU back end computes its results, and a formula its times."""

import ctypes
import math
from dataclasses import replace

import numpy as np

from bnn.kernels.backend import Segment
from bnn.kernels.cpu.program import CpuProgram
from bnn.kernels.cuda.hardware import Hardware
from bnn.kernels.cuda.launches import StepKernels
from bnn.kernels.steps import Copy, Dot
from bnn.profiles import Placement


class Allocation:
    def __init__(self, size):
        self.memory = np.zeros(size, np.uint8)
        self.address = self.memory.ctypes.data

    def write(self, data):
        self.memory[:] = np.frombuffer(data, np.uint8)

    def read(self, start, stop):
        return self.memory[start:stop].copy()


def modelled_ms(step, count):
    """A launch, then the work, shared among as many blocks as the profile makes."""
    if isinstance(step.operation, Copy):
        return 0.002 + count * step.source.layout.image_bytes / 45e6
    (height, width, channels), placement = step.shape, step.placement
    axes = {"X": count, "Y": height * width, "Z": math.ceil(channels / 32)}
    blocks = math.prod(axes[axis] for axis in placement.profile)
    work = count * height * width * channels
    if isinstance(step.operation, Dot):
        tensor = placement.profile == "XYZ" and placement.kernel != "popcount"
        work *= step.operation.weights[0].size * math.prod(step.operation.pool)
        work /= 2000 if tensor else 50
    return 0.002 + work / 2e7 / min(blocks, 132) * (1 if placement.profile == "XYZ" else 1.5)


class StandInGpu:
    """`broken` and `garbled` pick steps that raise, and steps that write nothing."""

    hardware = Hardware((9, 0), 132, 227 << 10)
    allocate = Allocation

    def __init__(self):
        self.requests, self.runs = [], []
        self.broken = self.garbled = lambda step: False
        self.cost = modelled_ms

    def describe(self):
        return {"name": "Stand-in"}

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8)

    def kernels(self, specs):
        self.requests.append(set(specs))
        return list(specs)

    def late_specs(self):
        """The kernels that ran without having been asked for ahead."""
        needed = set()
        for step, count in self.runs:
            if not isinstance(step.operation, Copy):
                choice = StepKernels(step, self.hardware)
                needed.add(choice.build(choice.is_wide(count))[0])
        return needed.difference(*self.requests)

    def program(self, segment):
        return Program(self, segment)


class Program:
    def __init__(self, gpu, segment):
        self.gpu, self.segment = gpu, segment
        self.on_cpu = {}
        for step in segment.steps:
            if gpu.broken(step):
                raise RuntimeError("it blew a fuse")
            if not isinstance(step.operation, Copy):
                buffers = tuple(dict.fromkeys(t.buffer for t in step.reads + step.writes))
                alone = Segment("cpu", (replace(step, placement=Placement()),), buffers)
                self.on_cpu[step] = CpuProgram(alone, 1)

    def runner(self, capacity):
        return Runner(self, capacity)

    def close(self):
        pass


class Runner:
    def __init__(self, program, capacity):
        self.gpu, self.segment, self.programs = program.gpu, program.segment, program.on_cpu
        self.runners = {step: each.runner(capacity) for step, each in program.on_cpu.items()}
        used = {t.buffer for step in self.segment.steps for t in step.reads + step.writes}
        private = used - set(self.segment.boundary)
        self.memory = {b: Allocation(capacity * b.layout.image_bytes) for b in private}

    def kernels(self, count):
        return ["stand-in"] * len(self.segment.steps)

    def run(self, addresses, count):
        places = {buffer: memory.address for buffer, memory in self.memory.items()}
        places |= dict(zip(self.segment.boundary, addresses, strict=True))
        for step in self.segment.steps:
            self.gpu.runs.append((step, count))
            if self.gpu.garbled(step):
                continue
            if step in self.runners:
                boundary = self.programs[step].segment.boundary
                self.runners[step].run(tuple(places[buffer] for buffer in boundary), count)
            else:
                size = count * step.source.layout.image_bytes
                ctypes.memmove(places[step.writes[0].buffer], places[step.source.buffer], size)

    def time(self, addresses, count, repeats):
        return [[self.gpu.cost(step, count)] * repeats for step in self.segment.steps]

    def close(self):
        pass
