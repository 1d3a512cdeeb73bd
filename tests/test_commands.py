"""The command line. Most tests call it in this process; those of signals and pipes start it."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import bnn
from bnn import reference
from bnn.cli import measuring
from bnn.data import open_data
from bnn.kernels import devices
from bnn.report.output import with_prefix
from bnn.report.timings import layers_json, timing_table
from bnn.scheduler.timing import LayerTiming, StepTiming, Timings

BNN = [sys.executable, "-m", "bnn"]
IMAGES = np.random.default_rng(0).integers(0, 256, (70, 28, 28, 1), np.uint8)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def test_cifar_batches_reach_the_engine_as_planes_and_give_the_same_scores(command, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    records = np.c_[np.arange(5, dtype=np.uint8), images.transpose(0, 3, 1, 2).reshape(5, -1)]
    batch, scores = tmp_path / "test_batch.bin", tmp_path / "scores.npy"
    records.tofile(batch)
    assert command(f"run cifar10_cpu --batch 2 --data {batch} --output {scores}").status == 0
    assert command(f"verify cifar10_cpu --data {batch} --limit 1").status == 0
    with bnn.load("cifar10_cpu") as net:
        np.testing.assert_array_equal(np.load(scores), net.predict(images))
        assert open_data(batch, net.network, keep_planes=True).network.input.shape == (3, 32, 32)


def test_run_reports_accuracy_speed_and_every_layer(command):
    done = command("run fashion_cpu --batch 64 --data fashion-mnist-sample --json")
    result = json.loads(done.out)
    assert (done.status, result["images"], result["batch"]) == (0, 1000, 64)
    assert 0 < result["accuracy"] <= 1
    assert result["images_per_second"] == pytest.approx(1000 / result["seconds"])
    assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p99"]
    assert result["hardware"]["cpu"]["name"] and result["versions"]["numpy"] == np.__version__
    layers = result["layers"]
    assert [layer["name"] for layer in layers] == [f"L{n}" for n in range(1, 11)]
    assert [layer["fused_into"] for layer in layers[:4]] == [None, "L1", "L1", None]
    for layer in layers:
        assert (layer["ms"] is None) == (layer["fused_into"] is not None)
        assert layer["device"] == "cpu" and layer["kernel"] and layer["ms_alone"] > 0


def test_output_holds_the_references_scores_for_a_short_last_batch(command):
    expected = reference.scores(bnn.config.load_config("fashion_cpu").network, IMAGES)
    labels = expected.argmax(axis=1)
    labels[:7] = (labels[:7] + 1) % 10
    np.savez("mine.npz", images=IMAGES, labels=labels)
    done = command("run fashion_cpu --data mine.npz --batch 32 --no-fuse --output scores.npy")
    np.testing.assert_array_equal(np.load("scores.npy"), expected)
    assert "90.00%" in done.out and "ms alone" in done.out and "(in L1)" not in done.out


def test_the_table_lists_a_flatten_that_takes_no_step(command, tmp_path):
    chain = "[{type: flatten}, {type: gemm, channels: 3}]"
    (tmp_path / "model.yaml").write_text(f"version: 1\ninput: {{shape: [4, 4]}}\nlayers: {chain}")
    *_, flatten, gemm, _ = command("run . --random-weights --device cpu").out.splitlines()
    assert flatten.split()[:6] == ["L1", "flatten", "1x1x16", "cpu", "XYZ", "view"]
    assert gemm.startswith("L2")


def test_speed_leaves_out_the_first_call_of_each_size(clock):
    clock.tick, seen = 0, set()

    def predict(images, out=None):
        sizes = {min(4, len(images) - start) for start in range(0, len(images), 4)}
        clock.sleep(0.1 * len(images) + 100 * len(sizes - seen))
        seen.update(sizes)

    network = bnn.config.load_config("fashion_cpu").network
    net = SimpleNamespace(
        network=network, batch=4, batch_limit=4, compile_seconds=0, predict=predict
    )
    assert measuring.classify(net, open_data("random", network, 9)).seconds == pytest.approx(0.9)


def test_a_batch_that_is_split_is_reported(command, monkeypatch):
    monkeypatch.setattr(devices.backend("cpu"), "most_images", 4)
    done = command("run fashion_cpu --data random --limit 9 --batch 8 --json")
    assert json.loads(done.out)["batch"] == 4 and "4 at a time" in done.err


def test_without_a_gpu_run_falls_back_once_and_says_so(command, no_gpu):
    done = command("run fashion_hybrid --data random --limit 4 --json")
    result = json.loads(done.out)
    assert (done.status, done.err.count("the cable is out")) == (0, 1)
    assert {layer["device"] for layer in result["layers"]} == {"cpu"}
    assert result["accuracy"] is None


@pytest.mark.parametrize("line", ["run cifar10_cpu --device gpu", "verify cifar10_xyz"])
def test_what_insists_on_a_gpu_fails_before_any_download(command, no_gpu, monkeypatch, line):
    monkeypatch.setattr("bnn.cli.images.open_data", None)
    done = command(line)
    assert (done.status, done.out) == (2, "")
    assert "the cable is out" in done.err and "--device cpu" in done.err


def test_an_untrained_model_is_labelled_and_has_no_accuracy(command, tmp_path):
    layers = "[{type: flatten}, {type: gemm, channels: 10}]"
    (tmp_path / "model.yaml").write_text(
        f"version: 1\ninput: {{shape: [28, 28]}}\nlayers: {layers}"
    )
    assert "--random-weights" in command("run .").err
    done = command("run . --random-weights --device cpu --data fashion-mnist-sample --limit 8")
    assert done.status == 0 and "random weights" in done.out and "accuracy" not in done.out
    assert command("run . --random-weights --output scores.csv").status == 2


def test_verify_on_the_cpu_never_touches_cuda(command, monkeypatch):
    monkeypatch.setattr(devices.backend("gpu"), "count", None)
    done = command("verify fashion_xyz --device cpu --limit 8 --json")
    result = json.loads(done.out)
    assert (done.status, result["ok"], result["exact"], result["images"]) == (0, True, True, 8)


def test_verify_takes_random_images_where_the_configs_cant_be_had(command, monkeypatch):
    def offline():
        raise bnn.DataError("cifar10 isn't on this machine")

    monkeypatch.setattr("bnn.data.named.cifar10", offline)
    done = command("verify cifar10_cpu --limit 2")
    assert done.status == 0 and "on 2 random images" in done.out and "isn't on this" in done.err
    assert command("verify cifar10_cpu --data cifar10").status == 2


def test_verify_names_the_first_element_that_differs(command, monkeypatch):
    evaluate = reference.evaluate

    def wrong(layer, inputs):
        result = evaluate(layer, inputs)
        if layer.name == "L4":
            result[2, 3, 4, 5] += 1
        return result

    monkeypatch.setattr(reference, "evaluate", wrong)
    done = command("verify fashion_cpu --limit 4")
    assert done.status == 1
    assert "L4 (conv)" in done.out and "image 2, row 3, column 4, channel 5" in done.out


def test_info_counts_parameters_and_operations(command):
    result = json.loads(command("info cifar10_cpu --json").out)
    assert (len(result["layers"]), round(result["operations"] / 1e7)) == (19, 123)
    assert result["layers"][0]["parameters"] == 128 * 3 * 3 * 3
    assert "28x28x64" in command("info fashion_xyz").out
    assert "fashion_xyz" in command("info").out


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ("default: {device: tpu}", "", "net.yaml, line 2: device: unknown device 'tpu'"),
        ("layers: [{type: conv}]", "", "net.yaml, line 2: layers has 1 entries"),
        ("data: gone.npz", "", "net.yaml, line 2: no file or folder"),
        ("", "--profile W", "unknown profile 'W'"),
        ("", "--batch 0", "batch must be a whole number from 1"),
        ("", "--output scores.txt", ".csv"),
        ("", "--batch many", "Invalid value for '--batch'"),
    ],
)
def test_bad_input_exits_2_with_a_short_message(command, tmp_path, config, options, words):
    (tmp_path / "net.yaml").write_text(f"model: shipped:fashion\n{config}")
    done = command(f"run net.yaml {options}")
    assert (done.status, done.out) == (2, "")
    assert words in done.err and len(done.err.splitlines()) <= 4


def test_the_table_lists_layers_as_they_run_and_views_before_their_successors():
    place = {"shape": (1, 1, 8), "device": "gpu", "profile": "XYZ", "kernel": "k", "ms": 1.0}
    rest = {"fused_into": None, "ms_alone": 1.0, "operations": 1}
    listed = [LayerTiming(name, "relu", **place, **rest) for name in ("a", "view", "b", "end")]
    launches = [
        StepTiming("compute" if names else "copy", names, **place, samples=(1.0,))
        for names in (("b",), (), ("a",), ("end",))
    ]
    rows = timing_table(Timings(1, listed, launches)).splitlines()[2:-1]
    assert [row.split()[0] for row in rows] == ["view", "b", "copy", "a", "end"]


def test_the_table_shows_copies_and_fused_groups():
    place = {"shape": (4, 4, 8), "device": "gpu", "profile": "XY"}
    conv = LayerTiming("1e3", "conv", **place, kernel="popcount", ms=3.0, fused_into=None,
                       ms_alone=4.0, operations=8_000_000)  # fmt: skip
    step = replace(conv, name="007", type="step", ms=None, fused_into="1e3", operations=1_000_000)
    upload = StepTiming("copy", (), **place, kernel="upload", ms=1.0, samples=(1.0,))
    both = replace(upload, kind="compute", layers=("1e3", "007"), kernel="popcount", ms=3.0)
    timings = Timings(2, (conv, step), (upload, both))
    assert [" ".join(row.split()) for row in timing_table(timings).splitlines()[2:]] == [
        "copy 4x4x8 gpu upload 1.000 25.0%",
        "1e3 conv 4x4x8 gpu XY popcount 3.000 75.0% 3 G 4.000 2 G",
        "007 step 4x4x8 gpu XY (in 1e3) 4.000 250 M",
        "total 4.000 100.0% 2.25 G",
    ]
    assert [row["operations_per_second"] for row in layers_json(timings)] == [3e9, None]


def test_prefixes_carry_when_rounding_does():
    assert [with_prefix(n) for n in (0, 999, 999.9, 1.234e15)] == ["0 ", "999 ", "1 k", "1.23 P"]


def test_help_imports_nothing_heavy():
    done = subprocess.run([*BNN, "--help"], capture_output=True, text=True,
                          env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})  # fmt: skip
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "verify" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "numba", "pydantic", "rich", "onnx", "torch"}


def test_an_interrupt_during_the_first_imports_ends_quietly(tmp_path):
    (tmp_path / "typer.py").write_text("raise KeyboardInterrupt")
    settings = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*BNN, "info"], capture_output=True, env=settings)
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*BNN, "info"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@posix_only
@pytest.mark.parametrize("name", ["scores.csv", "scores.npy"])
def test_a_disk_that_fills_leaves_the_old_output(command, tmp_path, name):
    import resource

    line = f"run fashion_cpu --data random --limit 500 --output {name}"
    assert command(line).status == 0
    before = (tmp_path / name).read_bytes()
    done = subprocess.run(
        [*BNN, *line.split()],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert (done.returncode, done.stderr) == (1, f"error: can't write {name}: File too large\n")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_while_writing_leaves_nothing(tmp_path, name):
    slow_disk = "import os, time, bnn.cli; os.fsync = lambda _: time.sleep(60); bnn.cli.main()"
    line = "run fashion_cpu --data random --limit 8 --output scores.csv"
    bnn.load("fashion_cpu").predict(IMAGES[:8])  # so that the scores are all that gets written
    number = getattr(signal, name)
    with subprocess.Popen(
        [sys.executable, "-c", slow_disk, *line.split()],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # background jobs ignore SIGINT
    ) as process:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.communicate()[1], process.wait()) == (b"", 128 + number)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run", "verify", "sweep", "tune"])
def test_a_configs_missing_gpu_is_refused_with_its_line(command, tmp_path, gpu, name):
    entries = ["  - {}\n"] * 10
    entries[1] = "  - {device: 'gpu:3'}\n"
    for text, line in ("default: {device: gpu:3}", 2), ("layers:\n" + "".join(entries), 4):
        (tmp_path / "a.yaml").write_text(f"model: shipped:fashion\n{text}")
        done = command(f"{name} a.yaml")
        wanted = f"error: a.yaml, line {line}: there is no gpu:3; this machine has gpu:0\n"
        assert (done.status, done.err) == (2, wanted)
    assert command(f"{name} a.yaml --device gpu:3").err.startswith("error: there is no gpu:3;")


@pytest.mark.parametrize("name", ["run", "verify"])
def test_options_for_the_gpu_get_a_notice_on_the_cpu(command, name):
    line = f"{name} fashion_cpu --data random --limit 1"
    assert command(f"{line} --kernel auto").err == ""
    done = command(f"{line} --kernel tensor --precision fp16")
    assert done.status == 0
    assert "kernel has no effect" in done.err and "fp16 has no effect" in done.err


def test_a_tilde_in_an_output_is_the_home_folder(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    done = command("run fashion_cpu --data random --limit 1 --output=~/a.npy --trace=~/a.json")
    assert done.status == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.json", "a.npy", "home"]


def test_an_output_name_that_is_too_long_is_bad_input(command):
    assert command(f"run fashion_cpu --data random --output {'a' * 300}.csv").status == 2


def test_verify_says_when_the_weights_are_random(command):
    line = "verify fashion_cpu --data random --limit 1 --random-weights"
    assert "with random weights" in command(line).out
    assert json.loads(command(f"{line} --json").out)["random_weights"] is True


def test_latency_leaves_out_a_call_that_compiled(clock):
    clock.tick, net = 0, SimpleNamespace(compile_seconds=0)
    durations = iter([9, 7, 0.02, 0.03, 0.04])

    def predict(images, out=None):
        clock.sleep(seconds := next(durations))
        net.compile_seconds += seconds if seconds > 1 else 0

    net.predict = predict
    assert measuring.latencies(net, None) == pytest.approx([20, 30, 40])
