"""A single score chooses between two classes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import bnn
from bnn import layers

ROWS = np.float32([[2, -0.5], [-3, 1.5], [1.5, -1.5], [0.5, 0]])  # their sums are the logits
CLASSES = np.array([1, 0, 0, 1])


def save(folder, classes=()):
    gemm = layers.Gemm(np.ones((1, 2), int))
    bnn.save_model(bnn.Network(bnn.Input((2,), "float32"), [gemm], classes), folder)


@pytest.mark.parametrize(
    ("classes", "labels", "names"),
    [
        ((), CLASSES, ["0", "1"]),
        ((), CLASSES.astype(bool), ["0", "1"]),
        ((), 2 * CLASSES - 1, ["0", "1"]),
        (("dog",), CLASSES, ["not dog", "dog"]),
        (("cat", "dog"), np.array(["cat", "dog"])[CLASSES], ["cat", "dog"]),
    ],
)
@pytest.mark.parametrize("data", ["a.npz", "a.csv", "a.npy --labels a.txt"])
def test_a_positive_logit_is_the_second_class(command, classes, labels, names, data):
    save("m", classes)
    np.savez("a.npz", x=ROWS, y=labels)
    np.savetxt("a.csv", np.c_[ROWS.astype(str), labels.astype(str)], "%s", ",", header="u,v,label")
    np.save("a.npy", ROWS)
    np.savetxt("a.txt", labels, "%s")
    done = command(f"run m --device cpu --data {data} --output s.csv --json")
    assert json.loads(done.out)["accuracy"] == 1
    header, *rows = csv.reader(Path("s.csv").read_text("utf-8-sig").splitlines())
    assert header == ["index", "class", "label", f"score_{names[1]}"]
    assert [row[1:3] for row in rows] == [[names[each]] * 2 for each in CLASSES]


def test_a_measurement_has_no_accuracy(command):
    save("m")
    np.savez("a.npz", x=ROWS, y=ROWS.sum(axis=1))
    done = command("run m --device cpu --data a.npz --json")
    assert json.loads(done.out)["accuracy"] is None
    assert "no accuracy" in done.err


def test_the_plot_and_classify_agree(command, monkeypatch):
    pytest.importorskip("matplotlib")

    save("m", ("cat", "dog"))
    np.savez("a.npz", x=ROWS, y=CLASSES)
    drawn = []
    monkeypatch.setattr("bnn.report.run_plot._draw_confusion", lambda *given: drawn.extend(given))
    assert command("run m --device cpu --data a.npz --plot a.png").status == 0
    assert drawn[1].tolist() == CLASSES.tolist()

    results = bnn.load("m", "cpu").classify("a.npz")
    assert [result["top"][0]["class"] for result in results] == ["dog", "cat", "cat", "dog"]


def test_after_a_sigmoid_the_second_class_starts_at_a_half(command):
    chain = [layers.Gemm(np.ones((1, 2), int)), layers.Sigmoid()]
    bnn.save_model(bnn.Network(bnn.Input((2,), "float32"), chain), "m")
    np.savez("a.npz", x=ROWS, y=CLASSES)
    assert json.loads(command("run m --device cpu --data a.npz --json").out)["accuracy"] == 1
