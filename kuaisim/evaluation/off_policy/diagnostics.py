"""Warnings about an off-policy estimate that the log cannot support."""

from collections.abc import Mapping

from kuaisim.evaluation.off_policy.estimators import FEW_REWARDS, NO_INTERVAL, EstimatorResult
from kuaisim.evaluation.off_policy.weighted_log import WeightedLog

SMALL_SAMPLE = 50
_FEW_USERS = 30
_TOLERATED_SHARE = 0.05
"""A target may leave the log this often, and the mean weight be this far from 1, unremarked."""


def overlap_warnings(
    log: WeightedLog, values: Mapping[str, EstimatorResult], share_kept: float = 1
) -> list[str]:
    """`share_kept` is the least share of the logged traffic that the items of `log` have."""
    found = []
    if small := _names(values, "effective_sample_size", SMALL_SAMPLE):
        found.append(
            f"The policy goes where the log did not. Of {len(log):,} requests, the effective "
            f"sample size is only {small}. Do not rely on those estimates. Below {NO_INTERVAL}, "
            "the interval is the whole range of the rewards. More rows, more exploration, fewer "
            "items or shorter slates would raise it."
        )
    if (unseen := log.target_shares()[log.item_counts() == 0].sum()) > _TOLERATED_SHARE:
        found.append(
            f"{unseen:.0%} of what the policy shows are items that these rows never show. The log "
            "cannot value them: ips counts them as no reward, and the others as average."
        )
    sound = {name: it for name, it in values.items() if it.effective_sample_size >= SMALL_SAMPLE}
    if few := _names(sound, "effective_users", _FEW_USERS):
        return [*found, f"The effective number of users is only {few}, so do not rely on those."]
    for name, it in sound.items():
        mean = it.mean_weight["mean"]
        margin = max(_TOLERATED_SHARE, 1.5 * (it.mean_weight["high"] - mean))
        if not 1 - margin <= mean <= 1 / share_kept + margin:
            found.append(
                f"The importance weights average {mean:.3g} for {name}, and should average 1. The "
                "cause may bias the other estimators too. Either the policy was made from these "
                "rows, or it shows what the logging policy could not, or the propensities are "
                "wrong."
            )
            break
    return found


def reward_notes(values: Mapping[str, EstimatorResult]) -> list[str]:
    sound = {name: it for name, it in values.items() if it.effective_sample_size >= NO_INTERVAL}
    if not (few := _names(sound, "effective_rewards", FEW_REWARDS)):
        return []
    return [f"The intervals are rough, since the effective number of rewards is only {few}."]


def _names(values: Mapping[str, EstimatorResult], field: str, limit: float) -> str:
    """Write such as `2 for ips, snips; 40 for rips`."""
    by_size: dict[int, list[str]] = {}
    for name, it in values.items():
        if getattr(it, field) < limit:
            by_size.setdefault(round(getattr(it, field)), []).append(name)
    return "; ".join(f"{size} for {', '.join(names)}" for size, names in by_size.items())
