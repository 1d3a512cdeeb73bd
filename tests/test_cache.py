"""The disk cache that kernels and measurements share."""

import multiprocessing
import os

import pytest

from bnn import cache
from bnn.cache import DiskCache

LIMIT = 1 << 18
CODE = bytes(range(256)) * 31  # with its line of JSON, two blocks of a disk


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", LIMIT)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_facts_and_code_come_back_as_they_were(tmp_path):
    DiskCache(tmp_path / "kernels", []).store("a, b", {"what": 'é, "x"\n'}, b"\n, \0\n")
    facts, code = DiskCache(tmp_path / "kernels", []).load("a, b")
    assert (facts["what"], code) == ('é, "x"\n', b"\n, \0\n")


def test_any_changed_byte_or_another_keys_entry_is_a_miss(tmp_path):
    disk = DiskCache(tmp_path / "kernels", [])
    disk.store("key", {"ms": 1.5}, b"code")
    (path,) = files(tmp_path)
    entry = path.read_bytes()
    disk.store("other", {"ms": 1.5}, b"code")
    damaged = [entry[:at] + bytes([entry[at] ^ 1]) + entry[at + 1 :] for at in range(len(entry))]
    damaged += [each.read_bytes() for each in files(tmp_path) if each != path]
    for content in [*damaged, entry + b"\0", b"[" * 100_000]:
        path.write_bytes(content)
        assert disk.load("key") is None


def test_both_kinds_stay_within_one_limit_and_the_least_recently_used_go(tmp_path):
    disks = [DiskCache(tmp_path / kind, []) for kind in ("kernels", "measurements")]
    disks[0].store("favourite", {}, CODE)
    for index in range(100):
        for path in files(tmp_path):  # a second passes
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        assert disks[0].load("favourite")
        disks[index // 50].store(str(index), {}, CODE)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= LIMIT
    kept = [index for index in range(100) if disks[index // 50].load(str(index))]
    assert len(kept) > 25 and kept == list(range(100 - len(kept), 100))


def test_other_versions_entries_are_pruned_but_no_other_file(tmp_path):
    stale = [f"kernels/cpu-{'0' * 16}/{'a' * 32}", f"measurements/{'b' * 16}.jsonl"]
    foreign = ["kernels/notes.txt", "measurements/mine.jsonl", f"data/{'c' * 32}"]
    for name in stale + foreign:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(LIMIT))
    DiskCache(tmp_path / "kernels", []).store("key", {})
    assert [name for name in stale + foreign if (tmp_path / name).exists()] == foreign


def test_an_interrupted_write_leaves_the_old_entry_and_no_draft(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    disk = DiskCache(tmp_path / "kernels", [])
    disk.store("key", {}, b"old")
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        disk.store("key", {}, b"new")
    assert disk.load("key")[1] == b"old" and len(files(tmp_path)) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_processes_write_read_and_prune_at_once(tmp_path):
    disk = DiskCache(tmp_path / "kernels", [])
    disk.store("before the fork", {}, CODE)

    def work():
        hits = 0
        for index in range(200):
            key = str(index % 60)
            disk.store(key, {}, CODE + key.encode())
            if entry := disk.load(key):
                assert entry[1] == CODE + key.encode()
                hits += 1
        assert hits > 100

    children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert sum(path.stat().st_size for path in files(tmp_path)) <= LIMIT * (1 + 3 / 16)
