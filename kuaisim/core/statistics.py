"""The 95% confidence intervals of means, ratios and differences, and their p-values."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

LEVEL = 0.05
_SMALLEST_P = 1e-50
_RESAMPLES = 10_000


class Estimate(TypedDict):
    mean: float
    low: float
    high: float


def point_estimate(value: float) -> Estimate:
    """Wrap a value that has no interval."""
    return Estimate(mean=float(value), low=float(value), high=float(value))


def half_width(estimate: Estimate) -> float:
    return (estimate["high"] - estimate["low"]) / 2


def standard_error(estimate: Estimate) -> float:
    """Return that of the normal distribution which has this 95% interval."""
    return half_width(estimate) / float(ndtri(1 - LEVEL / 2))


def normal_interval(mean: float, error: float, level: float = LEVEL) -> Estimate:
    """Return the interval that misses with probability `level`, given a standard error."""
    half = error * float(ndtri(1 - level / 2))
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def at_level(estimate: Estimate, level: float) -> Estimate:
    """Turn a 95% interval into one that misses with probability `level`."""
    return normal_interval(estimate["mean"], standard_error(estimate), level)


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


def margin_of_error(samples: Sequence[ArrayLike], level: float = LEVEL) -> float:
    """Add the half-widths of the samples' t-intervals in quadrature (Banerjee, 1961).

    Welch's method would be too narrow where a sample has two or three values, as seeds often do.
    """
    margins = []
    for sample in map(np.asarray, samples):
        if np.ptp(sample):
            error = np.sqrt(sample.var(ddof=1) / len(sample))
            margins.append(stdtrit(len(sample) - 1, level / 2) * error)
    return math.hypot(*margins)


def p_value(mean: float, samples: Sequence[ArrayLike]) -> float | None:
    """Find the level at which `interval_around` just reaches zero, if there is an interval."""
    if not margin_of_error(samples):
        return None

    def overshoot(log_level: float) -> float:
        return margin_of_error(samples, np.exp(log_level)) - abs(mean)

    lowest = np.log(_SMALLEST_P)
    if overshoot(lowest) <= 0:
        return _SMALLEST_P
    if overshoot(0) >= 0:
        return 1.0
    highest = 0.0
    while highest - lowest > 1e-12:  # Importing SciPy's solvers would take far longer than this.
        middle = (lowest + highest) / 2
        if overshoot(middle) > 0:
            lowest = middle
        else:
            highest = middle
    return float(np.exp(highest))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust p-values by Holm's step-down method. A missing one still counts as a comparison."""
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for place, (p, index) in enumerate(known):
        largest = min(1.0, max(largest, (len(p_values) - place) * p))
        adjusted[index] = largest
    return adjusted


def bootstrap_intervals(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the low and high ends of each row's mean, by resampling the columns.

    The percentiles alone cover 75% with three values, since they cannot pass the range. So they are
    stretched about the mean to the width of the t-interval, and keep their asymmetry.
    """
    count = values.shape[1]
    means = values.mean(1)
    # The generator is fixed, so that a figure can be made again.
    weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) / count
    offsets = np.quantile(values @ weights.T, [LEVEL / 2, 1 - LEVEL / 2], axis=1) - means
    wanted = np.array([2 * margin_of_error([row]) for row in values])
    widths = offsets[1] - offsets[0]
    return np.asarray(means + offsets * wanted / np.where(widths > 0, widths, 1))


def widened(estimate: Estimate, repeats: Sequence[float]) -> Estimate:
    """Widen an interval, in quadrature, by the spread of repeats such as refits of a simulator."""
    mean = estimate["mean"]
    half = estimate["high"] - mean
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
    top = np.asarray(numerators, float)
    bottom = np.asarray(denominators, float)
    overall = top.sum() / bottom.sum()
    return np.asarray(overall + (top - overall * bottom) / bottom.mean())
