"""The keys of model.yaml. Users' files depend on them: add keys, but never change a meaning."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from bnn import layers
from bnn.errors import ModelError
from bnn.network import WHITE, AxisOrder, InputType
from bnn.values import MAX_ELEMENTS, MAX_REACH, NO_MARGINS, Pair, Shape, Value, Window
from bnn.yaml_files import Schema, one_of

FORMAT_VERSION = 1

Storage = Literal["binary", "integer", "float", "number", "flag"]


@dataclass(frozen=True)
class Array:
    """What one of a layer's arrays must be. A `number` is an integer or a float."""

    shape: tuple[int, ...]
    storage: Storage
    range: Pair = (-1, 1)  # of integers


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _repeated(*lengths: int) -> BeforeValidator:
    """Repeat a short list to the last of `lengths`: a size of 3 is [3, 3]."""

    def repeat(value: object) -> list[Any]:
        numbers = _listed(value)
        if len(numbers) not in lengths:
            raise ValueError(f"give {' or '.join(map(str, lengths))} numbers, not {len(numbers)}")
        return numbers * (lengths[-1] // len(numbers))

    return BeforeValidator(repeat)


def _printable(text: str) -> str:
    if not text.strip() or any(ord(c) < 32 or 127 <= ord(c) < 160 for c in text):
        raise ValueError("a name can't be blank, or hold line breaks or control characters")
    return text


OneOrMore = BeforeValidator(_listed)
Name = Annotated[str, Field(max_length=1000), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=1, le=MAX_ELEMENTS)]
Reach = Annotated[int, Field(ge=1, le=MAX_REACH)]
Margin = Annotated[int, Field(ge=0, le=MAX_REACH)]
Weight = Annotated[int, Field(ge=-layers.MAX_WEIGHT, le=layers.MAX_WEIGHT)]
Pixel = Annotated[int, Field(ge=0, le=255)]
Sizes = Annotated[tuple[Reach, Reach], _repeated(1, 2)]
Padding = Annotated[tuple[Margin, Margin, Margin, Margin], _repeated(1, 2, 4)]
Floats = Annotated[tuple[float, ...], OneOrMore]
WeightKind = Literal["binary", "integer", "float"]


class ModelKeys(Schema):
    version: int
    input: dict[str, Any]
    classes: list[Name] = Field(default=[])
    layers: list[Any]


class InputKeys(Schema):
    shape: Annotated[tuple[Count, ...], OneOrMore]
    dtype: Annotated[InputType, one_of("dtype", get_args(InputType))] = "uint8"
    layout: Annotated[AxisOrder, one_of("layout", get_args(AxisOrder))] = "NHWC"
    view: tuple[Count, Count, Count] | None = None
    pixels: dict[str, Any] | None = None
    background: Annotated[tuple[Pixel, ...], _repeated(1, 3)] = WHITE


class PixelKeys(Schema):
    low: float = 0.0
    high: float = 255.0
    mean: Floats = (0.0,)
    std: Floats = (1.0,)


class LayerKeys(Schema):
    """One entry of `layers`. A key goes to the layer's field of its name, unless it is `sizing`."""

    sizing: ClassVar[tuple[str, ...]] = ()  # keys that only describe the layer's arrays
    type: Annotated[str, one_of("layer type", layers.LAYER_TYPES)]
    name: Name | None = None
    inputs: Annotated[tuple[Name, ...], OneOrMore] = ()

    def arrays(self, channels: int) -> dict[str, Array]:
        """The layer's arrays by field name, for an input of so many channels."""
        return {}

    def shape(self, sources: list[Value]) -> Shape:
        """The output's shape, found without making any of the layer's arrays."""
        if self.arrays(sources[0].channels):
            return sources[0].shape
        layer = layers.LAYER_TYPES[self.type](**self.options())
        return layer.output(sources if layer.joins else sources[:1]).shape

    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.option_names()}

    @classmethod
    def sizes_of(cls, layer: Any) -> dict[str, Any]:
        """The `sizing` keys that describe this layer's arrays."""
        return {}

    @classmethod
    def option_names(cls) -> list[str]:
        return [
            key for key in cls.model_fields if key not in (*LayerKeys.model_fields, *cls.sizing)
        ]


class GemmKeys(LayerKeys):
    sizing: ClassVar[tuple[str, ...]] = ("channels", "weights", "range")
    channels: Count
    weights: Annotated[WeightKind, one_of("kind of weights", get_args(WeightKind))] = "binary"
    range: tuple[Weight, Weight] | None = None

    def arrays(self, channels: int) -> dict[str, Array]:
        if (self.weights == "integer") != bool(self.range):
            raise ModelError("`weights: integer` and `range: [low, high]` go together")
        if self.range and self.range[0] > self.range[1]:
            raise ModelError(f"range {list(self.range)} must start with its lower end")
        shape = (self.channels, *self._neuron_shape(channels))
        return {"weights": Array(shape, self.weights, self.range or (-1, 1))}

    def _neuron_shape(self, channels: int) -> tuple[int, ...]:
        return (channels,)

    def shape(self, sources: list[Value]) -> Shape:
        return 1, 1, self.channels

    @classmethod
    def sizes_of(cls, layer: layers.Weighted) -> dict[str, Any]:
        keys: dict[str, Any] = {"channels": len(layer.weights)}
        if layer.weights.dtype.kind == "f":
            keys["weights"] = "float"
        elif not layer.binary:
            keys["weights"] = "integer"
            keys["range"] = [int(layer.weights.min()), int(layer.weights.max())]
        return keys


class ConvKeys(GemmKeys):
    sizing = (*GemmKeys.sizing, "size")
    size: Sizes
    stride: Sizes = (1, 1)
    padding: Padding = NO_MARGINS
    dilation: Sizes = (1, 1)
    groups: Count = 1
    pad_value: Annotated[int, Field(ge=-1, le=1)] = 0

    def _neuron_shape(self, channels: int) -> tuple[int, ...]:
        if channels % self.groups:
            raise ModelError(f"{self.groups} groups don't divide the input's {channels} channels")
        return (*self.size, channels // self.groups)

    def shape(self, sources: list[Value]) -> Shape:
        window = Window(self.size, self.stride, self.padding, self.dilation)
        return *window.positions(sources[0].shape), self.channels

    @classmethod
    def sizes_of(cls, layer: layers.Weighted) -> dict[str, Any]:
        return {**super().sizes_of(layer), "size": layer.weights.shape[1:3]}


class MaxPoolKeys(LayerKeys):
    size: Sizes
    stride: Sizes | None = None
    padding: Padding = NO_MARGINS


class AvgPoolKeys(MaxPoolKeys):
    count_padding: bool = False


class StepKeys(LayerKeys):
    def arrays(self, channels: int) -> dict[str, Array]:
        return {"thresholds": Array((channels,), "number"), "below": Array((channels,), "flag")}


class QuantizeKeys(StepKeys):
    sizing = ("levels",)
    levels: Annotated[int, Field(ge=2, le=layers.MAX_LEVELS)]
    low: int = 0

    def arrays(self, channels: int) -> dict[str, Array]:
        thresholds = Array((channels, self.levels - 1), "number")
        return {**super().arrays(channels), "thresholds": thresholds}

    @classmethod
    def sizes_of(cls, layer: layers.Quantize) -> dict[str, Any]:
        return {"levels": layer.thresholds.shape[1] + 1}


class ScaleKeys(LayerKeys):
    def arrays(self, channels: int) -> dict[str, Array]:
        return dict.fromkeys(("scale", "shift"), Array((channels,), "float"))


class PreluKeys(LayerKeys):
    def arrays(self, channels: int) -> dict[str, Array]:
        return {"slope": Array((channels,), "float")}


class SoftmaxKeys(LayerKeys):
    log: bool = False


LAYER_KEYS: dict[str, type[LayerKeys]] = dict.fromkeys(layers.LAYER_TYPES, LayerKeys) | {
    "conv": ConvKeys,
    "gemm": GemmKeys,
    "maxpool": MaxPoolKeys,
    "avgpool": AvgPoolKeys,
    "step": StepKeys,
    "quantize": QuantizeKeys,
    "scale": ScaleKeys,
    "prelu": PreluKeys,
    "softmax": SoftmaxKeys,
}
