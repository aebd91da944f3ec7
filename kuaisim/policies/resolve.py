"""Turning whatever a user gives as a policy into a `Policy`. Every command does that here."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pickle import PicklingError
from typing import Any, NamedTuple
from uuid import uuid4

import joblib
import pandas as pd

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.interactive import name_of
from kuaisim.core.plugins.loading import is_plugin, load
from kuaisim.core.plugins.sources import running_digest
from kuaisim.data.files.id_tables import content_digest, table_content
from kuaisim.data.files.sources import is_table
from kuaisim.envs.registry import task_named
from kuaisim.policies.agents import GymnasiumAgent, ObservationFunction, Predictor
from kuaisim.policies.base import Policy
from kuaisim.policies.ranker_function import RankerFunction
from kuaisim.policies.registry import BASELINE_NAMES, BASELINES
from kuaisim.policies.saved import FORMAT, load_policy
from kuaisim.policies.score_table import ScoreTable
from kuaisim.policies.undeclared import UndeclaredFunction, declared_argument
from kuaisim.simulator.catalogue import Catalogue, LogIndex
from kuaisim.simulator.simulator import Simulator

PolicyLike = Policy | Predictor | Callable[[Any], object] | pd.DataFrame | str | os.PathLike[str]


@dataclass(frozen=True)
class Use:
    """Where a policy is about to be used."""

    task: str
    simulator: Simulator | None
    log: LogIndex | None
    """The users and items of the real log on which it is estimated, if it is."""
    action: str | None
    observation: str | None
    """This and `action` say what a function or a model of the user's takes and gives."""

    @property
    def ids(self) -> LogIndex:
        """The users and items that a ranker is asked about."""
        return self.log or self.catalogue("a ranker")

    def catalogue(self, name: str) -> Catalogue:
        return self.simulator_for(name).catalogue

    def simulator_for(self, name: str) -> Simulator:
        if self.simulator is None:
            raise InputError(
                f"{name} acts on a simulator's users and items. Give --simulator, fitted to other "
                "or earlier rows."
            )
        return self.simulator


class Form(NamedTuple):
    """One way in which a policy can be given."""

    matches: Callable[[Any], bool]
    load: Callable[[Any, Use], Policy]
    digest: Callable[[str], str] = lambda name: "none"
    """Hashes what a name stands for. Every `run` evaluates the policy afresh, and a new digest
    gives it a new trial, so that the earlier result is kept."""


def resolve(
    given: PolicyLike,
    simulator: Simulator | None,
    task: str,
    *,
    action: str | None = None,
    observation: str | None = None,
    log: LogIndex | None = None,
) -> Policy:
    """Return the policy that `given` is or names. `Use` explains the other arguments."""
    env_type = task_named(task)
    if action is not None and action not in env_type.action_kinds:
        raise unknown("action", action, env_type.action_kinds)
    if observation not in (None, "features", "ids"):
        raise unknown("observation", observation, ("features", "ids"))
    return _resolved(given, Use(task, simulator, log, action, observation))


def is_evaluation_only(name: str) -> bool:
    """Whether an experiment's `algorithm` is a policy to evaluate, and not a learner to train."""
    if _is_code(name):
        return not inspect.isclass(_member(name))
    return name in BASELINE_NAMES or (not is_built_in(name) and _form_of(name) is not None)


def is_built_in(name: str) -> bool:
    return name in ALGORITHMS or name in BASELINE_NAMES or name.startswith("rllib:")


def is_saved(name: str) -> bool:
    return not is_built_in(name) and _form_of(name) is _SAVED


def digest_of(name: str) -> str:
    """Hash the code, the table or the saved policy that a name of the user's stands for."""
    form = _form_of(name)
    if form is None:
        raise InputError(f"there is no {name} any more.")
    return form.digest(name)


def name_for(policy: object, label: str) -> object:
    """Name a policy that is an object of this process, since an experiment holds only names."""
    if isinstance(policy, str | os.PathLike | type) or _form_of(policy) is None:
        return policy
    if inspect.isfunction(policy) and declared_argument(policy) == "requests":
        return name_of(policy)
    try:
        digest = joblib.hash(policy)
    except (PicklingError, TypeError, AttributeError):  # It then counts as a new policy each time.
        digest = uuid4().hex
    _OBJECTS[f"<{label}>"] = policy, digest[:16]
    return f"<{label}>"


def default_task(*given: object, otherwise: str = "session") -> str:
    """Pick the first saved policy's task, or `otherwise`, unless a baseline needs retention."""
    for policy in given:
        if isinstance(policy, Policy) and policy.origin:
            return str(policy.origin["task"])
    names = [os.fspath(name) for name in given if isinstance(name, str | os.PathLike)]
    for name in names:
        if _form_of(name) is _SAVED:
            return str(load_policy(name).origin["task"])
    retention_only = BASELINE_NAMES - {*BASELINES["session"].policies}
    return "retention" if retention_only & {*names} else otherwise


def _resolved(given: object, use: Use) -> Policy:
    form = _form_of(given)
    if form is not None:
        return form.load(os.fspath(given) if isinstance(given, os.PathLike) else given, use)
    if isinstance(given, str):
        raise _unknown_name(given, use.task)
    raise InputError(f"a {type(given).__name__} is not a policy. {_CHOICES}")


def _form_of(given: object) -> Form | None:
    return next((form for form in FORMS if form.matches(given)), None)


def _unknown_name(name: str, task: str) -> InputError:
    problem = unknown(f"policy for the {task} task", name, BASELINES[task].policies)
    return InputError(f"{problem} {_CHOICES}")


def _baseline(name: str, use: Use) -> Policy:
    if name not in BASELINES[use.task].policies:
        raise _unknown_name(name, use.task)
    return BASELINES[use.task].policies[name].of(name, use.simulator_for(name))


def _is_table(given: object) -> bool:
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, pd.DataFrame)
    name = os.fspath(given)
    return is_table(Path(name.partition("?")[0] if "://" in name else name))


def _is_code(given: object) -> bool:
    """Tell `package.module:name` from a URI, and from a folder with a colon in its name."""
    return (
        isinstance(given, str)
        and is_plugin(given)
        and "/" not in given
        and not Path(given).exists()
    )


def _member(name: str) -> Any:
    module = name.partition(":")[0]
    return load(name, "function or class", lambda value: getattr(value, "__module__", "") == module)


def _named_code(name: str, use: Use) -> Policy:
    member = _member(name)
    if inspect.isclass(member):
        raise InputError(f"{name} is a class. Name a function, or train it with `kuaisim run`.")
    if _form_of(member) is _FUNCTION:
        return _function(member, use, name)
    return _resolved(member, use)


def _is_model(given: object) -> bool:
    """A callable ranker may have a `predict` too, but not one with Stable-Baselines3's options."""
    if inspect.isclass(given) or not isinstance(given, Predictor):
        return False
    if not callable(given):
        return True
    if declared_argument(given) == "requests":
        return False
    parameters = inspect.signature(given.predict).parameters.values()
    return any(each.name == "deterministic" or each.kind is each.VAR_KEYWORD for each in parameters)


def _model(model: Any, use: Use) -> Policy:
    name, action = _own_name(model), use.action or task_named(use.task).vector_action
    return GymnasiumAgent(name, use.catalogue(name), model, action, use.observation or "features")


def _function(function: Callable[[Any], Any], use: Use, name: str | None = None) -> Policy:
    """A function is a ranker of `Requests`, or else it takes the env's observations."""
    takes = declared_argument(function)
    if takes is None and name is not None:
        takes = "requests"
    name = name or _own_name(function)
    if takes == "requests" or (takes is None and use.simulator is None):
        return RankerFunction(name, use.ids, function)
    if use.observation:
        return _model(function, use)
    action = use.action or task_named(use.task).action_kinds[0]
    agent = ObservationFunction(name, use.catalogue(name), function, action)
    if takes == "observation":
        return agent
    undeclared = UndeclaredFunction(agent, RankerFunction(name, use.ids, function))
    # A real log's observations are built for the policy's catalogue, which must be known first.
    if use.log is not None and use.simulator is not None:
        return undeclared.tried_on(use.simulator)
    return undeclared


def _own_name(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _is_folder(given: object) -> bool:
    """A name that has no slash and is not on the disk is more likely a misspelt built-in one."""
    if isinstance(given, str):
        return "/" in given or Path(given).exists()
    return isinstance(given, os.PathLike)


_CHOICES = (
    "A policy can also be a saved policy's folder, a ranker as package.module:function, or a CSV "
    "or Parquet table of scores."
)
_OBJECTS: dict[str, tuple[object, str]] = {}
"""The policies that `name_for` has named, each with its digest."""
_FUNCTION = Form(lambda given: callable(given) and not inspect.isclass(given), _function)
_SAVED = Form(
    _is_folder, lambda path, use: load_policy(path), lambda path: FORMAT.read(path).checksum[:16]
)
FORMS = [
    Form(lambda given: isinstance(given, Policy), lambda policy, use: policy),
    Form(lambda given: isinstance(given, str) and given in BASELINE_NAMES, _baseline),
    Form(
        lambda given: isinstance(given, str) and given in _OBJECTS,
        lambda name, use: _resolved(_OBJECTS[name][0], use),
        lambda name: _OBJECTS[name][1],
    ),
    Form(
        _is_table,
        lambda table, use: ScoreTable(table, use.ids),
        lambda path: content_digest(table_content(path, "scores")),
    ),
    Form(_is_code, _named_code, running_digest),
    Form(_is_model, _model),
    _FUNCTION,
    _SAVED,
]
"""The first that matches is used. Every command takes a form that has an entry here."""
