"""Score files and plots."""

import csv
import errno
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from bnn.data import DataSet, open_data
from bnn.data.source import in_memory
from bnn.errors import DataError, RunError
from bnn.report import scores as score_files
from bnn.report.paths import ANY_FILE, Output, data_files, guard_outputs
from bnn.report.run_plot import confusion, write_plot
from bnn.report.scores import write_scores
from bnn.report.spreadsheets import as_text
from tests.data_cases import CLASSES, LABELS, network, picture, pixels, put, saved

GREY = pixels(4, 5)
SCORES = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
SCORES[0] = 12, 12, -3e20


@pytest.fixture
def data():
    return DataSet(in_memory("scans", GREY, LABELS), network())


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_scores_read_back_exactly(tmp_path, monkeypatch, data):
    monkeypatch.setattr(score_files, "_BLOCK_SCORES", 9)
    write_scores(tmp_path / "a.NPY", SCORES, data)
    assert_array_equal(np.load(tmp_path / "a.NPY"), SCORES, strict=True)
    write_scores(tmp_path / "a.csv", SCORES, data)
    header, *body = rows(tmp_path / "a.csv")
    assert header == ["index", "class", "label", *(f"score_{name}" for name in CLASSES)]
    assert body[0] == ["0", "T-shirt/top", "Ankle boot", "12", "12", "-3e+20"]
    assert_array_equal(np.float32([row[3:] for row in body]), SCORES)
    assert data.accuracy(SCORES) == sum(row[1] == row[2] for row in body) / 7


def test_file_and_class_names_stay_text(tmp_path):
    for name in ("=1+1.png", 'a,"b"\n.png', os.fsdecode(b"\xff.png")):
        put(tmp_path, f"in/{name}", picture(GREY[0]))
    data = open_data(tmp_path / "in", network(classes=("@home", "007", "1/2")))
    write_scores(tmp_path / "a.csv", np.eye(3, dtype=np.float32), data)
    assert [row[:2] for row in rows(tmp_path / "a.csv")[1:]] == [
        ["'=1+1.png", "'@home"],
        ['a,"b"\n.png', "'007"],
        ["\\udcff.png", "'1/2"],
    ]


def test_only_names_at_risk_are_marked():
    for name in ("-a", " +1", "\tx", "'s", "1e5", "1.10", "3-4", "TRUE", "MARCH1", "9" * 16, "5%"):
        assert as_text(name) == f"'{name}"
    for name in ("0", "42", "cat", "3.png", "7/12.png", "T-shirt/top", "may", "n01440764"):
        assert as_text(name) == name


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, data):
    def fill_the_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(score_files, "_shortest", fill_the_disk)
    path = put(tmp_path, "a.csv", "old")
    with pytest.raises(RunError, match="No space"):
        write_scores(path, SCORES, data)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_bad_paths_are_refused_before_the_run(tmp_path):
    images = put(tmp_path, "images.npy", saved(np.save, GREY))
    labels = put(tmp_path, "labels.npy", saved(np.save, LABELS))
    for path, message in (
        (images, "one of the inputs"),
        (labels, "one of the inputs"),
        (tmp_path / "a.xlsx", "must end in"),
        (images / "a.csv", "no file can be made"),
    ):
        with pytest.raises(DataError, match=message):
            guard_outputs([Output(path, ANY_FILE, (".csv", ".npy"))], data_files(images), False)
    path = put(tmp_path, "in/café/a.png", picture(GREY[0]))
    with pytest.raises(DataError, match="one of the inputs"):
        guard_outputs([Output(path, ANY_FILE)], data_files(tmp_path / "in"), False)


def test_confusion_counts_true_classes_by_row():
    guesses, labels = np.array([0, 5, 5, 2, 5]), np.array([0, 0, 0, 5, 5])
    assert confusion(guesses, labels, np.array([0, 5])).tolist() == [[1, 2], [0, 1]]


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (network(classes=("$\\oops{$", "猫", "a\n" * 40)), LABELS[:2]),
        (network((20,), (), 1000), LABELS[:2]),
        (network((2, 2, 5), layout="NCHW"), None),
    ],
)
def test_plots_draw_any_model(tmp_path, model, labels):
    pytest.importorskip("matplotlib")
    data = DataSet(in_memory("scans", GREY[:2].reshape(2, *model.input.shape), labels), model)
    write_plot(tmp_path / "a.png", np.eye(2, model.score_count), data)
    with Image.open(tmp_path / "a.png") as drawn:
        halves = np.array_split(np.asarray(drawn.convert("L"))[150:], 2, axis=1)
    assert all((half < 200).mean() > 0.002 for half in halves)
