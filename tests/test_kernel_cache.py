"""The disk cache of compiled kernels."""

import subprocess
import sys
from pathlib import Path

import pytest

from bnn.kernels.cache import KernelCache


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setenv("BNN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernels/inner").mkdir(parents=True)
    (tmp_path / "kernels/inner/callee.py").write_text("one = 1")
    KernelCache(tmp_path / "kernels", "1.0").put("key", b"code")
    return tmp_path / "kernels"


def entries(package):
    return [path for path in (package.parent / "cache").rglob("*") if path.is_file()]


def test_an_entry_is_found_by_its_key_and_nothing_is_written_to_the_package(package):
    assert KernelCache(package, "1.0").get("key") == b"code"
    assert KernelCache(package, "1.0").get("other") is None
    assert sorted(path.name for path in package.rglob("*")) == ["callee.py", "inner"]


def test_an_upgrade_or_an_edit_is_a_miss(package):
    assert KernelCache(package, "1.1").get("key") is None
    (package / "inner/callee.py").write_text("one = 2")
    assert KernelCache(package, "1.0").get("key") is None


def test_an_edit_to_what_writes_the_epilogues_is_a_miss(package, monkeypatch):
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.stem == "expressions"))
    assert KernelCache(package, "1.0").get("key") is None


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(package, damage):
    (entry,) = entries(package)
    entry.write_bytes(damage(entry.read_bytes()))
    cache = KernelCache(package, "1.0")
    assert cache.get("key") is None
    cache.put("key", b"code")
    assert cache.get("key") == b"code"


def test_a_folder_that_cannot_be_written_only_costs_time(package, monkeypatch):
    monkeypatch.setenv("BNN_CACHE_DIR", str(package / "inner/callee.py"))
    cache = KernelCache(package, "1.0")
    cache.put("key", b"code")
    assert cache.get("key") is None


PROGRAM = """
import sys, numpy, bnn
from bnn import layers, network
net = bnn.load(network.Network(network.Input((2,), "float32"), [layers.Relu()]), "cpu")
print(net.predict(numpy.array([[-1, 2]], "f")).sum(), "numba" in sys.modules)
"""


def test_two_processes_fill_the_cache_at_once_and_the_next_needs_no_numba(package):
    def start():
        return subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True)

    outputs = [process.communicate()[0] for process in [start(), start()]]
    assert [output.split()[0] for output in outputs] == ["2.0", "2.0"]
    assert start().communicate()[0] == "2.0 False\n"
    assert not any(path.name.startswith(".") for path in entries(package))
