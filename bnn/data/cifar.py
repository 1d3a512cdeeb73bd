"""CIFAR batches: each record is a label or two, then three planes of 32x32 pixels."""

import hashlib
import pickle
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from bnn.data.arrays import StoredArray, open_bytes, read_to_checksum
from bnn.data.source import Block, Source, by_range, damaged, in_memory, spans
from bnn.errors import DataError

PLANES = (3, 32, 32)
PIXELS = 3 * 32 * 32
RECORD_SIZES = (PIXELS + 1, PIXELS + 2)  # CIFAR-100 puts a coarse label before the fine one
TEST_BATCH_BYTES = 1 << 25  # more than either form of the test batch takes
_LABEL_PASS_RECORDS = 4096

# Unpickling runs code, so it is kept for the one file that torchvision knows by this hash.
PICKLED_TEST_BATCH_MD5 = "40351d587109b95175f43aff81a1287e"


def read_batches(title: str, paths: Sequence[Path]) -> Source:
    """Binary batches, one after another."""
    files = [_records(path) for path in paths]

    def blocks(count: int, size: int) -> Iterator[Block]:
        for file in files:
            yield from by_range(partial(_planes, file))(min(count, file.shape[0]), size)
            count -= file.shape[0]

    labels = np.concatenate(
        [
            file.mapped(*span)[:, -PIXELS - 1].copy()
            for file in files
            for span in spans(file.shape[0], _LABEL_PASS_RECORDS)
        ]
    )
    shape = (len(labels), *PLANES)
    return Source(title, shape, np.dtype(np.uint8), blocks, labels, layout="NCHW", files=paths)


def _records(path: Path) -> StoredArray:
    shape = _record_shape(path, path.stat().st_size)
    return StoredArray(str(path), lambda: path.open("rb"), 0, shape, np.dtype("u1"), mappable=True)


def _record_shape(name: object, length: int) -> tuple[int, int]:
    for size in RECORD_SIZES:
        if length and length % size == 0:
            return length // size, size
    raise damaged(name, f"{length:,} bytes are not whole CIFAR records of {RECORD_SIZES[0]:,}")


def _planes(file: StoredArray, start: int, stop: int) -> np.ndarray:
    return file.mapped(start, stop)[:, -PIXELS:].reshape(-1, *PLANES)


def read_pickled(path: Path) -> Source:
    with path.open("rb") as file:
        return _unpickled(path, file.read(TEST_BATCH_BYTES))


def _unpickled(path: Path, octets: bytes) -> Source:
    if hashlib.md5(octets).hexdigest() != PICKLED_TEST_BATCH_MD5:
        raise DataError(
            f"{path} is a pickle, which can run code, and isn't CIFAR-10's own test batch; "
            "use CIFAR's binary version, or save the images as .npz"
        )
    batch = pickle.loads(octets, encoding="latin1")
    return _from_rows(path, batch["data"], np.asarray(batch["labels"]))


def _from_rows(path: Path, rows: np.ndarray, labels: np.ndarray) -> Source:
    source = in_memory(str(path), rows.reshape(-1, *PLANES), labels)
    return replace(source, layout="NCHW", files=(path,))


def archived_test_batch(path: Path) -> tuple[str, bytes]:
    """The name and contents of the test batch in one of CIFAR's archives."""
    with open_bytes(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            wanted = name in ("test_batch.bin", "test_batch", "test.bin") and member.isfile()
            if wanted and member.size <= TEST_BATCH_BYTES and (file := archive.extractfile(member)):
                contents = file.read()
                read_to_checksum(path, stream)
                return name, contents
    raise DataError(f"{path} holds no CIFAR test batch; unpack it, and pass the folder")


def read_archive(path: Path) -> Source:
    name, octets = archived_test_batch(path)
    if not name.endswith(".bin"):
        return _unpickled(path, octets)
    records = np.frombuffer(octets, np.uint8).reshape(_record_shape(path, len(octets)))
    return _from_rows(path, records[:, -PIXELS:], records[:, -PIXELS - 1])
