"""`kuaisim.run`, `sweep` and `report`: the commands of those names, for scripts and notebooks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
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


def run(experiment: Source = None, /, *, rerun: bool = False, **keys: Any) -> pd.DataFrame:
    """Train every algorithm on every seed, as `kuaisim run` does, and return a row for each run.

    `experiment` is an experiment file or a dict of its content, and `keys` replace its keys. A key
    may be dotted, as in `**{"env.rho": 0}`. Plug-ins may be classes or instances, and `simulator`
    may be a `Simulator`. Trials that have finished before are reused, unless `rerun` is set.

    The columns are `label`, `algorithm`, `seed`, each metric's mean, `policy`, `trial`, `run_id`
    and `seconds`. `attrs["leaderboard"]` lists the rows that the command prints.

        runs = kuaisim.run("experiments/boredom.yaml", simulator=sim, seeds=[0])
    """
    parsed = _experiment(experiment, keys)
    with TrialProgress(task_named(parsed.task).primary_metric) as reporter:
        result = run_experiment(parsed, reporter, rerun)
    _raise_failures(result)
    return _runs(result)


def sweep(experiment: Source = None, /, *, rerun: bool = False, **keys: Any) -> pd.DataFrame:
    """Search the spaces and run the winners, as `kuaisim sweep` does. It takes `run`'s arguments.

    There is a row for each trial of the search: `label`, `number`, the searched settings, `state`,
    `user_steps`, `score`, `error` and `best`. `attrs["experiment_file"]` names the winners' file,
    for which `run` returns their finished runs on fresh seeds.

        space = {"ddpg": {"gamma": {"uniform": [0, 0.9]}}}
        trials = kuaisim.sweep("experiments/session.yaml", algorithms=space, sweep={"trials": 8})
    """
    parsed = _experiment(experiment, keys)
    with TrialProgress(task_named(parsed.task).primary_metric) as reporter:
        result = run_sweep(parsed, reporter, rerun)
    _raise_failures(result, allowed=bool(result.best))
    frame = pd.DataFrame(
        {"label": it.label, "number": it.number, **it.values}
        | {key: getattr(it, key) for key in ("state", "user_steps", "score", "error")}
        | {"best": it == result.best.get(it.label)}
        for it in result.trials
    )
    frame.attrs["experiment_file"] = result.experiment_file
    return frame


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


def _runs(result: ExperimentResult) -> pd.DataFrame:
    frame = pd.DataFrame(
        {key: getattr(it, key) for key in ("label", "algorithm", "seed")}
        | {name: estimate["mean"] for name, estimate in it.metrics.items()}
        | {key: getattr(it, key) for key in ("policy", "trial", "run_id", "seconds")}
        for it in result.runs
    )
    frame.attrs["leaderboard"] = [asdict(row) for row in result.leaderboard]
    return frame
