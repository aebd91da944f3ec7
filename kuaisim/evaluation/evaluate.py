"""Scoring a policy on whole episodes, with a seed that training never uses.

Training and evaluation draw from the same pool of users, unless the env sets `held_out_users`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from warnings import warn

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning, unknown
from kuaisim.core.seeding import derive_seed, one_thread
from kuaisim.core.settings import Seed, Settings
from kuaisim.envs.base import MAX_USERS
from kuaisim.envs.metrics import Metrics, Rollout, measure, per_user_totals
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.external_rankers import (
    ExternalRanker,
    is_code,
    is_fixed,
    is_ranker,
    load_ranker,
)
from kuaisim.evaluation.heuristics import HEURISTIC_NAMES, HEURISTICS
from kuaisim.evaluation.policy import Policy, load_policy
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

Resolved = Policy | ExternalRanker | Callable[[Tensor], object] | str
PolicyLike = Resolved | pd.DataFrame | os.PathLike[str]


class EvaluationSettings(Settings):
    users: int = Field(2048, ge=2, le=MAX_USERS)
    seed: Seed = 0


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    """Each name's `mean`, `low` and `high` (95%, over users)."""
    per_user: pd.DataFrame
    """Each episode's totals. Row i is the same user, with the same luck, for every policy."""
    conditions: dict[str, Any]
    """The `users`, `seed` and `env` settings that were used."""
    notes: list[str]
    """Warnings about the env and the policy, and where a ranker's slates were not its own."""


@one_thread()
@torch.no_grad()
def evaluate(
    policy: PolicyLike,
    simulator: SimulatorLike,
    task: str,
    *,
    users: int | None = None,
    seed: int | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a policy: a trained one or its folder, a reference's name, a ranker's
    `package.module:function`, a table of scores or its file, or a function of observations.

    The last gives slates, or in the retention task fusion weights, unless `action` is among the
    env `settings`. What is not given is as in a trained policy's own run, so that by default it
    repeats its logged evaluation; for the others it is 2,048 users, seed 0 and the task's defaults.
    """
    kind, simulator = task_named(task), as_simulator(simulator)
    chosen = {
        name: value for name, value in (("users", users), ("seed", seed)) if value is not None
    }
    action = settings.pop("action", None) if callable(policy) else None
    policy, cautions = resolve(policy, simulator, task), []
    if isinstance(policy, ExternalRanker):
        action = "slate"
    elif isinstance(policy, Policy):
        own = kind.settings_type.neutral_values() | policy.origin["env"]
        if (policy.origin["task"], own.get("preset", "calibrated")) != (task, simulator.preset):
            own = {}
        settings = own | {"slate_size": policy.slate_size} | settings
        _check_fit(policy, simulator, task, settings["slate_size"])
        chosen = policy.origin["evaluation"] | chosen
        held_out = kind.settings_on(simulator, settings).held_out_users
        cautions += policy.source_notes(settings) + _overlap_notes(policy, held_out)
        action, policy = policy.action_kind, policy.act
    cohort = EvaluationSettings.parse(chosen)
    parsed = kind.settings_on(simulator, settings)
    env_settings = parsed.model_dump()
    env = kind(
        simulator.to(CPU),
        parsed,
        users=cohort.users,
        # Apart from every training seed, a user's own `make(seed=...)` included.
        seed=derive_seed(cohort.seed, "evaluation"),
        action=action or kind.action_kinds[0],
        autoreset=False,
        evaluating=True,
    )
    cautions += env.notes()
    for caution in cautions:
        warn(caution, ResultWarning, stacklevel=4)  # Past the two decorators.
    notes: Callable[[], list[str]] = list
    if isinstance(policy, ExternalRanker):
        notes, policy = policy.notes, partial(policy.slates, env)
    elif isinstance(policy, str):
        policy = partial(HEURISTICS[task].act, policy, env)
    rollout = Rollout.play(env, policy)
    totals = per_user_totals(rollout, simulator, kind.tier, env_settings.get("retention_window", 1))
    conditions = {**cohort.model_dump(), "env": env_settings}
    metrics = measure(rollout, totals, simulator.n_items)
    return Evaluation(metrics, totals, conditions, cautions + notes())


def resolve(policy: PolicyLike, simulator: Simulator, task: str) -> Resolved:
    """Load whatever has to be loaded. Only a reference is still a name."""
    if isinstance(policy, pd.DataFrame):
        return load_ranker(policy, simulator.catalogue)
    if not isinstance(policy, str | os.PathLike):
        return policy
    if isinstance(policy, str) and policy in HEURISTICS[task].policies:
        return policy
    if is_ranker(os.fspath(policy)):
        return load_ranker(os.fspath(policy), simulator.catalogue)
    return _load(policy, task)


def own_task(*names: str) -> str:
    """That of the first saved policy's run. With none, the session task if all can do that."""
    for name in names:
        if not is_fixed(name):
            return str(_load(name, "session").origin["task"])
    others = HEURISTIC_NAMES - {*HEURISTICS["session"].policies}
    return "retention" if others & {*names} else "session"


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


def _check_fit(policy: Policy, simulator: Simulator, task: str, slate_size: object) -> None:
    if policy.action_kind not in task_named(task).action_kinds:
        raise InputError(
            f"the policy gives {policy.action_kind} actions, which the {task} task does not take. "
            f"Evaluate it on the {policy.origin['task']} task."
        )
    if policy.action_kind == "slate" and slate_size != policy.slate_size:
        raise InputError(
            f"the policy gives slates of {policy.slate_size} items. Leave slate_size unset."
        )
    ours, theirs = policy.catalogue, simulator.catalogue
    if not (
        ours.behaviours == theirs.behaviours
        and ours.user_ids.equals(theirs.user_ids)
        and ours.item_ids.equals(theirs.item_ids)
        and torch.allclose(ours.item_vectors, theirs.item_vectors, atol=1e-3)
    ):
        raise InputError(
            "the policy was trained on other users or items than this simulator's. "
            "Use a simulator fitted to the same log with the same --min-interactions."
        )
