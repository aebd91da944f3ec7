"""Running an experiment: only the trials that storage does not have yet."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from kuaisim.algorithms.evaluation import evaluate
from kuaisim.algorithms.references import REFERENCES
from kuaisim.determinism import digest
from kuaisim.envs.metrics import Metrics
from kuaisim.platform.driver import Driver, Failure, Watcher, cause, driving
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.leaderboard import Row, Score, leaderboard, lifts
from kuaisim.platform.mirror import Status
from kuaisim.platform.plan import Planned, plan
from kuaisim.platform.storage import Point
from kuaisim.platform.trial import Job
from kuaisim.platform.tuning import Agenda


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


@dataclass(frozen=True)
class Report:
    name: str
    task: str
    simulator: str
    runs: list[Run]
    failures: list[Failure]
    leaderboard: list[Row]
    """By cell of the env's grid, and in each, best first."""

    def with_run_ids(self, driver: Driver) -> Self:
        """They are known once the driver is done."""
        runs = [replace(run, run_id=driver.tracker.run_id(run.trial)) for run in self.runs]
        return replace(self, runs=runs)


def run_experiment(experiment: Experiment, watcher: Watcher, rerun: bool = False) -> Report:
    plan(experiment, simulator_checksum="")  # Refuses a bad grid before anything is fitted.
    with driving(experiment, watcher) as driver:
        report = run_trials(driver, experiment, rerun)
    return report.with_run_ids(driver)


def run_trials(driver: Driver, experiment: Experiment, rerun: bool) -> Report:
    trials = plan(experiment, driver.simulator.checksum)
    agenda = _Missing(driver, trials, rerun)
    if agenda.missing:
        driver.work_through(agenda)

    cells = defaultdict(list)
    for trial in trials:
        cells[digest(trial.env_cell)].append(trial)
    report = Report(experiment.name, experiment.task, str(driver.source), [], [], [])
    for cell in cells.values():
        _add_cell(report, driver, cell, agenda)
    return report


class _Missing(Agenda):
    """The trials that have no result, the long ones first."""

    def __init__(self, driver: Driver, trials: Sequence[Planned], rerun: bool) -> None:
        self._driver = driver
        self._trials: dict[str, Planned] = {}
        for trial in trials:
            self._trials.setdefault(trial.spec.id, trial)
        self.missing = {
            trial_id: spec
            for trial_id, (_, spec, _) in self._trials.items()
            if rerun or driver.folder(spec).result() is None
        }
        self.errors: dict[str, str] = {}
        for spec in {spec.is_fixed: spec for spec in self.missing.values()}.values():
            driver.check_fits(spec)
        for trial_id, (_, spec, _) in self._trials.items():
            if rerun:
                driver.folder(spec).clear()
            elif trial_id not in self.missing:
                self._track(trial_id, "FINISHED")
        self._queue = iter(sorted(self.missing.values(), key=lambda spec: spec.is_fixed))

    def next_job(self) -> Job | None:
        spec = next(self._queue, None)
        return self._driver.start(spec) if spec else None

    def progressed(self, job: Job, user_steps: int, points: Sequence[Point]) -> bool:
        if points:
            self._track(job.spec.id, "RUNNING")
        self._driver.watcher.show(_name(self._trials[job.spec.id]), job.spec, user_steps, points)
        return True

    def ended(self, job: Job) -> None:
        self._track(job.spec.id, "FINISHED")

    def failed(self, job: Job, error: str) -> None:
        self.errors[job.spec.id] = cause(error)
        self._track(job.spec.id, "FAILED", error)

    def _track(self, trial_id: str, status: Status, error: str | None = None) -> None:
        trial = self._trials[trial_id]
        tags = {"label": trial.label, "stage": "run"}
        self._driver.track(_name(trial), trial.spec, status, tags, error)


def _name(trial: Planned) -> str:
    return f"{trial.label} seed {trial.spec.seed}"


def _add_cell(report: Report, driver: Driver, cell: Sequence[Planned], agenda: _Missing) -> None:
    """The runs, failures and leaderboard of trials that share their env settings."""
    finished, scores = [], []
    for trial in cell:
        label, spec, _ = trial
        if result := driver.folder(spec).result():
            per_user = driver.folder(spec).read_per_user(spec.user_steps)
            finished.append((spec, result))
            scores.append(Score(label, spec.algorithm, result.metrics, per_user))
        else:
            error = agenda.errors.get(spec.id, "it did not get to run")
            report.failures.append(Failure(_name(trial), label, spec.seed, spec.id, error))

    references = _references(driver, cell[0], scores)
    for (spec, result), score in zip(finished, scores, strict=True):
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
            reused=spec.id not in agenda.missing,
        )
        report.runs.append(run)
    report.leaderboard.extend(leaderboard(scores, references, report.task, cell[0].env_cell))


def _references(driver: Driver, trial: Planned, scores: Sequence[Score]) -> dict[str, Score]:
    """All of the task's, as this trial is evaluated. Those among the scores are not redone."""
    spec, stored = trial.spec, {score.algorithm: score for score in scores}
    conditions: dict[str, Any] = spec.cohort | spec.env
    references = {}
    for name in REFERENCES[spec.task].policies:
        found = stored.get(name) or evaluate(name, driver.simulator, spec.task, **conditions)
        references[name] = Score(name, name, found.metrics, found.per_user)
    return references
