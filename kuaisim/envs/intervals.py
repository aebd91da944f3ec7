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
    samples = np.asarray(first, float), np.asarray(second, float)
    errors = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    mean = float(samples[0].mean() - samples[1].mean())
    if not errors.any():
        return point_estimate(mean)
    freedom = errors.sum() ** 2 / (errors**2 / [len(sample) - 1 for sample in samples]).sum()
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
