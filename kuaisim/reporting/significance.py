"""Two-sided t-tests of the difference between two rows, and Holm's correction."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtr

from kuaisim.envs.intervals import Estimate, combined_error, t_interval
from kuaisim.envs.metrics import per_episode
from kuaisim.evaluation.leaderboard import Score

LEVEL = 0.05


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
    mean, (error, freedom) = float(by_user.mean()), combined_error([by_user, *by_seed])
    p_value = float(2 * stdtr(freedom, -abs(mean) / error)) if error else None
    return t_interval(mean, error, freedom), p_value


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust p-values by Holm's step-down method. A missing one still counts as a comparison."""
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for place, (p, index) in enumerate(known):
        adjusted[index] = largest = min(1.0, max(largest, (len(p_values) - place) * p))
    return adjusted
