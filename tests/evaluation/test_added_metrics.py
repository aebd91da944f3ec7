"""The metrics that an evaluation can add, its trajectories, and policies that take features."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import entropy

import kuaisim
from kuaisim.extend import Metric


@pytest.fixture(scope="module")
def result(truth):
    metrics = ["category_entropy", "gini", "novelty"]
    settings = {
        "leave": "probabilistic",
        "scenario": "boredom",
        "sessions": 2,
        "trajectories": True,
    }
    return kuaisim.evaluate("click_only", truth, "retention", users=24, metrics=metrics, **settings)


def test_the_trajectories_are_those_behind_the_table(result):
    rows, means = (
        result.trajectories,
        {k: it["mean"] for k, it in result.metrics.items()},
    )
    requests = rows[rows["position"] == 0]
    assert rows["is_click"].mean() == pytest.approx(means["behaviour/is_click_rate"])
    assert requests["scenario/boredom/bored"].mean() == pytest.approx(
        means["scenario/boredom/bored"]
    )
    sessions = requests.groupby(["episode", "session"])
    assert sessions["l_reward"].sum().mean() == pytest.approx(means["session/total_reward"])
    assert sessions["return_day"].last().mean() == pytest.approx(means["retention/return_day"])
    assert (
        rows.groupby("episode")["user_id"].first().tolist() == result.per_user["user_id"].tolist()
    )


def test_the_built_in_metrics_match_their_definitions(result, truth):
    rows, catalogue = result.trajectories, truth.catalogue
    items = catalogue.item_indices(rows["item_id"])
    shares = (catalogue.item_counts + 1) / (catalogue.item_counts + 1).sum()
    rows = rows.assign(
        tag=catalogue.item_attribute("tag").first[items].numpy(), bits=-shares[items].log2().numpy()
    )
    counts = np.bincount(items, minlength=truth.n_items)
    by_episode = rows.groupby("episode")
    assert {k: it["mean"] for k, it in result.metrics.items() if "metric/" in k} == pytest.approx(
        {
            "metric/category_entropy": by_episode["tag"]
            .agg(lambda it: entropy(it.value_counts(), base=2))
            .mean(),
            "metric/gini": np.abs(counts[:, None] - counts).mean() / (2 * counts.mean()),
            "metric/novelty": by_episode["bits"].mean().mean(),
        },
        rel=1e-5,
    )


def test_compare_pairs_an_added_metric_and_does_not_call_it_a_gain(truth):
    found = kuaisim.compare("popular", "random", truth, "listwise", users=32, metrics="novelty")
    assert found.lift["metric/novelty"]["low"] > 0
    assert "metric/novelty" not in found.gains + found.harms


@pytest.mark.parametrize(
    ("value", "message"), [(float("nan"), "returned NaN"), (torch.ones(2), r"\(4,\) or \(\), not")]
)
def test_a_wrong_measurement_gets_a_message(truth, value, message):
    faulty = type("Faulty", (Metric,), {"measure": lambda *_: value})
    with pytest.raises(kuaisim.InputError, match=f"Faulty.measure .*{message}"):
        kuaisim.evaluate("random", truth, "listwise", users=4, metrics=faulty)


def test_the_command_adds_metrics_and_writes_trajectories(simulator_folder, cli):
    options = [
        "--users",
        4,
        "--task",
        "listwise",
        "--metric",
        "gini",
        "--trajectories",
        "t.parquet",
    ]
    code, out, _ = cli("evaluate", "random", "--simulator", simulator_folder, *options)
    assert (code, "metric/gini" in out, len(pd.read_parquet("t.parquet"))) == (0, True, 4 * 5 * 6)


def test_a_policy_on_features_sees_what_gymnasium_gives(truth):
    env, seen = gymnasium.make("KuaiSim/Session-v0", simulator=truth), []

    def act(features):
        seen.append(features)
        return np.tanh(features[:, :32])

    model = SimpleNamespace(
        predict=lambda features, deterministic: (act(features), None),
        observation_space=env.observation_space,
        action_space=env.action_space,
    )
    first = kuaisim.evaluate(model, truth, "session", users=8)
    second = kuaisim.evaluate(act, truth, "session", users=8, observation="features")
    assert first.per_user.equals(second.per_user)
    assert seen[0][0] in env.observation_space
    with pytest.raises(kuaisim.InputError, match=r"actions have shape \(32,\), and .* \(7,\)"):
        kuaisim.evaluate(model, truth, "retention")
