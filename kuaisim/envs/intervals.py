"""95% confidence intervals."""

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
    """Estimate a mean with Student's t-interval. A single value gets no interval."""
    sample = np.asarray(values, float)
    mean = float(sample.mean())
    if len(sample) < 2:
        return point_estimate(mean)
    half = float(stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / np.sqrt(len(sample)))
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def welch_interval(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Estimate the first mean minus the second, with Welch's interval."""
    return weighted_sum_interval([first, second], [1, -1])


def weighted_sum_interval(samples: Sequence[ArrayLike], weights: Sequence[float]) -> Estimate:
    """Estimate a weighted sum of independent samples' means. A sample of one gives no interval."""
    scaled = [weight * np.asarray(it, float) for it, weight in zip(samples, weights, strict=True)]
    mean, sizes = float(sum(it.mean() for it in scaled)), np.array([len(it) for it in scaled])
    if sizes.min() < 2 or not (errors := np.array([it.var(ddof=1) for it in scaled]) / sizes).any():
        return point_estimate(mean)
    freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum()
    half = float(stdtrit(freedom, 0.975) * np.sqrt(errors.sum()))
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def widened(estimate: Estimate, repeats: Sequence[float]) -> Estimate:
    """Add to an interval, in quadrature, the variation between repeats of what it holds fixed."""
    mean, half = estimate["mean"], estimate["high"] - estimate["mean"]
    if len(repeats) < 2 or not half:
        return estimate
    half = float(np.hypot(half, stdtrit(len(repeats) - 1, 0.975) * np.std(repeats, ddof=1)))
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """Estimate the ratio of two sums, each of which has an entry for each user."""
    return mean_interval(_linearised(numerators, denominators))


def paired_ratios(
    first: tuple[ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike]
) -> Estimate:
    """Estimate the first ratio minus the second, where both are over the same users."""
    return mean_interval(_linearised(*first) - _linearised(*second))


def _linearised(numerators: ArrayLike, denominators: ArrayLike) -> NDArray[np.float64]:
    """Apply the delta method: the users' values have the ratio's mean and standard error."""
    top, bottom = np.asarray(numerators, float), np.asarray(denominators, float)
    overall = top.sum() / bottom.sum()
    return np.asarray(overall + (top - overall * bottom) / bottom.mean())
