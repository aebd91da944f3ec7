"""The metrics. They are pure functions of a rollout, so that any policy's slates can be scored."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.statistics import Estimate, linearised, paired_ratios, point_estimate, ratio
from kuaisim.envs.base import Tier
from kuaisim.envs.trajectories import Trajectories
from kuaisim.envs.users import slate_similarity
from kuaisim.simulator.returns import CHURN
from kuaisim.simulator.simulator import Simulator

REVISION = 1
"""Raise it when a change to evaluation alters a metric. Finished trials are then run again."""
BATCH = 128
"""Coverage and the maximum L-reward are measured over this many users at the same request."""

Metrics = dict[str, Estimate]


def per_user_totals(
    rollout: Trajectories, simulator: Simulator, tier: Tier, retention_window: int = 1
) -> pd.DataFrame:
    """Return a row for each episode. A metric with an interval is a ratio of two columns' sums."""
    requests = rollout.shown.sum(0)
    slate_size = rollout.slates.shape[-1]
    totals = {
        "requests": requests,
        "items": requests * slate_size,
        "reward": rollout.l_rewards.double().sum(0),
    }
    if tier != "request":
        totals["sessions"] = rollout.session_ends.sum(0)
    if tier == "retention":
        days = rollout.return_days
        totals |= {
            "gaps": (days > 0).sum(0),
            "return_days": days.sum(0),
            "retained": ((days > 0) & (days <= retention_window)).sum(0),
            "churned": (days == CHURN).sum(0),
        }
    if slate_size > 1:
        # Filling one tensor keeps small results from pinning the large temporaries' memory.
        similarity = torch.empty(rollout.shown.shape, dtype=torch.float64)
        for request, slates in enumerate(rollout.slates):
            similarity[request] = slate_similarity(slates, simulator).mean(1)
        totals["diversity"] = ((1 - similarity) * rollout.shown).sum(0)
    counted = reduce(torch.add, (feedback.sum(1) for feedback in rollout.feedback))
    for name, counts in zip(simulator.behaviours, counted.T, strict=True):
        totals[f"behaviour/{name}"] = counts
    if rollout.amounts is not None:
        summed = rollout.amounts.double().sum((0, 2))
        for name, sums in zip(simulator.amounts, summed.T, strict=True):
            totals[f"amount/{name}"] = sums
    for name, values in rollout.scenario_metrics.items():
        totals[f"scenario/{name}"] = values.double().sum(0)
    columns = {name: values.numpy() for name, values in totals.items()}
    return pd.DataFrame({"user_id": simulator.user_ids[rollout.users.numpy()], **columns})


def with_measurements(totals: pd.DataFrame, measured: Mapping[str, Tensor]) -> pd.DataFrame:
    """Add the plug-in metrics that have a value for each episode."""
    columns = {name: values.double().numpy() for name, values in measured.items() if values.dim()}
    return totals.assign(episodes=1, **columns) if columns else totals


def compute_metrics(rollout: Trajectories, totals: pd.DataFrame, n_items: int) -> Metrics:
    """Compute every metric, given the rollout's `per_user_totals`."""
    metrics = {name: ratio(*parts) for name, parts in _ratios(totals).items()}
    batches = _batches(rollout.shown)
    coverage = [len(rollout.slates[request, users].unique()) for request, users in batches]
    maxima = [rollout.l_rewards[request, users].max().item() for request, users in batches]
    metrics |= {
        "request/coverage": point_estimate(sum(coverage) / len(batches)),
        "request/max_l_reward": point_estimate(sum(maxima) / len(batches)),
        "request/catalogue_coverage": point_estimate(
            len(rollout.slates[rollout.shown].unique()) / n_items
        ),
    }
    if "sessions" in totals:
        metrics["session/max_depth"] = point_estimate(_max_depth(rollout))
    return dict(sorted(metrics.items()))


def lift(totals: pd.DataFrame, baseline: pd.DataFrame) -> Metrics:
    """Subtract the baseline from each ratio metric, paired by episode. The seeds must match."""
    if not totals["user_id"].equals(baseline["user_id"]):
        raise ValueError("a paired difference needs two evaluations of the same users")
    others = _ratios(baseline)
    return {
        name: paired_ratios(parts, others[name])
        for name, parts in _ratios(totals).items()
        if name in others
    }


def per_episode(totals: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
    """Give each episode a value of each ratio metric, with the ratio's mean and standard error."""
    return {name: linearised(*parts) for name, parts in _ratios(totals).items()}


def _ratios(totals: pd.DataFrame) -> dict[str, tuple[pd.Series, pd.Series]]:
    """Return the numerators and the denominators of each metric that these totals give."""
    columns = {
        f"{name}_rate": (name, "items") for name in totals if str(name).startswith("behaviour/")
    }
    columns |= {
        "request/avg_l_reward": ("reward", "requests"),
        "request/ild": ("diversity", "requests"),
        "retention/churn": ("churned", "gaps"),
        "retention/return_day": ("return_days", "gaps"),
        "retention/user_retention": ("retained", "gaps"),
    }
    columns |= {name: (name, "requests") for name in totals.filter(regex="^scenario/").columns}
    columns |= {name: (name, "episodes") for name in totals.filter(regex="^metric/").columns}
    amounts = totals.filter(regex="^amount/").columns
    columns |= {f"{name}_per_item": (name, "items") for name in amounts}
    if "sessions" in totals:
        columns |= {f"{name}_per_session": (name, "sessions") for name in amounts}
        columns |= {
            "session/avg_reward": ("reward", "requests"),
            "session/depth": ("requests", "sessions"),
            "session/total_reward": ("reward", "sessions"),
        }
    return {
        name: (totals[top], totals[bottom])
        for name, (top, bottom) in columns.items()
        if top in totals
    }


def _batches(shown: Tensor) -> list[tuple[int, Tensor]]:
    """List each full batch's request and users. A cohort of under `BATCH` users is one batch."""
    size = min(BATCH, shown.shape[1])
    return [
        (request, users)
        for request, present in enumerate(shown)
        for users in present.nonzero()[:, 0].split(size)
        if len(users) == size
    ]


def _max_depth(rollout: Trajectories) -> int:
    deepest = 0
    depths = torch.zeros_like(rollout.users)
    for shown, ended in zip(rollout.shown, rollout.session_ends, strict=True):
        depths += shown
        deepest = max(deepest, int(depths.max()))
        depths *= ~ended
    return deepest
