"""What `run`, `sweep` and the studies share: the storage, simulators, tracker and cluster."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from kuaisim.core.errors import Fault, InputError
from kuaisim.core.native.library import joined, mixed_notes
from kuaisim.core.paths import Location, StorageError
from kuaisim.core.plugins.sources import plugins_to_send
from kuaisim.core.plugins.user_modules import pinned
from kuaisim.data.dataset import Dataset
from kuaisim.data.files.id_tables import content_digest, table_content
from kuaisim.evaluation.evaluate import Evaluation, evaluate
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.run_config import RunConfig, needs_ray
from kuaisim.platform.execution import baseline_cache
from kuaisim.platform.execution.checks import check_against
from kuaisim.platform.execution.job import Backend, BackendName, Job
from kuaisim.platform.execution.local_backend import LocalBackend, suits
from kuaisim.platform.execution.reuse import has_other_start, other_code_notes, superseded_notes
from kuaisim.platform.execution.simulator_cache import SimulatorSource, copy_for_workers, source_of
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.layout import (
    SCORING_TAG,
    SIMULATOR_TAG,
    CurvePoint,
    Storage,
    TrialFolder,
)
from kuaisim.platform.storage.lock import lock_experiment
from kuaisim.platform.storage.provenance import KERNELS_TAG, origin_tags
from kuaisim.platform.tracking.mlflow_writer import REQUESTED_AT_TAG, Status, SummaryRun, TrialRun
from kuaisim.platform.tracking.tracker import Tracker, tracking_uri
from kuaisim.simulator.fit import FitConfig
from kuaisim.simulator.simulator import Simulator, drop_stored_form


class ProgressReporter(Protocol):
    """Shows the user how a command is going."""

    def fit(self, dataset: Dataset, config: FitConfig, folder: Location) -> object:
        """Fit a simulator and save it in the folder, showing the fit's progress."""

    def notify(self, text: str) -> None:
        """Print a line of text."""

    def show(
        self, name: str, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]
    ) -> None:
        """Show how far a trial has got, and the new points of its curve."""

    def count(self, name: str, done: int, total: int) -> None:
        """Show how many of a study's tasks are done."""

    def plain_lines(self) -> AbstractContextManager[None]:
        """Redraw nothing inside the block, where a user's code may print or ask for input."""


@dataclass(frozen=True)
class Failure:
    """A trial, or a task of a study, that ended without a result."""

    name: str
    """The name of its MLflow run."""
    label: str
    seed: int
    trial: str
    error: str
    traceback: str | None = None
    """The path of the file in storage that holds the traceback, if there is one."""


class Driver:
    """Get one from `open_driver`. It joins or starts Ray only when there is work for Ray."""

    def __init__(
        self,
        run_config: RunConfig,
        storage: Storage,
        tracker: Tracker,
        reporter: ProgressReporter,
        exit_stack: ExitStack,
        may_train_locally: bool,
        ray_stack: ExitStack | None = None,
    ) -> None:
        self.run_config = run_config
        self.storage = storage
        self.tracker = tracker
        self.reporter = reporter
        self.origin = origin_tags(run_config.user)
        self.notes: list[str] = []
        """What the user has been told about the results."""
        self.used_backend: BackendName | None = None
        """Where trials were last trained, or None if nothing has had to train."""
        self._may_train_locally = may_train_locally
        self._local: LocalBackend | None = None
        self._task_kernels: list[str] = []
        self._exit_stack = exit_stack
        self._ray_stack = ray_stack
        self._simulators: dict[str, Simulator] = {}
        self._copies: dict[str, Location] = {}
        self._candidate_copies: dict[str, Location] = {}
        self._running: dict[str, TrialRun] = {}
        self._started_at = datetime.now(UTC).isoformat(timespec="milliseconds")
        exit_stack.callback(self._mark_interrupted)

    def register_simulator(self, simulator: Simulator, scored_in: Simulator | None = None) -> None:
        """Register an experiment's simulators, so that trials can refer to them by checksum."""
        for each in (simulator, scored_in or simulator):
            self._simulators[each.checksum] = each

    def simulator(self, spec: TrialSpec) -> Simulator:
        return self._simulators[spec.simulator_checksum]

    def scored_in(self, spec: TrialSpec) -> Simulator:
        return self._simulators[spec.scored_in or spec.simulator_checksum]

    def copy(self, simulator: Simulator) -> Location:
        """Copy the simulator to storage, where every node can read it."""
        if simulator.checksum not in self._copies:
            self._copies[simulator.checksum] = copy_for_workers(simulator, self.storage)
        return self._copies[simulator.checksum]

    def env(self, spec: TrialSpec) -> dict[str, Any]:
        """Return a trial's env settings, with its candidates read from their copy in storage."""
        digest = spec.candidates_digest
        if digest is None:
            return spec.env
        if digest not in self._candidate_copies:
            self._candidate_copies[digest] = copy_candidates(
                spec.env["candidates"], digest, self.storage, self.run_config.name
            )
        return spec.env | {"candidates": str(self._candidate_copies[digest])}

    def choose_backend(self, specs: Sequence[TrialSpec]) -> None:
        """Train these trials in this process if that suits them. Any others train on Ray."""
        resources = self.run_config.resources
        if self._may_train_locally and suits(resources, specs):
            self._local = LocalBackend(self.reporter.notify, self.reporter.plain_lines)
        else:
            self._local = None

    @property
    def backend(self) -> Backend:
        """Where to train. The first use of Ray joins or starts it."""
        backend = self._local or self._ray
        self.used_backend = backend.name
        return backend

    @cached_property
    def _ray(self) -> Backend:
        from kuaisim.platform.execution.ray_backend import RayBackend

        folder = self.storage.experiment(self.run_config.name)
        stack = self._ray_stack or self._exit_stack
        if self._ray_stack:  # After an error, the trials must stop before the folder is unlocked.
            self._exit_stack.push(lambda error, *_: stack.close() if error else None)
        return RayBackend(self.run_config.resources, folder, stack, self.reporter.notify)

    def evaluate(self, policy: str, spec: TrialSpec, rerun: bool) -> Evaluation:
        """Evaluate a policy that does not learn, in this process, under a trial's conditions."""

        def work() -> Evaluation:
            # A saved policy would otherwise bring the metrics of its own run.
            conditions: dict[str, Any] = {"metrics": []} | spec.evaluation_options | self.env(spec)
            return evaluate(policy, simulator, spec.task, scored_in=scored_in, **conditions)

        simulator, scored_in = self.simulator(spec), self.scored_in(spec)
        if all(baseline_cache.can_keep(policy, spec, each) for each in (simulator, scored_in)):
            return baseline_cache.cached(policy, spec, work, rerun)
        with self.reporter.plain_lines():
            return work()

    def note(self, notes: Iterable[str]) -> None:
        """Print the notes that are new, and keep them for the command's result."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                self.reporter.notify(note)

    def note_reused(self, what: str, specs: Iterable[TrialSpec]) -> None:
        """Tell the user if any of these finished trials came from other code."""
        origins = [self.folder(spec).tags() for spec in specs]
        self.note(other_code_notes(what, origins, "add --rerun"))

    def note_task_kernels(self, records: Iterable[str]) -> None:
        """Keep the kernels of a study's tasks for its summary, and tell the user if they differ."""
        self._task_kernels += records
        self.note(mixed_notes("study's tasks", self._task_kernels))

    def note_superseded(self, pending: Sequence[TrialSpec]) -> None:
        """Tell the user if any of these trials has to run only because its code has changed."""
        self.note(superseded_notes(self.storage.finished_trials(self.run_config.name), pending))

    def record(self, record: SummaryRun) -> None:
        """Log a study's summary to MLflow."""
        kernels = {KERNELS_TAG: joined(self._task_kernels)} if self._task_kernels else {}
        self.tracker.update(replace(record, tags={**self.origin, **kernels, **record.tags}))

    def folder(self, spec: TrialSpec) -> TrialFolder:
        return self.storage.trial(self.run_config.name, spec.id)

    def has_other_start(self, spec: TrialSpec) -> bool:
        """Whether the label that a trial starts from has a new policy since that trial began."""
        if spec.start is None:
            return False
        return has_other_start(self.folder(spec), self.folder(spec.start))

    def check_capacity(self, spec: TrialSpec) -> None:
        self.backend.check_capacity(self._job(spec))

    def begin_attempt(self, spec: TrialSpec) -> TrialFolder:
        """Begin an attempt at a trial, or continue one."""
        folder = self.folder(spec)
        elsewhere = {SCORING_TAG: spec.scored_in} if spec.scored_in else {}
        folder.open({**self.origin, SIMULATOR_TAG: spec.simulator_checksum, **elsewhere})
        return folder

    def prepare_job(self, spec: TrialSpec) -> Job:
        self.begin_attempt(spec)
        return self._job(spec)

    def store_traceback(self, spec: TrialSpec, fault: Fault) -> None:
        """Store a failed trial's traceback, unless storage is what failed."""
        with suppress(StorageError):
            self.folder(spec).traceback.write(fault.traceback.encode(errors="replace"))

    def failure(self, name: str, label: str, spec: TrialSpec, error: str) -> Failure:
        file = self.folder(spec).traceback
        return Failure(name, label, spec.seed, spec.id, error, str(file) if file.exists() else None)

    def track(
        self,
        name: str,
        spec: TrialSpec,
        status: Status,
        tags: Mapping[str, str],
        error: str | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> None:
        """Bring the trial's MLflow run up to date with its folder, in the background."""
        simulator = self.simulator(spec)
        tags = {
            **tags,
            "simulator": simulator.name,
            "model": simulator.model_name,
            "preset": simulator.preset,
            "seed": str(spec.seed),
            REQUESTED_AT_TAG: self._started_at,
        }
        if spec.scored_in:
            tags["scored_in"] = self.scored_in(spec).name
        if simulator.preset == "paper":
            name += " (paper)"
        entry = TrialRun(name, spec, self.folder(spec), status, tags, error, attachments or {})
        if status == "RUNNING":
            self._running[spec.id] = entry
        else:
            self._running.pop(spec.id, None)
        self.tracker.update(entry)

    def _job(self, spec: TrialSpec) -> Job:
        simulator = self.simulator(spec)
        copy = self.copy(simulator)
        drop_stored_form(simulator, copy)
        scored_in = self.scored_in(spec)
        plugins = plugins_to_send([spec.record, simulator.model_name, scored_in.model_name])
        return Job(
            spec,
            copy,
            self.env(spec),
            self.folder(spec),
            self.run_config.resources,
            self.backend.gpus_per_learner,
            plugins,
            self._start_of(spec),
            self.copy(scored_in) if spec.scored_in else None,
        )

    def _start_of(self, spec: TrialSpec) -> Location | None:
        if spec.start is not None:
            return self.folder(spec.start).policy
        return Location.of(spec.settings["init"]).resolve() if spec.settings.get("init") else None

    def _mark_interrupted(self) -> None:
        for entry in self._running.values():
            self.tracker.update(replace(entry, status="KILLED"))


@contextmanager
def open_driver(
    run_config: RunConfig,
    reporter: ProgressReporter,
    may_train_locally: bool = False,
    ray_stack: ExitStack | None = None,
) -> Iterator[Driver]:
    """Lock the experiment's folder and yield a driver. Logging to MLflow is flushed on exit."""
    if run_config.resources.backend == "local" and not may_train_locally:
        raise needs_ray("this command")
    name = run_config.name
    storage = Storage(run_config.storage)
    uri = tracking_uri(run_config.tracking, storage)
    with (
        pinned(),
        lock_experiment(storage.experiment(name), name),
        Tracker(uri, storage, name, reporter.notify) as tracker,
        ExitStack() as exit_stack,
    ):
        yield Driver(
            run_config, storage, tracker, reporter, exit_stack, may_train_locally, ray_stack
        )


@pinned()
def load_or_fit_simulator(experiment: Experiment, reporter: ProgressReporter) -> SimulatorSource:
    """Load or fit the experiment's simulator, and make every check that does not need Ray."""
    storage = Storage(experiment.storage)
    tracking_uri(experiment.tracking, storage)

    def fit(dataset: Dataset, config: FitConfig, folder: Location) -> None:
        # The experiment counts as running, so `kuaisim clean` leaves the new simulator alone.
        with lock_experiment(storage.experiment(experiment.name), experiment.name):
            reporter.fit(dataset, config, folder)

    source = source_of(experiment, storage, fit)
    source.notes.extend(check_against(source.simulator, experiment, source.scored_in))
    for note in source.notes:
        reporter.notify(note)
    return source


def copy_candidates(name: str, digest: str, storage: Storage, experiment: str) -> Location:
    """Copy a table of candidates to where every node can read it, and no edit can change it."""
    copy = storage.candidates(experiment, digest) / Path(Location.of(name).path).name
    if content_digest(copy.read() or b"") != digest:
        content = table_content(name, "candidates")
        if content_digest(content) != digest:
            raise InputError(f"{name} has changed since the command began. Run the command again.")
        copy.write(content)
    return copy
