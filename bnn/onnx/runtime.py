"""Running one node in onnxruntime."""

import os
from collections.abc import Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from bnn.errors import ModelError
from bnn.files import require
from bnn.onnx.graph import OLDEST_OPSET, Node

_IR_VERSION = 10
_NUMPY_TYPES = {
    *("bool", "float16", "float", "double"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@cache
def onnxruntime() -> ModuleType:
    """The library, with its telemetry off."""
    # Only this variable, read as the library starts, stops its uploader and its device identifier.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = require("onnxruntime", "onnx")
    library.disable_telemetry_events()  # for Windows, and for a program that imported it earlier
    return library


def run(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """The node's outputs. Those of a type that NumPy lacks, such as int4, stay OrtValues."""
    onnxruntime()  # outside the try, as a missing library is no fault of the node's
    try:
        feeds = {f"in{place}": _ort_value(x) for place, x in enumerate(inputs) if x is not None}
        types = tuple((name, _element_type(value)) for name, value in feeds.items())
        session = _session(node.as_proto(inputs).SerializeToString(), types, node.opset)
        results = session.run_with_ort_values(None, feeds)
    except Exception as error:  # onnxruntime's errors have no common class
        raise ModelError(f"onnxruntime can't run it ({str(error).strip()})") from error
    return [x.numpy() if _element_type(x) in _NUMPY_TYPES else x for x in results]


def compute(op: str, *inputs: Any, **attributes: Any) -> np.ndarray:
    """One standard operator. A plain number stands for a float32 scalar."""
    arrays = [np.float32(x) if isinstance(x, int | float) else x for x in inputs]
    return run(Node(op, op, (), (op,), attributes, opset=19), arrays)[0]


def _ort_value(x: Any) -> Any:
    if isinstance(x, onnxruntime().OrtValue):
        return x
    array = np.asarray(x, order="C")
    if array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf":
        return onnxruntime().OrtValue.ortvalue_from_numpy(array)
    constant = Node("", "Constant", (), ("value",), {"value": array}).as_proto([])
    session = _session.__wrapped__(constant.SerializeToString(), (), 21)  # too large to cache
    return session.run_with_ort_values(None, {})[0]


def _element_type(value: Any) -> str:
    return value.data_type().removeprefix("tensor(").removesuffix(")")


@lru_cache(maxsize=512)
def _session(serialized: bytes, types: tuple[tuple[str, str], ...], opset: int) -> Any:
    """A session for one node, at the nearest opset that onnxruntime can load it in.

    Files name opsets that are newer than the runtime, or that some of their nodes don't belong to.
    """
    library, node = onnxruntime(), onnx.NodeProto.FromString(serialized)
    takes = [
        helper.make_tensor_value_info(name, TensorProto.DataType.Value(kind.upper()), None)
        for name, kind in types
    ]
    gives = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([node], "node", takes, gives)
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.log_severity_level = 4  # errors come as exceptions, and needn't be printed too
    errors = []
    versions = range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)
    for version in sorted(versions, key=lambda other: abs(other - opset)):
        opsets = [helper.make_opsetid("", version)]
        model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets)
        try:
            return library.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            errors.append(error)
    raise errors[0]
