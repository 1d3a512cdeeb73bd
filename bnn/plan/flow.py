"""A plan's launches while passes are being removed from it, and who touches which channels."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from bnn import operations as ops
from bnn.kernels.launch import Buffer, Launch, Tensor

WHOLE_STORE = 8  # channels; a store to a ragged slice may spill zeros into the next


class Use(NamedTuple):
    """`position` is the tensor's among the launch's inputs, or None if the launch writes it."""

    at: int
    launch: Launch
    tensor: Tensor
    position: int | None

    @property
    def writes(self) -> bool:
        return self.position is None

    @property
    def takes_slices(self) -> bool:
        """A copy moves a whole buffer, a product reads whole pixels, and a flatten writes a row."""
        operation = self.launch.operation
        if isinstance(operation, ops.Copy) or not is_slice(self.tensor):
            return False
        if self.writes:
            return is_map(self.launch) or not isinstance(operation, ops.Map)
        operands = 2 if isinstance(operation, ops.MatMul) else isinstance(operation, ops.Dot)
        return (self.position or 0) >= operands


class Flow:
    """Launches keep their numbers as others go. `results` are the values that can be read back."""

    def __init__(
        self, launches: Sequence[Launch], ends: Collection[Buffer], results: dict[str, Tensor]
    ) -> None:
        self.launches, self.ends, self.results = dict(enumerate(launches)), ends, dict(results)
        self._names: dict[Buffer, list[str]] = defaultdict(list)
        for name, tensor in results.items():
            self._names[tensor.buffer].append(name)
        self._users: dict[Buffer, set[int]] = defaultdict(set)
        for at, launch in enumerate(launches):
            self.put(at, launch)

    def put(self, at: int, launch: Launch) -> None:
        self.launches[at] = launch
        for buffer in launch.buffers:
            self._users[buffer].add(at)

    def maps(self) -> Iterator[tuple[int, Launch]]:
        """Each Map that may be fused, as it is when its turn comes."""
        for at in list(self.launches):
            launch = self.launches[at]
            if is_map(launch) and launch.placement.fuse:
                yield at, launch

    def uses(self, buffer: Buffer, but: int) -> list[Use]:
        """In order, by every launch but one."""
        found = []
        for at in sorted(self._users[buffer] - {but}):
            if launch := self.launches.get(at):
                found += [Use(at, launch, x, position) for position, x in enumerate(launch.inputs)]
                found += [Use(at, launch, x, None) for x in launch.writes]
        return [use for use in found if use.tensor.buffer is buffer]

    def only_writer(self, tensor: Tensor) -> Use | None:
        """The launch that fills the tensor's buffer, if all of that is then read just once."""
        uses, buffer = self.uses(tensor.buffer, but=-1), tensor.buffer
        sizes = {
            math.prod(x) for x in (buffer.layout.shape, *(use.tensor.layout.shape for use in uses))
        }
        is_private = [use.writes for use in uses] == [True, False] and buffer not in self.ends
        return uses[0] if is_private and len(sizes) == 1 else None

    def remove(self, writer: Use) -> None:
        """Drop a launch whose only result is no longer wanted."""
        del self.launches[writer.at]
        self.forget(writer.tensor.buffer)

    def is_replaced(self, tensor: Tensor, start: int, stop: int) -> bool:
        """Whether any launch from `start` to `stop` stores to it."""
        stores = (use for use in self.uses(tensor.buffer, but=-1) if use.writes)
        return any(start <= use.at <= stop and overlap(use.tensor, tensor) for use in stores)

    def relocate(self, buffer: Buffer, moved: Callable[[Tensor], Tensor]) -> None:
        """Let all that use slices of the buffer use those that `moved` gives."""

        def new(tensor: Tensor) -> Tensor:
            return moved(tensor) if tensor.buffer is buffer else tensor

        for at in self._users.pop(buffer):
            if launch := self.launches.get(at):
                inputs, value = tuple(map(new, launch.inputs)), launch.value and new(launch.value)
                self.put(at, replace(launch, inputs=inputs, value=value))
        self.forget(buffer, lambda tensor: not is_slice(tensor))
        for name in self._names.pop(buffer):
            self.results[name] = moved(self.results[name])
            self._names[self.results[name].buffer].append(name)

    def forget(self, buffer: Buffer, is_lost: Callable[[Tensor], bool] = lambda _: True) -> None:
        """Drop results that the buffer no longer holds once the plan has run."""
        for name in [name for name in self._names[buffer] if is_lost(self.results[name])]:
            self._names[buffer].remove(name)
            del self.results[name]


def is_map(launch: Launch) -> bool:
    """Whether it is a Map that leaves each element in its row, column and channel."""
    return isinstance(launch.operation, ops.Map) and launch.source.layout.shape == launch.shape


def only_moves(launch: Launch) -> bool:
    return not (launch.stages or launch.bits)


def can_join(first: Launch, second: Launch) -> bool:
    """Whether their placements let one do the other's arithmetic."""
    one, other = first.placement, second.placement
    return one.fuse and other.fuse and (one.device, one.profile) == (other.device, other.profile)


def is_slice(tensor: Tensor) -> bool:
    """Whether it is some channels of its buffer's pixels, in a layout that all kernels take."""
    layout = tensor.layout
    is_flattened = layout.shape[:2] != tensor.buffer.layout.shape[:2]
    return layout.span == 1 and not (layout.planar or is_flattened)


def sliced(tensor: Tensor, first: int, count: int) -> Tensor:
    layout = tensor.layout
    shape, first_slot = (*layout.shape[:2], count), layout.first_slot + first
    return Tensor(tensor.buffer, replace(layout, shape=shape, first_slot=first_slot))


def channel_range(launch: Launch) -> Tensor | None:
    """The slice of its source that a launch gathers, if it takes a range of channels."""
    gather, source = launch.operation, launch.source
    if not (isinstance(gather, ops.Gather) and is_slice(source)):
        return None
    first = int(gather.channels[0, 2])
    part = sliced(source, first, len(gather.channels))
    is_whole = part.layout.shape[:2] == (len(gather.rows), len(gather.columns))
    return part if is_whole and gather.has_steps((1, 0, 0), (0, 1, 0), first) else None


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether a store to one could touch the other."""
    if one.buffer is not other.buffer:
        return False
    if not (is_slice(one) and is_slice(other)):
        return True
    firsts = (x.layout.first_slot // WHOLE_STORE * WHOLE_STORE for x in (one, other))
    return max(firsts) < min(x.layout.first_slot + x.layout.shape[2] for x in (one, other))


def same_numbers(one: Tensor, other: Tensor) -> bool:
    return (one.layout.element, one.layout.offset) == (other.layout.element, other.layout.offset)
