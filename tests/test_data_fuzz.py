"""Whatever is done to a file, it reads or gives a DataError."""

import gzip
import random
from contextlib import suppress

import numpy as np
import pytest

from bnn.errors import DataError
from tests.data_cases import (
    LABELS,
    cifar_archive,
    cifar_records,
    idx,
    network,
    picture,
    pixels,
    put,
    read,
    saved,
)

ROUNDS = 150
GREY = pixels(4, 5)
HEADER = "id,label," + ",".join(f"p{index}" for index in range(20)) + "\n"
TABLE = np.column_stack([LABELS, GREY.reshape(7, -1)])
RECORDS = cifar_records(pixels(32, 32, 3)[:1] // 128, LABELS[:1])
SEEDS = {
    "a.npy": saved(np.save, GREY),
    "floats.npy": saved(np.save, np.asfortranarray(GREY, np.float32)),
    "a.npz": saved(np.savez, images=GREY, labels=LABELS.astype(str)),
    "packed.npz": saved(np.savez_compressed, images=GREY, labels=LABELS),
    "idx": idx(GREY),
    "idx.gz": gzip.compress(idx(GREY), mtime=0),
    "a.csv": saved(np.savetxt, TABLE, "%d", ";"),
    "headed.csv": HEADER.encode() + saved(np.savetxt, np.column_stack([LABELS, TABLE]), "%d", ","),
    "cifar.bin": RECORDS,
    "cifar.tar.gz": cifar_archive("test_batch.bin", RECORDS),
    "a.png": picture(GREY[0]),
    "a.jpg": picture(GREY[0], "JPEG"),
    "a.tif": picture(GREY[0], "TIFF"),
    "labels.npy": saved(np.save, LABELS.astype(str)),
    "labels.txt": saved(np.savetxt, LABELS, "%d"),
}
PIECES = [b"\0", b"\xff" * 4, b"\n", b"\r", b'"', b",", b";", b" ", b"-", b"9" * 12, b"nan", b"()"]


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice((1, 1, 2, 5))):
        at = chance.randrange(min(len(content), chance.choice((20, 130, 10_000))) + 1)
        piece = chance.choice(PIECES) if chance.random() < 0.5 else chance.randbytes(1)
        replaced = chance.choice((0, len(piece), len(piece), len(piece), 9, len(content)))
        content[at : at + replaced] = piece
    return bytes(content)


def attempt(folder, name, content):
    path = put(folder, name, content)
    if name.startswith("labels"):
        return read(put(folder, "a.npy", SEEDS["a.npy"]), labels=path)
    return read(path, network((32, 32, 3)) if name.startswith("cifar") else None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SEEDS)
def test_damaged_files_never_crash(tmp_path, name):
    chance = random.Random(name)
    clean, _ = attempt(tmp_path, name, SEEDS[name])
    for _ in range(ROUNDS):
        with suppress(DataError):
            images, labels = attempt(tmp_path, name, mutated(SEEDS[name], chance))
            assert images.dtype == np.uint8 and set(labels or ()) <= {0, 1, 2}
            if name.endswith((".npz", "idx.gz")):  # a checksum guards these
                assert np.array_equal(images, clean)
