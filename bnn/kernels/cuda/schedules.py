"""A run's kernel calls and transfers, ready to replay, and how they are patched for another run."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from bnn.kernels.cuda.specs import Arguments
from bnn.kernels.cuda.streams import Graph, Kernel, KernelCall, Stream, Transfer

Item = KernelCall | Transfer


class Use(NamedTuple):
    """The item at `position` has a boundary buffer's address in its `field`-th argument."""

    position: int
    field: int
    boundary: int


def kernels_of(items: Sequence[Item]) -> list[Kernel | None]:
    return [item.kernel if isinstance(item, KernelCall) else None for item in items]


class Schedule:
    """Neighbouring calls form one graph. It serves any run whose `kernels` are the same."""

    def __init__(self, stream: Stream, items: Sequence[Item]) -> None:
        self.kernels = kernels_of(items)
        self.work: list[Graph | Transfer] = []
        self._slots: list[tuple[int, int]] = []
        for _, run in groupby(items, type):
            group = list(run)
            if calls := [item for item in group if isinstance(item, KernelCall)]:
                self._slots += [(len(self.work), node) for node in range(len(group))]
                self.work.append(stream.graph(calls))
            else:
                self._slots += [(len(self.work) + index, 0) for index in range(len(group))]
                self.work += [item for item in group if isinstance(item, Transfer)]

    def describe(self, items: list[Item], uses: list[Use]) -> None:
        self._items, self._uses = items, uses
        for position, item in enumerate(items):
            self._update(position, item)

    def move(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        """Patch just the items whose boundary buffers have moved."""
        for position, field, boundary in self._uses:
            item, address = self._items[position], new[boundary]
            if address == old[boundary]:
                continue
            if isinstance(item, Transfer):
                item = item._replace(target=address) if field else item._replace(source=address)
            else:
                arguments = list(item.arguments)
                arguments[field] = address
                item = KernelCall(item.kernel, item.grid, Arguments(*arguments))
            self._update(position, item)

    def _update(self, position: int, item: Item) -> None:
        self._items[position] = item
        at, node = self._slots[position]
        held = self.work[at]
        if isinstance(item, Transfer):
            self.work[at] = item
        elif not isinstance(held, Transfer):
            held.update(node, item)
