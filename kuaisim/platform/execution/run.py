"""Running an experiment, and what is reported of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from kuaisim.core.seeding import digest
from kuaisim.envs.metrics import Metrics
from kuaisim.evaluation.evaluate import evaluate
from kuaisim.evaluation.heuristics import HEURISTICS
from kuaisim.evaluation.leaderboard import Row, Score, leaderboard, lifts
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.driver import (
    Driver,
    Failure,
    ProgressReporter,
    checked_source,
    driving,
)
from kuaisim.platform.execution.pending_trials import PendingTrials, complete
from kuaisim.platform.execution.reuse import is_other_code
from kuaisim.platform.execution.simulator_cache import SimulatorSource
from kuaisim.platform.execution.trial_spec import PlannedTrial, grids, plan
from kuaisim.platform.tracking.mlflow_reader import heuristic_files
from kuaisim.platform.tracking.mlflow_writer import TrialRun
from kuaisim.platform.tracking.server import Addresses, addresses_if_up
from kuaisim.simulator.simulator import Simulator

_REFUSED = "MLflow refused its run (%s). Its results are in storage, but not in `report`."


@dataclass(frozen=True)
class Run:
    algorithm: str
    label: str
    seed: int
    trial: str
    run_id: str | None
    """None if MLflow could not be reached."""
    policy: str
    """What `evaluate` takes: the exported policy's folder or URI, or a reference's name."""
    metrics: Metrics
    lift: dict[str, Metrics]
    """The paired difference from each of the task's baselines, with an interval over users."""
    seconds: float
    runners: list[str]
    reused: bool
    other_code: bool
    """Whether it is a reused result that other code produced."""


@dataclass(frozen=True)
class ExperimentResult:
    name: str
    task: str
    simulator: str
    preset: str
    runs: list[Run]
    failures: list[Failure]
    leaderboard: list[Row]
    """By cell of the env's grid, and in each, best first."""
    addresses: Addresses | None
    """In MLflow. None if it could not be reached."""
    notes: list[str]
    """The warnings that were also printed as the command ran."""

    @staticmethod
    def empty(experiment: Experiment, source: SimulatorSource) -> "ExperimentResult":
        preset = source.simulator.preset
        return ExperimentResult(
            experiment.name,
            experiment.task,
            str(source.folder),
            preset,
            [],
            [],
            [],
            None,
            source.notes,
        )

    def with_mlflow(self, driver: Driver) -> Self:
        """The runs' ids and the addresses, which are known once the driver is done."""
        runs = [replace(run, run_id=driver.tracker.run_id(run.trial)) for run in self.runs]
        addresses = addresses_if_up(driver.tracker.uri, self.name) if driver.tracker.is_up else None
        refused = [
            Failure(entry.name, entry.tags["label"], entry.spec.seed, entry.id, _REFUSED % reason)
            for entry, reason in driver.tracker.refused
            if isinstance(entry, TrialRun)
        ]
        failures, notes = self.failures + refused, self.notes + driver.notes
        return replace(self, runs=runs, addresses=addresses, failures=failures, notes=notes)


def run_experiment(
    experiment: Experiment, reporter: ProgressReporter, rerun: bool = False
) -> ExperimentResult:
    grids(experiment)  # Refuses a bad one before anything is fitted.
    source = checked_source(experiment, reporter)
    with driving(experiment, reporter) as driver:
        report = run_trials(driver, experiment, source, rerun)
    return report.with_mlflow(driver)


def run_trials(
    driver: Driver, experiment: Experiment, source: SimulatorSource, rerun: bool
) -> ExperimentResult:
    driver.use(source.simulator)
    trials = plan(experiment, source.simulator)
    queue = complete(driver, trials, rerun)
    cells = defaultdict(list)
    for trial in trials:
        cells[digest(trial.env_cell)].append(trial)
    report = ExperimentResult.empty(experiment, source)
    for cell in cells.values():
        _add_cell(report, driver, source.simulator, cell, queue)
    return report


def _add_cell(
    report: ExperimentResult,
    driver: Driver,
    simulator: Simulator,
    cell: Sequence[PlannedTrial],
    queue: PendingTrials,
) -> None:
    """The runs, failures and leaderboard of trials that share their env settings."""
    finished, scores = [], []
    for trial in cell:
        label, spec, _ = trial
        if result := driver.folder(spec).result():
            per_user = driver.folder(spec).read_per_user(spec.user_steps)
            finished.append((spec, result))
            scores.append(Score(label, spec.algorithm, result.metrics, per_user))
        else:
            report.failures.append(queue.failure(trial))

    references = _references(simulator, cell[0], scores)
    files = heuristic_files(references)
    for (spec, result), score in zip(finished, scores, strict=True):
        queue.attach(spec, files)
        policy = spec.algorithm if spec.is_fixed else driver.folder(spec).checked_policy()
        run = Run(
            algorithm=spec.algorithm,
            label=score.label,
            seed=spec.seed,
            trial=spec.id,
            run_id=None,
            policy=str(policy),
            metrics=result.metrics,
            lift=lifts(score.per_user, references, report.task),
            seconds=result.seconds,
            runners=result.runners,
            reused=spec.id not in queue.missing,
            other_code=is_other_code(driver.folder(spec).tags()),
        )
        report.runs.append(run)
    report.leaderboard.extend(leaderboard(scores, references, report.task, cell[0].env_cell))


def _references(
    simulator: Simulator, trial: PlannedTrial, scores: Sequence[Score]
) -> dict[str, Score]:
    """All of the task's, as this trial is evaluated. Those among the scores are not redone."""
    spec, stored = trial.spec, {score.algorithm: score for score in scores}
    conditions: dict[str, Any] = spec.cohort | spec.env
    references = {}
    for name in HEURISTICS[spec.task].policies:
        found = stored.get(name) or evaluate(name, simulator, spec.task, **conditions)
        references[name] = Score(name, name, found.metrics, found.per_user)
    return references
