"""A plan bound to its devices: weights laid out once, and workspaces lent to calls."""

import math
import os
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from bnn.batches import Batch
from bnn.errors import OutOfMemoryError, notices
from bnn.kernels import devices
from bnn.kernels.arena import lay_out_arena
from bnn.kernels.launch import Buffer
from bnn.kernels.locking import setup_lock
from bnn.plan.planner import Plan
from bnn.plan.segments import segments
from bnn.profiles import CPU
from bnn.scheduler.workspace import Workspace

_MAX_PIXELS = 1 << 30  # kernels count a batch's windows in 32 bits
_MAX_HOST_BYTES = 2 << 30
_UPLOAD_BYTES = 4 << 20


class Executable:
    """`limit` is the most images that one run takes; longer inputs are split."""

    def __init__(
        self,
        plan: Plan,
        threads: int | None,
        batch: int | None,
        keep_results: bool = False,
        pauses: Collection[str] = (),
    ) -> None:
        started = time.perf_counter()
        self.plan = plan
        self.segments = segments(plan, keep_results, pauses)
        self.gpu_only = all(segment.device != CPU for segment in self.segments)
        self.uses_gpu = any(segment.device != CPU for segment in self.segments)
        buffers = {buffer for launch in plan.launches for buffer in launch.buffers}
        self.host_bytes = max(1, sum(b.layout.image_bytes for b in buffers if b.device == CPU))
        self.limit = self._limit(buffers, batch)
        self._programs = [devices.open_device(s.device).program(s, threads) for s in self.segments]
        self._image_bytes = [each.layout.image_bytes for each in plan.ends]
        self._idle: list[Workspace] = []
        self._on_one_thread: Executable | None = None
        if self.uses_gpu:
            _on_gpus.add(self)
        self.setup_seconds = time.perf_counter() - started

    def _limit(self, buffers: Collection[Buffer], batch: int | None) -> int:
        held, apart = Counter[str](), set(buffers)
        for segment in (each for each in self.segments if each.device != CPU):
            in_arena, arena_bytes = lay_out_arena(segment, 1)
            held[segment.device] += arena_bytes
            apart -= in_arena.keys()
        for buffer in apart:
            held[buffer.device] += buffer.layout.image_bytes
        layouts, host = [buffer.layout for buffer in buffers], self.host_bytes
        backends = {each.device: devices.backend(each.device) for each in self.segments}
        limits = [
            min(backend.most_buffer_bytes for backend in backends.values())
            // max(layout.image_bytes for layout in layouts),
            _MAX_PIXELS // max(math.prod(layout.stored_shape[:2]) for layout in layouts),
            _MAX_HOST_BYTES // host,
        ]
        limits += [backend.most_images for backend in backends.values()]
        if batch:
            return max(1, min(batch, *limits))
        for device, backend in backends.items():
            limits += [backend.usual_images, backend.usual_bytes // max(held[device], 1)]
        if self.gpu_only:
            limits.append(_UPLOAD_BYTES // host)
        return 1 << (max(1, min(limits)).bit_length() - 1)

    def on_one_thread(self) -> "Executable":
        """The same, but its CPU layers stay on the caller's thread. It closes with this one."""
        if not self._on_one_thread:
            with setup_lock:
                self._on_one_thread = self._on_one_thread or Executable(self.plan, 1, self.limit)
        return self._on_one_thread

    @property
    def all_setup_seconds(self) -> float:
        other = self._on_one_thread
        return self.setup_seconds + (other.setup_seconds if other else 0)

    def announce(self) -> None:
        for device in dict.fromkeys(segment.device for segment in self.segments):
            devices.check_cache(device)
            launches = [each for each in self.plan.launches if each.placement.device == device]
            for notice in devices.open_device(device).notices(launches):
                notices.warning("%s", notice)

    def run_on_host(self, images: Batch, scores: Batch) -> None:
        while len(images):
            workspace = self.borrow(len(images))
            try:
                count = workspace.capacity
                if len(images) <= count:
                    return workspace.run_on_host(images, scores)
                workspace.run_on_host(images[:count], scores[:count])
            finally:
                self.give_back(workspace)
            images, scores = images[count:], scores[count:]

    def run_on_device(self, left: int, ends: Sequence[int], stream: int) -> None:
        """Run on `left` images at these addresses, inputs first, behind the work of `stream`.

        The results are ready for later work on that stream, and may not be ready sooner.
        """
        while left:
            workspace = self.borrow(left)
            try:
                count = left if left < workspace.capacity else workspace.capacity
                workspace.run_on_device(ends, count, stream)
            finally:
                self.give_back(workspace)
            if left := left - count:
                ends = [at + count * size for at, size in zip(ends, self._image_bytes, strict=True)]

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
        if self._on_one_thread:
            self._on_one_thread.close()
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
