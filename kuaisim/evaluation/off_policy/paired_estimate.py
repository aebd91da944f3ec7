"""Two policies' off-policy estimates, on the held-out rows that a simulator keeps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.core.statistics import Estimate
from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.settings import MAX_USERS
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.evaluation.off_policy.estimators import (
    FEW_REWARDS,
    SMALL_SAMPLE,
    effective_sample_size,
    overlap_warnings,
    paired_lift,
    refusal,
    value,
)
from kuaisim.evaluation.off_policy.weighted_log import Array, Target, WeightedLog
from kuaisim.evaluation.row_scores import first_slates, row_rewards
from kuaisim.policies.base import Policy
from kuaisim.policies.baselines import Random
from kuaisim.simulator.correction import split_randomised
from kuaisim.simulator.simulator import Simulator

_MAX_SCORES, _MIN_USERS = 2**28, 1024
"""A policy may score the whole catalogue for each user, so a large one gets fewer users."""
_LEAST_SHARE_KEPT = 0.6
"""A fit drops rare items. That raises the weights of the other rows, which `snips` undoes."""


@dataclass(frozen=True)
class PairedEstimate:
    """The reward per item of each policy's first slate, by `snips`."""

    source: str
    """The rows are the test rows with their `propensities`, or the held-out `randomised` ones."""
    rows: int
    users: int
    a: Estimate | None
    """This is None if the policy would have shown none of the rows."""
    b: Estimate | None
    lift: Estimate | None
    effective_sample_size: dict[str, float]
    warnings: list[str]
    """If there are any, the verdict ignores this estimate."""


def paired_estimate(
    policies: list[Policy], simulator: Simulator, task: str, settings: dict[str, Any]
) -> PairedEstimate | None:
    """Return None if the simulator keeps no held-out rows with known propensities."""
    assert simulator.log is not None
    dataset, test = simulator.log.dataset, simulator.log.split.test
    randomised = split_randomised(dataset)[1]
    if dataset.propensities is not None:
        source, rows, logged = "propensities", dataset.rows.select(test), dataset.propensities[test]
        simulator = simulator.before_test()
    elif randomised is not None and dataset.unbiased:
        source, rows, n_items = "randomised", randomised, len(dataset.unbiased.rows.items.unique())
        logged = torch.full((len(rows),), 1 / n_items, dtype=torch.float64)
    else:
        return None
    settings = settings | {"scenario": None}
    env = evaluation_env(policies[0], simulator, task, users=2, **settings).env
    slots = _slots(rows, simulator) if source == "propensities" else None
    kept = _usable(rows, slots, env)
    users = rows.users[kept].unique()
    count = min(MAX_USERS, max(_MIN_USERS, _MAX_SCORES // simulator.n_items))
    users = users[torch.randperm(len(users), generator=generator(0, "held-out rows"))[:count]]
    kept &= torch.isin(rows.users, users)
    rows, logged = rows.select(kept), logged[kept]
    slot = None if slots is None else slots[kept].numpy()
    rewards = row_rewards(rows, env)
    if len(users) < 2 or rewards is None:
        return None

    logs = {}
    for name, policy in zip("ab", policies, strict=True):
        logs[name] = WeightedLog.of_rows(
            _target(policy, simulator, task, settings, rows, slot),
            items=rows.items.numpy(),
            rewards=rewards.numpy(),
            propensities=logged.numpy(),
            positions=None,
            users=rows.users.numpy(),
            n_items=simulator.n_items,
        )
    found, sizes, warnings = {}, {}, []
    for name, log in logs.items():
        is_valued = not refusal("snips", log)
        valued = value("snips" if is_valued else "ips", log)
        found[name] = valued.estimate if is_valued else None
        sizes[name] = valued.effective_sample_size
        doubts = overlap_warnings(log, {"snips": valued}, _LEAST_SHARE_KEPT)
        if not doubts and valued.effective_rewards < FEW_REWARDS:
            doubts = ["Too few of the rows that it would have shown have a reward."]
        warnings += [f"For {name.upper()}: {doubt}" for doubt in doubts]
    differing = effective_sample_size(np.abs(logs["a"].ratios - logs["b"].ratios))
    if differing < SMALL_SAMPLE:
        warnings.append(f"The two policies differ on only {differing:.0f} effective rows.")
    lift = paired_lift(*logs.values()) if all(found.values()) else None
    return PairedEstimate(
        source, len(rows), len(users), found["a"], found["b"], lift, sizes, warnings
    )


def _slots(rows: Histories, simulator: Simulator) -> Tensor | None:
    contexts = simulator.catalogue.contexts
    if rows.contexts is None or "position" not in contexts.values:
        return None
    column, slots = list(contexts.values).index("position"), torch.zeros_like(rows.items)
    for slot, position in enumerate(sorted(contexts.values["position"], key=int)):
        slots[rows.contexts[:, column] == contexts.codes_of({"position": position})[column]] = slot
    return slots


def _usable(rows: Histories, slots: Tensor | None, env: TaskEnv) -> Tensor:
    """Mark the rows within a slate, of users who have candidates, in any context that is set."""
    kept = (
        torch.ones(len(rows), dtype=torch.bool)
        if slots is None
        else slots < env.settings.slate_size
    )
    if env.candidates is not None:
        kept &= env.candidates.counts(rows.users) > 0
    context = env.settings.context
    if context and rows.contexts is not None:
        contexts = env.simulator.catalogue.contexts
        named = [column for column, name in enumerate(contexts.values) if name in context]
        kept &= (rows.contexts == contexts.codes_of(context))[:, named].all(1)
    return kept


def _target(
    policy: Policy,
    simulator: Simulator,
    task: str,
    settings: dict[str, Any],
    rows: Histories,
    slots: Array | None,
) -> Target:
    users, places = rows.users.unique(return_inverse=True)
    env = evaluation_env(policy, simulator, task, "evaluation", users, **settings).env
    if isinstance(policy, Random) and env.candidates is None:
        return Target.uniform(np.full(len(rows), 1 / simulator.n_items))
    slates = first_slates(policy, env)
    return Target.of_lists(slates.numpy(), places.numpy(), rows.items.numpy(), slots)
