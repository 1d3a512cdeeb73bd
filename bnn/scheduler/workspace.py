"""The memory that one call works in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bnn.kernels.backend import Program, Segment
from bnn.kernels.steps import Buffer, Tensor
from bnn.plan.planner import Plan
from bnn.profiles import CPU
from bnn.scheduler import devices

if TYPE_CHECKING:
    from bnn.kernels.cuda.memory import Allocation

_CACHE_LINE = 64


class Workspace:
    """A runner for each segment, and the buffers between them, for up to `capacity` images.

    The caller's arrays are used where they lie, except that a GPU reaches the host only through
    pinned memory.
    """

    def __init__(
        self, plan: Plan, segments: Sequence[Segment], programs: Sequence[Program], capacity: int
    ) -> None:
        self.capacity = capacity
        self._plan, self._segments = plan, segments
        self._host: dict[Buffer, np.ndarray] = {}
        self._gpu: dict[Buffer, Allocation] = {}
        for segment in sorted(segments, key=lambda segment: segment.device == CPU):
            for buffer in segment.boundary:
                self._allocate(buffer, segment.device)
        self._addresses = {buffer: array.ctypes.data for buffer, array in self._host.items()}
        self._addresses |= {buffer: memory.address for buffer, memory in self._gpu.items()}
        self.runners = [program.runner(capacity) for program in programs]
        self._staged_input = self._staging(plan.input)
        self._staged_scores = self._staging(plan.scores)
        self._calls: list[tuple[int, ...]] = []
        self._bound = (-1, -1)

    def _allocate(self, buffer: Buffer, user: str) -> None:
        callers = buffer in (self._plan.input, self._plan.scores) and buffer.device == user
        if callers or buffer in self._host or buffer in self._gpu:
            return
        size = self.capacity * buffer.layout.image_bytes
        if buffer.device != CPU:
            self._gpu[buffer] = devices.open_gpu(buffer.device).allocate(size)
        elif user != CPU:
            self._host[buffer] = devices.open_gpu(user).allocate_pinned(size)
        else:
            block = np.zeros(size + _CACHE_LINE, np.uint8)
            self._host[buffer] = block[-block.ctypes.data % _CACHE_LINE :][:size]

    def _staging(self, buffer: Buffer) -> np.ndarray | None:
        if buffer not in self._host:
            return None
        return self._host[buffer].view(buffer.layout.element).reshape(self.capacity, -1)

    def run_on_host(self, images: np.ndarray, scores: np.ndarray) -> None:
        """Fill contiguous `scores`. The images may have any strides and type."""
        count, source, target = len(images), 0, 0
        if self._staged_input is None:
            images = np.require(images, self._plan.input.layout.element, ["C", "A"])
            source = images.ctypes.data
        else:
            self._staged_input[:count].reshape(images.shape)[...] = images
        if self._staged_scores is None:
            target = scores.ctypes.data
        self.run(source, target, count)
        if self._staged_scores is not None:
            scores[...] = self._staged_scores[:count]

    def run(self, source: int, target: int, count: int) -> None:
        """Run from one address to another. Those of staged buffers are ignored."""
        if self._bound != (source, target):
            known = {self._plan.input: source, self._plan.scores: target} | self._addresses
            self._calls = [tuple(known[b] for b in segment.boundary) for segment in self._segments]
            self._bound = (source, target)
        for runner, addresses in zip(self.runners, self._calls, strict=True):
            runner.run(addresses, count)

    def time(self, count: int, repeats: int) -> list[list[float]]:
        """Milliseconds for each step of the last run, whose arrays the caller keeps alive."""
        calls = zip(self.runners, self._calls, strict=True)
        return [times for runner, at in calls for times in runner.time(at, count, repeats)]

    def kernels(self, count: int) -> list[str]:
        return [name for runner in self.runners for name in runner.kernels(count)]

    def read(self, tensor: Tensor, start: int, stop: int) -> np.ndarray:
        """Some images of a boundary buffer that this workspace owns, as NHWC values."""
        size = tensor.buffer.layout.image_bytes
        if tensor.buffer in self._host:
            return tensor.layout.decode(self._host[tensor.buffer][start * size : stop * size])
        return tensor.layout.decode(self._gpu[tensor.buffer].read(start * size, stop * size))

    def close(self) -> None:
        for runner in self.runners:
            runner.close()
        self.runners, self._host, self._gpu = [], {}, {}
        self._staged_input = self._staged_scores = None
