"""Estimates from collected data, against the values that the simulator gives."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from kuaisim.algorithms.training.collected import LoggedRequests
from kuaisim.core.statistics import mean_interval
from kuaisim.evaluation.off_policy.collected_log import CollectedTarget, LoggingRun
from kuaisim.evaluation.off_policy.distributions import Randomness
from kuaisim.evaluation.off_policy.estimators import ESTIMATORS, refusal, value
from kuaisim.policies.resolve import resolve


def setting(simulator, logger, target, logging, targeting, **env):
    """Return the target's true reward per item, and a function from a seed to a weighted log."""
    logger, target = (resolve(policy, simulator, "listwise") for policy in (logger, target))
    run = LoggingRun(logger, simulator, "listwise", env, logging)
    played = LoggingRun(target, simulator, "listwise", env, targeting).play(100_000, 10_000)
    settings = run.built_env(2, 0).conditions["env"]
    weigher = CollectedTarget(target, simulator, "listwise", settings, targeting)

    def log(episodes, seed):
        frame = run.play(episodes, seed)
        return weigher.weigh(LoggedRequests.of_frame(frame, run.outcomes(frame), simulator))

    return played["l_reward"].mean(), log


@pytest.mark.learning
@pytest.mark.parametrize("independent", [False, True])
def test_the_unbiased_estimators_intervals_cover_the_true_value(truth, independent, tmp_path):
    pd.DataFrame({"item_id": truth.item_ids[:20]}).to_csv(file := tmp_path / "items.csv")
    logging, targeting = (Randomness(epsilon=it, independent=independent) for it in (0.5, 0.3))
    env = {"rho": 0, "requests": 1, "slate_size": 3, "repeats": "allowed", "candidates": file}
    true, log = setting(truth, "best_rate", "best_rate", logging, targeting, **env)
    logs = [log(1000, seed) for seed in range(200)]
    assert abs(np.mean([it.rewards.mean() for it in logs]) - true) > 0.02
    coverage = {
        name: np.mean(
            [it["low"] <= true <= it["high"] for it in (value(name, it)[0] for it in logs)]
        )
        for name in ESTIMATORS
        if name != "dm" and not refusal(name, logs[0])
    }
    assert len(coverage) == (7 if independent else 5)
    assert all(0.9 <= it <= 0.99 for it in coverage.values()), coverage


@pytest.mark.parametrize(("rho", "is_biased"), [(0, False), (0.8, True)])
def test_iips_is_biased_where_an_items_reward_depends_on_its_slate(truth, rho, is_biased):
    """The target shows two items of one kind, which lower each other's rewards unless rho is 0."""
    alike = (truth.similarity @ truth.similarity[0]).argsort(descending=True)
    items = torch.cat([alike[:2], alike[-4:]])
    env = {"rho": rho, "requests": 1, "slate_size": 2, "repeats": "allowed"}
    env["candidates"] = pd.DataFrame({"item_id": truth.item_ids[items]})
    randomness = partial(Randomness, independent=True)
    pair = lambda seen: items[:2].expand(len(seen), -1)  # noqa: E731
    true, log = setting(truth, "popular", pair, randomness(epsilon=1), randomness(), **env)
    logs = [log(8000, seed) for seed in range(8)]
    errors = {
        name: mean_interval([value(name, it)[0]["mean"] / true - 1 for it in logs])
        for name in ("ips", "iips")
    }
    assert abs(errors["ips"]["mean"]) < 0.1
    assert errors["iips"]["low"] > 0.5 if is_biased else abs(errors["iips"]["mean"]) < 0.03


def test_pdis_values_whole_episodes(truth):
    env = {"requests": 3, "slate_size": 1}
    true, log = setting(
        truth, "best_rate", "best_rate", Randomness(epsilon=0.4), Randomness(), **env
    )
    found = value("pdis", weighted := log(20_000, 0)).estimate
    assert found["low"] < 3 * true < found["high"]
    assert 3 * weighted.rewards.mean() < found["low"]
    assert value("pdis", weighted, gamma=0).estimate["mean"] < found["mean"] / 2.5
