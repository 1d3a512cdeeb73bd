"""Looking inside a network: its layers by name, and a network that returns their values."""

from collections.abc import Iterable

from bnn.errors import ConfigError
from bnn.layers import Layer
from bnn.network import Network, Output


def named_layers(network: Network, names: Iterable[str]) -> list[Layer]:
    """Each once, in the order given. A lone name may come bare."""
    known = {layer.name: layer for layer in network.layers}
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ConfigError(
                f"there is no layer {name!r}; they go from {network.layers[0].name} to "
                f"{network.layers[-1].name}, and `bnn info NET --all-layers` lists them"
            )
    if not names:
        raise ConfigError("name at least one layer")
    return [known[name] for name in dict.fromkeys(names)]


def returning(network: Network, names: tuple[str, ...]) -> Network:
    """The layers that these need, with each of these as an NHWC output."""
    needed = set(names)
    for layer in reversed(network.layers):
        if layer.name in needed:
            needed.update(layer.inputs)
    return Network(
        network.input,
        [layer for layer in network.layers if layer.name in needed],
        outputs=[Output(name, name, network.values[name].shape) for name in names],
        other_inputs=network.other_inputs,
    )
