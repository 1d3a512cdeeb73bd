"""An ONNX graph as plain, frozen data, with its nodes in an order in which they can run."""

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from bnn.errors import ModelError

OLDEST_OPSET = 7  # older graphs broadcast by other rules
_STANDARD_DOMAINS = ("", "ai.onnx")
# QONNX's domain has been renamed twice, and files use all three names.
_QONNX_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_CHANNELS_LAST_DOMAIN = "qonnx.custom_op.channels_last"
_INPUT_TYPES: dict[int, str] = {
    TensorProto.UINT8: "uint8",
    TensorProto.FLOAT: "float32",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.BOOL: "bool",
}
_CONTROL_FLOW = "control flow isn't supported; export one fixed path through the network"
# How NumPy and onnx.reference answer operands that don't suit an operator.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, ArithmeticError),
    *(RuntimeError, AttributeError, AssertionError),
)


class UnsupportedNode(ModelError):
    """A node has no counterpart among the layers."""


@dataclass(frozen=True, eq=False)
class Node:
    """An optional input that was left out is named "". Foreign operators carry their domain.

    `fault` says why it will be refused, once every other such node has been found too.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 13
    fault: str = ""

    @property
    def output(self) -> str:
        return self.outputs[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def setting(self, attribute: str, inputs: Sequence[Any], place: int, default: Any) -> Any:
        """A parameter that older opsets hold as an attribute, and newer ones as an input."""
        given = inputs[place] if place < len(inputs) else None
        return self.get(attribute, default) if given is None else given

    def becoming(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> "Node":
        """A node that does this one's job, or part of it, under the same name."""
        return Node(self.name, op, inputs, (output or self.output,), attributes, fault=self.fault)

    def as_proto(self, inputs: Sequence[Any]) -> onnx.NodeProto:
        """The node alone, reading in0, in1 and so on. An input that is None is left out."""
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in self.attributes.items()
            if not (isinstance(value, list) and not value)
        }
        takes = ["" if given is None else f"in{place}" for place, given in enumerate(inputs)]
        gives = [f"out{place}" for place in range(len(self.outputs))]
        return helper.make_node(self.op, takes, gives, **attributes)

    def refusal(self, reason: str) -> UnsupportedNode:
        return UnsupportedNode(f"node {self.name!r} ({self.op}): {reason}")

    def require_sound(self) -> None:
        if self.fault:
            raise self.refusal(self.fault)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this node in whatever goes wrong while it is read."""
        try:
            yield
        except UnsupportedNode:
            raise
        except ModelError as error:
            raise self.refusal(str(error)) from None
        except _MALFORMED as error:
            reason = f"its inputs or attributes are malformed ({error})"
            if isinstance(error, IndexError):  # exporters write indices that span a fixed batch
                reason += "; if the batch is fixed, export for one image, or for any number"
            raise self.refusal(reason) from error
        except MemoryError:
            raise self.refusal("its result doesn't fit in memory") from None


@dataclass(frozen=True)
class GraphInput:
    """`batch` is None where the graph takes any number of images."""

    name: str
    dtype: str
    batch: int | None
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """`aliases` holds, for each tensor that a rewrite has dropped, the one that stands for it.

    So `outputs` may change, while `output_names` stay as the file has them.
    """

    inputs: tuple[GraphInput, ...]
    nodes: Sequence[Node]
    constants: Mapping[str, np.ndarray]
    outputs: tuple[str, ...]
    output_names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def batch(self) -> int | None:
        return next((declared.batch for declared in self.inputs if declared.batch), None)

    @property
    def input_names(self) -> list[str]:
        return [declared.name for declared in self.inputs]

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found

    def is_used(self, name: str) -> bool:
        return bool(self.readers.get(name)) or name in self.outputs

    def made_by(self, name: str, *ops: str) -> Node | None:
        """The node that makes a tensor, if its operator is one of these."""
        node = self.producers.get(name)
        return node if node and node.op in ops else None

    def with_nodes(self, nodes: Sequence[Node], **constants: np.ndarray) -> "Graph":
        return replace(self, nodes=nodes, constants={**self.constants, **constants})


def read_graph(model: onnx.ModelProto) -> Graph:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise ModelError("it holds no complete graph; is the file cut short?")
    opset = min(max(versions, default=13), onnx.defs.onnx_opset_version())
    if opset < OLDEST_OPSET:
        raise ModelError(f"opset {opset} is too old; export it with {OLDEST_OPSET} or later")
    if own := [(f.domain, f.name) for f in model.functions if f.domain not in _QONNX_DOMAINS]:
        model = inliner.inline_selected_functions(model, own)
    constants = {tensor.name: _array(tensor) for tensor in model.graph.initializer}
    inputs = tuple(_input(entry) for entry in model.graph.input if entry.name not in constants)
    if not inputs:
        raise ModelError("the graph has no input besides its weights")
    if len({declared.batch for declared in inputs} - {None}) > 1:
        sizes = ", ".join(f"{x.batch or 'any'} for {x.name!r}" for x in inputs)
        raise ModelError(
            f"each input's first axis must be the batch, but its size is {sizes}; "
            "export what is the same for all images as weights"
        )
    nodes = []
    for node in (_node(proto, opset) for proto in model.graph.node):
        if node.op == "Constant" and isinstance(node.get("value"), np.ndarray):
            constants[node.output] = node.get("value")
        else:
            nodes.append(node)
    outputs = tuple(dict.fromkeys(entry.name for entry in model.graph.output))
    graph = Graph(inputs, nodes, constants, outputs, outputs)
    return graph.with_nodes(_in_running_order(graph))


def _array(tensor: TensorProto) -> np.ndarray:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ModelError(f"tensor {tensor.name!r} lies in another file; import the model by path")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"tensor {tensor.name!r} is damaged ({error})") from None


def _input(entry: onnx.ValueInfoProto) -> GraphInput:
    tensor = entry.type.tensor_type
    if tensor.elem_type not in _INPUT_TYPES:
        raise ModelError(
            f"input {entry.name!r} must be float32 or uint8, or int32, int64 or bool for token ids "
            "and masks; export the model so"
        )
    sizes = [size.dim_value for size in tensor.shape.dim]
    if not 2 <= len(sizes) <= 4 or min(sizes[1:]) < 1:
        shown = [size if size > 0 else "?" for size in sizes]
        raise ModelError(
            f"input {entry.name!r} has shape {shown}, but needs a batch axis followed by one to "
            "three fixed sizes; export it with only the batch size left dynamic"
        )
    batch = sizes[0] if sizes[0] > 0 else None
    return GraphInput(entry.name, _INPUT_TYPES[tensor.elem_type], batch, tuple(sizes[1:]))


def _node(proto: onnx.NodeProto, opset: int) -> Node:
    known = proto.domain in _STANDARD_DOMAINS + _QONNX_DOMAINS
    op = proto.op_type if known else f"{proto.domain}.{proto.op_type}"
    if proto.domain == _CHANNELS_LAST_DOMAIN:
        op = f"{proto.op_type}NHWC"
    named = max((place for place, name in enumerate(proto.output) if name), default=0)
    outputs = tuple(proto.output[: named + 1]) or ("",)
    node = Node(proto.name or outputs[0], op, tuple(proto.input), outputs, opset=opset)
    if any(attribute.HasField("g") for attribute in proto.attribute):
        return replace(node, fault=_CONTROL_FLOW)
    with node.blamed():
        return replace(node, attributes={a.name: _attribute(a) for a in proto.attribute})


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(proto)
    if isinstance(value, TensorProto):
        return _array(value)
    return value.decode() if isinstance(value, bytes) else value


def _in_running_order(graph: Graph) -> Sequence[Node]:
    given = {"", *graph.input_names, *graph.constants}
    for name in graph.outputs:
        if name not in graph.producers and name not in given:
            raise ModelError(f"no node makes the output {name!r}")
    needs = {}
    for node in graph.nodes:
        if node.op != "Constant" and not node.fault and not any(node.inputs[:1]):
            raise node.refusal("it has no input")
        for name in node.inputs:
            if name not in graph.producers and name not in given:
                raise node.refusal(f"nothing makes its input {name!r}")
        needs[node] = [graph.producers[name] for name in node.inputs if name not in given]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise error.args[1][0].refusal("it depends on its own result") from None
