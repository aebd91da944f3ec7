"""An experiment as trials, each identified by what decides its result."""

from dataclasses import asdict, dataclass
from typing import Any

from kuaisim.algorithms.references import REFERENCE_NAMES
from kuaisim.determinism import digest
from kuaisim.envs.registry import task_named
from kuaisim.platform.experiment import Experiment
from kuaisim.plugins import is_plugin, source_digest


@dataclass(frozen=True)
class TrialSpec:
    """Labels, paths and GPUs are not here: they change no number."""

    simulator_checksum: str
    task: str
    env_id: str
    env: dict[str, Any]
    algorithm: str
    settings: dict[str, Any]
    seed: int
    user_steps: int
    evaluation: dict[str, int]
    env_runners: int
    """At least 1, since one runner or learner gives the same numbers locally and remotely."""
    learners: int
    plugin_sources: dict[str, str]
    """A digest of each class of the user's own, by the key that names it."""

    @property
    def id(self) -> str:
        return digest(asdict(self))[:16]

    @property
    def is_reference(self) -> bool:
        return self.algorithm in REFERENCE_NAMES

    @property
    def grid(self) -> list[int]:
        """The user-steps at which it is evaluated."""
        return [*range(0, self.user_steps, self.evaluation["every"]), self.user_steps]

    @property
    def cohort(self) -> dict[str, int]:
        return {key: self.evaluation[key] for key in ("users", "seed")}


def plan(experiment: Experiment, simulator_checksum: str) -> list[tuple[str, TrialSpec]]:
    """Each label with each seed. Two labels with the same settings share their trials."""
    resources, env, trials = experiment.resources, experiment.env_settings, []
    for label, (algorithm, settings) in experiment.entries.items():
        learns, named = algorithm not in REFERENCE_NAMES, {"algorithm": algorithm, **env}
        sources = {key: source_digest(name) for key, name in named.items() if is_plugin(name)}
        for seed in experiment.seeds:
            spec = TrialSpec(
                simulator_checksum=simulator_checksum,
                task=experiment.task,
                env_id=task_named(experiment.task).env_id,
                env=env,
                algorithm=algorithm,
                settings=settings,
                seed=seed,
                user_steps=experiment.user_steps,
                evaluation=experiment.evaluation.model_dump(),
                env_runners=max(1, resources.env_runners) if learns else 1,
                learners=max(1, resources.learners) if learns else 1,
                plugin_sources=sources,
            )
            trials.append((label, spec))
    return trials
