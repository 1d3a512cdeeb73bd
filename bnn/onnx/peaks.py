"""A tensor divided by its own largest magnitude, as in DoReFa's quantiser, has known limits.

Without them, the Round that follows would seem to have endless levels.
"""

import numpy as np

from bnn.onnx.graph import Graph, Node

_TINY = np.array(np.finfo(np.float32).tiny)


def limit_peak_ratios(graph: Graph) -> Graph:
    """Follow x / (k * max|x|) with a Clip to 1 / k, which changes no value.

    Where x is all zeros the ratio is taken as 0, so a Where that guards against that can go.
    """
    nodes, constants = [], {}
    for node in graph.nodes:
        with node.blamed():
            division = _guarded_division(graph, node) or node
            limit = _limit(graph, division) if division.op == "Div" else None
        if limit is None:
            nodes.append(node)
            continue
        tiny, low, high, divisor, ratio = (
            f"{node.output}/{role}" for role in ("tiny", "low", "high", "divisor", "ratio")
        )
        constants.update({tiny: _TINY, low: np.array(-limit), high: np.array(limit)})
        nodes += [
            node.becoming("Max", division.inputs[1], tiny, output=divisor),
            node.becoming("Div", division.inputs[0], divisor, output=ratio),
            node.becoming("Clip", ratio, low, high),
        ]
    return graph.with_nodes(nodes, **constants)


def _guarded_division(graph: Graph, node: Node) -> Node | None:
    """The Div in Where(d == 0, 0, x / d), which is TensorFlow's divide_no_nan."""
    if node.op != "Where":
        return None
    test, division = graph.made_by(node.inputs[0], "Equal"), graph.made_by(node.inputs[2], "Div")
    if not test or not division or test.inputs[0] != division.inputs[1]:
        return None
    zeros = (_number(graph, name) == 0 for name in (test.inputs[1], node.inputs[1]))
    return division if all(zeros) else None


def _limit(graph: Graph, division: Node) -> np.float32 | None:
    (x, divisor), factor = division.inputs, np.float32(1)
    if product := graph.made_by(divisor, "Mul"):
        divisor, constant = sorted(product.inputs, key=graph.constants.__contains__)
        factor = _number(graph, constant)
    peak = graph.made_by(divisor, "ReduceMax")
    magnitude = peak and graph.made_by(peak.inputs[0], "Abs")
    if not peak or not magnitude or not factor > 0:
        return None
    axes = sorted(peak.setting("axes", [*map(graph.constants.get, peak.inputs)], 1, ()))
    if x == magnitude.inputs[0]:  # each value must meet the peak that it is part of
        is_aligned = peak.get("keepdims", 1) or axes == list(range(len(axes)))
    else:
        turn = graph.made_by(x, "Transpose")
        is_same = turn and turn.inputs == magnitude.inputs
        is_aligned = turn and is_same and len(axes) in (0, len(turn.get("perm", ())))
    return 1 / factor if is_aligned else None


def _number(graph: Graph, name: str) -> np.float32:
    """A constant of one value, or else NaN."""
    value = graph.constants.get(name, np.empty(0))
    return np.float32(value.item() if value.size == 1 else np.nan)
