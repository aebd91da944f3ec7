"""95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit


class Estimate(TypedDict):
    mean: float
    low: float
    high: float


def point_estimate(value: float) -> Estimate:
    """Wrap a value that has no interval."""
    return Estimate(mean=float(value), low=float(value), high=float(value))


def is_significant(estimate: Estimate) -> bool:
    """Return whether the estimate has an interval that excludes zero."""
    low, high = estimate["low"], estimate["high"]
    return low < high and (low > 0 or high < 0)


def mean_interval(values: ArrayLike) -> Estimate:
    """Estimate a mean with Student's t-interval. Values that do not vary get no interval."""
    sample = np.asarray(values, float)
    return interval_around(float(sample.mean()), [sample])


def interval_around(mean: float, samples: Sequence[ArrayLike]) -> Estimate:
    """Estimate a mean whose error is the sum of the errors of these independent samples' means."""
    half = margin_of_error(samples)
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def margin_of_error(samples: Sequence[ArrayLike], level: float = 0.05) -> float:
    """Add the half-widths of the samples' t-intervals in quadrature (Banerjee, 1961).

    Welch's method would be too narrow where a sample has two or three values, as seeds often do.
    """
    varying = (it for it in map(np.asarray, samples) if np.ptp(it))
    return math.hypot(
        *(stdtrit(len(it) - 1, level / 2) * np.sqrt(it.var(ddof=1) / len(it)) for it in varying)
    )


def widened(estimate: Estimate, repeats: Sequence[float]) -> Estimate:
    """Add to an interval, in quadrature, the variation between repeats of what it holds fixed."""
    mean, half = estimate["mean"], estimate["high"] - estimate["mean"]
    if len(repeats) < 2 or not half:
        return estimate
    half = float(np.hypot(half, stdtrit(len(repeats) - 1, 0.975) * np.std(repeats, ddof=1)))
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """Estimate the ratio of two sums, each of which has an entry for each user."""
    return mean_interval(linearised(numerators, denominators))


def paired_ratios(
    first: tuple[ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike]
) -> Estimate:
    """Estimate the first ratio minus the second, where both are over the same users."""
    return mean_interval(linearised(*first) - linearised(*second))


def linearised(numerators: ArrayLike, denominators: ArrayLike) -> NDArray[np.float64]:
    """Apply the delta method: the users' values have the ratio's mean and standard error."""
    top, bottom = np.asarray(numerators, float), np.asarray(denominators, float)
    overall = top.sum() / bottom.sum()
    return np.asarray(overall + (top - overall * bottom) / bottom.mean())
