"""Hostile and broken YAML ends in one of our errors, within the stated limits."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bnn import BnnError
from bnn.config import load_config
from bnn.model_files import load_model, save_model
from bnn.yaml_files import Document

STORED = Path(__file__).parent / "stored" / "version1"


def bomb(template):
    levels = [
        f"k{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)
    ]
    return "\n".join(["k0: &a0 {x: y}", *levels])


LIMITED = {
    "aliases": bomb("[{}]"),
    "merges": bomb("{{<<: [{}]}}"),
    "long keys": f"a: &a {'x' * 50_000}\nb: [{'{*a : 1}, ' * 100}]",
    "own alias": "a: &a [*a]",
    "own merge": "a: &a {<<: *a}",
    "nesting": "a: " + "[" * 100_000,
    "length": "#" * (1 << 20) + "\na: b",
}


@pytest.mark.parametrize("kind", LIMITED)
def test_a_file_past_a_limit_is_refused(kind):
    with pytest.raises(BnnError, match="past the limit"):
        Document(Path("x.yaml"), BnnError, LIMITED[kind].encode())


def test_parsing_stops_at_the_limit_on_values(monkeypatch):
    monkeypatch.setattr("bnn.yaml_files.MAX_VALUES", 50)
    with pytest.raises(BnnError, match="past the limit of 50 values"):
        Document(Path("x.yaml"), BnnError, b"a:\n" + b"- 1\n" * 99 + b"] not YAML")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")
def test_absurd_models_are_refused_under_a_memory_cap(tmp_path):
    head = "version: 1\ninput: {shape: [%s]}\nlayers: [%s]"
    texts = [
        *LIMITED.values(),
        head % ("1000000, 1000000, 3", "{type: relu}"),
        head % ("100000000", "{type: gemm, channels: 100000000}"),
        head % ("100000000", "{type: quantize, levels: 256}"),
        head % ("100000000", "{type: step}, {type: step}"),
        head % ("8, 8", "{type: conv, channels: 4096, size: 4096}"),
        head % ("8, 8", "{type: conv, channels: 15, size: 4096, weights: float}"),
        head
        % ("16000", "{type: gemm, channels: 16000, weights: float}, {type: gemm, channels: 9999}"),
        head % ("1", "{type: relu}, " * 5000),
    ]
    for index, text in enumerate(texts):
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "model.yaml").write_text(text)
    script = """
import pathlib, resource, sys, bnn, bnn.model_files
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
for folder in pathlib.Path(sys.argv[1]).iterdir():
    try:
        bnn.load_model(folder, random_weights=True)
    except bnn.ModelError:
        print("refused")
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * len(texts), done.stderr


def test_tags_run_nothing(tmp_path):
    text = f"a: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]"
    assert Document(Path("x.yaml"), BnnError, text.encode()).data == {"a": [f"{tmp_path}/ran"]}
    assert not list(tmp_path.iterdir())


TOKENS = st.sampled_from(
    [
        *("", "0", "1", "2", "-1", "7", "4096", "1e308", "1e-320", "9" * 30, "²", ".nan", "true"),
        *("~", "[]", "{}", "[1, 2]", "[[1]]", "{a: b}", "&a", "*a", "<<", "!!binary", "? ", "|"),
        *("\n", "\t", ": ", ", ", "- ", "'", '"', '"\\ud800"', '"\\U7fffffff"', "%YAML 1.7\n---\n"),
        *("input", "inputs", "name", "L1", "stem", "add", "concat", "flatten", "gemm", "float"),
    ]
)
EDITS = st.lists(st.tuples(st.integers(0, 2000), TOKENS), min_size=1, max_size=3)


def edited(path, edits):
    text = re.sub(r"(?m)^#.*\n", "", path.read_text())
    pieces = re.findall(r"[\w.-]+|\W", text)
    words = [index for index, piece in enumerate(pieces) if piece.strip()]
    for position, token in edits:
        pieces[words[position % len(words)]] = token
    return "".join(pieces)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(EDITS)
def test_an_edited_model_is_refused_by_line_or_can_be_saved(tmp_path_factory, edits):
    folder = tmp_path_factory.mktemp("model")
    (folder / "model.yaml").write_text(edited(STORED / "model.yaml", edits))
    try:
        network = load_model(folder, random_weights=True)
    except BnnError as error:
        assert re.search(r"model.yaml, line \d+: ", str(error))
    else:
        save_model(network, folder / "saved")
        assert load_model(folder / "saved").values == network.values


@settings(max_examples=100, derandomize=True, deadline=None)
@given(EDITS)
def test_an_edited_config_is_refused_by_line_or_places_every_layer(tmp_path_factory, edits):
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_text(edited(STORED / "config.yaml", edits).replace("model: .", f"model: {STORED}"))
    try:
        config = load_config(path)
    except BnnError as error:
        assert re.search(r"config.yaml, line \d+: ", str(error))
    else:
        assert len(config.placements) == len(config.network.layers)
