"""Results go to standard output and all else to standard error."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from kuaisim.reporting import tables

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

StorageOption = Annotated[str, typer.Option(help="The folder that holds the results.")]
Tracking = Annotated[str | None, typer.Option(help="The MLflow URI, if the experiment set one.")]
Rerun = Annotated[bool, typer.Option("--rerun", help="Redo finished work too.")]

# Markup is off, so that a user's `[label]` or `:name:` is shown as typed.
notes = Console(stderr=True, markup=False, emoji=False, highlight=False)


def quiet_stdout() -> redirect_stdout[Any]:
    """For libraries that print."""
    return redirect_stdout(sys.stderr)


def show(
    document: Mapping[str, Any], as_json: bool, parts: Iterable[RenderableType | tables.Table]
) -> None:
    if as_json:
        print(json.dumps(document, indent=2, allow_nan=False))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    for part in parts:
        if isinstance(part, tables.Table):
            console.print(*[part.caption] * bool(part.caption), table(part.headers, part.rows))
        else:
            console.print(part, soft_wrap=isinstance(part, str))


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """The first column is names, and the others are figures."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for place, header in enumerate(headers):
        result.add_column(header, justify="right" if place else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result
