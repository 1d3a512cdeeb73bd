"""The manual's examples work, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from bnn import load_model
from bnn.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("models/*/*.md")])


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)[1]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file, and its anchor if it has one."""
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_the_example_config_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(example("docs/reference/configs.md", "yaml"))
    placements = load_config(tmp_path / "mine.yaml").placements
    assert [each.device for each in placements[:3]] == ["gpu:0", "gpu:0", "cpu"]


@pytest.mark.parametrize(("page", "scores"), [("model-format.md", 10), ("transformers.md", 2)])
def test_the_example_models_load(tmp_path, page, scores):
    (tmp_path / "model.yaml").write_text(example(f"docs/reference/{page}", "yaml"))
    assert load_model(tmp_path, random_weights=True).score_count == scores


def test_the_example_of_arrays_saves_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("docs/reference/model-format.md", "python"), {})
    assert load_model("from_arrays").classes == ("cat", "dog")


@pytest.mark.parametrize("page", ["bit-errors.md", "deploying.md", "reference/python.md"])
def test_the_first_python_example_runs(monkeypatch, no_gpu, page):
    monkeypatch.chdir(ROOT)
    exec(example(f"docs/{page}", "python"), {})


def test_the_readme_shows_what_classify_prints(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    line, shown = example("README.md", "console").split("\n", 1)
    assert command(line.removeprefix("$ bnn ")).out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_links_to_every_page():
    assert set(ROOT.resolve().glob("docs/**/*.md")) <= dict(links(ROOT / "README.md")).keys()
