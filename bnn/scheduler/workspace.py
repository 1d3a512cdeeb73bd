"""The memory that one call works in."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bnn.batches import Batch, parts_of
from bnn.kernels import devices
from bnn.kernels.device import HostMemory, Memory, Program, Segment
from bnn.kernels.launch import Buffer, Tensor
from bnn.plan.planner import Plan
from bnn.profiles import CPU

# NumPy lets go of the GIL to copy, which beside other threads costs more than a short call does.
_SHORT_COPY_BYTES = 1 << 14


@runtime_checkable
class _RoundsUp(Protocol):
    """A runner that serves many counts alike, by running spare images where there is room."""

    def adopt(self, places: Mapping[Buffer, int]) -> None: ...


class Workspace:
    """A runner for each segment, and the buffers between them, for up to `capacity` images.

    The caller's arrays are used where they lie, except that a GPU with memory of its own reaches
    the host through pinned memory.
    """

    def __init__(
        self, plan: Plan, segments: Sequence[Segment], programs: Sequence[Program], capacity: int
    ) -> None:
        self.capacity = capacity
        self._ends = ends = plan.ends
        self._input_count, self._has_several_ends = len(plan.inputs), len(ends) > 2
        self._memory: dict[Buffer, Memory] = {}
        for segment in sorted(segments, key=_allocating_order):
            shares = devices.open_device(segment.device).shares_host_memory
            for buffer in segment.boundary:
                callers = buffer in ends and (shares or buffer.device == segment.device)
                if not callers and buffer not in self._memory:
                    self._memory[buffer] = devices.allocate(buffer, capacity, segment.device)
        # The addresses of a run start with the caller's; each segment picks its own from them.
        self._addresses = [0] * len(ends) + [memory.address for memory in self._memory.values()]
        positions = {buffer: at for at, buffer in enumerate([*ends, *self._memory])}
        self._runners = [
            (program.runner(capacity), _picker([positions[b] for b in segment.boundary]))
            for program, segment in zip(programs, segments, strict=True)
        ]
        for (runner, _), segment in zip(self._runners, segments, strict=True):
            if isinstance(runner, _RoundsUp):
                own = self._memory.keys() & segment.boundary
                runner.adopt({buffer: self._memory[buffer].address for buffer in own})
        self._pinned = [
            (np.dtype(end.layout.element), memory.array.data.cast("B"))
            if isinstance(memory := self._memory.get(end), HostMemory)
            else None
            for end in ends
        ]
        self._input_type = np.dtype(ends[0].layout.element)
        self._shape: tuple[int, ...] = ()
        self._staged_input: np.ndarray | None = None
        self._staged_scores: np.ndarray | None = None
        self._short_input: memoryview | None = None

    def _staging(self, end: int, shape: tuple[int, ...]) -> np.ndarray | None:
        pinned = self._pinned[end]
        return np.ndarray(shape, *pinned) if pinned else None

    def run_on_host(self, images: Any, scores: Any) -> None:
        """Fill a batch of contiguous `scores`. The images may have any strides and type."""
        if self._has_several_ends:
            return self.run_by_segments(images, scores)
        # This is the same for two arrays, without loops, which would slow a small network's call.
        addresses = self._addresses
        if images.shape != self._shape:
            self._shape = ()  # so that an interrupt can't leave one shape's views under another
            self._staged_input = self._staging(0, images.shape)
            self._staged_scores = self._staging(1, scores.shape)
            pinned, size = self._pinned[0], images.size * self._input_type.itemsize
            self._short_input = pinned[1][:size] if pinned and size <= _SHORT_COPY_BYTES else None
            self._shape = images.shape
        if self._short_input and images.dtype is self._input_type and images.flags.c_contiguous:
            self._short_input[:] = images.tobytes()
        elif self._staged_input is not None:
            self._staged_input[...] = images
        elif images.flags.carray and images.dtype is self._input_type:
            addresses[0] = _address_of(images)
        else:
            images = np.require(images, self._input_type, ["C", "A"])
            addresses[0] = images.ctypes.data
        if self._staged_scores is None:
            addresses[1] = _address_of(scores)
        for runner, pick in self._runners:
            runner.run(pick(addresses), len(images))
        if self._staged_scores is not None:
            scores[...] = self._staged_scores

    def run_by_segments(
        self, images: Batch, scores: Batch, after_each: Callable[[], None] | None = None
    ) -> None:
        """`run_on_host` for any number of arrays. `after_each` segment, its device is idle."""
        arrays, downloads = [*parts_of(images), *parts_of(scores)], []
        for at, (buffer, array) in enumerate(zip(self._ends, arrays, strict=True)):
            if (staged := self._staging(at, array.shape)) is None:
                arrays[at] = np.require(array, buffer.layout.element, ["C", "A"])
                self._addresses[at] = arrays[at].ctypes.data
            elif at < self._input_count:
                staged[...] = array
            else:
                downloads.append((array, staged))
        for runner, pick in self._runners:
            runner.run(pick(self._addresses), len(images))
            if after_each:
                after_each()
        for array, staged in downloads:
            array[...] = staged

    def run_on_device(self, ends: Sequence[int], count: int, stream: int) -> None:
        """Run on a device's arrays, inputs first, behind what `stream` has yet to do."""
        addresses = self._addresses
        addresses[: len(ends)] = ends
        behind: int | None = stream
        for runner, pick in self._runners:
            runner.run(pick(addresses), count, behind)
            behind = None

    def time(self, count: int, repeats: int) -> list[list[float]]:
        """Milliseconds for each launch of the last run, whose arrays the caller keeps alive."""
        found = (
            runner.time(pick(self._addresses), count, repeats) for runner, pick in self._runners
        )
        return [times for segment in found for times in segment]

    def kernels(self, count: int) -> list[str]:
        return [name for runner, _ in self._runners for name in runner.kernels(count)]

    def read(self, tensor: Tensor, start: int, stop: int) -> np.ndarray:
        """Some images of a boundary buffer that this workspace owns, as NHWC values."""
        size = tensor.buffer.layout.image_bytes
        return tensor.layout.decode(self._memory[tensor.buffer].read(start * size, stop * size))

    def address(self, buffer: Buffer) -> int:
        """That of a boundary buffer that this workspace owns."""
        return self._memory[buffer].address

    def close(self) -> None:
        for runner, _ in self._runners:
            runner.close()
        self._runners, self._memory, self._pinned = [], {}, []
        self._staged_input = self._staged_scores = self._short_input = None


def _allocating_order(segment: Segment) -> tuple[bool, bool]:
    """A host buffer that several devices share is allocated by the most particular one."""
    return not devices.backend(segment.device).needs_own_host_memory, segment.device == CPU


def _picker(positions: list[int]) -> Callable[[list[int]], tuple[int, ...]]:
    if len(positions) == 1:
        return lambda addresses: (addresses[positions[0]],)
    return itemgetter(*positions)


def _address_of(writable: np.ndarray) -> int:
    """`array.ctypes.data` takes a microsecond, a tenth of a small network's whole call."""
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))
