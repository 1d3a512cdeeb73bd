"""How concats are stored. Layers write into them in place, and a dense block's share a buffer."""

from collections.abc import Sequence
from dataclasses import replace

from bnn.kernels.devices import backend
from bnn.kernels.layout import Element, Layout
from bnn.layers import Layer
from bnn.network import Network
from bnn.operations import Concatenate, Dot, Reshape
from bnn.plan import storage
from bnn.plan.fusion import by_name, readers
from bnn.profiles import Placement

_WHOLE_STORE = 8  # channels; a store to a ragged slice may spill zeros into the next


def joined_layout(network: Network, concat: Layer, floats: Element) -> Layout:
    value = network.values[concat.name]
    # Slices of bits would share words, so they are joined as bytes.
    joined = replace(value, kind="integer") if value.kind == "bits" else value
    parts = [network.values[name] for name in concat.inputs]
    return storage.stored_layout(joined, storage.float_element(parts, floats))


def _concats(network: Network) -> list[Layer]:
    """The last layer is left out, as its buffer may be the caller's array of scores."""
    inner = network.run_order[:-1]
    return [layer for layer in inner if isinstance(network.lowered(layer), Concatenate)]


def extensions(
    network: Network, placements: Sequence[Placement], precision: str
) -> dict[str, Layer]:
    """By a concat's name, the later one that adds its other inputs to the same buffer."""
    placed = by_name(network, placements)
    concats = {each.name: each for each in _concats(network)}
    read_by = readers(network)
    found: dict[str, Layer] = {}
    for later in concats.values():
        earlier = concats.get(later.inputs[0])
        if not earlier or not placed[later.name].fuse:
            continue
        placement = placed[earlier.name]
        floats = backend(placement.device).floats[precision]
        start, whole = (joined_layout(network, each, floats) for each in (earlier, later))
        # A copy to another device would take the whole buffer, and a product reads whole pixels.
        reads_a_slice = all(
            placed[reader.name].device == placement.device
            and not isinstance(network.lowered(reader), Dot)
            for reader in read_by[earlier.name]
        )
        if reads_a_slice and (start.element, start.offset) == (whole.element, whole.offset):
            found.setdefault(earlier.name, later)
    return found


def slices(
    network: Network, placements: Sequence[Placement], precision: str
) -> dict[str, tuple[Layer, int]]:
    """By a layer's name, the concat that it writes to in place, and its first channel there."""
    placed = by_name(network, placements)
    views = Concatenate | Reshape
    writers = {each.name for each in network.layers if not isinstance(network.lowered(each), views)}
    read_by = readers(network)
    found: dict[str, tuple[Layer, int]] = {}
    for concat in _concats(network):
        placement, first = placed[concat.name], 0
        if not placement.fuse:
            continue
        floats = backend(placement.device).floats[precision]
        element = joined_layout(network, concat, floats).element
        for name in concat.inputs:
            value = network.values[name]
            if (
                name in writers
                and len(read_by[name]) == 1
                and placed[name].device == placement.device
                and storage.stored_layout(value, floats).element == element
                and first % _WHOLE_STORE == value.channels % _WHOLE_STORE == 0
            ):
                found[name] = concat, first
            first += value.channels
    return found
