"""A tutorial's page as a notebook, in which a block of shell commands becomes `!` lines."""

import json
import re

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)


def notebook(page: str) -> str:
    cells, end = [], 0
    for block in _BLOCK.finditer(page):
        cells.append(_text(page[end : block.start()]))
        language, code, end = block[1], block[2].rstrip(), block.end()
        if language in ("python", "sh"):  # Any other block is output, which running gives.
            code = re.sub(r"(?m)^(?! )", "!", code) if language == "sh" else code
            cells.append(
                {"cell_type": "code", "source": code, "execution_count": None, "outputs": []}
            )
    kept = [it | {"metadata": {}} for it in (*cells, _text(page[end:])) if it["source"]]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    document = {
        "cells": kept,
        "metadata": {"kernelspec": kernel},
        "nbformat": 4,
        "nbformat_minor": 4,
    }
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def _text(markdown: str) -> dict[str, object]:
    """Show the figure that the notebook itself writes."""
    return {
        "cell_type": "markdown",
        "source": markdown.strip().replace("(paper.png)", "(curves.png)"),
    }
