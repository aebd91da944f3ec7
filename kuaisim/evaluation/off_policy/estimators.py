"""The off-policy estimators. All but `pdis` estimate the mean reward of an item that is shown."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from kuaisim.core.statistics import Estimate, paired_ratios, ratio
from kuaisim.evaluation.off_policy.reward_model import RewardModel
from kuaisim.evaluation.off_policy.weighted_log import Array, WeightedLog

NO_INTERVAL = 30
"""Below this effective sample size, the interval is the whole range of the rewards."""
FEW_REWARDS = 10
_FEWEST_USERS = 10
"""It is so too where the weights rest on fewer users than this."""
_COMMON_STEP = 0.02
"""`pdis` is judged by its worst step, among those that this share of the episodes reach."""


class Terms(NamedTuple):
    """An estimate is the sum of `numerators` over that of `denominators`. Each has R entries."""

    numerators: Array
    weights: Array
    """The importance weights that it rests on. Each column is judged by itself."""
    denominators: Array | None = None
    """By default each request counts as 1."""
    steps: float = 1
    """The most rewards that the estimated value can be a sum of."""
    bias: float = 0
    """How far the truth may be from the estimate, beyond its sampling error."""
    max_sample_size: float = np.inf
    """A limit on the effective sample size, which `weights` does not show."""
    weighted_rows: Array | None = None
    """Marks one request for each weight, if not every request has a weight of its own."""


class EstimatorResult(NamedTuple):
    """An estimate, and the measures of how much of the log it rests on."""

    estimate: Estimate
    effective_sample_size: float
    effective_rewards: float
    """The effective number of requests, or slots, that had a reward."""
    effective_users: float
    mean_weight: Estimate
    """It is 1 in expectation, if the propensities are right and cover all that the target shows."""


def ips(log: WeightedLog, gamma: float) -> Terms:
    weights = log.ratios.prod(1)
    return Terms(weights * log.rewards.mean(1), weights[:, None])


def snips(log: WeightedLog, gamma: float) -> Terms:
    return (terms := ips(log, gamma))._replace(denominators=terms.weights[:, 0])


def dm(log: WeightedLog, gamma: float) -> Terms:
    model = RewardModel(log)
    weights, residuals = model.row_weights(), log.rewards - model.logged()
    # These bring the model's own sampling error into the interval, and leave its mean as it is.
    errors = (weights * residuals).mean(1)
    smoothing = float((model.row_weights(prior_rows=1e-9) * residuals).mean())
    return Terms(model.under_target() + errors - errors.mean(), weights, bias=smoothing)


def dr(log: WeightedLog, gamma: float) -> Terms:
    model, weights = RewardModel(log), log.ratios.prod(1)
    residuals = (log.rewards - model.logged()).mean(1)
    return Terms(model.under_target() + weights * residuals, weights[:, None])


def iips(log: WeightedLog, gamma: float) -> Terms:
    return Terms((log.ratios * log.rewards).mean(1), log.ratios)


def rips(log: WeightedLog, gamma: float) -> Terms:
    weights = log.ratios.cumprod(1)
    return Terms((weights * log.rewards).mean(1), weights)


def pseudo_inverse(log: WeightedLog, gamma: float) -> Terms:
    weights = log.ratios.sum(1) - log.ratios.shape[1] + 1
    return Terms(weights * log.rewards.mean(1), weights[:, None])


def pdis(log: WeightedLog, gamma: float) -> Terms:
    """Estimate an episode's discounted sum of its requests' mean rewards."""
    assert log.first is not None
    by_episode = pd.Series(log.ratios.prod(1)).groupby(log.first.cumsum())
    weights, steps = by_episode.cumprod().to_numpy(), by_episode.cumcount().to_numpy()
    counts, sums, squares = (np.bincount(steps, it) for it in (None, weights, weights**2))
    sizes = _effective_sizes(sums, squares)[counts >= _COMMON_STEP * counts[0]]
    return Terms(
        numerators=gamma**steps * weights * log.rewards.mean(1),
        weights=(weights * np.roll(log.first, -1))[:, None],  # An episode has its last request's.
        denominators=log.first,
        steps=(gamma ** np.arange(len(counts))).sum(),
        max_sample_size=float(sizes.min()),
        weighted_rows=log.first,
    )


ESTIMATORS: dict[str, Callable[[WeightedLog, float], Terms]] = {
    it.__name__: it for it in (ips, snips, dm, dr, iips, rips, pseudo_inverse, pdis)
}


def refusal(name: str, log: WeightedLog) -> str | None:
    """Say why this estimator cannot be used on this log, or return None if it can."""
    if name == "snips" and not log.ratios.prod(1).any():
        return "the target would have shown none of the logged requests"
    if name in ("iips", "rips", "pseudo_inverse", "pdis") and log.slots is None:
        return "the log must have whole slates, and --slots must say how they were drawn"
    is_dependent = log.slots != "independent" and log.ratios.shape[1] > 1
    if name in ("iips", "pseudo_inverse") and is_dependent:
        return "the slots must have been drawn independently, as by `collect --independent`"
    if name == "pdis" and log.first is None:
        return "the log must have sessions, from `columns.session_id` or `idle_minutes`"
    return None


def value(name: str, log: WeightedLog, gamma: float = 1) -> EstimatorResult:
    """Apply an estimator. The interval treats each user as one observation."""
    terms = ESTIMATORS[name](log, gamma)
    size = min(terms.max_sample_size, effective_sample_size(terms.weights))
    users = effective_sample_size(np.bincount(log.users, np.abs(terms.weights).mean(1))[:, None])
    weight = ratio(*_by_user(log, Terms(terms.weights.mean(1), terms.weights, terms.weighted_rows)))
    rewards = log.rewards if terms.weights.shape == log.rewards.shape else log.rewards.mean(1)
    rewarded = effective_sample_size((terms.weights * rewards.reshape(len(log), -1)).reshape(-1, 1))
    lowest = terms.steps * min(0, float(log.rewards.min()))
    highest = terms.steps * max(float(log.rewards.max()), float(not log.rewards.any()))
    estimate = ratio(*_by_user(log, terms))
    mean = estimate["mean"]
    low, high = estimate["low"] + min(0, terms.bias), estimate["high"] + max(0, terms.bias)
    if size < NO_INTERVAL or users < _FEWEST_USERS:
        low, high = min(lowest, mean), max(highest, mean)
    elif rewarded < FEW_REWARDS:  # The rule of three: no event in n trials allows a rate of 3 / n.
        low, high = min(low, mean + 3 * lowest / size), max(high, mean + 3 * highest / size)
    low = max(low, min(lowest, mean))
    return EstimatorResult(Estimate(mean=mean, low=low, high=high), size, rewarded, users, weight)


def paired_lift(a: WeightedLog, b: WeightedLog) -> Estimate:
    """Estimate B's value minus A's by `snips`, on the same rows."""
    return paired_ratios(_by_user(b, snips(b, 1)), _by_user(a, snips(a, 1)))


def effective_sample_size(weights: Array) -> float:
    """Return (sum of w)^2 / (sum of w^2), for the column in which it is lowest."""
    scaled = weights / np.abs(weights).max(0).clip(1e-300)
    return float(_effective_sizes(scaled.sum(0), np.square(scaled).sum(0)).min())


def _effective_sizes(sums: Array, sums_of_squares: Array) -> Array:
    return np.asarray(sums**2 / sums_of_squares.clip(1e-300))


def _by_user(log: WeightedLog, terms: Terms) -> tuple[Array, Array]:
    present = np.bincount(log.users) > 0
    top, bottom = (np.bincount(log.users, it) for it in (terms.numerators, terms.denominators))
    return top[present], bottom[present]
