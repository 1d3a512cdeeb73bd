"""A plan bound to its devices: weights laid out once, and workspaces lent to calls."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from bnn.errors import OutOfMemoryError
from bnn.plan.planner import Plan
from bnn.plan.segments import segments
from bnn.profiles import CPU
from bnn.scheduler import devices
from bnn.scheduler.workspace import Workspace

_MAX_BATCH = 1 << 15  # a grid has at most 65,535 blocks along the image axis
_MAX_BUFFER_BYTES = 1 << 30  # kernels count a batch's bytes and windows in 32 bits
_MAX_HOST_BYTES = 2 << 30

# With no batch size given: enough to fill the device, in a modest amount of memory.
_GPU_BATCH, _GPU_BYTES = 1 << 14, 4 << 30
_CPU_BATCH, _CPU_BYTES = 1 << 8, 256 << 20
_UPLOAD_BYTES = 4 << 20


class Executable:
    """`limit` is the most images that one run takes; longer inputs are split."""

    def __init__(
        self, plan: Plan, threads: int | None, batch: int | None, keep_results: bool = False
    ) -> None:
        started = time.perf_counter()
        self.plan = plan
        self.segments = segments(plan, keep_results)
        self.gpu_only = all(segment.device != CPU for segment in self.segments)
        self.limit = self._limit(batch)
        self._programs = [devices.make_program(segment, threads) for segment in self.segments]
        self._idle: list[Workspace] = []
        if any(segment.device != CPU for segment in self.segments):
            _on_gpus.add(self)
        self.setup_seconds = time.perf_counter() - started

    def _limit(self, batch: int | None) -> int:
        buffers = {
            tensor.buffer
            for launch in self.plan.launches
            for tensor in launch.reads + launch.writes
        }
        host = sum(buffer.layout.image_bytes for buffer in buffers if buffer.device == CPU)
        gpu = sum(buffer.layout.image_bytes for buffer in buffers if buffer.device != CPU)
        largest = max(buffer.layout.image_bytes for buffer in buffers)
        most = min(_MAX_BATCH, _MAX_BUFFER_BYTES // largest, _MAX_HOST_BYTES // max(host, 1))
        if batch:
            return max(1, min(batch, most))
        if self.gpu_only:
            most = min(most, _GPU_BATCH, _UPLOAD_BYTES // max(host, 1))
        else:
            most = min(most, _CPU_BATCH, _CPU_BYTES // host)
        return 1 << (max(1, min(most, _GPU_BYTES // max(gpu, 1))).bit_length() - 1)

    def borrow(self, count: int) -> Workspace:
        """A workspace for `count` images, or for fewer if the limit or the memory says so."""
        try:
            workspace = self._idle.pop()
        except IndexError:  # every one is in use; another thread may take the last at any time
            pass
        else:
            if workspace.capacity >= count or workspace.capacity >= self.limit:
                return workspace
            workspace.close()
        return self._new_workspace(count)

    def give_back(self, workspace: Workspace) -> None:
        self._idle.append(workspace)

    @contextmanager
    def borrowed(self, count: int) -> Iterator[Workspace]:
        workspace = self.borrow(count)
        try:
            yield workspace
        finally:
            self.give_back(workspace)

    def _new_workspace(self, count: int) -> Workspace:
        started = time.perf_counter()
        while True:
            capacity = min(self.limit, 1 << (count - 1).bit_length())
            try:
                workspace = Workspace(self.plan, self.segments, self._programs, capacity)
                break
            except OutOfMemoryError:
                if capacity == 1:
                    raise
                # A quarter leaves room for the caller's own arrays, and for a second call.
                self.limit = max(1, capacity // 4)
        workspace.kernels(min(count, capacity))
        self.setup_seconds += time.perf_counter() - started
        return workspace

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        while self._programs:
            self._programs.pop().close()


_on_gpus: weakref.WeakSet[Executable] = weakref.WeakSet()


def _forget_workspaces() -> None:
    """A forked child lacks its parent's pinned memory. Asking for more tells it why it can't."""
    for executable in _on_gpus:
        executable._idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workspaces)
