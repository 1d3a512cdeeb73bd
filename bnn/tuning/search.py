"""The cheapest ways through a network, as shortest paths. Nothing here measures anything.

A path is a sequence of groups of layers. Between two groups, all that matters for what follows is
which device ran last, and which devices hold each value that is still to be read. Paths that agree
on both merge. In a chain that is one value; in a residual or dense block it is a few, and the paths
merge again at the block's end. So branches are taken block by block, and exactly.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from bnn.network import Network
from bnn.plan.fusion import Group, fits
from bnn.profiles import CPU, Placement

# A live value is on the CPU, on the GPU or on both, so each triples the number of states.
# With more than four live values, only the cheapest states are kept.
_MOST_STATES = 2 * 3**4


@dataclass(frozen=True)
class Option:
    """Layers `start` to `stop` of the run order, as one group. `ms` includes its repacks."""

    start: int
    stop: int
    placement: Placement
    ms: float


@dataclass(frozen=True)
class Costs:
    """`moves` has each possible copy's time, by the value's name and the device that it goes to."""

    options: Sequence[Option]
    moves: Mapping[tuple[str, str], float]
    switch_ms: float = 0.0


@dataclass(frozen=True)
class Path:
    """`changes` are the layers at which it changes device, starting from the CPU."""

    ms: float = 0.0
    options: tuple[Option, ...] = ()
    changes: tuple[int, ...] = ()


# The device that ran last, and a (name, device) pair for each copy of each live value.
_State = tuple[str, frozenset[tuple[str, str]]]


def shortest_paths(network: Network, costs: Costs, count: int = 1) -> list[Path]:
    """The best `count` paths that differ in some layer's device, cheapest first."""
    length = len(network.layers)
    last_read = dict.fromkeys(network.values, -1)
    last_read |= {name: at for at, layer in enumerate(network.run_order) for name in layer.inputs}
    starting: list[list[Option]] = [[] for _ in range(length)]
    for option in costs.options:
        starting[option.start].append(option)
    reached: list[dict[_State, dict[tuple[int, ...], Path]]] = [{} for _ in range(length + 1)]
    reached[0][CPU, frozenset((taken.name, CPU) for taken in network.inputs)] = {(): Path()}
    for start, options in enumerate(starting):
        states = [(state, _best(paths, count)) for state, paths in reached[start].items()]
        reached[start].clear()
        for (before, held), paths in heapq.nsmallest(_MOST_STATES, states, lambda s: s[1][0].ms):
            for option in options:
                device, members = option.placement.device, network.run_order[start : option.stop]
                made = {(layer.name, device) for layer in members}
                fetched = {(name, device) for layer in members for name in layer.inputs}
                fetched -= made | held
                ms = option.ms + sum(costs.moves.get(move, math.inf) for move in sorted(fetched))
                # The GPU runs the copies too, so a download alone also costs a switch.
                ms += costs.switch_ms * (before == CPU and (device != CPU or bool(fetched)))
                if device != CPU:
                    outputs = (x.name for x in members if x.name in network.output_shapes)
                    ms += sum(costs.moves.get((name, CPU), math.inf) for name in outputs)
                if ms == math.inf:
                    continue
                live = (each for each in held | made | fetched if last_read[each[0]] >= option.stop)
                rivals = reached[option.stop].setdefault((device, frozenset(live)), {})
                for path in paths:
                    changes = path.changes + (start,) * (device != before)
                    if changes not in rivals or path.ms + ms < rivals[changes].ms:
                        rivals[changes] = Path(path.ms + ms, (*path.options, option), changes)
    return _best(
        {k: path for paths in reached[length].values() for k, path in paths.items()}, count
    )


def _best(paths: dict[tuple[int, ...], Path], count: int) -> list[Path]:
    return heapq.nsmallest(count, paths.values(), lambda path: path.ms)


def placements_of(network: Network, path: Path) -> tuple[Placement, ...]:
    """Placements that the planner groups as the path does, with `fuse` off only where needed."""
    placements = [each.placement for each in path.options for _ in range(each.start, each.stop)]
    for before, option in pairwise(path.options):
        group = Group(before.placement, list(network.run_order[before.start : before.stop]))
        head = network.run_order[option.start]
        # A flatten that can join the group before it costs nothing there.
        if fits(network, group, head, option.placement) and head.type != "flatten":
            placements[option.start] = replace(option.placement, fuse=False)
    placed = dict(zip(network.run_order, placements, strict=True))
    return tuple(placed[layer] for layer in network.layers)
