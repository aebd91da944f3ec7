"""An experiment file: its schema, and how it is read with `key=value` overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pandas as pd
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, model_validator

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.registry import ALGORITHMS, algorithm_named
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.settings import Neutral, Seed, Seeds, Settings, cause, read_yaml
from kuaisim.envs.registry import TASKS, task_named
from kuaisim.evaluation.evaluate import HELD_OUT, ScoringSettings
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.config.search_spaces import (
    Key,
    Space,
    Values,
    filled,
    grid_points,
    named,
    spaces_in,
)
from kuaisim.policies.registry import BASELINE_NAMES, BASELINES
from kuaisim.policies.resolve import is_evaluation_only
from kuaisim.policies.saved import FORMAT as POLICY_FORMAT
from kuaisim.simulator.fit import FitSettings

MAX_CURVE_POINTS = 1000


class Schedule(ScoringSettings):
    every: int = Field(100_000, ge=1)
    """The user-steps between the points of the learning curve, which may have up to 1,000."""
    simulator: Annotated[str | None, Neutral(None)] = None
    """The folder or URI of another simulator of the same items, in which every policy is scored.
    Learners train, and baselines are made, in the experiment's own. With `held_out`, they are
    scored on the real ratings of the people whom the subset `jester-v1` keeps out of the fit."""


class Sweep(Settings):
    """How `kuaisim sweep` searches. `kuaisim run` ignores it."""

    search: Literal["random", "grid", "optuna"] = "random"
    """`random` draws the settings, `grid` takes their combinations in order, and `optuna` uses TPE
    after 5 scores."""
    trials: int | None = Field(None, ge=1, le=1000)
    """The trials for each searched label. The default is 20, or every point of a larger grid."""
    minutes: float | None = Field(None, gt=0)
    """The time limit of the whole search, summed over all the commands that continue it."""
    asha: bool = True
    """Whether to stop the worse half of the trials at an eighth, a quarter and a half of
    `user_steps`."""
    seed: Seed = 0
    """The seed of the draws, and of the search's training and evaluation."""


class AlgorithmEntry(NamedTuple):
    algorithm: str
    settings: Settings


class Experiment(RunConfig):
    simulator: str | None = None
    """A folder or URI from `kuaisim fit`. Give either this or `data`."""
    data: str | None = None
    """A log to use in place of `simulator`. It is fitted once, and the fit is kept in `storage`."""
    fit: dict[str, Any] | None = None
    """The options of `kuaisim fit` with which `data` is fitted. Any of them may be a grid."""
    task: str
    """`listwise`, `session` or `retention`."""
    env: dict[str, Any] | None = None
    """The task's settings."""
    algorithms: dict[str, dict[str, Any] | None] = Field(min_length=1)
    """Maps each label to its settings. The label is also the algorithm, unless the setting
    `algorithm` names one, a `package.module:Class`, or any policy that `evaluate` takes."""
    seeds: Seeds = Field([0])
    """The training seeds. Every algorithm runs once with each."""
    user_steps: int = Field(1_000_000, ge=1)
    """The length of each run. A user-step is one request of one user."""
    evaluation: Schedule = Schedule()
    """How often and on how many users the policies are evaluated."""
    sweep: Sweep = Sweep()
    """How `kuaisim sweep` searches. `kuaisim run` ignores it."""

    def spaces(self, label: str | None = None) -> dict[Key, Space]:
        """The env's search spaces, and those of this label if one is given."""
        spaces = dict(spaces_in(self.env, ("env",)))
        if label is not None:
            spaces.update(spaces_in(self.algorithms[label], ("algorithms", label)))
        return spaces

    @property
    def fit_settings(self) -> FitSettings:
        return FitSettings.parse(self.fit, "fit")

    def by_fit(self) -> list[tuple[dict[str, Any], Self]]:
        """Each point of the grid under `fit`, with the experiment that has only that fit."""
        spaces = dict(spaces_in(self.fit, ("fit",)))
        if not spaces:
            return [({}, self)]
        for key, space in spaces.items():
            if space.kind != "grid" or not self.data:
                raise InputError(
                    f"{'.'.join(key)}: a fit can vary only as {{grid: [...]}}, and with `data`."
                )
        document = self.model_dump()
        return [
            (named(point), self.parse(filled(document, point))) for point in grid_points(spaces)
        ]

    def only(self, label: str, values: Values, **changes: Any) -> Self:
        """One label's experiment, with a value in place of each of its search spaces.

        That label comes first. After it come only the labels that it starts from.
        """
        document = filled(self.model_dump(), values)
        rows = document["algorithms"]
        document["algorithms"] = {name: rows[name] for name in lineage(rows, label)}
        return self.parse(document | changes)

    def representatives(self, label: str) -> list[Self]:
        """Experiments that cover a label's search spaces: a base one, then each space varied."""
        spaces = self.spaces(label)
        base = {key: space.test_values[0] for key, space in spaces.items()}
        changes = [{key: value} for key, space in spaces.items() for value in space.test_values[1:]]
        return [self.only(label, base | change) for change in ({}, *changes)]

    @property
    def entries(self) -> dict[str, AlgorithmEntry]:
        return {label: self.entry(label) for label in self.algorithms}

    def entry(self, label: str) -> AlgorithmEntry:
        given = self.algorithms[label] or {}
        name, where = str(given.get("algorithm", label)), f"algorithms.{label}"
        values = {key: value for key, value in given.items() if key != "algorithm"}
        try:
            if name in BASELINE_NAMES:
                is_policy = name in BASELINES[self.task].policies
            else:
                is_policy = is_evaluation_only(name)
            learner_type = None if is_policy else self._learner_type(name)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if learner_type is None:
            return AlgorithmEntry(name, Settings.parse(values, where))
        if isinstance(values.get("init"), str) and values["init"]:
            inherited = self._settings_of_start(label, values["init"])
            keys = {*learner_type.network_settings} & {*learner_type.settings_type.model_fields}
            values = {key: value for key, value in inherited.items() if key in keys} | values
        settings = learner_type.settings_for(self.task, values, where)
        if settings.reward and self.task == "retention" and not learner_type.reads_feedback:
            raise InputError(
                f"{where}.reward: on the retention task {name} learns from return days alone, "
                "so these weights would change nothing. Remove them, or use rlur or gfn4retention."
            )
        return AlgorithmEntry(name, settings)

    def _settings_of_start(self, label: str, init: str) -> dict[str, Any]:
        where = f"algorithms.{label}.init"
        if len(lineage(self.algorithms, label)) > 1:
            start = self.entry(init)
            if is_evaluation_only(start.algorithm):
                raise InputError(
                    f"{where}: {init} is not trained here. Name a learner's label, or a saved "
                    "policy's folder."
                )
            return start.settings.model_dump()
        if "/" not in init and not Location.of(init).exists():
            raise InputError(
                f"{where}: {init!r} is neither a label of this experiment nor a folder. Add it "
                "under `algorithms`, or give a saved policy's folder."
            )
        try:
            return dict(POLICY_FORMAT.manifest(Location.of(init))["about"]["settings"])
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _learner_type(self, name: str) -> type[Algorithm]:
        suitable = [key for key, kind in ALGORITHMS.items() if kind.fits(self.task)]
        suitable += BASELINES[self.task].policies
        if name in BASELINE_NAMES:
            tasks = [task for task in TASKS if name in BASELINES[task].policies]
        elif name in ALGORITHMS or ":" in name:
            learner_type = algorithm_named(name)
            tasks = [task for task in TASKS if learner_type.fits(task)]
            if self.task in tasks:
                return learner_type
        else:
            raise unknown("algorithm", name, suitable)
        raise InputError(
            f"{name} does not fit the {self.task} task; it is for {' and '.join(tasks) or 'none'}. "
            f"These do fit: {', '.join(suitable)}."
        )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if bool(self.simulator) == bool(self.data):
            raise InputError(
                "give either `simulator` (a folder from `kuaisim fit`) or `data` (a log), "
                "in the file or as simulator=PATH after it."
            )
        if isinstance((self.env or {}).get("candidates"), pd.DataFrame):
            raise InputError(
                "env.candidates: an experiment needs a file. Save the DataFrame as one."
            )
        if self.user_steps > MAX_CURVE_POINTS * self.evaluation.every:
            raise InputError(
                f"evaluation.every: that makes over {MAX_CURVE_POINTS} evaluations a run. "
                f"Raise it to at least {-(-self.user_steps // MAX_CURVE_POINTS)}."
            )
        _ = [single.fit_settings for _, single in self.by_fit()]
        holds_out = self.data and (self.fit or {}).get("subset") == "jester-v1"
        if self.evaluation.simulator == HELD_OUT and not holds_out:
            raise InputError(
                f"evaluation.simulator: {HELD_OUT} needs `data` with fit.subset=jester-v1. For a "
                f"folder of that name, write ./{HELD_OUT}."
            )
        if any(self.spaces(label) for label in self.algorithms):
            _ = [self.representatives(label) for label in self.algorithms]
        else:
            _ = task_named(self.task).settings_type.parse(self.env, "env"), self.entries
        return self


def lineage(rows: Mapping[str, dict[str, Any] | None], label: str) -> list[str]:
    """Return the label, then the label that it starts from, and so on."""
    labels = [label]
    while True:
        where, init = f"algorithms.{labels[-1]}.init", (rows[labels[-1]] or {}).get("init")
        if not (isinstance(init, str) and init in rows):
            return labels
        if init in labels:
            raise InputError(
                f"{where}: {' starts from '.join([*labels[labels.index(init) :], init])}, so none "
                "can be trained first. Remove an `init`."
            )
        if any(spaces_in(rows[init], ("algorithms", init))):
            raise InputError(
                f"{where}: {init} has a grid or a search space, so it is not one policy. Give it "
                "single values, or search it in an experiment of its own."
            )
        labels.append(init)


_TEXT_KEYS = ("name", "simulator", "data", "storage", "tracking", "user", "evaluation.simulator")
_OTHER_SOURCE = {"simulator": "data", "data": "simulator"}


def ready_folder() -> Path:
    """Return the folder of the experiment files that come with kuaisim."""
    # A wheel holds the files in the package. A checkout or a job's upload holds them beside it.
    package = Path(__file__).parents[2]
    return package / "ready" if (package / "ready").is_dir() else package.parent / "experiments"


def load_experiment(path: PathLike, overrides: Sequence[str] = ()) -> Experiment:
    """Load and validate the file. There is no interpolation: `${name}` stays as it is."""
    config = read_yaml(Location.of(path), "experiment file")
    for override in overrides:
        key = _apply(override, config)
        if key in _OTHER_SOURCE and not override.endswith("=null"):
            config[_OTHER_SOURCE[key]] = None
    try:
        return Experiment.parse(OmegaConf.to_container(config))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def changed_experiment(path: PathLike | None, changes: Mapping[str, Any]) -> Experiment:
    """Validate a file, or nothing, with new values at these dotted keys."""
    config = OmegaConf.create() if path is None else read_yaml(Location.of(path), "experiment file")
    for key, value in changes.items():
        try:
            _replace(config, key, value)
        except OmegaConfBaseException as error:
            raise InputError(
                f"{key}: {cause(error)}. An experiment holds numbers, text, lists, dicts and "
                "plug-ins. Save a table as a file, and give its path."
            ) from None
        if key in _OTHER_SOURCE and value is not None and _OTHER_SOURCE[key] not in changes:
            config[_OTHER_SOURCE[key]] = None
    return Experiment.parse(OmegaConf.to_container(config))


def as_yaml(document: dict[str, Any]) -> str:
    """Write YAML that `load_experiment` reads back as the same document."""
    return OmegaConf.to_yaml(OmegaConf.create(document))


def env_overrides(task: str, overrides: Sequence[str]) -> dict[str, Any]:
    """The env settings that overrides such as `env.rho=0` give."""
    prefixed = [f"env.{override.removeprefix('env.')}" for override in overrides]
    given = as_mapping(prefixed).get("env", {})
    return task_named(task).settings_type.parse(given, "env").model_dump(exclude_unset=True)


def as_mapping(overrides: Sequence[str], start: Mapping[str, Any] | None = None) -> Any:
    config = OmegaConf.create(dict(start or {}))
    for override in overrides:
        _apply(override, config)
    return OmegaConf.to_container(config)


def _apply(override: str, config: DictConfig) -> str:
    """Replace what is at the override's key, and return the key."""
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"{override!r} is not an override. Write key=value, with no spaces.")
    try:
        _replace(config, key, _value(key, text))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise InputError(
            f"the override {override!r} cannot be used: {cause(error)}. Write the value as YAML, "
            "with a space after each colon, as in 'algorithms={ddpg: {gamma: 0}}'."
        ) from None
    return key


def _replace(config: DictConfig, key: str, value: object) -> None:
    """Set a dotted key. A plug-in that is given by its name alone keeps it beside a new option."""
    parent = key.rpartition(".")[0]
    name = OmegaConf.select(config, parent) if "." in parent else None
    if isinstance(name, str):
        OmegaConf.update(config, parent, {"name": name}, merge=False)
    OmegaConf.update(config, key, value, merge=False)


def _value(key: str, text: str) -> object:
    if key in _TEXT_KEYS and text != "null":
        return text  # As YAML, 007 would be 7.
    parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    assert isinstance(parsed, dict)
    return parsed["value"]
