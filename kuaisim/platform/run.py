"""Running an experiment: only the trials that storage does not have yet."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kuaisim.algorithms.evaluation import evaluate
from kuaisim.algorithms.references import REFERENCES
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import make, task_named
from kuaisim.errors import InputError
from kuaisim.platform import cluster
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.leaderboard import BASELINE, Row, Score, leaderboard
from kuaisim.platform.plan import TrialSpec, plan
from kuaisim.platform.storage import Storage
from kuaisim.platform.tracking import Tracker, tracking_uri
from kuaisim.platform.trial import Job
from kuaisim.platform.tuning import Watcher, run_jobs
from kuaisim.simulator.simulator import Simulator, load_simulator


@dataclass(frozen=True)
class Run:
    algorithm: str
    label: str
    seed: int
    trial: str
    run_id: str
    policy: str
    """What `evaluate` takes: the exported policy's folder, or a reference's name."""
    metrics: Metrics
    lift_over_best_rate: Metrics
    seconds: float
    reused: bool


@dataclass(frozen=True)
class Failure:
    label: str
    seed: int
    trial: str
    error: str


@dataclass(frozen=True)
class Report:
    name: str
    task: str
    simulator: str
    runs: list[Run]
    failures: list[Failure]
    leaderboard: list[Row]


def run_experiment(
    experiment: Experiment, simulator_folder: Path, watch: Watcher, rerun: bool = False
) -> Report:
    simulator = load_simulator(simulator_folder)
    try:
        make(experiment.task, simulator, users=1, **experiment.env_settings)
    except InputError as error:
        raise InputError(f"env: {error}") from None
    name, storage = experiment.name, Storage(experiment.storage)
    trials = plan(experiment, simulator.checksum)
    labels = {spec.id: label for label, spec in reversed(trials)}

    with storage.claim(name):
        tracker = Tracker(tracking_uri(experiment.tracking, storage), storage, name, simulator.name)
        missing = {
            spec.id: spec
            for _, spec in trials
            if rerun or storage.trial(name, spec.id).result() is None
        }
        errors = {}
        if missing:
            with cluster.connected():
                jobs = _jobs(experiment, simulator_folder, missing)
                errors = run_jobs(jobs, labels, tracker, watch, str(storage.tune(name)))

        references = _references(experiment, simulator)
        runs, failures, scores = [], [], []
        for label, spec in trials:
            folder = storage.trial(name, spec.id)
            if spec.id in errors or (result := folder.result()) is None:
                failures.append(
                    Failure(label, spec.seed, spec.id, errors.get(spec.id, "it stopped"))
                )
                continue
            per_user = folder.read_per_user(spec.user_steps)
            scores.append(Score(label, spec.algorithm, result.metrics, per_user))
            run = Run(
                algorithm=spec.algorithm,
                label=label,
                seed=spec.seed,
                trial=spec.id,
                run_id=tracker.mirror(labels[spec.id], spec, result),
                policy=spec.algorithm if spec.is_reference else str(folder.checked_policy()),
                metrics=result.metrics,
                lift_over_best_rate=lift(per_user, references[BASELINE].per_user),
                seconds=result.seconds,
                reused=spec.id not in missing,
            )
            runs.append(run)
    rows = leaderboard(scores, references, task_named(experiment.task).headline)
    return Report(name, experiment.task, str(simulator_folder), runs, failures, rows)


def _jobs(experiment: Experiment, simulator: Path, specs: Mapping[str, TrialSpec]) -> list[Job]:
    storage, resources = Storage(experiment.storage), experiment.resources
    workers = (resources.env_runners, resources.learners, cluster.gpus_per_learner(resources))
    jobs = [
        Job(spec, simulator, storage.trial(experiment.name, trial_id), *workers)
        for trial_id, spec in specs.items()
    ]
    for job in jobs:
        cluster.check_fits(job.resources().required_resources)
    return sorted(jobs, key=lambda job: job.spec.is_reference)  # The long ones first.


def _references(experiment: Experiment, simulator: Simulator) -> dict[str, Score]:
    cohort = experiment.evaluation.model_dump(exclude={"every"})
    scores = {}
    for name in REFERENCES:
        evaluation = evaluate(name, simulator, experiment.task, **cohort, **experiment.env_settings)
        scores[name] = Score(name, name, evaluation.metrics, evaluation.per_user)
    return scores
