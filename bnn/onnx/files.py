"""Reading an ONNX file, with the weights that it keeps in files beside it, and writing one."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from bnn.errors import ModelError
from bnn.files import whole_file

_LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF


def _read_graph_file(path: Path) -> onnx.ModelProto:
    """The model, without the weights that it keeps in other files."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ModelError("is larger than any ONNX file can be; name the graph, not its data")
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            return onnx.load_model_from_string(stream.read(_LARGEST_FILE))
    except (DecodeError, gzip.BadGzipFile, zlib.error, EOFError):
        raise ModelError("is not an ONNX file, or is cut short; export or copy it again") from None
    except OSError as error:
        raise ModelError(f"can't be read: {error.strerror}") from None


def read_model(path: Path) -> onnx.ModelProto:
    model = _read_graph_file(path)
    try:
        # onnx refuses absolute paths, ".." and links, so that a model can't read other files.
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ModelError(
            f"its external data must be whole, plain files in the model's own folder: {error}"
        ) from None
    return model


def model_files(path: Path) -> Iterator[Path]:
    """The file itself, then those that hold its weights. Loading the model forgets their names."""
    yield path
    with suppress(ModelError):  # `read_model` will give the cause
        yield from (path.parent / name for name in set(_locations(_read_graph_file(path))))


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)


def write_model(model: onnx.ModelProto, path: Path) -> None:
    data = model.SerializeToString()
    with whole_file(path) as draft:
        draft.write_bytes(gzip.compress(data, 1, mtime=0) if path.suffix == ".gz" else data)
