"""How alike two rankings are."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import kendalltau


def kendall_tau(first: ArrayLike, second: ArrayLike) -> float | None:
    """Tau-b of two lists of scores. None where either has no two that differ."""
    scores = np.asarray(first, float), np.asarray(second, float)
    return float(kendalltau(*scores).statistic) if all(map(np.ptp, scores)) else None
