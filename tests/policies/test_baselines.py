"""`myopic_oracle` and `best_fixed` are what their names say, whatever the env's settings."""

from itertools import combinations

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.envs.metrics import lift
from kuaisim.envs.users import mean_similarity
from kuaisim.policies.base import Situation
from kuaisim.policies.oracles import current_rewards, oracle_slates
from kuaisim.simulator.slate_effects import RepeatEffect, RepeatModel
from tests.helpers import altered

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")

REWARD = "request/avg_l_reward"


def gain(ours, theirs, simulator, task="listwise", metric=REWARD, users=512, **settings):
    first, second = (
        kuaisim.evaluate(policy, simulator, task, users=users, **settings).per_user
        for policy in (ours, theirs)
    )
    return lift(first, second)[metric]


@pytest.fixture(scope="module")
def forgiving(simulator):
    """Its users like an item more when they see it again."""
    names = simulator.behaviours
    effect = RepeatEffect(500, dict.fromkeys(names, 0.5))
    copy = altered(simulator)
    copy.repeat_model = RepeatModel(effect, effect)
    return copy


@pytest.mark.parametrize("repeats", ["allowed", "fitted"])
def test_the_references_repeat_items_where_that_pays(forgiving, repeats):
    best = (forgiving.catalogue.item_rates.sum(1)).topk(6).indices

    def same_six(observation):
        return best.expand(len(observation), -1)

    given = {"task": "session", "metric": "session/total_reward", "repeats": repeats}
    assert gain("myopic_oracle", same_six, forgiving, **given)["low"] > 0
    assert gain("best_fixed", same_six, forgiving, **given)["high"] >= 0


def test_the_oracles_slate_is_near_the_best_of_all_under_a_strong_penalty(simulator):
    items = kuaisim.export("best_rate", simulator).recommend(simulator.user_ids[0], k=12)
    candidates = pd.DataFrame({"item_id": items})
    env = kuaisim.make("session", simulator, users=32, rho=1, slate_size=3, candidates=candidates)
    situation = Situation.in_env(env, env.reset())
    rewards = current_rewards(env, situation)[0]

    def value(slates):
        kept = 1 - mean_similarity(slates, simulator.similarity).clamp_min(0)
        return (rewards.gather(1, slates) * kept).sum(1)

    every = torch.tensor([*combinations(simulator.catalogue.item_indices(items).tolist(), 3)])
    best = torch.stack([value(slate.expand(32, -1)) for slate in every]).amax(0).mean()
    unaware = rewards.where(env.candidates.mask(torch.arange(32)), -1).topk(3).indices
    assert value(unaware).mean() < 0.98 * best
    assert value(oracle_slates(env, situation, plans=False)).mean() > 0.995 * best


def test_best_fixed_beats_best_rate_where_slates_change_the_user(simulator):
    given = {"task": "session", "metric": "session/total_reward", "leave": "probabilistic"}
    given |= {"scenario": "filter_bubble", "users": 2048}
    assert gain("best_fixed", "best_rate", simulator, **given)["low"] > 0


@pytest.mark.parametrize("name", ["popular", "best_fixed"])
def test_an_exported_baseline_acts_as_its_name_does(simulator, name):
    given = {"users": 64, "repeats": "allowed"}
    exported = kuaisim.export(name, simulator, **given)
    ours, theirs = (kuaisim.evaluate(it, simulator, "session", **given) for it in (exported, name))
    assert ours.metrics == theirs.metrics
