"""A segment on an OpenCL device: its kernels and weights, and the runners that queue them."""

import ctypes
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyopencl as cl

from bnn.kernels.arena import lay_out_arena
from bnn.kernels.device import Runner, Segment
from bnn.kernels.gpu.choice import kernel_name, operands
from bnn.kernels.gpu.variants import Variants
from bnn.kernels.launch import Buffer, Launch
from bnn.kernels.opencl.driver import failure, keep_in_forks, reported
from bnn.kernels.opencl.memory import Allocation
from bnn.kernels.opencl.source import OFFSET_UNIT
from bnn.operations import Copy
from bnn.profiles import CPU

if TYPE_CHECKING:
    from bnn.kernels.opencl.device import ClDevice, Compiled

Command = Callable[[cl.CommandQueue], cl.Event | None]
_ALIGNMENT = 16  # kernels load and store this many bytes at once


class _Loan(NamedTuple):
    """A buffer on the host that kernels work on in place, and their arguments for it."""

    on_host: Buffer
    is_written: bool
    arguments: list[tuple[cl.Kernel, int]]


class ClProgram:
    def __init__(self, device: "ClDevice", segment: Segment) -> None:
        self.device, self.segment = device, segment
        self.choices = device.choices(segment.launches)
        self.needless = list(_needless_copies(segment) if device.shares_host_memory else ())
        self.variants = Variants(self.choices, device.compiled, device.allocate)

    def runner(self, capacity: int) -> Runner:
        with reported(self.device.name):
            return ClRunner(self, capacity)

    def close(self) -> None:
        self.variants.clear()


class ClRunner:
    """It has a queue and kernel objects of its own, since those keep their arguments."""

    def __init__(self, program: ClProgram, capacity: int) -> None:
        self._program, self._segment, self._device = program, program.segment, program.device
        self._queue = cl.CommandQueue(self._device.context)
        offsets, size = lay_out_arena(self._segment, OFFSET_UNIT)
        arena = self._device.allocate(capacity * size).buffer
        self._private = {b: (arena, capacity * at // OFFSET_UNIT) for b, at in offsets.items()}
        self._kernels: dict[tuple[Launch, Compiled], cl.Kernel] = {}
        self._run: tuple[tuple[int, ...], int] | None = None  # the last one's addresses and count
        self._on_host: dict[Buffer, Any] = {}  # its bytes
        # The commands outlast a change of the host's addresses, which callers' arrays bring.
        self._prepared: object = None
        self._commands: list[Command] = []
        self._loans: dict[Buffer, _Loan] = {}
        self._places: dict[Buffer, tuple[cl.Buffer | None, int]] = {}
        keep_in_forks(self)

    def kernels(self, count: int) -> list[str]:
        variants = self._program.variants.for_count(count)
        names = {launch: kernel_name(compiled.spec) for launch, (compiled, _) in variants.items()}
        return [names.get(launch, "copy") for launch in self._segment.launches]

    def run(self, addresses: tuple[int, ...], count: int, stream: int | None = None) -> None:
        try:
            self._execute(self._queue, addresses, count)
        except cl.Error as error:  # `reported` would take a microsecond
            raise failure(self._device.name, error) from error

    def time(self, addresses: tuple[int, ...], count: int, repeats: int) -> list[list[float]]:
        with reported(self._device.name):
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            queue = cl.CommandQueue(self._device.context, properties=profiling)
            _warm_up, *runs = (self._execute(queue, addresses, count) for _ in range(repeats + 1))
            return [list(map(_milliseconds, events)) for events in zip(*runs, strict=True)]

    def _execute(
        self, queue: cl.CommandQueue, addresses: tuple[int, ...], count: int
    ) -> list[cl.Event | None]:
        """Run every launch, wait, and return their events."""
        if self._run != (addresses, count):
            self._bind(addresses, count)
        lent = [(loan, self._lend(loan)) for loan in self._loans.values()]
        try:
            events = [command(queue) for command in self._commands]
            for loan, buffer in lent:
                if loan.is_written:  # a driver may work on a copy, which mapping brings back
                    view, _ = cl.enqueue_map_buffer(
                        queue, buffer, cl.map_flags.READ, 0, (buffer.size,), "B", is_blocking=False
                    )
                    view.base.release(queue)
        finally:
            queue.finish()
        return events

    def _lend(self, loan: _Loan) -> cl.Buffer:
        """A buffer for one run: others use that memory between runs, and buffers can't overlap."""
        access = cl.mem_flags.READ_WRITE if loan.is_written else cl.mem_flags.READ_ONLY
        flags = access | cl.mem_flags.USE_HOST_PTR
        buffer = cl.Buffer(self._device.context, flags, hostbuf=self._on_host[loan.on_host])
        for kernel, index in loan.arguments:
            kernel.set_arg(index, buffer)
        return buffer

    def _bind(self, addresses: tuple[int, ...], count: int) -> None:
        self._run, handles = None, {}
        for buffer, address in zip(self._segment.boundary, addresses, strict=True):
            if buffer.device == CPU:
                size = count * buffer.layout.image_bytes
                self._on_host[buffer] = (ctypes.c_uint8 * size).from_address(address)
            else:
                handles[buffer] = address
        if self._prepared != (wanted := (handles, list(self._spared()), count)):
            self._prepared = None
            self._prepare(*wanted)
            self._prepared = wanted
        self._run = addresses, count

    def _spared(self) -> Iterator[Launch]:
        """A copy is made after all if the caller's array is misaligned, or overlaps another."""
        lent: list[tuple[int, int]] = []
        for copy in self._program.needless:
            memory = self._on_host[_ends(copy)[0]]
            start = ctypes.addressof(memory)
            stop = start + len(memory)
            if not (start % _ALIGNMENT or any(start < high and low < stop for low, high in lent)):
                lent.append((start, stop))
                yield copy

    def _prepare(self, handles: dict[Buffer, int], spared: list[Launch], count: int) -> None:
        self._loans, self._places = {}, dict(self._private)
        self._places |= {b: (cl.Buffer.from_int_ptr(handle), 0) for b, handle in handles.items()}
        for copy in spared:
            on_host, on_device = _ends(copy)
            self._loans[on_device] = _Loan(on_host, not _is_upload(copy), [])
            self._places[on_device] = None, 0
        variants = self._program.variants.for_count(count)
        self._commands = [
            self._call(launch, *variants[launch], count)
            if launch in variants
            else self._copy(launch)
            for launch in self._segment.launches
        ]

    def _call(
        self, launch: Launch, compiled: "Compiled", tables: Allocation, count: int
    ) -> Command:
        if (kernel := self._kernels.get((launch, compiled))) is None:
            kernel = self._kernels[launch, compiled] = compiled.new_kernel()
        grid = self._program.choices[launch].grid(compiled.spec, count, compiled.limits)
        # Some drivers refuse a null, so the source fills the gaps.
        buffers = [(tensor or launch.source).buffer for tensor in operands(launch)]
        places = [self._places[buffer] for buffer in buffers]
        memories, offsets = zip(*places, (tables.buffer, 0), strict=True)
        numbers = np.array((count, *grid.tile, *offsets), np.uint32)
        for index, argument in enumerate((*memories, *numbers)):
            if argument is None:
                self._loans[buffers[index]].arguments.append((kernel, index))
            else:
                kernel.set_arg(index, argument)
        total = tuple(a * b for a, b in zip(grid.blocks, grid.threads, strict=True))
        return lambda queue: cl.enqueue_nd_range_kernel(queue, kernel, total, grid.threads)

    def _copy(self, copy: Launch) -> Command:
        (end, on_device), on_host = _ends(copy), self._on_host
        if on_device in self._loans:
            return lambda queue: None
        buffer, offset = self._places[on_device]
        at = offset * OFFSET_UNIT
        if _is_upload(copy):
            return lambda queue: cl.enqueue_copy(
                queue, buffer, on_host[end], dst_offset=at, is_blocking=False
            )
        return lambda queue: cl.enqueue_copy(
            queue, on_host[end], buffer, src_offset=at, is_blocking=False
        )

    def close(self) -> None:
        self._run = self._prepared = None
        self._commands, self._private, self._places, self._loans, self._kernels = [], {}, {}, {}, {}


def _milliseconds(event: cl.Event | None) -> float:
    return 0.0 if event is None else (event.profile.end - event.profile.start) / 1e6


def _is_upload(copy: Launch) -> bool:
    return copy.source.buffer.device == CPU


def _ends(copy: Launch) -> tuple[Buffer, Buffer]:
    """A copy's buffer on the host, and its buffer on the device."""
    source, target = copy.source.buffer, copy.writes[0].buffer
    return (source, target) if _is_upload(copy) else (target, source)


def _needless_copies(segment: Segment) -> Iterator[Launch]:
    """Copies whose two buffers can be one: no other segment has the device's, and it stays put."""
    for at, launch in enumerate(segment.launches, 1):
        if isinstance(launch.operation, Copy):
            changed = (tensor.buffer for later in segment.launches[at:] for tensor in later.writes)
            if _ends(launch)[1] not in (*segment.boundary, *changed):
                yield launch
