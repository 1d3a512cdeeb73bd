"""The disk cache of kernels and measurements: a file for each entry, within a size limit.

A file holds one line of JSON, which starts with a checksum, and then any machine code. The cache
only saves time, so an entry that is damaged or can't be read is simply a miss. It takes no lock and
keeps no file open, so any number of processes may share it, or fork.
"""

import hashlib
import json
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

MAX_BYTES = 256 << 20
_BLOCK_BYTES = 4096  # what even the smallest file takes on a disk
_SUFFIXES = {"kernels": "", "measurements": ".jsonl"}
# BNN_CACHE_DIR may name a folder that holds other files too, so only these are ever deleted.
_OWN_NAME = re.compile(r"(\.bnn-)?([0-9a-f]{16}){1,2}(\.jsonl)?")
_COMPILERS = (
    *("numpy", "numba", "llvmlite", "numba-cuda"),
    *("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"),
)


class DiskCache:
    """Entries by key, while the `sources`, the `versions` and the compilers stay the same."""

    def __init__(self, folder: Path, sources: Iterable[Path], *versions: str) -> None:
        self.folder = folder
        tools = repr((versions, _compiler_versions())).encode()
        self._salt = _digest(*(path.read_bytes() for path in sorted(sources)), tools)
        self._room = 0  # bytes that may be written before the cache is pruned again

    def load(self, key: str) -> tuple[dict[str, Any], bytes] | None:
        """An entry's facts and its code."""
        path, entry = self._path(key), b""
        with suppress(OSError):
            entry = path.read_bytes()
            os.utime(path)  # marks it as recently used, unless the cache is read-only
        if entry != self._with_checksum(key, entry.partition(b", ")[2]):
            return None
        line, _, code = entry.partition(b"\n")
        return json.loads(line), code

    def store(self, key: str, facts: dict[str, Any], code: bytes = b"") -> None:
        """Write an entry whole, or raise OSError."""
        line = json.dumps(facts | {"key": key}).removeprefix("{") + "\n"
        entry = self._with_checksum(key, line.encode() + code)
        self._room -= _on_disk(len(entry))
        if self._room < 0:
            self._room = MAX_BYTES // 16
            _prune(self.folder.parent, MAX_BYTES - self._room - _on_disk(len(entry)))
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f".bnn-{os.urandom(8).hex()}"
        try:
            draft.write_bytes(entry)
            with suppress(FileNotFoundError):  # another process has pruned it already
                draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        name = _digest(self._salt, key.encode())[:32].decode()
        return self.folder / (name + _SUFFIXES[self.folder.name])

    def _with_checksum(self, key: str, rest: bytes) -> bytes:
        """Damaged machine code would crash the process, so the checksum covers all that follows."""
        return b'{"check": "%s", %s' % (_digest(self._salt, key.encode(), rest), rest)


@cache
def _compiler_versions() -> list[str]:
    found = [f"{name} {each.version}" for name in _COMPILERS for each in distributions(name=name)]
    return [f"python {platform.python_version()}", *found]


def _digest(*parts: bytes) -> bytes:
    joined = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(joined).hexdigest().encode()


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _prune(root: Path, room: int) -> None:
    """Keep the most recently used entries that fit in `room` bytes, whichever version made them."""
    entries = []
    for folder, _, names in (each for kind in _SUFFIXES for each in os.walk(root / kind)):
        for name in filter(_OWN_NAME.fullmatch, names):
            with suppress(OSError):  # another process may be pruning too
                status = os.lstat(f"{folder}/{name}")
                entries.append((status.st_mtime_ns, status.st_size, folder, name))
    for _, size, folder, name in sorted(entries, reverse=True):
        room -= _on_disk(size)
        if room < 0:
            with suppress(OSError):
                Path(folder, name).unlink()
