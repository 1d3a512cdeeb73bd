"""Measurements on disk, one JSON object to a line."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bnn.errors import notices
from bnn.files import cache_dir
from bnn.kernels.cache import compiler_versions
from bnn.kernels.steps import Tensor
from bnn.tuning.measurements import Measurement

_TIMED_CODE = ("kernels", "plan", "scheduler", "tuning")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def outline(thing: object) -> object:
    """All that the time of steps depends on: no weight's value, and no layer's name."""
    if isinstance(thing, np.ndarray):
        return thing.dtype.name, thing.shape
    if isinstance(thing, Tensor):
        return thing.buffer.device, outline(thing.layout)
    if isinstance(thing, tuple):
        return tuple(map(outline, thing))
    if is_dataclass(thing):
        kept = (field.name for field in fields(thing) if field.name not in ("layers", "fuse"))
        return type(thing).__name__, *(outline(getattr(thing, name)) for name in kept)
    return thing


@cache
def source_digest() -> str:
    package = Path(__file__).parent.parent
    sources = [path for name in _TIMED_CODE for path in sorted((package / name).rglob("*.py"))]
    return digest(*(path.read_bytes() for path in sources), compiler_versions())


class MeasurementCache:
    """Lines are only ever appended, each in one write and with a checksum.

    So writers need no lock, and damage costs just the lines that it touches. A `fresh` cache reads
    nothing, and its lines supersede the older ones.
    """

    def __init__(self, fresh: bool = False) -> None:
        self.path = cache_dir() / "measurements" / f"{source_digest()}.jsonl"
        self.added = 0
        self._known: dict[str, Measurement] = {}
        self._writable = True
        stored = b""
        with suppress(OSError):
            stored = self.path.read_bytes()
        self._unfinished_line = stored[-1:] not in b"\n"
        for line in () if fresh else stored.splitlines():
            with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                self._read(json.loads(line))

    def _read(self, entry: dict[str, Any]) -> None:
        if entry.pop("check") == digest(entry):
            values = {field.name: entry[field.name] for field in fields(Measurement)}
            self._known[entry["key"]] = Measurement(**values)

    def get(self, key: str) -> Measurement | None:
        return self._known.get(key)

    def put(self, key: str, measurement: Measurement, what: str, where: str) -> None:
        """`what` and `where` are for whoever reads the file."""
        self._known[key] = measurement
        self.added += 1
        entry = {"what": what, "where": where, **asdict(measurement), "key": key}
        line = "\n" * self._unfinished_line + json.dumps(entry | {"check": digest(entry)}) + "\n"
        self._unfinished_line = False
        if not self._writable:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(line.encode())
        except OSError as error:
            self._writable = False
            notices.warning("Measurements can't be kept in %s: %s.", self.path, error.strerror)
