"""Parts of plans that run on their own: a group of layers, or a value's move between devices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from bnn.kernels.device import Segment
from bnn.kernels.launch import Launch, Tensor
from bnn.kernels.layout import Layout
from bnn.layers import Layer
from bnn.network import Network
from bnn.operations import Concatenate, Reshape
from bnn.plan.fusion import Group, fits, fuse_layers
from bnn.plan.planner import Planner
from bnn.profiles import CPU, Placement

# Longer groups are offered only whole, so that their number grows no faster than the network.
_LONGEST_PART = 6


@dataclass(frozen=True, eq=False)
class Piece:
    """Steps, and the values that they read and write, by layer name.

    A move has no `layers`, and a flatten or concat that moves nothing has no `launches`.
    """

    layers: tuple[Layer, ...]
    placement: Placement
    launches: tuple[Launch, ...]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    @property
    def segment(self) -> Segment:
        buffers = (tensor.buffer for tensor in (*self.inputs.values(), *self.outputs.values()))
        return Segment(self.placement.device, self.launches, tuple(dict.fromkeys(buffers)))

    def under(self, placement: Placement) -> "Piece":
        """The same piece with another profile or kernel, on which no layout depends."""
        launches = tuple(replace(launch, placement=placement) for launch in self.launches)
        return replace(self, placement=placement, launches=launches)


class _Storage(NamedTuple):
    """How a whole network's plan stores each value. That of the last layer is the scores."""

    layouts: dict[str, Layout]
    extensions: dict[str, Layer]
    slices: dict[str, tuple[Layer, int]]


class PiecePlanner(Planner):
    """Plans each piece as `make_plan` would, had its inputs been computed on the same device."""

    def __init__(self, network: Network, precision: str) -> None:
        super().__init__(network, CPU, precision)
        self._storage: dict[tuple[str, bool], _Storage] = {}
        self._last = network.layers[-1].name

    def spans(self) -> Iterator[tuple[int, int]]:
        """The start and stop of each slice of `run_order` that can be one group."""
        network, start = self.network, 0
        for whole in fuse_layers(network, [Placement()] * len(network.layers)):
            if len(whole.members) > _LONGEST_PART:
                yield start, start + len(whole.members)
            start += len(whole.members)
        for start, head in enumerate(network.run_order):
            group = Group(Placement(), [head])
            yield start, start + 1
            for layer in network.run_order[start + 1 : start + _LONGEST_PART]:
                if not fits(network, group, layer, self.read_by):
                    break
                group.members.append(layer)
                yield start, start + len(group.members)

    def group(self, start: int, stop: int, placement: Placement) -> Piece:
        members = tuple(self.network.run_order[start:stop])
        names = [layer.name for layer in members]
        sources = [name for layer in members for name in layer.inputs if name not in names]
        inputs = self._begin(sources, placement)
        self._add(Group(placement, list(members)))
        outputs = {name: self.results[name] for name in names if name in self.results}
        if self._last in outputs:
            scores = self._storage_under(placement).layouts[self._last]
            outputs[self._last] = self._repacked(outputs[self._last], scores, placement)
        return Piece(members, placement, tuple(self.launches), inputs, outputs)

    def move(self, name: str, source: str, target: str) -> Piece:
        inputs = self._begin([name], Placement(source, fuse=False))
        moved = self._fetched(name, Placement(target), any_layout=True)
        gpu = Placement(source if target == CPU else target)
        return Piece((), gpu, tuple(self.launches), inputs, {name: moved})

    def _begin(self, names: list[str], placement: Placement) -> dict[str, Tensor]:
        """Start afresh, with just these values at hand."""
        layouts, self.extensions, self.slices = self._storage_under(placement)
        self.launches, self.copies, self.repacks, self.joins = [], {}, {}, {}
        self.results = {
            name: self._in_concat(name, placement)
            if name in self.slices or name in self.extensions
            else Tensor.new(placement.device, layouts[name])
            for name in names
        }
        return dict(self.results)

    def _storage_under(self, placement: Placement) -> _Storage:
        key = placement.device, placement.fuse
        if key not in self._storage:
            # Only these fuse, as they leave every layer's result in some buffer.
            kinds = (Reshape, Concatenate) if placement.fuse else (Reshape,)
            whole = Planner(self.network, placement.device, self.precision)
            plan = whole.plan(
                [
                    Placement(placement.device, fuse=isinstance(self.network.lowered(each), kinds))
                    for each in self.network.layers
                ]
            )
            layouts = {name: tensor.layout for name, tensor in plan.results.items()}
            self._storage[key] = _Storage(
                layouts | {self._last: plan.outputs[self._last].layout},
                whole.extensions,
                whole.slices,
            )
        return self._storage[key]
