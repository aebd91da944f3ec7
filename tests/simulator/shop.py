"""A shop's log with known effects: of position, of repeats, on leaving, and on what is spent."""

import numpy as np
import pandas as pd
from scipy.special import expit

ITEMS, SLATE = 160, 6
POSITION_STEP, REPEAT_SHIFT, LEAVE_SLOPE = -0.25, -1.0, -2.0
APPEAL = np.linspace(-1.5, 0.5, ITEMS)
PRICES = np.where(np.arange(ITEMS) % 4 == 0, 40.0, 2.0)
DESCRIPTION = {
    "columns": {"session_id": "day", "request_id": "request", "position": "slot"},
    "behaviours": ["click", "purchase"],
    "amounts": {"revenue": "paid"},
    "settings": {"epochs": 3},
}


def shop_log(users=300, days=10):
    rng, parts = np.random.default_rng(0), []
    history = np.full((users, 50), -1)
    for day in range(days):
        present, request = np.arange(users), 0
        while len(present):
            items = rng.random((len(present), ITEMS)).argsort(1)[:, :SLATE]
            again = (items[:, :, None] == history[present, None]).any(2)
            logits = APPEAL[items] + POSITION_STEP * np.arange(SLATE) + REPEAT_SHIFT * again + 0.7
            clicks = rng.random(items.shape) < expit(logits)
            bought = clicks & (rng.random(items.shape) < 0.4)
            columns = {
                "user_id": present.repeat(SLATE),
                "item_id": items,
                "slot": np.tile(np.arange(SLATE), len(present)),
                "click": clicks,
                "purchase": bought,
                "paid": bought * PRICES[items] * rng.gamma(4, 0.25, items.shape),
            }
            moment = {"day": day, "request": request, "timestamp": 1.7e9 + 86_400 * day + request}
            parts.append(
                pd.DataFrame({key: column.ravel() for key, column in columns.items()} | moment)
            )
            history[present] = np.hstack([history[present, SLATE:], items])
            leaving = expit((0.5 if request == 0 else -0.3) + LEAVE_SLOPE * clicks.mean(1))
            present, request = present[rng.random(len(present)) > leaving], request + 1
    return pd.concat(parts, ignore_index=True)


def reads(days=11, users=400):
    """Positives only. An article appears each hour, and loses half its readers every six hours."""
    rng = np.random.default_rng(0)
    hours = rng.uniform(0, 24 * days, 2000 * days)
    ages = rng.exponential(6 / np.log(2), len(hours))
    columns = {"user_id": rng.integers(users, size=len(hours)), "item_id": np.floor(hours - ages)}
    return pd.DataFrame(columns | {"timestamp": 86_400 * 20_000 + 3600 * hours}).astype(int)


def purchases(users=400, groups=4):
    """Positives only. Each user buys mostly among the items of their own group."""
    rng = np.random.default_rng(0)
    buyers = np.arange(users).repeat(24)
    group = np.where(rng.random(len(buyers)) < 0.85, buyers, rng.integers(groups, size=len(buyers)))
    items = groups * rng.integers(100, size=len(buyers)) + group % groups
    days = rng.integers(20, size=len(buyers))
    columns = {"user_id": buyers, "item_id": items, "timestamp": 1.7e9 + 86_400 * days}
    return pd.DataFrame(columns | {"paid": 5.0 + items % 3})
