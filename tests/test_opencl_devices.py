"""OpenCL devices: their names, their trial, their memory, and the commands that use them."""

import ctypes
import json
import os
from pathlib import Path
from types import SimpleNamespace

import cases
import fault_cases
import numpy as np
import pytest
from opencl_cases import check_scores

import bnn
from bnn import layers, reference
from bnn.errors import DeviceError, OutOfMemoryError
from bnn.kernels import cache, devices
from bnn.kernels.opencl import backend, probe
from bnn.profiles import Placement
from bnn.scheduler.faults import FaultyNet

cl = pytest.importorskip("pyopencl")
NETWORK, IMAGES = cases.Builder(0, (8,), count=9).gemm(33).step().gemm(3).done()
EXPECTED = reference.scores(NETWORK, IMAGES)


@pytest.fixture
def no_cuda(monkeypatch):
    def count():
        raise DeviceError("no NVIDIA driver was found")

    monkeypatch.setattr(devices.backend("gpu"), "count", count)


@pytest.fixture
def as_gpu(opencl, no_cuda, monkeypatch):
    monkeypatch.setattr(backend.BACKEND, "gpu_count", lambda: 1)


def test_gpus_are_listed_first_and_a_broken_driver_is_passed_over(monkeypatch):
    from bnn.kernels.opencl.listing import list_devices

    def platform(name, kind, shares):
        device = SimpleNamespace(name=name, type=kind, host_unified_memory=shares)
        return SimpleNamespace(get_devices=lambda: [device])

    def fail():
        raise cl.RuntimeError("no device")

    kinds = cl.device_type
    platforms = [
        platform("processor", kinds.CPU, True),
        SimpleNamespace(get_devices=fail),
        platform("integrated", kinds.GPU, True),
        platform("card", kinds.GPU, False),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert [each.name for each in list_devices()] == ["card", "integrated", "processor"]


def test_gpu_never_means_a_driver_on_the_cpu(opencl, no_cuda):
    if opencl.describe()["is_gpu"]:
        pytest.skip("the first OpenCL device is a GPU")
    assert probe.gpu_count() == 0
    with pytest.raises(DeviceError, match=r"no NVIDIA driver was found\. To run"):
        bnn.load(NETWORK, "gpu")


def test_gpu_means_an_opencl_gpu_without_cuda(as_gpu, command):
    for device in ("gpu", None):
        with bnn.load(NETWORK, device) as net:
            assert {each.device for each in net.placements} == {"opencl:0"}
    with pytest.raises(DeviceError, match="there is no gpu:1; this machine has gpu:0"):
        bnn.load(NETWORK, "gpu:1")
    assert "stands for opencl:0" in command("info").out


def test_an_nvidia_card_leaves_cuda_with_a_notice(as_gpu, monkeypatch, caplog):
    bnn.load(NETWORK, "gpu").close()
    assert "OpenCL" not in caplog.text
    device = devices.open_device("opencl:0")
    monkeypatch.setattr(device, "describe", lambda: {"name": "RTX", "platform": "NVIDIA CUDA"})
    bnn.load(NETWORK, "gpu").close()
    assert "through OpenCL, without its tensor cores" in caplog.text


def test_cuda_comes_first(as_gpu, gpu):
    assert devices.resolved("gpu:0") == "gpu:0"


def test_a_gpu_without_the_extra_names_it(no_cuda, monkeypatch):
    monkeypatch.setattr(backend.BACKEND, "_listed", None)
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    monkeypatch.setattr(probe, "gpu_count", lambda: 1)
    with pytest.raises(DeviceError, match=r"OpenCL, the opencl extra .*bnn-engine\[opencl\]"):
        bnn.load(NETWORK, "gpu")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "opencl:99"}, "there is no opencl:99; this machine has opencl:0"),
        ({"device": "opencl", "kernel": "tensor"}, "needs CUDA.*use 'auto' or 'popcount'"),
    ],
)
def test_what_it_lacks_is_refused(opencl, options, cause):
    with pytest.raises(DeviceError, match=cause):
        bnn.load(NETWORK, **options)


def test_a_device_that_computes_wrongly_is_refused_by_name(opencl, as_gpu, monkeypatch, caplog):
    from bnn.kernels.opencl import primitives, trial

    # The trial passes with the second options, but not with a driver that miscounts.
    good = tuple(opencl.describe()["build_options"].split())
    bad = (*good, "-DMISCOUNTS")
    miscount = "#ifdef MISCOUNTS\n#define majority(a, b, c) (a)\n#endif\n"
    monkeypatch.setattr(primitives, "PRELUDE", primitives.PRELUDE + miscount)
    monkeypatch.setattr(trial, "option_choices", lambda device: [bad, good])
    monkeypatch.setattr(backend.BACKEND, "_opened", {})
    assert "MISCOUNTS" not in devices.open_device("opencl").describe()["build_options"]

    monkeypatch.setattr(trial, "option_choices", lambda device: [bad])
    monkeypatch.setattr(backend.BACKEND, "_opened", {})
    with pytest.raises(DeviceError, match=r"is refused.*results differ from the CPU's") as refusal:
        bnn.load(NETWORK, "opencl")
    assert f"opencl:0 ({opencl.describe()['name']}" in str(refusal.value)
    with bnn.load("fashion_xyz") as net:
        assert not any(each.on_gpu for each in net.placements)
    assert "is refused" in caplog.text


def test_programs_come_from_the_disk(opencl, monkeypatch):
    placements = cases.everywhere(NETWORK, "opencl:0")
    check_scores(NETWORK, IMAGES, placements)
    monkeypatch.setattr(opencl, "_compiled", {})
    monkeypatch.setattr(cache, "usage", cache.Usage())
    check_scores(NETWORK, IMAGES, placements)
    assert cache.usage.found and not cache.usage.compiled


@pytest.mark.parametrize("shares", [True, False])
def test_shared_memory_is_not_copied(opencl, monkeypatch, shares):
    monkeypatch.setattr(opencl, "shares_host_memory", shares)
    with bnn.load(NETWORK, "opencl", batch=4) as net:
        for count in (9, 1, 4, 0, 3):
            np.testing.assert_array_equal(net.predict(IMAGES[:count]), EXPECTED[:count])
        copies, copy = [], cl.enqueue_copy
        monkeypatch.setattr(cl, "enqueue_copy", lambda *a, **k: copies.append(a) or copy(*a, **k))
        np.testing.assert_array_equal(net.predict(IMAGES[5:].copy()), EXPECTED[5:])
    assert len(copies) == (0 if shares else 2)


def test_a_shared_device_works_in_the_callers_arrays(opencl, monkeypatch):
    """Those that kernels can't use are copied by the driver, and the others still aren't."""
    from bnn.kernels.opencl.memory import paged_zeros

    def new_buffer(*arguments, hostbuf, real=cl.Buffer):
        lent.append(ctypes.addressof(hostbuf))
        return real(*arguments, hostbuf=hostbuf)

    monkeypatch.setattr(opencl, "shares_host_memory", True)
    with bnn.load(NETWORK, "opencl") as net:
        net.predict(IMAGES)
        monkeypatch.setattr(cl, "Buffer", new_buffer)
        for skew, out_skew in ((0, 0), (16, 48), (1, 0), (0, 4), (0, 0)):
            images = np.ndarray(IMAGES.shape, np.uint8, paged_zeros(999), skew)
            out = np.ndarray(EXPECTED.shape, np.float32, paged_zeros(999), out_skew)
            images[...], lent = IMAGES, []
            np.testing.assert_array_equal(net.predict(images, out), EXPECTED)
            assert lent == [x.ctypes.data for x in (images, out) if x.ctypes.data % 16 == 0]


def test_one_array_for_two_inputs_is_lent_once(opencl, monkeypatch):
    """OpenCL leaves a kernel undefined whose buffers overlap."""
    monkeypatch.setattr(opencl, "shares_host_memory", True)
    left, right = (bnn.Input((8,), name=name) for name in ("left", "right"))
    network = bnn.Network(left, [layers.Add(inputs=("left", "right"))], other_inputs=[right])
    copies, copy = [], cl.enqueue_copy
    with bnn.load(network, "opencl") as net:
        net.predict({"left": IMAGES, "right": IMAGES.copy()})
        monkeypatch.setattr(cl, "enqueue_copy", lambda *a, **k: copies.append(a) or copy(*a, **k))
        found = net.predict({"left": IMAGES, "right": IMAGES})
    np.testing.assert_array_equal(found, 2.0 * IMAGES)
    assert len(copies) == 1


def test_too_large_a_buffer_counts_as_lack_of_memory(opencl):
    with pytest.raises(OutOfMemoryError, match="opencl:0 allocates at most"):
        opencl.allocate(opencl.context.devices[0].max_mem_alloc_size + 1)


def test_one_config_mixes_the_cpu_cuda_and_opencl(opencl, gpu, monkeypatch):
    """CUDA reaches only host memory that it has allocated, here for its input and its output."""
    reachable, allocate = [], gpu.allocate_on_host
    monkeypatch.setattr(
        gpu, "allocate_on_host", lambda size: reachable.append(size) or allocate(size)
    )
    check_scores(NETWORK, IMAGES, [Placement(each) for each in ("opencl:0", "gpu:0", "cpu")])
    assert len(reachable) == 2


def test_bits_flip_as_on_every_device(opencl):
    with bnn.load(NETWORK, "opencl") as net, FaultyNet(net, 0, 0.2, None, 1, 0) as faulty:
        found = faulty.predict(IMAGES)
    np.testing.assert_array_equal(found, fault_cases.by_reference(NETWORK, IMAGES, 0, 0.2, (1, 0)))


def test_the_commands_know_it(opencl, command, measurements):
    bnn.save_model(NETWORK, "model")
    np.save("images.npy", IMAGES)
    given = "model --device opencl --data images.npy"
    assert command(f"verify {given} --batch 9").status == 0
    run = json.loads(command(f"run {given} --trace trace.json --json").out)
    assert run["hardware"]["opencl"][0]["name"] == opencl.describe()["name"]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    computed = [each for each in events if each.get("cat") == "compute"]
    assert computed and all(x["dur"] > 0 and x["args"]["device"] == "opencl" for x in computed)
    sweep = json.loads(command(f"sweep {given} --batch 2 --json").out)
    assert not sweep["failures"]
    assert len({row["profile"] for row in sweep["layers"] if row["device"] == "opencl"}) == 7
    assert json.loads(command(f"tune {given} --batch 2 --json").out)["failures"] == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn(opencl):
    with bnn.load(NETWORK, "opencl") as net:
        net.predict(IMAGES)
        if not (child := os.fork()):
            try:
                net.predict(IMAGES)
            except DeviceError as error:
                os._exit("'spawn'" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        np.testing.assert_array_equal(net.predict(IMAGES), EXPECTED)
