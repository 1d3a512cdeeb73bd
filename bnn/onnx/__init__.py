"""ONNX and QONNX import, and ONNX export. Needs the `onnx` extra."""

from bnn.onnx.exporter import export_model
from bnn.onnx.importer import import_model

__all__ = ["export_model", "import_model"]
