"""An experiment as trials, each identified by what decides its result."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import digest
from kuaisim.envs.registry import make, task_named
from kuaisim.evaluation.evaluate import evaluate
from kuaisim.evaluation.external_rankers import is_fixed, is_ranker
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.search_spaces import Key, Space, Values, describe, grid_points, named
from kuaisim.platform.execution.identity import (
    Identity,
    identity_of,
    revisions_of,
    sources_of,
    user_code,
)
from kuaisim.simulator.simulator import Simulator

MAX_TRIALS = 10_000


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
    evaluation: dict[str, Any]
    env_runners: int
    """At least 1, since one runner or learner gives the same numbers locally and remotely."""
    learners: int
    plugin_sources: dict[str, str]
    """A digest of each of the user's classes, functions and tables, by the key that names it."""
    revisions: dict[str, int]
    """The revisions of the algorithm, the task and the metrics."""
    identity: Identity
    """The other fields, in the form from which the id is made."""

    @cached_property
    def id(self) -> str:
        return digest(self.identity)[:16]

    @property
    def description(self) -> dict[str, Any]:
        """What a result and an MLflow run record of it, with every setting."""
        return {key: getattr(self, key) for key in self.__dataclass_fields__ if key != "identity"}

    @cached_property
    def is_fixed(self) -> bool:
        """A reference or a ranker, which is only evaluated."""
        return is_fixed(self.algorithm)

    @property
    def grid(self) -> list[int]:
        """The user-steps at which it is evaluated."""
        return [*range(0, self.user_steps, self.evaluation["every"]), self.user_steps]

    @property
    def cohort(self) -> dict[str, int]:
        return {key: self.evaluation[key] for key in ("users", "seed")}


class PlannedTrial(NamedTuple):
    label: str
    spec: TrialSpec
    env_cell: dict[str, Any]
    """Its values of the env's grid. Trials of different ones are not comparable."""

    @property
    def row(self) -> str:
        """The label, less its env's cell."""
        return self.label.replace("".join(f" {it}" for it in describe(self.env_cell)), "", 1)

    @property
    def name(self) -> str:
        return f"{self.label} seed {self.spec.seed}"


def grids(experiment: Experiment) -> dict[str, list[Values]]:
    """The cells of each label."""
    found = {label: grid_points(_grid_of(experiment, label)) for label in experiment.algorithms}
    if (count := sum(map(len, found.values())) * len(experiment.seeds)) > MAX_TRIALS:
        raise InputError(
            f"that makes {count:,} trials, and the limit is {MAX_TRIALS:,}. "
            "Use fewer seeds, algorithms or grid values."
        )
    return found


def plan(experiment: Experiment, simulator: Simulator) -> list[PlannedTrial]:
    """Each cell of each label, with each seed. Labels with the same settings share their trials."""
    trials = []
    for label, grid in grids(experiment).items():
        for cell in grid:
            env_cell = named({key: value for key, value in cell.items() if key[0] == "env"})
            specs = specs_of(experiment.only(label, cell), simulator)
            trials += [PlannedTrial(label_of(label, cell), spec, env_cell) for spec in specs]
    return trials


def label_of(label: str, cell: Values) -> str:
    return " ".join([label, *describe(named(cell))])


def specs_of(single: Experiment, simulator: Simulator) -> list[TrialSpec]:
    """For each seed of an experiment that has one label and no search spaces."""
    ((algorithm, settings),) = single.entries.values()
    resources, task, learns = single.resources, task_named(single.task), not is_fixed(algorithm)
    groups = {
        "env": task.settings_on(simulator, single.env),
        "settings": settings,
        "evaluation": single.evaluation,
    }
    described: dict[str, Any] = {
        "simulator_checksum": simulator.checksum,
        "task": single.task,
        "env_id": task.env_id,
        "algorithm": algorithm,
        "user_steps": single.user_steps,
        "env_runners": max(1, resources.env_runners) if learns else 1,
        "learners": max(1, resources.learners) if learns else 1,
        **{name: group.model_dump() for name, group in groups.items()},
    }
    described["plugin_sources"] = sources_of(user_code(described))
    identifying = described | {name: group.identifying_values() for name, group in groups.items()}
    revisions = revisions_of(algorithm, single.task)
    identity = identity_of(identifying, revisions)
    return [
        TrialSpec(**described, seed=seed, revisions=revisions, identity=identity | {"seed": seed})
        for seed in single.seeds
    ]


def check_against(simulator: Simulator, experiment: Experiment) -> list[str]:
    """What the file alone could not tell, such as the behaviours' names. Gives warnings."""
    checked, notes = [], []
    rankers: set[str] = set()
    for label in experiment.algorithms:
        for single in experiment.corners(label):
            where = "env"
            try:
                if (env := single.env or {}) not in checked:
                    notes += make(single.task, simulator, users=1, **env).notes()
                    checked.append(env)
                where = f"algorithms.{label}.reward"
                reward = single.entries[label].settings.model_dump().get("reward")
                simulator.catalogue.behaviours.weights(reward or {})
                where, name = f"algorithms.{label}", single.entries[label].algorithm
                if is_ranker(name) and name not in rankers:
                    notes += evaluate(name, simulator, single.task, users=128, **env).notes
                    rankers.add(name)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
    return list(dict.fromkeys(notes))


def _grid_of(experiment: Experiment, label: str) -> dict[Key, Space]:
    spaces = experiment.spaces(label)
    for key, space in spaces.items():
        if space.kind != "grid":
            raise InputError(
                f"{'.'.join(key)}: {space.kind} is a space to search. Use `kuaisim sweep`, "
                "or write {grid: [...]} to run every value."
            )
    return spaces
