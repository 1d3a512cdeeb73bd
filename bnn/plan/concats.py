"""How concats are stored. Those of a dense block share a buffer, and copy only what is new."""

from collections.abc import Sequence
from dataclasses import replace

from bnn import layers
from bnn.kernels.layout import Element, Layout
from bnn.network import Network
from bnn.plan import storage
from bnn.plan.fusion import readers
from bnn.profiles import Placement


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
