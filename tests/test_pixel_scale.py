"""A model that records a pixel scale gets its pixels scaled exactly once, by every route."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bnn
from bnn import layers, reference
from bnn.network import PixelScale
from bnn.tuning.study import Study
from tests.data_cases import cifar_records, picture, put

MEAN, STD = np.float32([0.5, 0.4, 0.3]), np.float32([0.2, 0.3, 0.7])
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
FLOATS = (PIXELS.astype(np.float32) / 255 - MEAN) / STD
UNSCALED = bnn.Network(
    bnn.Input((32, 32, 3), "float32"),
    [
        layers.Step(thresholds=np.float32([0.1, 0.2, 0.3])),
        layers.Flatten(),
        layers.Gemm(np.random.default_rng(1).choice([-1, 1], (4, 3072))),
    ],
)
SCORES = reference.scores(UNSCALED, FLOATS)


@pytest.fixture(autouse=True)
def files(tmp_path):
    scale = PixelScale(0, 1, tuple(MEAN.tolist()), tuple(STD.tolist()))
    bnn.save_model(replace(UNSCALED, input=replace(UNSCALED.input, pixels=scale)), tmp_path / "m")
    np.save(tmp_path / "pixels.npy", PIXELS)
    np.save(tmp_path / "wide.npy", PIXELS.astype(int))
    np.save(tmp_path / "floats.npy", FLOATS)
    put(tmp_path, "planes.bin", cifar_records(PIXELS, np.zeros(3, np.uint8)))
    for index, image in enumerate(PIXELS):
        put(tmp_path, f"pictures/{index}.png", picture(image))


@pytest.mark.parametrize("data", ["pixels.npy", "wide.npy", "floats.npy", "planes.bin", "pictures"])
def test_run_and_verify(command, data):
    assert command(f"run m --device cpu --data {data} --output scores.npy").status == 0
    assert_array_equal(np.load("scores.npy"), SCORES)
    assert json.loads(command(f"verify m --device cpu --data {data} --json").out)["ok"]


@pytest.mark.parametrize("data", ["pixels.npy", "floats.npy"])
@pytest.mark.parametrize("name", ["sweep", "tune"])
def test_sweep_and_tune(command, monkeypatch, name, data):
    studies = []

    def recorded(*arguments):
        studies.append(Study(*arguments))
        return studies[0]

    monkeypatch.setattr("bnn.tuning.study.Study", recorded)
    assert command(f"{name} m --device cpu --threads 1 --batch 2 --data {data}").status == 0
    assert_array_equal(studies[0].samples, FLOATS, strict=True)
    assert_array_equal(studies[0].expected["L3"].reshape(3, 4), SCORES)


@pytest.mark.parametrize("data", ["pictures", "pixels.parquet", "floats.parquet"])
def test_classify(command, tmp_path, data):
    pa = pytest.importorskip("pyarrow", reason="needs the ray extra")
    parquet = pytest.importorskip("pyarrow.parquet")

    for name, images in (("pixels", PIXELS), ("floats", FLOATS)):
        parquet.write_table(pa.table({"image": images.tolist()}), tmp_path / f"{name}.parquet")
    assert command(f"classify m {data} --device cpu --output r.parquet").status == 0
    assert_array_equal(parquet.read_table("r.parquet")["scores"].to_pylist(), SCORES)
