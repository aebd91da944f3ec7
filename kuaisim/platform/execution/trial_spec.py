"""An experiment as trials, each of which is identified by everything that decides its result.

Two rules keep the ids of stored trials from changing without cause. A setting that was added later
is left out while it has its `Neutral` value, and a revision of 1 is left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS
from kuaisim.algorithms.settings import data_of, init_of
from kuaisim.algorithms.training.offline import data_checksum
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.core.plugins.sources import plugins_in
from kuaisim.core.seeding import digest
from kuaisim.envs import metrics
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.elsewhere import replays_people
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.config.search_spaces import Key, Space, Values, describe, grid_points, named
from kuaisim.policies import baselines
from kuaisim.policies.resolve import digest_of, is_built_in, is_evaluation_only
from kuaisim.policies.saved import policy_checksum
from kuaisim.ranking.candidate_table import candidates_digest
from kuaisim.simulator.simulator import Simulator

Identity = dict[str, Any]
_RULE_KEYS = {"env.leave": "leave", "env.returns": "returns"}
"""The keys under which release 0.1.0 recorded these two."""


def revisions_of(algorithm: str | None, task: str) -> dict[str, int]:
    """The present revision of each part of the code that decides a trial's result."""
    if algorithm is None or is_evaluation_only(algorithm):
        revision = baselines.REVISIONS.get(algorithm or "", 1)
    else:
        revision = algorithm_named(algorithm).revision
    return {"algorithm": revision, "task": task_named(task).revision, "metrics": metrics.REVISION}


def user_code(trial: Mapping[str, Any]) -> dict[str, str]:
    """The plug-ins, tables and saved policies that a trial's record names, by their keys."""
    nested = plugins_in({group: trial[group] for group in ("env", "settings", "evaluation")})
    names = {_RULE_KEYS.get(key, key): name for key, name in nested.items()}
    if not is_built_in(trial["algorithm"]):
        names["algorithm"] = trial["algorithm"]
    return names


MAX_TRIALS = 10_000
_OFFLINE_KEYS = ("retrieval", "workers")


@dataclass(frozen=True)
class TrialSpec:
    """Everything that decides a trial's result. Labels, paths and GPUs are not part of it."""

    simulator_checksum: str
    task: str
    env_id: str
    env: dict[str, Any]
    algorithm: str
    settings: dict[str, Any]
    seed: int
    user_steps: int
    evaluation: dict[str, Any]
    """Its `simulator`, if it has one, is a checksum."""
    env_runners: int
    """At least 1, since one runner or learner gives the same numbers locally and remotely."""
    learners: int
    execution: dict[str, Any]
    """Whichever of `workers`, `compile`, `overlap` and indexed `retrieval` apply. For an offline
    learner, `data` is `log` or the checksum of its trajectories. `init` is a digest of the policy
    or the label that it starts from."""
    plugin_sources: dict[str, str]
    """A digest of each of the user's classes, functions and tables, by the key that names it."""
    revisions: dict[str, int]
    """The revisions of the algorithm, the task and the metrics."""
    identity: Identity
    """The other fields, in the form from which the id is made."""
    start: "TrialSpec | None" = None
    """The trial whose policy this one starts from, if `init` is a label. It has the same seed."""

    @cached_property
    def id(self) -> str:
        return digest(self.identity)[:16]

    @property
    def record(self) -> dict[str, Any]:
        """The fields that a result and an MLflow run record, with every setting."""
        left_out = ["identity", "start"]
        if not self.execution:
            left_out.append("execution")
        return {key: getattr(self, key) for key in self.__dataclass_fields__ if key not in left_out}

    @property
    def candidates_digest(self) -> str | None:
        """The digest of the env's table of candidates. The identity has it in place of the path."""
        found = self.identity["env"].get("candidates")
        return found if isinstance(found, str) else None

    @property
    def data(self) -> str | None:
        return self.execution.get("data")

    @property
    def depth(self) -> int:
        """How many trials must finish, one after another, before this one can begin."""
        return 0 if self.start is None else 1 + self.start.depth

    @cached_property
    def is_evaluation_only(self) -> bool:
        """Whether `algorithm` is a finished policy, which is evaluated and not trained."""
        return is_evaluation_only(self.algorithm)

    @property
    def is_always_evaluated(self) -> bool:
        """Whether it only evaluates, with a user's code or table. That is cheap to repeat."""
        return self.is_evaluation_only and bool(self.plugin_sources)

    @property
    def evaluation_steps(self) -> list[int]:
        """The user-steps at which the trial is evaluated."""
        return [*range(0, self.user_steps, self.evaluation["every"]), self.user_steps]

    @property
    def scored_in(self) -> str | None:
        """The checksum of the simulator that scores it, if that is not the one it trains in."""
        return self.evaluation.get("simulator")

    @property
    def evaluation_options(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.evaluation.items()
            if key not in ("every", "simulator") and value is not None
        }


class PlannedTrial(NamedTuple):
    label: str
    spec: TrialSpec
    env_point: dict[str, Any]
    """Its point on the grid of fits and envs. Trials at different points are not comparable."""

    @property
    def row_label(self) -> str:
        """The label without the env's grid values."""
        return self.label.replace("".join(f" {value}" for value in describe(self.env_point)), "", 1)

    @property
    def name(self) -> str:
        return f"{self.label} seed {self.spec.seed}"


def grids(experiment: Experiment) -> dict[str, list[Values]]:
    found = {label: grid_points(_grid_of(experiment, label)) for label in experiment.algorithms}
    count = sum(map(len, found.values())) * len(experiment.seeds)
    if count > MAX_TRIALS:
        raise InputError(
            f"that makes {count:,} trials, and the limit is {MAX_TRIALS:,}. "
            "Use fewer seeds, algorithms or grid values."
        )
    return found


def plan(
    experiment: Experiment,
    simulator: Simulator,
    fit_point: dict[str, Any] | None = None,
    scored_in: Simulator | None = None,
) -> list[PlannedTrial]:
    """List a trial for each label, grid point and seed. Equal settings give equal specs."""
    trials = []
    for label, grid in grids(experiment).items():
        for point in grid:
            env_point = named({key: value for key, value in point.items() if key[0] == "env"})
            specs = specs_of(experiment.only(label, point), label, simulator, scored_in)
            name = label_of(label, point, fit_point)
            trials += [PlannedTrial(name, spec, (fit_point or {}) | env_point) for spec in specs]
    return trials


def label_of(label: str, point: Values, fit_point: dict[str, Any] | None = None) -> str:
    return " ".join([label, *describe((fit_point or {}) | named(point))])


def specs_of(
    single: Experiment, label: str, simulator: Simulator, scored_in: Simulator | None = None
) -> list[TrialSpec]:
    """Make a label's spec for each seed of an experiment that has no search spaces."""
    assert bool(scored_in) == bool(single.evaluation.simulator)
    evaluation = single.evaluation
    if scored_in is not None:
        is_other = scored_in.checksum != simulator.checksum
        changes: dict[str, Any] = {"simulator": scored_in.checksum if is_other else None}
        if is_other and replays_people(scored_in):
            changes["users"] = min(evaluation.users, scored_in.catalogue.n_users)
        evaluation = evaluation.model_copy(update=changes)
    algorithm, settings = single.entry(label)
    resources, task, data = single.resources, task_named(single.task), data_of(settings)
    samples = not (is_evaluation_only(algorithm) or data)
    env = task.settings_on(simulator, single.env)
    groups = {
        "env": env,
        "settings": settings,
        "evaluation": evaluation,
    }
    described: dict[str, Any] = {
        "simulator_checksum": simulator.checksum,
        "task": single.task,
        "env_id": task.env_id,
        "algorithm": algorithm,
        "user_steps": single.user_steps,
        "env_runners": max(1, resources.env_runners) if samples else 1,
        "learners": max(1, resources.learners) if samples else 1,
        **{name: group.model_dump() for name, group in groups.items()},
    }
    described["plugin_sources"] = {
        key: digest_of(name) for key, name in user_code(described).items()
    }
    if simulator.source_notes():  # Its checksum covers only the source with which it was fitted.
        described["plugin_sources"]["env.simulator"] = digest_of(simulator.model_name)
    if scored_in is not None and scored_in.source_notes():
        described["plugin_sources"]["evaluation.simulator"] = digest_of(scored_in.model_name)
    identifying = described | {name: group.identifying_values() for name, group in groups.items()}
    described["execution"] = _execution(algorithm, resources, env.is_indexed(simulator.n_items))
    if data:  # The content identifies it, wherever it is kept.
        found = {
            key: value for key, value in described["execution"].items() if key in _OFFLINE_KEYS
        }
        described["execution"] = found | {"data": data_checksum(data)}
        identifying["settings"]["data"] = described["execution"]["data"]
    init, starts = init_of(settings), {}
    if init:
        if init in single.algorithms:
            starts = {spec.seed: spec for spec in specs_of(single, init, simulator, scored_in)}
            # All the seeds of a row share its settings, so the digest leaves the seed out.
            origin = digest(starts[single.seeds[0]].identity | {"seed": None})[:16]
        else:
            origin = policy_checksum(init)
        described["execution"]["init"] = identifying["settings"]["init"] = origin
    identifying |= {"execution": described["execution"]} if described["execution"] else {}
    if isinstance(env.candidates, str):
        identifying["env"]["candidates"] = candidates_digest(env.candidates)
    revisions = revisions_of(algorithm, single.task)
    raised = {part: number for part, number in revisions.items() if number != 1}
    identity = identifying | ({"revisions": raised} if raised else {})
    return [
        TrialSpec(
            **described,
            seed=seed,
            revisions=revisions,
            identity=identity | {"seed": seed},
            start=starts.get(seed),
        )
        for seed in single.seeds
    ]


def _execution(algorithm: str, resources: Resources, is_indexed: bool) -> dict[str, Any]:
    """Return how a trial is run, where that changes its numbers."""
    if is_evaluation_only(algorithm):
        return {}
    found: dict[str, Any] = {"retrieval": "indexed"} if is_indexed else {}
    if algorithm in RLLIB_ALGORITHMS:
        return found
    if resources.workers:  # Even one counts, since on a GPU it draws other random numbers.
        found["workers"] = 1 if algorithm_named(algorithm).needs_whole_batch else resources.workers
    has_own_runner = resources.env_runners or resources.learners
    if is_plugin(algorithm) and not (has_own_runner or resources.workers or resources.compile):
        # A plug-in may keep state outside its weights, which a runner's copy of it would not share.
        found["shared_module"] = True
    return found | {name: True for name in ("compile", "overlap") if getattr(resources, name)}


def _grid_of(experiment: Experiment, label: str) -> dict[Key, Space]:
    spaces = experiment.spaces(label)
    for key, space in spaces.items():
        if space.kind != "grid":
            raise InputError(
                f"{'.'.join(key)}: {space.kind} is a space to search. Use `kuaisim sweep`, "
                "or write {grid: [...]} to run every value."
            )
    return spaces
