"""Class names from the folders of the training pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bnn.data import folders
from bnn.data.labels import UNKNOWN, Classes
from bnn.data.opening import part_folder
from bnn.data.source import reading
from bnn.errors import DataError
from bnn.files import expanded
from bnn.network import Network
from bnn.report.output import listed
from bnn.training.examples import TORCHVISION_SETS


def with_folder_classes(network: Network, sources: Sequence[str]) -> Network:
    """The network as it is, if it names its classes, or if the folders are their numbers."""
    if network.classes:
        return network
    known = Classes(network)
    paths = [expanded(source) for source in sources if source.lower() not in TORCHVISION_SETS]
    names = sorted({name for path in paths for name in _class_folders(path, known)})
    if all(known.index(name) != UNKNOWN for name in names):
        return network
    if len(names) != network.score_count:
        raise DataError(
            f"--data has folders for {len(names)} class(es) ({listed(names, 12)}), but the model "
            f"gives {network.score_count} scores; its last layer needs a channel for each class"
        )
    return replace(network, classes=names)


def _class_folders(source: Path, known: Classes) -> Iterator[str]:
    with reading(source):
        for entry in part_folder(source, known, True).iterdir() if source.is_dir() else ():
            is_own = entry.is_dir() and not folders.is_clutter(entry.name)
            if is_own and any(folders.is_picture_name(file.name) for file in entry.rglob("*")):
                yield entry.name
