"""What an import made of each part of its source, and what an export wrote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from bnn.errors import notices
from bnn.layers import Layer, MatMul, Weighted
from bnn.network import INPUT, Network
from bnn.onnx.conversion import Conversion
from bnn.onnx.graph import Node
from bnn.onnx.importer import has_low_bit_activations
from bnn.report.networks import ends_json, ends_rows
from bnn.report.output import LONG_TABLE, facts, listed, short_note, table, with_prefix
from bnn.values import Value, shape_text

_SHOWN_OPERATORS = _NAMED_FLOATS = 8
_ENOUGH_IMAGES = 32  # for an accuracy near chance to mean something


def import_json(
    file: Path,
    config: Path,
    conversion: Conversion,
    checked: int,
    data: str | None,
    accuracy: float | None,
) -> dict[str, Any]:
    network = conversion.network
    as_bytes = _float_layers(network.taking_bytes())
    floats = _float_layers(network)
    layers = [
        {
            "name": layer.name,
            "type": layer.type,
            "shape": list(network.values[layer.name].shape),
            "arithmetic": _arithmetic(network, layer),
            "binary": _is_binary(network, layer) and layer.name not in conversion.corrections,
            "correction": layer.name in conversion.corrections,
            "keeps_zero": layer.name in conversion.ternary_signs,
            "float": layer.name in floats,
            "integer_for_uint8": layer.name in floats - as_bytes,
            "nodes": _nodes(conversion.origins[layer.name]),
        }
        for layer in network.layers
    ]
    return {
        "source": str(file),
        "config": str(config),
        "input": asdict(network.input),
        **ends_json(network),
        "check": {
            "images": checked,
            "data": data,
            "accuracy": accuracy,
            "sign_zero": next(iter(conversion.sided_signs.values()), None),
        },
        "low_bit_activations": has_low_bit_activations(network),
        "layers": layers,
    }


def _nodes(nodes: Sequence[Node]) -> list[dict[str, str]]:
    distinct = dict.fromkeys((node.name, node.op) for node in nodes)
    return [{"name": name, "op": op} for name, op in distinct]


def _float_layers(network: Network) -> set[str]:
    return {layer.name for layer in network.layers if network.values[layer.name].kind == "float"}


def _is_binary(network: Network, layer: Layer) -> bool:
    """Whether it multiplies bits by bits, or by weights of two values."""
    return _arithmetic(network, layer) == "1-bit x 1-bit"


def _arithmetic(network: Network, layer: Layer) -> str:
    if isinstance(layer, MatMul):
        return " x ".join(_width(network.values[name]) for name in layer.inputs)
    if not isinstance(layer, Weighted):
        return _width(network.values[layer.name])
    return f"{_width(network.values[layer.inputs[0]])} x {_weight_width(layer)}"


def _weight_width(layer: Weighted) -> str:
    if layer.weights.dtype == np.float32:
        return "float"
    low, high = int(layer.weights.min()), int(layer.weights.max())
    is_two_valued = ((layer.weights == low) | (layer.weights == high)).all()
    return "1-bit" if is_two_valued else f"{(high - low).bit_length()}-bit"


def _width(value: Value) -> str:
    if value.kind != "integer":
        return "1-bit" if value.kind == "bits" else "float"
    bits = (value.high - value.low).bit_length()
    return f"{bits}-bit" if bits <= 8 else "integer"


def import_text(about: dict[str, Any], all_layers: bool = False) -> str:
    rows = [
        [
            layer["name"],
            layer["type"],
            shape_text(layer["shape"]),
            layer["arithmetic"],
            _operators_text(layer),
        ]
        for layer in about["layers"]
    ]
    check = about["check"]
    agreed = f"agrees with the source on {check['images']} {about['noun']}s of {check['data']}"
    if check["data"] is None or check["data"].lower() == "random":
        agreed = f"agrees with the source on {check['images']} seeded inputs"
    if check["accuracy"] is not None:
        agreed += f", of which {check['accuracy']:.1%} are classed right"
    if check["sign_zero"]:
        agreed += f"; the source's binarising Signs were made to give {check['sign_zero']:+} at 0"
    summary = [
        *ends_rows(about),
        ("binary", _binary_text(about["layers"])),
        ("float", _floats_text([layer for layer in about["layers"] if layer["float"]])),
        ("check", agreed),
        ("config", about["config"]),
    ]
    if ternary := [layer["name"] for layer in about["layers"] if layer["keeps_zero"]]:
        kept = f"kept at the Signs of {listed(ternary, _NAMED_FLOATS)}, where exact zeros are meant"
        summary.insert(-2, ("zeros", f"{kept}; --sign-zero +1 or -1 is faster, but changes them"))
    if not about["low_bit_activations"]:
        summary.insert(0, ("WARNING", "the graph has no binary or low-bit activations"))
    headers = ("layer", "type", "shape", "arithmetic", "from")
    text = table(headers, rows, len(headers))
    if len(rows) > LONG_TABLE and not all_layers:
        kinds = Counter((layer["type"], layer["arithmetic"]) for layer in about["layers"])
        totals = [[*kind, f"{count:,}"] for kind, count in kinds.most_common()]
        text = f"{table(('type', 'arithmetic', 'layers'), totals, 2)}\n{short_note(len(rows))}"
    return f"{text}\n\n{facts(summary)}"


def _binary_text(layers: list[dict[str, Any]]) -> str:
    products = [x for x in layers if x["type"] in ("conv", "gemm") and not x["correction"]]
    text = f"{sum(x['binary'] for x in products)} of {len(products)} conv and gemm layers"
    if pairs := [x["binary"] for x in layers if x["type"] == "matmul"]:
        text += f", and {sum(pairs)} of {len(pairs)} matmul layers"
    if corrections := sum(x["correction"] for x in layers):
        text += f"; {corrections} thin ones correct for values that aren't symmetric about 0"
    return text


def _floats_text(floats: list[dict[str, Any]]) -> str:
    """Of many float layers, the costly ones are named and the rest are counted."""
    floats = [{**layer, "type": "correction"} if layer["correction"] else layer for layer in floats]
    few = len(floats) <= _NAMED_FLOATS
    named = [layer for layer in floats if few or layer["type"] in ("conv", "gemm", "matmul")]
    text = ", ".join(f"{layer['name']} {layer['type']}" for layer in named)
    if counts := Counter(layer["type"] for layer in floats if layer not in named):
        text += "; " * bool(named) + ", ".join(f"{count} {kind}" for kind, count in counts.items())
    if quicker := [layer["name"] for layer in floats if layer["integer_for_uint8"]]:
        text += f" ({', '.join(quicker)}: integer when fed uint8; see --uint8)"
    return text or "no layer"


def _operators_text(layer: dict[str, Any]) -> str:
    operators = [op for op, _ in groupby(node["op"] for node in layer["nodes"])]
    return listed(operators, _SHOWN_OPERATORS)


def notice_doubts(network: Network, checked: int, accuracy: float | None) -> None:
    """Say so if pictures can't be fed to the network, or seem to reach it on the wrong scale."""
    chance = 1 / network.class_count
    if accuracy is not None and checked >= _ENOUGH_IMAGES and accuracy < min(2 * chance, 0.55):
        notices.warning(
            "The accuracy is near chance; check --input-range, --mean, --std and --layout."
        )
    if not any(taken.dtype != "float32" or taken.pixels for taken in network.inputs):
        notices.warning(
            "No --input-range was given, so this model takes arrays of floats but not pictures."
        )


def export_json(file: Path, network: Network) -> dict[str, Any]:
    return {
        "file": str(file),
        "bytes": file.stat().st_size,
        INPUT: asdict(network.input),
        **ends_json(network),
    }


def export_text(about: dict[str, Any]) -> str:
    return facts(
        [
            ("file", f"{about['file']}, {with_prefix(about['bytes'])}B"),
            *ends_rows(about),
        ]
    )
