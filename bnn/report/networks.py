"""A network's layers, shapes, size and operation counts."""

from typing import Any

import numpy as np

from bnn.config import Config
from bnn.layers import Layer, Weighted
from bnn.model_files.description import layer_keys
from bnn.profiles import device_label
from bnn.report.output import facts, listed, table, with_prefix
from bnn.values import shape_text

_SHOWN_CLASSES = 12


def network_json(name: str, config: Config) -> dict[str, Any]:
    network = config.network
    layers = [
        {
            "name": layer.name,
            "type": layer.type,
            "inputs": list(layer.inputs),
            "settings": {key: v for key, v in layer_keys(layer).items() if key != "type"},
            "shape": list(network.values[layer.name].shape),
            "values": network.values[layer.name].kind,
            "device": device_label(placement.device) if config.placed else "any",
            "profile": placement.profile,
            "kernel": placement.kernel,
            "parameters": sum(array.size for array in _arrays(layer)),
            "bytes": _stored_bytes(layer),
            "operations": network.operations(layer),
        }
        for layer, placement in zip(network.layers, config.placements, strict=True)
    ]
    taken = network.input
    return {
        "net": name,
        "model": str(config.model_dir),
        "input": {"shape": list(taken.shape), "dtype": taken.dtype, "layout": taken.layout},
        "scores": network.score_count,
        "classes": list(network.classes),
        **{key: sum(row[key] for row in layers) for key in ("parameters", "bytes", "operations")},
        "layers": layers,
    }


def _arrays(layer: Layer) -> list[np.ndarray]:
    return [value for value in vars(layer).values() if isinstance(value, np.ndarray)]


def _stored_bytes(layer: Layer) -> int:
    if isinstance(layer, Weighted) and layer.binary:
        return -(-layer.weights.size // 8)
    return sum(array.nbytes for array in _arrays(layer))


def network_text(about: dict[str, Any]) -> str:
    taken, names = about["input"], listed(about["classes"], _SHOWN_CLASSES)
    summary = facts(
        [
            ("model", about["model"]),
            ("input", f"{shape_text(taken['shape'])} {taken['dtype']}, {taken['layout']}"),
            ("scores", f"{about['scores']}" + (f": {names}" if names else "")),
            ("size", f"{about['parameters']:,} parameters in {with_prefix(about['bytes'])}B"),
            ("work", f"{with_prefix(about['operations'])}op for each image"),
        ]
    )
    rows, before = [], "input"
    for layer in about["layers"]:
        settings = {key: v for key, v in layer["settings"].items() if key != "channels"}
        if layer["inputs"] != [before]:
            settings["inputs"] = " + ".join(layer["inputs"])
        before = layer["name"]
        rows.append(
            [
                *(layer["name"], layer["type"], ", ".join(f"{k} {v}" for k, v in settings.items())),
                *(shape_text(layer["shape"]), layer["values"], layer["device"], layer["profile"]),
                *(f"{layer['parameters']:,}", f"{layer['operations']:,}"),
            ]
        )
    headers = ("layer", "type", "settings", "shape", "values", "device", "profile")
    return f"{summary}\n\n{table((*headers, 'parameters', 'operations'), rows, len(headers))}"
