"""From a spec to machine code. This needs no GPU."""

import ctypes
import gc
import pickle
import re
import sys
from importlib.metadata import distributions

from bnn.kernels.cuda import ptx
from bnn.kernels.cuda.attention import attention_kernel
from bnn.kernels.cuda.attention_specs import AttentionKernel
from bnn.kernels.cuda.copying import copy_kernel
from bnn.kernels.cuda.flips import flip_kernel
from bnn.kernels.cuda.probe import OLDEST_CUDA_13_CARD
from bnn.kernels.cuda.tensor import tensor_kernel
from bnn.kernels.cuda.tensor_specs import (
    CopyKernel,
    FlipKernel,
    Spec,
    TensorKernel,
    block_threads,
    entry_name,
)
from bnn.kernels.gpu.primitives import DeviceFunction, linked
from bnn.kernels.gpu.profiled import kernel_body
from bnn.kernels.gpu.specs import ADDRESS_COUNT, Arguments, NormKernel

Capability = tuple[int, int]
# The compiler declares the newest PTX that it knows, which an older assembler refuses, and PyTorch
# pins an older one. So code declares the first version that has its target and our instructions.
_FIRST_PTX_VERSIONS = {
    (9, 0): "8.4",  # wgmma of unsigned by signed bytes
    (10, 0): "8.6",
    (10, 3): "8.8",
    (11, 0): "9.0",
    (12, 0): "8.7",
    (12, 1): "8.8",
}


def kernel_function(spec: Spec) -> DeviceFunction:
    return linked(_body(spec), ptx)


def _body(spec: Spec) -> DeviceFunction:
    match spec:
        case TensorKernel():
            return tensor_kernel(spec)
        case AttentionKernel():
            return attention_kernel(spec)
        case CopyKernel():
            return copy_kernel()
        case FlipKernel():
            return flip_kernel()
    return kernel_body(spec)


def target_name(capability: Capability) -> str:
    """Only code for exactly Hopper, sm_90a, may use wgmma."""
    return f"sm_{capability[0]}{capability[1]}{'a' * (capability == (9, 0))}"


def _launch_bounds(spec: Spec) -> int | tuple[int, int]:
    """The threads of a block, and perhaps how many blocks must fit a multiprocessor.

    Left alone, the assembler spends so many registers on early loads that too few warps fit.
    """
    threads = block_threads(spec)
    if isinstance(spec, TensorKernel) and spec.tiling.blocks:
        return threads, spec.tiling.blocks
    if isinstance(spec, NormKernel) and spec.octets > 1:
        return threads, 3 if spec.octets <= 4 else 2
    if isinstance(spec, AttentionKernel) and spec.engine == "mma":
        return threads, 3 if spec.width <= 64 else 2
    return threads


def to_ptx(spec: Spec, capability: Capability) -> str:
    from numba import cuda
    from numba.cuda import types

    counts = len(Arguments._fields) - ADDRESS_COUNT
    signature = (
        types.NamedTuple([types.int64] * ADDRESS_COUNT + [types.int32] * counts, Arguments),
    )
    text: str = cuda.compile_ptx(
        kernel_function(spec),
        signature,
        cc=capability,
        device=False,
        abi="numba",
        launch_bounds=_launch_bounds(spec),
    )[0]
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    text = text.replace(mangled, entry_name(spec))
    text = re.sub(r"\.target \w+", f".target {target_name(capability)}", text)
    if version := _FIRST_PTX_VERSIONS.get(max(capability, (9, 0))):
        text = re.sub(r"\.version [\d.]+", f".version {version}", text)
    return ptx.retargeted(text, capability)


def to_cubin(spec: Spec, capability: Capability) -> bytes:
    return assemble(to_ptx(spec, capability), capability)


def assemble(text: str, capability: Capability) -> bytes:
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch=target_name(capability))
    return bytes(Linker(ObjectCode.from_ptx(text.encode()), options=options).link("cubin").code)


def _load_cuda_12() -> None:
    """Where both are installed, CUDA 13's libraries win unless 12's are loaded already."""
    for name in ("nvidia-cuda-nvrtc-cu12", "nvidia-nvjitlink-cu12"):
        for file in (file for each in distributions(name=name) for file in each.files or ()):
            if file.name in ("libnvrtc.so.12", "libnvJitLink.so.12"):
                ctypes.CDLL(str(file.locate()))


if __name__ == "__main__":
    # A helper process of `binaries`, which is its only caller.
    gc.set_threshold(100_000)  # the compiler makes many small objects, and few cycles
    jobs = pickle.load(sys.stdin.buffer)
    if jobs[0][1] < OLDEST_CUDA_13_CARD:
        _load_cuda_12()
    pickle.dump([to_cubin(*job) for job in jobs], sys.stdout.buffer)
