"""Reading an ONNX file, with the weights that it keeps in files beside it."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bnn.errors import ModelError

_GZIP_MAGIC = b"\x1f\x8b"


def read_model(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"can't be read: {error.strerror}") from None
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        if content.startswith(_GZIP_MAGIC):
            raise ModelError("is compressed; unpack it with gunzip first") from None
        raise ModelError("is not an ONNX file, or is cut short; export or copy it again") from None
    try:
        # onnx refuses absolute paths, ".." and links, so that a model can't read other files.
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ModelError(
            f"its external data must be whole, plain files in the model's own folder: {error}"
        ) from None
    return model
