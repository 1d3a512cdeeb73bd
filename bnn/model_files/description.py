"""From model.yaml to a network and back. The arrays come from elsewhere."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np

from bnn.errors import LayerError, ModelError
from bnn.layers import LAYER_TYPES, Layer
from bnn.layers.keys import Array, LayerKeys
from bnn.model_files.schema import FORMAT_VERSION, InputKeys, ModelKeys, PixelKeys
from bnn.network import INPUT, MAX_LAYERS, WHITE, Input, Network, PixelScale, checked_output
from bnn.values import Value, shape_text
from bnn.yaml_files import Document, brief, choose, inline

MAX_PARAMETERS = 1 << 28


class Parameters(Protocol):
    """A source of each layer's arrays, asked in the layers' order."""

    def arrays(self, name: str, wanted: dict[str, Array], source: str) -> dict[str, np.ndarray]:
        """The arrays of layer `name`, whose first input is `source`."""

    def made(self, layer: Layer, values: dict[str, Value]) -> None:
        """Learn of the layer that the last arrays went into."""


@dataclass(frozen=True)
class _Entry:
    kind: type[Layer]
    keys: LayerKeys
    name: str
    inputs: tuple[str, ...]
    arrays: dict[str, Array]


class Architecture:
    """A checked model.yaml: all of a network but its arrays."""

    def __init__(self, document: Document) -> None:
        _check_version(document)
        keys = document.parse(ModelKeys)
        self.input = _read_input(document)
        self._entries = _read_entries(document, self.input, keys.layers)
        self._document, self._classes = document, keys.classes

    def build(self, parameters: Parameters) -> Network:
        values = {INPUT: self.input.value}
        layers: list[Layer] = []
        for index, entry in enumerate(self._entries):
            name, kind = entry.name, entry.kind
            with self._document.blame("layers", index, prefix=f"layer {name} ({kind.type}): "):
                arrays = parameters.arrays(name, entry.arrays, entry.inputs[0])
                fields: dict[str, Any] = arrays | kind.options(entry.keys)
                layers.append(kind(**fields, name=name, inputs=entry.inputs))
                values[name] = checked_output(layers[-1], values)
            parameters.made(layers[-1], values)
        try:
            return Network(self.input, layers, self._classes)
        except ModelError as error:
            place = ("layers", error.index) if isinstance(error, LayerError) else ("classes",)
            raise self._document.error(place, str(error)) from None


def _check_version(document: Document) -> None:
    """The version goes first, since it decides what all else means."""
    version = str(document.data.get("version", ""))
    if version.isdecimal() and float(version) > FORMAT_VERSION:
        raise document.error(
            ("version",),
            f"format version {brief(version)} is newer than this bnn reads ({FORMAT_VERSION}); "
            "upgrade bnn",
        )
    if version.removesuffix(".0") != str(FORMAT_VERSION):
        raise document.error(("version",), f"a model starts with `version: {FORMAT_VERSION}`")


def _read_input(document: Document) -> Input:
    keys = document.parse(InputKeys, "input")
    pixels = None
    if keys.pixels is not None:
        pixels = PixelScale(**dict(document.parse(PixelKeys, "input", "pixels")))
    with document.blame("input", "view"):
        found = Input(keys.shape, keys.dtype, keys.layout, pixels, keys.view or (), keys.background)
    with document.blame("input", "shape"):
        channels = found.value.channels
    with document.blame("input", "pixels"):
        if pixels and (pixels.low == pixels.high or 0 in pixels.std):
            raise ModelError("low must differ from high, and no std can be 0")
        # A flat input doesn't say how many colours its pictures have.
        counts = {len(pixels.mean), len(pixels.std)} - {1} if pixels else set()
        if (
            counts - ({channels} if len(keys.view or keys.shape) > 1 else {2, 3, 4})
            or len(counts) > 1
        ):
            raise ModelError("mean and std take one number, or one for each channel")
    return found


def _read_entries(document: Document, taken: Input, listed: list[Any]) -> list[_Entry]:
    """Follow the shapes through the layers, so that an absurd model is refused unbuilt."""
    if not 1 <= len(listed) <= MAX_LAYERS:
        raise document.error(("layers",), f"list 1 to {MAX_LAYERS} layers, not {len(listed)}")
    values = {INPUT: Value(taken.image_shape, "float")}
    entries: list[_Entry] = []
    parameter_count = 0
    for index, given in enumerate(listed):
        with document.blame("layers", index, "type"):
            if not isinstance(given, dict) or "type" not in given:
                raise ModelError("a layer is a mapping with a type, such as {type: step}")
            kind = LAYER_TYPES[choose("layer type", given["type"], LAYER_TYPES)]
        keys = document.parse(kind.Keys, "layers", index)
        name = keys.name or f"L{index + 1}"
        with document.blame("layers", index, prefix=f"layer {name} ({kind.type}): "):
            if name in values:
                raise ModelError("its name is taken; give each layer its own")
            inputs = tuple(_earlier(source, values) for source in keys.inputs)
            inputs = inputs or (entries[-1].name if entries else INPUT,)
            arrays = kind.arrays(keys, values[inputs[0]].channels)
            parameter_count += sum(math.prod(array.shape) for array in arrays.values())
            if parameter_count > MAX_PARAMETERS:
                raise ModelError(
                    f"it brings the model to {parameter_count:,} parameters, "
                    f"past the limit of {MAX_PARAMETERS:,}"
                )
            values[name] = Value(kind.shape(keys, [values[source] for source in inputs]), "float")
        entries.append(_Entry(kind, keys, name, inputs, arrays))
    return entries


def _earlier(name: str, values: dict[str, Value]) -> str:
    if name in values:
        return name
    alike = [known for known in values if known.lower() == name.lower()]
    if len(alike) != 1:
        raise ModelError(f"input {brief(name)} is not the name of an earlier layer, nor {INPUT!r}")
    return alike[0]


def layer_keys(layer: Layer) -> dict[str, Any]:
    """The keys of a layer's entry, apart from its name and inputs. Defaults are left out."""
    keys = {"type": layer.type, **layer.array_keys()}
    for key, value in layer.options(layer).items():
        if value != layer.Keys.model_fields[key].default:
            keys[key] = value
    if keys.get("stride") == keys.get("size") and layer.type != "conv":
        keys.pop("stride", None)
    return {
        key: _short(value) if key not in ("range", "shape") else value
        for key, value in keys.items()
    }


def _short(value: Any) -> Any:
    """Plain Python numbers in place of NumPy's, and 3 in place of [3, 3]."""
    plain = np.asarray(value).tolist()
    return plain[0] if isinstance(plain, list) and len(set(plain)) == 1 else plain


def describe(network: Network) -> str:
    """The text of a network's model.yaml."""
    taken = network.input
    keys: dict[str, Any] = {"shape": [int(size) for size in taken.shape]}
    keys |= {"dtype": taken.dtype, "layout": taken.layout}
    if taken.view:
        keys["view"] = [int(size) for size in taken.view]
    if taken.pixels:
        keys["pixels"] = {key: _short(value) for key, value in asdict(taken.pixels).items()}
    if taken.background != WHITE:
        keys["background"] = _short(taken.background)
    lines = [f"version: {FORMAT_VERSION}", f"input: {inline(keys)}"]
    if network.classes:
        lines.append(f"classes: {inline([str(name) for name in network.classes])}")
    entries = list(_entries(network))
    width = min(max(map(len, entries)), 72)
    lines.append("layers:")
    for layer, entry in zip(network.layers, entries, strict=True):
        value = network.values[layer.name]
        lines.append(f"  - {entry:{width}}  # {shape_text(value.shape)} {value.kind}")
    return "\n".join(lines) + "\n"


def _entries(network: Network) -> Iterable[str]:
    before = INPUT
    for index, layer in enumerate(network.layers):
        keys = layer_keys(layer)
        if layer.name != f"L{index + 1}":
            keys["name"] = str(layer.name)
        if layer.inputs != (before,):
            keys["inputs"] = [str(source) for source in layer.inputs]
        before = layer.name
        yield inline(keys)
