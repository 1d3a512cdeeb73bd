"""A real local Ray with two workers, in a process of its own."""

import io
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import bnn
from bnn.data import Hints
from tests.data_cases import network, put

pa = pytest.importorskip("pyarrow", reason="needs the ray extra")
parquet = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("ray", reason="needs the ray extra")

SCRIPTS = Path(__file__).parent.parent / "scripts"
IMAGES = np.random.default_rng(0).integers(0, 256, (96, 28, 28, 1), np.uint8)

# One Ray serves the three jobs, since it takes seconds to start.
JOBS = """
import os, pathlib, signal, sys
import numpy as np, pyarrow as pa, pyarrow.parquet
import bnn, bnn.config, classify_with_ray as script

home = pathlib.Path(sys.argv[1])

class Doomed(script.Classifier):
    def __call__(self, batch):
        result = super().__call__(batch)
        with open(home / "calls", "a") as calls:
            print(os.getpid(), batch["part"].item(), file=calls)
        if batch["part"].item() == 5 and not (home / "killed").exists():
            (home / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

script.Classifier, script.PICTURES_IN_A_PART = Doomed, 8
ray = script.start_ray(None, cores=2)
try:
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    config = bnn.config.load_config("fashion_cpu")
    tables = script.classify(config, script.find_parts(home / "pictures"), workers=2)
    pyarrow.parquet.write_table(pa.concat_tables(tables), home / "scores.parquet")

    rows = ray.data.from_arrow(pyarrow.parquet.read_table(home / "rows.parquet"))
    with bnn.load("fashion_cpu", threads=1) as net:
        found = rows.map_batches(net, batch_size=40).take_batch(1000)
    np.savez(home / "mapped.npz", **found)
finally:
    ray.shutdown()
"""


def png(image):
    encoded = io.BytesIO()
    Image.fromarray(image[..., 0]).save(encoded, "PNG")
    return encoded.getvalue()


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import classify_with_ray

    return classify_with_ray


@pytest.fixture(scope="module")
def net():
    with bnn.load("fashion_cpu") as loaded:
        yield loaded


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_every_row_comes_out_once_though_a_worker_dies(net, tmp_path):
    expected = net.predict(IMAGES)
    (tmp_path / "pictures").mkdir()
    for index, image in enumerate(IMAGES):
        (tmp_path / "pictures" / f"{index}.png").write_bytes(png(image))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)
    ids = np.arange(len(IMAGES)) + 100
    parquet.write_table(pa.table({"id": ids, "image": tensors}), tmp_path / "rows.parquet")
    # Ray's sockets need a short path, and it keeps a token in the home folder.
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"PYTHONPATH": str(SCRIPTS), "HOME": scratch, "RAY_TMPDIR": scratch}
        settings["BNN_CACHE_DIR"] = str(bnn.files.cache_dir())
        command = [sys.executable, "-c", JOBS, tmp_path]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()

    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert len({worker for worker, part in calls if part == "5"}) == 2
    rows = parquet.read_table(tmp_path / "scores.parquet").to_pydict()
    assert rows["id"] == list(range(len(IMAGES)))
    assert rows["file"] == [f"{index}.png" for index in rows["id"]]
    assert rows["prediction"] == [net.network.classes[best] for best in expected.argmax(axis=1)]
    np.testing.assert_array_equal(rows["scores"], expected)

    mapped = np.load(tmp_path / "mapped.npz")
    order = np.argsort(mapped["id"])
    np.testing.assert_array_equal(mapped["id"][order], ids)
    np.testing.assert_array_equal(mapped["scores"][order], expected)


@pytest.mark.parametrize(
    "column",
    [
        pa.FixedShapeTensorArray.from_numpy_ndarray,
        lambda images: images.tolist(),
        lambda images: images.reshape(len(images), -1).tolist(),
        lambda images: [png(image) for image in images],
        lambda images: [{"bytes": png(image), "path": None} for image in images],
    ],
    ids=["tensors", "nested lists", "flat lists", "pictures", "structs"],
)
def test_each_kind_of_parquet_column_gives_the_same_scores(script, net, tmp_path, column):
    for name, images in (("a", IMAGES[:5]), ("b", IMAGES[5:8])):
        table = pa.table({"image": column(images), "origin": [name] * len(images)})
        parquet.write_table(table, tmp_path / f"{name}.parquet", row_group_size=3)
    parts = script.find_parts(tmp_path)
    worker = script.Classifier(bnn.config.load_config("fashion_cpu"), parts)
    rows = pa.concat_tables(worker({"part": np.array([k])}) for k in range(3)).to_pydict()
    assert (rows["id"], rows["origin"]) == (list(range(8)), list("aaaaabbb"))
    np.testing.assert_array_equal(rows["scores"], net.predict(IMAGES[:8]))


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"picture": [1]}, "needs one named image"),
        ({"image": [[1], None]}, "no image"),
        ({"image": [[1, 2], [3], [4, 5, 6]]}, "differ in size"),
    ],
)
def test_bad_parquet_is_refused(script, net, tmp_path, columns, words):
    parquet.write_table(pa.table(columns), tmp_path / "bad.parquet")
    with pytest.raises(bnn.DataError, match=words):
        script.find_parts(tmp_path / "bad.parquet")[0].read(net.network)


def test_a_damaged_row_group_is_refused_by_name(script, net, tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"image": [png(image) for image in IMAGES[:4]]}), path)
    path.write_bytes(b"PAR1" + bytes(40) + path.read_bytes()[44:])
    with pytest.raises(bnn.DataError, match=r"a\.parquet can't be read"):
        script.find_parts(path)[0].read(net.network)


def test_earlier_results_in_the_source_folder_are_passed_over(script, tmp_path):
    (tmp_path / "0.png").write_bytes(png(IMAGES[0]))
    parquet.write_table(pa.table({"scores": [1], "prediction": [1]}), tmp_path / "old.parquet")
    assert [part.names for part in script.find_parts(tmp_path)] == [["0.png"]]


def test_bad_paths_are_refused_before_ray_starts(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "start_ray", None)
    for output, words in (("a.parquet", "no file or folder"), ("a.csv", r"\.parquet")):
        with pytest.raises(bnn.BnnError, match=words):
            script.main("fashion_cpu", tmp_path / "missing", tmp_path / output)


def test_an_interrupt_waits_for_ray_to_start_and_then_stops_it(script, monkeypatch):
    ray = mock.Mock()
    monkeypatch.setattr(script, "start_ray", lambda *_: signal.raise_signal(signal.SIGINT) or ray)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with pytest.raises(KeyboardInterrupt), script.running_ray(None, 1):
        pass
    signal.signal(signal.SIGINT, before)
    ray.shutdown.assert_called_once()


def test_a_tensors_permutation_orders_its_axes(script, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, 5, 5, 5), np.uint8)
    kind = pa.fixed_shape_tensor(pa.uint8(), (5, 5, 5), permutation=(1, 2, 0))
    planes = pa.array(images.transpose(0, 3, 1, 2).reshape(2, -1).tolist(), kind.storage_type)
    table = pa.table({"image": pa.ExtensionArray.from_storage(kind, planes)})
    parquet.write_table(table, tmp_path / "a.parquet")
    _, found = script.find_parts(tmp_path)[0].read(network((5, 5, 5)))
    np.testing.assert_array_equal(found, images)


def test_flat_colour_lists_need_their_layout(script, tmp_path):
    images, model = IMAGES[:3, :4, :5, 0][None].transpose(0, 2, 3, 1), network((4, 5, 3))
    rows = images.transpose(0, 3, 1, 2).reshape(1, -1).tolist()
    parquet.write_table(pa.table({"image": rows}), tmp_path / "a.parquet")
    put(tmp_path, "@eaDir/a.parquet", "an index")
    with pytest.raises(bnn.DataError, match="--data-layout"):
        script.find_parts(tmp_path)[0].read(model)
    (part,) = script.find_parts(tmp_path, Hints("NCHW"))
    np.testing.assert_array_equal(part.read(model)[1], images)


def test_only_an_earlier_result_is_replaced_unasked(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "running_ray", mock.Mock(side_effect=NotImplementedError))
    monkeypatch.chdir(tmp_path)
    put(tmp_path, "pictures/a.png", png(IMAGES[0]))
    Path("rows").mkdir()
    parquet.write_table(pa.table({"image": [png(IMAGES[0])]}), "rows/a.parquet")
    parquet.write_table(pa.table({"sales": [1]}), "other.parquet")
    parquet.write_table(pa.table({"scores": [1], "prediction": [1]}), "old.parquet")
    os.link("rows/a.parquet", "rows.parquet")
    os.link("pictures/a.png", "picture.parquet")
    for source, output, overwrite, error, words in (
        ("rows", "rows.parquet", True, bnn.DataError, "one of the inputs"),
        ("rows/a.parquet", "rows/a.parquet", True, bnn.DataError, "one of the inputs"),
        ("pictures", "picture.parquet", True, bnn.DataError, "one of the inputs"),
        ("pictures", "other.parquet", False, bnn.DataError, "--overwrite"),
        ("pictures", "other.parquet", True, NotImplementedError, None),  # it got as far as Ray
        ("pictures", "old.parquet", False, NotImplementedError, None),  # it got as far as Ray
    ):
        with pytest.raises(error, match=words):
            script.main("fashion_cpu", Path(source), Path(output), overwrite=overwrite)
