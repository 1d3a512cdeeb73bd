"""After `warm`, nothing compiles; a cache that can't serve says so."""

import json

import numpy as np
import pytest

import bnn
from bnn import layers
from bnn.kernels import cache, devices
from bnn.kernels.cpu import program, threads


@pytest.fixture(autouse=True)
def own_records(monkeypatch, tmp_path):
    """Compiled kernels stay shared between tests; what the cache was warmed for doesn't."""
    devices.open_device("cpu").precompile([], [])
    monkeypatch.setattr(cache, "usage", cache.Usage())
    monkeypatch.setattr(cache, "cache_dir", lambda: tmp_path / "cache")


@pytest.fixture
def network():
    weights = np.random.default_rng(0).choice([-1, 1], (64, 64))
    stack = [layers.Step(np.zeros(64, int)), layers.Gemm(weights)]
    return bnn.Network(bnn.Input((64,), "float32"), stack)


def use(net):
    for count in (1, 2, 3, 64, 3000):
        for dtype in ("uint8", "float32"):
            net.predict(np.ones((count, 64), dtype))
    net.time_layers(np.ones((1, 64), "float32"))


def test_no_batch_or_type_needs_another_kernel(network, monkeypatch):
    asked, address = [], program.kernel_address
    for module in (program, threads):
        monkeypatch.setattr(module, "kernel_address", lambda *x: asked.append(x) or address(*x))
    monkeypatch.setattr(threads, "_pools", [])
    monkeypatch.setattr(threads.ThreadPool, "try_run", lambda *_: False)  # it starts no workers
    with bnn.load(network, "cpu", threads=1, batch=1) as net:
        bnn.warm(net)
    warmed = set(asked)
    with bnn.load(network, "cpu", threads=2) as net:
        use(net)
    assert set(asked) == warmed and "team.work" in {name for name, *_ in warmed}


def test_a_gpu_gets_its_narrow_and_its_wide_kernels(network, gpu):
    with bnn.load(network, "gpu") as net:
        assert bnn.warm(net).processors == ["gpu-stand-in"]
        use(net)
    assert gpu.runs and not gpu.late_specs()


def test_the_command_marks_the_cache(network, command):
    bnn.save_model(network, "model")
    done = command("warm model --device cpu --json")
    assert json.loads(done.out)["processors"] == cache.warmed_for() == [devices.processor("cpu")]


def test_a_cache_that_cannot_be_written_gives_one_notice_and_fails_warm(network, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    disk = cache.KernelCache(tmp_path)
    for key in "ab":
        disk.put(key, b"code")
    assert ["can't be kept" in message for message in caplog.messages] == [True]
    with bnn.load(network, "cpu") as net, pytest.raises(bnn.RunError, match="BNN_CACHE_DIR"):
        bnn.warm(net)


@pytest.mark.parametrize("is_also_own", [False, True])
def test_a_miss_in_a_cache_for_another_processor_says_so(network, tmp_path, caplog, is_also_own):
    for processor in ["cpu-other", "gpu-other"] + [devices.processor("cpu")] * is_also_own:
        cache.mark_warm(processor)
    bnn.load(network, "cpu").close()
    assert not caplog.messages
    for key in "ab":
        cache.KernelCache(tmp_path).get(key)
    assert ["for cpu-other, which" in x for x in caplog.messages] == [True] * (not is_also_own)
