"""A trial's work as the driver hands it out. Nothing here imports Ray."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Required, TypedDict

from kuaisim.core.errors import Fault
from kuaisim.core.paths import DiskFullError, Location
from kuaisim.core.plugins.sources import SentPlugins
from kuaisim.evaluation.evaluate import Evaluation
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.layout import CurvePoint, TrialFolder, not_shared

MAX_RESTARTS = 5
"""How often one command restarts a trial that has lost a process, a node or its storage."""

BackendName = Literal["local", "ray"]


@dataclass(frozen=True)
class Job:
    spec: TrialSpec
    simulator: Location
    env: dict[str, Any]
    """The spec's env settings, in which `candidates` names the copy in storage."""
    folder: TrialFolder
    resources: Resources
    gpus_per_learner: float
    """The GPUs of each worker or learner. If `resources` has `auto`, this is what was chosen."""
    plugins: SentPlugins
    """The trial's plug-ins, in the version that its id describes."""
    start: Location | None = None
    """The folder of the policy that it starts from."""
    scored_in: Location | None = None
    """The folder of the simulator that scores it, if that is another."""


class StepResult(TypedDict, total=False):
    """What a trial tells the driver: its `user_steps` and new `points`, or why it cannot go on."""

    done: Required[bool]
    user_steps: int
    points: list[CurvePoint]
    error: Fault
    disk_full: str
    """The message of the error."""
    storage_missing_on: str
    """The host that cannot see the trial's folder."""


class TrialQueue(ABC):
    """Supplies the jobs to run, and receives their progress and outcomes."""

    lookahead = 200
    """At most this many jobs wait for resources. An autoscaler adds nodes for those that wait."""

    @abstractmethod
    def next_job(self) -> Job | None:
        """Return the next job, or None when there are no more."""

    @abstractmethod
    def progressed(self, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]) -> bool:
        """Return whether the trial should continue. After a restart, points may be repeated."""

    @abstractmethod
    def ended(self, spec: TrialSpec) -> None:
        """Record that the trial has finished, or has been stopped early."""

    @abstractmethod
    def failed(self, spec: TrialSpec, fault: Fault) -> None: ...

    def out_of_time(self) -> bool:
        return False

    def receive(self, job: Job, result: StepResult) -> bool:
        """Return whether the job should continue, or raise an error that ends the command."""
        if "storage_missing_on" in result:  # That node joined after the driver's checks.
            raise not_shared(job.folder.path, result["storage_missing_on"])
        if "disk_full" in result:
            raise DiskFullError(f"{result['disk_full']} The same command then continues.")
        if "error" in result:
            self.failed(job.spec, result["error"])
            return False
        continues = self.progressed(job.spec, result["user_steps"], result["points"])
        if continues and not result["done"]:
            return True
        self.ended(job.spec)
        return False


class Backend(Protocol):
    """Runs jobs: in this process, or on Ray."""

    @property
    def name(self) -> BackendName: ...

    @property
    def gpus_per_learner(self) -> float: ...

    def check_capacity(self, job: Job) -> None:
        """Raise an InputError if the job could never start."""

    def run(self, queue: TrialQueue) -> None:
        """Run every job in the queue. One job's failure does not stop the others."""


def restart_note(job: Job, failures: int, fault: Fault) -> str:
    return (
        f"Restarting {job.spec.algorithm} seed {job.spec.seed} from its checkpoint "
        f"({failures} of {MAX_RESTARTS}): {fault.summary}"
    )


def points_of(
    evaluation: Evaluation, user_steps: Sequence[int], train_metrics: Mapping[str, float]
) -> list[CurvePoint]:
    """Make curve points at `user_steps` from an evaluation and the learner's latest metrics."""
    values = {name: estimate["mean"] for name, estimate in evaluation.metrics.items()}
    return [
        CurvePoint(user_steps=steps, values={**values, **train_metrics}) for steps in user_steps
    ]
