"""Where a table of images starts, and what each of its columns is."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bnn.data.labels import HEADINGS, plain
from bnn.errors import DataError, notices

DELIMITERS = ";,\t "
MAX_TITLE_LINES = 50
MAX_EXTRA_COLUMNS = 64
_NAME_HEADINGS = ("filename", "file", "path", "name", "image", "id", "imageid")
_INDEX_HEADINGS = ("index", "unnamed0", "")
_SHORTEST_NUMBERED_HEADER = 8

Line = tuple[int, str]  # its number, and its text


@dataclass(frozen=True)
class Columns:
    delimiter: str
    width: int
    values: list[int]  # with no header, these may include a label at either end
    label: int | None = None
    name: int | None = None


def cells(text: str, delimiter: str) -> list[str]:
    try:
        return text.split() if delimiter == " " else next(csv.reader([text], delimiter=delimiter))
    except csv.Error:  # a cell past the module's limit: this isn't the delimiter
        return [text]


def with_decimal_point(text: str, delimiter: str) -> str:
    """Spreadsheets part cells with semicolons where the comma is the decimal mark."""
    return text.replace(",", ".") if delimiter == ";" else text


def number(cell: str, delimiter: str) -> float | None:
    try:
        return float(with_decimal_point(cell, delimiter))
    except ValueError:
        return None


def _numbers(row: list[str], delimiter: str) -> list[float]:
    return [value for cell in row if (value := number(cell, delimiter)) is not None]


def find_columns(path: Path, lines: Iterator[Line], size: int) -> tuple[Columns, Line]:
    """Pass over titles and the header, for images of `size` values. Also return the first row."""
    above: list[Line] = []
    for line in islice(lines, MAX_TITLE_LINES):
        at, text = line
        delimiter = max(DELIMITERS, key=lambda mark: len(_numbers(cells(text, mark), mark)))
        row = cells(text, delimiter)
        numbers = _numbers(row, delimiter)
        # A row that is damaged or of the wrong width must fail as a row, not pass for a title.
        is_row = len(numbers) * 2 > size or 1 < len(numbers) == sum(map(bool, row))
        if is_row and not _numbers_the_columns(path, line, row, numbers, size):
            headers = [cells(earlier, delimiter) for _, earlier in above]
            header = next((h for h in reversed(headers) if sum(map(bool, h)) >= size), None)
            return _assign(f"{path}, line {at}", row, header, delimiter, size), line
        above.append(line)
    raise DataError(f"{path} has no row of {size:,} numbers in its first {MAX_TITLE_LINES} lines")


def _numbers_the_columns(
    path: Path, line: Line, row: list[str], numbers: list[float], size: int
) -> bool:
    """pandas heads unnamed columns 0, 1, 2 and so on."""
    counts = bool(numbers) and numbers[0] in (0, 1) and size <= len(numbers) <= size + 1
    if not counts or numbers != [numbers[0] + step for step in range(len(numbers))]:
        return False
    if any(plain(cell) in HEADINGS for cell in row) or not row[0]:
        return True
    if size >= _SHORTEST_NUMBERED_HEADER:
        notices.warning("%s: line %d numbers the columns, so it is the header", path, line[0])
    return size >= _SHORTEST_NUMBERED_HEADER


def _assign(
    place: str, row: list[str], header: list[str] | None, delimiter: str, size: int
) -> Columns:
    if header and len(header) == len(row) - 1 and row[-1].strip():  # R gives row names no heading
        header = ["", *header]
    headings = [cell.strip() for cell in header or ()] + [""] * len(row)
    values = [at for at, cell in enumerate(row) if cell.strip() or headings[at]]
    label = name = None
    if header and len(values) > size:
        known = [(plain(headings[at]), at) for at in values]
        label = next((at for heading, at in known if heading in HEADINGS), None)
        marks = [at for one in _NAME_HEADINGS + _INDEX_HEADINGS for h, at in known if h == one]
        name = next((at for at in marks if plain(headings[at]) in _NAME_HEADINGS), None)
        values = [at for at in values if at != label and at not in marks]
    if label is None and len(values) == size + 1:
        texts = [at for at in (values[0], values[-1]) if number(row[at], delimiter) is None]
        if texts:
            values.remove(label := texts[0])
    if not size <= len(values) <= size + (label is None) or len(row) > size + MAX_EXTRA_COLUMNS:
        raise DataError(
            f"{place} has {len(values):,} values, but the model takes {size:,} for each image; "
            "any other column must be headed label, id or file"
        )
    return Columns(delimiter, len(row), values, label, name)
