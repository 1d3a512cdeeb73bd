"""How concats are stored. Layers write into them in place, and a dense block's share a buffer."""

from collections.abc import Sequence
from dataclasses import replace

from bnn import layers
from bnn.kernels.layout import Element, Layout
from bnn.network import Network
from bnn.plan import storage
from bnn.plan.fusion import readers
from bnn.profiles import Placement

_WHOLE_STORE = 8  # channels; a store to a ragged slice may spill zeros into the next


def joined_layout(network: Network, concat: layers.Layer, floats: Element) -> Layout:
    value = network.values[concat.name]
    # Slices of bits would share words, so they are joined as bytes.
    joined = replace(value, kind="integer") if value.kind == "bits" else value
    parts = [network.values[name] for name in concat.inputs]
    return storage.stored_layout(joined, storage.float_element(parts, floats))


def extensions(
    network: Network, placements: Sequence[Placement], precision: str
) -> dict[str, layers.Layer]:
    """By a concat's name, the later one that adds its other inputs to the same buffer."""
    placed = dict(zip((layer.name for layer in network.layers), placements, strict=True))
    # The last layer's buffer may be the caller's array of scores.
    concats = {each.name: each for each in network.layers[:-1] if isinstance(each, layers.Concat)}
    read_by = readers(network)
    found: dict[str, layers.Layer] = {}
    for later in concats.values():
        earlier = concats.get(later.inputs[0])
        if not earlier or not placed[later.name].fuse:
            continue
        placement = placed[earlier.name]
        floats = storage.float_type(placement, precision)
        start, whole = (joined_layout(network, each, floats) for each in (earlier, later))
        # A copy to another device would take the whole buffer, and a product reads whole pixels.
        reads_a_slice = all(
            placed[reader.name].device == placement.device
            and not isinstance(reader, layers.Weighted)
            for reader in read_by[earlier.name]
        )
        if reads_a_slice and (start.element, start.offset) == (whole.element, whole.offset):
            found.setdefault(earlier.name, later)
    return found


def slices(
    network: Network, placements: Sequence[Placement], precision: str
) -> dict[str, tuple[layers.Layer, int]]:
    """By a layer's name, the concat that it writes to in place, and its first channel there."""
    placed = dict(zip((layer.name for layer in network.layers), placements, strict=True))
    writers = {layer.name for layer in network.layers if layer.type not in ("concat", "flatten")}
    read_by = readers(network)
    found: dict[str, tuple[layers.Layer, int]] = {}
    for concat in network.layers[:-1]:
        placement, first = placed[concat.name], 0
        if not (isinstance(concat, layers.Concat) and placement.fuse):
            continue
        floats = storage.float_type(placement, precision)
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
