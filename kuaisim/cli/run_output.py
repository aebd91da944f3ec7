"""What `run` and `sweep` print."""

import os
import shlex
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from kuaisim.reporting.tables import (
    ADDED_FORMAT,
    DIVERSITY,
    FORMATS,
    INTERVALS,
    Table,
    heading,
    interval,
    is_added,
    number,
    row_name,
    scenario_note,
)

if TYPE_CHECKING:
    from kuaisim.platform.config.experiment import Experiment
    from kuaisim.platform.config.run_config import RunConfig
    from kuaisim.platform.execution.dry_run import DryRun
    from kuaisim.platform.execution.run import ExperimentResult, Row
    from kuaisim.platform.sweeps.sweep import SweepResult
    from kuaisim.platform.tracking.server import Addresses

_COLUMNS = {
    "listwise": ("request/avg_l_reward", "request/max_l_reward", *DIVERSITY),
    "session": ("session/total_reward", "session/depth", *DIVERSITY),
    "retention": ("retention/return_day", "retention/user_retention", "retention/churn"),
}
"""The metrics shown for each task. The first is its primary metric."""


def leaderboard(result: "ExperimentResult", experiment: "Experiment") -> Iterator[Table | str]:
    from kuaisim.evaluation.leaderboard import row_notes
    from kuaisim.platform.config.search_spaces import describe

    if not result.leaderboard:
        return
    for grid_point, group in groupby(result.leaderboard, key=lambda row: row.env_cell):
        standings = list(group)
        rows = [
            (row_name(row.label, row.offline), _by_heading(row, result.task)) for row in standings
        ]
        title = " ".join([result.name, *describe(grid_point)])
        title += " (paper preset)" * (result.preset == "paper")
        yield Table([title, *rows[0][1]], [[label, *it.values()] for label, it in rows])
        yield from row_notes(standings)
    yield INTERVALS
    if result.leaderboard[0].gap_closed is not None:
        plans = any(row.algorithm == "planner" for row in result.leaderboard)
        ceiling = "planner" if plans else "myopic_oracle"
        yield f"Gap closed runs from random (0%) to {ceiling} (100%)."
    if result.scenarios:
        yield scenario_note(result.scenarios)
    if result.task == "retention":
        yield "A lower return day is better."
    yield ""
    if reused := sum(run.reused for run in result.runs):
        other = sum(run.other_code for run in result.runs)
        caveat = f" {other} came from other code than this kuaisim's." * bool(other)
        yield f"{reused} of {len(result.runs)} runs were already finished.{caveat}"
    yield from (
        f"Policy of {run.label} seed {run.seed}: {run.policy}"
        for run in result.runs
        if run.policy != run.algorithm
    )
    yield f"\nServe MLflow with: {ui_command(experiment)}"
    if result.addresses:
        yield from address_lines(result.addresses)


def planned_trials(dry_run: "DryRun") -> Iterator[Table | str]:
    trials = dry_run.trials
    rows = [[it.label, str(it.seed), it.trial or "", "finished" * it.finished] for it in trials]
    yield Table([dry_run.name, "seed", "trial", ""], rows)
    yield from dry_run.notes
    yield f"{sum(it.finished for it in trials)} of {len(trials)} trials are finished."
    yield "Nothing was started, so MLflow and the cluster's size have not been checked."


def address_lines(addresses: "Addresses") -> Iterator[str]:
    yield f"The curves: {addresses.curves}"
    if addresses.side_by_side:
        yield f"Side by side: {addresses.side_by_side}"
    yield "MLflow's bands span the lowest to the highest seed. They are not the report's intervals."


def ui_command(run_config: "RunConfig") -> str:
    from kuaisim.core.credentials import without_credentials
    from kuaisim.platform.tracking.tracker import is_server

    command = ["kuaisim", "ui", run_config.name]
    # Whoever reads a job's log has another shell, without this variable.
    inherited = without_credentials(os.environ.get("MLFLOW_TRACKING_URI", ""))
    if tracking := run_config.tracking or (is_server(inherited) and inherited):
        command += ["--tracking", tracking]
    elif run_config.storage != "runs":
        command += ["--storage", run_config.storage]
    return shlex.join(command)


def search_results(result: "SweepResult") -> Iterator[Table | str]:
    from kuaisim.platform.config.search_spaces import describe

    primary_metric = _COLUMNS[result.task][0]
    for label in dict.fromkeys(trial.label for trial in result.trials):
        trials = [trial for trial in result.trials if trial.label == label]
        rows = [
            [
                f"{it.number}{' (best)' if it == result.best.get(label) else ''}",
                *(text.partition("=")[2] for text in describe(it.values)),
                it.state,
                f"{it.user_steps:,}",
                number(it.score, ".3f"),
            ]
            for it in trials
        ]
        yield Table([label, *trials[0].values, "", "user-steps", heading(primary_metric)], rows)
    if result.experiment_file:
        yield f"The best settings are in {result.experiment_file}. On fresh seeds and users:"


def _by_heading(row: "Row", task: str) -> dict[str, str]:
    primary_metric, *others = _COLUMNS[task]
    spec = FORMATS[primary_metric]
    texts = {heading(primary_metric): interval(row.metrics[primary_metric], spec)}
    for name, lift in row.lift.items():
        texts[f"vs {name}"] = interval(lift[primary_metric], f"+{spec}")
    if row.gap_closed is not None:
        texts["gap closed"] = number(row.gap_closed, ".0%")
    for name in others:
        if name in row.metrics:  # A slate of one has no diversity.
            texts[heading(name)] = number(row.metrics[name]["mean"], FORMATS[name])
    added = (name for name in row.metrics if is_added(name))
    return texts | {name: number(row.metrics[name]["mean"], ADDED_FORMAT) for name in added}
