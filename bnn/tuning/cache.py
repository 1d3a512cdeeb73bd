"""Measurements in the disk cache, and the keys that they are kept under."""

import hashlib
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path

import numpy as np

from bnn.cache import DiskCache
from bnn.errors import notices
from bnn.files import cache_dir
from bnn.kernels.launch import Tensor
from bnn.tuning.measurements import Measurement

_PACKAGE = Path(__file__).parents[1]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def structure(thing: object) -> object:
    """All that the time of launches depends on: no weight's value, and no layer's name."""
    if isinstance(thing, np.ndarray):
        return thing.dtype.name, thing.shape
    if isinstance(thing, Tensor):
        return thing.buffer.device, structure(thing.layout)
    if isinstance(thing, tuple):
        return tuple(map(structure, thing))
    if is_dataclass(thing):
        kept = (field.name for field in fields(thing) if field.name not in ("layers", "fuse"))
        return type(thing).__name__, *(structure(getattr(thing, name)) for name in kept)
    return thing


class MeasurementCache:
    """A `fresh` cache reads nothing from the disk, and its entries replace the older ones."""

    def __init__(self, fresh: bool = False) -> None:
        self._disk = DiskCache(cache_dir() / "measurements", _PACKAGE.rglob("*.py"))
        self._known: dict[str, Measurement] = {}
        self._fresh, self._writable, self.added = fresh, True, 0

    def get(self, key: str) -> Measurement | None:
        if key not in self._known and not self._fresh and (entry := self._disk.load(key)):
            self._known[key] = Measurement(*(entry[0][field.name] for field in fields(Measurement)))
        return self._known.get(key)

    def put(self, key: str, measurement: Measurement, what: str, where: str) -> None:
        """`what` and `where` are for whoever reads the file."""
        self._known[key] = measurement
        self.added += 1
        try:
            if self._writable:
                self._disk.store(key, {"what": what, "where": where, **asdict(measurement)})
        except OSError as error:
            self._writable, folder = False, self._disk.folder
            notices.warning("Measurements can't be kept in %s: %s.", folder, error.strerror)
