"""The manual's examples of configs and models work, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from bnn import load_model
from bnn.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def test_the_example_config_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(example("configs.md", "yaml"))
    placements = load_config(tmp_path / "mine.yaml").placements
    assert [each.device for each in placements[:3]] == ["gpu:0", "gpu:0", "cpu"]


def test_the_example_models_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.yaml").write_text(example("model-format.md", "yaml"))
    assert load_model(".", random_weights=True).score_count == 10
    exec(example("model-format.md", "python"), {})
    assert load_model("from_arrays").score_count == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
