"""No command loses a file, and each refuses before it starts to work."""

import importlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import bnn
from bnn import layers
from bnn.cli import images as cli_images
from bnn.errors import DataError

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8), np.uint8)
WEIGHTS = np.random.default_rng(1).choice([-1, 1], (3, 64))
SWEEP = "sweep m --batch 1 --device cpu"
TUNE = "tune m --device cpu --threads 1"


@pytest.fixture(autouse=True)
def files(command, clock, measurements):
    bnn.save_model(bnn.Network(bnn.Input((8, 8, 1)), [layers.Flatten(), layers.Gemm(WEIGHTS)]), "m")
    for folder in ("pics/0", "far", "out", "mnist"):
        Path(folder).mkdir(parents=True)
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"pics/0/{index}.png" if index < 4 else "far/4.png")
    Path("pics/1").symlink_to("../far")
    Path("far/back").symlink_to("../pics")
    for name in ("images.npy", "mnist/t10k-images.npy", "mnist/train-images.npy"):
        np.save(name, IMAGES)
    np.save("labels.npy", [0, 1, 2, 0, 1])
    Path("other.csv").write_text("0\n" * 5)
    for name in ("mine.json", "mine.yaml"):
        Path(name).write_text('{"model": "m", "data": "images.npy"}')


@pytest.fixture
def refused(command, monkeypatch):
    """Run a line that must stop before any work and change no file, and give its message."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def run(line):
        before = contents()
        with monkeypatch.context() as patch:
            patch.setattr("bnn.api.load", None)
            patch.setattr("bnn.tuning.study.Study", None)
            done = command(line)
        assert (done.status, done.out) == (2, "")
        assert contents() == before
        return done.err

    return run


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "output", "victim"),
    [
        ("run m --data pics --limit 1 --output x.csv", "x.csv", "pics/0/3.png"),
        ("run m --data pics --limit 1 --trace x.json", "x.json", "far/4.png"),
        ("run m --data images.npy --labels other.csv --output x.npy", "x.npy", "labels.npy"),
        ("run m --data images.npy --labels other.csv --output x.csv", "x.csv", "other.csv"),
        ("run m --data mnist --output x.npy", "x.npy", "mnist/t10k-images.npy"),
        ("run m --data mnist --output x.npy", "x.npy", "mnist/train-images.npy"),
        ("run mine.json --data random --output x.npy", "x.npy", "images.npy"),
        ("run mine.json --trace x.json", "x.json", "mine.json"),
        ("run m --random-weights --trace x.json", "x.json", "m/weights.safetensors"),
        (f"{SWEEP} --data images.npy --output out", "out/networks.csv", "labels.npy"),
        (f"{SWEEP} --output out", "out/sweep.json", "m/model.yaml"),
        (f"{TUNE} --data mnist --output x.yaml", "x.yaml", "mnist/t10k-images.npy"),
        ("tune mine.yaml --output x.yaml", "x.yaml", "mine.yaml"),
    ],
)
def test_no_link_leads_to_an_input(refused, link, line, output, victim):
    link(Path(victim).resolve(), output)
    assert "one of the inputs" in refused(f"{line} --overwrite")


def test_no_spelling_leads_to_an_input(refused):
    for name in ("mine.yaml", "out/../mine.yaml", "new/../mine.yaml", Path("mine.yaml").resolve()):
        assert "one of the inputs" in refused(f"tune mine.yaml --output {name} --overwrite")


def test_no_spelling_hides_a_file_that_exists(refused):
    assert "exists" in refused(f"{TUNE} --output new/../mine.yaml")
    with pytest.raises(bnn.ModelError, match="exists"):
        bnn.save_model(bnn.load_model("m"), "new/../m")


def test_import_and_export_spare_their_inputs(command, refused):
    onnx = pytest.importorskip("onnx")
    for name in ("m/weights.safetensors", "mine.yaml", "labels.npy"):
        assert "one of the inputs" in refused(f"export mine.yaml --output {name} --overwrite")
    for folder in ("out", "/"):
        assert "can't write" in refused(f"export m --output {folder}")
    assert command("export m --output a.onnx").status == 0
    os.link("a.onnx", "out/config.yaml")
    assert "one of the inputs" in refused("import a.onnx --output out --overwrite")
    apart = {"save_as_external_data": True, "location": "weights.safetensors", "size_threshold": 0}
    onnx.save(onnx.load("a.onnx"), "far/b.onnx", **apart)
    assert "one of the inputs" in refused("import far/b.onnx --output far --overwrite")


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("run mine.json --trace out/a.json", "a.json"),
        (f"{TUNE} --output out/a.yaml", "a.yaml"),
        (f"{SWEEP} --output out", "sweep.csv networks.csv sweep.json heatmap.png throughput.png"),
    ],
)
def test_only_a_commands_own_results_are_replaced_unasked(command, refused, line, names):
    if ".png" in names:
        pytest.importorskip("matplotlib")
    paths = [Path("out", name) for name in names.split()]
    for path in paths:
        path.write_bytes(Path("far/4.png" if path.suffix == ".png" else "mine.json").read_bytes())
        assert f"{path} exists" in refused(line)
        path.write_bytes(b"")
    assert command(line).status == command(line).status == 0
    paths[0].write_text("mine")
    assert command(f"{line} --overwrite").status == 0
    assert paths[0].read_text() != "mine"


def test_scores_replace_any_other_file_even_among_the_pictures(command):
    Path("pics/scores.csv").write_text("old")
    assert command("run m --data pics --output pics/scores.csv").status == 0
    assert len(Path("pics/scores.csv").read_text().splitlines()) == 6


def test_a_table_has_no_labels_beside_it_to_spare(command):
    np.savetxt("new_images.csv", IMAGES.reshape(5, -1), "%d", ",")
    line = "run m --data new_images.csv --output new_labels.csv"
    assert command(line).status == command(line).status == 0


def test_two_outputs_are_never_one_file(refused):
    line = "run mine.json --overwrite --output a.csv --trace"
    Path("a.json").symlink_to("a.csv")
    assert "would be one file" in refused(f"{line} a.json")
    assert "would be one file" in refused(f"{line} a.csv/b.json")
    Path("a.csv").touch()
    os.link("a.csv", "b.json")
    assert "would be one file" in refused(f"{line} b.json")


def test_every_output_is_known_to_be_writable(refused, monkeypatch):
    Path("out/sweep.json").mkdir()
    assert "can't write out/sweep.json" in refused(f"{SWEEP} --output out --overwrite")
    Path("loop.yaml").symlink_to("loop.yaml")
    Path("astray.yaml").symlink_to("images.npy/a.yaml")
    for name in ("loop.yaml", "astray.yaml", f"new/{'a' * 300}.yaml"):
        assert "can't write" in refused(f"{TUNE} --output {name}")
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # chmod can't stop root
    assert "read-only" in refused("run mine.json --output other.csv")


def test_the_whole_runs_rate_counts_reading(command, monkeypatch, clock):
    opened = cli_images.open_data

    def slowly(*arguments, **options):
        clock.sleep(1000)
        return opened(*arguments, **options)

    monkeypatch.setattr(cli_images, "open_data", slowly)
    result = json.loads(command("run mine.json --json").out)
    assert result["seconds"] < 1000 <= result["reading_seconds"] < result["total_seconds"]
    assert result["images_per_second"] == 5 / result["seconds"]
    assert result["total_images_per_second"] == 5 / result["total_seconds"]
    text = command("run mine.json").out
    assert "images/s in predict alone" in text and "whole run    0.00" in text


def test_the_study_of_profiles_replaces_only_its_own_text(command, monkeypatch):
    printed = command(SWEEP).out.encode()
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    study = importlib.import_module("study_profiles")
    monkeypatch.setattr(
        study.subprocess,
        "run",
        lambda line, **_: study.subprocess.CompletedProcess(line, 0, printed),
    )
    text = Path("out/cifar10/sweep.txt")
    text.parent.mkdir()
    text.write_text("my notes")
    with pytest.raises(DataError, match="add --overwrite"):
        study.main(Path("out"))
    assert text.read_text() == "my notes" and not Path("out/fashion").exists()
    for overwrite in (True, False):
        with pytest.raises(typer.Exit):
            study.main(Path("out"), overwrite=overwrite)
        assert text.read_bytes() == printed
