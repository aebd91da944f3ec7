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
from kuaisim.evaluation.evaluate import Resolved, actor, evaluation_env
from kuaisim.evaluation.off_policy.estimators import (
    FEW_REWARDS,
    SMALL_SAMPLE,
    effective_sample_size,
    overlap_warnings,
    paired_lift,
    refusal,
    value,
)
from kuaisim.evaluation.off_policy.weighted_log import Array, WeightedLog, listed_propensities
from kuaisim.evaluation.row_scores import row_rewards
from kuaisim.simulator.correction_fitting import split_randomised
from kuaisim.simulator.observation import USER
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
    policies: list[Resolved], simulator: Simulator, task: str, settings: dict[str, Any]
) -> PairedEstimate | None:
    """Return None if the simulator keeps no held-out rows with known propensities."""
    assert simulator.log is not None
    dataset, test = simulator.log.dataset, simulator.log.split.test
    if dataset.propensities is not None:
        source, rows, logged = "propensities", dataset.rows.select(test), dataset.propensities[test]
        simulator = simulator.as_of(~test)
    elif (randomised := split_randomised(dataset)[1]) is not None and dataset.unbiased:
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
    if len(users) < 2 or (rewards := row_rewards(rows, env)) is None:
        return None

    logs = {}
    for name, policy in zip("ab", policies, strict=True):
        env = evaluation_env(policy, simulator, task, users=len(users), **settings).env
        target, drawn = _target(policy, env, rows, slot)
        logs[name] = WeightedLog(
            items=rows.items[:, None].numpy(),
            positions=np.zeros((len(rows), 1), int),
            rewards=rewards[:, None].numpy(),
            ratios=(target / logged.numpy())[:, None],
            target_items=drawn,
            users=rows.users.numpy(),
            first=None,
            n_items=simulator.n_items,
            slots=None,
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
        warnings += [f"For {name.upper()}: {it}" for it in doubts]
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
    if (context := env.settings.context) and rows.contexts is not None:
        contexts = env.simulator.catalogue.contexts
        named = [column for column, name in enumerate(contexts.values) if name in context]
        kept &= (rows.contexts == contexts.codes_of(context))[:, named].all(1)
    return kept


def _target(
    policy: Resolved, env: TaskEnv, rows: Histories, slots: Array | None
) -> tuple[Array, Array]:
    """Return the policy's propensities of the rows, and its `WeightedLog.target_items`."""
    if policy == "random" and env.actions.kind == "slate" and env.candidates is None:
        return np.full(len(rows), 1 / env.simulator.n_items), np.zeros((len(rows), 0), int)
    env.cohort.pool = users = rows.users.unique()
    observation = env.reset()
    slates = env.step(actor(policy, env)(observation)).slate
    of_row = observation[:, USER].argsort()[torch.searchsorted(users, rows.users)]
    return listed_propensities(slates.numpy(), of_row.numpy(), rows.items.numpy(), slots)
