"""Compiled kernels on disk, for the CPU and the GPU alike."""

import hashlib
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from bnn import packing, values
from bnn.errors import BnnError
from bnn.files import cache_dir, whole_file

_DIGEST_BYTES = hashlib.sha256().digest_size
_COMPILERS = (
    *("numpy", "numba", "llvmlite", "numba-cuda"),
    *("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"),
)
# The sources that both back ends' kernels are built on.
_SHARED = (*Path(__file__).parent.glob("*.py"), Path(packing.__file__), Path(values.__file__))


@cache
def compiler_versions() -> list[str]:
    found = [f"{name} {each.version}" for name in _COMPILERS for each in distributions(name=name)]
    return [f"python {platform.python_version()}", *found]


class KernelCache:
    """Bytes by key, while a back end's sources in `package_dir` and the compilers stay the same.

    `versions` name whatever else shapes the code, such as the target. The cache only saves time:
    an entry that is damaged, or can't be read or written, is simply a miss.
    """

    def __init__(self, package_dir: Path, *versions: str) -> None:
        sources = (path.read_bytes() for path in sorted([*package_dir.rglob("*.py"), *_SHARED]))
        self._salt = _digest(*sources, repr((versions, compiler_versions())).encode())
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
