"""Two-sided t-tests of the difference between two rows, and Holm's correction."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from scipy.special import stdtr, stdtrit

from kuaisim.envs.intervals import Estimate, welch_interval
from kuaisim.envs.metrics import lift
from kuaisim.evaluation.leaderboard import Score, over_seeds

LEVEL = 0.05


def difference(
    ours: Mapping[int, Score], theirs: Mapping[int, Score], metric: str
) -> tuple[Estimate, float | None]:
    """Return our mean minus theirs, and the p-value that agrees with its interval.

    Runs are paired by user and by seed, since equal seeds were trained on the same users. A single
    run is paired with each of the other side's. Unequal seeds are two unpaired samples.
    """
    if ours.keys() == theirs.keys():
        pairs = [(ours[seed], theirs[seed]) for seed in ours]
    elif min(len(ours), len(theirs)) == 1:
        pairs = list(product(ours.values(), theirs.values()))
    else:
        means = [[it.metrics[metric]["mean"] for it in side.values()] for side in (ours, theirs)]
        estimate = welch_interval(*means)
        return estimate, _p_value(estimate, _welch_freedom(means))
    estimate = over_seeds([lift(one.per_user, other.per_user) for one, other in pairs])[metric]
    sample_size = len(pairs) if len(pairs) > 1 else len(pairs[0][0].per_user)
    return estimate, _p_value(estimate, sample_size - 1)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust p-values by Holm's step-down method. A missing one still counts as a comparison."""
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for place, (p, index) in enumerate(known):
        adjusted[index] = largest = min(1.0, max(largest, (len(p_values) - place) * p))
    return adjusted


def _p_value(estimate: Estimate, freedom: float) -> float | None:
    """A difference that does not vary has no interval, and so it has no test."""
    if not (half := estimate["high"] - estimate["mean"]):
        return None
    standard_error = half / float(stdtrit(freedom, 0.975))
    return float(2 * stdtr(freedom, -abs(estimate["mean"]) / standard_error))


def _welch_freedom(samples: Sequence[Sequence[float]]) -> float:
    sizes = np.array([len(it) for it in samples])
    errors = np.array([np.var(it, ddof=1) for it in samples]) / sizes
    return float(errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum()) if errors.any() else 1
