"""Files of scores: a table for people, or the bare array."""

import csv
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from bnn.data.dataset import DataSet
from bnn.data.source import spans
from bnn.errors import DataError
from bnn.files import PathLike, whole_file
from bnn.network import Network

_BLOCK_SCORES = 1 << 17
# What a spreadsheet would run as a formula, or turn into a date, a truth value or another number.
_NOT_TEXT = re.compile(
    r"""\s*[=+\-@].*
    | [\t\r'].*
    | \s*(true|false)\s*
    | (?!(0|[1-9][0-9]{0,10})\Z) \s* [$€£(]? [.,]? \d [\d\s.,:/%)-]*+ (e[+-]?\d+|[ap]m)? \s*
    | (\d+[ /-]?)? (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6} [ /-]?\d+
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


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


def check_scores_path(path: PathLike, data: DataSet | None = None) -> None:
    check_output_path(path, (".csv", ".npy"), data)


def class_names(network: Network) -> Sequence[str]:
    return network.classes or [str(index) for index in range(network.score_count)]


def write_scores(path: PathLike, scores: np.ndarray, data: DataSet) -> None:
    check_scores_path(path, data)
    with whole_file(path) as draft:
        if draft.suffix.lower() == ".csv":
            _write_table(draft, scores, data)
        else:
            with draft.open("wb") as file:
                np.save(file, scores)


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet wouldn't keep as it is."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


def _write_table(path: Path, scores: np.ndarray, data: DataSet) -> None:
    names = class_names(data.network)
    classes = np.array([as_text(name) for name in names], object)
    labelled = [] if data.labels is None else ["label"]
    # Without the byte-order mark, Excel garbles accents.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        headings = [f"score_{name}" for name in names]
        table.writerow(["file" if data.names else "index", "class", *labelled, *headings])
        for start, stop in spans(len(scores), max(1, _BLOCK_SCORES // len(names))):
            block = scores[start:stop]
            first = map(as_text, data.names[start:stop]) if data.names else range(start, stop)
            labels = [] if data.labels is None else [classes[data.labels[start:stop]]]
            columns = first, classes[block.argmax(axis=1)], *labels, *_shortest(block).T
            table.writerows(zip(*columns, strict=True))


def _shortest(scores: np.ndarray) -> np.ndarray:
    """The shortest text that reads back as each score. Integer sums repeat, so it is made once."""
    distinct, places = np.unique(scores, return_inverse=True)
    texts = [text.removesuffix(".0") for text in distinct.astype(str).tolist()]
    return np.array(texts, object)[places]
