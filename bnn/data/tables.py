"""CSV with a row for each image.

The text is parsed once, into a temporary file. So a fault is found before the run starts, the
number of images is known, and memory stays the same for any number of rows.
"""

import io
import math
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np

from bnn.data import arrays
from bnn.data.columns import Columns, Line, cells, find_columns, number, with_decimal_point
from bnn.data.labels import UNKNOWN, Classes
from bnn.data.source import Block, Source, ready, spans
from bnn.errors import DataError, notices
from bnn.network import Network

MAX_CELL_CHARACTERS = 64  # on average over a line
_LINE_ALLOWANCE = 1 << 16  # for titles, names and labels
_BLOCK_VALUES = 1 << 20
_ROWS_TO_FIND_LABELS = 1000


def read_table(path: Path, network: Network, limit: int | None, labelled: bool = True) -> Source:
    size, classes = math.prod(network.input.shape), Classes(network)
    store = _Store()
    labels, ends, names = [], [], []
    with io.TextIOWrapper(arrays.open_bytes(path), "utf-8-sig") as text:
        lines = _lines(path, text, size * MAX_CELL_CHARACTERS + _LINE_ALLOWANCE)
        columns, first = find_columns(path, lines, size)
        undecided = len(columns.values) > size
        enough = max(limit, _ROWS_TO_FIND_LABELS) if limit and undecided else limit
        rows = islice(chain([first], lines), enough)
        while block := list(islice(rows, max(1, _BLOCK_VALUES // size))):
            values, texts = _parse(path, block, columns)
            store.append(values)
            if undecided:
                ends.append(values[:, [0, -1]])
            if labelled and columns.label is not None:
                labels.append(_labels(path, block, texts[columns.label], classes))
            if columns.name is not None:
                names += [name.strip() for name in texts[columns.name]]
        if arrays.is_gzipped(path):
            arrays.read_to_checksum(path, text.buffer)
    kept = slice(None)
    if undecided:
        both = np.concatenate(ends).T
        as_labels = [_as_written(column, classes) for column in both]
        end = _label_end(path, both, as_labels, classes)
        labels, kept = [as_labels[end]], slice(-1) if end else slice(1, None)

    def blocks(count: int, most: int) -> Iterator[Block]:
        for values in store:
            for start, stop in spans(min(count, len(values)), most):
                yield ready(values[start:stop, kept])
            if (count := count - len(values)) <= 0:
                return

    found = np.concatenate(labels) if labels else None
    shape = (store.count, size)
    source = Source(str(path), shape, store.dtype, blocks, names=names or None, files=(path,))
    return replace(source, labels=found, labels_are_classes=not classes.may_be_none)


def _lines(path: Path, text: io.TextIOWrapper, longest: int) -> Iterator[Line]:
    """The lines that aren't blank. A spreadsheet's blank row is a line of delimiters."""
    try:
        for at, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            if len(line) > longest:
                raise DataError(
                    f"{path}, line {at} is past the limit of {longest:,} characters for this "
                    "model; give each image a row of its own"
                )
            if line.strip(',;" \t\n\xa0\x1a'):
                yield at, line.rstrip("\n")
    except UnicodeError:
        raise DataError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None


def _parse(
    path: Path, block: list[Line], columns: Columns
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """A block's values, and its other columns as text."""
    mark, numeric = columns.delimiter, set(columns.values)
    # NumPy's parser fills one field for each run of like columns, and checks each row's width.
    runs = [list(run) for _, run in groupby(range(columns.width), numeric.__contains__)]
    fields = [(str(run[0]), "f4" if run[0] in numeric else "O", (len(run),)) for run in runs]
    lines = [text for _, text in block]
    decimal_commas = any(with_decimal_point(line, mark) != line for line in lines)
    try:
        table = np.loadtxt(
            lines,
            fields,
            comments=None,
            delimiter=None if mark == " " else mark,
            quotechar='"',
            ndmin=1,
            converters=dict.fromkeys(numeric, _decimal_comma) if decimal_commas else None,
        )
    except ValueError:
        raise _fault(path, block, columns) from None
    values = np.concatenate([table[str(run[0])] for run in runs if run[0] in numeric], axis=1)
    # An unclosed quote swallows the rows below it.
    if len(table) != len(block) or not np.isfinite(values).all():
        raise _fault(path, block, columns)
    others = [run for run in runs if run[0] not in numeric]
    texts = {at: table[str(run[0])][:, at - run[0]] for run in others for at in run}
    if any("".join(texts[at]).strip() for at in columns.blank):
        raise _fault(path, block, columns)
    if columns.values != (places := sorted(numeric)):
        values = values.take(np.searchsorted(places, columns.values), axis=1)
    return values, texts


def _decimal_comma(cell: str) -> float:
    return float(with_decimal_point(cell, ";"))


def _fault(path: Path, block: list[Line], columns: Columns) -> DataError:
    """Go through a block that failed to parse, to name the place."""
    for at, text in block:
        row = cells(text, columns.delimiter)
        if text.count('"') % 2:
            return DataError(f"{path}, line {at} has an unclosed quote; keep each row on one line")
        if len(row) != columns.width:
            return DataError(
                f"{path}, line {at} ends at column {len(row):,}, but the first row ends at "
                f"{columns.width:,}; fix or remove that line"
            )
        if filled := [column for column in columns.blank if row[column].strip()]:
            return DataError(
                f"{path}, column {filled[0] + 1} is empty in the first row, but not in line {at}; "
                "fill it or remove it"
            )
        for column in columns.values:
            value = number(row[column], columns.delimiter)
            # Python reads other scripts' digits, and 1_000; NumPy doesn't.
            is_plain = row[column].strip().isascii() and "_" not in row[column]
            if value is None or not is_plain or not abs(value) <= float(np.finfo(np.float32).max):
                cell = repr(row[column][:40]) if row[column].strip() else "an empty cell"
                return DataError(
                    f"{path}, line {at}, column {column + 1}: {cell} is not a plain number; "
                    "fix or remove that line"
                )
    return DataError(f"{path}, lines {block[0][0]} to {block[-1][0]}: write plain numbers only")


def _labels(path: Path, block: list[Line], texts: np.ndarray, classes: Classes) -> np.ndarray:
    if classes.may_be_none:
        return texts
    return classes.indices(texts, lambda row: f"{path}, line {block[row][0]}")


def _as_written(numbers: np.ndarray, classes: Classes) -> np.ndarray:
    """Look numbers up as text, as in a column headed `label`, where 1 may be a class's name."""
    distinct, places = np.unique(numbers, return_inverse=True)
    return classes.lookup(distinct.astype(str))[places]


def _label_end(path: Path, ends: np.ndarray, as_labels: list[np.ndarray], classes: Classes) -> int:
    """0 for the first column, and 1 for the last. The other is a corner pixel.

    A blank corner passes for class 0, so a column that is mostly 0 is never taken for the label:
    the extra one may be an index, or labels that aren't the model's.
    """
    zeros = (ends == 0).mean(axis=1)
    in_range = [found.min() != UNKNOWN for found in as_labels]
    counts_rows = ends.shape[1] > 2 and (np.diff(ends) == 1).all(axis=1).any()
    could_be_pixel = [not in_range[end] or zeros[end] >= 0.95 for end in (0, 1)]
    possible = [in_range[end] and zeros[end] <= 0.75 and could_be_pixel[1 - end] for end in (0, 1)]
    if sum(possible) != 1 or counts_rows:
        raise DataError(
            f"{path} has one column more than the model takes, but neither the first nor the last "
            f"is plainly {classes.described()}; add a header row that calls that column label or id"
        )
    notices.warning("%s: the %s column is the label", path, "first" if possible[0] else "last")
    return 0 if possible[0] else 1


class _Store:
    """Blocks of values in a temporary file, which is deleted with this object."""

    def __init__(self) -> None:
        self.count = 0
        self.dtype = np.dtype(np.uint8)  # the narrowest that holds every value so far
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: list[int] = []
        self._lock = threading.Lock()

    def __del__(self) -> None:
        self._file.close()

    def append(self, values: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            narrow = values.astype(np.uint8)
        values = narrow if (narrow == values).all() else values
        self.dtype = np.promote_types(self.dtype, values.dtype)
        self.count += len(values)
        self._offsets.append(self._file.tell())
        np.save(self._file, values)

    def __iter__(self) -> Iterator[np.ndarray]:
        for offset in self._offsets:
            with self._lock:
                self._file.seek(offset)
                values = np.load(self._file)
            yield values.astype(self.dtype, copy=False)
