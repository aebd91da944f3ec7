"""How well Jester's jokes are ranked when they are held out whole, with and without their text.

    python benchmarks/new_items.py DATA/Jester [SEED]...

Each seed deals the 100 jokes into five folds. A simulator is fitted to the ratings of four, gets
the fifth from `with_items`, and ranks each person's ratings of those. It needs kuaisim[text].
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from known_worlds import fit_untimed, jester_ratings, log_of
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV

from kuaisim.core.statistics import half_width, mean_interval
from kuaisim.data.custom.description import DEFAULT_ENCODER
from kuaisim.simulator.embedding import vectors_of
from kuaisim.simulator.fidelity.metrics import group_aucs

FOLDS, WORLDS = 5, 30
PENALTIES = np.logspace(-1, 3, 9)


def simulated(log: pd.DataFrame, jokes: pd.DataFrame, new: np.ndarray, users: int, **description):
    """Return the simulator with the new jokes, and each user's like rates of those."""
    simulator = fit_untimed(log, item_features=jokes, **description).with_items(jokes)
    return simulator, like_rates(simulator, new, users)


def like_rates(simulator, new: np.ndarray, users: int, world: int | None = None) -> np.ndarray:
    items = simulator.catalogue.item_indices(new)
    everyone = torch.arange(simulator.catalogue.n_users)
    responses = simulator.responses(1, None, world)
    rates = responses.probabilities(simulator.start_states, everyone, None, 1)[:, items, 0].numpy()
    table = np.tile(rates.mean(0), (users, 1))  # The filter may have dropped a few users.
    table[simulator.user_ids] = rates
    return table


def simple_rules(likes, old, new, vectors) -> dict[str, np.ndarray]:
    """Return (users or 1, new jokes) scores from regressions on the old jokes' vectors."""
    lengths = vectors[:, -1:]
    residuals = likes[:, old] - np.nanmean(likes[:, old], 1, keepdims=True)
    quality = np.nanmean(residuals, 0)
    personal = np.nan_to_num(residuals - quality).T
    on_text = RidgeCV(PENALTIES).fit(vectors[old], quality).predict(vectors[new])
    penalty = RidgeCV(PENALTIES).fit(vectors[old], personal).alpha_
    tastes = Ridge(penalty).fit(vectors[old], personal).predict(vectors[new]).T
    return {
        "the text's length": LinearRegression().fit(lengths[old], quality).predict(lengths[new]),
        "ridge regression on the vectors": on_text,
        "that plus a ridge regression for each user": on_text + tastes,
        "the jokes' true like rates": np.nanmean(likes[:, new], 0),
    }


def user_aucs(likes: np.ndarray, scores: np.ndarray) -> pd.Series:
    """Return the AUC of each user who liked some of these jokes, and not all."""
    users, items = np.nonzero(~np.isnan(likes))
    values = likes[users, items], np.broadcast_to(scores, likes.shape)[users, items], users
    is_mixed = (likes == 1).any(1) & (likes == 0).any(1)
    return pd.Series(group_aucs(*map(torch.tensor, values)).numpy(), np.flatnonzero(is_mixed))


def main(folder: Path, seeds: list[int]) -> None:
    ratings = jester_ratings(folder)
    likes = np.where(np.isnan(ratings), np.nan, ratings >= 4)
    jokes = pd.read_csv(folder / "jokes.csv").sort_values("item_id", ignore_index=True)
    jokes["item_id"] = jokes.index
    vectors = vectors_of(jokes["text"], DEFAULT_ENCODER).numpy()
    aucs, others = {}, []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for fold, new in enumerate(rng.permutation(len(jokes)).reshape(FOLDS, -1)):
            old = np.setdiff1d(jokes.index, new)
            log = log_of(ratings, rng).query("item_id in @old")
            given = {"new": new, "users": len(likes), "seed": seed}
            simulator, with_text = simulated(log, jokes, item_text="text", **given)
            plain, without = simulated(log, jokes[["item_id"]], **given)
            scores = {"simulator with text": with_text, "simulator without text": without.round(5)}
            scores |= simple_rules(likes, old, new, vectors)
            aucs[seed, fold] = pd.DataFrame(
                {name: user_aucs(likes[:, new], table) for name, table in scores.items()}
            )
            is_rated = ~np.isnan(likes[:, new])
            worlds = [like_rates(simulator, new, len(likes), world) for world in range(WORLDS)]
            rates = (np.stack(worlds) * is_rated).sum(1) / is_rated.sum(0)
            errors = (np.nanmean(likes[:, new], 0) - rates.mean(0)) / rates.std(0, ddof=1)
            others.append(
                {
                    "like rates within 1.96 deviations of the worlds'": (abs(errors) < 1.96).mean(),
                    "the fidelity report's AUC of new items": simulator.report.new_items.score,
                    "AUC of the fitted jokes, with text": simulator.report.ranking.score,
                    "AUC of the fitted jokes, without text": plain.report.ranking.score,
                }
            )
    report(pd.concat(aucs, names=["seed", "fold", "user"]))
    print(pd.DataFrame(others).mean().round(4).to_string())


def report(aucs: pd.DataFrame) -> None:
    """Every seed has the same jokes, so the interval over folds is the mean of each seed's own."""
    print("| Ranked by | AUC | Simulator's lead | ± over users | ± over folds |")
    for name in aucs:
        leads = aucs["simulator with text"] - aucs[name]
        over_users = half_width(mean_interval(leads.groupby("user").mean()))
        by_seed = leads.groupby(["seed", "fold"]).mean().groupby("seed")
        over_folds = np.mean([half_width(mean_interval(folds)) for _, folds in by_seed])
        figures = f"{aucs[name].mean():.3f} | {leads.mean():+.3f} | {over_users:.3f}"
        print(f"| {name} | {figures} | {over_folds:.3f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [*map(int, sys.argv[2:])] or [0, 1, 2])
