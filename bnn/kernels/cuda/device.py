"""One GPU."""

import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from bnn.errors import DeviceError, RunError
from bnn.kernels.cuda.binaries import cubins
from bnn.kernels.cuda.driver import Context, checked, cu
from bnn.kernels.cuda.hardware import Hardware
from bnn.kernels.cuda.memory import Allocation, pinned_zeros
from bnn.kernels.cuda.merging import Mergers
from bnn.kernels.cuda.probe import OLDEST_CUDA_13_CARD
from bnn.kernels.cuda.program import GpuProgram
from bnn.kernels.cuda.selection import KernelChoice, tensor_core_notices
from bnn.kernels.cuda.streams import Kernel, KernelCall, LoneCall, Stream
from bnn.kernels.cuda.tensor_specs import CopyKernel, FlipKernel, Spec
from bnn.kernels.device import HostMemory, Program, Segment
from bnn.kernels.flipping import Flips
from bnn.kernels.gpu.choice import Grid
from bnn.kernels.gpu.specs import BLOCK_THREADS, Arguments
from bnn.kernels.launch import Launch
from bnn.operations import Copy
from bnn.packing import ceil_div

_FIRST_OVERLAPPING_DRIVER = 12030


class Gpu:
    shares_host_memory = False

    def __init__(self, ordinal: int) -> None:
        self.name = f"gpu:{ordinal}"
        self._device = checked(cu.cuDeviceGet(ordinal))
        self.context = Context(checked(cu.cuDevicePrimaryCtxRetain(self._device)))
        self.card = Hardware(
            (
                self._attribute("COMPUTE_CAPABILITY_MAJOR"),
                self._attribute("COMPUTE_CAPABILITY_MINOR"),
            ),
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._driver_version: int = checked(cu.cuDriverGetVersion())
        self._kernels: weakref.WeakValueDictionary[Spec, Kernel] = weakref.WeakValueDictionary()
        self.service_stream = self.stream()

    @property
    def hardware(self) -> Hardware:
        return self.card.as_chosen()

    def _attribute(self, name: str) -> Any:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(cu.cuDeviceGetAttribute(attribute, self._device))

    def describe(self) -> dict[str, object]:
        name = checked(cu.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode()
        return {
            "name": name,
            "capability": ".".join(map(str, self.card.capability)),
            "multiprocessors": self.hardware.multiprocessors,
            "memory_gib": round(checked(cu.cuDeviceTotalMem(self._device)) / 2**30, 1),
            "cuda_driver": f"{self._driver_version // 1000}.{self._driver_version % 1000 // 10}",
            "tensor_kernels": bool(self.hardware.family),
            "kernel_family": self.hardware.family or "none",
        }

    @property
    def kernel_choices(self) -> tuple[str, ...]:
        return ("popcount", "tensor") if self.hardware.family else ("popcount",)

    def notices(self, launches: Sequence[Launch]) -> list[str]:
        return tensor_core_notices(launches, self.hardware)

    def program(self, segment: Segment, threads: int | None) -> Program:
        return GpuProgram(self, segment)

    def precompile(self, launches: Sequence[Launch], counts: Collection[int]) -> list[Kernel]:
        """This only saves time, so a launch that can't be built is left to fail when it runs."""
        specs: list[Spec] = []
        choices: dict[Launch, KernelChoice] = {}
        for launch in (each for each in launches if not isinstance(each.operation, Copy)):
            with suppress(Exception):
                choice = choices[launch] = KernelChoice(launch, self.hardware)
                specs += [choice.build(wide)[0] for wide in set(map(choice.is_wide, counts))]
        with suppress(Exception):
            merged = Mergers(launches, choices).choices.values()
            specs += [each.build(wide=True)[0] for each in merged if any(map(each.is_wide, counts))]
            return self.kernels(specs)
        return []

    def kernels(self, specs: Sequence[Spec]) -> list[Kernel]:
        """Load these kernels, compiling together those that no cache holds."""
        known = {spec: kernel for spec in specs if (kernel := self._kernels.get(spec))}
        new = list(dict.fromkeys(spec for spec in specs if spec not in known))
        for spec, cubin in zip(new, cubins(new, self.card.capability), strict=True):
            known[spec] = Kernel(self.context, spec, cubin)
            self._kernels[spec] = known[spec]
        return [known[spec] for spec in specs]

    @cached_property
    def _flip_kernel(self) -> Kernel:
        return self.kernels([FlipKernel()])[0]

    def flip(self, flips: Flips) -> None:
        blocks = ceil_div(flips.words, BLOCK_THREADS), flips.images, 1
        call = KernelCall(self._flip_kernel, Grid(blocks, (BLOCK_THREADS, 1, 1)), Arguments(*flips))
        self.service_stream.run([LoneCall(call)])

    def stream(self) -> Stream:
        recent = self._driver_version >= _FIRST_OVERLAPPING_DRIVER
        return Stream(self.context, overlap=recent and self.card.capability >= (9, 0))

    def allocate(self, size: int) -> Allocation:
        return Allocation(self.context, self.service_stream, size)

    def synchronize(self) -> None:
        """Wait for the work of every stream, other libraries' included."""
        with self.context:
            checked(cu.cuCtxSynchronize())

    def allocate_on_host(self, size: int) -> HostMemory:
        return HostMemory(pinned_zeros(self.context, size))


def device_count() -> int:
    try:
        checked(cu.cuInit(0))
        return int(checked(cu.cuDeviceGetCount()))
    except (RunError, RuntimeError) as error:  # the bindings raise the second
        raise DeviceError(f"the driver doesn't start: {error}") from None


def open_gpu(ordinal: int) -> Gpu:
    """The GPU, once it has been shown that a kernel compiles and loads there."""
    fix = ""
    try:
        gpu = Gpu(ordinal)
        if gpu.card.capability < OLDEST_CUDA_13_CARD:
            fix = "; a card this old needs the cuda12 extra"
        gpu.kernels([CopyKernel()])
    except Exception as error:  # broken CUDA libraries fail in every possible way
        raise DeviceError(
            f"no kernel can be built for gpu:{ordinal}: {type(error).__name__}: {error}{fix}"
        ) from error
    return gpu
