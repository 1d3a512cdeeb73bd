"""CSV as people save it."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bnn.data import open_data, tables
from bnn.errors import DataError
from tests.data_cases import CLASSES, LABELS, network, pixels, put, read

VALUES = pixels(20)
HEADINGS = [f"pixel{index}" for index in range(20)]
ROWS = [[label, *values] for label, values in zip(LABELS, VALUES, strict=True)]
HEADED = [["label", *HEADINGS], *ROWS]


def text(rows, mark=",", end="\n", cell="{}"):
    return "".join(mark.join(cell.format(value) for value in row) + end for row in rows)


def indexed(heading, rows):
    return [[*heading, *rows[0]], *([at, *row] for at, row in enumerate(rows[1:]))]


SAVED = {
    "header": text(HEADED),
    "no header": text(ROWS),
    "label last": text([*row[1:], row[0]] for row in ROWS),
    "label in the middle": text([*row[1:5], row[0], *row[5:]] for row in HEADED),
    "class names": text([CLASSES[row[0]].upper(), *row[1:]] for row in ROWS),
    "Excel": "\ufeffsep=;\r\n" + text(HEADED, ";", ";;\r\n") + ";;;;\r\n",
    "byte-order mark before a number": "\ufeff" + text(ROWS),
    "old Mac": text(HEADED, end="\r"),
    "tabs": text(HEADED, "\t"),
    "padded": text(HEADED, ", ", " \n\n"),
    "quoted": text(HEADED, cell='"{}"'),
    "title": "Scans, 12 March 2024\n\nby Zoë\n" + text(HEADED).upper(),
    "units": text([HEADED[0], ["", *["lux"] * 20], *ROWS]),
    "title, no header": "Scans\n" + text(ROWS),
    "savetxt": "# " + text(HEADED[:1], " ") + text(ROWS, " ", cell="{:.18e}"),
    "decimal commas": text(ROWS, ";", cell="{},0"),
    "pandas": text(indexed([""], [["label", *range(20)], *ROWS])),
    "pandas, unnamed": text([range(21), *ROWS]),
    "R": text(indexed([], HEADED)),
    "columns sorted as text": text(zip(*sorted(zip(*HEADED, strict=True)), strict=True)),
    "a column of notes": text([*row, "note"] for row in HEADED),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tables, "_BLOCK_VALUES", 60)
    path = put(tmp_path, "mes données.CSV", SAVED[form])
    for limit in (1, 4, 7):
        images, labels = read(path, limit=limit)
        assert_array_equal(images.reshape(-1, 20), VALUES[:limit], strict=True)
        assert labels == LABELS[:limit].tolist()


def test_gzipped_with_names_and_no_labels(tmp_path):
    rows = [["id", "File", *HEADINGS], [1, '"a, b.png"', *VALUES[0]], [2, "007", *VALUES[1]]]
    data = open_data(put(tmp_path, "a.csv.gz", gzip.compress(text(rows).encode())), network())
    assert (data.names, data.labels) == (["a, b.png", "007"], None)
    assert_array_equal(data.head(9).reshape(2, 20), VALUES[:2])


def test_one_late_fraction_makes_the_whole_file_floats(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_VALUES", 20)
    values = np.vstack([VALUES, VALUES[:1] / 8]).astype(np.float32)
    found, _ = read(put(tmp_path, "a.csv", text(values)), network((20,), dtype="float32"))
    assert_array_equal(found, values, strict=True)


def test_a_blank_corner_is_not_taken_for_the_label(tmp_path):
    assert read(put(tmp_path, "a.csv", text([*row[:-1], 0] for row in ROWS)))[1] == LABELS.tolist()


def changed(rows, line, column, cell):
    rows = [list(row) for row in rows]
    rows[line - 1][column - 1] = cell
    return text(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (changed(HEADED, 4, 3, "n/a"), "line 4, column 3: 'n/a' is not a plain number"),
        (changed(HEADED, 2, 3, ""), "line 2, column 3: an empty cell"),
        (changed(ROWS, 1, 3, "oops"), "line 1, column 3: 'oops'"),
        (changed(ROWS, 1, 21, ""), "column 21 is empty in the first row, but not in line 2"),
        (changed(HEADED, 3, 4, "\uff11"), "line 3, column 4"),
        (text(ROWS[:1], cell="\u2212{}") + text(ROWS), "line 1, column 1: '\u2212"),
        (text(ROWS[:1], cell="({})") + text(ROWS), "line 1, column 1: '.*' is not a plain"),
        (changed(HEADED, 3, 9, "1e99"), "line 3, column 9"),
        (changed(HEADED, 3, 1, "hat"), "line 3: the label 'hat' is none of"),
        (changed(HEADED, 3, 1, '"1'), "line 3 has an unclosed quote"),
        (changed(HEADED, 3, 2, 256), "holds 256"),
        (text([*HEADED, ROWS[0][:9]]), "line 9 ends at column 9"),
        (text([HEADED[0], ["a", "b"], *ROWS]), "line 2 follows the header"),
        (text([["", *["scan"] * 20], *HEADED]), "line 2 follows the header"),
        (text([ROWS[0][:3], *ROWS]), "line 1 has 3 values, but the model takes 20"),
        (text([*row[:-1], row[0]] for row in ROWS), "add a header row"),
        (text(HEADED[:1]), "no row of 20 numbers"),
        (text(HEADED).encode("utf-16"), "not UTF-8"),
        ("1," * 100_000, "past the limit"),
    ],
    ids=lambda value: value if len(value) < 70 else "",
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path, "a.csv", content))


BLANK_CORNERS = np.c_[np.zeros(7, int), VALUES[:, 1:-1], np.zeros(7, int)]


@pytest.mark.parametrize("extra", [np.arange(7), LABELS + 1, np.arange(3), LABELS * 50 + 100])
@pytest.mark.parametrize("order", [1, -1])
def test_an_index_or_strange_labels_dont_make_a_corner_the_label(tmp_path, extra, order):
    rows = np.c_[extra, BLANK_CORNERS[: len(extra)]][:, ::order]
    with pytest.raises(DataError, match="add a header row"):
        read(put(tmp_path, "a.csv", text(rows)))


def test_classes_that_are_numbers_are_names_with_a_header_and_without(tmp_path):
    rows, model = np.c_[LABELS + 1, VALUES], network(classes=("1", "2", "3"))
    for content in (text(rows), text([HEADED[0], *rows])):
        assert read(put(tmp_path, "a.csv", content), model)[1] == LABELS.tolist()


@pytest.mark.parametrize("units", ["-,cm,kg,-", ",cm,kg,", ",cm,,"])
def test_units_under_a_small_header_are_passed_over(tmp_path, caplog, units):
    path = put(tmp_path, "a.csv", f"id,a,b,label\n{units}\n1,5,1,2\n2,6,0,1\n")
    images, labels = read(path, network((2,)))
    assert (images.tolist(), labels) == ([[5, 1], [6, 0]], [2, 1])
    assert "passing over line 2" in caplog.text


def test_missing_values_under_a_small_header_are_not_units(tmp_path):
    with pytest.raises(DataError, match="line 2 follows the header"):
        read(put(tmp_path, "a.csv", "a,b,label\nNA,NA,NA\n5,1,2\n"), network((2,)))


def test_beside_a_label_y_is_a_value(tmp_path):
    path = put(tmp_path, "a.csv", "x,y,label\n5,1,2\n6,0,1\n")
    images, labels = read(path, network((2,)))
    assert (images.tolist(), labels) == ([[5, 1], [6, 0]], [2, 1])


@pytest.mark.parametrize("heading", ["label", "Class", "id", "index", ""])
def test_a_headed_column_never_stands_in_for_a_missing_value(tmp_path, heading):
    rows = [[heading, *HEADINGS[:-1]], *(row[:-1] for row in ROWS)]
    with pytest.raises(DataError, match=f"19 values beside the column {heading!r}"):
        read(put(tmp_path, "a.csv", text(rows)))


def test_y_is_a_value_where_the_model_needs_it(tmp_path):
    images, labels = read(put(tmp_path, "a.csv", "id,x,y\n1,5,1\n2,6,0\n"), network((2,)))
    assert (images.tolist(), labels) == ([[5, 1], [6, 0]], None)


@pytest.mark.parametrize("header", [[["image_name", *HEADINGS]], []])
def test_a_column_of_file_names_is_known_under_any_heading(tmp_path, header):
    path = put(tmp_path, "a.csv", text([*header, ["b.png", *VALUES[0]], ["a.png", *VALUES[1]]]))
    data = open_data(path, network(), labels=put(tmp_path, "b.csv", "a.png,1\nb.png,2\n"))
    assert (data.names, data.labels.tolist()) == (["b.png", "a.png"], [2, 1])
