"""What `run` and `sweep` print."""

import os
import shlex
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kuaisim.cli.output import table
from kuaisim.reporting.tables import FORMS, VARIETY, heading, interval, number

if TYPE_CHECKING:
    from kuaisim.evaluation.leaderboard import Row
    from kuaisim.platform.config.experiment import Experiment
    from kuaisim.platform.config.run_config import RunConfig
    from kuaisim.platform.execution.dry_run import DryRun
    from kuaisim.platform.execution.run import ExperimentResult
    from kuaisim.platform.sweeps.sweep import SweepResult
    from kuaisim.platform.tracking.server import Addresses

_COLUMNS = {
    "listwise": ("request/avg_l_reward", "request/max_l_reward", *VARIETY),
    "session": ("session/total_reward", "session/depth", *VARIETY),
    "retention": ("retention/return_day", "retention/user_retention", "retention/churn"),
}
"""Each task's metrics. The first is its headline."""


def leaderboard(report: "ExperimentResult", experiment: "Experiment") -> Iterator[RenderableType]:
    from kuaisim.platform.config.search_spaces import describe

    if not report.leaderboard:
        return
    for cell, group in groupby(report.leaderboard, key=lambda row: row.env_cell):
        rows = [(row.label, _cells(row, report.task)) for row in group]
        title = " ".join([report.name, *describe(cell)])
        title += " (paper preset)" * (report.preset == "paper")
        yield table([title, *rows[0][1]], ([label, *of.values()] for label, of in rows))
    yield "95% intervals: over seeds for a learner with several, and otherwise over users."
    if report.leaderboard[0].gap_closed is not None:
        yield "Gap closed runs from random (0%) to myopic_oracle (100%)."
    if report.task == "retention":
        yield "A lower return day is better."
    yield ""
    if reused := sum(run.reused for run in report.runs):
        other = sum(run.other_code for run in report.runs)
        caveat = f" {other} came from other code than this kuaisim's." * bool(other)
        yield f"{reused} of {len(report.runs)} runs were already finished.{caveat}"
    yield from (
        f"Policy of {run.label} seed {run.seed}: {run.policy}"
        for run in report.runs
        if run.policy != run.algorithm
    )
    yield f"\nServe MLflow with: {ui_command(experiment)}"
    if report.addresses:
        yield from address_lines(report.addresses)


def planned_trials(dry_run: "DryRun") -> Iterator[RenderableType]:
    trials = dry_run.trials
    rows = ([it.label, str(it.seed), it.trial or "", "finished" * it.finished] for it in trials)
    yield table([dry_run.name, "seed", "trial", ""], rows)
    yield from dry_run.notes
    yield f"{sum(it.finished for it in trials)} of {len(trials)} trials are finished."
    yield "Nothing was started, so MLflow and the cluster's size have not been checked."


def address_lines(addresses: "Addresses") -> Iterator[str]:
    yield f"The curves: {addresses.curves}"
    if addresses.side_by_side:
        yield f"Side by side: {addresses.side_by_side}"


def ui_command(run_config: "RunConfig") -> str:
    from kuaisim.platform.tracking.tracker import is_server

    command = ["kuaisim", "ui", run_config.name]
    inherited = os.environ.get("MLFLOW_TRACKING_URI", "")  # A job's reader has another shell.
    if tracking := run_config.tracking or (is_server(inherited) and inherited):
        command += ["--tracking", tracking]
    elif run_config.storage != "runs":
        command += ["--storage", run_config.storage]
    return shlex.join(command)


def search_results(report: "SweepResult") -> Iterator[RenderableType]:
    from kuaisim.platform.config.search_spaces import describe

    primary_metric = _COLUMNS[report.task][0]
    for label in dict.fromkeys(trial.label for trial in report.trials):
        trials = [trial for trial in report.trials if trial.label == label]
        rows = (
            [
                f"{it.number}{' (best)' if it == report.best.get(label) else ''}",
                *(text.partition("=")[2] for text in describe(it.values)),
                it.state,
                f"{it.user_steps:,}",
                number(it.score, ".3f"),
            ]
            for it in trials
        )
        yield table([label, *trials[0].values, "", "user-steps", heading(primary_metric)], rows)
    if report.experiment_file:
        yield f"The best settings are in {report.experiment_file}. On fresh seeds and users:"


def _cells(row: "Row", task: str) -> dict[str, str]:
    """By heading."""
    primary_metric, *others = _COLUMNS[task]
    form = FORMS[primary_metric]
    cells = {heading(primary_metric): interval(row.metrics[primary_metric], form)}
    for name, lift in row.lift.items():
        cells[f"vs {name}"] = interval(lift[primary_metric], f"+{form}")
    if row.gap_closed is not None:
        cells["gap closed"] = number(row.gap_closed, ".0%")
    for name in others:
        if name in row.metrics:  # A slate of one has no diversity.
            cells[heading(name)] = number(row.metrics[name]["mean"], FORMS[name])
    return cells
