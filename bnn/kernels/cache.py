"""Compiled kernels on disk, for the CPU and the GPU alike."""

from contextlib import suppress
from pathlib import Path

from bnn import expressions, packing, values
from bnn.cache import DiskCache
from bnn.files import cache_dir

# The sources that both back ends' kernels are built on.
_MODULES = (expressions, packing, values)
_SHARED = (*Path(__file__).parent.glob("*.py"), *(Path(str(each.__file__)) for each in _MODULES))


class KernelCache:
    """For the back end in `package_dir`. `versions` name whatever else shapes its code."""

    def __init__(self, package_dir: Path, *versions: str) -> None:
        sources = [*package_dir.rglob("*.py"), *_SHARED]
        self._disk = DiskCache(cache_dir() / "kernels", sources, *versions)

    def get(self, key: str) -> bytes | None:
        entry = self._disk.load(key)
        return entry[1] if entry else None

    def put(self, key: str, code: bytes) -> None:
        with suppress(OSError):  # the next process will compile it again
            self._disk.store(key, {}, code)
