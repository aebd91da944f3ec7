"""Writes a report to a file. Every format escapes the names that a user chose."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location
from kuaisim.envs.registry import TASKS
from kuaisim.reporting.aggregate import aggregates
from kuaisim.reporting.boards import Report
from kuaisim.reporting.leaderboards import parts
from kuaisim.reporting.report_page import html
from kuaisim.reporting.tables import Table

_NAMES = ("board", "task", "preset", "label", "algorithm")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # LaTeX would read these as options of the line break before them.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def rows(report: Report) -> list[dict[str, Any]]:
    """Make the rows of `--json`. Each repeats the result of its task's tier at the top level."""
    return [
        {"board": board.name, "task": board.task, "preset": board.preset}
        | asdict(row)
        | asdict(row.tiers[TASKS[board.task].tier])
        | {"conditions": board.conditions, "current": row.label not in board.earlier}
        for board in report.boards
        for row in board.rows
    ]


def markdown(report: Report) -> str:
    def text(value: str) -> str:
        # An underscore inside a word is not markup.
        return re.sub(r"[][\\`*<>|&~$]|\b_+|_+\b", _backslashed, " ".join(value.split()))

    def table(part: Table) -> str:
        lines = [[text(value) for value in row] for row in (part.headers, *part.rows)]
        lines.insert(1, ["---", *["--:"] * (len(part.headers) - 1)])
        caption = f"**{text(part.caption)}**\n"
        return "\n".join([caption, *(f"| {' | '.join(it)} |" for it in lines)])

    written = (table(it) if isinstance(it, Table) else text(it) for it in parts(report))
    return "\n\n".join(written) + "\n"


def latex(report: Report) -> str:
    def text(value: str) -> str:
        return " ".join(value.split()).translate(_LATEX)

    def table(part: Table) -> str:
        head, *body = (" & ".join(map(text, row)) + r" \\" for row in (part.headers, *part.rows))
        columns = "l" + "r" * (len(part.headers) - 1)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{text(part.caption)}}}"]
        inside = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
        return "\n".join([*opening, *inside, r"\bottomrule", r"\end{tabular}", r"\end{table}"])

    written = (
        table(it) if isinstance(it, Table) else f"% {' '.join(it.split())}" for it in parts(report)
    )
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *written]) + "\n"


def aggregate_rows(report: Report) -> list[dict[str, Any]]:
    return [asdict(row) for table in aggregates(report.boards) for row in table]


def flat_rows(report: Report) -> list[dict[str, Any]]:
    """Make a flat dict for each row, with every metric and its interval as numbers."""
    return [
        {key: row[key] for key in (*_NAMES, "seeds", "rank", "gap_closed", "real")}
        | flat_estimates({"vs_leader": row["vs_leader"], **row["metrics"]})
        | {"offline": row["offline"]}
        for row in rows(report)
    ]


def flat_estimates(estimates: Mapping[str, Any]) -> dict[str, float | None]:
    return {
        name + suffix: estimate and estimate[end]
        for name, estimate in estimates.items()
        for end, suffix in (("mean", ""), ("low", "_low"), ("high", "_high"))
    }


def as_csv(report: Report) -> str:
    lines = [it | {key: _csv_text(it[key]) for key in _NAMES} for it in flat_rows(report)]
    stream, columns = io.StringIO(), dict.fromkeys(key for line in lines for key in line)
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return stream.getvalue()


Writer = Callable[[Report], str]
BY_NAME: dict[str, Writer] = {"markdown": markdown, "latex": latex, "csv": as_csv}
_BY_SUFFIX: dict[str, Writer] = {".html": html, ".md": markdown, ".tex": latex, ".csv": as_csv}


def output_file(path: str) -> tuple[Location, Writer]:
    file = Location.of(path)
    file.check_persistent("Give --out an absolute path or a URI.")
    if (suffix := Path(file.path).suffix.lower()) not in _BY_SUFFIX:
        raise InputError(f"{path} names no format. End it with one of {', '.join(_BY_SUFFIX)}.")
    return file, _BY_SUFFIX[suffix]


def _backslashed(match: re.Match[str]) -> str:
    return "".join(f"\\{character}" for character in match[0])


def _csv_text(text: str) -> str:
    """A spreadsheet would run a value that starts like a formula."""
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
