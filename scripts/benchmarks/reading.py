"""How fast each form of --data is read, with the file already in the page cache.

Each chunk is copied once, as `predict` copies it for a GPU. Needs 0.5 GB of temporary files.
"""

import gzip
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from bnn import Network, load_model
from bnn.data import open_data
from bnn.files import shipped_dir
from bnn.stopwatch import wall_times

IMAGES = 100_000
REPEATS = 5


def files(folder: Path) -> Iterator[tuple[str, Path, Network]]:
    fashion, cifar = (
        load_model(shipped_dir() / "models" / name, random_weights=True)
        for name in ("fashion", "cifar10")
    )
    sample = open_data("fashion-mnist-sample", fashion).head(IMAGES)[..., 0]
    images = np.tile(sample, (IMAGES // len(sample), 1, 1))
    idx = struct.pack(">4I", 0x803, *images.shape) + images.tobytes()
    np.save(folder / "a.npy", images)
    np.savez(folder / "a.npz", images)
    np.savetxt(folder / "a.csv", images[: IMAGES // 10].reshape(-1, 784), "%d", ",")
    (folder / "idx").write_bytes(idx)
    (folder / "idx.gz").write_bytes(gzip.compress(idx, 1))
    (folder / "a.bin").write_bytes(bytes(3073 * IMAGES))
    (folder / "png").mkdir()
    for index, image in enumerate(sample):
        Image.fromarray(image).save(folder / "png" / f"{index}.png")
    forms = {"a.npy": ".npy", "idx": "IDX", "a.npz": ".npz", "idx.gz": "gzipped IDX"}
    for name, form in (forms | {"a.csv": "CSV", "png": "PNG files"}).items():
        yield f"{form}, 28x28", folder / name, fashion
    yield "CIFAR batches, 32x32x3", folder / "a.bin", cifar


def images_per_second(path: Path, network: Network) -> float:
    def read() -> int:
        chunks = open_data(path, network, keep_planes=True).chunks()
        return sum(len(chunk.copy()) for chunk in chunks)

    return 1e3 * read() / float(np.median(wall_times(read, REPEATS)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [(form, images_per_second(path, net)) for form, path, net in files(Path(folder))]
    print(tabulate(rows, ("form", "images/s"), floatfmt=",.0f"))


if __name__ == "__main__":
    main()
