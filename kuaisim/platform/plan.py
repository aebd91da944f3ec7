"""An experiment as trials, each identified by what decides its result."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from kuaisim.algorithms.evaluation import evaluate
from kuaisim.algorithms.rankers import digest_of, is_fixed, is_ranker, is_score_table
from kuaisim.determinism import digest
from kuaisim.envs.registry import make, task_named
from kuaisim.errors import InputError
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.spaces import Key, Space, Values, cells, describe, named
from kuaisim.plugins import is_plugin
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
    evaluation: dict[str, int]
    env_runners: int
    """At least 1, since one runner or learner gives the same numbers locally and remotely."""
    learners: int
    plugin_sources: dict[str, str]
    """A digest of each of the user's classes, functions and tables, by the key that names it."""

    @property
    def id(self) -> str:
        return digest(asdict(self))[:16]

    @property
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


class Planned(NamedTuple):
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
    found = {label: cells(_grid_of(experiment, label)) for label in experiment.algorithms}
    if (count := sum(map(len, found.values())) * len(experiment.seeds)) > MAX_TRIALS:
        raise InputError(
            f"that makes {count:,} trials, and the limit is {MAX_TRIALS:,}. "
            "Use fewer seeds, algorithms or grid values."
        )
    return found


def plan(experiment: Experiment, simulator: Simulator) -> list[Planned]:
    """Each cell of each label, with each seed. Labels with the same settings share their trials."""
    trials = []
    for label, grid in grids(experiment).items():
        for cell in grid:
            name = " ".join([label, *describe(named(cell))])
            env_cell = named({key: value for key, value in cell.items() if key[0] == "env"})
            specs = specs_of(experiment.only(label, cell), simulator)
            trials += [Planned(name, spec, env_cell) for spec in specs]
    return trials


def specs_of(single: Experiment, simulator: Simulator) -> list[TrialSpec]:
    """For each seed of an experiment that has one label and no search spaces."""
    ((algorithm, settings),) = single.entries.values()
    resources = single.resources
    env = task_named(single.task).settings_on(simulator, single.env).model_dump()
    learns, names = not is_fixed(algorithm), {"algorithm": algorithm, **env}
    own = {key: name for key, name in names.items() if is_plugin(name) or is_score_table(str(name))}
    sources = {key: digest_of(name) for key, name in own.items()}
    return [
        TrialSpec(
            simulator_checksum=simulator.checksum,
            task=single.task,
            env_id=task_named(single.task).env_id,
            env=env,
            algorithm=algorithm,
            settings=settings,
            seed=seed,
            user_steps=single.user_steps,
            evaluation=single.evaluation.model_dump(),
            env_runners=max(1, resources.env_runners) if learns else 1,
            learners=max(1, resources.learners) if learns else 1,
            plugin_sources=sources,
        )
        for seed in single.seeds
    ]


def check_against(simulator: Simulator, experiment: Experiment) -> list[str]:
    """What the file alone could not tell, such as the behaviours' names. Gives rankers' notes."""
    checked, notes = [], {}
    for label in experiment.algorithms:
        for single in experiment.corners(label):
            where = "env"
            try:
                if (env := single.env or {}) not in checked:
                    make(single.task, simulator, users=1, **env)
                    checked.append(env)
                where = f"algorithms.{label}.reward"
                reward = single.entries[label].settings.get("reward")
                simulator.catalogue.behaviours.weights(reward or {})
                where, name = f"algorithms.{label}", single.entries[label].algorithm
                if is_ranker(name) and name not in notes:
                    notes[name] = evaluate(name, simulator, single.task, users=128, **env).notes
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
    return [note for each in notes.values() for note in each]


def _grid_of(experiment: Experiment, label: str) -> dict[Key, Space]:
    spaces = experiment.spaces(label)
    for key, space in spaces.items():
        if space.kind != "grid":
            raise InputError(
                f"{'.'.join(key)}: {space.kind} is a space to search. Use `kuaisim sweep`, "
                "or write {grid: [...]} to run every value."
            )
    return spaces
