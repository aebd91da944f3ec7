"""What `run` and `sweep` print."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from kuaisim.reporting.tables import INTERVALS, Table, gap_note, heading, number, scenario_note

if TYPE_CHECKING:
    from kuaisim.platform.config.experiment import Experiment
    from kuaisim.platform.config.run_config import RunConfig
    from kuaisim.platform.execution.dry_run import DryRun
    from kuaisim.platform.execution.run import ExperimentResult
    from kuaisim.platform.sweeps.sweep import SweepResult
    from kuaisim.platform.tracking.server import Addresses

_TRAINED = {"local": "Trained in this process, without Ray.", "ray": "Trained on Ray."}


def leaderboard(result: "ExperimentResult", experiment: "Experiment") -> Iterator[Table | str]:
    from kuaisim.evaluation.leaderboard import row_notes
    from kuaisim.platform.config.search_spaces import describe
    from kuaisim.reporting.aggregate import ends_of
    from kuaisim.reporting.columns import tier_table

    if not result.leaderboard:
        return
    for env_point, group in groupby(result.leaderboard, key=lambda row: row.env_point):
        rows = list(group)
        title = " ".join([result.name, *describe(env_point)])
        if result.preset == "paper":
            title += " (paper preset)"
        table = tier_table(rows, rows[0].own_tier)
        yield replace(table, headers=[title, *table.headers[1:]])
        yield from row_notes(rows)
    if result.mismatches:
        yield " ".join(
            ["These results are not comparable with the benchmark's.", *result.mismatches]
        )
    if result.scored_in:
        yield f"Every policy was scored in {result.scored_in}, and none trained there."
    yield INTERVALS
    ends = ends_of(result.leaderboard)
    if ends:
        yield gap_note(ends)
    if result.scenarios:
        yield scenario_note(result.scenarios)
    if result.task == "retention":
        yield "A lower return day is better."
    yield ""
    if result.backend:
        yield _TRAINED[result.backend]
    reused = sum(run.reused for run in result.runs)
    if reused:
        line = f"{reused} of {len(result.runs)} runs were already finished."
        from_other_code = sum(run.other_code for run in result.runs)
        if from_other_code:
            line += f" {from_other_code} came from other code than this kuaisim's."
        yield line
    for run in result.runs:
        if run.policy != run.algorithm:
            yield f"Policy of {run.label} seed {run.seed}: {run.policy}"
    yield f"\nServe MLflow with: {ui_command(experiment)}"
    if result.addresses:
        yield from address_lines(result.addresses)


def planned_trials(dry_run: "DryRun") -> Iterator[Table | str]:
    trials = dry_run.trials
    rows = [
        [trial.label, str(trial.seed), trial.trial or "", "finished" if trial.finished else ""]
        for trial in trials
    ]
    yield Table([dry_run.name, "seed", "trial", ""], rows)
    yield from dry_run.notes
    yield f"{sum(trial.finished for trial in trials)} of {len(trials)} trials are finished."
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
    # The command spells this out, since whoever reads a job's log may not have the variable.
    inherited = without_credentials(os.environ.get("MLFLOW_TRACKING_URI", ""))
    if run_config.tracking:
        command += ["--tracking", run_config.tracking]
    elif is_server(inherited):
        command += ["--tracking", inherited]
    elif run_config.storage != "runs":
        command += ["--storage", run_config.storage]
    return shlex.join(command)


def search_results(result: "SweepResult") -> Iterator[Table | str]:
    from kuaisim.envs.registry import task_named
    from kuaisim.platform.config.search_spaces import describe

    primary_metric = task_named(result.task).primary_metric
    for label in dict.fromkeys(trial.label for trial in result.trials):
        trials = [trial for trial in result.trials if trial.label == label]
        rows = [
            [
                f"{trial.number}{' (best)' if trial == result.best.get(label) else ''}",
                *(text.partition("=")[2] for text in describe(trial.values)),
                trial.state,
                f"{trial.user_steps:,}",
                number(trial.score, ".3f"),
            ]
            for trial in trials
        ]
        yield Table([label, *trials[0].values, "", "user-steps", heading(primary_metric)], rows)
    if result.experiment_file:
        yield f"The best settings are in {result.experiment_file}. On fresh seeds and users:"
