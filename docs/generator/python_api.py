"""The pages of `kuaisim` and `kuaisim.extend`.

What these pages show is the public interface, which tests/stored holds later releases to. A new
public name joins a group in `PYTHON` or `EXTEND`.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

import kuaisim
from generator import docstrings
from generator.docstrings import Docstring
from generator.markdown import listed, prose, table
from generator.settings_tables import own_keys, settings_table
from kuaisim import extend
from kuaisim.api import Results, SweepResults, TrialError
from kuaisim.data.behaviours import Behaviours
from kuaisim.envs.adapters.language_models import RewardFunction
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.plugins import Plugin
from kuaisim.envs.rules import LEAVE_RULES
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.envs.step import Step
from kuaisim.evaluation.comparison import Comparison, Example
from kuaisim.evaluation.evaluate import Evaluation
from kuaisim.evaluation.gate import Guard, Segment
from kuaisim.evaluation.held_out import HeldOut
from kuaisim.evaluation.off_policy.estimate import Estimates
from kuaisim.evaluation.simulation import Variant
from kuaisim.platform.collection import Collection
from kuaisim.policies.saved import SavedPolicy
from kuaisim.ranking.id_tokens import SemanticIds
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import WIDTH
from kuaisim.simulator.simulator import Simulator

PYTHON = {
    "Simulators": "fit load_simulator Simulator",
    "Envs": "make TaskEnv Step register_rllib",
    "Experiments": "run sweep report Results SweepResults",
    "Evaluation": "evaluate Evaluation compare Comparison Guard Segment Example Variant HeldOut",
    "Policies": "load_policy export SavedPolicy",
    "Offline data": "collect Collection estimate Estimates",
    "Generative recommenders": "semantic_ids SemanticIds reward_function RewardFunction",
    "Errors": "InputError TrialError",
}
EXTEND = {
    "Items and users": "Catalogue Attribute Behaviours Histories Candidates",
    "Scenarios": "Scenario TopicScenario Interaction Plan Boredom Clickbait FilterBubble "
    "InterestGrowth Habit HiddenInterests",
    "Metrics": "Metric Trajectories",
    "Encoders": "Encoder make_encoder Features TopicFeatures",
    "Algorithms": "Algorithm Problem Decision Exploration Batch AlgorithmSettings NetworkSettings "
    "ReplaySettings OfflineSettings GroupSettings GRPO GRPOSettings ItemScorer TargetNetworks mlp "
    "top_unseen",
    "Leave and return rules": "LeaveRule Temper FixedLength Probabilistic ReturnRule FittedReturn "
    "draw_day",
    "Rankers": "Requests",
    "Response models": "QueryModel FittedSettings",
    "Conversational methods": "Method Dialogues Training",
}
RETURNED = {
    cls.__name__: cls
    for cls in (
        Simulator,
        Catalogue,
        Behaviours,
        TaskEnv,
        Step,
        SavedPolicy,
        TrialError,
        Results,
        SweepResults,
        Evaluation,
        Comparison,
        Guard,
        Segment,
        Example,
        Variant,
        HeldOut,
        Collection,
        Estimates,
        SemanticIds,
        RewardFunction,
    )
}
"""The classes that a user is given, and never builds or imports."""
MEMBERS = {
    "Simulator": "name preset checksum fit_report catalogue histories behaviours amounts n_items "
    "item_ids user_ids training_rows test_rows before_test with_items reward save",
    "TaskEnv": "name primary_metric simulator settings users autoreset reward_weights active "
    "candidates draws_amounts reset step with_session discount snapshot restore restrict notes",
    "SavedPolicy": "catalogue origin slate_size action_kind recommend act item_scores save",
    "Catalogue": "n_users n_items user_ids item_ids behaviours user_attributes item_attributes "
    "item_vectors item_counts item_rates base_rates user_sessions amounts item_amounts item_ages "
    "item_titles item_labels item_attribute user_indices item_indices",
    "Behaviours": "names primary negative primary_index positives weights",
    "Histories": "n_users users items feedback contexts amounts lengths positions select",
    "Candidates": "of_pairs mask allows counts lists",
    "Scenario": "setup start draw step logit_shifts leave_shift exit_probability satisfaction "
    "next_session metrics planner fusion_planner why_idle",
    "Metric": "setup measure",
    "LeaveRule": "uses_noise setup start step",
    "ReturnRule": "setup start step",
    "Algorithm": "action_kind learns_from tasks settings_type task_defaults reads_feedback "
    "one_discount needs_whole_batch reads_session learning_only network_settings revision "
    "optimizers generator make_optimizers act update item_scores scaled_rewards noise",
    "GRPO": "advantages loss learn",
    "ItemScorer": "forward of_all_items queries items best",
    "QueryModel": "settings_type row_queries start advance log_prior",
}
"""The public members of the classes that also have members for kuaisim's own use."""

_BUILT_IN = {cls: name for kind in (SCENARIOS, LEAVE_RULES) for name, cls in kind.built_in.items()}
_SHAPES = (
    "Shapes use B for the users of a batch, U for all users, K for the slate size, N for items, H "
    "for the history's length, F for behaviours, A for amounts, D for a vector's width and R for "
    f"rows. WIDTH, the length of an observation, is {WIDTH}. The [glossary](glossary.md) defines "
    "the terms."
)
_SETUP = (
    "The examples assume `import kuaisim` and `import torch`, the log in `KuaiRand-Pure`, and a "
    "simulator of it in `sims/kuairand`."
)


def python_page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "The functions and `InputError` are in the package `kuaisim`. The other classes are those "
        "of their results. To write a plug-in, see the [extension API](extend.md)."
    )
    yield from (_SETUP, _SHAPES, _contents(PYTHON))
    yield from _groups(kuaisim, PYTHON)


def extend_page() -> Iterator[str]:
    yield "# Extension API"
    yield (
        "Import these names from `kuaisim.extend`, except for `Catalogue` and `Behaviours`, which "
        "a plug-in is given. The guides show how to write "
        "[an algorithm](../how-to/own-algorithm.md) and "
        "[the other plug-ins](../how-to/other-plugins.md)."
    )
    yield from (_SETUP, _SHAPES, _contents(EXTEND))
    yield "## Observation columns and constants"
    yield (
        "An observation is a (B, WIDTH) int32 tensor. Select its columns by these names, as in "
        "`observation[:, ITEMS]`. Users and items are indices into the `Catalogue`."
    )
    yield table(["Name", "Value", "Meaning"], _constants())
    yield from _groups(extend, EXTEND)


def shown() -> dict[str, tuple[Any, list[str]]]:
    """Return each name that the reference shows, with its value and the members that are shown."""
    values = {
        name: getattr(module, name) for module in (kuaisim, extend) for name in module.__all__
    }
    return {name: (value, _shown_members(value)) for name, value in (values | RETURNED).items()}


def is_constant(value: object) -> bool:
    is_type_alias = hasattr(value, "__origin__")
    return is_type_alias or not callable(value)


def parameters(value: Any) -> list[inspect.Parameter]:
    """List a function's parameters, or those of a constructor that a user calls or overrides."""
    if inspect.isclass(value):
        takes_options = issubclass(value, Plugin)
        has_fields = dataclasses.is_dataclass(value) or issubclass(value, BaseModel | Exception)
        if takes_options or has_fields or value in RETURNED.values():
            return []
        value = value.__init__
    declared = inspect.signature(value).parameters
    return [parameter for name, parameter in declared.items() if name != "self"]


def _contents(groups: dict[str, str]) -> str:
    return "\n".join(
        f"- {title}: " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        for title, names in groups.items()
    )


def _groups(module: Any, groups: dict[str, str]) -> Iterator[str]:
    grouped = " ".join(groups.values()).split()
    for name in module.__all__:
        if name not in grouped and not is_constant(getattr(module, name)):
            raise ValueError(f"{name} is public. Add it to a group in {__file__}.")
    prefix = "kuaisim." if module is kuaisim else ""
    for title, names in groups.items():
        yield f"## {title}"
        for name in names.split():
            yield f"### {name}"
            yield from _entry(prefix + name, RETURNED.get(name) or getattr(module, name))


def _entry(name: str, value: Any) -> Iterator[str]:
    docstring = docstrings.of(value)
    if parameters(value) or not inspect.isclass(value):
        yield f"```text\n{_signature(name, value)}\n```"
    yield from _explanation(docstring)
    if inspect.isclass(value):
        yield from _settings(value)
        yield from _attributes(value)
    yield docstring.example
    if inspect.isclass(value):
        yield from _methods(value)


def _explanation(docstring: Docstring) -> Iterator[str]:
    yield prose(docstring.text)
    rows = [[f"`{name}`", meaning] for name, meaning in docstring.arguments.items()]
    yield table(["Argument", "Meaning"], rows)
    for title, text in (("Returns", docstring.returns), ("Raises", docstring.raises)):
        if text:
            yield f"**{title}:** {prose(' '.join(text.split()))}"


def _signature(name: str, value: Any) -> str:
    """Annotations are left out. They name internal aliases, and print differently by version."""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(value)]
    return name + str(inspect.Signature(bare))


def _is_settings(cls: type) -> bool:
    return issubclass(cls, BaseModel) and cls.__name__ not in MEMBERS


def _shown_members(value: Any) -> list[str]:
    if is_constant(value) or not inspect.isclass(value):
        return []
    return list(value.model_fields) if _is_settings(value) else _attributes_and_methods(value)


def _attributes_and_methods(cls: type) -> list[str]:
    """List those in `MEMBERS`, or else the fields and the documented members that a class adds."""
    if cls.__name__ in MEMBERS:
        return MEMBERS[cls.__name__].split()
    if _is_settings(cls):
        return []
    names = docstrings.documented_members(cls)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)] + names
    inherited = " ".join(MEMBERS.get(base.__name__, "") for base in cls.__mro__[1:]).split()
    return [name for name in dict.fromkeys(names) if name not in inherited]


def _is_method(cls: type, name: str) -> bool:
    member = getattr(cls, name, None)
    return inspect.isfunction(member) or inspect.ismethod(member)


def _settings(cls: Any) -> Iterator[str]:
    """Yield the table of a settings class's keys, or of a plug-in's options."""
    if _is_settings(cls):
        public_bases = [base for base in cls.__mro__[1:] if base.__name__ in extend.__all__]
        if public_bases:
            yield f"It adds these keys to those of `{public_bases[0].__name__}`."
            yield settings_table(cls, own_keys(cls, public_bases[0]))
        else:
            yield settings_table(cls)
    elif cls in _BUILT_IN and cls.Options.model_fields:
        yield f"It takes [its options](scenarios.md#{_BUILT_IN[cls]}) as keyword arguments."
    elif hasattr(cls, "Options") and cls.Options.model_fields:
        yield "Its options are keyword arguments in Python, and keys beside its `name` in a file."
        yield settings_table(cls.Options)


def _attributes(cls: type) -> Iterator[str]:
    rows, undocumented = [], []
    for name in _attributes_and_methods(cls):
        if _is_method(cls, name):
            continue
        text = docstrings.of_member(cls, name).text
        if text:
            rows.append([f"`{name}`", text])
        else:
            undocumented.append(name)
    yield table(["Attribute", "Meaning"], rows)
    if undocumented:
        yield f"It also has {listed(undocumented)}."


def _methods(cls: type) -> Iterator[str]:
    for name in _attributes_and_methods(cls):
        if not _is_method(cls, name):
            continue
        docstring = docstrings.of_member(cls, name)
        if not docstring.text:
            raise ValueError(f"{cls.__name__}.{name} has no docstring. Write one.")
        yield f"#### `{_signature(f'{cls.__name__}.{name}', getattr(cls, name))}`"
        yield from _explanation(docstring)
        yield docstring.example


def _constants() -> Iterator[list[str]]:
    names = [name for name in extend.__all__ if is_constant(getattr(extend, name))]
    for name, docstring in docstrings.of_constants(extend.__name__, names).items():
        yield [f"`{name}`", _constant_text(getattr(extend, name)), docstring.text]


def _constant_text(value: object) -> str:
    if isinstance(value, slice):
        return f"`{value.start}:{value.stop}`"
    return f"`{value}`" if isinstance(value, int) else "a type"
