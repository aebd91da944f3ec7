"""The benchmark's settings, which are experiment files, and an algorithm's experiment on each."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kuaisim.algorithms.registry import ALGORITHMS, algorithm_named
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.envs.registry import TASKS
from kuaisim.platform.config.experiment import (
    Experiment,
    as_mapping,
    lineage,
    load_experiment,
    ready_folder,
)
from kuaisim.policies.registry import BASELINE_NAMES, BASELINES, gap_ends
from kuaisim.policies.resolve import is_evaluation_only

Rows = dict[str, dict[str, Any]]
"""An experiment's `algorithms`, in which every row names its algorithm."""

_FIXED_KEYS = {
    "algorithms": "Give the algorithm's settings with --set, as in --set lr=0.001.",
    "task": "Choose among the tasks with --task.",
    "name": "Each setting has its own. To keep results apart, give storage=FOLDER.",
}


@dataclass(frozen=True)
class Setting:
    file: Path
    defined: Experiment
    """The experiment as its file has it."""
    overrides: Sequence[str]
    source: str | None
    """Its log or its simulator, after `--data` and before any override."""

    @property
    def name(self) -> str:
        return self.file.stem

    @cached_property
    def experiment(self) -> Experiment:
        """The experiment with the user's overrides, which need suit only the settings that run."""
        return load_experiment(self.file, self.overrides)

    @property
    def task(self) -> str:
        return self.defined.task

    @property
    def rows(self) -> Rows:
        listed = self.defined.algorithms
        return {label: {"algorithm": label} | (row or {}) for label, row in listed.items()}

    @property
    def is_transfer(self) -> bool:
        """Whether it scores in another simulator. It is then left out of the aggregate."""
        return self.defined.evaluation.simulator is not None

    @property
    def unlisted_baselines(self) -> list[str]:
        """The baselines that its leaderboard has whether or not they are listed."""
        env = TASKS[self.task].settings_type.parse(self.defined.env)
        return BASELINES[self.task].always_shown(env.scenario)

    def supports(self, algorithm: str) -> bool:
        if algorithm in BASELINE_NAMES:
            return algorithm in (*self.unlisted_baselines, *BASELINES[self.task].optional)
        return is_evaluation_only(algorithm) or algorithm_named(algorithm).fits(self.task)

    @property
    def gap(self) -> tuple[str, str] | None:
        """The references that gap closed runs between."""
        algorithms = {row["algorithm"] for row in self.rows.values()}
        return gap_ends({*algorithms, *self.unlisted_baselines})

    def gap_rows(self) -> Rows:
        ends = self.gap or ()
        return {label: row for label, row in self.rows.items() if row["algorithm"] in ends}


def default_folder() -> Path:
    return ready_folder() / "benchmark"


def load_settings(
    folder: Path, overrides: Sequence[str] = (), data: Sequence[str] = ()
) -> list[Setting]:
    """Read the settings in the order of the tables' columns. `data` holds `NAME=FOLDER` texts."""
    for override in overrides:
        key = override.partition("=")[0].partition(".")[0]
        if key in _FIXED_KEYS:
            raise InputError(f"the benchmark takes no {override!r}. {_FIXED_KEYS[key]}")
    defined = {file: load_experiment(file) for file in sorted(folder.glob("*.yaml"))}
    if not defined:
        raise InputError(f"{folder} has no settings, which are experiment files that end in .yaml.")
    folders = _data_folders(data, [each.data for each in defined.values() if each.data])
    settings = []
    for file, experiment in defined.items():
        moved = [f"data={folders[experiment.data]}"] if experiment.data in folders else []
        source = folders.get(experiment.data, experiment.data or experiment.simulator)
        settings.append(Setting(file, experiment, [*moved, *overrides], source))

    def place(setting: Setting) -> tuple[int, bool]:
        return list(TASKS).index(setting.task), setting.name != setting.task

    return sorted(settings, key=place)


def _data_folders(given: Sequence[str], names: Sequence[str]) -> dict[str | None, str]:
    folders: dict[str | None, str] = {}
    for text in given:
        name, _, folder = text.partition("=")
        if not folder:
            choices = ", ".join(sorted(set(names)))
            raise InputError(f"--data: write NAME=FOLDER, not {text!r}. The names are: {choices}.")
        if name not in names:
            raise unknown("data set", name, sorted(set(names)))
        if not Path(folder).expanduser().exists():
            raise InputError(f"--data: {folder} does not exist. Give the folder that holds {name}.")
        folders[name] = folder
    return folders


def chosen(settings: Sequence[Setting], only: Sequence[str], tasks: Sequence[str]) -> list[Setting]:
    """Keep the named settings and those of the named tasks, or all if none is named."""
    only = [name.strip() for text in only for name in text.split(",")]
    tasks = [name.strip() for text in tasks for name in text.split(",")]
    for what, names, known in (
        ("setting", only, [setting.name for setting in settings]),
        ("task", tasks, list(dict.fromkeys(setting.task for setting in settings))),
    ):
        for name in names:
            if name not in known:
                raise unknown(what, name, known)
    return [each for each in settings if each.name in only or each.task in tasks] or [*settings]


def label_of(algorithm: str, settings: Sequence[Setting]) -> str:
    """A plug-in's row is called by its class, unless that is another row's name."""
    short = algorithm.rpartition(":")[2]
    taken = {*ALGORITHMS, *BASELINE_NAMES, *(label for each in settings for label in each.rows)}
    return short if is_plugin(algorithm) and short not in taken else algorithm


def experiments_of(
    algorithm: str, given: Sequence[str], wanted: Sequence[Setting], settings: Sequence[Setting]
) -> dict[str, Experiment]:
    """Make the algorithm's experiment on each wanted setting that it supports.

    `given` holds its settings, as `KEY=VALUE` for every task or `TASK.KEY=VALUE` for one.
    """
    label = label_of(algorithm, settings)
    all_rows = {name: row for each in settings for name, row in each.rows.items()}
    if label not in all_rows and not (":" in algorithm or is_evaluation_only(algorithm)):
        names = dict.fromkeys([*all_rows, *ALGORITHMS])
        if algorithm not in names:
            raise unknown("algorithm", algorithm, names)
    experiments = {}
    for setting in wanted:
        # A label has the same settings throughout a task, even where a file does not list it.
        same_task = [*(each for each in settings if each.task == setting.task), setting]
        rows = {name: row for each in same_task for name, row in each.rows.items()}
        if label in all_rows and label not in {*rows, *ALGORITHMS, *BASELINE_NAMES}:
            continue  # It is a variant that is defined only for other tasks.
        row = rows.get(label, {"algorithm": algorithm})
        if setting.supports(row["algorithm"]):
            rows[label] = _with_given(row, given, setting.task)
            needed = setting.gap_rows() | {name: rows[name] for name in lineage(rows, label)}
            document = setting.experiment.model_dump(exclude_unset=True) | {"algorithms": needed}
            experiment = Experiment.parse(document)
            if experiment.spaces(label) or len(experiment.by_fit()) > 1:
                raise InputError(
                    "the benchmark runs one value of each setting. Search for the best with "
                    "`kuaisim sweep`, on other seeds, and then give it."
                )
            experiments[setting.name] = experiment
    if not experiments:
        listed = ", ".join(setting.name for setting in wanted)
        raise InputError(f"{algorithm} supports none of these settings: {listed}.")
    _check_sources([setting for setting in wanted if setting.name in experiments])
    return experiments


def _check_sources(settings: Sequence[Setting]) -> None:
    used = {setting.experiment.data or setting.experiment.simulator for setting in settings}
    if len(used) < len({setting.source for setting in settings}):
        raise InputError(
            "these settings are of different data sets, so one log or simulator cannot serve them "
            "all. Give each its folder with --data NAME=FOLDER, or choose some with --only."
        )


def _with_given(row: Mapping[str, Any], given: Sequence[str], task: str) -> dict[str, Any]:
    """Apply the settings for every task, and then this task's own."""
    shared = [text for text in given if text.partition(".")[0] not in TASKS]
    own = [text.removeprefix(f"{task}.") for text in given if text.startswith(f"{task}.")]
    changed = dict(as_mapping([*shared, *own], row))
    if changed["algorithm"] != row["algorithm"]:
        raise InputError("--set cannot change the algorithm. Give it as the first argument.")
    return changed


def conditions(experiment: Experiment) -> dict[str, Any]:
    """Return what two results must share to be comparable, apart from the data, by dotted key."""
    groups = {
        "fit": experiment.fit_settings,
        "env": TASKS[experiment.task].settings_type.parse(experiment.env),
        "evaluation": experiment.evaluation,
    }
    found = {"user_steps": experiment.user_steps, "seeds": sorted(experiment.seeds)}
    for name, group in groups.items():
        found |= {f"{name}.{key}": value for key, value in group.identifying_values().items()}
    for key in ("evaluation.every", "evaluation.metrics"):  # These change no final score.
        found.pop(key, None)
    return dict(json.loads(json.dumps(found)))
