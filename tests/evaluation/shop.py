"""A small shop whose true click rates are known, and rankers for it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import kuaisim

USERS, ITEMS, ROWS = 600, 150, 30_000


@dataclass(frozen=True)
class Shop:
    log: pd.DataFrame
    truth: np.ndarray
    simulator: object

    def rates(self, rows=None):
        rows = self.simulator.training_rows() if rows is None else rows
        clicks = rows.groupby("item_id")["click"]
        return ((clicks.sum() + 4) / (clicks.size() + 20)).reindex(range(ITEMS)).to_numpy()

    def memory(self, rows):
        """Return the item rates, raised for the pairs that were clicked in these rows."""
        scores = np.tile(self.rates(rows), (USERS, 1))
        clicked = rows[rows["click"] == 1]
        scores[clicked["user_id"], clicked["item_id"]] += 1
        return scores


def make_shop(seed=0):
    """Each pair has a taste of its own, which no model of the log can learn."""
    rng = np.random.default_rng(seed)
    truth = expit(-1.5 + rng.normal(0, 0.5, ITEMS) + rng.normal(0, 0.8, (USERS, ITEMS)))
    # Some users come far more often than others.
    users = rng.choice(USERS, ROWS, p=np.arange(USERS, 3 * USERS, 2) / (2 * USERS**2 - USERS))
    items = rng.integers(ITEMS, size=ROWS)
    log = pd.DataFrame({"user_id": users, "item_id": items})
    log["timestamp"] = 1.7e9 + rng.integers(14 * 86_400, size=ROWS)
    log["click"] = rng.random(ROWS) < truth[users, items]
    # The items that get most clicks also annoy most.
    log["dislike"] = rng.random(ROWS) < truth.mean(0)[items] / 3
    tables = {
        "user_features": pd.DataFrame({"user_id": range(USERS), "plan": ["free", "<b>paid"] * 300}),
        "item_features": pd.DataFrame(
            {"item_id": range(ITEMS), "title": [f"<i>Lamp number {item}" for item in range(ITEMS)]}
        ),
    }
    return Shop(log, truth, kuaisim.fit(log, behaviours=["click", "dislike"], **tables))


def table(scores):
    users, items = np.indices((USERS, ITEMS)).reshape(2, -1)
    values = np.broadcast_to(scores, (USERS, ITEMS)).ravel()
    return pd.DataFrame({"user_id": users, "item_id": items, "score": values})
