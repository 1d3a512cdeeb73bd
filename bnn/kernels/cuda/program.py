"""A segment on a GPU: its kernels and weights, and the runners that replay them as graphs."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from bnn.errors import RunError
from bnn.kernels.arena import lay_out_arena
from bnn.kernels.cuda.merging import Mergers
from bnn.kernels.cuda.schedules import Schedule, Schedules
from bnn.kernels.cuda.selection import KernelChoice, kernel_name
from bnn.kernels.cuda.streams import Edge, Item, Kernel, KernelCall, Transfer, current_capture
from bnn.kernels.cuda.tensor_specs import CopyKernel
from bnn.kernels.device import Backend, Runner, Segment
from bnn.kernels.gpu.choice import Grid, operands
from bnn.kernels.gpu.specs import BLOCK_THREADS, Arguments
from bnn.kernels.gpu.variants import Variants
from bnn.kernels.launch import Buffer, Launch
from bnn.operations import Copy, Map
from bnn.packing import ceil_div
from bnn.profiles import CPU

if TYPE_CHECKING:
    from bnn.kernels.cuda.device import Gpu
    from bnn.kernels.cuda.memory import Allocation

# Up to here, the kernel next to a copy works on the pinned memory itself, which saves a launch.
_IN_PLACE_BYTES = 1 << 16
# Up to here a kernel copies; beyond, the copy engine, which takes longer to start.
_KERNEL_COPY_BYTES = 1 << 20
_BUFFER_ALIGNMENT = 256
_BRIEF_IMAGES = 8
_TIMED_MS, _MOST_TIMED_LAUNCHES = 0.3, 20


class Arena(NamedTuple):
    memory: "Allocation"
    places: dict[Buffer, int]


class GpuProgram:
    def __init__(self, gpu: "Gpu", segment: Segment) -> None:
        self.gpu, self.segment = gpu, segment
        self.choices = {
            launch: KernelChoice(launch, gpu.hardware)
            for launch in segment.launches
            if not isinstance(launch.operation, Copy)
        }
        self._mergers = Mergers(segment.launches, self.choices, segment.boundary)
        self.choices = self.choices | self._mergers.choices
        (self.copy_kernel,) = gpu.kernels([CopyKernel()])
        self._variants = Variants(self.choices, gpu.kernels, gpu.allocate)
        self.shortcuts = dict(_shortcuts(segment))
        self.limits = set(self._limits())
        whole = replace(segment, launches=tuple(self._mergers.all_launches()))
        self._offsets, self._arena_bytes = lay_out_arena(whole, _BUFFER_ALIGNMENT)
        # Working memory that the caller's graphs use, by capture, stream and count.
        self.captured: dict[tuple[int, int, int], Arena] = {}

    def arena(self, capacity: int) -> Arena:
        memory = self.gpu.allocate(capacity * self._arena_bytes)
        return Arena(memory, {b: memory.address + capacity * at for b, at in self._offsets.items()})

    def _limits(self) -> Iterable[int]:
        """The counts after which a launch takes another kernel, or none."""
        counts = range(1, Backend.most_images + 1)
        for launch in self._mergers.all_launches():
            if choice := self.choices.get(launch):
                yield bisect_left(counts, True, key=choice.is_wide)
            else:
                size = launch.source.layout.image_bytes
                yield from (_IN_PLACE_BYTES // size, _KERNEL_COPY_BYTES // size)

    def launches(self, count: int) -> list[Launch | None]:
        """What runs for each of the segment's launches. Earlier kernels may do a pool."""
        stand_ins = self._mergers.stand_ins(count)
        return [stand_ins.get(launch, launch) for launch in self.segment.launches]

    def kernels(self, count: int) -> "dict[Launch, tuple[Kernel, Allocation]]":
        return self._variants.for_count(count, but=self.choices.keys() - self.launches(count))

    def items(
        self, launches: Iterable[Launch], places: Mapping[Buffer, int], count: int
    ) -> list[Callable[[int], Item]]:
        """What makes each launch's item, for `count` or for any count with the same kernels."""
        variants = self.kernels(count)
        return [
            partial(
                self._item,
                launch,
                variants.get(launch),
                [places[tensor.buffer] if tensor else 0 for tensor in operands(launch)],
            )
            for launch in launches
        ]

    def _item(
        self,
        launch: Launch,
        variant: "tuple[Kernel, Allocation] | None",
        tensors: list[int],
        count: int,
    ) -> Item:
        if variant:
            kernel, tables = variant
            grid = self.choices[launch].grid(kernel.spec, count, kernel.resident_blocks)
            arguments = Arguments._make((*tensors, tables.address, count, *grid.tile))
            return KernelCall(kernel, grid, arguments)
        (source, value, *_), size = tensors, count * launch.source.layout.image_bytes
        # A part of the caller's array may not be aligned as the copy kernel needs.
        on_gpu = launch.writes[0] if launch.source.buffer.device == CPU else launch.source
        if size > _KERNEL_COPY_BYTES or on_gpu.buffer in self.segment.boundary:
            return Transfer(value, source, size)
        grid = Grid((ceil_div(size, 16 * BLOCK_THREADS), 1, 1), (BLOCK_THREADS, 1, 1))
        return KernelCall(self.copy_kernel, grid, Arguments(source, value, images=size))

    def runner(self, capacity: int) -> Runner:
        return GpuRunner(self, capacity)

    def close(self) -> None:
        self._variants.clear()
        self.captured.clear()


class GpuRunner:
    def __init__(self, program: GpuProgram, capacity: int) -> None:
        self._program, self._segment = program, program.segment
        self._stream = program.gpu.stream()
        memory, self._places = program.arena(capacity)
        self._stream.kept += [memory, program]
        self._reaches_host = any(buffer.device == CPU for buffer in self._segment.boundary)
        self._schedules = Schedules(capacity, program.limits)

    def adopt(self, places: Mapping[Buffer, int]) -> None:
        """Learn, before any run, which boundary buffers stay put and hold `capacity` images."""
        self._places |= places

    def kernels(self, count: int) -> list[str]:
        variants = self._program.kernels(count)
        names = {None: "merged"} | {x: kernel_name(each.spec) for x, (each, _) in variants.items()}
        return [names.get(launch, "copy") for launch in self._program.launches(count)]

    def run(self, addresses: tuple[int, ...], count: int, stream: int | None = None) -> None:
        """A run on the caller's stream is only queued there, unless it uses the host's memory."""
        if stream is not None and (capture := current_capture.get()) is not None:
            return self._record(addresses, count, stream, capture)
        work = self._schedules.work(count, addresses, self._schedule)
        if stream is None and count <= _BRIEF_IMAGES:
            self._stream.run_briefly(work)
        elif stream is None or self._reaches_host:
            self._stream.run(work, stream)
        else:
            self._stream.queue(work, stream)

    def _record(self, addresses: tuple[int, ...], count: int, stream: int, capture: int) -> None:
        """The caller's graph may be replayed beside any other run, so it gets its own memory."""
        if self._reaches_host:
            raise RunError(
                "a CUDA graph can capture only a network that runs wholly on the GPU that holds "
                "the images; load it with that device"
            )
        captured, key = self._program.captured, (capture, stream, count)
        arena = captured.get(key) or captured.setdefault(key, self._program.arena(count))
        self._stream.start(self._plain_items(arena.places, addresses, count), stream)

    def _schedule(self, count: int) -> Schedule:
        skipped = {
            launch: pair
            for launch, pair in self._program.shortcuts.items()
            if count * launch.source.layout.image_bytes <= _IN_PLACE_BYTES
        }
        launches = [x for x in self._program.launches(count) if x and x not in skipped]
        callers = {b: at for at, b in enumerate(self._segment.boundary) if b not in self._places}
        places = self._places | dict.fromkeys(callers, 0)
        for on_gpu, pinned in skipped.values():
            places[on_gpu] = places[pinned]
            if pinned in callers:
                callers[on_gpu] = callers[pinned]
        items, edges = self._program.items(launches, places, count), {}
        for position, launch in enumerate(launches):
            buffers = [tensor and tensor.buffer for tensor in operands(launch)]
            if uses := [(field, callers[b]) for field, b in enumerate(buffers) if b in callers]:
                edges[position] = Edge(uses, items[position])
        return Schedule(self._stream, [sized(count) for sized in items], edges)

    def _plain_items(
        self, own: dict[Buffer, int], addresses: tuple[int, ...], count: int
    ) -> list[Item]:
        """An item for every launch, on exactly `count` images."""
        places = own | dict(zip(self._segment.boundary, addresses, strict=True))
        launches = filter(None, self._program.launches(count))
        return [sized(count) for sized in self._program.items(launches, places, count)]

    def time(self, addresses: tuple[int, ...], count: int, repeats: int) -> list[list[float]]:
        items = iter(self._plain_items(self._places, addresses, count))
        return [
            self._samples(next(items), repeats) if launch else [0.0] * repeats
            for launch in self._program.launches(count)
        ]

    def _samples(self, item: Item, repeats: int) -> list[float]:
        """A short launch is repeated several times in a row, as events resolve a microsecond."""
        measure = self._stream.timer(item, 1)
        times = min(int(_TIMED_MS / max(measure(), 1e-3)), _MOST_TIMED_LAUNCHES)
        if times > 1:
            measure = self._stream.timer(item, times)
            measure()
        return [measure() for _ in range(repeats)]

    def close(self) -> None:
        self._stream.finish()
        self._schedules.clear()


def _shortcuts(segment: Segment) -> Iterable[tuple[Launch, tuple[Buffer, Buffer]]]:
    """Copies that one pass of one kernel can do in passing, with their GPU and host buffers."""
    for copy in (launch for launch in segment.launches if isinstance(launch.operation, Copy)):
        source, target = copy.source.buffer, copy.writes[0].buffer
        is_upload = source.device == CPU
        on_gpu, pinned = (target, source) if is_upload else (source, target)
        users = [
            launch for launch in segment.launches if launch is not copy and on_gpu in launch.buffers
        ]
        if len(users) != 1 or on_gpu in segment.boundary or isinstance(users[0].operation, Copy):
            continue
        # A Dot or a Pool reads each element many times, and bits are written a byte at a time.
        if isinstance(users[0].operation, Map) if is_upload else on_gpu.layout.element != "bit":
            yield copy, (on_gpu, pinned)
