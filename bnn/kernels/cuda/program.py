"""A segment on a GPU: its kernels and weights, and the runners that replay them as graphs."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from bnn.kernels.arena import lay_out_arena
from bnn.kernels.cuda.choice import Grid, KernelChoice, kernel_name
from bnn.kernels.cuda.schedules import Item, Schedule, Use, kernels_of
from bnn.kernels.cuda.specs import BLOCK_THREADS, OTHER_INPUTS, Arguments, CopyKernel
from bnn.kernels.cuda.streams import Kernel, KernelCall, Transfer
from bnn.kernels.device import Runner, Segment
from bnn.kernels.launch import Buffer, Launch, Tensor
from bnn.kernels.locking import setup_lock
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
# For each choice of kernels. Allocators hand out a few addresses in turn, and patching a graph
# costs as much as a small network's whole run.
_KEPT_SCHEDULES = 4
_TIMED_MS, _MOST_TIMED_LAUNCHES = 0.3, 20


class _Variant(NamedTuple):
    kernel: Kernel
    tables: "Allocation"


class GpuProgram:
    """Kernels are compiled, and their weights uploaded, when a batch size first needs them."""

    def __init__(self, gpu: "Gpu", segment: Segment) -> None:
        self.gpu, self.segment = gpu, segment
        self.choices = {
            launch: KernelChoice(launch, gpu.hardware)
            for launch in segment.launches
            if not isinstance(launch.operation, Copy)
        }
        (self.copy_kernel,) = gpu.kernels([CopyKernel()])
        self._variants: dict[tuple[Launch, bool], _Variant] = {}

    def variants(self, count: int) -> dict[Launch, _Variant]:
        keys = [(launch, choice.is_wide(count)) for launch, choice in self.choices.items()]
        if not all(key in self._variants for key in keys):
            self._load(keys)
        return {key[0]: self._variants[key] for key in keys}

    def _load(self, keys: list[tuple[Launch, bool]]) -> None:
        with setup_lock:
            new = [key for key in keys if key not in self._variants]
            built = [self.choices[launch].build(wide) for launch, wide in new]
            kernels = self.gpu.kernels([spec for spec, _ in built])
            for key, kernel, (_, contents) in zip(new, kernels, built, strict=True):
                tables = self.gpu.allocate(contents.nbytes)
                tables.write(contents)
                self._variants[key] = _Variant(kernel, tables)

    def runner(self, capacity: int) -> Runner:
        return GpuRunner(self, capacity)

    def close(self) -> None:
        self._variants.clear()


class GpuRunner:
    def __init__(self, program: GpuProgram, capacity: int) -> None:
        self._program, self._segment = program, program.segment
        self._stream = program.gpu.stream()
        offsets, size = lay_out_arena(self._segment, _BUFFER_ALIGNMENT)
        self._memory: Allocation | None = program.gpu.allocate(capacity * size)
        self._private = {b: self._memory.address + capacity * at for b, at in offsets.items()}
        self._shortcuts = dict(_shortcuts(self._segment))
        self._schedules: dict[tuple[int, tuple[int, ...]], Schedule] = {}

    def kernels(self, count: int) -> list[str]:
        variants = self._program.variants(count)
        return [
            kernel_name(variants[launch].kernel.spec) if launch in variants else "copy"
            for launch in self._segment.launches
        ]

    def run(self, addresses: tuple[int, ...], count: int, stream: int | None = None) -> None:
        """Run on a stream of the caller's, if one is given."""
        key = count, addresses
        if key not in self._schedules:
            self._schedules[key] = self._moved(count, addresses) or self._bound(count, addresses)
        self._stream.run(self._schedules[key].work, stream)

    def _moved(self, count: int, addresses: tuple[int, ...]) -> Schedule | None:
        alike = [key for key in self._schedules if key[0] == count]
        if len(alike) < _KEPT_SCHEDULES:
            return None
        schedule = self._schedules.pop(alike[0])
        schedule.move(alike[0][1], addresses)
        return schedule

    def _bound(self, count: int, addresses: tuple[int, ...]) -> Schedule:
        skipped = {
            launch: pair
            for launch, pair in self._shortcuts.items()
            if count * launch.source.layout.image_bytes <= _IN_PLACE_BYTES
        }
        aliases, boundary = dict(skipped.values()), self._segment.boundary
        launches = [launch for launch in self._segment.launches if launch not in skipped]
        items = self._work(launches, self._places(addresses, aliases), count)
        uses = [
            Use(position, field, boundary.index(buffer))
            for position, launch in enumerate(launches)
            for field, tensor in enumerate(_operands(launch))
            if tensor and (buffer := aliases.get(tensor.buffer, tensor.buffer)) in boundary
        ]
        kernels = kernels_of(items)
        alike = [key for key, kept in self._schedules.items() if kept.kernels == kernels]
        is_full = len(alike) >= _KEPT_SCHEDULES
        schedule = self._schedules.pop(alike[0]) if is_full else Schedule(self._stream, items)
        schedule.describe(items, uses)
        return schedule

    def _places(
        self, addresses: tuple[int, ...], aliases: dict[Buffer, Buffer]
    ) -> dict[Buffer, int]:
        places = self._private | dict(zip(self._segment.boundary, addresses, strict=True))
        return places | {buffer: places[pinned] for buffer, pinned in aliases.items()}

    def _work(
        self, launches: Sequence[Launch], places: dict[Buffer, int], count: int
    ) -> list[Item]:
        variants = self._program.variants(count)
        items: list[Item] = []
        for launch in launches:
            source, value, *_ = tensors = [places[t.buffer] if t else 0 for t in _operands(launch)]
            if launch in variants:
                kernel, tables = variants[launch]
                grid = self._program.choices[launch].grid(
                    kernel.spec, count, kernel.resident_blocks
                )
                arguments = Arguments._make((*tensors, tables.address, count, *grid.tile))
                items.append(KernelCall(kernel, grid, arguments))
                continue
            size = count * launch.source.layout.image_bytes
            # A part of the caller's array may not be aligned as the copy kernel needs.
            on_gpu = launch.writes[0] if launch.source.buffer.device == CPU else launch.source
            if size > _KERNEL_COPY_BYTES or on_gpu.buffer in self._segment.boundary:
                items.append(Transfer(value, source, size))
            else:
                grid = Grid((ceil_div(size, 16 * BLOCK_THREADS), 1, 1), (BLOCK_THREADS, 1, 1))
                arguments = Arguments(source, value, images=size)
                items.append(KernelCall(self._program.copy_kernel, grid, arguments))
        return items

    def time(self, addresses: tuple[int, ...], count: int, repeats: int) -> list[list[float]]:
        """A short launch is repeated several times in a row, as events resolve a microsecond."""
        samples = []
        for item in self._work(self._segment.launches, self._places(addresses, {}), count):
            measure = self._stream.timer(item, 1)
            times = min(int(_TIMED_MS / max(measure(), 1e-3)), _MOST_TIMED_LAUNCHES)
            if times > 1:
                measure = self._stream.timer(item, times)
                measure()
            samples.append([measure() for _ in range(repeats)])
        return samples

    def close(self) -> None:
        self._schedules.clear()
        self._memory = None


def _operands(launch: Launch) -> tuple[Tensor | None, ...]:
    """In the order of `Arguments`."""
    others = (*launch.inputs[1:], *[None] * OTHER_INPUTS)[:OTHER_INPUTS]
    return launch.source, launch.value, launch.bits, *others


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
