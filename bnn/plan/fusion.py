"""Which neighbouring layers run as one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bnn import layers
from bnn.network import Network
from bnn.packing import WORD_BITS
from bnn.plan.bitplanes import needs_planes
from bnn.profiles import Placement

POINTWISE = (layers.Scale, layers.Relu, layers.Prelu, layers.Add, layers.Quantize)
_MOST_LAYERS = 12  # a kernel grows with each of its stages


@dataclass
class Group:
    """Consecutive layers, each reading the one before, that one kernel computes."""

    placement: Placement
    members: list[layers.Layer] = field(default_factory=list)

    def find(self, *kinds: type[layers.Layer]) -> list[layers.Layer]:
        return [layer for layer in self.members if isinstance(layer, kinds)]


def readers(network: Network) -> dict[str, list[layers.Layer]]:
    found: dict[str, list[layers.Layer]] = {name: [] for name in network.values}
    for layer in network.layers:
        for name in layer.inputs:
            found[name].append(layer)
    return found


def fuse_layers(network: Network, placements: Sequence[Placement]) -> list[Group]:
    """Grow each group for as long as the next layer shares its device and profile, and fits."""
    read_by = readers(network)
    groups: list[Group] = []
    for layer, placement in zip(network.layers, placements, strict=True):
        last = groups[-1] if groups else None
        if not (
            last
            and placement.fuse
            and (placement.device, placement.profile)
            == (last.placement.device, last.placement.profile)
            and fits(network, last, layer, len(read_by[last.members[-1].name]))
        ):
            groups.append(Group(placement))
        groups[-1].members.append(layer)
    return groups


def fits(network: Network, group: Group, layer: layers.Layer, reader_count: int) -> bool:
    head, last = group.members[0], group.members[-1]
    source = network.values[last.name]
    if last.name not in layer.inputs or group.find(layers.Flatten, layers.Concat, layers.Softmax):
        return False
    if isinstance(layer, layers.Step):
        # A step alone may share its input: the kernel then stores both the value and the bits.
        return source.kind != "bits"
    if reader_count > 1 or len(group.members) >= _MOST_LAYERS:
        return False
    if isinstance(layer, layers.Flatten):
        moves_nothing = source.channels % WORD_BITS == 0 or source.shape[:2] == (1, 1)
        return source.kind != "bits" or moves_nothing
    by_planes = isinstance(head, layers.Weighted) and needs_planes(
        head, network.values[head.inputs[0]]
    )
    if isinstance(layer, layers.MaxPool):
        window = layer.window
        return (
            isinstance(head, layers.Conv)
            and not by_planes
            and (last is head or _only_step_follows(network, group))
            and window.size == window.stride
            and not any(window.padding)
        )
    # A step has one addend, and the partial sums of planes arrive as that.
    if isinstance(layer, layers.Add) and (by_planes or group.find(layers.Add)):
        return False
    return isinstance(layer, POINTWISE) and source.kind != "bits"


def _only_step_follows(network: Network, group: Group) -> bool:
    """Whether the group is a convolution and a step that alone reads it."""
    head, *rest = group.members
    return [layer.type for layer in rest] == ["step"] and len(readers(network)[head.name]) == 1
