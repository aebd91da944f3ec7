"""Runs the study of estimators. Each condition is a cached Ray task."""

from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Annotated, Self

from pydantic import Field, model_validator

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Seed
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.settings import MAX_USERS
from kuaisim.extras.studies.estimators.findings import EstimatorFindings
from kuaisim.extras.studies.estimators.measurement import Condition, measure
from kuaisim.extras.studies.results import StudyResult, publish
from kuaisim.extras.studies.worlds import synthetic_world
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.execution.cached_tasks import CachedTask, run_cached
from kuaisim.platform.execution.driver import ProgressReporter, open_driver
from kuaisim.simulator.simulator import load_simulator

_REVISION = 1
"""Raise it when a change to the code alters the scores. Stored ones are then redone."""
_FACTORS = {"episodes": "episodes", "epsilon": "epsilons", "slate_size": "slate_sizes"}
"""What varies, with the setting that lists its values."""
Episodes = Annotated[int, Field(ge=2, le=MAX_USERS)]


class EstimatorsStudy(RunConfig):
    """Each of the three lists is tried in turn, with the other two at their middle values."""

    name: str = "estimators-study"
    episodes: list[Episodes] = Field([500, 2000, 8000], min_length=1, max_length=20)
    """The sizes of a log."""
    epsilons: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        [0.2, 0.5, 1], min_length=1, max_length=20
    )
    """The logging policy's probabilities of a uniformly drawn item in a slot."""
    slate_sizes: list[Annotated[int, Field(ge=1, le=50)]] = Field(
        [1, 3, 6], min_length=1, max_length=20
    )
    """The numbers of items in a slate."""
    items: int = Field(20, ge=2)
    """The policies choose among this many of the most logged items."""
    requests: int = Field(1, ge=1, le=20)
    """The requests of an episode. With one, `pdis` is `ips`."""
    rho: float = Field(0.2, ge=0, le=1)
    """Above 0, an item's reward depends on its slate, which biases some estimators."""
    repeats: int = Field(20, ge=2, le=10_000)
    """The number of logs for each condition."""
    true_episodes: Episodes = 50_000
    """A target's true value is its mean over this many episodes of its own."""
    seed: Seed = 0
    """The seed of all the episodes."""

    @model_validator(mode="after")
    def _has_enough_items(self) -> Self:
        if max(self.slate_sizes) >= self.items:
            raise InputError("items must be more than the largest of slate_sizes. Raise it.")
        return self

    def conditions(self) -> dict[str, list[Condition]]:
        """For each factor, list the conditions that vary it around the middle one."""
        values = {factor: sorted({*getattr(self, key)}) for factor, key in _FACTORS.items()}
        fixed = self.model_dump(
            include={"items", "requests", "rho", "repeats", "true_episodes", "seed"}
        )
        middle = {factor: choices[len(choices) // 2] for factor, choices in values.items()}
        base = Condition(**middle, **fixed)
        return {
            factor: [replace(base, **{factor: value}) for value in choices]
            for factor, choices in values.items()
        }


def run_study(
    folder: str | None, study: EstimatorsStudy, reporter: ProgressReporter, rerun: bool
) -> StudyResult:
    simulator = load_simulator(folder) if folder else synthetic_world(SyntheticLog()).truth
    assert simulator is not None
    varied = study.conditions()
    conditions = list(dict.fromkeys(chain(*varied.values())))
    tasks = [
        CachedTask(
            ", ".join(f"{factor} {getattr(condition, factor)}" for factor in _FACTORS),
            {"simulator": simulator.checksum, "version": _REVISION, **asdict(condition)},
            partial(measure, condition),
        )
        for condition in conditions
    ]
    with open_driver(study, reporter) as driver:
        done = run_cached(driver, "conditions", tasks, rerun, lambda waiting: [simulator])
        if done.failures:
            return StudyResult.failed(done.failures)
        results = dict(zip(conditions, done.results, strict=True))
        findings = EstimatorFindings(varied, results, simulator.name)
        return publish(driver, findings, simulator.checksum[:16])
