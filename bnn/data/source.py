"""What every reader yields: images as they are stored, a block at a time."""

import errno
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tarfile import TarError
from zipfile import BadZipFile

import numpy as np

from bnn.errors import DataError, RunError
from bnn.network import AxisOrder

MAX_IMAGES = 100_000_000

# Calling a block gives its images. Work that needs no order waits until then, for any thread to do.
Block = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Source:
    """`blocks(count, size)` yields the first `count` images, at most `size` at a time."""

    title: str
    shape: tuple[int, ...]  # the number of images comes first
    dtype: np.dtype
    blocks: Callable[[int, int], Iterator[Block]]
    labels: np.ndarray | None = None  # as stored: numbers, one-hot rows or class names
    labels_are_classes: bool = False  # the reader has already turned text into classes
    names: Sequence[str] | None = None
    folder: Path | None = None  # set if `names` are paths below this folder
    layout: AxisOrder | None = None  # set if the format defines it
    files: Sequence[Path] = ()
    block_size: int = MAX_IMAGES  # slow readers ask for small blocks, to keep every thread busy
    parallel: bool = True  # whether several threads get through its blocks faster than one
    is_random: bool = False
    labels_file: Path | None = None  # if they have one of their own
    check_whole: Callable[[], None] | None = None  # reads on to the checksum after a --limit


def spans(count: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, count)) for start in range(0, count, size))


def by_range(read: Callable[[int, int], np.ndarray]) -> Callable[[int, int], Iterator[Block]]:
    """The blocks of a reader that can fetch any range of images."""
    return lambda count, size: (partial(read, *span) for span in spans(count, size))


def ready(images: np.ndarray) -> Block:
    return lambda: images


def in_memory(title: str, images: np.ndarray, labels: np.ndarray | None = None) -> Source:
    blocks = by_range(lambda start, stop: images[start:stop])
    return Source(title, images.shape, images.dtype, blocks, labels)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn the ways in which a file fails into errors that name it."""
    try:
        yield
    except (OSError, EOFError, zlib.error, BadZipFile, TarError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise RunError(f"the disk is full, so {name} can't be unpacked; set TMPDIR") from None
        if cause := getattr(error, "strerror", None):
            raise DataError(f"{name}: {cause}") from None
        raise damaged(name, error) from None


def damaged(name: object, cause: object) -> DataError:
    return DataError(f"{name} is damaged or cut short ({cause}); copy or download it again")
