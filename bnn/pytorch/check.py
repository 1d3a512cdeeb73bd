"""Comparing a traced graph with the module that it came from.

Comparing outputs alone can't tell a fault from a rounding, as one flipped bit spreads through all
later layers. So the module runs first, and all its tensors are kept. Wherever a node's result is
within rounding of one of them, the graph goes on from the module's values. A faithful graph then
makes the very same bits, and must end at the module's outputs.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bnn.batches import Batch, parts_of
from bnn.onnx.check import Disagreement
from bnn.onnx.graph import Graph, Node
from bnn.onnx.source import Source
from bnn.packing import ceil_div
from bnn.pytorch.tracing import Subject

_ROUNDING = 1e-4  # of a tensor's largest value
_GLANCE = 64  # elements, which rule out most tensors quickly
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MEANS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")


class _Tensors(TorchDispatchMode):
    """Keeps a flat copy of every float tensor that PyTorch computes, by its size."""

    def __init__(self) -> None:
        super().__init__()
        self.by_size: dict[int, list[np.ndarray]] = defaultdict(list)
        self.strays: list[Node] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and each.dtype == torch.float32:
                self.by_size[each.numel()].append(each.detach().numpy().flatten())
        return result

    def forget(self) -> None:
        self.by_size.clear()
        self.strays.clear()

    def nearest(self, node: Node, inputs: Sequence[Any], result: Any) -> Any:
        """The module's tensor that is this result but for rounding, or else the result."""
        if not (isinstance(result, np.ndarray) and result.dtype == np.float32 and result.size):
            return result
        ours = result.ravel()
        slack = _ROUNDING * max(_largest(ours), _largest_term(node, inputs))
        few = slice(None, None, ceil_div(ours.size, _GLANCE))
        likely = (x for x in self.by_size[ours.size] if _agree(x[few], ours[few], slack).all())
        if close := [x for x in likely if _agree(x, ours, slack).all()]:
            return min(close, key=lambda x: np.nansum(abs(x - ours))).reshape(result.shape)
        if node.op in _PRODUCTS:  # PyTorch computes these too, so here is a likely fault
            self.strays.append(node)
        return result


class _DataUses(TorchFunctionMode):
    """Notes the lines that use `.data` of anything but a weight, which the tracer can't see."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, None] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        is_data = getattr(getattr(func, "__self__", None), "__name__", "") == "data"
        if is_data and not isinstance(args[0], torch.nn.Parameter):
            caller = traceback.extract_stack(limit=2)[0]
            self.lines[f"{caller.filename}, line {caller.lineno}"] = None
        return func(*args, **kwargs or {})


def check_trace(subject: Subject, graph: Graph, images: Batch) -> None:
    """Raise a Disagreement unless the graph gives the module's outputs for all these images."""
    tensors, source = _Tensors(), None
    for start in range(0, len(images), subject.batch):
        batch = images[np.arange(start, start + subject.batch) % len(images)]
        tensors.forget()
        with tensors:
            wanted = subject.run(parts_of(batch))
        with np.errstate(all="ignore"):
            # Weights are computed as the source is made, and they follow the module's too.
            source = source or Source(graph, {}, tensors.nearest)
            found = source.tensors(batch, graph.outputs)
            fault = _difference(subject, wanted, [found[name] for name in graph.outputs])
        if fault:
            where = "".join(f", from {node.name!r} on" for node in tensors.strays[:1])
            raise Disagreement(
                f"its trace computes something else{where}: {fault}. {likely_cause(subject)}"
            )


def likely_cause(subject: Subject) -> str:
    """Why a trace may have lost a part of the module."""
    with _DataUses() as uses:
        subject.run_example()
    if uses.lines:
        return (
            f"Tracing drops what is done through .data, as in {' and '.join(uses.lines)}; "
            "for x.data = x.data.sign(), write x = x + (x.sign() - x).detach()"
        )
    return (
        "Tracing loses branches on a tensor's values, work done in NumPy or on Python's numbers, "
        "changes through a view, and state that changes from call to call; leave those out"
    )


def _difference(subject: Subject, wanted: list[np.ndarray], found: list[np.ndarray]) -> str | None:
    if [x.shape for x in wanted] != [x.shape for x in found]:
        shapes = [[list(x.shape) for x in outputs] for outputs in (wanted, found)]
        return "the module's outputs have the shapes {}, and the trace's {}".format(*shapes)
    for name, theirs, ours in zip(subject.output_names, wanted, found, strict=True):
        if not (agree := _agree(theirs, ours, _ROUNDING * _largest(ours))).all():
            at = agree.argmin()
            return f"the module's {name} has {theirs.flat[at]:.6g} for its {ours.flat[at]:.6g}"
    return None


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _largest_term(node: Node, inputs: Sequence[Any]) -> float:
    """Sums round by the size of their terms, even where those cancel."""
    if node.op in _PRODUCTS:
        return _largest(inputs[0]) * _largest(inputs[1])
    if node.op == "BatchNormalization":
        _, scale, _, mean, variance = inputs
        return _largest(mean * scale / np.sqrt(variance + node.get("epsilon", 1e-5)))
    return _largest(inputs[0]) if node.op in _MEANS else 0


def _agree(first: np.ndarray, second: np.ndarray, slack: float) -> np.ndarray:
    return (abs(first - second) <= slack) | (first == second) | np.isnan(first) & np.isnan(second)
