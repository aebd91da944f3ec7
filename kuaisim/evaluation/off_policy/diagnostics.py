"""Warnings about an off-policy estimate that the log cannot support."""

from collections.abc import Mapping

import numpy as np

from kuaisim.evaluation.off_policy.estimators import FEW_REWARDS, NO_INTERVAL, Valued, mean_weight
from kuaisim.evaluation.off_policy.weighted_log import WeightedLog

SMALL_SAMPLE = 50
_FEW_USERS = 30
_TOLERATED_SHARE = 0.05
"""A target may leave the log this often, and the mean weight be this far from 1, unremarked."""


def overlap_warnings(log: WeightedLog, values: Mapping[str, Valued]) -> list[str]:
    found = []
    if small := _names(values, "effective_sample_size", SMALL_SAMPLE):
        found.append(
            f"The policy goes where the log did not. Of {len(log):,} requests, the effective "
            f"sample size is only {small}. Do not rely on those estimates. Below {NO_INTERVAL}, "
            "the interval is the whole range of the rewards."
        )
    if (unseen := log.target_shares()[log.item_counts() == 0].sum()) > _TOLERATED_SHARE:
        found.append(
            f"{unseen:.0%} of what the policy shows are items that these rows never show. The log "
            "cannot value them: ips counts them as no reward, and the others as average."
        )
    weight = mean_weight(log)
    margin = max(_TOLERATED_SHARE, 1.5 * (weight["high"] - weight["mean"]))
    if abs(weight["mean"] - 1) > margin and weight["mean"]:
        found.append(
            f"The importance weights average {weight['mean']:.3g}, and should average 1. Either "
            "the propensities are wrong, or the policy shows what the logging policy could not, or "
            "it was made from these rows."
        )
    if (users := np.count_nonzero(np.bincount(log.users))) < _FEW_USERS:
        found.append(f"The intervals rest on only {users} users.")
    return found


def reward_notes(values: Mapping[str, Valued]) -> list[str]:
    sound = {name: it for name, it in values.items() if it.effective_sample_size >= NO_INTERVAL}
    if not (few := _names(sound, "effective_rewards", FEW_REWARDS)):
        return []
    return [f"The intervals are rough, since the effective number of rewards is only {few}."]


def _names(values: Mapping[str, Valued], field: str, limit: float) -> str:
    """Write such as `2 for ips, snips; 40 for rips`."""
    by_size: dict[int, list[str]] = {}
    for name, it in values.items():
        if getattr(it, field) < limit:
            by_size.setdefault(round(getattr(it, field)), []).append(name)
    return "; ".join(f"{size} for {', '.join(names)}" for size, names in by_size.items())
