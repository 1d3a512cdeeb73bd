"""The planner: fused groups become launches, with a copy or a repack wherever one is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from bnn import operations as ops
from bnn import pixels
from bnn.errors import ConfigError
from bnn.expressions import Operand, X, with_leaves
from bnn.kernels.devices import backend
from bnn.kernels.launch import Buffer, Launch, Tensor
from bnn.kernels.layout import Element, Layout
from bnn.layers import Layer
from bnn.network import Input, Network, TakesBytes
from bnn.plan import bitplanes, concats, matmuls, pools, storage
from bnn.plan.attention import fuse_attention
from bnn.plan.bands import as_band
from bnn.plan.coalescing import coalesce
from bnn.plan.flow import Flow
from bnn.plan.fusion import Group, fuse_layers, in_run_order
from bnn.plan.hoisting import hoist_map
from bnn.plan.inlining import gathers_as_slices, inline_map
from bnn.plan.projections import join_projections
from bnn.plan.thresholds import pool_before_step, threshold
from bnn.profiles import CPU, Placement, device_label
from bnn.values import Value


@dataclass(frozen=True)
class Plan:
    """`results` holds every value that some buffer keeps. It and `outputs` go by layer name."""

    launches: tuple[Launch, ...]
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    results: dict[str, Tensor]

    @property
    def ends(self) -> list[Buffer]:
        """The caller's arrays: the inputs, then the outputs."""
        return [*self.inputs.values(), *self.outputs.values()]


def make_plan(
    network: Network,
    placements: Sequence[Placement],
    home: str = CPU,
    precision: str = "fp32",
    takes_bytes: TakesBytes = False,
) -> Plan:
    """Plan for images that arrive on the device `home`, where the outputs must end up too.

    With `takes_bytes` they are uint8, which an input with a pixel scale scales first.
    """
    draft = Planner(network, home, precision).plan(placements, takes_bytes)
    flow = Flow(draft.launches, draft.ends, draft.results)
    gathers_as_slices(flow)
    for remove in (inline_map, coalesce, hoist_map):
        for at, launch in flow.maps():
            remove(flow, at, launch)
    fuse_attention(flow)
    join_projections(flow)
    launches = tuple(map(as_band, flow.launches.values()))
    return replace(draft, launches=launches, results=flow.results)


class Planner:
    """Drafts a plan group by group. `make_plan` then removes Maps between the groups."""

    def __init__(self, network: Network, home: str, precision: str) -> None:
        self.network = network
        self.home = home
        self.precision = precision
        self.launches: list[Launch] = []
        self.results: dict[str, Tensor] = {}
        self.copies: dict[tuple[Buffer, str], Buffer] = {}
        self.repacks: dict[tuple[Tensor, Layout], Tensor] = {}
        self.slices: dict[str, tuple[Layer, int]] = {}
        self.joins: dict[str, Buffer] = {}

    def plan(self, placements: Sequence[Placement], takes_bytes: TakesBytes = False) -> Plan:
        network, outputs = self.network, {}
        first, as_bytes = in_run_order(network, placements)[0], network.byte_inputs(takes_bytes)
        inputs = {x.name: self._add_input(x, x in as_bytes, first) for x in network.inputs}
        self.slices = concats.slices(network, placements, self.precision)
        for group in fuse_layers(network, placements):
            self._add(group)
            for name in (x.name for x in group.members if x.name in network.output_shapes):
                outputs[name] = self._moved(self._returned(name, group.placement), self.home).buffer
        in_order = {name: outputs[name] for name in network.output_shapes}
        return Plan(tuple(self.launches), inputs, in_order, self.results)

    def _add_input(self, taken: Input, as_bytes: bool, placement: Placement) -> Buffer:
        layout = replace(Layout.dense(taken.image_shape, taken.dtype), planar=taken.planar)
        given = self.results[taken.name] = Tensor.new(self.home, layout)
        if as_bytes and (scaling := pixels.scaling(taken)):
            given = Tensor.new(self.home, replace(layout, element="uint8"))
            floats = Layout.dense(layout.shape, "float32")
            scaled = self.results[taken.name] = Tensor.new(placement.device, floats)
            stages = tuple(ops.Elementwise((each.__name__, X, row)) for each, row in scaling)
            source = self._moved(given, placement.device)
            self.launches.append(Launch(ops.Map(), placement, (source,), scaled, stages=stages))
        return given.buffer

    def _returned(self, name: str, placement: Placement) -> Tensor:
        """An output, laid out as the caller's array is."""
        result = self.results[name]
        return self._repacked(result, Layout.dense(result.layout.shape, "float32"), placement)

    def _add(self, group: Group) -> None:
        head = self.network.lowered(group.members[0])
        if isinstance(head, ops.Concatenate):
            self._add_concat(group)
        elif isinstance(head, ops.Computation):
            self._add_fused(group, head)
        elif isinstance(head, ops.Stage | ops.Binarize | ops.Reshape):
            self._add_fused(group, ops.Map())
        else:
            assert_never(head)

    def _floats(self, placement: Placement) -> Element:
        return backend(placement.device).floats[self.precision]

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
            self.launches.append(Launch(ops.Copy(), gpu, (Tensor(buffer, buffer.layout),), copy))
            self.copies[buffer, device] = copy.buffer
            self.copies[copy.buffer, buffer.device] = buffer
        return Tensor(self.copies[buffer, device], tensor.layout)

    def _repacked(self, tensor: Tensor, layout: Layout, placement: Placement) -> Tensor:
        if tensor.layout == layout:
            return tensor
        if (tensor, layout) not in self.repacks:
            target = self.repacks[tensor, layout] = Tensor.new(placement.device, layout)
            self.launches.append(_writing(Launch(ops.Map(), placement, (tensor,)), target))
        return self.repacks[tensor, layout]

    def _fetched(self, name: str, placement: Placement, any_layout: bool = False) -> Tensor:
        """A layer's result on the placement's device, in a layout that all its kernels read."""
        tensor = self.results[name]
        layout = tensor.layout
        if layout.is_float and layout.element not in backend(placement.device).floats.values():
            wider = Layout.dense(layout.shape, "float32")
            tensor = self._repacked(tensor, wider, Placement(tensor.buffer.device))
        tensor = self._moved(tensor, placement.device)
        if layout.planar and not any_layout:
            return self._repacked(tensor, replace(layout, planar=False), placement)
        return tensor

    def _result(self, name: str, placement: Placement) -> Tensor:
        if name in self.slices:
            self.results[name] = self._in_concat(name, placement)
        else:
            self.results[name] = Tensor.new(placement.device, self._layout(name, placement))
        return self.results[name]

    def _layout(self, name: str, placement: Placement) -> Layout:
        value, readers = self.network.values[name], self.network.readers[name]
        layout = storage.stored_layout(value, self._floats(placement))
        if not readers and value.kind != "bits":
            layout = Layout.dense(value.shape, "float32")
        return storage.with_halo_for(layout, [*map(self.network.lowered, readers)])

    def _slice(self, buffer: Buffer, name: str, first: int) -> Tensor:
        shape = self.network.values[name].shape
        return Tensor(buffer, replace(buffer.layout, shape=shape, first_slot=first))

    def _joined(self, concat: Layer, placement: Placement) -> Buffer:
        """The buffer of a concat, which is that of the last one to extend it."""
        while concat.name in self.slices:
            concat, _ = self.slices[concat.name]
        if concat.name not in self.joins:
            layout = concats.joined_layout(self.network, concat, self._floats(placement))
            self.joins[concat.name] = Buffer(placement.device, layout)
        return self.joins[concat.name]

    def _in_concat(self, name: str, placement: Placement) -> Tensor:
        concat, first = self.slices[name]
        return self._slice(self._joined(concat, placement), name, first)

    def _add_concat(self, group: Group) -> None:
        (layer,), placement = group.members, group.placement
        buffer, names = self._joined(layer, placement), (layer.name,)
        self.results[layer.name], first = self._slice(buffer, layer.name, 0), 0
        sources = [self._fetched(name, placement) for name in layer.inputs]
        for name, source in zip(layer.inputs, sources, strict=True):
            part = self._slice(buffer, name, first)
            if source != part:
                self.launches.append(Launch(ops.Map(), placement, (source,), part, layers=names))
            first += source.layout.shape[2]

    def _add_fused(self, group: Group, operation: ops.Operation) -> None:
        head, placement = group.members[0], group.placement
        if not isinstance(operation, backend(placement.device).operations):
            raise ConfigError(
                f"{device_label(placement.device)} can't run layer {head.name} ({head.type})"
            )
        source = self.network.values[name := self._main_input(head)]
        tensor = self._fetched(name, placement, isinstance(operation, ops.Dot | ops.Map))
        names = tuple(layer.name for layer in group.members)
        launch = Launch(operation, placement, (tensor,), layers=names)
        if isinstance(operation, ops.Dot) and bitplanes.needs_planes(operation, source):
            launch, source = self._all_but_last_plane(launch, source), Value(source.shape, "bits")
        if isinstance(operation, ops.MatMul):
            launch = replace(launch, inputs=self._factors(head, operation, placement))
        if halves := pools.by_columns(launch):
            self.launches.append(halves[0])
            launch = halves[1]
        if self._is_reshape(head) and (flat := storage.flat_view(tensor.layout)):
            launch = launch.reading(Tensor(tensor.buffer, flat))
            if placement.fuse and head.name not in self.network.output_shapes:
                self.results[head.name] = launch.source
                return
        if isinstance(operation, ops.Gather) and (view := self._as_view(group, operation, tensor)):
            self.results[head.name] = view
            return
        for before, layer in zip([None, *group.members], group.members, strict=False):
            launch = self._with_layer(launch, layer, before)
        if isinstance(operation, ops.Dot):
            launch = self._with_operand(launch, source)
        self._add_with_results(launch, group)

    def _as_view(self, group: Group, gather: ops.Gather, source: Tensor) -> Tensor | None:
        """The result of a gather that only cuts a flat value into pixels, where that lies."""
        name, placement = group.members[0].name, group.placement
        is_free = placement.fuse and len(group.members) == 1 and self.network.readers[name]
        if not is_free or name in self.slices or name in self.network.output_shapes:
            return None
        layout = self._layout(name, placement)
        is_same = source.layout == source.buffer.layout == storage.flat_view(layout)
        return Tensor(source.buffer, layout) if is_same and gather.unflattens else None

    def _main_input(self, layer: Layer) -> str:
        """The one that a launch walks over. A stage's others may repeat to match it."""
        if not isinstance(self.network.lowered(layer), ops.Elementwise):
            return layer.inputs[0]
        return max(layer.inputs, key=lambda name: self.network.values[name].size)

    def _factors(
        self, layer: Layer, product: ops.MatMul, placement: Placement
    ) -> tuple[Tensor, Tensor]:
        """A MatMul's inputs, laid out for its kernel."""
        first, second, result = (self.network.values[x] for x in (*layer.inputs, layer.name))
        gather, layout = matmuls.as_weights(product, first, second, result.channels)
        rows, held = (self._fetched(name, placement) for name in layer.inputs)
        if layout.element == "bit":  # a concat holds its bits as bytes
            rows, held = (self._packed(each, placement) for each in (rows, held))
        dense = Layout.dense(second.shape, held.layout.element, held.layout.offset)
        in_a_row = replace(dense, shape=(1, second.size // second.channels, second.channels))
        source = Tensor(self._repacked(held, dense, placement).buffer, in_a_row)
        target = Tensor.new(placement.device, layout)
        self.launches.append(_writing(Launch(gather, placement, (source,)), target))
        return rows, target

    def _packed(self, bits: Tensor, placement: Placement) -> Tensor:
        if bits.layout.element == "bit":
            return bits
        return self._repacked(bits, Layout.dense(bits.layout.shape, "bit"), placement)

    def _is_reshape(self, layer: Layer) -> bool:
        return isinstance(self.network.lowered(layer), ops.Reshape)

    def _with_operand(self, launch: Launch, source: Value) -> Launch:
        dot, held, placement = launch.operation, launch.source, launch.placement
        assert isinstance(dot, ops.Dot)
        layout = storage.operand_layout(dot, source, held.layout, placement.device, self.precision)
        return launch.reading(self._repacked(held, layout, placement))

    def _with_layer(self, launch: Launch, layer: Layer, before: Layer | None) -> Launch:
        """The launch, extended to compute one more layer of its group."""
        values, dot = self.network.values, launch.operation
        match lowered := self.network.lowered(layer):
            case ops.Elementwise():
                return self._with_expression(launch, layer, lowered, before)
            case ops.Levels():
                return replace(launch, stages=(*launch.stages, lowered))
            case ops.Binarize():
                bounds = threshold(lowered, values[layer.inputs[0]], as_float=bool(launch.stages))
                return replace(launch, threshold=bounds)
            case ops.Pool(window) if before and isinstance(dot, ops.Dot):
                if isinstance(step := self.network.lowered(before), ops.Binarize):
                    weights, step = pool_before_step(dot.weights, step)
                    bounds = threshold(step, values[before.inputs[0]], as_float=False)
                    dot, launch = replace(dot, weights=weights), replace(launch, threshold=bounds)
                return replace(launch, operation=replace(dot, pool=window.size))
        if isinstance(lowered, ops.Computation | ops.Reshape | ops.Concatenate):
            return launch  # its operation, or a view of its result
        assert_never(lowered)

    def _with_expression(
        self, launch: Launch, layer: Layer, stage: ops.Elementwise, before: Layer | None
    ) -> Launch:
        """The input that the launch has just computed becomes X, and it fetches the others."""
        own = layer.inputs.index(before.name if before else self._main_input(layer))
        operands, inputs = {own: X}, list(launch.inputs)
        for index, name in enumerate(layer.inputs):
            if index != own:
                operands[index] = Operand(len(inputs))
                inputs.append(self._fetched(name, launch.placement))
        expression = with_leaves(
            stage.expression, lambda x: operands[x.index] if isinstance(x, Operand) else x
        )
        stages = (*launch.stages, ops.Elementwise(expression))
        return replace(launch, inputs=tuple(inputs), stages=stages)

    def _add_with_results(self, launch: Launch, group: Group) -> None:
        *members, last = group.members
        if members and self._is_reshape(last):
            written = self._result(members[-1].name, group.placement)
            flat = storage.flat_view(written.layout)
            assert flat
            self.results[last.name] = Tensor(written.buffer, flat)
        else:
            written = self._result(last.name, group.placement)
        launch = _writing(launch, written)
        for layer in members:
            if self.network.uses(layer.name) > 1:
                launch = _writing(launch, self._result(layer.name, group.placement))
        self.launches.append(launch)

    def _all_but_last_plane(self, launch: Launch, source: Value) -> Launch:
        """Add the launches for a multi-bit Dot's terms, and return the one that ends the sum."""
        dot = launch.operation
        assert isinstance(dot, ops.Dot)
        device = launch.placement.device
        terms, constant = bitplanes.split(dot.weights, source, dot.pad_value)
        planes = {term.plane: launch.source for term in terms}
        if source.kind != "bits":
            layout = replace(Layout.dense(source.shape, "bit"), halo=dot.window.padding)
            for index in planes:
                planes[index] = Tensor.new(device, layout)
                stages = (ops.Elementwise(("bit", ("subtract", X, source.low), index)),)
                self.launches.append(
                    replace(launch, operation=ops.Map(), stages=stages, bits=planes[index])
                )
        sums = Layout.dense(self.network.values[launch.layers[0]].shape, "float32")
        partial = None
        for term in terms:
            rest = Operand(1) if partial else constant
            term_launch = replace(
                launch,
                operation=replace(dot, weights=term.weights, pad_value=term.pad_value),
                inputs=(planes[term.plane], partial) if partial else (planes[term.plane],),
                stages=(ops.Elementwise(("add", ("multiply", X, term.factor), rest)),),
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
