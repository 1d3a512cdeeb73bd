"""Rows of features, ties in a sweep, and the short form of long tables."""

import json

import numpy as np
import pytest

import bnn
from bnn import layers
from bnn.report.sweeps import clear_winner
from bnn.tuning.measurements import Failure, Measurement

BOOLEANS = np.array([[True, False, True], [False, False, True]])


def features(dtype="float32", depth=1):
    return bnn.Network(bnn.Input((3,), dtype, "NCHW"), [layers.Gemm(np.eye(3) * 1.5)] * depth)


@pytest.mark.parametrize(("dtype", "false"), [("float32", -1), ("uint8", 0)])
def test_boolean_features_are_bits_in_python_and_in_files(command, dtype, false):
    expected = 1.5 * np.where(BOOLEANS, 1, false)
    with bnn.load(features(dtype), "cpu") as net:
        np.testing.assert_array_equal(net.predict(BOOLEANS), expected)
    bnn.save_model(features(dtype), "model")
    np.save("rows.npy", BOOLEANS)
    assert command("run model --device cpu --data rows.npy --output out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), expected)


def test_features_are_rows_without_a_layout(command):
    bnn.save_model(features(), "model")
    np.save("wrong.npy", np.zeros((2, 5)))
    for line in ("info", "run --limit 2", "verify --limit 2", "run --data wrong.npy"):
        done = command(f"{line} model" + " --device cpu" * (line != "info"))
        text = done.out + done.err
        assert "row" in text and "image" not in text and "NCHW" not in text
    with bnn.load(features(), "cpu") as net, pytest.raises(bnn.DataError, match=r"rows.*3 feat"):
        net.predict(np.zeros((2, 5)))


def test_a_long_table_is_short_unless_all_is_asked_for(command, clock):
    bnn.save_model(features(depth=41), "model")
    run = "run model --device cpu --limit 1"
    for line, shown in (("info model", 0), (run, 10)):
        short, whole = command(line).out, command(f"{line} --all-layers").out
        assert (short.count("\nL"), whole.count("\nL")) == (shown, 41)
        assert "--all-layers" in short and " 41 " in short and "--all-layers" not in whole
    assert len(json.loads(command(f"{run} --json").out)["layers"]) == 41


@pytest.mark.parametrize(
    ("best", "other", "wins"),
    [
        ([1.0, 1.1, 1.2], [1.3, 1.4, 1.5], True),
        ([1.0, 1.1, 1.6], [1.3, 1.4, 1.5], False),
        ([1.0, 1.0, 1.0], [1.01, 1.01, 1.01], False),
        ([1.0], [1.5], False),
        ([1.0], [2.5], True),
    ],
)
def test_a_winner_is_clear_of_the_noise(best, other, wins):
    fast, slow = Measurement.of(best, 1), Measurement.of(other, 1)
    assert clear_winner([slow, None, fast, Failure("no")]) is (fast if wins else None)
