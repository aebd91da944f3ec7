"""A trial's work as the driver hands it out. Nothing here imports Ray."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kuaisim.core.errors import Fault
from kuaisim.core.paths import Location
from kuaisim.evaluation.evaluate import Evaluation
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.layout import CurvePoint, TrialFolder


@dataclass(frozen=True)
class Job:
    """A trial that trains, and where and on what it runs."""

    spec: TrialSpec
    simulator: Location
    folder: TrialFolder
    env_runners: int
    learners: int
    gpus_per_learner: float
    checkpoint_seconds: float


class TrialQueue(ABC):
    """Which jobs to run, and what to make of them."""

    lookahead = 200
    """The most jobs that wait for resources. They are what makes a cluster scale up."""

    @abstractmethod
    def next_job(self) -> Job | None:
        """None when there are no more."""

    @abstractmethod
    def progressed(self, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]) -> bool:
        """Whether the trial should go on. After a restart, points come again."""

    @abstractmethod
    def ended(self, spec: TrialSpec) -> None:
        """It finished, or was told not to go on."""

    @abstractmethod
    def failed(self, spec: TrialSpec, fault: Fault) -> None: ...

    def out_of_time(self) -> bool:
        return False


def points_of(
    evaluation: Evaluation, user_steps: Sequence[int], reported: Mapping[str, float]
) -> list[CurvePoint]:
    """An evaluation, with what the learner last `reported`, as these points of a curve."""
    values = {name: estimate["mean"] for name, estimate in evaluation.metrics.items()}
    return [CurvePoint(user_steps=steps, values={**values, **reported}) for steps in user_steps]
