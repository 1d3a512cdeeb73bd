"""Cutting a run into tasks for threads. Nothing here touches memory or a kernel."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bnn.packing import ceil_div

EVERYTHING = range(1 << 62)
# In nanoseconds: the least work that is worth waking the pool for, and worth a task of its own.
MIN_SHARED_COST = 25_000
MIN_TASK_COST = 4_000
# Spare tasks let quick threads take work from slow ones.
_TASKS_FOR_EACH_THREAD = 4


@dataclass(frozen=True)
class Work:
    """One step: its cost in nanoseconds an image, and how it may be cut."""

    cost: float
    profile: str
    positions: int
    pixel_unit: int
    channels: int
    channel_unit: int


@dataclass(frozen=True)
class Piece:
    """A task. Unless it runs every step, its images are in an arena that the threads share."""

    steps: range
    images: range
    positions: range = EVERYTHING
    channels: range = EVERYTHING
    shared_image: int | None = None  # where its first image lies in the shared arena


Phase = list[Piece]


def schedule(steps: Sequence[Work], count: int, threads: int, capacity: int) -> list[Phase]:
    """Phases that follow one another. The shared arena holds `capacity` images.

    Threads wait least when each takes images of its own through all the steps. What is left over,
    or all if a profile forbids that, goes step by step.
    """
    all_steps = range(len(steps))
    cost = sum(step.cost for step in steps)
    if threads == 1 or count * cost < MIN_SHARED_COST:
        return [[Piece(all_steps, range(count))]]
    apart = count if all("X" in step.profile for step in steps) else 0
    if count < _TASKS_FOR_EACH_THREAD * threads and cost >= MIN_SHARED_COST:
        apart -= apart % threads
    phases = [[Piece(all_steps, images) for images in _shrinking_shares(apart, threads, cost)]]
    for first in range(apart, count, capacity):
        images = range(first, min(first + capacity, count))
        for index, step in enumerate(steps):
            phases.append(split_step(step, index, images, threads))
    return [phase for phase in phases if phase]


def _shrinking_shares(count: int, threads: int, cost: float) -> Iterator[range]:
    """Large shares reuse weights, and small ones at the end let the threads finish together."""
    least = max(1, int(MIN_TASK_COST / cost))
    start = 0
    while start < count:
        size = max(least, ceil_div(count - start, 2 * threads))
        yield range(start, min(count, start + size))
        start += size


def split_step(step: Work, index: int, images: range, threads: int) -> Phase:
    """Cut one step along the axes that its profile names."""
    wanted = min(_TASKS_FOR_EACH_THREAD * threads, int(len(images) * step.cost / MIN_TASK_COST))
    wanted = max(1, wanted if threads > 1 else 1)
    axes = {
        "X": (len(images), 1),
        "Y": (step.positions, step.pixel_unit),
        "Z": (step.channels, step.channel_unit),
    }
    cuts = {}
    # A gemm is bound by its weights, which a cut between channels lets each thread keep in cache.
    for axis in "ZXY" if step.positions == 1 else "XYZ":
        cuts[axis] = _cut(*axes[axis], wanted if axis in step.profile else 1)
        wanted = ceil_div(wanted, len(cuts[axis]))
    return [
        Piece(range(index, index + 1), images[x.start : x.stop], y, z, shared_image=x.start)
        for x, y, z in itertools.product(cuts["X"], cuts["Y"], cuts["Z"])
    ]


def _cut(length: int, unit: int, parts: int) -> list[range]:
    units = ceil_div(length, unit)
    parts = min(parts, units)
    edges = [min(length, units * part // parts * unit) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
