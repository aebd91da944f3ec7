"""Scoring a policy on whole episodes, with a seed that training never uses.

Training and evaluation draw from the same pool of users, unless the env sets `held_out_users`.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from warnings import warn

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning, unknown
from kuaisim.core.paths import Location
from kuaisim.core.plugins.choices import Choices
from kuaisim.core.seeding import derive_seed, one_thread
from kuaisim.core.settings import Neutral, Seed, Settings
from kuaisim.core.statistics import point_estimate
from kuaisim.envs.actions import HyperActions
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.metrics import Metrics, compute_metrics, per_user_totals, with_measurements
from kuaisim.envs.registry import task_named
from kuaisim.envs.settings import MAX_USERS
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.metrics import METRICS, measure
from kuaisim.policies.agents import FeaturePolicy, Predictor
from kuaisim.policies.baselines import HEURISTIC_NAMES, HEURISTICS
from kuaisim.policies.resolve import (
    ExternalRanker,
    is_code,
    is_evaluation_only,
    is_ranker,
    load_ranker,
)
from kuaisim.policies.trained import Policy, load_policy
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

Resolved = Policy | ExternalRanker | FeaturePolicy | Callable[[Tensor], object] | str
PolicyLike = Resolved | Predictor | pd.DataFrame | os.PathLike[str]


class EvaluationSettings(Settings):
    users: int = Field(2048, ge=2, le=MAX_USERS)
    """How many episodes an evaluation plays."""
    seed: Seed = 0
    """The seed of the evaluation's users and random numbers. Training never uses those."""
    metrics: Annotated[Choices | None, Neutral(None)] = None
    """The metrics that are added to the task's."""

    _metrics = METRICS.several("metrics")


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured."""

    metrics: Metrics
    """Each metric's `mean`, and the `low` and `high` ends of its 95% interval over users."""
    per_user: pd.DataFrame
    """Each episode's totals. Row i has the same user and random numbers for every policy."""
    conditions: dict[str, Any]
    """The `users`, `seed` and `env` settings that were used."""
    notes: list[str]
    """Warnings about the env and the policy, and about changes made to a ranker's slates."""
    trajectories: pd.DataFrame | None = field(default=None, repr=False)
    """A row for each item shown in the episodes behind `metrics`, if they were asked for."""


class EvaluationEnv(NamedTuple):
    env: TaskEnv
    conditions: dict[str, Any]
    """The `users`, `seed` and `env` settings, with their defaults filled in."""
    notes: list[str]
    """Warnings about the env, and about evaluating this policy in it."""


@one_thread()
@torch.no_grad()
def evaluate(
    policy: PolicyLike,
    simulator: SimulatorLike,
    task: str,
    *,
    users: int | None = None,
    seed: int | None = None,
    metrics: object = None,
    trajectories: bool = False,
    **settings: Any,
) -> Evaluation:
    """Play one episode for each of `users` simulated users, and measure the policy.

    A trained policy defaults to the arguments of its run, and so repeats its logged evaluation.
    Other policies default to 2,048 users, seed 0 and the task's default settings.

    Args:
        policy: A trained policy or its folder, a heuristic baseline's name, a ranker's
            `package.module:function`, a table of scores or its file, or a function of (B, WIDTH)
            observations. Such a function returns slates (in the retention task, fusion weights),
            unless `action` is among the settings. A policy that was trained through Gymnasium is
            an object with a `predict` method, as in Stable-Baselines3, or a function together
            with `observation="features"`.
        simulator: A simulator or its folder.
        task: `listwise`, `session` or `retention`.
        users: How many episodes to play.
        seed: The seed of the users and of their random numbers.
        metrics: The metrics to add to the task's, as in `["gini", MyMetric]`.
        trajectories: Whether to keep a row for every item shown.
        **settings: The env's settings.

    Returns:
        An `Evaluation`, which has each metric with its 95% interval.

    Example:
        ```python
        result = kuaisim.evaluate("popular", "sims/kuairand", "session", users=256, rho=0)
        print(result.metrics["session/total_reward"])
        ```
    """
    task_named(task)
    simulator = as_simulator(simulator).to(CPU)
    policy = resolve(policy, simulator, task, settings.pop("observation", None))
    env, conditions, notes = evaluation_env(
        policy, simulator, task, users=users, seed=seed, metrics=metrics, **settings
    )
    added = METRICS.build_all(conditions.get("added_metrics"), simulator, env.settings)
    rollout = Trajectories.play(env, actor(policy, env))
    window = conditions["env"].get("retention_window", 1)
    totals = per_user_totals(rollout, simulator, env.tier, window)
    totals = with_measurements(totals, measured := measure(added, rollout))
    found = compute_metrics(rollout, totals, simulator.n_items)
    found |= {name: point_estimate(float(it)) for name, it in measured.items() if not it.dim()}
    if isinstance(policy, ExternalRanker):
        notes += policy.notes()
    if env.replaced_items:
        notes.append(
            f"{env.replaced_items / totals['items'].sum():.1%} of the items that the policy chose "
            "were not among the user's candidates, and were replaced by popular ones that are."
        )
    for note in notes:
        warn(note, ResultWarning, stacklevel=4)  # This skips the two decorators.
    shown = rollout.to_frame() if trajectories else None
    return Evaluation(dict(sorted(found.items())), totals, conditions, notes, shown)


def evaluation_env(
    policy: Resolved,
    simulator: Simulator,
    task: str,
    *,
    users: int | None = None,
    seed: int | None = None,
    metrics: object = None,
    **settings: Any,
) -> EvaluationEnv:
    """Build the env in which `evaluate` plays this policy. It has not been reset yet."""
    given = {"users": users, "seed": seed, "metrics": metrics}
    return policy_env(policy, simulator, task, "evaluation", given, settings)


def policy_env(
    policy: Resolved,
    simulator: Simulator,
    task: str,
    purpose: Literal["evaluation", "collection"],
    given: Mapping[str, object],
    settings: dict[str, Any],
) -> EvaluationEnv:
    """`given` holds `EvaluationSettings`. Only an evaluation meets the held-out users."""
    env_type, warnings, settings = task_named(task), [], dict(settings)
    given = {name: value for name, value in given.items() if value is not None}
    is_function = callable(policy) or isinstance(policy, FeaturePolicy)
    action = settings.pop("action", None) if is_function else None
    if isinstance(policy, FeaturePolicy):
        action = action or env_type.vector_action
    elif isinstance(policy, ExternalRanker):
        action = "slate"
    elif isinstance(policy, Policy):
        trained = env_type.settings_type.neutral_values() | policy.origin["env"]
        if (policy.origin["task"], trained.get("preset", "calibrated")) != (task, simulator.preset):
            trained = {}
        if "candidates" not in settings:
            _check_candidates_exist(trained.get("candidates"))
        settings = trained | {"slate_size": policy.slate_size} | settings
        _check_compatible(policy, simulator, task, settings["slate_size"])
        given = {**policy.origin["evaluation"], **given}
        held_out = env_type.settings_on(simulator, settings).held_out_users
        warnings += policy.source_notes(settings) + _overlap_notes(policy, held_out)
        action = policy.action_kind
    cohort = EvaluationSettings.parse(given)
    parsed = env_type.settings_on(simulator, settings)
    # A policy that was trained without the index, as in release 0.1.0, keeps its exact rankings.
    keeps_exact = isinstance(policy, Policy) and not policy.indexed and parsed.retrieval == "auto"
    env = env_type(
        simulator,
        parsed.model_copy(update={"retrieval": "exact"}) if keeps_exact else parsed,
        users=cohort.users,
        # This differs from every training seed, even one that a user passes to `make`.
        seed=derive_seed(cohort.seed, purpose),
        action=action or env_type.action_kinds[0],
        autoreset=False,
        evaluating=purpose == "evaluation",
    )
    if isinstance(policy, Policy) and isinstance(env.actions, HyperActions):
        # Another fit of the same log may have other item vectors than the policy has learned.
        env.actions.rank_by(policy.catalogue)
    conditions = {"users": cohort.users, "seed": cohort.seed, "env": parsed.model_dump()}
    if cohort.metrics:
        conditions["added_metrics"] = cohort.metrics
    return EvaluationEnv(env, conditions, warnings + env.notes())


def actor(policy: Resolved, env: TaskEnv) -> Callable[[Tensor], object]:
    """Return the function from the env's observations to the policy's actions.

    Each call uses the candidates that the env has at that time.
    """
    if isinstance(policy, ExternalRanker):
        return partial(policy.slates, env)
    if isinstance(policy, FeaturePolicy):
        return policy.acting_in(env)
    if isinstance(policy, str):
        return partial(HEURISTICS[env.name].policies[policy], env)
    if isinstance(policy, Policy):
        restricted = lru_cache(maxsize=1)(policy.restricted)
        return lambda observation: restricted(env.candidates).act(observation)
    return policy


def resolve(
    policy: PolicyLike, simulator: Simulator, task: str, observation: str | None = None
) -> Resolved:
    """Load a policy that is given by name, path or table. A heuristic baseline stays a name."""
    if observation not in (None, "features", "ids"):
        raise unknown("observation", observation, ("features", "ids"))
    if isinstance(policy, Predictor) or (observation and callable(policy)):
        return FeaturePolicy(policy, observation)
    if isinstance(policy, pd.DataFrame):
        return load_ranker(policy, simulator.catalogue)
    if not isinstance(policy, str | os.PathLike):
        return policy
    if isinstance(policy, str) and policy in HEURISTICS[task].policies:
        return policy
    if is_ranker(os.fspath(policy)):
        return load_ranker(os.fspath(policy), simulator.catalogue)
    return _load(policy, task)


def default_task(*names: str) -> str:
    """Pick the first saved policy's task, or else session, unless a heuristic needs retention."""
    for name in names:
        if not is_evaluation_only(name):
            return str(_load(name, "session").origin["task"])
    retention_only = HEURISTIC_NAMES - {*HEURISTICS["session"].policies}
    return "retention" if retention_only & {*names} else "session"


def _load(name: str | os.PathLike[str], task: str) -> Policy:
    if isinstance(name, str) and name.isidentifier() and not Path(name).exists():
        problem = unknown(f"policy for the {task} task", name, HEURISTICS[task].policies)
        raise InputError(
            f"{problem} Or give a saved policy's folder, a ranker as package.module:function, "
            "or a CSV or Parquet table of scores."
        )
    if isinstance(name, str) and is_code(name):
        raise InputError(f"{name} is a class. Name a function, or train it with `kuaisim run`.")
    return load_policy(name)


def _overlap_notes(policy: Policy, held_out: float) -> list[str]:
    if held_out <= (trained := policy.origin["env"].get("held_out_users", 0)):
        return []
    return [
        f"The policy was trained with held_out_users={trained:g}, so training could meet users "
        f"that held_out_users={held_out:g} evaluates on. Train it with that setting too."
    ]


def _check_candidates_exist(name: object) -> None:
    if isinstance(name, str) and not Location.of(name).is_file():
        raise InputError(
            f"the policy was trained with the candidates in {name}, which is not there. Give "
            "env.candidates=PATH, or env.candidates=null to allow every item."
        )


def _check_compatible(policy: Policy, simulator: Simulator, task: str, slate_size: object) -> None:
    if policy.action_kind not in task_named(task).action_kinds:
        raise InputError(
            f"the policy gives {policy.action_kind} actions, which the {task} task does not take. "
            f"Evaluate it on the {policy.origin['task']} task."
        )
    if policy.action_kind == "slate" and slate_size != policy.slate_size:
        raise InputError(
            f"the policy gives slates of {policy.slate_size} items. Leave slate_size unset."
        )
    trained, given = policy.catalogue, simulator.catalogue
    if not (
        trained.behaviours == given.behaviours
        and trained.user_ids.equals(given.user_ids)
        and trained.item_ids.equals(given.item_ids)
    ):
        raise InputError(
            "the policy was trained on other users or items than this simulator's. "
            "Use a simulator fitted to the same log with the same --min-interactions."
        )
