import pandas as pd
import pytest
import scipy.stats
import torch

import kuaisim
from kuaisim.envs.metrics import lift
from kuaisim.policies.registry import BASELINES
from kuaisim.policies.resolve import resolve
from kuaisim.simulator.observation import ITEMS, USER


def test_the_references_rank_as_they_should(any_simulator):
    chance, best_rate, oracle = (
        kuaisim.evaluate(name, any_simulator, "session", users=256).per_user
        for name in ("random", "best_rate", "myopic_oracle")
    )
    assert lift(best_rate, chance)["session/total_reward"]["low"] > 1
    assert lift(oracle, best_rate)["session/total_reward"]["low"] > 1


@pytest.mark.parametrize("name", BASELINES["session"].policies)
@pytest.mark.parametrize("size", [1, 6, 10])
def test_references_show_distinct_unseen_items(simulator, name, size):
    scenarios = "boredom" if name == "planner" else None
    env = kuaisim.make("session", simulator, users=32, slate_size=size, scenario=scenarios)
    observation = env.reset()
    for _ in range(12):
        slates = resolve(name, simulator, "session").acting_in(env)(observation)
        assert not (slates[:, :, None] == observation[:, None, ITEMS]).any()
        assert all(len(set(slate)) == size for slate in slates.tolist())
        observation = env.step(slates).observation


def test_random_is_uniform_over_the_unseen(simulator):
    env = kuaisim.make("session", simulator, users=5000)
    observation = env.reset()[:1].expand(5000, -1)
    counts = torch.bincount(
        resolve("random", env.simulator, "session").acting_in(env)(observation).flatten()
    )
    seen = set(observation[0, ITEMS].tolist())
    unseen = [item for item in range(simulator.n_items) if item not in seen]
    assert scipy.stats.chisquare(counts[unseen]).pvalue > 0.001


@pytest.mark.parametrize("name", ["best_rate", "myopic_oracle"])
def test_references_follow_the_reward_weights(truth, name):
    def like_rate(**settings):
        evaluation = kuaisim.evaluate(name, truth, "session", users=256, **settings)
        return evaluation.metrics["behaviour/is_like_rate"]

    assert like_rate(reward_weights={"is_like": 1})["mean"] > like_rate()["mean"]


def test_the_cohort_size_moves_no_user_and_no_metric(simulator):
    small, large = (kuaisim.evaluate("random", simulator, "session", users=n) for n in (512, 2048))
    assert small.per_user["reward"].equals(large.per_user["reward"][:512])
    for name in ("request/coverage", "request/max_l_reward", "session/depth", "request/ild"):
        assert small.metrics[name]["mean"] == pytest.approx(large.metrics[name]["mean"], rel=0.03)


def test_evaluation_shares_its_users_with_training_but_not_their_episodes(simulator):
    """Episodes of the same user are compared, under slates that do not depend on the noise."""
    everyone = len(simulator.user_ids)
    env = kuaisim.make("listwise", simulator, users=everyone, seed=0, requests=1)
    observation = env.reset()
    rewards = env.step(
        resolve("popular", env.simulator, "session").acting_in(env)(observation)
    ).reward.tolist()
    training = pd.Series(rewards, simulator.user_ids[observation[:, USER]])
    result = kuaisim.evaluate("popular", simulator, "listwise", users=everyone, seed=0, requests=1)
    evaluated = result.per_user.set_index("user_id")["reward"]
    assert set(evaluated.index) == set(training.index)
    assert (evaluated.index == training.index).mean() < 0.1
    assert ((evaluated - training).abs() < 1e-6).mean() < 0.3
    assert evaluated.mean() == pytest.approx(training.mean(), rel=0.05)

    given = {"requests": 1, "held_out_users": 0.2}
    trained_on = kuaisim.make("listwise", simulator, users=everyone, **given).reset()[:, USER]
    held_out = kuaisim.evaluate("popular", simulator, "listwise", users=everyone, **given).per_user
    assert not set(simulator.user_ids[trained_on]) & set(held_out["user_id"])


def test_showing_the_same_items_for_ever_pays_only_if_repeats_are_allowed(simulator):
    def total(repeats):
        def same_six(observation):
            return torch.arange(6).expand(len(observation), -1)

        evaluation = kuaisim.evaluate(same_six, simulator, "session", users=64, repeats=repeats)
        return evaluation.metrics["session/total_reward"]["mean"]

    assert total("ignored") < 1 < 2 < total("allowed")


def test_a_slate_of_one_has_no_diversity(simulator):
    metrics = kuaisim.evaluate("random", simulator, "session", users=8, slate_size=1).metrics
    assert "request/ild" not in metrics


@pytest.mark.parametrize(
    ("policy", "task", "message"),
    [
        ("best_rat", "session", "Did you mean 'best_rate'"),
        ("runs/nothing", "session", "is not a policy"),
        ("best_rate", "retention", "Choose from: random, uniform, click_only"),
        ("random", "sesion", "Did you mean 'session'"),
    ],
)
def test_unknown_names_are_refused(simulator, policy, task, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.evaluate(policy, simulator, task)


def test_the_retention_references_rank_as_they_should(truth):
    chance, click_only = (
        kuaisim.evaluate(name, truth, "retention", users=256).per_user
        for name in ("random", "click_only")
    )
    assert lift(click_only, chance)["retention/return_day"]["high"] < 0


@pytest.mark.parametrize(
    ("task", "tiers"),
    [
        ("listwise", {"behaviour", "request"}),
        ("session", {"behaviour", "request", "session"}),
        ("retention", {"behaviour", "request", "session", "retention"}),
    ],
)
def test_a_task_reports_its_own_tier_and_the_shorter_ones(simulator, task, tiers):
    metrics = kuaisim.evaluate("random", simulator, task, users=8).metrics
    assert {name.split("/")[0] for name in metrics} == tiers
