"""scripts/train.py, on the CPU with tiny networks."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch", reason="the train extra isn't installed")

import torch
import train
from training.binary import StepTwin
from training.examples import Augmentation, Examples

from bnn import load_model, reference
from bnn.layers import Step
from bnn.values import Value
from tests.data_cases import idx, put, saved

PLAIN = """\
version: 1
input: {shape: [8, 8, 3]}
classes: [red, green, blue]
layers:  # kept
  - {type: conv, channels: 16, size: 3, padding: 1}
  - {type: maxpool, size: 2}
  - {type: step}
  - {type: flatten}
  - {type: gemm, channels: 32}
  - {type: step}
  - {type: gemm, channels: 3}
"""
ODD = """\
version: 1
input: {shape: [3, 8, 8], layout: NCHW}
layers:
  - {type: conv, channels: 6, size: [3, 2], padding: [1, 0, 0, 1], stride: [1, 2]}
  - {type: step}
  - {type: maxpool, size: 3, stride: 1, padding: [2, 1, 0, 1]}
  - {type: conv, channels: 4, size: 3, padding: 2, dilation: 2, groups: 2, pad_value: -1}
  - {type: conv, channels: 5, size: 1}
  - {type: step}
  - {type: conv, channels: 2, size: [6, 4]}
"""
LABELS = np.arange(240) % 3
NOISE = np.random.default_rng(0).integers(0, 150, (240, 8, 8, 3))
IMAGES = (NOISE + 100 * np.eye(3)[LABELS, None, None]).astype(np.uint8)


@pytest.fixture
def run(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    put(tmp_path, "a.npz", saved(np.savez, images=IMAGES, labels=LABELS))

    def run(description, options):
        put(tmp_path, "model/model.yaml", description)
        return train.main(f"model --device cpu --batch 24 --data a.npz {options}".split())

    return run


def record(folder):
    return json.loads((folder / "training.json").read_text())


def test_a_network_learns_and_its_record_is_true(tmp_path, run):
    assert run(PLAIN, "--epochs 8 --no-teacher --flip --validation 0.1 --test a.npz") == 0
    found = record(tmp_path / "model")
    scores = reference.scores(load_model("model"), IMAGES)
    assert found["test_accuracy"] == (scores.argmax(axis=1) == LABELS).mean() > 0.9
    assert found["images"] == {"training": 216, "validation": 24, "test": 240}
    assert found["epochs"] == 8
    assert (tmp_path / "model/model.yaml").read_text() == PLAIN


def test_any_chain_trains_by_the_clock_with_a_teacher(tmp_path, run):
    # The script fails unless the saved model's scores equal those in PyTorch.
    assert run(ODD, "--minutes 0.005 --output out") == 0
    assert record(tmp_path / "out")["teacher"]["epochs"] > 0
    assert load_model("out").score_count == 4


def test_named_sets_come_from_torchvision(tmp_path, monkeypatch, run):
    def cifar10(root, train, download):
        part = slice(200) if train else slice(200, None)
        return SimpleNamespace(data=IMAGES[part], targets=LABELS[part].tolist())

    torchvision = SimpleNamespace(datasets=SimpleNamespace(CIFAR10=cifar10))
    monkeypatch.setitem(sys.modules, "torchvision", torchvision)
    assert run(PLAIN, "--data cifar10 --test CIFAR10 --epochs 0.2 --no-teacher") == 0
    assert record(tmp_path / "model")["images"] == {"training": 196, "validation": 4, "test": 40}


def test_debians_files_need_no_download(tmp_path, monkeypatch, run):
    for name, part in (("train", slice(200)), ("t10k", slice(200, None))):
        put(tmp_path, f"debian/{name}-images-idx3-ubyte", idx(IMAGES[part]))
        put(tmp_path, f"debian/{name}-labels-idx1-ubyte", idx(LABELS[part].astype(np.uint8)))
    monkeypatch.setattr("training.examples.DEBIAN_FASHION", tmp_path / "debian")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert run(PLAIN, "--data fashion-mnist --test fashion-mnist --epochs 0.2 --no-teacher") == 0
    assert record(tmp_path / "model")["images"] == {"training": 196, "validation": 4, "test": 40}


def test_a_short_run_has_a_short_calibration(monkeypatch, run):
    sizes = []
    monkeypatch.setattr("training.loop.EVALUATION_BATCH", 10)
    monkeypatch.setattr(torch.optim.swa_utils, "update_bn", lambda b, _: sizes.extend(map(len, b)))
    assert run(PLAIN, "--epochs 2 --no-teacher --validation 0") == 0
    assert sum(sizes) == 48


def test_without_torch_the_message_installs_it(monkeypatch, capsys, run):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run(PLAIN, "") == 2
    assert "bnn-engine[train]" in capsys.readouterr().err


def test_refusals_come_before_any_training(tmp_path, capsys, run):
    put(tmp_path, "b.npy", saved(np.save, IMAGES))
    weights = put(tmp_path, "taken/weights.safetensors", "precious")
    for description, options, message in (
        (PLAIN, "--output taken", "--overwrite"),
        (PLAIN, "--data b.npy", "no labels"),
        (PLAIN, "--device cuda:99", "no such GPU"),
        (PLAIN.replace("type: step", "type: relu"), "", "plain chain"),
        (PLAIN.replace("channels: 16", "channels: 16, weights: float"), "", "binary weights only"),
    ):
        assert run(description, options) == 2
        assert message in capsys.readouterr().err
    assert weights.read_text() == "precious"


def test_folded_thresholds_pass_what_batch_norm_makes_positive():
    torch.manual_seed(0)
    twin = StepTwin(Step(np.zeros(200, int)), Value((1, 1, 200), "integer", -50, 50)).double()
    norm = twin.norm.requires_grad_(False)
    norm.weight.normal_()[:20] = 0
    norm.weight[20:30] *= 1e-30
    norm.bias.normal_()[::4] = 0
    norm.running_mean.copy_(torch.randint(-60, 60, (200,)))  # with no bias, these are ties
    norm.running_var.uniform_(0, 400)
    sums = torch.arange(-50.0, 51).double()[:, None]
    wanted = (sums - norm.running_mean) / (norm.running_var + norm.eps).sqrt()
    wanted = wanted * norm.weight + norm.bias > 0
    found = reference.evaluate(twin.trained_layer(), [sums.long().numpy()])
    assert np.array_equal(found > 0, wanted.numpy())


def test_pasted_patches_count_by_their_area():
    torch.manual_seed(0)
    labels = torch.arange(60) % 3
    images = labels.to(torch.uint8)[:, None, None, None].expand(60, 12, 9, 1)
    varied, shares = Augmentation(3, 20, True, True)(Examples(images, labels), gentle=False)
    areas = torch.stack([(varied == label).float().mean((1, 2, 3)) for label in range(3)], 1)
    assert torch.allclose(shares, areas) and (shares.amax(1) < 1).any()
