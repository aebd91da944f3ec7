"""Check the simulated values of rankers against Coat's randomised ratings.

    python benchmarks/coat.py FOLDER [SEED]...

FOLDER holds self_selected.csv and random.csv (user_id, item_id, rating), users.csv and items.csv.
The simulator sees the self-selected ratings and one rate. Eight rankers each choose 4 of every
user's 16 random coats, and the ratings of those coats are used only to find the real values.
"""

import json
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

import kuaisim
from kuaisim.simulator.fidelity.metrics import user_auc
from kuaisim.simulator.response import select

USERS = 290
ITEMS = 300
CHOSEN = 4
ENV = {"slate_size": CHOSEN, "requests": 1, "rho": 0, "repeats": "allowed"}


def rankers(rows: pd.DataFrame, items: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return each ranker's (users, items) scores, from rows of user_id, item_id and like."""
    rated, liked = np.zeros((2, USERS, ITEMS))
    rated[rows["user_id"], rows["item_id"]] = 1
    liked[rows["user_id"], rows["item_id"]] = rows["like"]
    rng = np.random.default_rng(0)
    rate = rows["like"].mean()
    item_mean = (liked.sum(0) + 5 * rate) / (rated.sum(0) + 5)
    inverse = np.linalg.inv(liked.T @ liked + 50 * np.eye(ITEMS))
    unit = liked / np.sqrt(liked.sum(0) + 1)
    features = pd.get_dummies(items.set_index("item_id")).to_numpy(float)
    features -= features.mean(0)
    scores = {
        "popular": rated.sum(0),
        "most_liked": liked.sum(0),
        "item_mean": item_mean,
        "factorisation": item_mean + factorise(rated, liked - item_mean, rng),
        "ease": liked @ (np.eye(ITEMS) - inverse / inverse.diagonal()),
        "item_knn": liked @ (unit.T @ unit * (1 - np.eye(ITEMS))),
        "content": liked @ features @ features.T,
        "random": rng.random((USERS, ITEMS)),
    }
    return {name: matrix + 1e-9 * rng.random((USERS, ITEMS)) for name, matrix in scores.items()}


def factorise(rated: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fit 8 factors to the rated entries by alternating least squares."""

    def solve(mask: np.ndarray, values: np.ndarray, others: np.ndarray) -> np.ndarray:
        grams = np.einsum("ij,jk,jl->ikl", mask, others, others) + 2 * np.eye(8)
        return np.linalg.solve(grams, ((mask * values) @ others)[..., None])[..., 0]

    item_factors = 0.1 * rng.normal(size=(ITEMS, 8))
    for _ in range(15):
        user_factors = solve(rated, targets, item_factors)
        item_factors = solve(rated.T, targets.T, user_factors)
    return user_factors @ item_factors.T


def real_values(scores: np.ndarray, random: pd.DataFrame) -> np.ndarray:
    """Return each user's share of liked coats. As in the env, coats not yet rated come first."""
    table = random.assign(score=scores[random["user_id"], random["item_id"]])
    best = table.sort_values(["rated", "score"], ascending=[True, False]).groupby("user_id")
    return best.head(CHOSEN).groupby("user_id")["like"].mean().to_numpy()


def simulated_auc(simulator, random: pd.DataFrame, share: float) -> float | None:
    users, items = (torch.tensor(random[key].to_numpy()) for key in ("user_id", "item_id"))
    state = select(simulator.start_states, users)
    responses = simulator.responses(share, None)
    probabilities = responses.probabilities(state, users, items[:, None], 1)[:, 0, 0]
    return user_auc(torch.tensor(random["like"].to_numpy()).float(), probabilities, users)


def main(folder: str, *seeds: str) -> None:
    warnings.simplefilter("ignore")
    log, random, items = (
        pd.read_csv(Path(folder, f"{name}.csv")) for name in ("self_selected", "random", "items")
    )
    log["like"] = log["rating"] >= 4
    random["like"] = random["rating"] >= 4
    pairs = pd.MultiIndex.from_frame(log[["user_id", "item_id"]])
    random["rated"] = pd.MultiIndex.from_frame(random[["user_id", "item_id"]]).isin(pairs)
    candidates = random[["user_id", "item_id"]]
    scratch = TemporaryDirectory()
    file = Path(scratch.name, "candidates.csv")
    candidates.to_csv(file, index=False)
    env = ENV | {"candidates": file}
    for seed in map(int, seeds or range(5)):
        simulator = kuaisim.fit(
            Path(folder, "self_selected.csv"),
            columns={"timestamp": None},
            behaviours={"like": "rating >= 4"},
            user_features=Path(folder, "users.csv"),
            item_features=Path(folder, "items.csv"),
            random_rates={"like": 0.185},
            min_interactions=1,
            seed=seed,
        )
        aucs = {share: simulated_auc(simulator, random, share) for share in (0, 1)}
        pairs = pd.concat([log[["user_id", "item_id"]], candidates]).drop_duplicates()
        errors = {}
        for name, matrix in rankers(simulator.training_rows(), items).items():
            table = pairs.assign(score=matrix[pairs["user_id"], pairs["item_id"]])
            found = kuaisim.evaluate(table, simulator, "listwise", users=100 * USERS, **env)
            real = real_values(matrix, random).mean()
            errors[name] = found.metrics["request/avg_l_reward"]["mean"] - real
        mean_error = np.abs(list(errors.values())).mean()
        found = {"seed": seed, "user_auc": aucs, "mean_error": mean_error, "errors": errors}
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
