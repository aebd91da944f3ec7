"""The reward model of `dm` and `dr`: an item's smoothed mean reward, plus its position's effect."""

import numpy as np
import pandas as pd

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
