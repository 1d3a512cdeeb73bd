"""Without a usable GPU, the notice gives the real cause."""

import sys
from types import SimpleNamespace

import pytest

import bnn.kernels.cuda
from bnn.kernels import devices
from bnn.kernels.cuda import backend, probe


@pytest.fixture(autouse=True)
def nothing_opened(monkeypatch):
    monkeypatch.setattr(backend.Cuda, "count", backend.Cuda.count.__wrapped__)


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(probe, "suitable_extra", lambda: "cuda12")
    monkeypatch.setattr(backend, "find_spec", lambda name: True)


def test_no_driver(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(probe.ctypes, "CDLL", missing)
    assert "no NVIDIA driver" in devices.gpu_problem()
    assert devices.describe_gpus() == []


@pytest.mark.parametrize(
    ("version", "cards", "extra"),
    [
        (12040, [(9, 0)], "cuda12"),
        (13000, [(7, 5)], "cuda13"),
        (13000, [(9, 0), (7, 0)], "cuda12"),
        (13000, [(6, 1)], "cuda12"),
        (14000, [], "cuda13"),
    ],
)
def test_the_extra_suits_the_driver_and_the_oldest_card(monkeypatch, version, cards, extra):
    def answering(answer):
        return lambda place, *arguments: setattr(place._obj, "value", answer(*arguments))

    library = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=answering(lambda: version),
        cuDeviceGetCount=answering(lambda: len(cards)),
        cuDeviceGet=answering(lambda ordinal: ordinal),
        cuDeviceGetAttribute=answering(lambda attribute, card: cards[card][attribute - 75]),
    )
    monkeypatch.setattr(probe.ctypes, "CDLL", lambda name: library)
    assert probe.suitable_extra() == extra


def test_the_extra_that_suits_the_driver_is_named(driver, monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    assert "the cuda12 extra is not installed" in devices.gpu_problem()


def test_a_library_that_fails_to_import(driver, monkeypatch):
    monkeypatch.delattr(bnn.kernels.cuda, "device", raising=False)
    monkeypatch.setitem(sys.modules, "bnn.kernels.cuda.device", None)
    assert "a CUDA library fails to import" in devices.gpu_problem()


def test_a_simulator_is_no_gpu(driver, monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    assert "a simulator is no GPU" in devices.gpu_problem()


def test_a_gpu_past_the_last_is_refused_by_name(driver, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr("bnn.kernels.cuda.device.device_count", lambda: 2)
    with pytest.raises(bnn.DeviceError, match="there is no gpu:2; this machine has gpu:0, gpu:1"):
        devices.open_device("gpu:2")
