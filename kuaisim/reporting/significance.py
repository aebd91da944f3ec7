"""Two-sided tests of the difference between two rows, and Holm's correction."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from kuaisim.envs.intervals import Estimate, interval_around, margin_of_error
from kuaisim.envs.metrics import per_episode
from kuaisim.evaluation.leaderboard import Score

LEVEL = 0.05
_SMALLEST_P = 1e-50


def difference(
    ours: Mapping[int, Score], theirs: Mapping[int, Score], metric: str
) -> tuple[Estimate, float | None]:
    """Return our mean minus theirs, and the p-value that agrees with its interval.

    The error has two parts. All seeds are evaluated on the same users, so more seeds do not shrink
    the part that comes from sampling those. Equal seeds are paired, since they were trained on the
    same users, and unequal seeds are two unpaired samples.
    """
    first, second = (
        np.array([per_episode(side[seed].per_user, metric) for seed in sorted(side)])
        for side in (ours, theirs)
    )
    by_user = first.mean(0) - second.mean(0)
    is_paired = ours.keys() == theirs.keys()
    by_seed = [(first - second).mean(1)] if is_paired else [first.mean(1), second.mean(1)]
    mean, samples = float(by_user.mean()), [by_user, *by_seed]
    return interval_around(mean, samples), _p_value(mean, samples)


def _p_value(mean: float, samples: Sequence[ArrayLike]) -> float | None:
    """Find the level at which the interval just reaches zero, if there is an interval."""
    if not margin_of_error(samples):
        return None

    def overshoot(log_level: float) -> float:
        return margin_of_error(samples, np.exp(log_level)) - abs(mean)

    if overshoot(lowest := np.log(_SMALLEST_P)) <= 0:
        return _SMALLEST_P
    return 1.0 if overshoot(0) >= 0 else float(np.exp(brentq(overshoot, lowest, 0)))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust p-values by Holm's step-down method. A missing one still counts as a comparison."""
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for place, (p, index) in enumerate(known):
        adjusted[index] = largest = min(1.0, max(largest, (len(p_values) - place) * p))
    return adjusted
