"""Running an experiment: only the trials that storage does not have yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kuaisim.algorithms.evaluation import evaluate
from kuaisim.algorithms.references import REFERENCES
from kuaisim.envs.metrics import Metrics
from kuaisim.envs.registry import make
from kuaisim.errors import InputError
from kuaisim.platform import cluster
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.leaderboard import Row, Score, leaderboard, lifts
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
    lift: dict[str, Metrics]
    """The paired difference from each of the task's baselines, with an interval over users."""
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
    _check_against(simulator, experiment)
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

        references = _references(experiment, simulator, [spec for _, spec in trials])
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
                lift=lifts(per_user, references, experiment.task),
                seconds=result.seconds,
                reused=spec.id not in missing,
            )
            runs.append(run)
    rows = leaderboard(scores, references, experiment.task)
    return Report(name, experiment.task, str(simulator_folder), runs, failures, rows)


def _check_against(simulator: Simulator, experiment: Experiment) -> None:
    """What the file alone could not tell, such as the behaviours' names, before Ray starts."""
    where = "env"
    try:
        make(experiment.task, simulator, users=1, **experiment.env_settings)
        for label, entry in experiment.entries.items():
            where = f"algorithms.{label}.reward"
            simulator.catalogue.behaviours.weights(entry.settings.get("reward") or {})
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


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


def _references(
    experiment: Experiment, simulator: Simulator, specs: Sequence[TrialSpec]
) -> dict[str, Score]:
    """All of the task's: from storage where the experiment ran one as a trial."""
    storage, scores = Storage(experiment.storage), {}
    folders = {spec.algorithm: storage.trial(experiment.name, spec.id) for spec in specs}
    cohort = experiment.evaluation.model_dump(exclude={"every"})
    for name in REFERENCES[experiment.task].policies:
        if name in folders and (result := folders[name].result()):
            metrics, per_user = result.metrics, folders[name].read_per_user(experiment.user_steps)
        else:
            fresh = evaluate(name, simulator, experiment.task, **cohort, **experiment.env_settings)
            metrics, per_user = fresh.metrics, fresh.per_user
        scores[name] = Score(name, name, metrics, per_user)
    return scores
