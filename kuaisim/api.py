"""`kuaisim.run`, `sweep` and `report`: the commands of those names, for scripts and notebooks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from warnings import warn

import pandas as pd

from kuaisim.cli.progress import TrialProgress
from kuaisim.core.errors import ResultWarning
from kuaisim.core.paths import PathLike
from kuaisim.core.plugin_choices import as_data
from kuaisim.envs.registry import task_named
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.loader import changed_experiment
from kuaisim.platform.execution.run import ExperimentResult, run_experiment
from kuaisim.platform.execution.simulator_cache import copy_for_workers
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.sweeps.sweep import run_sweep
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from kuaisim.reporting import formats
from kuaisim.reporting.boards import read_report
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

    def __repr__(self) -> str:
        return self._summary().to_string()

    def _repr_html_(self) -> str:
        return self._summary().to_html()

    def _summary(self) -> pd.DataFrame:
        means = self.leaderboard.filter(regex="(?<!_low)(?<!_high)$")
        hidden = ["algorithm", *["offline"] * (not means["offline"].any())]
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
    """Train every algorithm on every seed, as `kuaisim run` does.

    `experiment` is an experiment file or a dict of its content, and `keys` replace its keys. A key
    may be dotted, as in `**{"env.rho": 0}`. Plug-ins may be classes or instances, and `simulator`
    may be a `Simulator`. Trials that have finished before are reused, unless `rerun` is set.

        results = kuaisim.run("experiments/boredom.yaml", simulator=sim, seeds=[0])
        results.leaderboard[["label", "gap_closed"]]
    """
    parsed = _experiment(experiment, keys)
    with TrialProgress(task_named(parsed.task).primary_metric) as reporter:
        result = run_experiment(parsed, reporter, rerun)
    _raise_failures(result)
    return Results(_leaderboard(result), _runs(result))


def sweep(experiment: Source = None, /, *, rerun: bool = False, **keys: Any) -> SweepResults:
    """Search the spaces and run the winners, as `kuaisim sweep` does. It takes `run`'s arguments.

    space = {"ddpg": {"gamma": {"uniform": [0, 0.9]}}}
    kuaisim.sweep("experiments/session.yaml", algorithms=space, sweep={"trials": 8}).trials
    """
    parsed = _experiment(experiment, keys)
    with TrialProgress(task_named(parsed.task).primary_metric) as reporter:
        result = run_sweep(parsed, reporter, rerun)
    _raise_failures(result, allowed=bool(result.best))
    trials = pd.DataFrame(
        {"label": it.label, "number": it.number, **it.values}
        | {key: getattr(it, key) for key in ("state", "user_steps", "score", "error")}
        | {"best": it == result.best.get(it.label)}
        for it in result.trials
    )
    return SweepResults(_leaderboard(result), _runs(result), trials, result.experiment_file)


def report(
    names: str | Sequence[str],
    *,
    storage: PathLike = "runs",
    tracking: str | None = None,
    earlier: bool = False,
    out: PathLike | None = None,
) -> pd.DataFrame:
    """Rank the named experiments' runs, and return the table of `kuaisim report --format csv`.

    It has each metric's mean over seeds, with `_low` and `_high` for its 95% interval. `earlier`
    adds the runs of earlier settings and code, and `out` names a .html, .md, .tex or .csv file to
    write. `attrs["aggregate"]` lists the scores across scenarios.

        kuaisim.report(["boredom", "clickbait"]).pivot(index="label", columns="board")["gap_closed"]
    """
    target = None if out is None else formats.output_file(os.fspath(out))
    reader = MlflowReader.of(Storage(os.fspath(storage)), tracking)
    found = read_report(reader, [names] if isinstance(names, str) else names, earlier)
    if target is not None:
        target[0].write(target[1](found).encode())
    for note in found.notes:
        warn(note, ResultWarning, stacklevel=2)
    frame = pd.DataFrame(formats.flat_rows(found))
    frame.attrs["aggregate"] = formats.aggregate_rows(found)
    return frame


def _experiment(source: Source, keys: Mapping[str, Any]) -> Experiment:
    changes = {**source, **keys} if isinstance(source, Mapping) else dict(keys)
    file = None if isinstance(source, Mapping) else source
    simulator = changes.get("simulator")
    if not isinstance(simulator, Simulator):
        return changed_experiment(file, as_data(changes))
    # The storage that will hold the simulator is known only once the experiment is parsed.
    experiment = changed_experiment(file, as_data(changes | {"simulator": simulator.name}))
    folder = copy_for_workers(simulator, Storage(experiment.storage))
    return experiment.model_copy(update={"simulator": str(folder)})


def _raise_failures(result: ExperimentResult, allowed: bool = False) -> None:
    """A sweep goes on past a trial that diverges, so there a failure is only a warning."""
    lines = [
        f"{it.name} failed: {it.error}" + (f" See {it.traceback}" if it.traceback else "")
        for it in result.failures
    ]
    if lines and not allowed:
        raise TrialError("\n".join([*lines, "What finished is kept. The same call does the rest."]))
    for line in lines:
        warn(line, ResultWarning, stacklevel=3)


def _leaderboard(result: ExperimentResult) -> pd.DataFrame:
    primary = task_named(result.task).primary_metric
    return pd.DataFrame(
        {key: getattr(row, key) for key in ("label", "algorithm", "seeds")}
        | row.env_cell
        | {"gap_closed": row.gap_closed}
        | formats.flat_estimates(
            {primary: row.metrics[primary]}
            | {f"vs_{name}": it[primary] for name, it in row.lift.items()}
            | row.metrics
        )
        | {"offline": row.offline}
        for row in result.leaderboard
    )


def _runs(result: ExperimentResult) -> pd.DataFrame:
    return pd.DataFrame(
        {key: getattr(it, key) for key in ("label", "algorithm", "seed")}
        | {name: estimate["mean"] for name, estimate in it.metrics.items()}
        | {key: getattr(it, key) for key in ("policy", "trial", "run_id", "seconds")}
        for it in result.runs
    )
