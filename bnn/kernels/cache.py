"""Compiled kernels on disk, for the CPU and the GPU alike."""

import hashlib
from contextlib import suppress
from pathlib import Path

from bnn.errors import BnnError
from bnn.files import cache_dir, whole_file

_DIGEST_BYTES = hashlib.sha256().digest_size


class KernelCache:
    """Bytes by key, for as long as the sources in `package_dir` and the `versions` stay the same.

    `versions` name whatever else shapes the code, such as the compilers and the target. The cache
    only saves time: an entry that is damaged, or can't be read or written, is simply a miss.
    """

    def __init__(self, package_dir: Path, *versions: str) -> None:
        sources = [path.read_bytes() for path in sorted(package_dir.rglob("*.py"))]
        self._salt = _digest(*sources, *(version.encode() for version in versions))
        self._folder = cache_dir() / "kernels" / f"{package_dir.name}-{self._salt.hex()[:16]}"

    def get(self, key: str) -> bytes | None:
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        data = entry[_DIGEST_BYTES:]
        return data if entry[:_DIGEST_BYTES] == self._seal(key, data) else None

    def put(self, key: str, data: bytes) -> None:
        with suppress(BnnError, OSError), whole_file(self._path(key)) as draft:
            draft.write_bytes(self._seal(key, data) + data)

    def _path(self, key: str) -> Path:
        return self._folder / _digest(key.encode()).hex()[:32]

    def _seal(self, key: str, data: bytes) -> bytes:
        """Damaged machine code would crash the process, so each entry carries a checksum."""
        return _digest(self._salt, key.encode(), data)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
