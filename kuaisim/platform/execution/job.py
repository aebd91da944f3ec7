"""A trial's work as the driver hands it out. Nothing here imports Ray."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kuaisim.core.errors import Fault
from kuaisim.core.paths import Location
from kuaisim.core.plugins.sources import SentPlugins
from kuaisim.evaluation.evaluate import Evaluation
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.layout import CurvePoint, TrialFolder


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


def points_of(
    evaluation: Evaluation, user_steps: Sequence[int], train_metrics: Mapping[str, float]
) -> list[CurvePoint]:
    """Make curve points at `user_steps` from an evaluation and the learner's latest metrics."""
    values = {name: estimate["mean"] for name, estimate in evaluation.metrics.items()}
    return [
        CurvePoint(user_steps=steps, values={**values, **train_metrics}) for steps in user_steps
    ]
