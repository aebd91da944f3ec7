"""Each release's tutorials run unedited. tests/test_docs.py checks the results of today's."""

import os
import subprocess
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.test_docs import blocks

pytestmark = pytest.mark.integration
ARCHIVES = sorted(Path(__file__).parent.glob("*-tutorials.tar.gz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def tutorials(request, tmp_path, monkeypatch):
    """The folder of a release's tutorials. The test runs outside it, with `kuaisim` on the PATH."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    return tmp_path / "docs/tutorials"


def test_the_notebook_makes_its_figure_and_its_table(tutorials):
    import nbclient
    import nbformat

    nbclient.NotebookClient(nbformat.read(tutorials / "paper.ipynb", 4), timeout=3600).execute()
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")
    assert "bandit & " in Path("table.tex").read_text()


def test_the_commands_reach_their_two_verdicts(tutorials):
    printed = ""
    for language, text, _ in blocks(tutorials / "ab-test.md"):
        if language == "sh":
            result = subprocess.run(text, shell=True, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            printed += result.stdout
    assert printed.count("Verdict on B: ") == 2
