"""A run's kernel calls and transfers, ready to replay, and which of them serve a given run."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

from bnn.kernels.cuda.streams import Edge, Fit, Item, KernelCall, Stream, Transfer, Work

_BUCKETS_TO_DOUBLE = 8  # so a count is rounded up by an eighth at most
_REPEATS_WORTH_A_GRAPH = 32  # building one takes as long as several small runs
_KEPT_FOR_A_COUNT = 4  # allocators hand out a few addresses in turn
_KEPT_EXACT = 8


class Schedule:
    """Neighbouring calls form one graph. It serves any count whose kernels are those of its items.

    The items between the `edges` keep their own, larger count. What they make of the spare images
    stays in the runner's memory, and no image's result depends on another image. Unless it
    `is_steady`, the edges stay out of the graphs: launching one is quicker than patching it.
    """

    def __init__(
        self, stream: Stream, items: Sequence[Item], edges: dict[int, Edge], is_steady: bool
    ) -> None:
        self.work: list[Work] = []
        followers: list[Callable[[Edge], Fit]] = []  # for each item
        joins = [
            isinstance(item, KernelCall) and (is_steady or position not in edges)
            for position, item in enumerate(items)
        ]
        for in_graph, run in groupby(zip(joins, items, strict=True), itemgetter(0)):
            group = [item for _, item in run]
            if in_graph:
                graph = stream.graph([x for x in group if isinstance(x, KernelCall)])
                self.work.append(graph)
                followers += [partial(graph.follow, node) for node in range(len(group))]
                continue
            for item in group:
                if isinstance(item, Transfer):
                    followers.append(partial(_follow_transfer, self.work, len(self.work)))
                    self.work.append(item)
                else:
                    self.work.append(call := stream.lone(item))
                    followers.append(call.follow)
        self._fits = [followers[position](edge) for position, edge in edges.items()]

    def fit(self, count: int, addresses: tuple[int, ...]) -> None:
        for fit in self._fits:
            fit(count, addresses)


def _follow_transfer(work: list[Work], at: int, edge: Edge) -> Fit:
    def fit(count: int, addresses: tuple[int, ...]) -> None:
        target, source, size = edge.sized(count)
        ends = [source, target]  # in the order of a kernel's operands
        for field, place in edge.uses:
            ends[field] = addresses[place]
        work[at] = Transfer(ends[1], ends[0], size)

    return fit


class Schedules:
    """One schedule for each bucket of counts, and exact ones for a count that keeps coming.

    `limits` are the counts after which some kernel changes. No bucket reaches across one.
    """

    def __init__(self, capacity: int, limits: Iterable[int]) -> None:
        steps = range(2 * _BUCKETS_TO_DOUBLE)
        tops = {step << shift for step in steps for shift in range(capacity.bit_length())}
        self._tops = sorted(top for top in {*tops, *limits, capacity} if top <= capacity)
        self._buckets: dict[int, Schedule] = {}
        self._exact: dict[tuple[int, tuple[int, ...]], Schedule] = {}
        self._last_count = self._repeats = 0

    def work(
        self, count: int, addresses: tuple[int, ...], build: Callable[[int, bool], Schedule]
    ) -> list[Work]:
        if schedule := self._exact.get((count, addresses)):
            return schedule.work
        self._repeats = self._repeats + 1 if count == self._last_count else 0
        self._last_count = count
        if self._repeats < _REPEATS_WORTH_A_GRAPH:
            top = self._tops[bisect_left(self._tops, count)]
            schedule = self._buckets.get(top) or self._buckets.setdefault(top, build(top, False))
            schedule.fit(count, addresses)
            return schedule.work
        alike = [key for key in self._exact if key[0] == count]
        is_full = len(alike) >= _KEPT_FOR_A_COUNT
        schedule = self._exact.pop(alike[0]) if is_full else build(count, True)
        schedule.fit(count, addresses)
        if len(self._exact) >= _KEPT_EXACT:
            del self._exact[next(iter(self._exact))]
        self._exact[count, addresses] = schedule
        return schedule.work

    def clear(self) -> None:
        self._buckets.clear()
        self._exact.clear()
