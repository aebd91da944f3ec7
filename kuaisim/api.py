"""`kuaisim.run`, `sweep` and `report`: the commands of those names, for scripts and notebooks."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from warnings import warn

import pandas as pd

from kuaisim.cli.progress import TrialProgress
from kuaisim.core.errors import ResultWarning
from kuaisim.core.paths import PathLike
from kuaisim.core.plugins.loading import as_data
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.leaderboard import row_notes
from kuaisim.platform.config.experiment import Experiment, changed_experiment
from kuaisim.platform.execution.run import ExperimentResult, run_experiment
from kuaisim.platform.execution.simulator_cache import copy_for_workers
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.sweeps.sweep import run_sweep
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from kuaisim.policies.resolve import name_for
from kuaisim.reporting import formats
from kuaisim.reporting.grouping import read_report
from kuaisim.reporting.options import Band, ReportOptions
from kuaisim.reporting.outputs import Content, check_names, outputs
from kuaisim.simulator.simulator import Simulator

Source = PathLike | Mapping[str, Any] | None


class TrialError(RuntimeError):
    """Some trials failed. Those that finished are stored, and the same call does the rest."""


@dataclass(frozen=True, repr=False)
class Results:
    """What an experiment found. It prints as its leaderboard."""

    leaderboard: pd.DataFrame
    """A row for each label, best first: `label`, `algorithm`, `seeds`, any `env.` setting that has
    a grid, `gap_closed`, each metric, the primary metric's difference from each baseline as
    `vs_<baseline>`, and `offline`. Each has `_low` and `_high` for its 95% interval."""
    runs: pd.DataFrame
    """A row for each run: `label`, `algorithm`, `seed`, each metric's mean, `policy`, `trial`,
    `run_id` and `seconds`."""
    backend: str | None
    """Where it trained: `local` for this process, `ray`, or None if nothing had to train."""

    def __repr__(self) -> str:
        return self._summary().to_string()

    def _repr_html_(self) -> str:
        return self._summary().to_html()

    def _summary(self) -> pd.DataFrame:
        means = self.leaderboard.filter(regex="(?<!_low)(?<!_high)$")
        hidden = ["algorithm"] if means["offline"].any() else ["algorithm", "offline"]
        return means.drop(columns=[*hidden, *means.filter(like="/").columns[1:]])


@dataclass(frozen=True, repr=False)
class SweepResults(Results):
    """What a sweep found. The leaderboard and the runs are those of the winners, on fresh seeds."""

    trials: pd.DataFrame
    """A row for each trial of the search: `label`, `number`, the searched settings, `state`,
    `user_steps`, `score`, `error` and `best`."""
    experiment_file: str | None
    """The file that holds the winners' settings."""


def run(experiment: Source = None, /, *, rerun: bool = False, **keys: Any) -> Results:
    """Train every algorithm on every seed, as `kuaisim run` does. It starts Ray if it needs to.

    Args:
        experiment: An experiment file, or a dict of its content. It may be left out.
        rerun: Whether to redo the trials that have finished before, which are otherwise reused.
        **keys: Experiment keys, which replace those of `experiment`. A key may be dotted, as in
            `**{"env.rho": 0}`. Plug-ins may be classes or instances, and `simulator` may be a
            `Simulator`.

    Returns:
        The `Results`, which print as the leaderboard.

    Raises:
        TrialError: Some trials failed. The same call does the ones that are left.

    Example:
        ```python
        results = kuaisim.run(
            name="session",
            simulator="sims/kuairand",
            task="session",
            algorithms={"ddpg": {"gamma": 0.5}},
            seeds=[0, 1],
            user_steps=5_000,
            evaluation={"users": 128, "every": 2_500},
        )
        print(results.leaderboard[["label", "gap_closed"]])
        ```
    """
    parsed = _experiment(experiment, keys)
    with TrialProgress(task_named(parsed.task).primary_metric) as reporter:
        result = run_experiment(parsed, reporter, rerun)
    _raise_failures(result)
    _warn_of_notes(result)
    return Results(_leaderboard(result), _runs(result), result.backend)


def sweep(experiment: Source = None, /, *, rerun: bool = False, **keys: Any) -> SweepResults:
    """Search the experiment's spaces and run the winners, as `kuaisim sweep` does.

    Args:
        experiment: An experiment file, or a dict of its content. It may be left out.
        rerun: Whether to redo the trials that have finished before, which are otherwise reused.
        **keys: Experiment keys, as in `run`. An algorithm's or the env's setting may be a search
            space: `choice`, `uniform`, `log_uniform`, `integer` or `grid`.

    Returns:
        The `SweepResults`, which have the search's trials and the winners' leaderboard.

    Example:
        ```python
        results = kuaisim.sweep(
            name="search",
            simulator="sims/kuairand",
            task="listwise",
            algorithms={"cf": {"lr": {"log_uniform": [1e-4, 1e-2]}}},
            user_steps=5_000,
            evaluation={"users": 128},
            sweep={"trials": 2},
        )
        print(results.trials)
        ```
    """
    parsed = _experiment(experiment, keys)
    with TrialProgress(task_named(parsed.task).primary_metric) as reporter:
        result = run_sweep(parsed, reporter, rerun)
    _raise_failures(result, allowed=bool(result.best))
    _warn_of_notes(result)
    trials = pd.DataFrame(
        {"label": trial.label, "number": trial.number, **trial.values}
        | {key: getattr(trial, key) for key in ("state", "user_steps", "score", "error")}
        | {"best": trial == result.best.get(trial.label)}
        for trial in result.trials
    )
    return SweepResults(
        _leaderboard(result), _runs(result), result.backend, trials, result.experiment_file
    )


def report(
    names: str | Sequence[str],
    *,
    storage: PathLike = "runs",
    tracking: str | None = None,
    earlier: bool = False,
    out: PathLike | Sequence[PathLike] | None = None,
    baseline: str | None = None,
    columns: str | Sequence[str] | None = None,
    latex_label: str | None = None,
    band: Band = "se",
    metric: str | None = None,
    curves: str | Sequence[str] | None = None,
    width: float | None = None,
    ylim: tuple[float, float] | None = None,
    rename: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Rank the runs of the named experiments, and write tables and figures of them.

    Args:
        names: An experiment's name, or several.
        storage: The folder that holds the results.
        tracking: The MLflow URI, if the experiment set one.
        earlier: Whether to add the runs of earlier settings and code.
        out: A file to write, or several. A name that ends in .pdf, .svg or .png gives a figure of
            the learning curves, .tex, .md or .csv gives tables, and .html gives a page with both.
        baseline: The label of a row to compare the others with, by t-tests with Holm's correction.
        columns: The columns of the tables in .tex, .md and .html files. Each is a metric, such as
            `depth`, or one of `seeds`, `difference`, `p`, `significant` and `gap_closed`.
        latex_label: The label of the first LaTeX table. Later tables add `-2`, `-3` and so on.
        band: The band over seeds around each curve: `se` for one standard error, `range` for the
            minimum to the maximum, or `bootstrap` for a 95% bootstrap interval.
        metric: The metric that a figure shows. By default it is the task's primary metric.
        curves: The labels of the rows that a figure shows. By default it shows every row.
        width: A figure's width in inches. It is 3.25 by default, or 6.75 with over three panels.
        ylim: The lower and the upper limit of a figure's vertical axis.
        rename: A new name for some labels, as in `{"slot_ppo": "Slot PPO"}`. It replaces the label
            in every table and figure, and the row keeps its colour.

    Returns:
        The table of `kuaisim report --format csv`, with a row for each label on each leaderboard.
        It has each metric's mean over seeds, with `_low` and `_high` for its 95% interval. `real`
        says whether the difference from the baseline, or else from the leader, is significant. A
        baseline adds `baseline`, `vs_baseline`, `p_value` and `p_holm`. `attrs["aggregate"]` lists
        the scores across scenarios.

    Example:
        ```python
        table = kuaisim.report("session", baseline="random", out=["curves.pdf", "table.tex"])
        print(table[["label", "session/total_reward", "vs_baseline", "p_holm"]])
        ```
    """
    options = ReportOptions.parse(
        {"baseline": baseline, "columns": columns, "latex_label": latex_label, "band": band}
        | {"metric": metric, "curves": curves, "width": width, "ylim": ylim, "rename": rename}
    )
    paths = [out] if isinstance(out, str | os.PathLike) else out or []
    files = outputs([os.fspath(path) for path in paths], options)
    reader = MlflowReader.of(Storage(os.fspath(storage)), tracking)
    found = read_report(reader, [names] if isinstance(names, str) else names, earlier, options)
    check_names(found)
    for file in files:
        file.write(Content.of(found))
    for note in found.notes:
        warn(note, ResultWarning, stacklevel=2)
    frame = pd.DataFrame(formats.flat_rows(found))
    frame.attrs["aggregate"] = formats.aggregate_rows(found)
    return frame


def _experiment(source: Source, keys: Mapping[str, Any]) -> Experiment:
    changes = dict(source) if isinstance(source, Mapping) else {}
    if keys.get("simulator") is not None or keys.get("data") is not None:  # One replaces the other.
        changes = {key: value for key, value in changes.items() if key not in ("simulator", "data")}
    changes |= keys
    changes = {key: _with_policy_names(value, key) for key, value in changes.items()}
    file = None if isinstance(source, Mapping) else source
    simulator = changes.get("simulator")
    if not isinstance(simulator, Simulator):
        return changed_experiment(file, as_data(changes))
    # The storage that will hold the simulator is known only once the experiment is parsed.
    experiment = changed_experiment(file, as_data(changes | {"simulator": simulator.name}))
    folder = copy_for_workers(simulator, Storage(experiment.storage))
    return experiment.model_copy(update={"simulator": str(folder)})


def _with_policy_names(value: Any, key: str) -> Any:
    """Replace each policy that is given as an object, at any depth below this dotted key."""
    if re.fullmatch(r"algorithms\..+\.algorithm", key):
        return name_for(value, key.removeprefix("algorithms.").removesuffix(".algorithm"))
    if key.startswith("algorithms") and isinstance(value, Mapping):
        return {name: _with_policy_names(part, f"{key}.{name}") for name, part in value.items()}
    return value


def _raise_failures(result: ExperimentResult, allowed: bool = False) -> None:
    """A sweep goes on past a trial that diverges, so there a failure is only a warning."""
    lines = [
        f"{failure.name} failed: {failure.error}"
        + (f" See {failure.traceback}" if failure.traceback else "")
        for failure in result.failures
    ]
    if lines and not allowed:
        raise TrialError("\n".join([*lines, "What finished is kept. The same call does the rest."]))
    for line in lines:
        warn(line, ResultWarning, stacklevel=3)


def _warn_of_notes(result: ExperimentResult) -> None:
    for note in row_notes(result.leaderboard):
        warn(note, ResultWarning, stacklevel=3)


def _leaderboard(result: ExperimentResult) -> pd.DataFrame:
    primary = task_named(result.task).primary_metric
    return pd.DataFrame(
        {key: getattr(row, key) for key in ("label", "algorithm", "seeds")}
        | row.env_point
        | {"gap_closed": row.gap_closed}
        | formats.flat_estimates(
            {primary: row.metrics[primary]}
            | {f"vs_{name}": lift[primary] for name, lift in row.lift.items()}
            | row.metrics
        )
        | {"offline": row.offline}
        for row in result.leaderboard
    )


def _runs(result: ExperimentResult) -> pd.DataFrame:
    return pd.DataFrame(
        {key: getattr(run, key) for key in ("label", "algorithm", "seed")}
        | {name: estimate["mean"] for name, estimate in run.metrics.items()}
        | {key: getattr(run, key) for key in ("policy", "trial", "run_id", "seconds")}
        for run in result.runs
    )
