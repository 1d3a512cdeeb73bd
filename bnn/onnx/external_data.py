"""Which files an ONNX model is made of."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message


def model_files(path: Path) -> Iterator[Path]:
    """The file itself, then those that hold its weights. Loading the model forgets their names."""
    yield path
    with suppress(OSError, EOFError, zlib.error, DecodeError):  # reading it will give the cause
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            model = onnx.load_model_from_string(stream.read(onnx.checker.MAXIMUM_PROTOBUF))
        yield from (path.parent / name for name in set(_locations(model)))


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)
