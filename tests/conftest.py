import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import bnn
from bnn.cli import main
from bnn.errors import notices
from bnn.kernels import devices

# Otherwise PoCL compiles each OpenCL kernel again for every size of work-group.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := devices.gpu_problem()):
        pytest.skip(f"no usable GPU: {problem}")


@pytest.fixture(autouse=True)
def compile_in_the_worker(request, monkeypatch):
    """Workers already fill the cores; helper processes for each would swamp the machine."""
    if request.node.get_closest_marker("gpu") and "PYTEST_XDIST_WORKER" in os.environ:
        monkeypatch.setattr("bnn.kernels.cuda.binaries.available_cores", lambda: 1)


@pytest.fixture(scope="session")
def test_data():
    """The folder of outside data sets and models, which isn't part of the repository."""
    folder = os.environ.get("BNN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("BNN_TEST_DATA doesn't name the folder of outside data")
    return Path(folder).resolve()


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(notices, "handlers", [])
    monkeypatch.setattr(notices, "propagate", True)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["bnn", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return run


class Clock:
    """Time that passes only by `tick` seconds at each reading, and by `sleep`."""

    def __init__(self):
        self.now, self.tick = 0.0, 2**-9

    def read(self):
        self.now += self.tick
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Everything that bnn times takes what the test says, however busy the machine is."""
    fake = Clock()
    monkeypatch.setattr(time, "perf_counter", fake.read)
    return fake


@pytest.fixture
def measurements(monkeypatch, tmp_path_factory):
    """An empty cache folder for measurements. Compiled kernels stay shared between tests."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("bnn.tuning.cache.cache_dir", lambda: folder)
    return folder / "measurements"


@pytest.fixture
def gpu(monkeypatch):
    from stand_in_gpu import StandInGpu

    stand_in = StandInGpu()
    monkeypatch.setattr(devices.backend("gpu"), "count", lambda: 1)
    monkeypatch.setattr(devices.backend("gpu"), "open", lambda ordinal: stand_in)
    return stand_in


@pytest.fixture(scope="session")
def scored():
    """The one network of the tests of calls on a real GPU, as each new kernel takes seconds."""
    import cases

    return cases.scored_cnn()


@pytest.fixture(scope="module")
def gpu_net(scored):
    with bnn.load(scored[0], device="gpu") as loaded:
        yield loaded


@pytest.fixture
def opencl():
    """The first OpenCL device. One that is there but is refused fails the test."""
    if not devices.describe_gpus("opencl"):
        pytest.skip(devices.gpu_problem("opencl"))
    device = devices.open_device("opencl:0")
    device._compiled = dict(device._compiled)  # kernels stay loaded, as loading them takes a while
    return device


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpu_problem", lambda device="gpu": "the cable is out")
