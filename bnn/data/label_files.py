"""The file of --labels: an array, a label on each line, or a table with a column of them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from bnn.data import arrays
from bnn.data.columns import MAX_TITLE_LINES, NAME_HEADINGS, Line, cells, column_headed
from bnn.data.labels import HEADINGS, UNKNOWN, Classes
from bnn.data.source import reading
from bnn.errors import DataError, notices

_DELIMITERS = ",;\t"
_PADDING = f' "{_DELIMITERS}'


def read_labels(path: Path, classes: Classes, names: Sequence[str] | None) -> np.ndarray:
    """The labels in the images' order. `names` are the images', if they have any."""
    with reading(path), arrays.open_bytes(path) as stream:
        if arrays.is_array(start := stream.read(8)):
            return arrays.stored_array(path).whole()
        if start.startswith(arrays.ZIP_MAGIC):
            raise DataError(f"{path} is an archive or a spreadsheet; save labels as .npy or CSV")
        stream.seek(0)
        octets = stream.read(arrays.MAX_LABEL_BYTES // 8)
        if stream.read(1):
            raise DataError(f"{path} is too large for labels as text; save them as .npy")
    try:
        texts = octets.decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    lines = [(at, text) for at, text in enumerate(texts, 1) if text.strip(_PADDING)]
    found = _label_cells(path, lines, classes, names)
    if not found:
        raise DataError(f"{path} holds no labels")
    labels = np.array([label for _, label in found], object)
    if classes.count == 1:  # there will be no accuracy
        return labels
    return classes.indices(labels, lambda row: f"{path}, line {found[row][0]}")


def _label_cells(
    path: Path, lines: list[Line], classes: Classes, names: Sequence[str] | None
) -> list[Line]:
    for below, (_, text) in enumerate(lines[:MAX_TITLE_LINES], 1):
        if classes.index(text.strip(_PADDING)) != UNKNOWN:
            break
        delimiter = max(_DELIMITERS, key=text.count)
        header = cells(text, delimiter)
        if (label := column_headed(header, HEADINGS)) is None:
            continue
        rows = lines[below:]
        if len(header) == 1:
            return _whole_lines(rows)
        labels = _column(rows, label, delimiter)
        if (name := column_headed(header, NAME_HEADINGS)) is None:
            return labels
        if names is None:
            unused = header[name].strip()
            notices.warning(
                "%s: the images have no names, so rows go in order, not by %r", path, unused
            )
            return labels
        return _by_name(path, labels, _column(rows, name, delimiter), names)
    found = _whole_lines(lines)
    for at, text in found[:1]:
        if set(text) & set(_DELIMITERS) and classes.index(text) == UNKNOWN:
            raise DataError(
                f"{path}, line {at} has several cells; put one label on each line, "
                "or add a header row that calls their column label"
            )
    return found


def _whole_lines(lines: list[Line]) -> list[Line]:
    """A lone label may have commas in it."""
    return [(at, text.strip(_PADDING)) for at, text in lines]


def _column(rows: list[Line], column: int, delimiter: str) -> list[Line]:
    return [(at, "".join(cells(text, delimiter)[column : column + 1]).strip()) for at, text in rows]


def _by_name(path: Path, labels: list[Line], keys: list[Line], names: Sequence[str]) -> list[Line]:
    """Each image's row, which has its path, its file name or its stem."""
    rows: dict[str, Line] = {}
    for (at, key), label in zip(keys, labels, strict=True):
        if rows.setdefault(key.replace("\\", "/").removeprefix("./"), label)[1] != label[1]:
            raise DataError(f"{path}, line {at} gives {key[:40]!r} a second label; keep one")
    spellings = [(name, (file := PurePosixPath(name)).name, file.stem) for name in names]
    uses = Counter(key for each in set(spellings) for key in set(each))
    found = []
    for name, *short in spellings:
        # A short spelling that two images share says nothing about either.
        known = [key for key in (name, *(key for key in short if uses[key] == 1)) if key in rows]
        if not known:
            raise DataError(f"{path} has no row for the image {name!r}; add one with that name")
        found.append(rows[known[0]])
    return found
