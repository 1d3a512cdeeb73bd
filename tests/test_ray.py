"""A real local Ray with two workers, in a process of its own."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import bnn
from bnn import cluster
from tests.data_cases import picture, put

pa = pytest.importorskip("pyarrow", reason="needs the ray extra")
parquet = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("ray", reason="needs the ray extra")

ROOT = Path(__file__).parent.parent
IMAGES = np.random.default_rng(0).integers(0, 256, (96, 28, 28, 1), np.uint8)

# One Ray serves both jobs, since it takes seconds to start.
JOBS = """
import contextlib, os, pathlib, signal, sys
import numpy as np, pyarrow.parquet
import bnn
from bnn import cluster
from bnn.cli.classify import classify

home, score_part = pathlib.Path(sys.argv[1]), cluster._score_part

def doomed(batch, *settings):
    import pickle
    result = score_part(batch, *settings)
    part = pickle.loads(batch["pickled"][0].as_py()).origins[0].id // 8
    with open(home / "calls", "a") as calls:
        print(os.getpid(), part, file=calls)
    if part == 5 and not (home / "killed").exists():
        (home / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return result

cluster._score_part, cluster.PICTURES_IN_A_PART = doomed, 8
cluster.running_ray = lambda *_: contextlib.nullcontext()
ray = cluster.start_ray(None, cores=2)
try:
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    pictures = [str(home / "pictures")]
    classify("fashion_cpu", pictures, output=home / "scores.parquet", workers=2, skip_bad=True)

    rows = ray.data.from_arrow(pyarrow.parquet.read_table(home / "rows.parquet"))
    with bnn.load("fashion_cpu", threads=1) as net:
        found = rows.map_batches(net, batch_size=40).take_batch(1000)
    np.savez(home / "mapped.npz", **found)
finally:
    ray.shutdown()
"""


@pytest.fixture(scope="module")
def net():
    with bnn.load("fashion_cpu") as loaded:
        yield loaded


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_every_row_comes_out_once_though_a_worker_dies(net, tmp_path):
    expected = net.predict(IMAGES)
    put(tmp_path, "pictures/bad.png", "no picture")
    for index, image in enumerate(IMAGES):
        put(tmp_path, f"pictures/{index}.png", picture(image[..., 0]))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)
    ids = np.arange(len(IMAGES)) + 100
    parquet.write_table(pa.table({"id": ids, "image": tensors}), tmp_path / "rows.parquet")
    # Ray's sockets need a short path, and it keeps a token in the home folder.
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"PYTHONPATH": str(ROOT), "HOME": scratch, "RAY_TMPDIR": scratch}
        settings["BNN_CACHE_DIR"] = str(bnn.files.cache_dir())
        command = [sys.executable, "-c", JOBS, tmp_path]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()

    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert len({worker for worker, part in calls if part == "5"}) == 2
    rows = parquet.read_table(tmp_path / "scores.parquet").to_pydict()
    assert rows["id"] == list(range(len(IMAGES)))
    assert rows["file"] == [f"{tmp_path}/pictures/{index}.png" for index in rows["id"]]
    assert b"bad.png can't be read" in done.stderr
    assert rows["prediction"] == [net.network.classes[best] for best in expected.argmax(axis=1)]
    np.testing.assert_array_equal(rows["scores"], expected)

    mapped = np.load(tmp_path / "mapped.npz")
    order = np.argsort(mapped["id"])
    np.testing.assert_array_equal(mapped["id"][order], ids)
    np.testing.assert_array_equal(mapped["scores"][order], expected)


def test_an_interrupt_waits_for_ray_to_start_and_then_stops_it(monkeypatch):
    ray = mock.Mock()
    monkeypatch.setattr(cluster, "start_ray", lambda *_: signal.raise_signal(signal.SIGINT) or ray)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with pytest.raises(KeyboardInterrupt), cluster.running_ray(None, 1):
        pass
    signal.signal(signal.SIGINT, before)
    ray.shutdown.assert_called_once()


def test_a_wrong_address_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(cluster, "require", None)
    with socket.socket() as deaf:  # it holds a port, and doesn't listen
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(bnn.ConfigError, match="no Ray cluster answers"):
            cluster.start_ray(f"127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(bnn.ConfigError, match="HOST:PORT"):
        cluster.start_ray("127.0.0.1")
