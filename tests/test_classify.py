"""`bnn classify` and `net.classify`."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import bnn
from bnn.classifying import UNCALIBRATED
from bnn.data import Hints
from tests.data_cases import network, picture, put

IMAGES = np.random.default_rng(0).integers(0, 256, (70, 28, 28), np.uint8)
FASHION = "classify fashion_cpu"


@pytest.fixture(scope="module")
def net():
    with bnn.load("fashion_cpu") as loaded:
        yield loaded


@pytest.fixture
def folder(tmp_path):
    for index, image in enumerate(IMAGES):
        put(tmp_path, f"p/{index}.png", picture(image))
    return tmp_path / "p"


def tops(results):
    return [result["top"] for result in results]


def test_the_best_classes_are_a_softmax_at_the_models_temperature(net):
    scores = net.predict(IMAGES).astype(float)
    shares = np.exp(scores / net.network.temperature)
    shares /= shares.sum(axis=1, keepdims=True)
    for row, result in enumerate(net.classify(IMAGES, top=99)):
        order = np.argsort(-scores[row], kind="stable")
        assert result["index"] == row
        assert [x["class"] for x in result["top"]] == [net.network.classes[k] for k in order]
        assert [x["score"] for x in result["top"]] == scores[row, order].tolist()
        assert_allclose([x["probability"] for x in result["top"]], shares[row, order])


def test_every_kind_of_input_gives_the_same(net, folder):
    expected = tops(net.classify(IMAGES))
    with Image.open(folder / "2.png") as opened:
        mixed = [str(folder / "0.png"), Image.fromarray(IMAGES[1]), opened, picture(IMAGES[3])]
        found = net.classify(mixed)
        assert_array_equal(opened, IMAGES[2])
    assert tops(found) == expected[:4]
    assert [x.get("file", x.get("index")) for x in found] == [mixed[0], 1, 2, 3]
    assert tops(net.classify(folder)) == tops(net.classify(list(IMAGES))) == expected
    assert tops(net.classify(folder.glob("5.png"))) == expected[5:6]
    assert net.classify([]) == []
    for images, top in ((IMAGES, 0), (IMAGES, 1.5), ([opened, IMAGES[0]], 1)):
        with pytest.raises(bnn.DataError):
            net.classify(images, top)
    with pytest.raises(bnn.DataError, match="add skip_bad=True"):
        net.classify("nothing.png")


def test_a_folder_is_walked_once(net, folder, monkeypatch):
    put(folder, "more/0.png", picture(IMAGES[0]))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(Path(path)) or scandir(path))
    assert len(net.classify(folder)) == len(IMAGES) + 1
    assert listed.count(folder / "more") == 1


def test_the_table_the_json_and_the_csv_agree(command, net, folder):
    np.savez("a.npz", images=IMAGES[:2], labels=[50, 60])  # another model's labels do no harm
    put(Path(), "=x.png", picture(IMAGES[2]))
    expected = net.classify(["=x.png", "a.npz"], top=2)
    assert [(x["file"], x.get("index")) for x in expected] == [
        ("=x.png", None),
        ("a.npz", 0),
        ("a.npz", 1),
    ]
    line = f"{FASHION} =x.png a.npz --top 2"
    for _ in range(2):  # an earlier result is replaced
        assert json.loads(command(f"{line} --json --output r.json").out)["results"] == expected
        assert command(f"{line} --output r.csv").out == "Wrote 3 rows to r.csv\n"
    assert json.loads(Path("r.json").read_text())["results"] == expected
    rows = list(csv.DictReader(Path("r.csv").read_text("utf-8-sig").splitlines()))
    assert [row["file"] for row in rows] == ["'=x.png", "a.npz", "a.npz"]
    table = command(line)
    assert not table.err
    for row, text, (best, second) in zip(
        rows, table.out.splitlines()[1:], tops(expected), strict=True
    ):
        assert (row["class"], float(row["score_2"])) == (best["class"], second["score"])
        assert float(row["probability"]) == pytest.approx(best["probability"], 1e-5)
        assert best["class"] in text and f"{best['probability']:.1%}" in text


def test_a_bad_file_is_named_before_any_work_or_is_skipped(command, folder, monkeypatch):
    put(folder, "68.png", picture(IMAGES[68])[:200])
    with monkeypatch.context() as patch:
        patch.setattr("bnn.api.load", None)
        stopped = command(f"{FASHION} p --output r.csv")
    assert stopped.status == 2 and "p/68.png" in stopped.err and "--skip-bad" in stopped.err
    assert not Path("r.csv").exists()

    put(folder, "3.png", b"")
    put(folder, "raw.dng", picture(IMAGES[0], "TIFF"))
    done = command(f"{FASHION} p --skip-bad --json")
    found, bad = json.loads(done.out), ["p/3.png", "p/68.png", "p/raw.dng"]
    assert [x["file"] for x in found["skipped"]] == bad and all(x in done.err for x in bad)
    kept = [k for k in range(70) if k not in (3, 68)]
    assert [x["file"] for x in found["results"]] == [f"p/{k}.png" for k in kept]
    assert tops(found["results"]) == tops(bnn.load("fashion_cpu").classify(IMAGES[kept]))
    assert command(f"{FASHION} p/3.png --skip-bad --output r.json").status == 2
    assert not Path("r.json").exists()


def test_a_model_with_no_temperature_says_so(command, net, folder, caplog):
    plain = replace(net.network, temperature=None, classes=())
    with bnn.load(plain, "cpu") as loaded:
        results = [loaded.classify(IMAGES[0]) for _ in range(2)]
    assert caplog.messages == [UNCALIBRATED]
    assert results[0][0]["top"][0]["class"] == net.predict(IMAGES[0]).argmax()
    bnn.save_model(plain, "m")
    table = command("classify m p/0.png --device cpu")
    assert "uncalibrated" in table.out and "uncalibrated" in table.err
    assert (
        json.loads(command("classify m p/0.png --device cpu --json").out)["calibration"] == "none"
    )


def test_no_input_or_other_file_is_lost(command, folder):
    put(Path(), "rows.csv", ",".join(map(str, IMAGES[0].ravel())))
    put(Path(), "sales.csv", "month,sum\n")
    for options, words in (
        ("rows.csv --output rows.csv --overwrite", "one of the inputs"),
        ("p --output sales.csv", "--overwrite"),
        ("p --output a.txt", ".csv or .json or .parquet"),
        ("missing --workers 2", "no file or folder"),
    ):
        refused = command(f"{FASHION} {options}")
        assert refused.status == 2 and words in refused.err
    assert command(f"{FASHION} rows.csv --output sales.csv --overwrite").status == 0


class TestParquet:
    @pytest.fixture(autouse=True)
    def arrow(self):
        self.pa = pytest.importorskip("pyarrow", reason="needs the ray extra")
        self.parquet = pytest.importorskip("pyarrow.parquet")

    def write(self, path, **columns):
        self.parquet.write_table(self.pa.table(columns), path, row_group_size=3)
        return path

    @pytest.mark.parametrize("kind", ["tensors", "nested", "flat", "pictures", "structs"])
    def test_each_kind_of_column_gives_the_same_scores(self, command, net, kind):
        column = {
            "tensors": self.pa.FixedShapeTensorArray.from_numpy_ndarray,
            "nested": lambda images: images.tolist(),
            "flat": lambda images: images.reshape(len(images), -1).tolist(),
            "pictures": lambda images: [picture(image) for image in images],
            "structs": lambda images: [{"bytes": picture(x), "path": None} for x in images],
        }[kind]
        for name, images in (("a", IMAGES[:5]), ("b", IMAGES[5:8])):
            self.write(f"{name}.parquet", image=column(images), origin=[name] * len(images))
        for _ in range(2):  # an earlier result is passed over, and replaced
            assert command(f"{FASHION} . --output r.parquet").status == 0
        rows = self.parquet.read_table("r.parquet").to_pydict()
        assert (rows["id"], rows["origin"]) == (list(range(8)), list("aaaaabbb"))
        assert_array_equal(rows["scores"], net.predict(IMAGES[:8]))
        assert rows["top"] == tops(net.classify(IMAGES[:8]))
        assert rows["prediction"] == [top[0]["class"] for top in rows["top"]]

    @pytest.mark.parametrize("encode", [picture, np.ndarray.tolist])
    def test_skipped_rows_leave_the_other_columns_in_step(self, command, net, encode):
        images = [None if k in (1, 3, 4, 5) else encode(x) for k, x in enumerate(IMAGES[:7])]
        self.write("a.parquet", image=images, id=list("abcdefg"))
        assert "a.parquet, row 1 has no image" in command(f"{FASHION} a.parquet").err
        assert command(f"{FASHION} a.parquet --skip-bad --output r.parquet").status == 0
        rows = self.parquet.read_table("r.parquet").to_pydict()
        assert (rows["id"], rows["index"]) == (list("acg"), [0, 2, 6])
        assert_array_equal(rows["scores"], net.predict(IMAGES[[0, 2, 6]]))

    def test_a_folder_gives_its_finished_tables_in_numeric_order(self, net, tmp_path):
        for name in ("part-10", "part-2", "_summary", "_temporary/part-3", ".part-4"):
            path = put(tmp_path, f"t/{name}.parquet", "")
            self.write(path, image=[picture(IMAGES[0])])
        found = [Path(result["file"]).stem for result in net.classify(tmp_path / "t")]
        assert found == ["part-2", "part-10"]

    def test_bad_files_are_refused_by_name(self, command, folder):
        self.write("other.parquet", picture=[1])
        self.write("ragged.parquet", image=[[1, 2], [3]])
        path = self.write(Path("a.parquet"), image=[picture(image) for image in IMAGES[:4]])
        put(Path(), "torn.parquet", b"PAR1" + bytes(40) + path.read_bytes()[44:])
        Path("link.parquet").hardlink_to(path)
        for options, words in (
            ("other.parquet", "needs one named image"),
            ("ragged.parquet", "differ in size"),
            ("torn.parquet", "torn.parquet can't be read"),
            ("a.parquet ragged.parquet", "differ in columns"),
            ("a.parquet p", "classify them apart"),
            ("p --output other.parquet", "--overwrite"),
            ("a.parquet --output link.parquet --overwrite", "one of the inputs"),
        ):
            refused = command(f"{FASHION} {options}")
            assert refused.status == 2 and words in refused.err

    def test_colours_follow_a_permutation_or_a_stated_layout(self, tmp_path):
        images = np.random.default_rng(0).integers(0, 256, (2, 3, 3, 3), np.uint8)
        kind = self.pa.fixed_shape_tensor(self.pa.uint8(), (3, 3, 3), permutation=(1, 2, 0))
        planes = images.transpose(0, 3, 1, 2).reshape(2, -1).tolist()
        tensors = self.pa.ExtensionArray.from_storage(
            kind, self.pa.array(planes, kind.storage_type)
        )
        flat = self.write(tmp_path / "flat.parquet", image=planes)
        with bnn.load(network((3, 3, 3)), "cpu") as net:
            expected = net.classify(images)
            assert net.classify(self.write(tmp_path / "a.parquet", image=tensors)) == expected
            assert net.classify(flat, hints=Hints("NCHW")) == expected
            with pytest.raises(bnn.DataError, match="--data-layout"):
                net.classify(flat)
