"""Measures the agreement between two rankings."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import kendalltau


def kendall_tau(first: ArrayLike, second: ArrayLike) -> float | None:
    """Return Kendall's tau-b of two lists of scores, or None if either list is constant."""
    scores = np.asarray(first, float), np.asarray(second, float)
    return float(kendalltau(*scores).statistic) if all(map(np.ptp, scores)) else None
