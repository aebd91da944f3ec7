"""Writes the reference pages, and the notebook. Run it as `python docs/generate.py`."""

from pathlib import Path

from generator import commands, keys, python_api
from generator.notebook import notebook

FOLDER = Path(__file__).parent / "reference"
NOTEBOOK = Path(__file__).parent / "tutorials" / "paper.ipynb"
NOTICE = "<!-- docs/generate.py writes this page. Edit the docstrings, and run it again. -->"
PAGES = {
    "python.md": python_api.python_page,
    "extend.md": python_api.extend_page,
    "commands.md": commands.page,
    "experiment-keys.md": keys.experiment_page,
    "description-keys.md": keys.description_page,
    "algorithms.md": keys.algorithms_page,
    "scenarios.md": keys.scenarios_page,
}


def text_of(name: str) -> str:
    title, *blocks = filter(None, PAGES[name]())
    return "\n\n".join([title, NOTICE, *blocks]) + "\n"


def notebook_text() -> str:
    return notebook(NOTEBOOK.with_suffix(".md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    for name in PAGES:
        (FOLDER / name).write_text(text_of(name), encoding="utf-8", newline="\n")
        print(f"Wrote {FOLDER / name}")
    NOTEBOOK.write_text(notebook_text(), encoding="utf-8", newline="\n")
