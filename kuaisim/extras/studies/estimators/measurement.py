"""One condition of the study: collect many logs, and estimate each target policy from each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.algorithms.training.collected import LoggedRequests
from kuaisim.core.seeding import derive_seed, generator
from kuaisim.evaluation.off_policy.collected_log import CollectedTarget, LoggingRun
from kuaisim.evaluation.off_policy.distributions import Randomness
from kuaisim.evaluation.off_policy.estimators import ESTIMATORS, refusal, value
from kuaisim.extras.studies.results import kendall_tau
from kuaisim.policies.base import Policy
from kuaisim.policies.resolve import PolicyLike, resolve
from kuaisim.simulator.simulator import Simulator

TARGET_EPSILON = 0.2
_NOISES = {"rate + noise": 1, "rate + more noise": 2, "rate + most noise": 4}
"""These targets rank by the logged rate, plus noise of so many of its standard deviations."""


@dataclass(frozen=True)
class Condition:
    episodes: int
    epsilon: float
    slate_size: int
    items: int
    requests: int
    rho: float
    repeats: int
    true_episodes: int
    seed: int


@torch.no_grad()
def measure(condition: Condition, simulator: Simulator) -> dict[str, Any]:
    """Return each target's true reward per item, and each estimator's scores."""
    items = simulator.catalogue.item_counts.argsort(descending=True, stable=True)[: condition.items]
    env = {key: getattr(condition, key) for key in ("slate_size", "requests", "rho")}
    env |= {
        "repeats": "allowed",
        "candidates": pd.DataFrame({"item_id": simulator.item_ids[items]}),
    }
    logging = Randomness(epsilon=condition.epsilon, independent=True)
    logger = LoggingRun(
        resolve("popular", simulator, "listwise"), simulator, "listwise", env, logging
    )
    built = logger.built_env(2, 0)
    randomness = Randomness(epsilon=TARGET_EPSILON, independent=True)
    policies = _targets(simulator, built.env.reward_weights)

    truth = {}
    targets = {}
    for name, policy in policies.items():
        run = LoggingRun(policy, simulator, "listwise", env, randomness)
        played = run.play(condition.true_episodes, derive_seed(condition.seed, "truth"))
        truth[name] = float(played["l_reward"].mean())
        arguments = simulator, "listwise", built.conditions["env"], randomness
        targets[name] = CollectedTarget(policy, *arguments)

    found = np.full((len(ESTIMATORS), condition.repeats, len(targets), 3), np.nan)
    for repeat in range(condition.repeats):
        frame = logger.play(condition.episodes, derive_seed(condition.seed, "log", repeat))
        requests = LoggedRequests.of_frame(frame, logger.outcomes(frame), simulator)
        for column, target in enumerate(targets.values()):
            log = target.weigh(requests)
            for row, name in enumerate(ESTIMATORS):
                if not refusal(name, log):
                    ends = np.array([*value(name, log).estimate.values()])
                    if name == "pdis":  # It values a whole episode, and the others one request.
                        ends = ends / condition.requests
                    found[row, repeat, column] = ends
    values = np.array([*truth.values()])
    scores = {name: _scores(found[row], values) for row, name in enumerate(ESTIMATORS)}
    return {"truth": truth, "scores": scores}


def _targets(simulator: Simulator, weights: Tensor) -> dict[str, Policy]:
    rates = simulator.catalogue.item_rates @ weights
    noise = rates.std() * torch.randn(len(_NOISES), len(rates), generator=generator(0, "targets"))
    scores = {name: rates + size * noise[n] for n, (name, size) in enumerate(_NOISES.items())}
    scores["worst rate"] = -rates
    given: dict[str, PolicyLike] = {name: name for name in ("popular", "best_rate", "best_fixed")}
    for name, values in scores.items():
        given[name] = pd.DataFrame({"item_id": simulator.item_ids, "score": values.double()})
    return {name: resolve(policy, simulator, "listwise") for name, policy in given.items()}


def _scores(found: np.ndarray, truth: np.ndarray) -> dict[str, float | None]:
    """Score one estimator. `found` has a mean and an interval's ends for each repeat and target."""
    means, lows, highs = found[~np.isnan(found).any((1, 2))].transpose(2, 0, 1)
    if not len(means):
        return dict.fromkeys(("relative_error", "rank_correlation", "regret", "coverage"))
    return {
        "relative_error": float(np.sqrt(np.square(means - truth).mean()) / truth.mean()),
        "rank_correlation": float(np.mean([kendall_tau(row, truth) or 0 for row in means])),
        "regret": float((truth.max() - truth[means.argmax(1)]).mean()),
        "coverage": float(((lows <= truth) & (truth <= highs)).mean()),
    }
