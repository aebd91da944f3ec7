"""The docs' code runs, their experiment files load, and their links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest
import yaml

import kuaisim
from kuaisim.platform.config.experiment import load_experiment

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\n")
TESTED_ELSEWHERE = ("python.md", "extend.md", "paper.md", "ab-test.md")
PAGES_TO_RUN = [
    page
    for page in PAGES
    if page.name not in TESTED_ELSEWHERE and re.search("^```(python|yaml)", page.read_text(), re.M)
]


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Yield each block's language and text. One that begins with a file's name is also saved."""
    for language, text in BLOCK.findall(page.read_text()):
        named = FILE_NAME.match(text)
        if named:
            Path(named[1]).write_text(text)
        yield language, text, named and named[1]


@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=name)
def test_the_python_runs_and_the_experiments_load(page, simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    simulator.save("sims/kuairand")
    shutil.copytree(ROOT / "experiments", "experiments")
    for language, text, file in blocks(page):
        if language == "python" and file:
            monkeypatch.delitem(sys.modules, Path(file).stem, raising=False)
            __import__(Path(file).stem)
        elif language == "python":
            exec(compile(text, name(page), "exec"), vars(module))
        elif language == "yaml":
            document = yaml.safe_load(text)
            if file and "task" in document:
                assert load_experiment(file).algorithms
    if page.name == "generative.md":  # Its loop learns, and writes only valid ids.
        assert min(module.means[-10:]) > max(module.means[:3]) + 0.1
        assert None not in module.ids.parse(module.codes)


def test_the_guides_sweep_is_six_trials_of_a_file_that_init_writes(cli, log_folder, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "reward_ranker", raising=False)
    page = ROOT / "docs/how-to/own-algorithm.md"
    list(blocks(page))
    cli("init")
    file, *overrides = shlex.split(re.search("kuaisim sweep (.*?)```", page.read_text(), re.S)[1])
    code, out, error = cli(
        "run", file, *overrides, f"data={log_folder}", "fit=null", "--dry-run", "--json"
    )
    assert code == 0, error
    trials = json.loads(out)["trials"]
    assert sum(trial["label"].startswith("mine") for trial in trials) == 6


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])


@pytest.mark.integration
@pytest.mark.every_commit
def test_the_first_tutorials_notebook_runs(empty_folder):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/tutorials/paper.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=3600).execute()
    printed = "".join(
        output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", [])
    )
    assert float(re.search(r"bandit +3 +(0\.\d+)", printed)[1]) > 0.75
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")
    assert re.search(r"bandit & \\textbf", Path("table.tex").read_text())


@pytest.mark.integration
@pytest.mark.every_commit
def test_the_second_tutorial_reaches_its_verdicts(empty_folder):
    printed = "".join(
        subprocess.run(text, shell=True, check=True, capture_output=True, text=True).stdout
        for language, text, _ in blocks(ROOT / "docs/tutorials/ab-test.md")
        if language == "sh"
    )
    assert re.findall(r"Verdict on B: (\w+)", printed) == ["better", "better"]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    text = BLOCK.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_each_file_that_a_page_names_is_there(page):
    for path in re.findall(r"`(\w+(?:/[\w-]+)+\.(?:py|md))`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "kuaisim" / path).exists(), path


def test_each_page_that_the_code_names_is_there():
    folders = ("kuaisim", "cluster", "examples", "experiments", "benchmarks")
    files = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    texts = (file.read_text() for file in files if file.suffix not in (".pyc", ".so"))
    named = {path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_citation_is_of_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == kuaisim.__version__
