"""What ONNX has no place for, kept in a model's free-form properties across export and import."""

from dataclasses import dataclass

import onnx
import pydantic

from bnn.errors import ModelError
from bnn.network import WHITE, AxisOrder, Network, PixelScale

_KEY = "bnn"


@dataclass(frozen=True)
class Metadata:
    layout: AxisOrder | None = None
    pixels: PixelScale | None = None
    classes: tuple[str, ...] = ()
    background: tuple[int, ...] = WHITE


_JSON = pydantic.TypeAdapter(Metadata)


def write_metadata(model: onnx.ModelProto, network: Network) -> None:
    taken = network.input
    metadata = Metadata(taken.layout, taken.pixels, tuple(network.classes), taken.background)
    onnx.helper.set_model_props(model, {_KEY: _JSON.dump_json(metadata).decode()})


def read_metadata(model: onnx.ModelProto) -> Metadata:
    properties = {entry.key: entry.value for entry in model.metadata_props}
    try:
        return _JSON.validate_json(properties.get(_KEY, "{}"))
    except pydantic.ValidationError:
        raise ModelError(f"its metadata entry {_KEY!r} is damaged; export it again") from None
