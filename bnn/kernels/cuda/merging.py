"""Pools that the tensor kernels before them do, once a batch fills the GPU.

The value between them is then never stored, and the results stay the same. Plans don't hold this,
as it depends on the card and the batch size.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from bnn import operations as ops
from bnn.kernels.cuda.selection import KernelChoice
from bnn.kernels.cuda.tensor_specs import STRIP, OverlappingPool, SquarePool
from bnn.kernels.gpu.specs import OCTET
from bnn.kernels.launch import Buffer, Launch, Tensor
from bnn.packing import round_up
from bnn.values import Window

Merger = dict[Launch, KernelChoice]  # for each Dot that a pool reads, what does both
_SQUARE = Window((2, 2), (2, 2))
_MOST_SPARE_WORK = 1.35  # of strips that reach past the image


class Mergers:
    """`choices` are for all but the copies among the `launches`. Others read the `boundary`."""

    def __init__(
        self,
        launches: Sequence[Launch],
        choices: Mapping[Launch, KernelChoice],
        boundary: Collection[Buffer] = (),
    ) -> None:
        self._launches, self._plain = launches, choices
        users: dict[Buffer, list[int]] = defaultdict(list)
        for at, launch in enumerate(launches):
            for buffer in launch.buffers:
                users[buffer].append(at)
        self._by_pool: dict[Launch, Merger] = {}
        for at, pool in enumerate(launches):
            if not isinstance(pool.operation, ops.Pool) or pool.source_stages or pool.inputs[1:]:
                continue
            *earlier, last = users[pool.source.buffer]
            if not earlier or last != at or pool.source.buffer in boundary:
                continue
            # Its results get written sooner, so nothing may use their memory in between.
            others = (other for tensor in pool.writes for other in users[tensor.buffer])
            if not any(earlier[0] <= other < at for other in others):
                writers = [choices.get(launches[each]) for each in earlier]
                if merger := _merger(pool, writers):
                    self._by_pool[pool] = merger
        self.choices = {x.launch: x for merger in self._by_pool.values() for x in merger.values()}

    def stand_ins(self, count: int) -> dict[Launch, Launch | None]:
        """What runs in the place of some launches."""
        found: dict[Launch, Launch | None] = {}
        for pool, merger in self._by_pool.items():
            if all(
                self._plain[dot].is_wide(count) and x.is_wide(count) for dot, x in merger.items()
            ):
                found |= {pool: None, **{dot: both.launch for dot, both in merger.items()}}
        return found

    def all_launches(self) -> Iterator[Launch]:
        """Each that may run, in order, which tells how long buffers must live."""
        merged = {dot: x.launch for merger in self._by_pool.values() for dot, x in merger.items()}
        for launch in self._launches:
            yield launch
            if launch in merged:
                yield merged[launch]


def _merger(pool: Launch, writers: Sequence[KernelChoice | None]) -> Merger:
    merger = {
        choice.launch: both
        for choice in writers
        if choice and _can_join(choice, pool) and (both := _with_pool(choice, pool))
    }
    written = sum(dot.value.layout.shape[2] for dot in merger if dot.value)
    return merger if len(merger) == len(writers) and written == pool.shape[2] else {}


def _can_join(choice: KernelChoice, pool: Launch) -> bool:
    dot, source = choice.launch, pool.source
    if not (isinstance(dot.operation, ops.Dot) and choice.uses_tensor_cores and dot.value):
        return False
    is_fused = dot.placement.fuse and pool.placement.fuse and pool.placement.profile == "XYZ"
    first = dot.value.layout.first_slot - source.layout.first_slot
    is_part = dot.value.buffer is source.buffer and 0 <= first <= pool.shape[2] - dot.shape[2]
    only_writes = all(tensor.buffer is not source.buffer for tensor in dot.inputs)
    same_pixels = dot.shape[:2] == source.layout.shape[:2] and dot.operation.pool == (1, 1)
    return is_fused and is_part and only_writes and same_pixels


def _with_pool(choice: KernelChoice, pool: Launch) -> KernelChoice | None:
    dot, operation = choice.launch, pool.operation
    assert dot.value and isinstance(operation, ops.Pool)
    held, window = dot.value.layout, operation.window
    (height, width, channels), is_half = held.shape, held.element == "float16"
    is_whole = dot.value == pool.source
    if (window.size, window.stride, window.dilation) == ((3, 3), (2, 2), (1, 1)):
        is_bare = not (dot.stages or dot.bits) and held.is_float == dot.yields_floats
        is_full = round_up(pool.shape[1], STRIP) <= _MOST_SPARE_WORK * pool.shape[1]
        if is_bare and is_whole and is_full and not operation.mean:
            both = replace(
                pool, operation=dot.operation, placement=dot.placement, inputs=dot.inputs
            )
            sizes = (height, width), window.padding[:2]
            return choice.merged(both, OverlappingPool(*sizes, held.is_float, is_half))
    elif window == _SQUARE and pool.value and not (pool.stages or pool.bits):
        first, target = held.first_slot - pool.source.layout.first_slot, pool.value.layout
        stores_cleanly = is_whole or first % OCTET == channels % OCTET == 0
        if dot.stages and held.is_float and stores_cleanly and height % 2 == width % 2 == 0:
            shape = (*pool.shape[:2], channels)
            part = replace(target, shape=shape, first_slot=target.first_slot + first)
            both = replace(dot, value=Tensor(pool.value.buffer, part))
            return choice.merged(both, SquarePool(operation.mean, is_half))
    return None
