"""The devices at hand. CUDA is not touched until a GPU is asked for."""

import os
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from bnn.errors import DeviceError
from bnn.files import install_command
from bnn.kernels.alignment import aligned_zeros
from bnn.kernels.device import Program, Segment
from bnn.profiles import CPU, gpu_ordinal

if TYPE_CHECKING:
    from bnn.kernels.cuda.device import Gpu


@cache
def open_gpu(device: str) -> "Gpu":
    """The GPU named 'gpu:K', or a DeviceError that gives the real cause."""
    from bnn.kernels.cuda.probe import suitable_extra

    extra = suitable_extra()
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise DeviceError("NUMBA_ENABLE_CUDASIM is set, and a simulator is no GPU; unset it")
    if not find_spec("numba_cuda"):
        raise DeviceError(
            f"the {extra} extra is not installed; to add it, run: {install_command(extra)}"
        )
    try:
        from bnn.kernels.cuda import device as cuda_device
    except Exception as error:  # one built for another NumPy, say, raises more than ImportError
        raise DeviceError(f"a CUDA library fails to import: {error}") from error
    count = cuda_device.device_count()
    if gpu_ordinal(device) >= count:
        present = ", ".join(f"gpu:{ordinal}" for ordinal in range(count)) or "none"
        raise DeviceError(f"there is no {device}; this machine has {present}")
    return cuda_device.open_device(gpu_ordinal(device))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_gpu.cache_clear)  # a child can't use its parent's


def gpu_problem() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        open_gpu("gpu:0")
    except DeviceError as error:
        return str(error)
    return None


def describe_gpus() -> list[dict[str, object]]:
    """The name, capability, memory and driver of each usable GPU."""
    if gpu_problem():
        return []
    from bnn.kernels.cuda.device import device_count

    return [open_gpu(f"gpu:{ordinal}").describe() for ordinal in range(device_count())]


def host_zeros(size: int, user: str) -> np.ndarray:
    """Host memory for the device `user` to work on. A GPU reaches only pinned memory."""
    return aligned_zeros(size) if user == CPU else open_gpu(user).allocate_pinned(size)


def make_program(segment: Segment, threads: int | None) -> Program:
    if segment.device != CPU:
        return open_gpu(segment.device).program(segment)
    from bnn.kernels.cpu.program import CpuProgram

    return CpuProgram(segment, threads)
