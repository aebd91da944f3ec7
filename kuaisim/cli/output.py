"""The options that commands share, and printing. Only results go to standard output."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from kuaisim.reporting.tables import Table

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
StorageOption = Annotated[str, typer.Option(help="The folder that holds the results.")]
Tracking = Annotated[str | None, typer.Option(help="The MLflow URI, if the experiment set one.")]
Rerun = Annotated[bool, typer.Option("--rerun", help="Redo finished work too.")]
Out = Annotated[
    list[str] | None,
    typer.Option(
        help="A file to write: a figure (.pdf, .svg, .png), tables (.tex, .md, .csv) or a page "
        "(.html). You can repeat this option."
    ),
]
Rename = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LABEL=NAME",
        help="Show a row under another name, as in 'ppo=Our PPO'. You can repeat this option.",
    ),
]
LatexLabel = Annotated[
    str | None, typer.Option(help="The label of the first LaTeX table, such as tab:main.")
]

# Markup is off, so that a user's `[label]` or `:name:` is shown as typed.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


def quiet_stdout() -> redirect_stdout[Any]:
    """Send what libraries print to standard error, so that it cannot corrupt the results."""
    return redirect_stdout(sys.stderr)


def show(document: Mapping[str, Any], as_json: bool, parts: Iterable[Table | str]) -> None:
    """Print a result: `document` with `--json`, and otherwise the tables and lines in `parts`."""
    if as_json:
        print(json.dumps(document, indent=2, allow_nan=False))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    for part in parts:
        if isinstance(part, Table):
            if part.caption:
                console.print(part.caption)
            console.print(_rich_table(part))
        else:
            console.print(part, soft_wrap=True)


def _rich_table(table: Table) -> RichTable:
    result = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(table.headers):
        result.add_column(header, justify="left" if index == 0 else "right", overflow="fold")
    for row in table.rows:
        result.add_row(*row)
    return result
