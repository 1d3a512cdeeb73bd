"""Probabilities, temperatures, and how a model keeps its temperature."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bnn
from bnn import layers
from bnn.data import open_data
from bnn.probabilities import calibration, calibration_error, fit_temperature, logits, probabilities
from tests.data_cases import network, put

LOGITS = np.random.default_rng(0).normal(0, 2, (4000, 3))
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)
SIGMOID = 1 / (1 + np.exp(-LOGITS))
BINARY = np.column_stack([1 - SIGMOID[:, 0], SIGMOID[:, 0]])


def ending_in(*last, scores=3):
    model = network(classes=(), scores=scores)
    return replace(model, layers=[*model.layers, *last])


@pytest.mark.parametrize(
    ("model", "scores", "expected", "kind"),
    [
        (ending_in(), LOGITS, SOFTMAX, "none"),
        (replace(ending_in(), temperature=50), LOGITS * 50, SOFTMAX, "temperature"),
        (ending_in(layers.Softmax(), layers.Flatten()), SOFTMAX, SOFTMAX, "model"),
        (ending_in(layers.Softmax(log=True)), np.log(SOFTMAX), SOFTMAX, "model"),
        (ending_in(layers.Sigmoid()), SIGMOID, SIGMOID, "model"),
        (ending_in(scores=1), LOGITS[:, :1], BINARY, "none"),
        (ending_in(layers.Sigmoid(), scores=1), SIGMOID[:, :1], BINARY, "model"),
    ],
)
def test_each_kind_of_ending(model, scores, expected, kind):
    assert calibration(model) == kind
    assert_allclose(probabilities(model, logits(model, scores)), expected, 1e-6)


def test_the_fit_finds_the_temperature_that_drew_the_labels():
    labels = (SOFTMAX.cumsum(axis=1) < np.random.default_rng(1).random((4000, 1))).sum(axis=1)
    for scale in (0.01, 300):
        assert fit_temperature(network(), LOGITS * scale, labels) == pytest.approx(scale, 0.05)
    for wrong, words in (
        (LOGITS.argmax(axis=1), "mistakes"),
        (LOGITS.argmin(axis=1), "tell nothing"),
        (labels + 1, "index of its class"),
    ):
        with pytest.raises(bnn.DataError, match=words):
            fit_temperature(network(), LOGITS, wrong)


def test_the_fashion_models_probabilities_are_honest():
    with bnn.load("fashion_cpu") as net:
        data = open_data("fashion-mnist-sample", net.network)
        shares = probabilities(net.network, logits(net.network, net.predict(data.head(1000))))
    assert calibration_error(shares, data.labels) < 0.03
    assert np.mean(shares.max(axis=1)[shares.argmax(axis=1) != data.labels] > 0.99) < 0.1


def test_calibrate_records_a_temperature_and_refuses_test_sets(command):
    model = replace(bnn.load_model(bnn.files.shipped_dir() / "models/fashion"), temperature=None)
    bnn.save_model(model, "m")
    put(Path("m"), "model.yaml", "# mine\n" + Path("m/model.yaml").read_text())
    images = np.random.default_rng(0).integers(0, 256, (100, 28, 28), np.uint8)
    scores = bnn.load(model, "cpu").predict(images)
    labels = scores.argsort()[range(100), [-1] * 80 + [-2] * 20]
    np.savez("held.npz", images=images, labels=labels)
    np.savez("both.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    np.save("bare.npy", images)
    for data, words in (
        ("fashion-mnist-sample", "test"),
        ("both.npz", "test"),
        ("bare.npy", "labels"),
    ):
        refused = command(f"calibrate m --data {data}")
        assert refused.status == 2 and words in refused.err
    found = json.loads(command("calibrate m --data held.npz --device cpu --json").out)
    assert bnn.load_model("m").temperature == found["temperature"]
    assert found["temperature"] == fit_temperature(model, scores, labels)
    assert Path("m/model.yaml").read_text().startswith("# mine\n")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_temperature_needs_version_2_and_goes_with_its_weights(tmp_path, ending):
    bnn.save_model(network(), tmp_path)
    path = tmp_path / "model.yaml"
    path.write_text(path.read_text() + "# mine\n", newline=ending)
    assert path.read_text().startswith("version: 1")
    bnn.save_model(replace(network(), temperature=np.float32(2.5)), tmp_path, overwrite=True)
    assert path.read_text().startswith("version: 2\ntemperature: 2.5\n")
    untrained = bnn.load_model(tmp_path, random_weights=True)
    assert (bnn.load_model(tmp_path).temperature, untrained.temperature) == (2.5, None)
    bnn.save_model(untrained, tmp_path, overwrite=True)
    assert bnn.load_model(tmp_path).temperature is None and "# mine" in path.read_text()


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "warm"])
def test_a_bad_temperature_is_refused_by_its_line(tmp_path, text):
    bnn.save_model(replace(network(), temperature=2), tmp_path)
    path = tmp_path / "model.yaml"
    path.write_text(path.read_text().replace("temperature: 2.0", f"temperature: {text}"))
    with pytest.raises(bnn.ModelError, match=r"model\.yaml\D+4\b.*temperature"):
        bnn.load_model(tmp_path)
