"""Where a table of images starts, and what each of its columns is."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bnn.data.folders import is_picture_name
from bnn.data.labels import HEADINGS, plain
from bnn.errors import DataError, notices

DELIMITERS = ";,\t "
MAX_TITLE_LINES = 50
MAX_EXTRA_COLUMNS = 64
NAME_HEADINGS = ("filename", "file", "path", "name", "image", "id", "imageid")
_INDEX_HEADINGS = ("index", "unnamed0", "")
_SURE_LABEL_HEADINGS = [each for each in HEADINGS if each != "y"]  # y may be a coordinate
_TELLING_HEADINGS = (*_SURE_LABEL_HEADINGS, *NAME_HEADINGS, "index")  # no unit is spelled so
_SMALLEST_PLAIN_HEADER = 8  # with fewer values, a title or a row could look like a header
_MISSING_VALUES = ("na", "n/a", "#n/a", "null", "none", "?")

Line = tuple[int, str]  # its number, and its text


@dataclass(frozen=True)
class Columns:
    delimiter: str
    width: int
    values: list[int]  # with no header, these may include a label at either end
    blank: list[int]
    label: int | None = None
    name: int | None = None


def cells(text: str, delimiter: str) -> list[str]:
    try:
        return text.split() if delimiter == " " else next(csv.reader([text], delimiter=delimiter))
    except csv.Error:  # a cell past the module's limit: this isn't the delimiter
        return [text]


def with_decimal_point(text: str, delimiter: str) -> str:
    """Spreadsheets separate cells with semicolons where the comma is the decimal mark."""
    return text.replace(",", ".") if delimiter == ";" else text


def number(cell: str, delimiter: str) -> float | None:
    try:
        return float(with_decimal_point(cell, delimiter))
    except ValueError:
        return None


def column_headed(header: list[str], choices: Sequence[str]) -> int | None:
    """The column of the earliest choice that the header has."""
    headings = [plain(cell) for cell in header]
    return next((headings.index(choice) for choice in choices if choice in headings), None)


def _is_numeric(cell: str, delimiter: str) -> bool:
    """Also true of negatives as spreadsheets may show them: in brackets, or with a minus sign."""
    return number(cell.strip(" ()-\N{MINUS SIGN}"), delimiter) is not None


def _count_numeric(row: list[str], delimiter: str) -> int:
    return sum(_is_numeric(cell, delimiter) for cell in row)


def find_columns(path: Path, lines: Iterator[Line], size: int) -> tuple[Columns, Line]:
    """Pass over titles and the header, for images of `size` values. Also return the first row."""
    above: list[Line] = []
    for line in islice(lines, MAX_TITLE_LINES):
        at, text = line
        delimiter = max(DELIMITERS, key=lambda mark: _count_numeric(cells(text, mark), mark))
        row = cells(text, delimiter)
        count = _count_numeric(row, delimiter)
        # The test is loose, so that a damaged first row is reported, and not skipped as a title.
        is_row = count * 2 > size or 1 < count == sum(map(bool, row))
        if is_row and not _numbers_the_columns(path, line, row, delimiter, size):
            header = _header(path, above, delimiter, size)
            return _assign(f"{path}, line {at}", row, header, delimiter, size), line
        above.append(line)
    raise DataError(f"{path} has no row of {size:,} numbers in its first {MAX_TITLE_LINES} lines")


def _numbers_the_columns(path: Path, line: Line, row: list[str], delimiter: str, size: int) -> bool:
    """pandas heads unnamed columns 0, 1, 2 and so on."""
    numbers = [value for cell in row if (value := number(cell, delimiter)) is not None]
    counts = bool(numbers) and numbers[0] in (0, 1) and size <= len(numbers) <= size + 1
    if not counts or numbers != [numbers[0] + step for step in range(len(numbers))]:
        return False
    if any(plain(cell) in HEADINGS for cell in row) or not row[0]:
        return True
    if size >= _SMALLEST_PLAIN_HEADER:
        notices.warning("%s: line %d numbers the columns, so it is the header", path, line[0])
    return size >= _SMALLEST_PLAIN_HEADER


def _header(path: Path, above: list[Line], delimiter: str, size: int) -> list[str] | None:
    """The line with a heading for each value. Those above it are titles; units may follow it."""
    rows = [(at, cells(text.lstrip("#"), delimiter)) for at, text in above]  # from np.savetxt
    least = size - (size >= _SMALLEST_PLAIN_HEADER)  # a header that lacks a value must be noticed
    full = [index for index, (_, row) in enumerate(rows) if sum(map(bool, row)) >= least]
    if not full:
        return None
    index = full[0] if size >= _SMALLEST_PLAIN_HEADER else full[-1]
    if index - 1 in full and _heads_better(rows[index - 1][1], rows[index][1], size):
        index -= 1
    if index + 2 == len(rows) and _may_be_units(rows[-1][1], rows[index][1], delimiter, size):
        notices.warning("%s: passing over line %d, as the columns' units", path, rows[-1][0])
    elif index + 1 < len(rows):
        raise DataError(
            f"{path}, line {rows[index + 1][0]} follows the header but isn't a row of numbers; "
            "remove it, and keep each image on one line"
        )
    return rows[index][1]


def _heads_better(upper: list[str], lower: list[str], size: int) -> bool:
    """Whether two lines are a header and its units, and not a title and a header.

    That matters only if there is a column beside the values.
    """
    return size < len(upper) == len(lower) and _tells(upper) and not _tells(lower)


def _tells(row: list[str]) -> bool:
    return column_headed(row, _TELLING_HEADINGS) is not None


def _may_be_units(row: list[str], header: list[str], delimiter: str, size: int) -> bool:
    """A second header must be reported, and so must an image with numbers or missing values."""
    if len(row) != len(header) or _tells(row) or _numbered_series(dict(enumerate(row)), size):
        return False
    return not any(
        _is_numeric(cell, delimiter) or cell.strip().lower() in _MISSING_VALUES for cell in row
    )


def _assign(
    place: str, row: list[str], header: list[str] | None, delimiter: str, size: int
) -> Columns:
    if header and len(header) == len(row) - 1 and row[-1].strip():  # R gives row names no heading
        header = ["", *header]
    headings = [cell.strip() for cell in header or ()] + [""] * len(row)
    values = [at for at, cell in enumerate(row) if cell.strip() or headings[at]]
    blank = sorted(set(range(len(row))) - set(values))
    label = name = None
    if header:
        marks = {at for at in values if plain(headings[at]) in NAME_HEADINGS + _INDEX_HEADINGS}
        spare = len(values) - len(marks) > size
        label = column_headed(headings[: len(row)], HEADINGS if spare else _SURE_LABEL_HEADINGS)
        name = column_headed(headings[: len(row)], NAME_HEADINGS)
        values = [at for at in values if at != label and at not in marks]
    if files := [at for at, cell in enumerate(row) if is_picture_name(cell.strip())]:
        name = name if name in files else files[0]
        values = [at for at in values if at not in files]
    if series := _numbered_series({at: headings[at] for at in values}, size):
        if others := [repr(headings[at]) for at in sorted(set(values) - set(series))]:
            hint = "; labels need the heading `label`" if label is None else ""
            notices.warning("%s: ignoring the column %s%s", place, ", ".join(others[:3]), hint)
        values = series
    if label is None and len(values) == size + 1:
        texts = [at for at in (values[0], values[-1]) if not _is_numeric(row[at], delimiter)]
        if texts:
            values.remove(label := texts[0])
    if len(values) < size and (aside := set(range(len(row))) - {*values, *blank}):
        raise DataError(
            f"{place} has {len(values):,} values beside the column {headings[min(aside)]!r}, but "
            f"the model takes {size:,} for each image; if that column is a value, rename it"
        )
    if not size <= len(values) <= size + (label is None):
        raise DataError(
            f"{place} has {len(values):,} values, but the model takes {size:,} for each image; "
            "any other column must be headed label, id or file"
        )
    if len(row) > size + MAX_EXTRA_COLUMNS:
        raise DataError(f"{place} is past the limit of {MAX_EXTRA_COLUMNS} extra columns")
    return Columns(delimiter, len(row), values, blank, label, name)


def _numbered_series(headings: dict[int, str], size: int) -> list[int] | None:
    """The columns pixel0, pixel1 and so on, by number, even if a tool has sorted them as text."""
    series: dict[str, dict[int, int]] = {}
    for at, heading in headings.items():
        if parts := re.fullmatch(r"(\D*)([0-9]{1,9})", heading):
            series.setdefault(plain(parts[1]), {})[int(parts[2])] = at
    whole = [members for members in series.values() if len(members) == size]
    return [at for _, at in sorted(whole[0].items())] if len(whole) == 1 else None
