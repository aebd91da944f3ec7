"""Logs whose true like rates are known, and ordinary rankers to value in them."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import kuaisim

USERS, ITEMS, ROWS, DAYS, CATEGORIES = 2000, 400, 120_000, 14, 8
PERSONALISATION = 0.8
"""A personalising platform multiplies an item's odds by exp(this x its standardised match)."""


@dataclass(frozen=True)
class World:
    log: pd.DataFrame
    truth: np.ndarray
    """(users, items) true rates. They are NaN for the pairs that no ranker may choose."""
    categories: np.ndarray | None = None
    description: dict = field(default_factory=dict)
    """What the fit is told beside the log."""
    settings: dict = field(default_factory=dict)
    """The env's settings, where a user has too few known pairs for the default episode."""

    def fit(self, **options):
        fit = partial(kuaisim.fit, behaviours=["click"]) if "timestamp" in self.log else fit_untimed
        return fit(self.log, **self.description, **options)


def fit_untimed(log: pd.DataFrame, **options):
    return kuaisim.fit(log, behaviours=["click"], columns={"timestamp": None}, **options)


def made_up(kind: str, seed: int, biased: bool = False) -> World:
    """Draw the `shop`, or a world with `latent` tastes, with `none`, or with `stale` items.

    The shop with seed 0 is that of the A/B tutorial.
    """
    rng = np.random.default_rng(seed)
    categories, quality = rng.integers(CATEGORIES, size=ITEMS), rng.normal(0, 0.5, ITEMS)
    favourites, promotion = rng.integers(CATEGORIES, size=USERS), rng.lognormal(0, 0.5, ITEMS)
    taste = 1.5 * (categories == favourites[:, None])
    logits = -2 + quality + taste
    if kind != "shop":
        taste = 0.5 * rng.normal(size=(USERS, 4)) @ rng.normal(size=(4, ITEMS))
        logits = -1.5 + quality + rng.normal(0, 0.5, (USERS, 1)) + taste * (kind == "latent")
    users = rng.integers(USERS, size=ROWS)
    items = rng.choice(ITEMS, size=ROWS, p=promotion / promotion.sum())
    if biased:
        bounds = (promotion * np.exp(PERSONALISATION * taste / taste.std())).cumsum(1)
        items = (bounds[users] < bounds[users, -1:] * rng.random((ROWS, 1))).sum(1)
    seconds = rng.integers(DAYS * 86_400, size=ROWS)
    of_rows = logits[users, items]
    if kind == "stale":  # Each item is in fashion for a day or two.
        peaks = rng.uniform(-1, DAYS + 1, ITEMS)
        of_rows = of_rows + 2 * np.exp(-((seconds / 86_400 - peaks[items]) ** 2) / 2) - 1
        logits = logits + 2 * np.exp(-((DAYS - peaks) ** 2) / 2) - 1
    log = {
        "user_id": users,
        "item_id": items,
        "timestamp": pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds, "s"),
        "click": rng.random(ROWS) < expit(of_rows),
    }
    features = pd.DataFrame({"item_id": range(ITEMS), "category": categories})
    return World(pd.DataFrame(log), expit(logits), categories, {"item_features": features})


def jester_ratings(folder: Path) -> np.ndarray:
    """Return the (users, jokes) ratings, with NaN where there is none."""
    table = pd.read_csv(folder / "ratings.csv")
    return table.pivot(index="user_id", columns="item_id", values="rating").to_numpy()


def log_of(ratings: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """A rating of 4 or more is a like, which is named `click` as in the other worlds."""
    users, items = rng.permutation(np.argwhere(~np.isnan(ratings))).T
    return pd.DataFrame({"user_id": users, "item_id": items, "click": ratings[users, items] >= 4})


def jester(folder: Path, seed: int, biased: bool = False) -> World:
    """Hide a random half of the ratings of each person who rated every joke.

    A personalising platform then logs only half of anyone's other ratings. It chooses them by a
    rank-4 SVD of those ratings, so it knows more than its log shows.
    """
    rng, ratings = np.random.default_rng(seed), jester_ratings(folder)
    is_complete = ~np.isnan(ratings).any(1, keepdims=True)
    is_hidden = is_complete & (rng.random(ratings.shape).argsort(1) < ratings.shape[1] // 2)
    shown = np.where(is_hidden, np.nan, ratings)
    if biased:
        residuals = shown - np.nanmean(shown, 0)
        match = low_rank(np.nan_to_num(residuals - np.nanmean(residuals, 1, keepdims=True)))
        keys = PERSONALISATION * match / match.std() + rng.gumbel(size=shown.shape)
        keys[np.isnan(shown)] = np.nan
        shown = np.where(keys >= np.nanmedian(keys, 1, keepdims=True), shown, np.nan)
    truth = np.where(is_hidden, ratings >= 4, np.nan)
    return World(log_of(shown, rng), truth, settings={"requests": 2})


def kuairec(folder: Path, seed: int, biased: bool = False) -> World:
    """Log a tenth of the fully observed matrix, for 800 of its videos. The rest is the truth.

    A personalising platform prefers the videos that a rank-4 SVD of the whole matrix expects a user
    to like, which are mostly those that everyone likes.
    """
    rng, positives = np.random.default_rng(seed), pd.read_csv(folder / "labels/small_positives.csv")
    videos = rng.choice(pd.read_csv(folder / "labels/small_videos.csv")["video_id"], 800, False)
    truth = pd.crosstab(positives["user_id"], positives["video_id"])
    truth = truth.reindex(columns=videos, fill_value=0).to_numpy(float).clip(max=1)
    keys = rng.gumbel(size=truth.shape)
    if biased:
        match = low_rank(truth - truth.mean(1, keepdims=True))
        keys += PERSONALISATION * match / match.std()
    is_logged = keys >= np.quantile(keys, 0.9, 1, keepdims=True)
    return World(log_of(np.where(is_logged, 4 * truth, np.nan), rng), truth)


def coat(folder: Path) -> World:
    """The log has the coats that people chose to rate, and the truth those drawn at random."""
    log, random = (pd.read_csv(folder / f"{name}.csv") for name in ("self_selected", "random"))
    truth = np.full((290, 300), np.nan)
    truth[random["user_id"], random["item_id"]] = random["rating"] >= 4
    log = log[["user_id", "item_id"]].assign(click=log["rating"] >= 4)
    features = {"user_features": folder / "users.csv", "item_features": folder / "items.csv"}
    description = features | {"random_rates": {"click": 0.185}, "min_interactions": 1}
    return World(log, truth, None, description, {"requests": 1, "slate_size": 4})


def low_rank(matrix: np.ndarray, rank: int = 4) -> np.ndarray:
    axes = np.linalg.eigh(matrix.T @ matrix)[1][:, -rank:]
    return matrix @ axes @ axes.T


def ease(matrix: np.ndarray, penalty: float) -> np.ndarray:
    identity = np.eye(matrix.shape[1])
    inverse = np.linalg.inv(matrix.T @ matrix + penalty * identity)
    return matrix @ (identity - inverse / inverse.diagonal())


def rankers(rows: pd.DataFrame, world: World, seed: int) -> dict[str, np.ndarray]:
    """Train each ranker on these rows, and return its (users, items) scores."""
    shape, rng = world.truth.shape, np.random.default_rng([seed, 1])
    shown, clicks = np.zeros((2, *shape))
    np.add.at(shown, (rows["user_id"], rows["item_id"]), 1)
    np.add.at(clicks, (rows["user_id"], rows["item_id"]), rows["click"])
    mean = rows["click"].mean()
    rates = (clicks.sum(0) + 20 * mean) / (shown.sum(0) + 20)
    residuals = clicks - shown * rates
    residuals -= shown * (residuals.sum(1) / (shown.sum(1) + 10))[:, None]
    scores = {
        "random": rng.random(shape),
        "popular": shown.sum(0),
        "item rates": rates,
        "rates + noise": rates + 0.05 * rng.normal(size=shape),
        "rates + SVD": rates + 0.5 * low_rank(residuals) / (shown > 0).mean(),
        "EASE": ease(clicks, 200),
        "imitation": ease(shown, 500),
    }
    if world.categories is not None:
        marks = np.eye(CATEGORIES)[world.categories]
        tastes = (clicks - shown * mean) @ marks / (shown @ marks + 10)
        scores["rates + category"] = rates + tastes @ marks.T
    return {name: np.broadcast_to(table, shape) for name, table in scores.items()}
