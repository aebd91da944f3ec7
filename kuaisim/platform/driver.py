"""What `run`, `sweep` and the studies share: the storage, simulators, tracker and cluster."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Protocol

from kuaisim.data.dataset import Dataset
from kuaisim.location import Location
from kuaisim.platform import cluster
from kuaisim.platform.capacity import Capacity, check_shared, gpus_per_learner
from kuaisim.platform.claim import claim
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.mirror import LISTED_TAG, Entry, Record, Status
from kuaisim.platform.origin import origin_tags
from kuaisim.platform.plan import TrialSpec, check_against
from kuaisim.platform.source import Source, copy_for_workers, source_of, table_for_workers
from kuaisim.platform.storage import Point, Storage, TrialFolder
from kuaisim.platform.tracking import Tracker, tracking_uri
from kuaisim.platform.trial import Job
from kuaisim.platform.tuning import Agenda, run_jobs
from kuaisim.platform.venue import Venue
from kuaisim.simulator.fit import Recipe
from kuaisim.simulator.simulator import Simulator


class Watcher(Protocol):
    """Shows the user how things are getting on."""

    def fit(self, dataset: Dataset, recipe: Recipe, folder: Location) -> object: ...

    def say(self, text: str) -> None: ...

    def show(
        self, name: str, spec: TrialSpec, user_steps: int, points: Sequence[Point]
    ) -> None: ...

    def count(self, name: str, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class Failure:
    name: str
    """Of its MLflow run."""
    label: str
    seed: int
    trial: str
    error: str


class Driver:
    """Get one from `driving`. It joins or starts Ray only when there is something to do."""

    def __init__(
        self, venue: Venue, storage: Storage, tracker: Tracker, watcher: Watcher, exits: ExitStack
    ) -> None:
        self.venue, self.storage, self.tracker, self.watcher = venue, storage, tracker, watcher
        self._exits, self._origin = exits, origin_tags(venue.user)
        self._simulators: dict[str, Simulator] = {}
        self._copies: dict[str, Location] = {}
        self._open: dict[str, Entry] = {}
        self._capacity: Capacity | None = None
        self._began = datetime.now(UTC).isoformat(timespec="milliseconds")

    def use(self, simulator: Simulator) -> None:
        """Trials may then name its checksum."""
        self._simulators[simulator.checksum] = simulator

    def copy(self, simulator: Simulator) -> Location:
        """Where every node can read it."""
        if simulator.checksum not in self._copies:
            self._copies[simulator.checksum] = copy_for_workers(simulator, self.storage)
        return self._copies[simulator.checksum]

    def connect(self) -> Capacity:
        if self._capacity is None:
            # Once a job connects, another node on this disk deletes its working directory and
            # unpacks it anew. That is over when the node has answered, so go back in by name.
            with chdir(Path.cwd()):
                was_there = self._exits.enter_context(cluster.connected())
                check_shared(self.storage.experiment(self.venue.name))
            self._capacity = Capacity.here() if was_there else Capacity()
        return self._capacity

    def record(self, record: Record) -> None:
        self.tracker.update(replace(record, tags={**self._origin, **record.tags}))

    def folder(self, spec: TrialSpec) -> TrialFolder:
        return self.storage.trial(self.venue.name, spec.id)

    def check_fits(self, spec: TrialSpec) -> None:
        self.connect().check(self._job(spec).resources().bundles)

    def start(self, spec: TrialSpec) -> Job:
        """The job that does a trial, or continues it."""
        self.folder(spec).open(self._origin)
        return replace(self._job(spec), table=table_for_workers(spec, self.storage))

    def work_through(self, agenda: Agenda) -> None:
        try:
            run_jobs(agenda, self.connect(), self.venue.resources.max_concurrent)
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
        attachments: Mapping[str, bytes] | None = None,
    ) -> None:
        simulator = self._simulators[spec.simulator_checksum]
        tags = {**tags, "simulator": simulator.name, "model": simulator.model.name}
        tags |= {"preset": simulator.preset, "seed": str(spec.seed), LISTED_TAG: self._began}
        name += " (paper)" * (simulator.preset == "paper")
        entry = Entry(name, spec, self.folder(spec), status, tags, error, attachments or {})
        self._open[spec.id] = entry
        if status != "RUNNING":
            del self._open[spec.id]
        self.tracker.update(entry)

    def _job(self, spec: TrialSpec) -> Job:
        resources = self.venue.resources
        workers = (resources.env_runners, resources.learners, self._gpus)
        copy = self.copy(self._simulators[spec.simulator_checksum])
        return Job(spec, copy, self.folder(spec), *workers, resources.checkpoint_seconds)

    @cached_property
    def _gpus(self) -> float:
        self.connect()
        return gpus_per_learner(self.venue.resources)


@contextmanager
def driving(venue: Venue, watcher: Watcher) -> Iterator[Driver]:
    """Hold the venue's folder for the block. By its end, MLflow has all that it can be given."""
    name, storage = venue.name, Storage(venue.storage)
    uri = tracking_uri(venue.tracking, storage)
    with (
        claim(storage.experiment(name), name),
        Tracker(uri, storage, name, watcher.say) as tracker,
        ExitStack() as exits,
    ):
        yield Driver(venue, storage, tracker, watcher, exits)


def checked_source(experiment: Experiment, watcher: Watcher) -> Source:
    """The experiment's simulator, once all that can be refused without Ray has been."""
    storage = Storage(experiment.storage)
    tracking_uri(experiment.tracking, storage)
    source = source_of(experiment, storage, watcher.fit)
    for note in check_against(source.simulator, experiment):
        watcher.say(note)
    return source


def cause(traceback: str) -> str:
    """Its last line."""
    return traceback.strip().splitlines()[-1]
