"""Runs an experiment's trials, and gathers their results into its leaderboard."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from kuaisim.core.seeding import digest
from kuaisim.envs.metrics import Metrics
from kuaisim.evaluation.elsewhere import where_scored
from kuaisim.evaluation.leaderboard import (
    LeaderboardRow,
    Score,
    Scores,
    differences,
    kernel_notes,
    standings,
    with_baselines,
)
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.driver import (
    Driver,
    Failure,
    ProgressReporter,
    load_or_fit_simulator,
    open_driver,
)
from kuaisim.platform.execution.job import BackendName
from kuaisim.platform.execution.pending_trials import PendingTrials, run_pending
from kuaisim.platform.execution.reuse import is_other_code
from kuaisim.platform.execution.simulator_cache import SimulatorSource
from kuaisim.platform.execution.trial_spec import PlannedTrial, TrialSpec, grids, plan
from kuaisim.platform.tracking.mlflow_reader import baseline_files
from kuaisim.platform.tracking.mlflow_writer import TrialRun
from kuaisim.platform.tracking.server import Addresses, addresses_if_up
from kuaisim.policies.registry import BASELINES


@dataclass(frozen=True)
class Run:
    """One label's finished trial on one seed."""

    algorithm: str
    label: str
    seed: int
    trial: str
    run_id: str | None
    """None if MLflow could not be reached."""
    policy: str
    """What `evaluate` takes: the exported policy's folder or URI, or else its given name."""
    metrics: Metrics
    lift: dict[str, Metrics]
    """The paired difference from each of the task's baselines, with an interval over users."""
    seconds: float
    runners: list[str]
    reused: bool
    other_code: bool
    """Whether it is a reused result that other code produced."""
    kernels: str
    """Which kernels computed it, such as `native-avx2`. Several are joined by `+`."""


@dataclass(frozen=True)
class ExperimentResult:
    name: str
    task: str
    simulator: str
    preset: str
    runs: list[Run] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    leaderboard: list[LeaderboardRow] = field(default_factory=list)
    """The rows are grouped by the env's grid point, with the best of each group first."""
    addresses: Addresses | None = None
    """The links to MLflow's pages, or None if MLflow could not be reached."""
    notes: list[str] = field(default_factory=list)
    """The warnings that were also printed as the command ran."""
    scenarios: list[str] = field(default_factory=list)
    """The labels of the scenarios that were on."""
    backend: BackendName | None = None
    """Where the command trained, or None if nothing had to train."""
    scored_in: str | None = None
    """Where the policies were scored, if not where they trained, as in "8 drawn worlds"."""
    mismatches: list[str] = field(default_factory=list)
    """How its rows or its correction differ from the benchmark's, if `fit` names a `subset`."""

    @staticmethod
    def empty(experiment: Experiment, source: SimulatorSource) -> "ExperimentResult":
        other = source.scored_in.name if source.scored_in else None
        return ExperimentResult(
            experiment.name,
            experiment.task,
            str(source.folder),
            source.simulator.preset,
            notes=source.notes,
            scored_in=where_scored(experiment.evaluation.worlds, other),
            mismatches=list(source.mismatches),
        )

    def as_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        leaderboard = [
            row.as_json()
            | {"gap_closed": row.gap_closed, "lift": row.lift, "env_cell": row.env_point}
            for row in self.leaderboard
        ]
        return asdict(replace(self, leaderboard=[])) | {"leaderboard": leaderboard}

    def with_mlflow(self, driver: Driver) -> Self:
        """Add what is known once the driver has closed, such as the MLflow run ids and links."""
        runs = [replace(run, run_id=driver.tracker.run_id(run.trial)) for run in self.runs]
        addresses = addresses_if_up(driver.tracker.uri, self.name) if driver.tracker.is_up else None
        failures = list(self.failures)
        for entry, reason in driver.tracker.refused:
            if isinstance(entry, TrialRun):
                error = (
                    f"MLflow refused its run ({reason}). "
                    "Its results are in storage, but not in `report`."
                )
                label = entry.tags["label"]
                failures.append(Failure(entry.name, label, entry.spec.seed, entry.id, error))
        notes = self.notes + driver.notes
        known = replace(self, runs=runs, addresses=addresses, failures=failures, notes=notes)
        return replace(known, backend=driver.used_backend)


def run_experiment(
    experiment: Experiment,
    reporter: ProgressReporter,
    rerun: bool = False,
    ray_stack: ExitStack | None = None,
) -> ExperimentResult:
    """Run the trials that storage lacks, or with `rerun` all of them, and rank the labels.

    With `ray_stack`, a Ray that it starts stays up for later experiments, until that stack closes.
    """
    grids(experiment)  # This refuses a bad grid before anything is fitted.
    fits = experiment.by_fit()
    sources = [load_or_fit_simulator(single, reporter) for _, single in fits]
    result = ExperimentResult.empty(experiment, sources[0])
    result.notes[:] = dict.fromkeys(note for source in sources for note in source.notes)
    with open_driver(experiment, reporter, may_train_locally=True, ray_stack=ray_stack) as driver:
        for (fit_point, single), source in zip(fits, sources, strict=True):
            trials = plan(single, source.simulator, fit_point, source.scored_in)
            run_trials(result, driver, trials, source, rerun)
    return result.with_mlflow(driver)


def run_trials(
    result: ExperimentResult,
    driver: Driver,
    trials: Sequence[PlannedTrial],
    source: SimulatorSource,
    rerun: bool,
) -> None:
    """Run the trials that are missing, and add every trial's outcome to `result`."""
    driver.register_simulator(source.simulator, source.scored_in)
    queue = run_pending(driver, trials, rerun)
    by_env = defaultdict(list)
    for trial in trials:
        by_env[digest(trial.env_point)].append(trial)
    scenarios = (label for trial in trials for label in trial.spec.env["scenario"] or ())
    result.scenarios[:] = sorted({*result.scenarios, *scenarios})
    for group in by_env.values():
        _add_results(result, driver, group, queue, rerun)


def _add_results(
    result: ExperimentResult,
    driver: Driver,
    trials: Sequence[PlannedTrial],
    queue: PendingTrials,
    rerun: bool,
) -> None:
    """Add the runs, failures and leaderboard of trials that share their env settings."""
    finished = []
    scores = []
    for trial in trials:
        spec = trial.spec
        stored = queue.result(spec)
        if stored is None:
            result.failures.append(queue.failure(trial))
            continue
        per_user = driver.folder(spec).read_per_user(spec.user_steps)
        offline = bool(spec.data)
        finished.append((spec, stored))
        scores.append(
            Score(
                trial.label,
                spec.algorithm,
                stored.metrics,
                per_user,
                offline,
                stored.notes,
                stored.kernels,
            )
        )

    baselines = _baseline_scores(driver, trials[0].spec, scores, rerun)
    files = baseline_files(baselines)
    by_label: dict[str, dict[int, Score]] = defaultdict(dict)
    for (spec, stored), score in zip(finished, scores, strict=True):
        queue.attach(spec, files)
        policy = spec.algorithm if spec.is_evaluation_only else driver.folder(spec).checked_policy()
        run = Run(
            algorithm=spec.algorithm,
            label=score.label,
            seed=spec.seed,
            trial=spec.id,
            run_id=None,
            policy=str(policy),
            metrics=stored.metrics,
            lift=_lifts({0: score}, baselines, result.task),
            seconds=stored.seconds,
            runners=stored.runners,
            reused=spec.id not in queue.missing,
            other_code=is_other_code(driver.folder(spec).tags()),
            kernels=stored.kernels,
        )
        result.runs.append(run)
        # A policy that does not learn scores the same on every seed, so only its first counts.
        if not (spec.is_evaluation_only and score.label in by_label):
            by_label[score.label][spec.seed] = score

    all_scores = with_baselines(by_label, baselines)
    driver.note(kernel_notes(all_scores))
    for row in standings(result.task, all_scores):
        lift = _lifts(all_scores[row.label], baselines, result.task)
        result.leaderboard.append(replace(row, lift=lift, env_point=trials[0].env_point))


def _lifts(scores: Scores, baselines: Mapping[str, Score], task: str) -> dict[str, Metrics]:
    compared = BASELINES[task].baselines_among(baselines)
    return {name: differences(scores, {0: baselines[name]}) for name in compared}


def _baseline_scores(
    driver: Driver, spec: TrialSpec, scores: Sequence[Score], rerun: bool
) -> dict[str, Score]:
    """Score the task's baselines under this trial's conditions, except those in `scores`."""
    known = {score.algorithm: score for score in scores}
    baselines = {}
    always_shown = BASELINES[spec.task].always_shown(spec.env["scenario"])
    for name in BASELINES[spec.task].policies:
        if name not in always_shown and name not in known:
            continue
        found = known.get(name) or driver.evaluate(name, spec, rerun)
        baselines[name] = Score(
            name, name, found.metrics, found.per_user, notes=found.notes, kernels=found.kernels
        )
    return baselines
