"""Sweeps, the tuner, their cache and traces, on the CPU and on a stand-in GPU."""

import csv
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from cases import CASES, Builder
from stand_in_gpu import modelled_ms

import bnn
from bnn import layers, reference
from bnn.config import load_config
from bnn.model_files import save_model
from bnn.operations import Copy, Dot
from bnn.profiles import PROFILES, Placement
from bnn.report.tunings import verdict
from bnn.tuning import bench, cache, races
from bnn.tuning.cache import MeasurementCache
from bnn.tuning.measurements import Failure, Measurement, within_budget
from bnn.tuning.races import Setup
from bnn.tuning.study import Study
from bnn.tuning.sweep import sweep
from bnn.tuning.tuner import Finalist, Race, Tuning, tune

GPU = "gpu:0"

pytestmark = pytest.mark.usefixtures("clock", "measurements")


def small(seed=0, classes=10):
    return Builder(seed, (8, 8, 1)).conv(64).maxpool().step().flatten().gemm(classes).done()


@pytest.fixture
def model(command):
    save_model(small()[0], "model")


def study(case=None, **options):
    return Study(*(case or small()), GPU, **options)


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def is_dot(step, profile):
    return isinstance(step.operation, Dot) and step.placement.profile == profile


def test_sweep_writes_every_candidate(command, model, gpu):
    done = command("sweep model --batch 5,1 --output out")
    assert done.status == 0
    assert "XYZ tensor" in done.out and "hybrid" in done.out and "*" in done.out
    rows = read_csv("out/sweep.csv")
    gpu_kernels = [(p, "popcount") for p in PROFILES] + [("XYZ", "tensor")]
    places = [("cpu", "XYZ", "auto"), *(("gpu", *each) for each in gpu_kernels)]
    assert [
        (row["batch"], row["layer"], row["device"], row["profile"], row["kernel"])
        for row in rows
        if row["type"] != "copy"
    ] == [(batch, f"L{at}", *place) for batch in "15" for at in range(1, 6) for place in places]
    copies = {row["layer"]: float(row["ms"]) for row in rows if row["type"] == "copy"}
    assert len(copies) == 10
    assert copies["download L1"] == pytest.approx(0.002 + 5 * 8 * 8 * 64 * 2 / 45e6, rel=1e-3)
    assert {row["status"] for row in rows} == {"measured"}
    assert all(0 < float(r["ms_low"]) <= float(r["ms"]) <= float(r["ms_high"]) for r in rows)
    assert len(read_csv("out/networks.csv")) == 2 * (9 + 8)
    written = json.loads(Path("out/sweep.json").read_text())
    assert written["hardware"]["gpus"] == [{"name": "Stand-in"}] and written["versions"]["numpy"]
    for picture in ("heatmap.png", "throughput.png"):
        assert Path("out", picture).read_bytes().startswith(b"\x89PNG")
    assert not gpu.late_specs() and len(gpu.requests) == 2


def test_a_gemms_y_is_measured_once(gpu, measurements):
    sweep(study(), [1], 50)
    lines = [json.loads(path.read_text()) for path in measurements.glob("*.jsonl")]
    places = [line["where"] for line in lines if line["what"].startswith("gemm")]
    profiles = [place.split()[0] for place in places if "Stand-in" in place]
    assert sorted(profiles) == ["X", "XYZ", "XYZ", "XZ", "Y", "Z"]


def test_a_hopeless_candidate_never_sees_the_whole_batch(gpu):
    gpu.cost = lambda step, count: 10.0 * count if is_dot(step, "Y") else modelled_ms(step, count)
    found = sweep(study(), [64], 50)
    (slow,) = (
        times[64] for (name, c), times in found.layers.items() if (name, c.label) == ("L5", "Y")
    )
    assert (slow.images, slow.ms, slow.estimated) == (4, 640, True)
    assert max(count for step, count in gpu.runs if is_dot(step, "Y")) <= 8


def test_a_flat_start_is_not_taken_for_a_slope():
    found = within_budget(lambda count: Measurement.of([max(1, count / 100)], count), 1, 1000, 20)
    assert (found.images, found.ms) == (1000, 10)


def test_failures_are_recorded_skipped_and_not_cached(command, model, gpu):
    gpu.broken = lambda step: is_dot(step, "Z")
    done = command("sweep model --batch 2 --output out")
    assert done.status == 0 and "it blew a fuse" in done.out
    failed = [row for row in read_csv("out/sweep.csv") if row["status"] == "failed"]
    assert [(row["layer"], row["profile"], row["ms"]) for row in failed] == [
        ("L1", "Z", ""),
        ("L5", "Z", ""),
        ("L5", "YZ", ""),
    ]
    gpu.broken = lambda step: False
    assert json.loads(command("sweep model --batch 2 --json").out)["failures"] == []


def test_a_gpu_that_always_fails_leaves_the_cpu(command, model, gpu):
    gpu.broken = lambda step: True
    assert command("sweep model --batch 1,2 --output out").status == 0
    assert {row["device"] for row in read_csv("out/sweep.csv") if row["ms"]} == {"cpu"}
    tuned = json.loads(command("tune model --json").out)
    assert tuned["gain_over"]["all GPU"] is None
    assert {layer["device"] for layer in tuned["layers"]} == {"cpu"}


@pytest.mark.parametrize("name", ["sweep", "tune"])
@pytest.mark.parametrize(
    "garbled",
    [lambda step: is_dot(step, "XZ"), lambda step: isinstance(step.operation, Copy)],
    ids=["kernel", "copy"],
)
def test_a_wrong_result_is_named_and_exits_1(command, model, gpu, name, garbled):
    gpu.garbled = garbled
    done = command(f"{name} model --batch 2")
    assert done.status == 1 and "WRONG" in done.out


@pytest.mark.parametrize(
    ("case", "seed"),
    [("binary", 5), ("quantized", 1), ("branching", 0), ("branching", 3), ("dense", 0)],
)
def test_every_kind_of_network_is_swept_and_tuned(gpu, case, seed):
    network, images = CASES[case](seed, tiny=True)
    assert sweep(study((network, images)), [4], 50).failures == {}
    tuning = tune(study((network, images)), [4])
    assert tuning.failures == {}
    assert all(each.predicted_ms for each in tuning.chosen.baselines)
    assert not gpu.late_specs()


def test_the_tuner_finds_a_mix_and_writes_it(command, model, gpu, monkeypatch):
    """Convolutions are dear on the CPU, and gemms on the GPU; only X suits the pool."""

    def layer_ms(layer, placement):
        if layer == "L1" or layer == "L5":
            return 1 if placement.on_gpu == (layer == "L1") else 1000
        return {"L2": 1 if placement.profile == "X" else 500}.get(
            layer, 0 if placement.on_gpu else 20
        )

    def made_up_race(racer, counts):
        totals = {
            setup: sum(layer_ms(f"L{at + 1}", p) for at, p in enumerate(setup.placements))
            for setup in counts
        }
        return {setup: Measurement.of([totals[setup]], count) for setup, count in counts.items()}

    def made_up_piece(timer, placement, count):
        return Measurement.of(
            [1 + sum(layer_ms(x.name, placement) for x in timer.piece.layers)], count
        )

    monkeypatch.setattr(races.Racer, "_run", made_up_race)
    monkeypatch.setattr(bench._PieceTimer, "_run", made_up_piece)
    done = command("tune model --batch 1 --output out/tuned.yaml")
    assert done.status == 0
    assert "A mix is best" in done.out and "500.33x all GPU" in done.out
    config = load_config("out/tuned.yaml")
    assert (config.batch, config.placements[1], config.placements[4]) == (
        1,
        Placement(GPU, "X"),
        Placement(),
    )
    assert "# A mix is best" in Path("out/tuned.yaml").read_text()
    network, images = small()
    with bnn.load("out/tuned.yaml") as net:
        np.testing.assert_array_equal(net.predict(images), reference.scores(network, images))


def test_the_race_overrules_the_prediction(command, model, gpu, clock, monkeypatch):
    def slow_on_the_gpu(net, *arguments):
        before = len(gpu.runs)
        predict(net, *arguments)
        clock.sleep(0.01 * (len(gpu.runs) - before))

    predict, gpu.cost = bnn.Net.predict, lambda step, count: 1e-6
    monkeypatch.setattr(bnn.Net, "predict", slow_on_the_gpu)
    race = tune(study(), [1]).chosen
    assert min(race.baselines, key=lambda each: each.predicted_ms).name == "all GPU"
    assert "One device for everything is best: the CPU." in command("tune model --batch 1").out


def test_a_plainer_finalist_wins_a_tie():
    def winner(*samples):
        outcomes = [Measurement.of(each, 1) if each else Failure("no") for each in samples]
        return Race(
            1, [Finalist(at, Setup(()), None, o) for at, o in enumerate(outcomes)]
        ).winner.name

    assert winner([1.01], [1.0]) == 0
    assert winner([1.03], [1.0]) == 1
    assert winner([], [1.0]) == 1
    assert winner([1, 1, 2, 2, 2], [1, 1, 1, 2, 2]) == 0


def test_throughput_picks_the_batch_within_the_latency(command, model, no_gpu, monkeypatch):
    def made_up_race(racer, counts):
        return {setup: Measurement.of([1 + count / 16], count) for setup, count in counts.items()}

    monkeypatch.setattr(races.Racer, "_run", made_up_race)

    def picked(options):
        return json.loads(command(f"tune model --batch 1,16,64 --json {options}").out)["batch"]

    assert picked("--objective throughput") == 64
    assert picked("--objective throughput --max-latency 2 --output t.yaml") == 16
    assert load_config("t.yaml").batch == 16
    refused = command("tune model --max-latency 0.5 --batch 1,16 --output u.yaml")
    assert refused.status == 2 and "1.06 ms" in refused.err and not Path("u.yaml").exists()


def test_without_a_gpu_the_cpus_profiles_and_threads_are_tuned(command, model, no_gpu, monkeypatch):
    def made_up_race(racer, counts):
        return {s: Measurement.of([1 if s.threads == 4 else 2], n) for s, n in counts.items()}

    for module in ("tuner", "study"):
        monkeypatch.setattr(f"bnn.tuning.{module}.available_cores", lambda: 8)
    swept = json.loads(command("sweep model --batch 2 --json").out)
    assert {(row["device"], row["profile"]) for row in swept["layers"]} == {
        ("cpu", p) for p in PROFILES
    }
    monkeypatch.setattr(races.Racer, "_run", made_up_race)
    done = command("tune model --batch 2 --output t.yaml")
    assert "the cable is out" in done.err and load_config("t.yaml").threads == 4
    command("tune model --batch 2 --threads 1 --output t.yaml")
    assert load_config("t.yaml").threads == 1


def test_a_second_run_measures_nothing_and_networks_share(gpu):
    first = tune(study(), [2])
    gpu.runs.clear(), gpu.requests.clear()
    assert tune(study(), [2]) == first
    assert gpu.runs == gpu.requests == []
    tune(study(small(seed=1, classes=7)), [2])
    assert gpu.runs[0][0].layers == ("L5",)
    fresh = study(cache=MeasurementCache(fresh=True))
    tune(fresh, [2])
    assert fresh.cache.added > 50


def test_other_hardware_or_source_shares_nothing(gpu, monkeypatch, tmp_path):
    def added():
        gpu.runs.clear()
        sweep(study(), [1], 50)
        return len(gpu.runs)

    assert added() and not added()
    gpu.describe = lambda: {"name": "Another"}
    assert added()
    (tmp_path / "edited.py").touch()
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    assert added()


def test_an_interrupted_sweep_resumes(gpu):
    def interrupting(step, count):
        if step.layers == ("L3",):
            raise KeyboardInterrupt
        return modelled_ms(step, count)

    gpu.cost = interrupting
    with pytest.raises(KeyboardInterrupt):
        sweep(study(), [2], 50)
    gpu.cost, gpu.runs = modelled_ms, []
    sweep(study(), [2], 50)
    assert gpu.runs[0][0].layers == ("L3",)


def test_a_fresh_measurement_replaces_the_old_one():
    old, new = Measurement.of([1.5], 1, "tensor"), Measurement.of([2.5], 4)
    MeasurementCache().put("key", old, "conv, 8x8", "here")
    assert MeasurementCache().get("key") == old
    fresh = MeasurementCache(fresh=True)
    assert fresh.get("key") is None
    fresh.put("key", new, "conv, 8x8", "here")
    assert fresh.get("key") == MeasurementCache().get("key") == new


def test_a_cache_that_cannot_be_written_only_costs_time(command, model, no_gpu, measurements):
    measurements.write_text("in the way")
    done = command("tune model --batch 1")
    assert done.status == 0 and done.err.count("can't be kept") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sweep model --batch 1,024", "--batch takes"),
        ("sweep model --batch 0", "--batch takes"),
        ("sweep model --batch ,", "--batch takes"),
        ("sweep model --batch 99999999", "--batch takes"),
        ("sweep model --budget nan", "positive"),
        ("sweep model --output model/model.yaml", "can't write"),
        ("sweep model --device gpu", "the cable is out"),
        ("tune model --batch 1,2", "one --batch"),
        ("tune model --objective speed", "unknown objective"),
        ("tune model --objective latency --max-latency 1", "throughput"),
        ("tune model --max-latency -1", "positive"),
        ("tune model --output model/model.yaml", "describes a model"),
        ("tune model --output model/weights.safetensors", "must end in"),
        ("run model --trace model/model.yaml", "must end in"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, model, no_gpu, measurements, line, cause):
    done = command(line)
    assert done.status == 2 and cause in done.err
    assert not measurements.exists() and load_config("model")


def test_a_trace_has_a_lane_for_each_device_and_for_copies(command, model, gpu):
    placed = ", ".join(f"{{device: {device}}}" for device in ("gpu", "gpu", "cpu", "cpu", "gpu"))
    Path("mixed.yaml").write_text(f"model: model\nlayers: [{placed}]\n")
    done = command("run mixed.yaml --limit 4 --trace t.json --json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    lanes = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = [each for each in events if each["ph"] == "X"]
    assert [(lanes[each["tid"]], each["name"]) for each in slices] == [
        ("Copy", "upload"),
        ("GPU", "repack"),
        ("GPU", "L1 conv + L2 maxpool"),
        ("Copy", "download"),
        ("CPU", "L3 step + L4 flatten"),
        ("Copy", "upload"),
        ("GPU", "L5 gemm"),
        ("Copy", "download"),
    ]
    assert all(a["ts"] + a["dur"] < b["ts"] for a, b in pairwise(slices))
    steps = json.loads(done.out)["steps"]
    assert [s["dur"] for s in slices] == pytest.approx([1e3 * s["ms"] for s in steps], abs=1e-3)


@pytest.mark.gpu
def test_a_real_gpu_is_swept_and_tuned():
    assert sweep(study(), [1, 300], 50).failures == {}
    tuning = tune(study(), [300])
    assert tuning.failures == {} and len(tuning.chosen.baselines) == 3


def test_reports_follow_the_listing_and_count_changes_of_device_as_they_happen():
    branches = [layers.Relu(name=name, inputs=("input",)) for name in "ba"]
    network = bnn.Network(bnn.Input((8,)), [*branches, layers.Concat(inputs=("a", "b"))])
    found = sweep(Study(network, np.zeros((3, 8), np.uint8)), [1], 1)
    assert list(dict.fromkeys(name for name, _ in found.layers)) == ["b", "a", "L3"]
    setup, time = Setup((Placement(), Placement(GPU), Placement())), Measurement.of([1], 1)
    race = Race(1, [Finalist("path 1", setup, None, time)])
    assert "with 1 change of device" in verdict(network, Tuning(race, [race], {}))[0]
