"""Scoring a policy on whole episodes, with a seed that training never uses.

Training and evaluation draw from the same pool of users, unless the env sets `held_out_users`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple
from warnings import warn

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.native.library import path_name
from kuaisim.core.paths import Location
from kuaisim.core.plugins.loading import Choices
from kuaisim.core.seeding import derive_seed, one_thread
from kuaisim.core.settings import Neutral, Seed, Settings
from kuaisim.core.statistics import point_estimate
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.metrics import Metrics, compute_metrics, per_user_totals, with_measurements
from kuaisim.envs.registry import task_named
from kuaisim.envs.settings import MAX_USERS
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.added_metrics import METRICS, measure
from kuaisim.evaluation.elsewhere import envs_elsewhere
from kuaisim.policies.base import Policy
from kuaisim.policies.resolve import (
    PolicyLike,
    resolve,
)
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

HELD_OUT = "held_out"
"""An experiment's name for the people whom a subset keeps out of the fit."""


class EvaluationSettings(Settings):
    users: int = Field(2048, ge=2, le=MAX_USERS)
    """How many episodes an evaluation plays."""
    seed: Seed = 0
    """The seed of the evaluation's users and random numbers. Training never uses those."""
    metrics: Annotated[Choices | None, Neutral(None)] = None
    """The metrics that are added to the task's."""

    _metrics = METRICS.several("metrics")


class ScoringSettings(EvaluationSettings):
    worlds: Annotated[int, Neutral(0)] = Field(0, ge=0, le=1000)
    """The episodes are split evenly among this many worlds, which follow from the seed and are
    never that of training. With 0, they are played in the world of training."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured."""

    metrics: Metrics
    """Each metric's `mean`, and the `low` and `high` ends of its 95% interval over users."""
    per_user: pd.DataFrame
    """Each episode's totals. Row i has the same user and random numbers for every policy. With
    `worlds`, a column has each episode's `world`."""
    conditions: dict[str, Any]
    """The `users`, `seed` and `env` settings that were used. If it was scored elsewhere, they
    include the number of `worlds`, or the checksum of the simulator that it was `scored_in`."""
    notes: list[str]
    """Warnings about the env and the policy, and about changes made to a ranker's slates."""
    trajectories: pd.DataFrame | None = field(default=None, repr=False)
    """A row for each item shown in the episodes behind `metrics`, if they were asked for."""
    kernels: str = field(default_factory=path_name)
    """Which kernels computed it: the native library's, such as `native-avx2`, or `torch`."""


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
    worlds: int | None = None,
    scored_in: SimulatorLike | None = None,
    trajectories: bool = False,
    **settings: Any,
) -> Evaluation:
    """Play one episode for each of `users` simulated users, and measure the policy.

    A trained policy defaults to the arguments of its run, and so repeats its logged evaluation.
    Other policies default to 2,048 users, seed 0 and the task's default settings.

    Args:
        policy: A baseline's name; a saved policy or its folder; a table of scores or its file; a
            ranker function of `Requests`, or its `package.module:function`; a function of (B,
            WIDTH) observations; or a model with a `predict` method, as in Stable-Baselines3.
            A function of observations returns slates (in the retention task, fusion weights),
            unless `action` is among the settings. With `observation="features"`, it gets what the
            Gymnasium envs give.
        simulator: A simulator or its folder.
        task: `listwise`, `session` or `retention`.
        users: How many episodes to play.
        seed: The seed of the users and of their random numbers.
        metrics: The metrics to add to the task's, as in `["gini", MyMetric]`.
        worlds: Among how many drawn worlds the episodes are split. With 0, they are played in the
            env's own `world`.
        scored_in: Another simulator of the same items, or its folder, in which the episodes are
            played. A baseline is still made from `simulator`, unless it is an oracle.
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
    if scored_in == HELD_OUT:
        raise InputError(
            "scored_in: a simulator does not keep the held-out people's ratings. Run an experiment "
            f"with `data`, fit.subset=jester-v1 and evaluation.simulator={HELD_OUT}. For a folder "
            f"of that name, write ./{HELD_OUT}."
        )
    simulator = as_simulator(simulator).to(CPU)
    (resolved,), settings = resolve_all([policy], simulator, task, settings)
    prepared = evaluation_env(
        resolved, simulator, task, users=users, seed=seed, metrics=metrics, **settings
    )
    if "world" not in settings and resolved.origin.get("simulator_checksum") == simulator.checksum:
        worlds = resolved.origin["evaluation"].get("worlds") if worlds is None else worlds
        scored_in = scored_in or _scoring_simulator_of(resolved)
    worlds = ScoringSettings.parse({"worlds": worlds or 0}).worlds
    other = simulator if scored_in is None else as_simulator(scored_in).to(CPU)
    elsewhere = None
    if worlds:
        prepared.conditions["worlds"] = worlds
    if other.checksum != simulator.checksum:
        prepared.conditions["scored_in"] = other.checksum
    if worlds or other.checksum != simulator.checksum:
        elsewhere = envs_elsewhere(prepared.env, other, worlds, prepared.conditions["seed"])
    result, rollout = play(resolved, prepared, elsewhere)
    for note in result.notes:
        warn(note, ResultWarning, stacklevel=4)  # This skips the two decorators.
    return replace(result, trajectories=rollout.to_frame()) if trajectories else result


def _scoring_simulator_of(policy: Policy) -> str | None:
    folder: str | None = policy.origin.get("scored_in")
    if folder and not Location.of(folder).exists():
        raise InputError(
            f"the policy's run was scored in the simulator {folder}, which is no longer there. "
            "Give its folder, or the training simulator's, as `scored_in`."
        )
    return folder


def play(
    policy: Policy, prepared: EvaluationEnv, elsewhere: Iterable[TaskEnv] | None = None
) -> tuple[Evaluation, Trajectories]:
    """Play the env's episodes to their end, or those of the envs `elsewhere`, and measure them."""
    home, conditions, notes = prepared
    parts, worlds, replaced = [], [], 0
    for env in elsewhere or [home]:
        parts.append(Trajectories.play(env, policy.acting_in(env, home if elsewhere else None)))
        worlds += [env.settings.world] * env.users
        replaced += env.replaced_items
    simulator, rollout = env.simulator, Trajectories.joined(parts)
    if "scored_in" in conditions:
        conditions = conditions | {"users": len(rollout.users)}
        notes = list(dict.fromkeys(notes + env.notes()))
    added = METRICS.build_all(conditions.get("added_metrics"), simulator, home.settings)
    window = conditions["env"].get("retention_window", 1)
    measured = measure(added, rollout)
    totals = with_measurements(per_user_totals(rollout, simulator, env.tier, window), measured)
    found = compute_metrics(rollout, totals, simulator.n_items)
    for name, value in measured.items():
        if not value.dim():
            found[name] = point_estimate(float(value))
    if "worlds" in conditions:
        totals["world"] = worlds
    notes = notes + policy.notes()
    if replaced:
        notes.append(
            f"{replaced / totals['items'].sum():.1%} of the items that the policy chose "
            "were not among the user's candidates, and were replaced by popular ones that are."
        )
    return Evaluation(dict(sorted(found.items())), totals, conditions, notes), rollout


def resolve_all(
    given: Sequence[PolicyLike], simulator: Simulator, task: str, settings: Mapping[str, Any]
) -> tuple[list[Policy], dict[str, Any]]:
    """Return the policies, and the settings without the two that describe a user's function."""
    settings = dict(settings)
    action, observation = settings.pop("action", None), settings.pop("observation", None)
    policies = [
        resolve(policy, simulator, task, action=action, observation=observation) for policy in given
    ]
    if action and all(policy.action_kind != action for policy in policies):
        raise InputError(f"action is {action}, which no policy here gives. Leave it out.")
    return policies, settings


def evaluation_env(
    policy: Policy,
    simulator: Simulator,
    task: str,
    purpose: Literal["evaluation", "collection"] = "evaluation",
    played: Tensor | None = None,
    /,
    *,
    users: int | None = None,
    seed: int | None = None,
    metrics: object = None,
    **settings: Any,
) -> EvaluationEnv:
    """Build the env in which this policy plays. It takes slates, and has not been reset yet.

    It has the users with the indices `played`, or else draws `users` of them. Only an evaluation
    draws from the held-out users.
    """
    env_type = task_named(task)
    settings, notes = policy.env_settings(simulator, task, settings)
    given = {"users": users, "seed": seed, "metrics": metrics}
    given = {name: value for name, value in given.items() if value is not None}
    cohort = ScoringSettings.parse({**policy.origin.get("evaluation", {}), **given})
    parsed = env_type.settings_on(simulator, settings)
    env = env_type(
        simulator,
        parsed,
        users=cohort.users if played is None else played,
        # This differs from every training seed, even one that a user passes to `make`.
        seed=derive_seed(cohort.seed, purpose),
        action="slate",
        autoreset=False,
        evaluating=purpose == "evaluation",
        # A `Policy` avoids them itself, and a logged slate must stay the one that was drawn.
        replaces_repeats=False,
    )
    conditions = {"users": cohort.users, "seed": cohort.seed, "env": parsed.model_dump()}
    if cohort.metrics:
        conditions["added_metrics"] = cohort.metrics
    return EvaluationEnv(env, conditions, notes + env.notes())


def paired(
    given: Sequence[PolicyLike], simulator: Simulator, task: str, arguments: Mapping[str, Any]
) -> tuple[list[Policy], dict[str, Any]]:
    """Return the policies, and the one set of `Evaluation.conditions` that pairs their episodes.

    `arguments` are some of `evaluate`'s. The others are the defaults of the first policy that was
    trained on this task, or else of the first that was trained at all.
    """
    policies, settings = resolve_all(given, simulator, task, arguments)
    leading = min(policies, key=lambda each: (each.origin.get("task") != task, not each.origin))
    return policies, evaluation_env(leading, simulator, task, **settings).conditions
