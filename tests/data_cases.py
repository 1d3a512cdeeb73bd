"""Small networks and files that the tests of bnn.data share."""

import io
import struct
import tarfile

import numpy as np
from PIL import Image

from bnn.data import open_data
from bnn.layers import Flatten, Gemm
from bnn.network import Input, Network

CLASSES = ("T-shirt/top", "café", "Ankle boot")
LABELS = np.array([2, 0, 1, 1, 0, 2, 1], np.uint8)


def network(shape=(4, 5, 1), classes=CLASSES, scores=3, **input_options):
    weights = np.random.default_rng(0).choice([-1, 1], (len(classes) or scores, np.prod(shape)))
    return Network(Input(shape, **input_options), [Flatten(), Gemm(weights)], classes)


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, (len(LABELS), *shape), np.uint8)


def read(source, model=None, **options):
    """All of a source's images, and its labels as a list."""
    data = open_data(source, model or network(), **options)
    images = np.concatenate(list(data.chunks()))
    assert images.shape == (len(data), *data.network.input.shape)
    return images, None if data.labels is None else data.labels.tolist()


def idx(array, shape=None):
    shape = shape or array.shape
    code = {"u1": 0x08, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def cifar_records(images, *labels):
    return np.column_stack(
        [*labels, images.transpose(0, 3, 1, 2).reshape(len(images), -1)]
    ).tobytes()


def cifar_archive(name, content):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as file:
        member = tarfile.TarInfo(f"cifar/{name}")
        member.size = len(content)
        file.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def picture(array, kind="PNG", **options):
    return saved(Image.fromarray(array).save, kind, **options)


def put(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
