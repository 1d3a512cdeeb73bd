"""Compiled kernels on disk, for the CPU and the GPU alike."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bnn import expressions, packing, values
from bnn.cache import DiskCache
from bnn.errors import notices
from bnn.files import cache_dir

# The sources that all back ends' kernels are built on.
_MODULES = (expressions, packing, values)
_SHARED = (*Path(__file__).parent.glob("*.py"), *(Path(str(each.__file__)) for each in _MODULES))
_SHARED_BY_GPUS = tuple(Path(__file__).with_name("gpu").glob("*.py"))


@dataclass
class Usage:
    """What this process has asked of the cache, and what has gone wrong with it."""

    found: set[str] = field(default_factory=set)
    compiled: set[str] = field(default_factory=set)
    unwritable: str = ""  # why the cache can't be written, if so
    misfits: dict[str, str] = field(default_factory=dict)  # notices that wait for the next miss


usage = Usage()


class KernelCache:
    """For the back end in `package_dir`. `versions` name whatever else shapes its code."""

    def __init__(self, package_dir: Path, *versions: str, on_gpu: bool = False) -> None:
        sources = [*package_dir.rglob("*.py"), *_SHARED, *(_SHARED_BY_GPUS if on_gpu else ())]
        self._disk = DiskCache(cache_dir() / "kernels", sources, *versions)

    def get(self, key: str) -> bytes | None:
        entry = self._disk.load(key)
        if entry is None:
            while usage.misfits:
                notices.warning("%s", usage.misfits.popitem()[1])
            return None
        if key not in usage.compiled:
            usage.found.add(key)
        return entry[1]

    def put(self, key: str, code: bytes) -> None:
        usage.compiled.add(key)
        try:
            self._disk.store(key, {}, code)
        except OSError as error:
            if not usage.unwritable:
                notices.warning(
                    "Kernels can't be kept in %s: %s. Each process will compile its own, unless "
                    "BNN_CACHE_DIR names a folder that can be written.",
                    *(self._disk.folder, error.strerror),
                )
            usage.unwritable = error.strerror or str(error)


def warmed_for() -> list[str]:
    """The processors that `bnn warm` has filled the cache for. Each has an empty file."""
    with suppress(OSError):
        return sorted(os.listdir(cache_dir() / "warmed"))  # noqa: PTH208
    return []


def mark_warm(processor: str) -> None:
    with suppress(OSError):  # a read-only cache that lacks no kernel is warm all the same
        (cache_dir() / "warmed").mkdir(parents=True, exist_ok=True)
        (cache_dir() / "warmed" / processor).touch()


def expect_misfit(processor: str, warmed: list[str]) -> None:
    """Have the next miss, if there is one, explain that the cache is for other processors."""
    usage.misfits[processor] = (
        f"The cache in {cache_dir()} was warmed for {', '.join(warmed)}, which doesn't fit this "
        f"processor, {processor}, so kernels are compiled now. Run `bnn warm` on one like it."
    )
