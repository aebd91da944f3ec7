from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch

from kuaisim.core.statistics import mean_interval, paired_ratios, ratio
from kuaisim.envs.metrics import compute_metrics, per_user_totals
from kuaisim.envs.trajectories import Trajectories


def test_every_metric_by_hand():
    # Items 0 and 1 are alike, and 2 and 3 are alike. The second user leaves after one request.
    similarity = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1], [0, 1]])
    simulator = SimpleNamespace(
        preset="calibrated",
        similarity=similarity,
        behaviours=("a", "b"),
        user_ids=np.array([70, 80]),
    )
    counts = torch.tensor([[[2, 1], [1, 0]], [[0, 0], [0, 0]], [[1, 0], [0, 0]]])
    rollout = Trajectories(
        catalogue=None,
        scenario_metrics={},
        users=torch.tensor([1, 0]),
        shown=torch.tensor([[True, True], [True, False], [True, False]]),
        slates=torch.tensor([[[0, 1], [1, 2]], [[2, 3], [4, 4]], [[0, 3], [4, 4]]]),
        feedback=torch.arange(2)[:, None] < counts[:, :, None],
        l_rewards=torch.tensor([[1, 0.5], [0, 0], [0.5, 0]]),
        session_ends=torch.tensor([[False, True], [False, False], [True, False]]),
        return_days=torch.tensor([[0, 11], [0, 0], [2, 0]]),
        rewards=torch.tensor([[0, 0], [0, 0], [0.9, 0]]),
        terminated=torch.tensor([[False, True], [False, False], [True, False]]),
        truncated=torch.zeros(3, 2, dtype=torch.bool),
    )
    totals = per_user_totals(rollout, simulator, "retention", retention_window=2)
    assert totals["user_id"].tolist() == [80, 70]
    metrics = compute_metrics(rollout, totals, n_items=5)
    assert {name: estimate["mean"] for name, estimate in metrics.items()} == pytest.approx(
        {
            "behaviour/a_rate": 4 / 8,
            "behaviour/b_rate": 1 / 8,
            "request/avg_l_reward": 2 / 4,
            "request/max_l_reward": 1,
            "request/coverage": 3,
            "request/catalogue_coverage": 4 / 5,
            "request/ild": 2 / 4,
            "session/total_reward": 1,
            "session/avg_reward": 2 / 4,
            "session/depth": 2,
            "session/max_depth": 3,
            "retention/return_day": 13 / 2,
            "retention/user_retention": 1 / 2,
            "retention/churn": 1 / 2,
        }
    )
    assert metrics["request/coverage"] == {"mean": 3, "low": 3, "high": 3}


def test_the_interval_of_a_mean_is_students():
    values = [9.1, 9.6, 9.4]
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (mean_interval(values)["low"], mean_interval(values)["high"]) == pytest.approx(expected)


def test_the_interval_of_a_ratio_covers_the_truth_19_times_in_20():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        requests = rng.integers(1, 20, 200)
        estimate = ratio(rng.binomial(requests, rng.beta(2, 3, 200)), requests)
        covered += estimate["low"] < 0.4 < estimate["high"]
    assert 930 < covered < 970


def test_pairing_finds_a_difference_that_variation_between_users_would_hide():
    base, ones = np.random.default_rng(0).normal(10, 3, 100), np.ones(100)
    better = base + np.random.default_rng(1).normal(0.1, 0.1, 100)
    assert ratio(better, ones)["low"] < base.mean()
    assert paired_ratios((better, ones), (base, ones))["low"] > 0
