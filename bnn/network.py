"""A network says what is computed: inputs, checked layers in topological order, and outputs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from bnn.batches import Batch, batch_of
from bnn.errors import LayerError, ModelError, OutputError, TemperatureError
from bnn.layers import Layer, Softmax
from bnn.operations import Lowered
from bnn.ordering import fusing_order
from bnn.values import (
    INPUT,
    MAX_OPERATIONS,
    MAX_WHOLE_FLOAT,
    Shape,
    Value,
    shape_text,
    whole_numbers,
)

MAX_LAYERS = 4096
_MOST_AXES = 8  # of an output
_MOST_RESIZE = 1 << 16
MOST_COLOURS = 4  # an axis that is longer is not a picture's channels
WHITE = (255, 255, 255)
SCORES = "scores"  # the output of a network that names none

InputType = Literal["uint8", "float32", "int32"]
AxisOrder = Literal["NHWC", "NCHW"]
TakesBytes = bool | tuple[bool, ...]  # whether the arrays are uint8: all of them, or each


@dataclass(frozen=True)
class PixelScale:
    """How pictures reach a float input: pixels 0..255 become low..high, then (x - mean) / std."""

    low: float = 0.0
    high: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Input:
    """One image as `predict` takes it.

    `shape` is as the caller's array has it: three sizes in the order of `layout`, two for a
    single channel, or one for a flat row (where `layout` says how a picture is flattened).
    The first layer sees it reshaped to `view`, if that gives three sizes in the order of `layout`.
    `background` is the colour behind the transparent parts of picture files.
    With `resize`, a picture's shorter side is scaled to that, and its centre is cropped to fit.
    Without it, pictures are stretched.
    An int32 input, such as token ids or a mask, takes only the whole numbers within its `range`.
    Layers read it by its `name`, which is also its key in the dict that `predict` takes.
    """

    shape: tuple[int, ...]
    dtype: InputType = "uint8"
    layout: AxisOrder = "NHWC"
    pixels: PixelScale | None = None
    view: tuple[int, ...] = ()
    background: tuple[int, ...] = WHITE
    name: str = INPUT
    resize: int | None = None
    range: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", whole_numbers(self.shape, "the input's shape"))
        if len(self.view):
            object.__setattr__(self, "view", whole_numbers(self.view, "the input's view"))
        colour = whole_numbers(self.background, "the input's background", len(WHITE))
        if not 0 <= min(colour) <= max(colour) <= 255:
            raise ModelError(f"the input's background must lie in 0..255, not {list(colour)}")
        object.__setattr__(self, "background", colour)
        for name, choices in (("dtype", get_args(InputType)), ("layout", get_args(AxisOrder))):
            given = getattr(self, name)
            if not isinstance(given, str) or given not in choices:
                raise ModelError(
                    f"the input's {name} must be the text {' or '.join(choices)}, not {given!r}"
                )
        if self.view and (len(self.view) != 3 or math.prod(self.view) != math.prod(self.shape)):
            raise ModelError(
                f"the input's view {list(self.view)} must be three sizes that hold as many "
                f"values as its shape {list(self.shape)}"
            )
        if (self.dtype == "int32") != bool(np.size(self.range)):
            raise ModelError("the input's `dtype: int32` and `range: [low, high]` go together")
        if self.dtype == "int32":
            self._check_integers()
        if self.resize is not None:
            (resize,) = whole_numbers([self.resize], "the input's resize")
            if self.picture_shape is None:
                raise ModelError(f"resize is for pictures, not inputs of {shape_text(self.shape)}")
            if not (side := max(self.picture_shape[:2])) <= resize <= _MOST_RESIZE:
                raise ModelError(
                    f"resize must lie between {side}, so that the input fits into the resized "
                    f"picture, and {_MOST_RESIZE:,}; it is {resize}"
                )
            object.__setattr__(self, "resize", resize)

    def _check_integers(self) -> None:
        ends = whole_numbers(self.range, "the input's range")
        if len(ends) != 2 or not -MAX_WHOLE_FLOAT <= ends[0] <= ends[1] <= MAX_WHOLE_FLOAT:
            raise ModelError(
                f"the input's range must be [low, high], within {MAX_WHOLE_FLOAT:,} of zero, "
                f"not {list(ends)}"
            )
        if self.pixels:
            raise ModelError("an int32 input takes no pixels, and so no scale for them")
        object.__setattr__(self, "range", ends)

    @property
    def picture_shape(self) -> Shape | None:
        """The picture that fills this input, if any does. A flat row is taken for a square one."""
        if self.range:
            return None
        if len(self.view or self.shape) > 1:
            return self.image_shape if self.image_shape[2] in (1, 3, 4) else None
        for channels in (1, 3):
            side = math.isqrt(self.shape[0] // channels)
            if side * side * channels == self.shape[0]:
                return side, side, channels
        return None

    @property
    def image_shape(self) -> Shape:
        """Height, width and channels, as the first layer sees them."""
        match self.view or self.shape:
            case (channels, height, width) if self.layout == "NCHW":
                return height, width, channels
            case (height, width, channels):
                return height, width, channels
            case (height, width):
                return height, width, 1
            case (length,):
                return 1, 1, length
        raise ModelError(f"the input's shape {list(self.shape)} must have one to three sizes")

    @property
    def holds_features(self) -> bool:
        """Whether it is a row of numbers that nothing marks as a picture."""
        return len(self.view or self.shape) == 1 and self.pixels is None

    @property
    def noun(self) -> str:
        """What reports and errors call one of its kind."""
        return "row" if self.holds_features else "image"

    @property
    def planar(self) -> bool:
        """Whether channels lie apart in memory, each as a picture of its own."""
        height, width, channels = self.image_shape
        return self.layout == "NCHW" and channels > 1 and height * width > 1

    @property
    def value(self) -> Value:
        if self.dtype == "float32":
            return Value(self.image_shape, "float")
        return Value(self.image_shape, "integer", *(self.range or (0, 255)))

    def to_nhwc(self, images: np.ndarray) -> np.ndarray:
        if self.planar:
            return images.reshape(len(images), *(self.view or self.shape)).transpose(0, 2, 3, 1)
        return images.reshape(len(images), *self.image_shape)


@dataclass(frozen=True)
class Output:
    """A layer's result as `predict` returns it: its values, in their order, in `shape`.

    The shape is for one image. By default it is the layer's own, or a row if that has one pixel.
    `pixels` is the scale of a picture, where it isn't that of the input.
    """

    name: str
    layer: str
    shape: tuple[int, ...] | None = None
    pixels: PixelScale | None = None


@dataclass(frozen=True, eq=False)
class Network:
    """Making one checks it, names its layers L1, L2 and so on, and spells out their inputs.

    With no `outputs`, it gives scores: the last layer's result, flattened.
    `temperature` turns scores into calibrated probabilities, and changes no score.
    """

    input: Input
    layers: Sequence[Layer]
    classes: Sequence[str] = ()
    outputs: Sequence[Output] = ()
    other_inputs: Sequence[Input] = ()
    temperature: float | None = None
    values: dict[str, Value] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise ModelError(f"a network has 1 to {MAX_LAYERS} layers, not {len(self.layers)}")
        object.__setattr__(self, "other_inputs", tuple(self.other_inputs))
        values = values_of(self.inputs)
        layers: list[Layer] = []
        for index, given in enumerate(self.layers):
            name = given.name or f"L{index + 1}"
            named = (given.inputs,) if isinstance(given.inputs, str) else tuple(given.inputs)
            inputs = named or (layers[-1].name if layers else self.input.name,)
            unchanged = (name, inputs) == (given.name, given.inputs)
            layers.append(given if unchanged else replace(given, name=name, inputs=inputs))
            try:
                values[name] = checked_output(layers[-1], values)
            except ModelError as error:
                raise LayerError(f"layer {name} ({given.type}): {error}", index) from None
        object.__setattr__(self, "layers", tuple(layers))
        object.__setattr__(self, "classes", tuple(self.classes))
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "outputs", tuple(self.outputs))
        self._check_outputs()
        for index, layer in enumerate(layers):
            if not self.uses(layer.name):
                raise LayerError(f"no layer reads {layer.name}; remove it or use it", index)
        if self.classes and not self.gives_scores:
            raise ModelError(f"class names need a row of scores, not {self.outputs_text}")
        if self.classes and len(self.classes) not in (self.score_count, self.class_count):
            raise ModelError(f"{len(self.classes)} class names for {self.score_count} scores")
        if self.temperature is not None:
            self._check_temperature(self.temperature)

    def _check_temperature(self, given: float) -> None:
        if not isinstance(given, Real) or not 0 < float(given) < math.inf:
            raise TemperatureError(f"the temperature must be a positive number, not {given!r}")
        if not self.gives_scores:
            raise TemperatureError(f"a temperature needs a row of scores, not {self.outputs_text}")
        object.__setattr__(self, "temperature", float(given))

    def _check_outputs(self) -> None:
        names, taken, free = set(), set(), {layer.name for layer in self.layers}
        for index, output in enumerate(self.outputs):
            fault = ""
            if output.name in names:
                fault = "its name is taken; give each output its own"
            elif output.layer in taken:
                fault = f"{output.layer} is an output already; put a flatten after it, and use that"
            elif output.layer not in free:
                fault = f"{output.layer!r} is not the name of a layer"
            elif math.prod(shape := self._shape(output)) != self.values[output.layer].size:
                held = shape_text(self.values[output.layer].shape)
                fault = f"its shape {list(shape)} doesn't hold the {held} values of {output.layer}"
            elif min(shape, default=1) < 1 or len(shape) > _MOST_AXES:
                fault = f"its shape {list(shape)} must be at most {_MOST_AXES} positive sizes"
            if fault:
                raise OutputError(f"output {output.name!r}: {fault}", index)
            names.add(output.name)
            taken.add(output.layer)

    def _shape(self, output: Output) -> tuple[int, ...]:
        if output.shape is None:
            shape = self.values[output.layer].shape
            return shape[2:] if shape[:2] == (1, 1) else shape
        return whole_numbers(output.shape, "an output's shape") if np.size(output.shape) else ()

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.input, *self.other_inputs

    @property
    def noun(self) -> str:
        return "row" if all(taken.holds_features for taken in self.inputs) else "image"

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs] or [SCORES]

    @cached_property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """For one image, in the outputs' order, by the name of the layer that gives each."""
        last = self.layers[-1].name
        named = {output.layer: self._shape(output) for output in self.outputs}
        return named or {last: (self.values[last].size,)}

    @property
    def outputs_text(self) -> str:
        shapes = zip(self.output_names, self.output_shapes.values(), strict=True)
        return ", ".join(f"{name} [{', '.join(['N', *map(str, shape)])}]" for name, shape in shapes)

    def empty_outputs(self, count: int) -> Batch:
        return batch_of(np.empty((count, *shape), "f") for shape in self.output_shapes.values())

    def returned(self, outputs: Sequence[Any]) -> Any:
        """What `predict` returns: the one output, or a dict of several."""
        return dict(zip(self.output_names, outputs, strict=True)) if outputs[1:] else outputs[0]

    def input_batch(self, images: Batch | Mapping[str, np.ndarray]) -> Batch:
        """Arrays by name, put in the inputs' order."""
        if isinstance(images, Mapping):
            return batch_of(images[taken.name] for taken in self.inputs)
        return images

    @property
    def gives_scores(self) -> bool:
        """Whether there is one output, a row of numbers, which then stand for classes."""
        first, *others = self.output_shapes.values()
        return not others and max(first, default=1) == self.score_count

    @property
    def score_count(self) -> int:
        """The size of the first output."""
        return math.prod(next(iter(self.output_shapes.values())))

    @property
    def class_count(self) -> int:
        """A single score is a logit, which chooses between two classes."""
        return max(2, self.score_count)

    @property
    def class_names(self) -> Sequence[str]:
        """A name for each class: its own, or its index. A lone name is the positive class's."""
        if len(self.classes) == 1:
            return f"not {self.classes[0]}", self.classes[0]
        return self.classes or [str(index) for index in range(self.class_count)]

    @cached_property
    def run_order(self) -> tuple[Layer, ...]:
        """The layers in the order in which they run, however they are listed."""
        named = {layer.name: layer for layer in self.layers}
        return tuple(map(named.__getitem__, fusing_order(named, self.values, self.output_shapes)))

    @cached_property
    def readers(self) -> dict[str, list[Layer]]:
        found: dict[str, list[Layer]] = {name: [] for name in self.values}
        for layer in self.layers:
            for name in layer.inputs:
                found[name].append(layer)
        return found

    def uses(self, name: str) -> int:
        """How many times a value is read: by layers, and by the caller if it is an output."""
        return len(self.readers[name]) + (name in self.output_shapes)

    @cached_property
    def closing_layer(self) -> Layer | None:
        """The softmax over all classes, or the sigmoid, that gives the scores."""
        layers = {layer.name: layer for layer in self.layers}
        layer = layers.get(next(iter(self.output_shapes)))
        while layer and layer.type in ("flatten", "gather"):
            if self.values[layer.inputs[0]].size != self.score_count:
                return None
            layer = layers.get(layer.inputs[0])
        if isinstance(layer, Softmax):
            spanned = self.values[layer.name].channels // layer.groups
            return layer if spanned == self.score_count else None
        return layer if layer and layer.type == "sigmoid" else None

    def best_classes(self, scores: np.ndarray) -> np.ndarray:
        """Each row's first highest score. A single one gives class 1 if that is the likelier."""
        scores = scores.reshape(len(scores), math.prod(scores.shape[1:]))
        if scores.shape[1] > 1:
            return scores.argmax(axis=1)
        return (scores[:, 0] > (0.5 if self.closing_layer else 0)).astype(np.intp)

    def lowered(self, layer: Layer) -> Lowered:
        return layer.lower(self.values[layer.inputs[0]])

    def operations(self, layer: Layer) -> int:
        """The layer's arithmetic operations for one image."""
        return layer.operation_count(self.values[layer.inputs[0]], self.values[layer.name])

    def byte_inputs(self, takes_bytes: TakesBytes) -> list[Input]:
        """Those that get uint8 arrays. An int32 input's arrays are always converted."""
        chosen = compress(self.inputs, np.broadcast_to(takes_bytes, len(self.inputs)))
        return [taken for taken in chosen if not taken.range]

    def taking_bytes(self, only: Collection[Input] | None = None) -> "Network":
        """The same network for uint8 inputs, unless its sums could then overflow as integers."""
        only = self.byte_inputs(True) if only is None else only
        first, *others = (replace(x, dtype="uint8") if x in only else x for x in self.inputs)
        try:
            return replace(self, input=first, other_inputs=others)
        except ModelError:
            return self

    def resizing(self, resize: int) -> "Network":
        """The same network with this `Input.resize`. Rows beside a picture are left alone."""
        pictures = [x for x in self.inputs if x.picture_shape and min(x.image_shape[:2]) > 1]
        meant = pictures or self.inputs
        first, *others = (replace(x, resize=resize) if x in meant else x for x in self.inputs)
        return replace(self, input=first, other_inputs=others)

    def taking_planes(self) -> "Network":
        """The same network for NCHW images, if it takes pictures."""
        if len(self.input.shape) != 3 or self.input.view:
            return self
        height, width, channels = self.input.image_shape
        return replace(
            self, input=replace(self.input, shape=(channels, height, width), layout="NCHW")
        )


def values_of(inputs: Sequence[Input]) -> dict[str, Value]:
    values = {taken.name: taken.value for taken in inputs}
    if len(values) < len(inputs):
        raise ModelError("two inputs have one name; give each its own")
    return values


def checked_output(layer: Layer, values: dict[str, Value]) -> Value:
    if layer.name in values:
        raise ModelError("its name is taken; give each layer its own")
    for source in layer.inputs:
        if source not in values:
            raise ModelError(f"input {source!r} is not the name of an earlier layer")
    if len(layer.inputs) > 1 and not layer.joins:
        raise ModelError(f"takes one input, not {len(layer.inputs)}")
    sources = [values[source] for source in layer.inputs]
    result = layer.output(sources)
    if (operations := layer.operation_count(sources[0], result)) > MAX_OPERATIONS:
        raise ModelError(
            f"its {operations:,} operations for each image are past the limit of "
            f"{MAX_OPERATIONS:,}; use a smaller window or input"
        )
    return result
