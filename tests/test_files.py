import os
import sys

import pytest

from bnn import BnnError
from bnn.files import cache_dir, require, whole_file


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), whole_file(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_replacing_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.touch(mode=0o600)
    link.symlink_to(real)
    with whole_file(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), real.read_text()) == (True, "new")
    assert real.stat().st_mode & 0o777 == 0o600


def test_what_is_no_file_is_refused_on_entry(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "pipe" / "x", tmp_path / ("x" * 300)):
        with pytest.raises(BnnError, match="can't write"), whole_file(path):
            pytest.fail("the block ran")


def test_another_files_failure_keeps_its_own_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="source"), whole_file(tmp_path / "target"):
        (tmp_path / "source").read_text()


def test_the_cache_can_be_moved(monkeypatch, tmp_path):
    monkeypatch.setenv("BNN_CACHE_DIR", str(tmp_path))
    assert cache_dir() == tmp_path


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(BnnError, match=r"-m pip install 'bnn-engine\[plot\]'"):
        require("matplotlib", "plot")
