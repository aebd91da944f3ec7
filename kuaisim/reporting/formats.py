"""A report as JSON rows, Markdown and CSV. Each format escapes the names that a user chose."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kuaisim.envs.registry import TASKS
from kuaisim.reporting.aggregate import aggregates
from kuaisim.reporting.boards import Report
from kuaisim.reporting.leaderboards import parts
from kuaisim.reporting.tables import Table

_NAMES = ("board", "task", "preset", "label", "algorithm")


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


def aggregate_rows(report: Report) -> list[dict[str, Any]]:
    return [asdict(row) for table in aggregates(report.boards) for row in table]


def flat_rows(report: Report) -> list[dict[str, Any]]:
    """Make a flat dict for each row, with every metric and its interval as numbers."""
    return [
        {key: row[key] for key in (*_NAMES, "seeds", "rank", "gap_closed", "real")}
        | flat_estimates({"vs_leader": row["vs_leader"], **row["metrics"]})
        | {"offline": row["offline"]}
        | (_flat_comparison(row) if report.options.baseline is not None else {})
        for row in rows(report)
    ]


def _flat_comparison(row: Mapping[str, Any]) -> dict[str, Any]:
    estimate = flat_estimates({"vs_baseline": row["vs_baseline"]})
    return {"baseline": row["baseline"], **estimate} | {it: row[it] for it in ("p_value", "p_holm")}


def flat_estimates(estimates: Mapping[str, Any]) -> dict[str, float | None]:
    return {
        name + suffix: estimate and estimate[end]
        for name, estimate in estimates.items()
        for end, suffix in (("mean", ""), ("low", "_low"), ("high", "_high"))
    }


def as_csv(report: Report) -> str:
    lines = [
        line | {key: _csv_text(line[key]) for key in (*_NAMES, "baseline") if line.get(key)}
        for line in flat_rows(report)
    ]
    stream, columns = io.StringIO(), dict.fromkeys(key for line in lines for key in line)
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return stream.getvalue()


def _backslashed(match: re.Match[str]) -> str:
    return "".join(f"\\{character}" for character in match[0])


def _csv_text(text: str) -> str:
    """A spreadsheet would run a value that starts like a formula."""
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
