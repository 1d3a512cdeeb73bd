"""The CPU as a device."""

from collections.abc import Collection, Sequence

import numpy as np

from bnn import operations as ops
from bnn.kernels.cores import available_cores
from bnn.kernels.cpu.records import aligned_zeros
from bnn.kernels.cpu.targets import chosen_target, processor_name
from bnn.kernels.device import Backend, Device, HostMemory, Program, Segment
from bnn.kernels.flipping import Flips
from bnn.kernels.launch import Launch


class Cpu(Backend):
    """There is one, so it is its own back end."""

    operations = (
        *(ops.Dot, ops.MatMul, ops.Pool, ops.Map, ops.Softmax, ops.LayerNorm),
        *(ops.Gather, ops.Lookup, ops.Interpolate, ops.ChannelPool),
    )
    floats = {"fp32": "float32", "fp16": "float32"}  # noqa: RUF012
    usual_images, usual_bytes = 1 << 8, 256 << 20
    kernel_choices = ("auto",)
    shares_host_memory = True

    def count(self) -> int:
        return 1

    def open(self, ordinal: int) -> Device:
        return self

    def describe(self) -> dict[str, object]:
        return {"name": processor_name(), "cores": available_cores(), "isa": chosen_target().name}

    def allocate(self, size: int) -> HostMemory:
        return HostMemory(aligned_zeros(size))

    allocate_on_host = allocate

    def notices(self, launches: Sequence[Launch]) -> list[str]:
        return []

    def program(self, segment: Segment, threads: int | None) -> Program:
        from bnn.kernels.cpu.program import CpuProgram  # LLVM takes a while to import

        return CpuProgram(segment, threads)

    def precompile(self, launches: Sequence[Launch], counts: Collection[int]) -> None:
        """Launches' kernels gain nothing by compiling together. The threads have one too."""
        from bnn.kernels.cpu.threads import thread_pool

        thread_pool()

    def flip(self, flips: Flips) -> None:
        from bnn.kernels.cpu.loader import kernel_address
        from bnn.kernels.cpu.threads import KernelFunction

        record = np.array(flips, np.int64)
        KernelFunction(kernel_address("flips.flip", chosen_target()))(record.ctypes.data, None)


BACKEND = Cpu()
