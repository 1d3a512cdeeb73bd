"""One OpenCL device."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import pyopencl as cl

from bnn.errors import BnnError, DeviceError
from bnn.kernels import devices
from bnn.kernels.device import HostMemory, Program, Segment
from bnn.kernels.flipping import Flips
from bnn.kernels.gpu.choice import BlockLimits, ProfileChoice
from bnn.kernels.gpu.specs import BLOCK_THREADS, Spec, entry_name
from bnn.kernels.launch import Launch
from bnn.kernels.locking import setup_lock
from bnn.kernels.opencl.compiler import Compiler
from bnn.kernels.opencl.driver import keep_in_forks, reported
from bnn.kernels.opencl.listing import describe, shares_host_memory
from bnn.kernels.opencl.memory import Allocation, paged_zeros, pinned_memory
from bnn.kernels.opencl.program import ClProgram
from bnn.operations import Copy
from bnn.profiles import CPU


class Compiled:
    """A spec's program, and the largest work-group that the driver allows it."""

    def __init__(self, spec: Spec, program: cl.Program, device: cl.Device) -> None:
        self.spec, self._program = spec, program
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        threads = min(self.new_kernel().get_work_group_info(query, device), BLOCK_THREADS)
        x, y, z, *_ = device.max_work_item_sizes
        self.limits = BlockLimits(threads, (x, y, z))
        keep_in_forks(self)

    def new_kernel(self) -> cl.Kernel:
        with setup_lock:  # pyopencl generates code here, and warns if two threads do so at once
            return cl.Kernel(self._program, entry_name(self.spec))


class ClDevice:
    kernel_choices = ("popcount",)

    def __init__(self, name: str, device: cl.Device, options: tuple[str, ...]) -> None:
        self.name, self._device, self._options = name, device, options
        self.context = cl.Context([device])
        self.shares_host_memory = shares_host_memory(device)
        self.compute_units: int = device.max_compute_units
        self._queue = cl.CommandQueue(self.context)
        self._compiler = Compiler(name, self.context, options)
        self._compiled: weakref.WeakValueDictionary[Spec, Compiled] = weakref.WeakValueDictionary()

    def describe(self) -> dict[str, object]:
        return describe(self._device) | {"build_options": " ".join(self._options)}

    def allocate(self, size: int) -> Allocation:
        return Allocation(self.name, self._queue, size)

    def allocate_on_host(self, size: int) -> HostMemory:
        if self.shares_host_memory:
            return HostMemory(paged_zeros(size))
        return pinned_memory(self.name, self._queue, size)

    def notices(self, launches: Sequence[Launch]) -> list[str]:
        return []

    def program(self, segment: Segment, threads: int | None) -> Program:
        return ClProgram(self, segment)

    def flip(self, flips: Flips) -> None:
        """The CPU draws them, since their hash is written in 64 bits, which a device may lack."""
        image_bytes = 4 * flips.words
        with reported(self.name):
            bits, table = (cl.Buffer.from_int_ptr(each) for each in (flips.address, flips.table))
            copies = paged_zeros(flips.images * image_bytes), paged_zeros(2 * image_bytes)
            for copy, buffer in zip(copies, (bits, table), strict=True):
                cl.enqueue_copy(self._queue, copy, buffer)
            on_host = flips._replace(address=copies[0].ctypes.data, table=copies[1].ctypes.data)
            devices.open_device(CPU).flip(on_host)
            cl.enqueue_copy(self._queue, bits, copies[0])
            self._queue.finish()

    def choices(self, launches: Iterable[Launch]) -> dict[Launch, ProfileChoice]:
        """For each launch that runs a kernel."""
        kernels = [each for each in launches if not isinstance(each.operation, Copy)]
        if any(each.placement.kernel == "tensor" for each in kernels):
            raise DeviceError(
                f"kernel 'tensor' needs CUDA, and {self.name} is an OpenCL device; "
                "use 'auto' or 'popcount'"
            )
        return {each: ProfileChoice(each, self.compute_units) for each in kernels}

    def precompile(self, launches: Sequence[Launch], counts: Collection[int]) -> object:
        """This only saves time, so whatever can't be built is left to fail when it runs."""
        with suppress(BnnError):
            choices = self.choices(launches).values()
            wanted = ((each, wide) for each in choices for wide in {*map(each.is_wide, counts)})
            return self.compiled([choice.build(wide)[0] for choice, wide in wanted])
        return None

    def compiled(self, specs: Sequence[Spec]) -> list[Compiled]:
        """Load these kernels, building those that no cache holds."""
        found = {spec: each for spec in specs if (each := self._compiled.get(spec))}
        new = [spec for spec in dict.fromkeys(specs) if spec not in found]
        with reported(self.name):
            for spec, program in zip(new, self._compiler.programs(new), strict=True):
                found[spec] = self._compiled[spec] = Compiled(spec, program, self._device)
        return [found[spec] for spec in specs]
