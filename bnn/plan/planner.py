"""The planner: fused groups become launches, with a copy or a repack wherever one is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnn import layers, operations, pixels
from bnn.kernels.launch import Buffer, Launch, Tensor
from bnn.kernels.layout import Element, Layout
from bnn.network import INPUT, Network
from bnn.plan import bitplanes, concats, lowering, storage
from bnn.plan.fusion import POINTWISE, Group, fuse_layers, readers
from bnn.profiles import CPU, Placement
from bnn.values import Value


@dataclass(frozen=True)
class Plan:
    """`results` holds, by layer name, every output that some buffer keeps."""

    launches: tuple[Launch, ...]
    input: Buffer
    scores: Buffer
    results: dict[str, Tensor]


def make_plan(
    network: Network,
    placements: Sequence[Placement],
    home: str = CPU,
    precision: str = "fp32",
    takes_bytes: bool = False,
) -> Plan:
    """Plan for images that arrive on the device `home`, where the scores must end up too.

    With `takes_bytes` they are uint8, which a network with a pixel scale scales first.
    """
    return Planner(network, home, precision).plan(placements, takes_bytes)


class Planner:
    def __init__(self, network: Network, home: str, precision: str) -> None:
        self.network = network
        self.home = home
        self.precision = precision
        self.read_by = readers(network)
        self.launches: list[Launch] = []
        given = Layout.dense(network.input.image_shape, network.input.dtype)
        self.results = {INPUT: Tensor.new(home, replace(given, planar=network.input.planar))}
        self.copies: dict[tuple[Buffer, str], Buffer] = {}
        self.repacks: dict[tuple[Tensor, Layout], Tensor] = {}
        self.extensions: dict[str, layers.Layer] = {}
        self.slices: dict[str, tuple[layers.Layer, int]] = {}
        self.joins: dict[str, Buffer] = {}

    def plan(self, placements: Sequence[Placement], takes_bytes: bool = False) -> Plan:
        given = self.results[INPUT]
        if takes_bytes and (scaling := pixels.scaling(self.network.input)):
            given = Tensor.new(self.home, replace(given.layout, element="uint8"))
            first = placements[0]
            scaled = Tensor.new(first.device, Layout.dense(given.layout.shape, "float32"))
            stages = tuple(lowering.pixel_stage(*each) for each in scaling)
            source = self._moved(given, first.device)
            self.launches.append(Launch(operations.Map(), first, source, scaled, stages=stages))
            self.results[INPUT] = scaled
        self.extensions = concats.extensions(self.network, placements, self.precision)
        self.slices = concats.slices(self.network, placements, self.precision)
        for group in fuse_layers(self.network, placements):
            self._add(group)
        last = self.results[self.network.layers[-1].name]
        scores = self._repacked(last, Layout.dense(last.layout.shape, "float32"), placements[-1])
        scores = self._moved(scores, self.home)
        return Plan(tuple(self.launches), given.buffer, scores.buffer, self.results)

    def _add(self, group: Group) -> None:
        if isinstance(group.members[0], layers.Concat):
            self._add_concat(group)
        else:
            self._add_fused(group)

    def _floats(self, placement: Placement) -> Element:
        return storage.float_type(placement, self.precision)

    def _moved(self, tensor: Tensor, device: str) -> Tensor:
        """The tensor on `device`. Between two GPUs it travels by way of the host."""
        if tensor.buffer.device == device:
            return tensor
        if CPU not in (tensor.buffer.device, device):
            return self._moved(self._moved(tensor, CPU), device)
        buffer = tensor.buffer
        if (buffer, device) not in self.copies:
            copy = Tensor.new(device, buffer.layout)
            gpu = Placement(buffer.device if device == CPU else device)
            self.launches.append(
                Launch(operations.Copy(), gpu, Tensor(buffer, buffer.layout), value=copy)
            )
            self.copies[buffer, device] = copy.buffer
            self.copies[copy.buffer, buffer.device] = buffer
        return Tensor(self.copies[buffer, device], tensor.layout)

    def _repacked(self, tensor: Tensor, layout: Layout, placement: Placement) -> Tensor:
        if tensor.layout == layout:
            return tensor
        if (tensor, layout) not in self.repacks:
            target = self.repacks[tensor, layout] = Tensor.new(placement.device, layout)
            self.launches.append(_writing(Launch(operations.Map(), placement, tensor), target))
        return self.repacks[tensor, layout]

    def _fetched(self, name: str, placement: Placement, any_layout: bool = False) -> Tensor:
        """A layer's result on the placement's device, in a layout that all its kernels read."""
        tensor = self.results[name]
        layout = tensor.layout
        if layout.element == "float16" and not placement.on_gpu:
            wider = Layout.dense(layout.shape, "float32")
            tensor = self._repacked(tensor, wider, Placement(tensor.buffer.device))
        tensor = self._moved(tensor, placement.device)
        if layout.planar and not any_layout:
            return self._repacked(tensor, replace(layout, planar=False), placement)
        return tensor

    def _result(self, name: str, placement: Placement) -> Tensor:
        if name in self.slices:
            self.results[name] = self._in_concat(name, placement)
            return self.results[name]
        value = self.network.values[name]
        layout = storage.stored_layout(value, self._floats(placement))
        if not self.read_by[name] and value.kind != "bits":
            layout = Layout.dense(value.shape, "float32")
        layout = storage.with_halo_for(layout, self.read_by[name])
        self.results[name] = Tensor.new(placement.device, layout)
        return self.results[name]

    def _slice(self, buffer: Buffer, name: str, first: int) -> Tensor:
        shape = self.network.values[name].shape
        return Tensor(buffer, replace(buffer.layout, shape=shape, first_slot=first))

    def _joined(self, concat: layers.Layer, placement: Placement) -> Buffer:
        """The buffer of a concat, and of all that extend it."""
        if concat.name not in self.joins:
            chain = [concat]
            while chain[-1].name in self.extensions:
                chain.append(self.extensions[chain[-1].name])
            layout = concats.joined_layout(self.network, chain[-1], self._floats(placement))
            # A layer may have written into a later concat of the chain already.
            buffer = self.joins.get(chain[-1].name) or Buffer(placement.device, layout)
            self.joins.update((each.name, buffer) for each in chain)
        return self.joins[concat.name]

    def _in_concat(self, name: str, placement: Placement) -> Tensor:
        """Where a value lies that is one of the `slices`, or that a later concat extends."""
        concat, first = self.slices.get(name) or (self.extensions[name], 0)
        return self._slice(self._joined(concat, placement), name, first)

    def _add_concat(self, group: Group) -> None:
        (layer,), placement = group.members, group.placement
        buffer = self._joined(layer, placement)
        self.results[layer.name], first = self._slice(buffer, layer.name, 0), 0
        sources = [self._fetched(name, placement) for name in layer.inputs]
        for name, source in zip(layer.inputs, sources, strict=True):
            part = self._slice(buffer, name, first)
            if source != part:
                self.launches.append(
                    Launch(operations.Map(), placement, source, part, layers=(layer.name,))
                )
            first += source.layout.shape[2]

    def _add_fused(self, group: Group) -> None:
        head, placement = group.members[0], group.placement
        source = self.network.values[head.inputs[0]]
        operation = lowering.operation(head, source)
        launch = Launch(
            operation,
            placement,
            self._fetched(
                head.inputs[0], placement, isinstance(operation, operations.Dot | operations.Map)
            ),
            layers=tuple(layer.name for layer in group.members),
        )
        if isinstance(head, layers.Weighted) and bitplanes.needs_planes(head, source):
            launch, source = self._all_but_last_plane(launch, source), Value(source.shape, "bits")
        if isinstance(head, layers.Flatten) and (flat := storage.flat_view(launch.source.layout)):
            launch = replace(launch, source=Tensor(launch.source.buffer, flat))
            if placement.fuse and self.read_by[head.name]:
                self.results[head.name] = launch.source
                return
        for before, layer in zip([None, *group.members], group.members, strict=False):
            launch = self._with_layer(launch, layer, before)
        if isinstance(launch.operation, operations.Dot):
            launch = self._with_operand(launch, source)
        self._add_with_results(launch, group)

    def _with_operand(self, launch: Launch, source: Value) -> Launch:
        assert isinstance(launch.operation, operations.Dot)
        floats = self._floats(launch.placement)
        layout = storage.operand_layout(launch.operation, source, launch.source.layout, floats)
        return replace(launch, source=self._repacked(launch.source, layout, launch.placement))

    def _with_layer(
        self, launch: Launch, layer: layers.Layer, before: layers.Layer | None
    ) -> Launch:
        """The launch, extended to compute one more layer of its group."""
        source = self.network.values[layer.inputs[0]]
        if isinstance(layer, layers.Add):
            other = layer.inputs[0 if before and layer.inputs[1] == before.name else 1]
            launch = replace(launch, addend=self._fetched(other, launch.placement))
        if isinstance(layer, POINTWISE):
            return replace(launch, stages=(*launch.stages, lowering.stage(layer, source.channels)))
        if isinstance(layer, layers.Step):
            as_float = bool(launch.stages)
            threshold = lowering.threshold(layer.thresholds, layer.below, source, as_float)
            return replace(launch, threshold=threshold)
        if isinstance(layer, layers.MaxPool) and isinstance(launch.operation, operations.Dot):
            dot = replace(launch.operation, pool=layer.size)
            if isinstance(before, layers.Step):
                weights, thresholds, below = lowering.pool_before_step(dot.weights, before)
                sums = self.network.values[before.inputs[0]]
                threshold = lowering.threshold(thresholds, below, sums, as_float=False)
                return replace(launch, operation=replace(dot, weights=weights), threshold=threshold)
            return replace(launch, operation=dot)
        return launch

    def _add_with_results(self, launch: Launch, group: Group) -> None:
        *members, last = group.members
        if members and isinstance(last, layers.Flatten):
            written = self._result(members[-1].name, group.placement)
            flat = storage.flat_view(written.layout)
            assert flat
            self.results[last.name] = Tensor(written.buffer, flat)
        else:
            written = self._result(last.name, group.placement)
        launch = _writing(launch, written)
        for layer in members:
            if len(self.read_by[layer.name]) > 1:
                launch = _writing(launch, self._result(layer.name, group.placement))
        self.launches.append(launch)

    def _all_but_last_plane(self, launch: Launch, source: Value) -> Launch:
        """Add the launches for a multi-bit Dot's terms, and return the one that completes the sum."""
        dot = launch.operation
        assert isinstance(dot, operations.Dot)
        device = launch.placement.device
        terms, constant = bitplanes.split(dot.weights, source, dot.pad_value)
        planes = {term.plane: launch.source for term in terms}
        if source.kind != "bits":
            layout = replace(Layout.dense(source.shape, "bit"), halo=dot.window.padding)
            for index in planes:
                planes[index] = Tensor.new(device, layout)
                stages = (operations.Plane(index, source.low),)
                self.launches.append(
                    replace(launch, operation=operations.Map(), stages=stages, bits=planes[index])
                )
        sums = Layout.dense(self.network.values[launch.layers[0]].shape, "float32")
        partial = None
        for term in terms:
            scale = np.full(len(constant), term.factor, np.float32)
            shift = (0 * constant if partial else constant).astype(np.float32)
            term_launch = replace(
                launch,
                operation=replace(dot, weights=term.weights, pad_value=term.pad_value),
                source=planes[term.plane],
                stages=(
                    operations.Affine(scale, shift),
                    *([operations.Residual()] if partial else []),
                ),
                addend=partial,
            )
            term_launch = self._with_operand(term_launch, Value(source.shape, "bits"))
            if term is not terms[-1]:
                partial = Tensor.new(device, sums)
                self.launches.append(replace(term_launch, value=partial))
        return term_launch


def _writing(launch: Launch, target: Tensor) -> Launch:
    if target.layout.element == "bit":
        return replace(launch, bits=target)
    return replace(launch, value=target)
