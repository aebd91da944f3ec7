"""Writes the reference pages and the first tutorial's notebook: `python docs/generate.py`.

The pages are committed as plain Markdown, so that they can be read without building the site.
That rules out mkdocstrings, which also leaves out inherited options.
"""

import re
from pathlib import Path

import jupytext
from generator import benchmark, commands, keys, python_api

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
    "published-rows.md": benchmark.page,
}


def text_of(name: str) -> str:
    title, *blocks = filter(None, PAGES[name]())
    return "\n\n".join([title, NOTICE, *blocks]) + "\n"


def notebook_text() -> str:
    page = NOTEBOOK.with_suffix(".md").read_text(encoding="utf-8")
    # Running the notebook gives its own output and its own figure, so the page's are left out.
    page = re.sub(r"^```text\n.*?^```\n\n?", "", page, flags=re.DOTALL | re.MULTILINE)
    notebook = jupytext.reads(page.replace("(paper.png)", "(curves.png)"), fmt="md")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook.metadata = {"kernelspec": kernel}
    for number, cell in enumerate(notebook.cells):
        cell.id = str(number)  # A random id would change the file each time.
    return jupytext.writes(notebook, fmt="ipynb") + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (FOLDER / name).write_text(text_of(name), encoding="utf-8", newline="\n")
        print(f"Wrote {FOLDER / name}")
    NOTEBOOK.write_text(notebook_text(), encoding="utf-8", newline="\n")
