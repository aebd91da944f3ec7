"""How often `compare` gives the right verdict, beside held-out NDCG and per-user AUC.

    python benchmarks/verdicts.py run DATA [SEED]... > pairs.jsonl
    python benchmarks/verdicts.py table pairs.jsonl

DATA has the folders Jester, KuaiRec and Coat. Each line of the first command's output is one pair
of rankers, compared with the default settings in a log whose truth is known.
"""

import json
import sys
import warnings
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from known_worlds import World, coat, jester, kuairec, made_up, rankers

import kuaisim
from kuaisim.core.statistics import is_significant, mean_interval
from kuaisim.policies.resolve import resolve

LEAKY = ("rates + SVD", "EASE")
"""These are also trained on the whole log, test rows included."""
TWINS = ("random", "rates + noise")
"""With another seed, each of these is as good as before."""
PAIRS = 12
"""The pairs of honest rankers in each log. Each leaky ranker and each twin has one more."""
INFORMED = 2
"""Pairs with a ranker that knows the truth with noise, where every pair has a known truth."""
KINDS = ("leaky", "informed")
CLEAR = 0.05


def worlds(data: Path, seed: int):
    for biased in (False, True):
        for kind in ("shop", "latent", "none"):
            if kind != "none" or not biased:
                yield kind, biased, made_up(kind, seed, biased)
        yield "jester", biased, jester(data / "Jester", seed, biased)
        yield "kuairec", biased, kuairec(data / "KuaiRec", seed, biased)
    # Here one ranker has a feature that the simulator lacks.
    yield "shop without features", False, replace(made_up("shop", seed), description={})
    yield "coat", True, coat(data / "Coat")


class Trial:
    """A log, its simulator, and rankers whose true values are known."""

    def __init__(self, world: World, seed: int) -> None:
        self.world, self.simulator = world, world.fit(seed=seed)
        rows = self.simulator.training_rows()
        self.scores = rankers(rows, world, seed)
        twins, leaky = rankers(rows, world, seed + 1000), rankers(world.log, world, seed)
        self.honest = [*self.scores]
        self.scores |= {f"twin {name}": twins[name] for name in TWINS}
        self.scores |= {f"leaky {name}": leaky[name] for name in LEAKY}
        noise = np.random.default_rng([seed, 2]).normal(0, np.std(world.truth), world.truth.shape)
        self.scores["informed"] = world.truth + noise
        # Only pairs that are new to the user, and whose truth is known, can be shown.
        self.allowed = ~np.isnan(world.truth)
        is_restricted = not self.allowed.all()
        self.allowed[world.log["user_id"], world.log["item_id"]] = False
        is_fitted = np.zeros_like(self.allowed)
        is_fitted[np.ix_(self.simulator.user_ids, self.simulator.item_ids)] = True
        self.allowed &= is_fitted
        self.allowed[self.allowed.sum(1) < 6] = False
        self.settings, self._policies = {}, {}
        if is_restricted:  # A ranker must have a choice, so it shows a part of the candidates.
            pairs = pd.DataFrame(np.argwhere(self.allowed), columns=["user_id", "item_id"])
            self.settings = {"candidates": pairs, **world.settings}

    def ranker(self, name: str):
        """Ties are broken at random, and alike for the true and the simulated slates."""
        noise = np.random.default_rng(0).random(self.allowed.shape)
        return self.scores[name] + 1e-9 * noise

    def policy(self, name: str):
        if name not in self._policies:
            users, items = np.indices(self.allowed.shape).reshape(2, -1)
            table = {"user_id": users, "item_id": items, "score": self.ranker(name).ravel()}
            self._policies[name] = resolve(pd.DataFrame(table), self.simulator, "listwise")
        return self._policies[name]

    def true_values(self, name: str) -> np.ndarray:
        """Return each user's true rate over the items that the default episode shows them."""
        count = self.settings.get("requests", 5) * self.settings.get("slate_size", 6)
        users = self.allowed.any(1).nonzero()[0]
        scores = np.where(self.allowed, self.ranker(name), -np.inf)[users]
        best = np.argpartition(-scores, count, 1)[:, :count]
        return self.world.truth[users[:, None], best].mean(1)

    def compared(self, a: str, b: str, seed: int) -> dict:
        true_a, true_b = self.true_values(a), self.true_values(b)
        # The informed ranker learned from no rows, so only its owner can clear it of a leak.
        options = self.settings | {"seed": seed, "test_rows_unseen": "informed" in (a, b)}
        result = kuaisim.compare(self.policy(a), self.policy(b), self.simulator, **options)
        held_out = result.held_out
        return {
            "a": a,
            "b": b,
            "true_a": true_a.mean(),
            "true": mean_interval(true_b - true_a),
            "verdict": result.verdict,
            "reason": result.reasons[0],
            "judged": result.judged_lift,
            "simulated": result.lift["request/avg_l_reward"],
            "without_rho": result.variants[0].lift["request/avg_l_reward"],
            "ndcg": held_out.top_k.ndcg.lift,
            "auc": held_out.logged.lift,
        }


def run(data: str, *seeds: str) -> None:
    for seed in map(int, seeds or (1, 2)):
        for number, (kind, biased, world) in enumerate(worlds(Path(data), seed)):
            trial, rng = Trial(world, seed), np.random.default_rng([seed, number])
            pairs = rng.permutation([*combinations(trial.honest, 2)])[:PAIRS].tolist()
            pairs += [[rng.choice(trial.honest), f"leaky {name}"] for name in LEAKY]
            if not np.isnan(world.truth).any():
                pairs += [[name, "informed"] for name in rng.choice(trial.honest, INFORMED, False)]
            pairs = rng.permuted(pairs, axis=1).tolist()
            pairs += [[name, f"twin {name}"] for name in TWINS]
            for a, b in pairs:
                found = {"log": kind, "biased": biased, "seed": seed, **trial.compared(a, b, seed)}
                print(json.dumps(found, default=float), flush=True)


def outcomes(file: str) -> pd.DataFrame:
    """A call is 1 for B, -1 for A and 0 for neither. So is the truth, where it is significant."""

    def call(lift: dict) -> int:
        return int(np.sign(lift["mean"])) * is_significant(lift)

    rows = []
    for pair in map(json.loads, Path(file).read_text().splitlines()):
        true, is_twin = pair["true"], pair["b"].startswith("twin")
        names = pair["a"] + pair["b"]
        # The truths know no penalty on similar items, so the interval is moved by its effect.
        moved = true["mean"] + pair["simulated"]["mean"] - pair["without_rho"]["mean"]
        smaller = min(pair["true_a"], pair["true_a"] + true["mean"])
        rows.append(
            {
                "log": pair["log"] + ", biased" * pair["biased"],
                "rankers": next((kind for kind in KINDS if kind in names), "honest"),
                "twin": is_twin,
                "truth": 0 if is_twin else call(true),
                "clear": not is_twin and abs(true["mean"]) > CLEAR * smaller and call(true) != 0,
                "sign": 0 if is_twin else np.sign(true["mean"]),
                "covered": pair["judged"]["low"] <= moved <= pair["judged"]["high"],
                "verdict": {"better": 1, "worse": -1}.get(pair["verdict"], 0),
                "simulator": call(pair["simulated"]),
                "NDCG": call(pair["ndcg"]),
                "AUC": call(pair["auc"]),
            }
        )
    return pd.DataFrame(rows)


def table(file: str) -> None:
    pairs = outcomes(file)
    rows = {}
    for name, group in [("all", pairs), *pairs.groupby("rankers"), *pairs.groupby("log")]:
        twins, clear = group[group["twin"]], group[group["clear"]]
        level = group[group["truth"] == 0]
        for judge in ("verdict", "simulator", "NDCG", "AUC"):
            rows[name, judge] = {
                "pairs": len(group),
                "right": (group[judge] == group["truth"]).sum(),
                "covered": f"{group['covered'].mean():.0%}" if judge == "verdict" else "",
                "truly worse": (group[judge] * group["truth"] < 0).sum(),
                "wrong sign": (group[judge] * group["sign"] < 0).sum(),
                "twins named": f"{(twins[judge] != 0).sum()} of {len(twins)}",
                "level named": f"{(level[judge] != 0).sum()} of {len(level)}",
                "clear decided": f"{(clear[judge] != 0).sum()} of {len(clear)}",
            }
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"run": run, "table": table}[sys.argv[1]](*sys.argv[2:])
