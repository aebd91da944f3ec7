import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.envs import rng
from kuaisim.envs.rng import Purpose
from kuaisim.ranking.pools import Pools
from kuaisim.simulator.observation import FEEDBACK, GAP, ITEMS, REQUEST, SESSION, USER
from kuaisim.simulator.simulator import Simulator
from tests.helpers import generator, random_actions


def plain_return_day(simulator, user, gaps, effect, noise):
    """`gaps` are those of this episode so far."""
    count, days, last = simulator.returns.logged_activity[user].tolist()
    activity = torch.tensor([[count + len(gaps), days + sum(gaps), gaps[-1] if gaps else last]])
    still_away = 1
    for day, logit in enumerate(simulator.returns(torch.tensor([user]), activity)[0].tolist(), 1):
        still_away *= 1 - scipy.special.expit(logit + effect)
        if still_away < noise:
            return day
    return 11


@pytest.mark.parametrize("lambda_", [1, 6])
def test_returns_and_endings_agree_with_a_plain_account(simulator, lambda_):
    env = kuaisim.make("retention", simulator, users=20, lambda_=lambda_)
    observation, randomness = env.reset(), generator()
    logged = simulator.catalogue.base_rates[:6].sum().item()
    gaps, rewards, endings = [[] for _ in range(20)], [[] for _ in range(20)], set()
    for _ in range(70):
        # Endings are drawn once the request has been counted.
        noise = rng.uniform(rng.next_request(env.cohort._keys), Purpose.ENDINGS, 2)[:, 1]
        step = env.step(random_actions(env, randomness))
        for row, user in enumerate(observation[:, USER].tolist()):
            progress = [len(rewards[row]), len(gaps[row]), gaps[row][-1] if gaps[row] else 0]
            assert observation[row, [REQUEST, SESSION, GAP]].tolist() == progress
            rewards[row].append(step.feedback[row, :, :6].sum().item() / 6)
            day = 0
            if len(rewards[row]) == 5:
                effect = lambda_ * (np.mean(rewards[row]) - logged)
                day = plain_return_day(simulator, user, gaps[row], effect, noise[row])
                gaps[row], rewards[row] = [*gaps[row], day], []
            assert (step.return_day[row], step.session_end[row]) == (day, day > 0)
            assert step.reward[row] == pytest.approx((11 - day) / 10 if day else 0)
            assert step.terminated[row] == (day == 11 or len(gaps[row]) == 6)
            if step.terminated[row]:
                gaps[row] = []
                endings.add("churn" if day == 11 else "sixth session")
        observation = step.observation
    assert "sixth session" in endings
    assert lambda_ == 1 or "churn" in endings


def test_raising_every_hazard_never_lowers_a_users_return(simulator):
    def episode_returns(shift):
        raised = Simulator(simulator._bundle)
        raised.returns.effects[0, 0] += shift
        env, total = kuaisim.make("retention", raised, users=300, autoreset=False), 0
        env.reset()
        while env.active.any():
            total += env.step(torch.ones(300, 7)).reward
        return total

    steps = torch.stack([episode_returns(shift) for shift in (-4, -2, 0, 2)]).diff(dim=0)
    assert steps.min() >= 0
    assert steps.mean(1).min() > 0.1


@pytest.mark.parametrize("size", [1, 6, 10])
def test_a_slate_is_the_best_unseen_of_a_pool_that_lasts_one_session(simulator, size):
    env = kuaisim.make("retention", simulator, users=3, slate_size=size)
    observation, pools = env.reset(), []
    for request in range(10):
        weights = random_actions(env, generator(request))
        step = env.step(weights)
        pool = env.actions.state["items"]
        pools.append(pool)
        if request % 5 == 0:
            clicks = (observation[:, FEEDBACK] & 1).float()
            raw = simulator.catalogue.ranker.scores(observation[:, ITEMS], clicks, pool)
            scores = torch.tensor(scipy.stats.zscore(raw, axis=2)).float()
        for row in range(3):
            ranked = pool[row, (weights[row] @ scores[row]).argsort(descending=True)].tolist()
            unseen = [item for item in ranked if item not in observation[row, ITEMS]]
            assert step.slate[row].tolist() == unseen[:size]
        observation = step.observation
    assert [torch.equal(pool, pools[0]) for pool in pools] == [True] * 5 + [False] * 5


@given(st.integers(1, 400), st.integers(0, 99))
def test_a_pools_items_are_distinct(simulator, size, seed):
    pools, observation = (
        Pools(simulator.catalogue, size),
        torch.zeros(2, 104, dtype=torch.int32),
    )
    noise = torch.rand(2, 1 + pools.size, generator=generator(seed))
    for items in pools.draw(observation, noise)["items"]:
        assert len(items.unique()) == min(size, simulator.n_items)


def test_every_item_is_equally_likely_to_be_in_a_pool(simulator):
    noise = torch.rand(4000, 1 + 41, generator=generator())
    drawn = Pools(simulator.catalogue, 41).draw(torch.zeros(4000, 104, dtype=torch.int32), noise)
    assert scipy.stats.chisquare(drawn["items"].flatten().bincount()).pvalue > 0.001


def test_the_platforms_ranker_is_useful_personal_and_short_of_the_truth(truth):
    def clicks(policy, **settings):
        scored = kuaisim.evaluate(policy, truth, users=512, **settings)
        return scored.metrics["behaviour/is_click_rate"]["mean"]

    ranker = clicks("click_only", task="retention", sessions=1)
    best_rate, oracle = (clicks(name, task="listwise") for name in ("best_rate", "myopic_oracle"))
    assert best_rate < ranker < oracle


def test_lambda_zero_makes_returns_the_same_for_every_policy(simulator):
    days = [
        kuaisim.evaluate(name, simulator, "retention", users=64, lambda_=0).per_user["return_days"]
        for name in ("random", "click_only")
    ]
    assert days[0].equals(days[1])
