"""Count wrong verdicts, with and without the selection correction, in worlds of known truth.

    python benchmarks/platforms.py [SEED]...

Each world's platform is random, only promotes, or personalises wrongly or well. The rankers include
imitations of that platform, which the correction's match term favours. A second fit has a random
log of the size of KuaiRand's, and its terms are set beside those that fit the true probabilities.
"""

import json
import sys
import warnings
from collections import Counter
from functools import partial
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from scipy.special import expit

import kuaisim
from kuaisim.core.statistics import is_significant
from kuaisim.data.load import LoadSettings
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.metrics import lift
from kuaisim.extras.studies.simulators.study import baselines_to_rank
from kuaisim.policies.resolve import resolve
from kuaisim.simulator.fit import fit_dataset, true_simulator
from kuaisim.simulator.models.known_truth import GroundTruthModel

PLATFORMS = ("random", "promotes", "personalises_wrongly", "personalises")
RANDOM_ROWS = 1_186_059
METRIC = "request/avg_l_reward"
ENV = {"requests": 2, "reward_weights": {"is_click": 1}}


def fitted(log: SyntheticLog):
    with TemporaryDirectory() as folder:
        log.write(Path(folder))
        dataset = LoadSettings().dataset(folder)
    return dataset, fit_dataset(dataset)


def rankers(log: SyntheticLog, simulator) -> dict:
    """Return four rules, the platform's own favourites, and those mixed with the items' rates."""
    users, items = simulator.user_ids, simulator.item_ids
    exposure = np.log(log.world().exposure_of(users, log.platform)[:, items])
    exposure += 1e-6 * np.random.default_rng(0).random(exposure.shape)
    rates = simulator.catalogue.item_rates[:, 0].logit().numpy()

    def table(scores: np.ndarray) -> pd.DataFrame:
        best = np.argsort(-scores)[:, :100]
        ids = {"user_id": users.repeat(100), "item_id": items[best].ravel()}
        return pd.DataFrame(ids | {"score": np.take_along_axis(scores, best, 1).ravel()})

    baselines = baselines_to_rank(simulator.catalogue)
    chosen = {name: baselines[name] for name in ("random", "popular", "best_rate", "ranker")}
    return chosen | {"platform": table(exposure), "mixed": table(rates + 0.1 * exposure)}


def verdicts(log: SyntheticLog) -> dict:
    """A verdict is wrong if it names a winner that is not significantly better in the truth."""
    dataset, simulator = fitted(log)
    truth = true_simulator(dataset, partial(GroundTruthModel.of, log.world()))
    policies = {
        name: resolve(it, simulator, "listwise") for name, it in rankers(log, simulator).items()
    }
    true = {
        name: kuaisim.evaluate(it, truth, "listwise", users=20_000, seed=1, **ENV).per_user
        for name, it in policies.items()
    }
    counts = {"corrected": Counter(), "uncorrected": Counter()}
    for a, b in combinations(policies, 2):
        real = lift(true[b], true[a])[METRIC]
        right = "tie" if not is_significant(real) else "better" if real["mean"] > 0 else "worse"
        for share, found in zip(({}, {"selection_correction": 0}), counts.values(), strict=True):
            verdict = kuaisim.compare(policies[a], policies[b], simulator, **ENV, **share).verdict
            undecided = verdict in ("tie", "cannot_judge")
            found["right" if verdict == right else verdict if undecided else "wrong"] += 1
    return counts


def terms(log: SyntheticLog) -> dict:
    """The true terms are those that best fit the true click probability of every user and item."""
    _, simulator = fitted(log.model_copy(update={"random_rows": RANDOM_ROWS}))
    users = torch.arange(simulator.catalogue.n_users)
    truth = GroundTruthModel.of(log.world(), simulator.catalogue)
    true = truth.probabilities(truth.start(simulator.histories), None, 1).double().numpy().ravel()
    logits = simulator.model.probabilities(simulator.start_states, None, 1).logit().numpy().ravel()
    covariates = simulator.responses(1, None).covariates(users, None).flatten(1).double().numpy()
    table = np.vstack([np.ones(len(true)), covariates])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        shifted = logits + weights @ table
        value = (np.logaddexp(0, shifted) - true * shifted).mean()
        return value, table @ (expit(shifted) - true) / len(true)

    best = minimize(loss, np.zeros(3), jac=True, options={"gtol": 1e-8}).x
    report = simulator.fit_report["correction"]
    found = {key: report[key]["is_click"] for key in ("terms", "standard_errors")}
    return found | {"true_terms": best.tolist()}


def main(*seeds: str) -> None:
    warnings.simplefilter("ignore")
    for seed in map(int, seeds or range(3)):
        for platform in PLATFORMS:
            log = SyntheticLog(platform=platform, seed=seed)
            found = verdicts(log) | terms(log)
            print(json.dumps({"platform": platform, "seed": seed, **found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
