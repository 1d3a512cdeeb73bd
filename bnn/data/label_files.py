"""The file of --labels: an array, a label on each line, or a table with a column of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bnn.data import arrays
from bnn.data.columns import MAX_TITLE_LINES, NAME_HEADINGS, Line, cells, column_headed, number
from bnn.data.folders import is_picture_name
from bnn.data.labels import HEADINGS, UNKNOWN, Classes, plain
from bnn.data.row_matching import ImageNames
from bnn.data.source import Source, reading
from bnn.errors import DataError, notices

_DELIMITERS = ",;\t"
_PADDING = f' "{_DELIMITERS}'
_DISTINCT_SHARE = 0.9  # of a column's cells, for it to tell images apart


@dataclass(frozen=True, eq=False)
class _Column:
    position: int
    heading: str
    cells: list[str]

    def __str__(self) -> str:
        return f"the column {self.heading!r}" if self.heading else f"column {self.position + 1}"

    @property
    def holds_files(self) -> bool:
        return any(map(is_picture_name, self.cells))

    def holds_classes(self, classes: Classes) -> bool:
        """By name, that is: any column of small numbers could pass for indices."""
        return all(
            number(cell, ";") is None and classes.index(cell) != UNKNOWN for cell in set(self.cells)
        )

    @property
    def counts_rows(self) -> bool:
        return len(self.cells) > 1 and self.cells in self._row_numbers()

    @property
    def holds_shuffled_row_numbers(self) -> bool:
        in_order = self._row_numbers()
        return self.cells not in in_order and set(self.cells) in map(set, in_order)

    def _row_numbers(self) -> list[list[str]]:
        return [[str(first + row) for row in range(len(self.cells))] for first in (0, 1)]

    @property
    def identifies(self) -> bool:
        """Whether it seems meant to say which image a row is for. Measurements differ too."""
        if self.holds_files or plain(self.heading) in NAME_HEADINGS:
            return True
        distinct = set(self.cells) - {""}
        has_fractions = any((number(cell, ";") or 0) % 1 for cell in distinct)
        differ = len(distinct) > max(1, _DISTINCT_SHARE * len(self.cells))
        return differ and not has_fractions and not self.counts_rows


def with_labels(images: Source, path: Path, classes: Classes) -> Source:
    """The images with this file's labels in place of their own."""
    files = (*images.files, path)
    images = replace(images, labels_are_classes=False, labels_file=path, files=files)
    with reading(path), arrays.open_bytes(path) as stream:
        if arrays.is_array(start := stream.read(8)):
            return replace(images, labels=arrays.stored_array(path).whole())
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
    header, rows, delimiter = _find_table(lines, classes, images.shape[0])
    if not rows:
        raise DataError(f"{path} holds no labels")
    columns = _columns(header, [_split(text, delimiter) for _, text in rows])
    label, order = _assign(path, [at for at, _ in rows], columns, classes, images)
    labels = np.array(label.cells, object)[order]
    if classes.may_be_none:
        return replace(images, labels=labels)
    found = classes.indices(labels, lambda image: f"{path}, line {rows[order[image]][0]}")
    return replace(images, labels=found, labels_are_classes=True)


def _find_table(
    lines: list[Line], classes: Classes, count: int
) -> tuple[list[str], list[Line], str | None]:
    """The header, the rows and their delimiter, which is None for a plain list. Titles go."""
    start = [text for _, text in lines[:MAX_TITLE_LINES]]
    for at, text in enumerate(start):
        if classes.index(text.strip(_PADDING)) != UNKNOWN:
            start = start[:at]
            break
        header = _split(text, delimiter := max(_DELIMITERS, key=text.count))
        if column_headed(header, HEADINGS) is not None:
            return header, lines[at + 1 :], delimiter if len(header) > 1 else None
    for at, text in enumerate(start):
        delimiter = max(_DELIMITERS, key=text.count) if set(text) & set(_DELIMITERS) else " "
        row = _split(text, delimiter)
        is_row = any(is_picture_name(cell) or classes.index(cell) != UNKNOWN for cell in row)
        below = [_split(text, delimiter) for _, text in lines[at + 1 : at + 3]]
        if is_row and len(row) > 1 and all(len(each) == len(row) for each in below):
            header = _split(start[at - 1], delimiter) if at else []
            return header if len(header) == len(row) else [], lines[at:], delimiter
    # What stands above a list of the right length is its heading, whatever it says.
    return [], lines[len(start) :] if len(lines) - len(start) == count else lines, None


def _split(text: str, delimiter: str | None) -> list[str]:
    if delimiter is None:  # a lone label may have commas in it
        return [text.strip(_PADDING)]
    found = text.rsplit(maxsplit=1) if delimiter == " " else cells(text, delimiter)
    return [cell.strip().strip('"') for cell in found]


def _columns(header: list[str], rows: list[list[str]]) -> list[_Column]:
    """Those that have a heading or a cell."""
    if header and len(header) == len(rows[0]) - 1 and rows[0][-1]:  # R's row names have no heading
        header = ["", *header]
    header = header + [""] * (len(rows[0]) - len(header))
    found = (
        _Column(at, heading, ["".join(row[at : at + 1]) for row in rows])
        for at, heading in enumerate(header)
    )
    return [column for column in found if column.heading or any(column.cells)]


def _assign(
    path: Path, lines: list[int], columns: list[_Column], classes: Classes, images: Source
) -> tuple[_Column, Sequence[int]]:
    """The column of labels, and each image's row."""
    headed = column_headed([column.heading for column in columns], HEADINGS)
    label = columns[headed or 0] if headed is not None or len(columns) == 1 else None
    others = [column for column in columns if column is not label]
    matches: dict[_Column, list[list[int]]] = {}
    if images.names and others:
        names = ImageNames(images.names, images.folder)
        matches = {column: names.rows(column.cells) for column in others}
    keys = _keys(matches)
    if label is None:
        # Where numbers name the images, the labels must not pass for their names too.
        by_files = any(key.holds_files for key in keys)
        taken = keys if by_files else [column for column in matches if all(matches[column])]
        rest = [column for column in others if column not in taken]
        label = _label_column(f"{path}, line {lines[0]}", rest, classes)
        others.remove(label)
    if not keys:
        others = [column for column in others if not column.holds_classes(classes)]
        _check_order_suffices(path, others, matches, images)
        return label, range(len(lines))
    order = []
    for name, *found in zip(images.names or (), *(matches[key] for key in keys), strict=True):
        first, *more = sorted(row for rows in found for row in rows)
        if clash := [row for row in more if label.cells[row] != label.cells[first]]:
            raise DataError(
                f"{path}, line {lines[clash[0]]} gives {name!r} a second label, after line "
                f"{lines[first]}; keep one row, and one column of names, for each image"
            )
        order.append(first)
    return label, order


def _keys(matches: dict[_Column, list[list[int]]]) -> list[_Column]:
    """The columns that name every image. Row numbers may pass for names, so they come last."""

    def rank(column: _Column) -> tuple[bool, bool, bool]:
        return column.holds_files, plain(column.heading) in NAME_HEADINGS, column.identifies

    full = [column for column, rows in matches.items() if all(rows)]
    keys = [column for column in full if rank(column) == max(map(rank, full))]
    return [key for key in keys if not key.counts_rows or rank(key) == max(map(rank, matches))]


def _label_column(place: str, columns: list[_Column], classes: Classes) -> _Column:
    """With no heading to tell: the only column left, or the only one that holds class names."""
    left = [column for column in columns if not column.holds_files]
    if len(left) > 1:
        left = [column for column in left if not column.counts_rows]
    if len(left) > 1:
        left = [column for column in left if column.holds_classes(classes)]
    if len(left) != 1:
        raise DataError(
            f"{place} has several cells, and none is plainly the label; put one label on each "
            "line, or add a header row that calls their column label"
        )
    return left[0]


def _check_order_suffices(
    path: Path, others: list[_Column], matches: dict[_Column, list[list[int]]], images: Source
) -> None:
    """Rows may go to the images in order only if no column says otherwise."""
    suspects = [column for column in others if column.identifies]
    if images.names and suspects:
        likeliest = max(suspects, key=lambda c: (c.holds_files, sum(map(bool, matches[c]))))
        name = images.names[matches[likeliest].index([])]
        raise DataError(
            f"{path} has no row for the image {name!r} in {likeliest}; add one, or remove that "
            "column if the rows are in the images' order"
        )
    for column in suspects:
        if column.holds_shuffled_row_numbers:
            raise DataError(
                f"{path}: {column} numbers the rows out of order, and the images have no names; "
                "sort the rows by it, or remove it if they are in the images' order"
            )
    if unused := [column for column in suspects if not column.counts_rows]:
        notices.warning(
            "%s: the images have no names, so rows go in order, not by %s", path, unused[0]
        )
    elif images.folder and images.names and list(images.names) != sorted(images.names):
        notices.warning(
            "%s names no pictures, so its labels go to them in natural order, with 2.png before "
            "10.png and capitals ignored; for another order, add a column of file names",
            path,
        )
