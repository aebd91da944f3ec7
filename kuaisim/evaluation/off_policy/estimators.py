"""The off-policy estimators. All but `pdis` estimate the mean reward of an item that is shown."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from kuaisim.core.statistics import Estimate, paired_ratios, ratio
from kuaisim.evaluation.off_policy.weighted_log import Array, WeightedLog
from kuaisim.simulator.catalogue import PRIOR_ROWS

FOLDS = 5


class RewardModel:
    """It is cross-fitted: a user's requests are predicted from the users of the other folds."""

    def __init__(self, log: WeightedLog) -> None:
        self._log = log
        self.folds = (pd.util.hash_array(log.users.astype(np.int64)) % FOLDS).astype(np.int32)
        sums, counts = self._outside_folds(log.items, log.n_items + 1, log.rewards)
        means = sums.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1)
        self.of_items: Array = (sums + PRIOR_ROWS * means) / (counts + PRIOR_ROWS)
        """(FOLDS, N + 1), and `of_positions` has a column for each position."""
        sums, counts = self._outside_folds(log.positions, int(log.positions.max()) + 1, log.rewards)
        self.of_positions: Array = (sums - counts * means) / (counts + PRIOR_ROWS)

    def logged(self) -> Array:
        """Return the (R, K) predictions for the items that were shown."""
        folds, log = self.folds[:, None], self._log
        return np.asarray(self.of_items[folds, log.items] + self.of_positions[folds, log.positions])

    def under_target(self) -> Array:
        """Return the (R,) mean predictions for what the target shows."""
        folds, log = self.folds, self._log
        found = self.of_positions[folds[:, None], log.positions].mean(1)
        if not log.target_items.size:
            return np.asarray(found + (self.of_items @ log.target_shares())[folds])
        for items in log.target_items.T:
            found += self.of_items[folds, items] / log.target_items.shape[1]
        return np.asarray(found)

    def row_weights(self, prior_rows: float = PRIOR_ROWS) -> Array:
        """Return the (R, K) weights that the logged rewards have in the target's predictions."""
        log = self._log
        per_row = log.target_shares() / (log.item_counts() + prior_rows)
        through_the_mean = prior_rows * per_row.sum() / log.items.size
        return np.asarray(log.items.size * (per_row[log.items] + through_the_mean))

    def _outside_folds(self, keys: Array, width: int, values: Array) -> tuple[Array, Array]:
        """Return the (FOLDS, width) sums and counts by key, each over all the other folds."""
        cells = (self.folds[:, None].astype(np.int64) * width + keys).ravel()
        sums, counts = (
            np.bincount(cells, weights, FOLDS * width).reshape(FOLDS, width)
            for weights in (values.ravel(), None)
        )
        return sums.sum(0) - sums, counts.sum(0) - counts


NO_INTERVAL = 30
"""Below this effective sample size, the interval is the whole range of the rewards."""
FEW_REWARDS = 10
_FEWEST_USERS = 10
"""If the weights rest on fewer users than this, the interval is also that whole range."""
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
    terms = ips(log, gamma)
    return terms._replace(denominators=terms.weights[:, 0])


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
    counts, sums, squares = (np.bincount(steps, term) for term in (None, weights, weights**2))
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
    estimator.__name__: estimator
    for estimator in (ips, snips, dm, dr, iips, rips, pseudo_inverse, pdis)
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
    top, bottom = (np.bincount(log.users, part) for part in (terms.numerators, terms.denominators))
    return top[present], bottom[present]


SMALL_SAMPLE = 50
_FEW_USERS = 30
_TOLERATED_SHARE = 0.05
"""A target may leave the log this often, and the mean weight be this far from 1, unremarked."""


def overlap_warnings(
    log: WeightedLog, values: Mapping[str, EstimatorResult], share_kept: float = 1
) -> list[str]:
    """`share_kept` is the least share of the logged traffic that the items of `log` have."""
    found = []
    small = _names(values, "effective_sample_size", SMALL_SAMPLE)
    if small:
        found.append(
            f"The policy goes where the log did not. Of {len(log):,} requests, the effective "
            f"sample size is only {small}. Do not rely on those estimates. Below {NO_INTERVAL}, "
            "the interval is the whole range of the rewards. More rows, more exploration, fewer "
            "items or shorter slates would raise it."
        )
    unseen = log.target_shares()[log.item_counts() == 0].sum()
    if unseen > _TOLERATED_SHARE:
        found.append(
            f"{unseen:.0%} of what the policy shows are items that these rows never show. The log "
            "cannot value them: ips counts them as no reward, and the others as average."
        )
    sound = {
        name: result
        for name, result in values.items()
        if result.effective_sample_size >= SMALL_SAMPLE
    }
    few = _names(sound, "effective_users", _FEW_USERS)
    if few:
        return [*found, f"The effective number of users is only {few}, so do not rely on those."]
    for name, result in sound.items():
        mean = result.mean_weight["mean"]
        margin = max(_TOLERATED_SHARE, 1.5 * (result.mean_weight["high"] - mean))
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
    sound = {
        name: result
        for name, result in values.items()
        if result.effective_sample_size >= NO_INTERVAL
    }
    few = _names(sound, "effective_rewards", FEW_REWARDS)
    if not few:
        return []
    return [f"The intervals are rough, since the effective number of rewards is only {few}."]


def _names(values: Mapping[str, EstimatorResult], field: str, limit: float) -> str:
    """Name those whose field is below the limit, as in `2 for ips, snips; 40 for rips`."""
    by_size: dict[int, list[str]] = {}
    for name, result in values.items():
        if getattr(result, field) < limit:
            by_size.setdefault(round(getattr(result, field)), []).append(name)
    return "; ".join(f"{size} for {', '.join(names)}" for size, names in by_size.items())
