"""The docs' Python runs, their experiment files load, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from kuaisim.platform.config.loader import load_experiment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return {page.name: found for page in PAGES if (found := pattern.findall(page.read_text()))}


@pytest.mark.parametrize("page", blocks("python"))
def test_the_python_runs_and_prints(page, simulator, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulator.save("sims/kuairand")
    exec("\n".join(blocks("python")[page]), {})
    assert "'mean': " in capsys.readouterr().out


@pytest.mark.parametrize("page", blocks("yaml"))
def test_the_first_experiment_file_loads(page, tmp_path):
    (tmp_path / "e.yaml").write_text(blocks("yaml")[page][0])
    assert "ddpg" in load_experiment(tmp_path / "e.yaml").algorithms


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_source_file_that_a_page_names_is_there(page):
    for path in re.findall(r"`(\w+(?:/\w+)+\.py)`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "kuaisim" / path).exists(), path
