"""Walking a graph, node by node, for one image."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from onnx import helper

from bnn import layers
from bnn.errors import ModelError
from bnn.network import MOST_COLOURS, AxisOrder, Input, InputType
from bnn.onnx import (
    attention,
    choices,
    composites,
    contractions,
    elementwise,
    embeddings,
    geometry,
    image_scales,
    indices,
    joins,
    matmuls,
    moves,
    pictures,
    pooling,
    products,
    reductions,
    refusals,
    resizing,
    transposed,
)
from bnn.onnx.builder import Activation, Builder, Side, SourceTensor
from bnn.onnx.formulas import Formula
from bnn.onnx.graph import Graph, GraphInput, Node, UnsupportedNode
from bnn.onnx.operators import evaluate

_MOST_WORK = 64
_BINARISERS = {"Where", *elementwise.STAIRS}
_RETYPING = {"CastLike", "DequantizeLinear", *contractions.REQUANTISING, *_BINARISERS}
_COMPOSITES = composites.OPERATORS | contractions.OPERATORS
_WINDOWED = {
    "Conv",
    "ConvTranspose",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "GlobalMaxPool",
}
_MAKERS: dict[str, Callable[[Builder, Node, list[Any]], Activation]] = {
    "Conv": products.conv,
    "ConvTranspose": transposed.conv_transpose,
    "Concat": joins.concat,
    **dict.fromkeys(("ScatterND", "ScatterElements"), joins.scatter),
    **dict.fromkeys(("Resize", "Upsample"), resizing.resize),
    **dict.fromkeys(("Gemm", "MatMul", "XnorPopcountMatMul"), products.matrix_product),
    **dict.fromkeys(("MaxPool", "AveragePool"), pooling.pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), reductions.reduce),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax"), reductions.reduce),
    composites.STANDARDISE: reductions.layer_norm,
    **dict.fromkeys(("Softmax", "LogSoftmax"), reductions.softmax),
    **dict.fromkeys(elementwise.OPERATORS, elementwise.apply),
}
_SUPPORTED = {
    "Shape",
    "Size",
    "Attention",
    *moves.OPERATORS,
    *_COMPOSITES,
    *choices.OPERATORS,
    *_MAKERS,
}


def translate(
    graph: Graph, given: Sequence[Input], sign_zero: Side | None, in_source: Collection[str]
) -> tuple[Builder, dict[str, SourceTensor]]:
    """The layers for a graph, and each of its outputs by the name of the layer that yields it.

    `in_source` names the tensors that the file has too, as rewrites add others.
    """
    walk = _Walk(graph, dict(zip(graph.inputs, given, strict=True)), sign_zero, in_source)
    walk.visit_all()
    builder, outputs = walk.builder, {}
    for name in graph.outputs:
        x = walk.tensors[name]
        if not isinstance(x, Activation) or {*graph.outputs} <= {*graph.input_names}:
            raise ModelError(f"the output {name!r} is not computed from the input")
        node = graph.producers.get(name) or Node(name, "Identity", (name,), (name,))
        with node.blamed():
            layer = pictures.in_order(builder, node, x)
        if layer in builder.inputs or layer in outputs:  # each output has a layer of its own
            layer = builder.add(layers.Flatten(), [layer], node)
        outputs[layer] = SourceTensor(name, x.index)
    return builder, outputs


def find_input(
    graph: Graph, declared: GraphInput, stated: AxisOrder | None, usual: AxisOrder
) -> Input:
    """An input, laid out as the first window reads it, else as stated, else as it looks."""
    if declared.dtype not in ("uint8", "float32"):
        return Input(declared.shape, "int32", range=embeddings.input_range(graph, declared))
    if len(declared.shape) == 3:
        first, last = (size <= MOST_COLOURS for size in declared.shape[::2])
        usual = usual if first == last else "NCHW" if first else "NHWC"
    guess = Input(declared.shape, cast(InputType, declared.dtype), stated or usual)
    walk = _Walk(graph, {declared: Input((guess.value.size,), guess.dtype)}, sign_zero=1)
    for node in graph.nodes:
        if any(name and name not in walk.tensors for name in node.inputs):
            continue  # it depends on another input
        x = walk.tensors.get(node.inputs[0])
        try:
            if (
                isinstance(x, Activation)
                and x.layer in walk.builder.inputs
                and node.op in _WINDOWED
            ):
                return _as_read(guess, pictures.unpadded(x.index)[0])
            if walk.makes_layers(node):
                break
            walk.visit(node)
        except ModelError:  # the translation will list this with the other refusals
            break
    return guess


def _as_read(guess: Input, planes: np.ndarray) -> Input:
    channels, height, width = planes.shape
    is_even = all(len(np.unique(np.diff(planes, axis=axis))) <= 1 for axis in range(3))
    if planes.size != guess.value.size or not is_even:  # a crop or a shuffle shows no layout
        return guess
    if min(height, width) > 1 and abs(planes[0, 1, 0] - planes[0, 0, 0]) < np.ptp(planes[0, 0]):
        height, width = width, height  # the graph transposes its pictures
    if channels > 1 and height * width > 1:
        guess = replace(guess, layout="NCHW" if np.ptp(planes[0]) < height * width else "NHWC")
    for given in (guess, replace(guess, layout="NHWC" if guess.layout == "NCHW" else "NCHW")):
        if given.image_shape == (height, width, channels) and (given is guess or channels == 1):
            return given
    view = (channels, height, width) if guess.layout == "NCHW" else (height, width, channels)
    return replace(guess, view=view)


class _Walk:
    def __init__(
        self,
        graph: Graph,
        given: Mapping[GraphInput, Input],
        sign_zero: Side | None,
        in_source: Collection[str] = (),
    ) -> None:
        self.graph, self.in_source = graph, in_source
        self.dtypes: dict[str, np.dtype] = {each.name: np.dtype(each.dtype) for each in given}
        self.builder = Builder(list(given.values()), sign_zero)
        self.tensors: dict[str, Any] = dict(graph.constants)
        for declared, taken in given.items():
            index = indices.places(taken.image_shape)
            index = index.transpose(2, 0, 1) if taken.planar else index
            index = index.reshape(1, *declared.shape)
            formula = embeddings.as_declared(declared) if taken.range else Formula()
            self.tensors[declared.name] = Activation(taken.name, index, formula)

    def makes_layers(self, node: Node) -> bool:
        computed = any(isinstance(self.tensors.get(name), Activation) for name in node.inputs)
        passive = node.op in moves.OPERATORS | elementwise.OPERATORS | {"Shape"}
        return bool(self.builder.layers) or (computed and not passive)

    def visit_all(self) -> None:
        """Go on past a refusal, so that one error lists them all."""
        refused = refusals.Refusals(self.builder, self.tensors, self.dtypes)
        for node in self.graph.nodes:
            if not refused.hides(node, node.op in _SUPPORTED):
                try:
                    self.visit(node)
                except UnsupportedNode as error:
                    refused.add(node, error)
        refused.raise_any(self.graph.outputs)

    def visit(self, node: Node) -> None:
        with node.blamed():
            inputs = [self.tensors[name] if name else None for name in node.inputs]
            for name, result in zip(node.outputs, self._results(node, inputs), strict=False):
                if isinstance(result, Activation):
                    self._note_type(node, name, result)
                    # A move changes no values, so the check can use the tensor before it.
                    earlier = result.tensor if node.op in moves.OPERATORS else None
                    tensor = SourceTensor(name, result.index) if name in self.in_source else earlier
                    result = self._shared(name, replace(result, tensor=tensor))
                self.tensors[name] = result

    def _dtype(self, name: str) -> np.dtype:
        return self.dtypes[name] if name in self.dtypes else self.tensors[name].dtype

    def _note_type(self, node: Node, name: str, x: Activation) -> None:
        """Record a tensor's type. Layers can't overflow or round down, so refuse nodes that do."""
        dtype = [self.dtypes[read] for read in node.inputs if read in self.dtypes][-1]
        if node.op == "Cast":
            dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"])
        elif node.op == "Attention" or (node.op == "Gather" and node.inputs[0] not in self.dtypes):
            dtype = np.dtype(np.float32)  # and not that of the mask, or of the ids
        elif node.op in _RETYPING:
            zeros = np.zeros((1, self.builder.values[x.layer].channels), np.float32)
            dtype = x.formula(zeros).dtype
        self.dtypes[name] = dtype
        wraps = node.op in elementwise.ARITHMETIC and elementwise.is_narrow(dtype)
        rounds = node.op in ("Div", "ReduceMean") and dtype.kind == "i"
        if (wraps or rounds) and not x.formula.discrete:
            raise ModelError(
                f"it computes in {dtype}, which wraps or rounds down; cast its input to float first"
            )

    def _results(self, node: Node, inputs: list[Any]) -> list[Any]:
        node.require_sound()
        if node.op == "CastLike" and isinstance(inputs[1], Activation):
            inputs = [inputs[0], np.zeros(1, self.dtypes[node.inputs[1]])]
        operands = [x for x in inputs if isinstance(x, Activation)]
        if not operands:  # arithmetic on shapes
            return evaluate(node, inputs)
        if node.op in ("Shape", "Size"):
            return evaluate(node, [operands[0].index])
        if embeddings.is_lookup(node, inputs):
            return [embeddings.lookup(self.builder, node, *inputs)]
        if node.op in moves.OPERATORS:
            return moves.move(self.builder, node, inputs)
        if node.op not in _SUPPORTED:
            raise refusals.unsupported(node)
        if any(self.graph.is_used(name) for name in node.outputs[1:] if name):
            raise ModelError("only its first output is supported")
        emit = partial(self._emit, node)
        if node.op == "Attention":
            is_boolean = any(self._dtype(name).kind == "b" for name in node.inputs[3:4] if name)
            return [attention.spelled_out(emit, node, inputs, is_boolean)]
        if node.op in _COMPOSITES:
            return [_COMPOSITES[node.op](emit, node, *inputs)]
        if choices.is_needed(node, inputs):
            return [choices.OPERATORS[node.op](self.builder, emit, node, *inputs)]
        if node.op in image_scales.PRODUCTS and (
            result := image_scales.scaled_afterwards(self.builder, emit, node, inputs)
        ):
            return [result]
        if node.op == "MatMul" and len(operands) == 2:
            return [matmuls.of_two(self.builder, emit, node, *operands)]
        sliding = node.op in ("Conv", "MaxPool", "AveragePool") and operands[0] is inputs[0]
        if sliding and pictures.is_transposed(self.builder, inputs[0]):
            rest = [w.swapaxes(2, 3) if np.ndim(w) == 4 else w for w in inputs[1:]]
            upright = [pictures.mirrored(inputs[0]), *rest]
            result = _MAKERS[node.op](self.builder, geometry.mirrored(node), upright)
            return [pictures.mirrored(result)]
        is_join = len(operands) > 1 and node.op in joins.ARITHMETIC
        if is_join and not elementwise.share_levels(node, operands):
            return [joins.combine(self.builder, node, inputs)]
        return [_MAKERS[node.op](self.builder, node, inputs)]

    def _emit(self, node: Node, op: str, *inputs: Any, **attributes: Any) -> Activation:
        """One step of a composite node. The source has no tensor for its result."""
        (result,) = self._results(node.becoming(op, **attributes), list(inputs))
        return replace(result, tensor=None) if isinstance(result, Activation) else result

    def _shared(self, name: str, x: Activation) -> Activation:
        """Make layers now for floats that several nodes read, so that they are computed once.

        A long formula is ended too, as the search for thresholds costs a power of its work.
        """
        if x.formula.work > _MOST_WORK and self.dtypes[name] == np.float32:
            return self.builder.computed(x)
        readers = [node for node in self.graph.readers.get(name, ()) if node.op != "Shape"]
        floats = x.layer in self.builder.layers and self.builder.values[x.layer].kind == "float"
        wanted = len(readers) > 1 and any(node.op not in _BINARISERS for node in readers)
        if floats and wanted and not x.formula.has("stairs", "curve"):
            return self.builder.computed(x)
        return x
