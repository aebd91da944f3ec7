"""The pages of settings: experiments, descriptions of logs, algorithms and scenarios."""

from collections.abc import Iterator
from typing import Any

from generator import docstrings
from generator.markdown import listed, prose, table
from generator.settings_tables import defaults_sentence, own_keys, settings_table
from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.encoders import ENCODERS
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS, ModelConfig, RLlibSettings
from kuaisim.algorithms.settings import (
    AlgorithmSettings,
    DataSettings,
    NetworkSettings,
    ReplaySettings,
)
from kuaisim.core.plugins.loading import PluginKind
from kuaisim.data.custom.description import Columns, Description, FeatureTable, VectorTable
from kuaisim.envs.registry import TASKS
from kuaisim.envs.rules import LEAVE_RULES, RETURN_RULES
from kuaisim.envs.scenarios.base import Scenario
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.envs.settings import TaskSettings
from kuaisim.evaluation.added_metrics import METRICS
from kuaisim.extend import FittedSettings
from kuaisim.platform.config.experiment import Experiment, Schedule, Sweep
from kuaisim.platform.config.run_config import Resources
from kuaisim.policies.registry import BASELINES
from kuaisim.simulator.fit import FitSettings
from kuaisim.simulator.models.registry import FITTED

_LAST_KEYS = ("resources", "storage", "tracking", "user")
_ACTIONS = {
    "slate": "slates",
    "hyper": "hyper-actions",
    "fusion": "fusion weights",
    "vector": "hyper-actions, or fusion weights in the retention task",
}
_EXPERIENCE = {
    "replay": "replayed steps",
    "steps": "on-policy steps",
    "sessions": "whole sessions",
    "episodes": "whole episodes",
    "groups": "groups of rollouts of one user",
}


def experiment_page() -> Iterator[str]:
    yield "# Experiment keys"
    yield (
        "An experiment file is YAML. A `key=value` after the file on the command line replaces "
        "one key, as in `env.rho=0`. [Run experiments](../how-to/experiments.md) shows how to use "
        "these keys, and the [glossary](glossary.md) defines the terms."
    )
    yield "## Top level"
    yield settings_table(Experiment, [*_without(Experiment, *_LAST_KEYS), *_LAST_KEYS])
    yield "The settings under a label are listed in [Algorithm settings](algorithms.md)."
    yield "## env"
    yield (
        "Every [task](tasks.md) has these settings. They are also keyword arguments of `make`, "
        "`evaluate` and `compare`. The defaults are those of the `calibrated` preset. The "
        "built-in scenarios and rules are listed in [Scenario settings](scenarios.md)."
    )
    yield settings_table(TaskSettings, prefix="env.")
    for name, task in TASKS.items():
        yield f"### The {name} task"
        yield settings_table(task.settings_type, own_keys(task.settings_type, TaskSettings), "env.")
    for key, cls in {"evaluation": Schedule, "resources": Resources, "sweep": Sweep}.items():
        yield f"## {key}"
        yield settings_table(cls, prefix=f"{key}.")
    yield "## fit"
    yield "These keys apply with `data`. They are also the options of `kuaisim fit`."
    yield settings_table(FitSettings, prefix="fit.")
    for name, model in FITTED.items():
        yield f"### The {name} model"
        yield _first_paragraph(model)
        settings = model.settings_type
        shared = _inherited(settings, FittedSettings)
        if shared:
            yield (
                "It takes the keys of [`FittedSettings`](extend.md#fittedsettings). "
                + defaults_sentence(settings, shared, {})
            ).strip()
        yield settings_table(settings, _without(settings, *shared), "fit.settings.")


def description_page() -> Iterator[str]:
    yield "# Description keys"
    yield (
        "A description is a YAML file that says how to read your own log. Its keys are also "
        "keyword arguments of `kuaisim.fit` and `kuaisim.estimate`. "
        "[Use your own data](../how-to/own-data.md) shows how to write one."
    )
    yield "## Top level"
    yield settings_table(Description)
    yield "## columns"
    yield settings_table(Columns, prefix="columns.")
    yield "## user_features and item_features"
    yield settings_table(FeatureTable)
    yield "## item_vectors"
    yield settings_table(VectorTable)


def algorithms_page() -> Iterator[str]:
    yield "# Algorithm settings"
    yield (
        "Each setting is a key under the algorithm's label in an experiment file, as in "
        "`algorithms: {ddpg: {actor_lr: 0.0003}}`. [Algorithms](../explanation/algorithms.md) "
        "explains the methods, and the [glossary](glossary.md) defines the terms."
    )
    yield "## Shared settings"
    yield "Each algorithm takes these, unless its section says otherwise."
    yield settings_table(ReplaySettings)
    for name, algorithm in ALGORITHMS.items():
        yield f"## {name}"
        yield from _algorithm(algorithm)
    yield "## RLlib's algorithms"
    yield f"{listed(RLLIB_ALGORITHMS)} train RLlib's own implementations."
    yield settings_table(RLlibSettings, own_keys(RLlibSettings, AlgorithmSettings))
    yield settings_table(ModelConfig, prefix="config.model_config.")
    yield "## Baselines"
    yield "These policies do not learn, and have no settings."
    yield table(["Name", "Tasks", "What it does"], _baselines())
    yield "## Encoders"
    yield (
        "An encoder turns an observation into the state that an algorithm's networks take. Choose "
        "one as `encoder: gru`, or with options as `encoder: {name: gru, length: 20}`."
    )
    yield from _plugins(ENCODERS)


def scenarios_page() -> Iterator[str]:
    yield "# Scenario settings"
    yield (
        "This page lists the built-in scenarios, rules and metrics. Choose one by its name, as in "
        "`env.scenario=boredom`, or with options, as in `scenario: {name: boredom, threshold: 2}`. "
        "`scenario` and `metrics` also take a list. [Scenarios](../explanation/scenarios.md) gives "
        "the reasons for the defaults, and the [glossary](glossary.md) defines the terms."
    )
    for title, key, kind in [
        ("Scenarios", "env.scenario", SCENARIOS),
        ("Leave rules", "env.leave", LEAVE_RULES),
        ("Return rules", "env.returns", RETURN_RULES),
        ("Metrics", "evaluation.metrics", METRICS),
    ]:
        yield f"## {title}"
        yield f"These are the built-in choices of `{key}`."
        if kind is SCENARIOS:
            yield "Each also has this option."
            yield settings_table(Scenario.Options)
        yield from _plugins(kind)


def _algorithm(algorithm: type[Algorithm]) -> Iterator[str]:
    settings = algorithm.settings_type
    by_task = {
        task: algorithm.task_defaults.get(task, {}) for task in TASKS if algorithm.fits(task)
    }
    bases = AlgorithmSettings, NetworkSettings, ReplaySettings
    shared = _inherited(settings, *bases)
    differing = set(own_keys(settings, *bases)).union(*by_task.values())
    lacking = _without(ReplaySettings, *settings.model_fields)
    experience = _EXPERIENCE[algorithm.learns_from]
    if issubclass(settings, DataSettings) and settings.model_fields["data"].default:
        experience = "stored requests, offline"
    yield _first_paragraph(algorithm)
    sentences = [
        f"It runs on {listed(by_task)}. Its actions are {_ACTIONS[algorithm.action_kind]}.",
        f"It learns from {experience}.",
        f"It has no {listed(lacking, 'or')}." if lacking else "",
        defaults_sentence(settings, [name for name in shared if name in differing], by_task),
    ]
    yield " ".join(filter(None, sentences))
    yield settings_table(settings, _without(settings, *shared), by_task=by_task)


def _baselines() -> Iterator[list[str]]:
    tasks: dict[tuple[str, Any], list[str]] = {}
    for task, baselines in BASELINES.items():
        for named in baselines.policies.items():
            tasks.setdefault(named, []).append(task)
    for (name, cls), its_tasks in tasks.items():
        yield [f"`{name}`", ", ".join(its_tasks), docstrings.of(cls).text]


def _plugins(kind: PluginKind) -> Iterator[str]:
    for name, cls in kind.built_in.items():
        yield f"### {name}"
        yield prose(docstrings.of(cls).text)
        yield settings_table(cls.Options, own_keys(cls.Options, Scenario.Options))


def _first_paragraph(cls: type) -> str:
    """An algorithm or a model has a module of its own, whose docstring introduces it."""
    return prose(docstrings.of_module(cls.__module__).text.partition("\n\n")[0])


def _inherited(cls: Any, *bases: Any) -> list[str]:
    """List the keys that have the same meaning and limits as in a base, whatever their defaults."""

    def entry(owner: Any, name: str) -> tuple[str, object]:
        return docstrings.of_member(owner, name).text, owner.model_fields[name].metadata

    owners = [base for base in bases if issubclass(cls, base)]
    return [
        name
        for name in cls.model_fields
        if any(
            name in base.model_fields and entry(base, name) == entry(cls, name) for base in owners
        )
    ]


def _without(cls: Any, *names: str) -> list[str]:
    return [name for name in cls.model_fields if name not in names]
