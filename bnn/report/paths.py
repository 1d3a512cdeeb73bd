"""Checking where a result will be written, before any long work."""

import os
from collections.abc import Collection
from pathlib import Path

from bnn.data.dataset import DataSet
from bnn.errors import DataError
from bnn.files import PathLike


def check_output_path(path: PathLike, suffixes: Collection[str], data: DataSet | None) -> None:
    """Refuse now what would otherwise fail, or destroy the input, after the run."""
    path = Path(path)
    if path.suffix.lower() not in suffixes:
        raise DataError(f"can't write {path}: its name must end in {' or '.join(suffixes)}")
    try:
        exists = path.exists()
    except OSError as error:
        raise DataError(f"can't write {path}: {error.strerror}; choose another place") from None
    if data and exists and any(path.samefile(file) for file in _inputs(path, data)):
        raise DataError(f"{path} is one of the inputs; write to another file")
    home = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not home.is_dir() or not os.access(home, os.W_OK):
        raise DataError(f"can't write {path}: no file can be made there; choose another place")


def _inputs(path: Path, data: DataSet) -> list[Path]:
    """The files read, and those pictures of a folder that could be `path`."""
    alike = [name for name in data.names or () if name.endswith(path.name)]
    pictures = [folder / name for folder in data.files if folder.is_dir() for name in alike]
    return [*data.files, *pictures]
