"""Check the simulated users' taste where the truth is known. Each line of output is JSON.

    python benchmarks/taste.py values JESTER [SEED]... [picture=FILE]
    python benchmarks/taste.py intervals [SEED]...
    python benchmarks/taste.py adaptive JESTER [SEED]...
    python benchmarks/taste.py stale [LOG]

JESTER is a folder with ratings.csv (user_id, item_id, rating). LOG is the description of a log
with times, which by default is a made-up one. Every simulator is fitted with the default settings.
FILE gets the README's picture of the values on Jester.
"""

import json
import sys
import warnings
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from known_worlds import (
    World,
    fit_untimed,
    jester,
    jester_ratings,
    log_of,
    low_rank,
    made_up,
    rankers,
)
from matplotlib.figure import Figure

import kuaisim
from kuaisim.core.statistics import mean_interval

SLATE = 6
METRIC = "request/avg_l_reward"
ENV = {"requests": 1, "rho": 0, "repeats": "allowed"}
"""The truths know no penalty on similar or repeated items, so the env has none either."""


def report(**found) -> None:
    print(json.dumps(found, default=float), flush=True)


def slates_of(scores: np.ndarray, world: World) -> tuple[pd.DataFrame, float]:
    """Return each user's best items as a table of scores, and their true mean rate."""
    is_allowed = ~np.isnan(world.truth)
    users = is_allowed.any(1).nonzero()[0]
    best = np.argsort(-np.where(is_allowed, scores, -np.inf)[users], 1)[:, :SLATE]
    pairs = {"user_id": users.repeat(SLATE), "item_id": best.ravel()}
    return pd.DataFrame(pairs).assign(score=1.0), world.truth[users[:, None], best].mean()


def own_scores(simulator, world: World) -> np.ndarray:
    """A winner's curse would show most in the items that the simulator itself rates highest."""
    users = torch.arange(len(simulator.user_ids))
    rates = simulator.responses(1, None).probabilities(simulator.start_states, users, None, 1)
    scores = np.zeros(world.truth.shape)
    scores[np.ix_(simulator.user_ids, simulator.item_ids)] = rates[..., 0]
    return scores


def values(folder: str, *seeds: str, picture: str | None = None) -> None:
    points = []
    for seed, biased in product(map(int, seeds or range(5)), (False, True)):
        for kind in ("shop", "latent", "jester"):
            is_real = kind == "jester"
            world = jester(Path(folder), seed, biased) if is_real else made_up(kind, seed, biased)
            simulator = world.fit(seed=seed)
            scores = rankers(simulator.training_rows(), world, seed)
            scores["the simulator's best"] = own_scores(simulator, world)
            true, simulated = {}, {}
            for name, own in scores.items():
                table, true[name] = slates_of(own, world)
                env = ENV | {"candidates": table[["user_id", "item_id"]]}
                found = kuaisim.evaluate(table, simulator, "listwise", users=40_000, **env)
                simulated[name] = found.metrics[METRIC]["mean"]
            clear = [(a, b) for a, b in product(true, true) if true[b] > 1.05 * true[a]]
            report(
                log=kind,
                biased=biased,
                seed=seed,
                user_auc=simulator.fit_report["user_auc"]["click"],
                mean_error=np.mean([abs(simulated[name] - true[name]) for name in true]),
                clear_lifts=len(clear),
                wrong_signs=[(a, b) for a, b in clear if simulated[b] <= simulated[a]],
                true=true,
                simulated=simulated,
            )
            if is_real and not biased:
                points.append(pd.DataFrame({"real": true, "simulated": simulated}))
    if picture:
        draw(pd.concat(points), picture)


LABELS = {
    "random": ("Random", "#555555", (48, 2)),
    "imitation": ("EASE of what was shown", "#8C510A", (30, -10)),
    "popular": ("Popular", "#7B52AB", (28, 0)),
    "rates + noise": ("Item rates + noise", "#A67C00", (-32, -2)),
    "item rates": ("Item rates", "#009E73", (-30, 4)),
    "EASE": ("EASE of\nthe likes", "#CC3399", (14, -24)),
    "rates + SVD": ("Item rates + SVD", "#0072B2", (-26, 8)),
    "the simulator's best": ("The simulator's best", "#D55E00", (-26, 0)),
}
"""Each ranker's label in the picture, its colour, and its offset in points."""


def draw(points: pd.DataFrame, path: str) -> None:
    """Draw the `real` and `simulated` rates of `points`, which has a row for each ranker's seed."""
    figure = Figure(figsize=(4.8, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour, offset) in LABELS.items():
        seeds = points.loc[[name]]
        axes.plot(*seeds.to_numpy().T, "o", color=colour, ms=3.5, alpha=0.6, mew=0)
        axes.plot(*seeds.mean(), "o", color=colour, ms=7, mec="white", mew=0.7, zorder=3)
        is_left = offset[0] < 0
        line = {"arrowstyle": "-", "color": colour, "lw": 0.6, "relpos": (is_left, 0.5)}
        style = {"color": colour, "ha": "right" if is_left else "left", "va": "center"}
        axes.annotate(
            label, tuple(seeds.mean()), offset, textcoords="offset points", arrowprops=line, **style
        )
    diagonal = axes.axline((0.5, 0.5), slope=1, color="#999999", lw=0.8, ls="--", zorder=0)
    seed, mean = (axes.plot([], [], "o", color="#555555", ms=size, mew=0)[0] for size in (3.5, 7))
    names = ["Simulated = real", "One seed", f"Mean of {len(points) // len(LABELS)} seeds"]
    axes.legend(
        [diagonal, seed, mean],
        names,
        loc="lower right",
        bbox_to_anchor=(1, 0.2),
        frameon=False,
        fontsize=9,
    )
    limits = points.min(axis=None) - 0.015, points.max(axis=None) + 0.015
    axes.set(xlim=limits, ylim=limits, ylabel="Simulated like rate")
    axes.set_xlabel("Real like rate, on Jester's hidden ratings")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=200)


def intervals(*seeds: str) -> None:
    """Compare 7 random pairs of rankers in each of three worlds for each seed."""
    kinds = ("shop", "latent", "none")
    for seed, kind in product(map(int, seeds or range(10)), kinds):
        world = made_up(kind, seed)
        simulator = world.fit(seed=seed)
        scores = rankers(simulator.training_rows(), world, seed)
        # A table's slate skips the user's history, so the true slates must do so too.
        is_new = np.ones(world.truth.shape, bool)
        is_new[world.log["user_id"], world.log["item_id"]] = False
        slates = {
            name: slates_of(np.where(is_new, own, -1e9), world) for name, own in scores.items()
        }
        pairs = np.random.default_rng([seed, kinds.index(kind), 2]).permutation(
            [*combinations(slates, 2)]
        )
        lifts = []
        for a, b in pairs[:7].tolist():
            (first, true_a), (second, true_b) = slates[a], slates[b]
            result = kuaisim.compare(first, second, simulator, "listwise", seed=seed, **ENV)
            lifts.append({"a": a, "b": b, "true": true_b - true_a, **result.lift[METRIC]})
        covered = sum(lift["low"] <= lift["true"] <= lift["high"] for lift in lifts)
        found_taste = simulator.report.responses.taste.is_personal
        report(log=kind, seed=seed, found_taste=found_taste, covered=covered, lifts=lifts)


REQUESTS, JOKES, UNSEEN = 8, 3, 573


def play(respond, users: int, rows: pd.DataFrame, adapts: bool) -> np.ndarray:
    """Return each user's like rate. The belief is a normal one, with the rows' covariances."""
    likes = rows.pivot(index="user_id", columns="item_id", values="click")
    beliefs = np.tile(likes.mean().to_numpy(), (users, 1))
    covariance = low_rank(likes.cov().to_numpy(), rank=10)
    noises = np.maximum(likes.var().to_numpy() - covariance.diagonal(), 0.05)
    covariances, everyone, total = np.tile(covariance, (users, 1, 1)), np.arange(users), 0
    for _ in range(REQUESTS):
        slates = np.argsort(-beliefs, 1)[:, :JOKES]
        feedback = respond(slates)
        total += feedback.mean(1) / REQUESTS
        for jokes, liked in zip(slates.T, feedback.T, strict=True) if adapts else ():
            shared = covariances[everyone, jokes]
            gains = shared / (shared[everyone, jokes] + noises[jokes])[:, None]
            beliefs += gains * (liked - beliefs[everyone, jokes])[:, None]
            covariances -= gains[:, :, None] * shared[:, None]
        beliefs[everyone[:, None], slates] = -np.inf
    return total


def adaptive_gain(ratings: np.ndarray, seed: int) -> None:
    """The simulator's cold start has the other people who rated every joke, 10 times each."""
    rng = np.random.default_rng(seed)
    complete = rng.permutation((~np.isnan(ratings).any(1)).nonzero()[0])
    unseen, seen = complete[:UNSEEN], complete[UNSEEN:].repeat(10)
    log = log_of(ratings, rng)
    simulator = fit_untimed(log[~log["user_id"].isin(unseen)], seed=seed)
    rows, indices = simulator.training_rows(), np.argsort(simulator.item_ids)
    settings = {"slate_size": JOKES, "requests": REQUESTS, "rho": 0, "history": "none"}
    env = kuaisim.make("listwise", simulator, users=seen, autoreset=False, **settings)

    def real(slates: np.ndarray) -> np.ndarray:
        return ratings[unseen[:, None], slates] >= 4

    def simulated(slates: np.ndarray) -> np.ndarray:
        return env.step(indices[slates]).feedback[..., 0].numpy()

    found = {}
    for respond, users in ((real, unseen), (simulated, seen)):
        rates = []
        for adapts in (False, True):
            env.reset(seed)
            rates.append(play(respond, len(users), rows, adapts))
        gains = pd.Series(rates[1] - rates[0]).groupby(users).mean()
        found[respond.__name__] = {"playlist": rates[0].mean(), "gain": mean_interval(gains)}
    report(seed=seed, **found)


def adaptive(folder: str, *seeds: str) -> None:
    for seed in map(int, seeds or range(5)):
        adaptive_gain(jester_ratings(Path(folder)), seed)


def stale(log: str | None = None) -> None:
    """Stand before the test days, and show the items with the most responses on one day."""
    simulator = kuaisim.fit(log) if log else made_up("stale", seed=0).fit()
    earlier, primary = simulator.before_test(), simulator.catalogue.behaviours.primary
    rows, later, day = simulator.training_rows(), simulator.test_rows(), pd.Timedelta(days=1)
    later = later[later["timestamp"] <= earlier.now + day]
    for days_ago in (0, 2):
        end = earlier.now - days_ago * day
        recent = rows[rows["timestamp"].between(end - day, end)]
        best = recent.groupby("item_id")[primary].sum().nlargest(SLATE).rename("score")
        found = kuaisim.evaluate(best.reset_index(), earlier, "listwise", users=20_000, **ENV)
        real = later.loc[later["item_id"].isin(best.index), primary]
        report(
            days_ago=days_ago,
            simulated=found.metrics[f"behaviour/{primary}_rate"]["mean"],
            next_day={"rows": len(real), "responses": int(real.sum()), "rate": real.mean()},
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    checks = {check.__name__: check for check in (values, intervals, adaptive, stale)}
    command, *arguments = (word for word in sys.argv[1:] if not word.startswith("picture="))
    options = dict(word.split("=", 1) for word in sys.argv if word.startswith("picture="))
    checks[command](*arguments, **options)
