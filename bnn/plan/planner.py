"""The planner: fused groups become steps, with a copy or a repack wherever one is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnn import layers, pixels
from bnn.kernels import steps
from bnn.kernels.layout import Element, Layout
from bnn.kernels.steps import Buffer, Step, Tensor
from bnn.network import INPUT, Network
from bnn.plan import bitplanes, concats, lowering, storage
from bnn.plan.fusion import POINTWISE, Group, fuse_layers, readers
from bnn.profiles import CPU, Placement
from bnn.values import Value


@dataclass(frozen=True)
class Plan:
    """`results` holds, by layer name, every output that some buffer keeps."""

    steps: tuple[Step, ...]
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
        self.steps: list[Step] = []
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
            self.steps.append(Step(steps.Map(), first, source, scaled, stages=stages))
            self.results[INPUT] = scaled
        self.extensions = concats.extensions(self.network, placements, self.precision)
        self.slices = concats.slices(self.network, placements, self.precision)
        for group in fuse_layers(self.network, placements):
            self._add(group)
        last = self.results[self.network.layers[-1].name]
        scores = self._repacked(last, Layout.dense(last.layout.shape, "float32"), placements[-1])
        scores = self._moved(scores, self.home)
        return Plan(tuple(self.steps), given.buffer, scores.buffer, self.results)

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
            self.steps.append(Step(steps.Copy(), gpu, Tensor(buffer, buffer.layout), value=copy))
            self.copies[buffer, device] = copy.buffer
            self.copies[copy.buffer, buffer.device] = buffer
        return Tensor(self.copies[buffer, device], tensor.layout)

    def _repacked(self, tensor: Tensor, layout: Layout, placement: Placement) -> Tensor:
        if tensor.layout == layout:
            return tensor
        if (tensor, layout) not in self.repacks:
            target = self.repacks[tensor, layout] = Tensor.new(placement.device, layout)
            self.steps.append(_writing(Step(steps.Map(), placement, tensor), target))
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
                self.steps.append(Step(steps.Map(), placement, source, part, layers=(layer.name,)))
            first += source.layout.shape[2]

    def _add_fused(self, group: Group) -> None:
        head, placement = group.members[0], group.placement
        source = self.network.values[head.inputs[0]]
        operation = lowering.operation(head, source)
        step = Step(
            operation,
            placement,
            self._fetched(head.inputs[0], placement, isinstance(operation, steps.Dot | steps.Map)),
            layers=tuple(layer.name for layer in group.members),
        )
        if isinstance(head, layers.Weighted) and bitplanes.needs_planes(head, source):
            step, source = self._all_but_last_plane(step, source), Value(source.shape, "bits")
        if isinstance(head, layers.Flatten) and (flat := storage.flat_view(step.source.layout)):
            step = replace(step, source=Tensor(step.source.buffer, flat))
            if placement.fuse and self.read_by[head.name]:
                self.results[head.name] = step.source
                return
        for before, layer in zip([None, *group.members], group.members, strict=False):
            step = self._with_layer(step, layer, before)
        if isinstance(step.operation, steps.Dot):
            step = self._with_operand(step, source)
        self._add_with_results(step, group)

    def _with_operand(self, step: Step, source: Value) -> Step:
        assert isinstance(step.operation, steps.Dot)
        floats = self._floats(step.placement)
        layout = storage.operand_layout(step.operation, source, step.source.layout, floats)
        return replace(step, source=self._repacked(step.source, layout, step.placement))

    def _with_layer(self, step: Step, layer: layers.Layer, before: layers.Layer | None) -> Step:
        """The step, extended to compute one more layer of its group."""
        source = self.network.values[layer.inputs[0]]
        if isinstance(layer, layers.Add):
            other = layer.inputs[0 if before and layer.inputs[1] == before.name else 1]
            step = replace(step, addend=self._fetched(other, step.placement))
        if isinstance(layer, POINTWISE):
            return replace(step, stages=(*step.stages, lowering.stage(layer, source.channels)))
        if isinstance(layer, layers.Step):
            as_float = bool(step.stages)
            threshold = lowering.threshold(layer.thresholds, layer.below, source, as_float)
            return replace(step, threshold=threshold)
        if isinstance(layer, layers.MaxPool) and isinstance(step.operation, steps.Dot):
            dot = replace(step.operation, pool=layer.size)
            if isinstance(before, layers.Step):
                weights, thresholds, below = lowering.pool_before_step(dot.weights, before)
                sums = self.network.values[before.inputs[0]]
                threshold = lowering.threshold(thresholds, below, sums, as_float=False)
                return replace(step, operation=replace(dot, weights=weights), threshold=threshold)
            return replace(step, operation=dot)
        return step

    def _add_with_results(self, step: Step, group: Group) -> None:
        *members, last = group.members
        if members and isinstance(last, layers.Flatten):
            written = self._result(members[-1].name, group.placement)
            flat = storage.flat_view(written.layout)
            assert flat
            self.results[last.name] = Tensor(written.buffer, flat)
        else:
            written = self._result(last.name, group.placement)
        step = _writing(step, written)
        for layer in members:
            if len(self.read_by[layer.name]) > 1:
                step = _writing(step, self._result(layer.name, group.placement))
        self.steps.append(step)

    def _all_but_last_plane(self, step: Step, source: Value) -> Step:
        """Add the steps for a multi-bit Dot's terms, and return the one that completes the sum."""
        dot = step.operation
        assert isinstance(dot, steps.Dot)
        device = step.placement.device
        terms, constant = bitplanes.split(dot.weights, source, dot.pad_value)
        planes = {term.plane: step.source for term in terms}
        if source.kind != "bits":
            layout = replace(Layout.dense(source.shape, "bit"), halo=dot.window.padding)
            for index in planes:
                planes[index] = Tensor.new(device, layout)
                stages = (steps.Plane(index, source.low),)
                self.steps.append(
                    replace(step, operation=steps.Map(), stages=stages, bits=planes[index])
                )
        sums = Layout.dense(self.network.values[step.layers[0]].shape, "float32")
        partial = None
        for term in terms:
            scale = np.full(len(constant), term.factor, np.float32)
            shift = (0 * constant if partial else constant).astype(np.float32)
            term_step = replace(
                step,
                operation=replace(dot, weights=term.weights, pad_value=term.pad_value),
                source=planes[term.plane],
                stages=(steps.Affine(scale, shift), *([steps.Residual()] if partial else [])),
                addend=partial,
            )
            term_step = self._with_operand(term_step, Value(source.shape, "bits"))
            if term is not terms[-1]:
                partial = Tensor.new(device, sums)
                self.steps.append(replace(term_step, value=partial))
        return term_step


def _writing(step: Step, target: Tensor) -> Step:
    if target.layout.element == "bit":
        return replace(step, bits=target)
    return replace(step, value=target)
