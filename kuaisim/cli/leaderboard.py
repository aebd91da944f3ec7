"""What `run` prints."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kuaisim.cli.output import interval, number, table

if TYPE_CHECKING:
    from kuaisim.platform.experiment import Experiment
    from kuaisim.platform.leaderboard import Row
    from kuaisim.platform.run import Report

_VARIETY = {"request/coverage": ".0f", "request/ild": ".3f"}
_COLUMNS = {
    "listwise": {"request/avg_l_reward": ".3f", "request/max_l_reward": ".2f", **_VARIETY},
    "session": {"session/total_reward": ".2f", "session/depth": ".2f", **_VARIETY},
    "retention": {
        "retention/return_day": ".3f",
        "retention/user_retention": ".3f",
        "retention/churn": ".4f",
    },
}
"""Each task's metrics and their formats. The first is its headline."""


def leaderboard(report: "Report", experiment: "Experiment") -> Iterator[RenderableType]:
    rows = [_cells(row, report.task) for row in report.leaderboard]
    labelled = zip(report.leaderboard, rows, strict=True)
    yield table([report.name, *rows[0]], ([row.label, *of.values()] for row, of in labelled))
    yield "95% intervals: over seeds for a learner with several, and otherwise over users."
    if "gap closed" in rows[0]:
        yield "Gap closed runs from random (0%) to myopic_oracle (100%)."
    if report.task == "retention":
        yield "A lower return day is better."
    yield ""
    if reused := sum(run.reused for run in report.runs):
        yield f"{reused} of {len(report.runs)} runs were already finished."
    yield from (
        f"Policy of {run.label} seed {run.seed}: {run.policy}"
        for run in report.runs
        if run.policy != run.algorithm
    )
    command = ["kuaisim", "ui", report.name]
    if experiment.tracking:
        command += ["--tracking", experiment.tracking]
    elif experiment.storage != "runs":
        command += ["--storage", experiment.storage]
    yield f"See the curves with: {shlex.join(command)}"


def _cells(row: "Row", task: str) -> dict[str, str]:
    """By heading."""
    (headline, form), *others = _COLUMNS[task].items()
    cells = {_heading(headline): interval(row.metrics[headline], form)}
    for name, lift in row.lift.items():
        cells[f"vs {name}"] = interval(lift[headline], f"+{form}")
    if row.gap_closed is not None:
        cells["gap closed"] = number(row.gap_closed, ".0%")
    for name, form in others:
        if name in row.metrics:  # A slate of one has no diversity.
            cells[_heading(name)] = number(row.metrics[name]["mean"], form)
    return cells


def _heading(metric: str) -> str:
    return metric.split("/")[1].replace("l_reward", "L-reward").replace("_", " ")
