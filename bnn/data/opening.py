"""Choosing the reader for a name, a file or a folder."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path

from bnn.data import arrays, cifar, folders, named
from bnn.data.dataset import DataSet
from bnn.data.hints import NO_HINTS, Hints
from bnn.data.label_files import with_labels
from bnn.data.labels import UNKNOWN, Classes, plain
from bnn.data.parts import missing_part, part_words
from bnn.data.source import Source, reading
from bnn.errors import DataError
from bnn.files import expanded
from bnn.network import Network

TABLE_SUFFIXES = {".csv", ".tsv", ".txt"}
# The files by which a published set's folder is known, for each of its two parts.
_TRAINING_FILES = ("train-images*", "raw/train-images*", "data_batch_*.bin", "train.bin")
_TEST_FILES = ("t10k-images*", "raw/t10k-images*", "test_batch.bin", "test_batch", "test.bin")


def open_data(
    source: str | Path,
    network: Network,
    limit: int | None = None,
    labels: str | Path | None = None,
    prefer_sample: bool = False,
    training: bool = False,
    keep_planes: bool = False,
    hints: Hints = NO_HINTS,
    labelled: bool = True,
) -> DataSet:
    """Open the first `limit` images of a named set, a file or a folder, fitted to `network`.

    `labels` is a file whose labels replace the source's own. With `prefer_sample`, a named set
    that would need a download gives way to its shipped sample, if it has one. A source that has
    both parts gives its test images or, with `training`, its training images. One that has only
    the other part is refused. `hints` say how to read an ambiguous file. Unless `labelled`,
    the source's own labels are left unread.

    With `keep_planes`, images that are stored plane by plane stay so, and the data set's `network`
    takes them that way: the engine reorders them many times faster than NumPy does.
    """
    if limit is not None and limit < 1:
        raise DataError(f"the limit must be at least 1 image, not {limit}")
    if labels is not None and not network.gives_scores:
        raise DataError(f"labels need a row of scores, but the model gives {network.outputs_text}")
    labelled, others = labelled and labels is None and network.gives_scores, []
    with reading(source):
        if network.other_inputs:
            found, *others = _for_each_input(source, network, limit, labelled, hints)
        else:
            # A file of labels is checked against every row, so then a table is read to its end.
            found = _named(source, network, limit, prefer_sample, training) or _read(
                source, network, None if labels else limit, training, labelled, hints
            )
        if labels is not None:
            if found.is_random:
                raise DataError("random images have no labels; leave out --labels")
            found = with_labels(found, expanded(labels), Classes(network))
        if keep_planes and found.layout == "NCHW" and not others:
            network = network.taking_planes()
        return DataSet(found, network, limit, hints, others)


def _for_each_input(
    source: str | Path, network: Network, limit: int | None, labelled: bool, hints: Hints
) -> list[Source]:
    """Random images, an .npz's arrays, or a folder's entries, by the names of the inputs."""
    path, inputs = expanded(source), network.inputs
    names = [taken.name for taken in inputs]
    if isinstance(source, str) and source.lower() == named.RANDOM:
        count = limit or named.RANDOM_IMAGES
        return [named.random_images(taken, count, seed) for seed, taken in enumerate(inputs)]
    if path.is_file() and zipfile.is_zipfile(path):
        return arrays.read_named(path, names, labelled)
    entries = list(path.iterdir()) if path.is_dir() else []
    found: list[Source] = []
    for taken in inputs:
        own = [entry for entry in entries if taken.name in (entry.name, entry.stem)]
        if len(own) != 1 or own[0].suffix.lower() in (*TABLE_SUFFIXES, ".bin"):
            fault = "" if path.exists() else f"no file or folder is named {str(source)!r}, and "
            raise DataError(
                f"{fault}the model has the inputs {', '.join(names)}; give an .npz with an array "
                "of each name, or a folder with one array file, picture or folder of each name"
            )
        # The readers fit images to a network's first input.
        alone = replace(network, input=taken, other_inputs=[x for x in inputs if x is not taken])
        found.append(_read(own[0], alone, None, False, labelled and not found, hints))
    return found


def _named(
    source: str | Path, network: Network, limit: int | None, prefer_sample: bool, training: bool
) -> Source | None:
    match name := source.lower() if isinstance(source, str) else None:
        case named.FASHION | named.CIFAR10 if training:
            return _read_folder(named.training_folder(name), network, training, True, NO_HINTS)
        case named.FASHION:
            return named.fashion_mnist(prefer_sample)
        case named.SAMPLE if training:
            raise missing_part(name, training)
        case named.SAMPLE:
            return named.fashion_sample()
        case named.CIFAR10:
            return named.cifar10()
        case named.RANDOM:
            return named.random_images(network.input, limit or named.RANDOM_IMAGES)
    return None


def _read(
    source: str | Path,
    network: Network,
    limit: int | None,
    training: bool,
    labelled: bool,
    hints: Hints,
) -> Source:
    """Unless `labelled`, the source's own labels are left unread, so they can do no harm."""
    path = expanded(source)
    if not str(source) or not path.exists():
        close = [name for name in named.NAMES if plain(name).startswith(plain(str(source)))]
        names = ", ".join(close[:1] or named.NAMES)
        raise DataError(f"no file or folder is named {str(source)!r}; by name, try {names}")
    if path.is_dir():
        return _read_folder(path, network, training, labelled, hints)
    if not path.is_file():
        raise DataError(f"{path} is a pipe or a device; save the data to a file first")
    return _read_file(path, network, limit, training, labelled, hints)


def _read_folder(
    folder: Path, network: Network, training: bool, labelled: bool, hints: Hints
) -> Source:
    folder = part_folder(folder, Classes(network), training)
    if found := _published_files(folder, training):
        if found[0].suffix == ".bin":
            return cifar.read_batches(str(folder), found)
        return _read_file(found[0], network, None, training, labelled, hints)
    if _published_files(folder, not training):
        raise missing_part(folder, training)
    from bnn.data import pictures

    return pictures.read_folder(folder, network, hints, labelled)


def part_folder(folder: Path, classes: Classes, training: bool) -> Path:
    """The subfolder train/ or test/, if the folder is divided so."""
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    inside = {name.lower(): name for name in names if not folders.is_clutter(name)}
    wanted, other = (
        [inside[word] for word in part_words(part) if word in inside]
        for part in (training, not training)
    )
    # train/ may also be a class, as it is beside tractor/ and tram/.
    only_parts = len(wanted + other) == len(inside) > 0
    are_classes = all(classes.index(name) != UNKNOWN for name in wanted + other)
    if are_classes or not ((wanted and other) or only_parts):
        return folder
    if not wanted:
        raise missing_part(folder, training, f"to use those anyway, pass {folder / other[0]}")
    return folder / wanted[0]


def is_published_set(folder: Path) -> bool:
    return any(_published_files(folder, training) for training in (False, True))


def _published_files(folder: Path, training: bool) -> list[Path]:
    for pattern in _TRAINING_FILES if training else _TEST_FILES:
        if found := sorted(path for path in folder.glob(pattern) if path.is_file()):
            return found
    return []


def _read_file(
    path: Path, network: Network, limit: int | None, training: bool, labelled: bool, hints: Hints
) -> Source:
    """Formats that have a signature are known by it, whatever the file is called."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not (length := path.stat().st_size):
        raise DataError(f"{path} is empty")
    # A CIFAR record can start with any bytes, so it could pass for any signature.
    if path.suffix.lower() == ".bin" and any(length % size == 0 for size in cifar.RECORD_SIZES):
        return cifar.read_batches(str(path), [path])
    with arrays.open_bytes(path) as stream:
        start = stream.read(512)
    if arrays.is_array(start):
        return arrays.read_array(path, labelled)
    if start.startswith(arrays.ZIP_MAGIC):
        return arrays.read_npz(path, labelled, training)
    if start[257:262] == b"ustar":
        if training:
            raise DataError(
                f"{path} is read only for its test images; unpack it, and pass the folder"
            )
        return cifar.read_archive(path)
    if path.suffix.lower() == ".bin":
        return cifar.read_batches(str(path), [path])
    if start.startswith(b"\x80"):
        return cifar.read_pickled(path)
    if suffix in TABLE_SUFFIXES:
        from bnn.data import tables

        return tables.read_table(path, network, limit, labelled)
    if suffix in folders.SUFFIXES:
        from bnn.data import pictures

        return pictures.read_picture(path, network, hints)
    if suffix in folders.UNSUPPORTED:
        raise folders.unsupported(path, folders.UNSUPPORTED[suffix])
    raise DataError(
        f"{path} is in no format that bnn reads: .npy, .npz, IDX, CIFAR .bin, .csv, or a picture "
        f"({', '.join(folders.FORMATS)})"
    )
