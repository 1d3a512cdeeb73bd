"""Arrays stored as a header and raw values: .npy, .npz and IDX, plain or gzipped."""

import gzip
import io
import math
import mmap
import shutil
import struct
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Literal, cast

import numpy as np

from bnn.data.labels import plain
from bnn.data.parts import missing_part, part_words
from bnn.data.source import Block, Source, by_range, damaged, reading, ready, spans
from bnn.errors import DataError, notices
from bnn.values import shape_text

GZIP_MAGIC = b"\x1f\x8b"
NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_LABEL_BYTES = 1 << 30
MAX_CHECKED_BYTES = 1 << 28  # the most that is read just to reach a checksum
_MAX_DEFLATE_RATIO = 1032

# The names of images and of labels in an .npz, in order of preference. Either may be joined to
# the name of a part, as in Keras's x_train and MedMNIST's test_images.
_NPZ_IMAGES = ("images", "image", "imgs", "x", "inputs", "inputs0", "data", "features", "arr0")
_NPZ_LABELS = ("labels", "label", "targets", "target", "y", "arr1")


@dataclass(frozen=True)
class StoredArray:
    """An array whose header has been checked against the bytes that follow it."""

    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"
    mappable: bool = False  # an uncompressed file of its own

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def check_length(self, length: int) -> None:
        if length != self.end:
            found = f"only {length - self.offset:,}" if length < self.end else "more"
            raise damaged(
                self.name,
                f"its header promises {shape_text(self.shape)} values in "
                f"{self.end - self.offset:,} bytes, but {found} follow",
            )

    def whole(self) -> np.ndarray:
        if self.end > MAX_LABEL_BYTES:
            raise DataError(f"{self.name} is past the limit of {MAX_LABEL_BYTES:,} bytes of labels")
        with reading(self.name), self.open() as stream:
            stream.read(self.offset)  # seeking would turn off a zip's checksum
            values = self._next(stream, self.shape)
            self._check_end(stream)
        # NumPy would make broken Python strings of these.
        is_text = self.dtype.kind == "U"
        if is_text and values.ravel().view(f"{self.dtype.byteorder}u4").max() > sys.maxunicode:
            raise damaged(self.name, "its text is not Unicode")
        return values

    def source(self, *files: Path) -> Source:
        source = Source(self.name, self.shape, self.dtype, by_range(self.mapped), files=files)
        if self.mappable:
            return source
        if self.order == "F":
            return replace(source, blocks=self._unpacked)
        return replace(source, blocks=self._streamed, check_whole=self._check_whole)

    def mapped(self, start: int, stop: int) -> np.ndarray:
        with reading(self.name), self.open() as file:
            return self._map(file, start, stop)

    def _map(self, file: IO[bytes], start: int, stop: int) -> np.ndarray:
        """Map these images alone, so that their pages are released with the returned array."""
        if self.order == "F":
            return np.memmap(file, self.dtype, "r", self.offset, self.shape, "F")[start:stop].copy()
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        page, skip = divmod(self.offset + start * row, mmap.ALLOCATIONGRANULARITY)
        length, offset = skip + (stop - start) * row, page * mmap.ALLOCATIONGRANULARITY
        if hasattr(mmap, "MAP_POPULATE"):  # one call instead of a fault for every few pages
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            pages = mmap.mmap(file.fileno(), length, flags, mmap.PROT_READ, offset=offset)
        else:
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return np.frombuffer(pages, self.dtype, offset=skip).reshape(-1, *self.shape[1:])

    def _streamed(self, count: int, size: int) -> Iterator[Block]:
        with reading(self.name), self.open() as stream:
            stream.read(self.offset)
            for start, stop in spans(count, size):
                yield ready(self._next(stream, (stop - start, *self.shape[1:])))
            if count == self.shape[0]:
                self._check_end(stream)

    def _check_end(self, stream: IO[bytes]) -> None:
        """Reading past the last value tests the checksum. Damage can lengthen a stream, too."""
        self.check_length(self.end + len(stream.read(1)))

    def _check_whole(self) -> None:
        with reading(self.name), self.open() as stream:
            read_to_checksum(self.name, stream)

    def _unpacked(self, count: int, size: int) -> Iterator[Block]:
        """In column order, each image is spread over the whole stream."""
        with reading(self.name), self.open() as stream, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            self.check_length(copy.tell())
            copy.flush()
            for span in spans(count, size):
                yield ready(self._map(copy, *span))

    def _next(self, stream: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        wanted = math.prod(shape) * self.dtype.itemsize
        if len(octets := stream.read(wanted)) < wanted:
            raise damaged(self.name, "it ends before its last value")
        return np.frombuffer(octets, self.dtype).reshape(shape, order=self.order)


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP_MAGIC


def open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzipped(path) else path.open("rb")


def read_to_checksum(name: object, stream: IO[bytes]) -> None:
    """Damage in a compressed stream often shows only at its end, where reading tests it."""
    for _ in range(MAX_CHECKED_BYTES >> 20):
        if not stream.read(1 << 20):
            return
    notices.warning("%s is long and only its start is used, so its checksum is untested", name)


def is_array(start: bytes) -> bool:
    is_idx = len(start) > 3 and start[:2] == b"\0\0" and start[2] in IDX_TYPES
    return is_idx or start.startswith(NPY_MAGIC)


def stored_array(path: Path) -> StoredArray:
    """An .npy or IDX file."""
    with reading(path):
        array = _from_header(str(path), partial(open_bytes, path))
        if is_gzipped(path):
            array.check_length(_unzipped_length(path, array.end))
            return array
        array.check_length(path.stat().st_size)
        return replace(array, mappable=True)


def _unzipped_length(path: Path, expected: int) -> int:
    """The length in gzip's trailer, if that is as expected. Otherwise, unzip to find out."""
    with path.open("rb") as file:
        packed = file.seek(-4, io.SEEK_END)
        trailer = int.from_bytes(file.read(4), "little")
    if expected > packed * _MAX_DEFLATE_RATIO:  # the file is too small to hold that much
        return min(trailer, expected - 1)
    if trailer == expected % (1 << 32):
        return expected
    with gzip.open(path) as stream:
        return stream.seek(expected + 1)


def _from_header(name: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> StoredArray:
    with opener() as stream:
        header = io.BytesIO(start := stream.read(1 << 14))
    try:
        if start.startswith(NPY_MAGIC):
            npy = np.lib.format
            first = npy.read_magic(header) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, by_column, dtype = read_header(header)
        else:
            _, code, dimensions = struct.unpack(">HBB", header.read(4))
            shape = struct.unpack(f">{dimensions}I", header.read(4 * dimensions))
            by_column, dtype = False, np.dtype(IDX_TYPES[code])
    except Exception:  # NumPy's header parser lets errors of many kinds through
        raise damaged(name, "its header can't be read") from None
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise DataError(
            f"{name} holds {dtype} values, not plain numbers (pickled objects are never loaded); "
            "stack the images into one numeric array and save that"
        )
    shape = shape or (1,)  # such as a lone image's label
    if len(shape) > 8 or min(shape) < 1:
        raise DataError(f"{name} holds no images: its shape is {list(shape)}")
    return StoredArray(name, opener, header.tell(), shape, dtype, "F" if by_column else "C")


def label_paths(path: Path) -> list[Path]:
    """Where the labels of a file of images would be, going by MNIST's file names."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    return [path.with_name(name), path.with_name(f"{name}.gz")] if "images" in path.name else []


def read_array(path: Path, labelled: bool = True) -> Source:
    """An .npy or IDX file, with the labels of the file that is named to match."""
    source = stored_array(path).source(path)
    for labels in label_paths(path) if labelled else ():
        if labels.is_file():
            found = stored_array(labels).whole()
            return replace(source, labels=found, labels_file=labels, files=(path, labels))
    return source


@contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with _archive(path) as archive, archive.open(name) as stream:
        yield stream


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (RuntimeError, UnicodeError) as error:  # a password, an unknown method, a broken name
        raise damaged(path, error) from None


def _members(path: Path) -> dict[str, zipfile.ZipInfo]:
    with _archive(path) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
    if not members:
        raise DataError(f"{path} holds no arrays; unzip it, or save a spreadsheet as CSV")
    return members


def _stored_member(path: Path, member: zipfile.ZipInfo) -> StoredArray:
    name = f"{path} [{member.filename.removesuffix('.npy')}]"
    found = _from_header(name, partial(_member, path, member.filename))
    found.check_length(member.file_size)
    return found


def read_named(path: Path, names: Sequence[str], labelled: bool) -> list[Source]:
    """An .npz's array for each name, or else its numbered ones. The first has any labels."""
    members = _members(path)
    numbered = ([f"{stem}_{at}" for at in range(len(names))] for stem in ("inputs", "arr"))
    keys = next((keys for keys in (names, *numbered) if members.keys() >= set(keys)), None)
    if keys is None:
        raise DataError(
            f"{path} holds {', '.join(list(members)[:8])}; name an array for each of the model's "
            f"inputs: {', '.join(names)}"
        )
    sources = [_stored_member(path, members.pop(key)).source(path) for key in keys]
    rest = {plain(key): member for key, member in members.items()}
    if labelled and (labels := next((rest[key] for key in _NPZ_LABELS if key in rest), None)):
        sources[0] = replace(sources[0], labels=_stored_member(path, labels).whole())
    return sources


def read_npz(path: Path, labelled: bool = True, training: bool = False) -> Source:
    members = _members(path)

    def array(key: str) -> StoredArray:
        return _stored_member(path, members[key])

    images, labels, part = _npz_keys(path, list(members), training)
    if labelled and not labels and len(members) > 1:
        notices.warning("%s: no array holds labels for `%s`, so there is no accuracy", path, images)
    source = replace(array(images).source(path), title=f"{path} [{images}]" if part else str(path))
    return replace(source, labels=array(labels).whole()) if labelled and labels else source


def _npz_keys(path: Path, keys: list[str], training: bool) -> tuple[str, str | None, str]:
    """The keys of the images and of their labels, and the name of their part, if they have one."""
    spelled = {plain(key): key for key in keys}

    def find(names: tuple[str, ...], part: str) -> str | None:
        spellings = (each for name in names for each in (name + part, part + name))
        return next((spelled[each] for each in spellings if each in spelled), None)

    if "arr3" in spelled:  # two parts with no names, in an order that only their owner knows
        spelled.pop("arr0", None)
    for part in (*part_words(training), ""):
        if images := find((*_NPZ_IMAGES, "") if part else _NPZ_IMAGES, part):
            return images, find(_NPZ_LABELS, part), part
    # A lone array is whatever its owner wants classified, but never trained on by mistake.
    has_other = any(find((*_NPZ_IMAGES, ""), part) for part in part_words(not training))
    if has_other and (training or len(keys) > 1):
        raise missing_part(path, training, "name the arrays to use `images` and `labels`")
    if len(keys) > 1:
        raise DataError(
            f"{path} holds {', '.join(keys[:8])}; name the arrays `images` and `labels`"
        )
    return keys[0], None, ""
