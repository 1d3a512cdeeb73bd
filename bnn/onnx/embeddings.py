"""Inputs of integers, such as token ids and masks, and the tables that ids are looked up in."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from bnn import layers
from bnn.errors import ModelError
from bnn.expressions import X
from bnn.layers.thresholds import MAX_LEVELS
from bnn.onnx import indices, moves, pictures
from bnn.onnx.builder import Activation, Builder
from bnn.onnx.formulas import Formula, Operation
from bnn.onnx.graph import Graph, GraphInput, Node
from bnn.onnx.limits import UNLIMITED

_MASK_RANGE = 0, 1


def input_range(graph: Graph, declared: GraphInput) -> tuple[int, int]:
    """Ids must number a row in each of their tables. Any other integers are taken for a mask."""
    ranges = [*_table_ranges(graph, declared.name)]
    return (
        (max(low for low, _ in ranges), min(high for _, high in ranges)) if ranges else _MASK_RANGE
    )


def _table_ranges(graph: Graph, name: str) -> Iterator[tuple[int, int]]:
    waiting, seen = [(name, 0)], set()
    while waiting:
        name, added = waiting.pop()
        for node in graph.readers.get(name, ()):
            if node.op == "Gather" and node.inputs[0] in graph.constants:
                with node.blamed():
                    rows = graph.constants[node.inputs[0]].shape[node.get("axis", 0)]
                yield max(0, -added), rows - 1 - added
            elif node not in seen and (more := _added(graph, node, name)) is not None:
                seen.add(node)
                waiting += [(output, added + more) for output in node.outputs]


def _added(graph: Graph, node: Node, name: str) -> int | None:
    """What a node adds to each of these ids, if it leaves them as they are otherwise."""
    if node.op in {"Cast", *moves.OPERATORS}:
        return 0
    if node.op == "Add" or (node.op == "Sub" and node.inputs[0] == name):
        term = graph.constants.get(node.inputs[node.inputs[0] == name], np.empty(0))
        if term.size == 1 and term.dtype.kind == "i":
            return int(term.item()) * (1 if node.op == "Add" else -1)
    return None


def as_declared(declared: GraphInput) -> Formula:
    """Formulas start from floats, but the nodes that read such an input need its own type."""
    dtype, name = np.dtype(declared.dtype), declared.name
    cast = Node(name, "Cast", (name,), (name,), {"to": helper.np_dtype_to_tensor_dtype(dtype)})
    return Formula((Operation(cast, "stairs", lambda y, _: y.astype(dtype), ("multiply", X, 1)),))


def is_lookup(node: Node, inputs: list[Any]) -> bool:
    return node.op == "Gather" and not isinstance(inputs[0], Activation)


def _as_row_numbers(
    builder: Builder, node: Node, ids: Activation, rows: np.ndarray
) -> tuple[Activation, np.ndarray]:
    """The ids as a layer's plain integers, and the rows that those number."""
    value, plain = builder.values[ids.layer], replace(ids, formula=Formula(), tensor=None)
    if value.kind == "integer" and all(x.node.op == "Cast" for x in ids.formula.operations):
        return plain, rows
    if ids.fill is not None:
        raise ModelError("its indices are both computed and padded")
    if ids.layer in builder.inputs and value.kind == "integer" and value.low >= 0:
        # The table takes the place of the arithmetic, if that is the same for every token.
        numbers = np.arange(value.high + 1, dtype=np.float32).clip(value.low)
        found = ids.formula(numbers[:, None].repeat(value.channels, axis=1))
        if (found == found[:, :1]).all() and (abs(found + 0.5) < len(rows)).all():
            return plain, rows[found[:, 0].astype(int)]
    layer = builder.computed(ids).layer
    highest = min(builder.limits.get(layer, UNLIMITED)[1], len(rows) - 1)
    if highest >= MAX_LEVELS:
        raise ModelError(f"indices that the graph computes must stay below {MAX_LEVELS}")
    halves = np.tile(np.arange(max(1, highest)) + 0.5, (builder.values[layer].channels, 1))
    return replace(plain, layer=builder.add(layers.Quantize(halves), [layer], node)), rows


def lookup(builder: Builder, node: Node, table: np.ndarray, ids: Activation) -> Activation:
    axis = node.get("axis", 0) % table.ndim
    if table.dtype != np.float32:
        raise ModelError(f"its table must be float32, not {table.dtype}")
    if ids.fill is not None and (ids.fill[ids.index == indices.PADDING] < 0).any():
        raise ModelError("its indices are padded with a negative number")
    x, rows = _as_row_numbers(builder, node, ids, np.moveaxis(table, axis, 0))
    if not pictures.is_whole(builder, x):
        x = pictures.along(builder, node, x, -1)
    layer = builder.add(layers.Embedding(rows.reshape(len(rows), -1)), [x.layer], node)
    index = indices.places((builder.values[x.layer].size, *rows.shape[1:]))[x.index]
    before = range(x.index.ndim, x.index.ndim + axis)  # the table's axes ahead of the ids'
    return Activation(layer, indices.simplified(np.moveaxis(index, before, range(axis))), Formula())
