"""Cutting a run into tasks for threads. Nothing here touches memory or a kernel."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bnn.packing import ceil_div, round_up

EVERYTHING = range(1 << 62)
# In nanoseconds: the least work that is worth waking the pool for, and worth a task of its own.
MIN_SHARED_COST = 25_000
MIN_TASK_COST = 2_500
# Spare tasks let quick threads take work from slow ones.
_TASKS_FOR_EACH_THREAD = 4


@dataclass(frozen=True)
class Workload:
    """One launch: its cost in nanoseconds an image, and how it may be cut."""

    cost: float
    profile: str
    positions: int  # the pixels of an image's output
    pixel_unit: int
    channels: int
    channel_unit: int  # threads split the channels at multiples of this


@dataclass(frozen=True)
class TaskPlan:
    """Unless a task runs every launch, its images lie in an arena that the threads share."""

    launches: range
    images: range
    positions: range = EVERYTHING
    channels: range = EVERYTHING
    shared_image: int | None = None  # where its first image lies in the shared arena


def schedule(
    launches: Sequence[Workload], count: int, threads: int, capacity: int
) -> list[list[TaskPlan]]:
    """Phases that run in turn, each a list of tasks. The shared arena holds `capacity` images.

    Threads wait least when each takes its own images through all the launches. The images left
    over, or all of them if a profile forbids cutting between images, go launch by launch.
    """
    all_launches = range(len(launches))
    cost = sum(launch.cost for launch in launches)
    if threads == 1 or count * cost < MIN_SHARED_COST:
        return [[TaskPlan(all_launches, range(count))]]
    apart = count if all("X" in launch.profile for launch in launches) else 0
    unit = _images_together(launches, cost)
    if count < _TASKS_FOR_EACH_THREAD * threads * unit and unit * cost >= MIN_SHARED_COST:
        apart -= apart % (threads * unit)
    unit *= max(1, int(MIN_TASK_COST / (unit * cost)))
    phases = [[TaskPlan(all_launches, images) for images in _shares(apart, unit, threads)]]
    for first in range(apart, count, capacity):
        images = range(first, min(first + capacity, count))
        for index, launch in enumerate(launches):
            phases.append(split_launch(launch, index, images, threads))
    return [phase for phase in phases if phase]


def _images_together(launches: Sequence[Workload], cost: float) -> int:
    """How many images to keep together: a gemm's whole tile, if part-filled ones waste much."""
    gemms = [launch for launch in launches if launch.positions == 1]
    waste = sum(launch.cost * (launch.pixel_unit - 1) for launch in gemms)
    return max(launch.pixel_unit for launch in gemms) if waste > cost / 8 else 1


def _shares(count: int, unit: int, threads: int) -> Iterator[range]:
    """Each thread's images, halved repeatedly: large tasks reuse weights, small ones balance."""
    for part in _cut(count, unit, threads) if count else ():
        while part:
            size = round_up(ceil_div(len(part), 2), unit)
            yield part[:size]
            part = part[size:]


def split_launch(launch: Workload, index: int, images: range, threads: int) -> list[TaskPlan]:
    """Cut one launch along the axes that its profile names."""
    affordable = int(len(images) * launch.cost / MIN_TASK_COST) if threads > 1 else 1
    # Every thread gets equally many tasks, and more than one only if they are large.
    each = min(_TASKS_FOR_EACH_THREAD, affordable // (3 * threads))
    wanted = max(1, min(threads, affordable), each * threads)
    axes = {
        "X": (len(images), 1),
        "Y": (launch.positions, launch.pixel_unit),
        "Z": (launch.channels, launch.channel_unit),
    }
    cuts = {}
    # A gemm is bound by its weights, which a cut between channels lets each thread keep in cache.
    for axis in "ZXY" if launch.positions == 1 else "XYZ":
        cuts[axis] = _cut(*axes[axis], wanted if axis in launch.profile else 1)
        wanted = ceil_div(wanted, len(cuts[axis]))
    return [
        TaskPlan(range(index, index + 1), images[x.start : x.stop], y, z, shared_image=x.start)
        for x, y, z in itertools.product(cuts["X"], cuts["Y"], cuts["Z"])
    ]


def _cut(length: int, unit: int, parts: int) -> list[range]:
    units = ceil_div(length, unit)
    parts = min(parts, units)
    edges = [min(length, units * part // parts * unit) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
