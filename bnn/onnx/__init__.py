"""ONNX and QONNX import, and ONNX export. Needs the `onnx` extra."""

from bnn.onnx.exporter import export_model

__all__ = ["export_model"]
