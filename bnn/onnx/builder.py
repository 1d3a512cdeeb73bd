"""The layers made so far, and the source's tensors as views of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from bnn import layers
from bnn.expressions import Operand, fold
from bnn.network import Input, values_of
from bnn.onnx.formulas import Formula, Operation, affine
from bnn.onnx.graph import Node
from bnn.onnx.staircases import Domain, Staircase, as_layer, staircase
from bnn.values import Value

PADDING = -1
Side = Literal[1, -1]


@dataclass(frozen=True, eq=False)
class SourceTensor:
    name: str
    index: np.ndarray


@dataclass(frozen=True, eq=False)
class Activation:
    """A tensor of the source, for one image: `formula` applied to a layer's result, rearranged.

    `index` has the tensor's shape, and holds each element's place in the flattened result.
    Transposes and reshapes only move these numbers about, and the next weights absorb them.
    Where `index` is PADDING, the element is the constant in `fill`.
    `tensor` says where the source's own graph holds these values.
    """

    layer: str
    index: np.ndarray
    formula: Formula
    fill: np.ndarray | None = None
    tensor: SourceTensor | None = None


@dataclass(frozen=True, eq=False)
class Scaled:
    """A layer's result times `scale` plus `shift`, for each channel."""

    layer: str
    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Landmark:
    """A tensor of the source that a layer must reproduce, and the formula that it stands for."""

    tensor: SourceTensor
    formula: Formula
    result: Scaled


class Builder:
    """Layers are made only when a result is needed, so that thresholds absorb all before them."""

    def __init__(self, given: Sequence[Input], sign_zero: Side | None = None) -> None:
        self.sign_zero = sign_zero
        self.layers: dict[str, layers.Layer] = {}
        self.inputs = {taken.name: taken for taken in given}
        self.values: dict[str, Value] = values_of(given)
        self.origins: dict[str, list[Node]] = {}
        self.parities: dict[str, np.ndarray | None] = {}
        self.exact = set(self.inputs)  # results that the source computes without rounding
        self.landmarks: dict[str, Landmark] = {}
        self.spanning_batch: list[Node] = []  # reductions of a whole tensor, batch and all
        self.sided_signs: set[str] = set()  # outputs of the Signs that `sign_zero` changed
        self._scaled: dict[tuple[str, Formula], Scaled] = {}
        self._computed: dict[tuple[str, Formula], str] = {}

    def add(self, layer: layers.Layer, inputs: list[str], *origins: Node) -> str:
        name = str(len(self.layers))
        self.values[name] = layer.output([self.values[source] for source in inputs])
        self.layers[name] = replace(layer, name=name, inputs=tuple(inputs))
        self.origins[name] = list(origins)
        if isinstance(layer, layers.MaxPool):
            self.parities[name] = self.parities.get(inputs[0])
        if isinstance(layer, layers.Thresholded) or (
            isinstance(layer, layers.MaxPool | layers.Flatten | layers.Concat)
            and self.exact.issuperset(inputs)
        ):
            self.exact.add(name)
        return name

    def domain(self, layer: str) -> Domain:
        value = self.values[layer]
        if value.kind == "bits":
            return Domain(value, np.ones(value.channels, np.int64))
        return Domain(value, self.parities.get(layer))

    def flattened(self, x: Activation, node: Node) -> Activation:
        """The same tensor over a flat layer, whose every element is a channel of its own."""
        value = self.values[x.layer]
        if value.shape[:2] == (1, 1):
            return x
        flat, copies = self.add(layers.Flatten(), [x.layer], node), value.size // value.channels
        if (parity := self.parities.get(x.layer)) is not None:
            self.parities[flat] = np.tile(parity, copies)
        return replace(x, layer=flat, formula=x.formula.tiled(value.channels, copies))

    def scaled(self, x: Activation) -> Scaled:
        """Make the layers for a formula, all but a closing scale, which the reader may absorb."""
        key = x.layer, x.formula
        if key not in self._scaled:
            result = self._thresholded(x) if x.formula.discrete else self._continuous(x)
            self._scaled[key] = result
            if x.tensor and x.formula.discrete and result.layer != x.layer:
                self.landmarks[result.layer] = Landmark(x.tensor, x.formula, result)
        return self._scaled[key]

    def reduced(self, x: Activation, node: Node) -> Activation:
        """The same tensor, with no more than a scale left in its formula."""
        result = self.scaled(x)
        operations = () if _is_plain(result) else (affine(node, result.scale, result.shift),)
        return replace(x, layer=result.layer, formula=Formula(operations))

    def computed(self, x: Activation) -> Activation:
        """The same tensor, with all of its formula made into layers."""
        key = x.layer, x.formula
        if key not in self._computed:
            nodes = [operation.node for operation in x.formula.operations]
            layer = self._computed[key] = self._applied(self.scaled(x), nodes)
            if x.tensor and layer in self.layers:
                self.landmarks.setdefault(layer, Landmark(x.tensor, x.formula, self._plain(layer)))
        return replace(x, layer=self._computed[key], formula=Formula())

    def _plain(self, layer: str) -> Scaled:
        channels = self.values[layer].channels
        return Scaled(layer, np.ones(channels), np.zeros(channels))

    def _applied(self, x: Scaled, nodes: list[Node]) -> str:
        if _is_plain(x):
            return x.layer
        return self.add(layers.Scale(x.scale, x.shift), [x.layer], *nodes)

    def _continuous(self, x: Activation) -> Scaled:
        result = self._plain(x.layer)
        waiting: list[Node] = []
        for operation in x.formula.operations:
            node, parameters = operation.node, operation.parameters
            if operation.kind == "curve":
                result, waiting = self._curved(operation, self._applied(result, waiting)), [node]
                continue
            if operation.kind == "affine":
                scale, shift = parameters
                result = Scaled(result.layer, result.scale * scale, result.shift * scale + shift)
                waiting.append(node)
                continue
            rows = [np.broadcast_to(each, result.scale.shape) for each in parameters]
            source, nodes = self._applied(result, waiting or [node]), [node]
            layer: layers.Layer = layers.Relu()
            if operation.kind == "clip":
                if isinstance(first := self.layers.get(source), layers.Clip):  # a Max, then a Min
                    rows = [limit.clip(*rows) for limit in (first.low, first.high)]
                    source, nodes = first.inputs[0], [*self.origins[source], node]
                layer = layers.Clip(*rows)
            elif rows[0].any():
                layer = layers.Prelu(*rows)
            result = self._plain(self.add(layer, [source], *nodes))
            waiting = []
        return result

    def _curved(self, curve: Operation, source: str) -> Scaled:
        if curve.spelling is None:
            raise curve.node.refusal("it is supported only ahead of a binariser or a quantiser")
        result: Scaled = fold(
            curve.spelling,
            lambda leaf: self._plain(source) if isinstance(leaf, Operand) else leaf,
            lambda kind, *arguments: self._pointwise(curve.node, kind, *arguments),
        )
        return result

    def _pointwise(self, node: Node, kind: str, *arguments: Any) -> Scaled:
        """One step of a spelling. Arithmetic with a constant waits, as a scale."""
        x, *constants = arguments
        if not isinstance(x, Scaled):  # a constant is divided, and layers take it as a value
            ones = self._plain(constants[0].layer)
            return self._pointwise(
                node, kind, replace(ones, scale=0 * ones.scale, shift=x * ones.scale), *constants
            )
        if constants and not isinstance(constant := constants[0], Scaled):
            if kind in ("add", "subtract"):
                return replace(x, shift=getattr(np, kind)(x.shift, constant))
            if kind in ("multiply", "divide"):
                return Scaled(x.layer, *getattr(np, kind)([x.scale, x.shift], constant))
        inputs = [self._applied(each, [node]) for each in arguments if isinstance(each, Scaled)]
        rows = [np.broadcast_to(each, x.scale.shape) for each in arguments[len(inputs) :]]
        layer_type: Any = layers.LAYER_TYPES[kind]
        return self._plain(self.add(layer_type(*rows), inputs, node))

    def _thresholded(self, x: Activation) -> Scaled:
        operations, domain = x.formula.operations, self.domain(x.layer)
        with next(each for each in operations if each.kind == "stairs").node.blamed():
            if domain.value.kind == "bits":
                low, high = x.formula(domain.numbers(domain.ends)).astype(np.float64)
                return Scaled(x.layer, (high - low) / 2, (high + low) / 2)
            stairs = staircase(x.formula, domain)
            if sign := _bare_sign(x.formula, stairs):
                sided = tuple(self._sided(each) if each is sign else each for each in operations)
                stairs = staircase(Formula(sided), domain)
            layer, scale, shift = as_layer(stairs)
            nodes = [operation.node for operation in operations]
            return Scaled(self.add(layer, [x.layer], *nodes), scale, shift)

    def _sided(self, sign: Operation) -> Operation:
        if not (side := self.sign_zero):
            raise sign.node.refusal(
                "its input can be exactly 0, where Sign gives 0, which is no bit; "
                "choose what 0 becomes with --sign-zero +1 or --sign-zero -1"
            )
        self.sided_signs.add(sign.node.output)
        return replace(sign, apply=lambda y, _: np.where(y == 0, side, np.sign(y)).astype(y.dtype))


def _bare_sign(formula: Formula, stairs: Staircase) -> Operation | None:
    """The Sign whose 0 survives as a third level. A sum of signs is ternary on purpose."""
    operations, inputs = formula.operations, stairs.domain.numbers(stairs.starts)
    for count, operation in enumerate(() if formula.parts else operations, 1):
        if operation.node.op == "Sign":
            signs = Formula(operations[:count])(inputs)
            answers = np.array([[-1], [0], [1]], signs.dtype).repeat(signs.shape[1], axis=1)
            below, zero, above = Formula(operations[count:])(answers)
            survives = (signs == 0) & (zero != below) & (zero != above)
            if survives.any() and signs.min() < 0 < signs.max():
                return operation
    return None


def _is_plain(x: Scaled) -> bool:
    return bool((x.scale == 1).all() and not x.shift.any())
