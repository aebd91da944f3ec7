"""What `run` and `sweep` share: an experiment's storage, simulator, tracker and cluster."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from kuaisim.data.dataset import Dataset
from kuaisim.location import Location
from kuaisim.platform import cluster
from kuaisim.platform.capacity import Capacity, check_shared, gpus_per_learner
from kuaisim.platform.claim import claim
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.mirror import Entry, Status
from kuaisim.platform.origin import origin_tags
from kuaisim.platform.plan import TrialSpec, check_against
from kuaisim.platform.source import copy_for_workers, simulator_folder, table_for_workers
from kuaisim.platform.storage import Point, Storage, TrialFolder
from kuaisim.platform.tracking import Tracker, tracking_uri
from kuaisim.platform.trial import Job
from kuaisim.platform.tuning import Agenda, run_jobs
from kuaisim.simulator.simulator import Simulator, load_simulator


class Watcher(Protocol):
    """Shows the user how things are getting on."""

    def fit(self, dataset: Dataset, seed: int) -> Simulator: ...

    def say(self, text: str) -> None: ...

    def show(
        self, name: str, spec: TrialSpec, user_steps: int, points: Sequence[Point]
    ) -> None: ...


@dataclass(frozen=True)
class Failure:
    name: str
    """Of its MLflow run."""
    label: str
    seed: int
    trial: str
    error: str


class Driver:
    """Get one from `driving`. It joins or starts Ray only when there is something to train."""

    def __init__(
        self,
        experiment: Experiment,
        storage: Storage,
        source: Location,
        simulator: Simulator,
        tracker: Tracker,
        watcher: Watcher,
        exits: ExitStack,
    ) -> None:
        self.experiment, self.storage, self.watcher = experiment, storage, watcher
        self.source, self.simulator, self.tracker = source, simulator, tracker
        self._exits, self._origin = exits, origin_tags(experiment.user)
        self._open: dict[str, Entry] = {}

    def folder(self, spec: TrialSpec) -> TrialFolder:
        return self.storage.trial(self.experiment.name, spec.id)

    def check_fits(self, spec: TrialSpec) -> None:
        self._capacity.check(self._job(spec).resources().bundles)

    def start(self, spec: TrialSpec) -> Job:
        """The job that does a trial, or continues it."""
        self.folder(spec).open(self._origin)
        return replace(self._job(spec), table=table_for_workers(spec, self.storage))

    def work_through(self, agenda: Agenda) -> None:
        try:
            run_jobs(agenda, self._capacity, self.experiment.resources.max_concurrent)
        except BaseException:
            for entry in self._open.values():
                self.tracker.update(replace(entry, status="KILLED"))
            raise

    def track(
        self,
        name: str,
        spec: TrialSpec,
        status: Status,
        tags: Mapping[str, str],
        error: str | None = None,
    ) -> None:
        tags = {**tags, "simulator": self.simulator.name}
        entry = self._open[spec.id] = Entry(name, spec, self.folder(spec), status, tags, error)
        if status != "RUNNING":
            del self._open[spec.id]
        self.tracker.update(entry)

    def _job(self, spec: TrialSpec) -> Job:
        resources = self.experiment.resources
        workers = (resources.env_runners, resources.learners, self._gpus)
        return Job(spec, self._copy, self.folder(spec), *workers, resources.checkpoint_seconds)

    @cached_property
    def _capacity(self) -> Capacity:
        # Once a job connects, another node on this disk deletes its working directory and unpacks
        # it anew. That is over when the node has answered, so go back in by name.
        with chdir(Path.cwd()):
            was_there = self._exits.enter_context(cluster.connected())
            check_shared(self.storage.experiment(self.experiment.name))
        return Capacity.here() if was_there else Capacity()

    @cached_property
    def _gpus(self) -> float:
        _ = self._capacity  # Connects.
        return gpus_per_learner(self.experiment.resources)

    @cached_property
    def _copy(self) -> Location:
        return copy_for_workers(self.simulator, self.storage)


@contextmanager
def driving(experiment: Experiment, watcher: Watcher) -> Iterator[Driver]:
    """Hold the experiment for the block. By its end, MLflow has all that it can be given."""
    name, storage = experiment.name, Storage(experiment.storage)
    uri = tracking_uri(experiment.tracking, storage)
    source = simulator_folder(experiment, storage, watcher.fit)
    simulator = load_simulator(source)
    for note in check_against(simulator, experiment):
        watcher.say(note)
    with (
        claim(storage.experiment(name), name),
        Tracker(uri, storage, name, watcher.say) as tracker,
        ExitStack() as exits,
    ):
        yield Driver(experiment, storage, source, simulator, tracker, watcher, exits)


def cause(traceback: str) -> str:
    """Its last line."""
    return traceback.strip().splitlines()[-1]
