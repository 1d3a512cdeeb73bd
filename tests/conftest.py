import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bnn.cli import main
from bnn.errors import notices
from bnn.scheduler import devices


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


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpu_problem", lambda: "the cable is out")
