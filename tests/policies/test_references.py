"""The references that frame the benchmark know what they should, and no more."""

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.envs.metrics import lift
from kuaisim.extend import FEEDBACK, GAP, USER, Boredom, HiddenInterests
from kuaisim.policies.base import Situation
from kuaisim.policies.oracles import current_rewards
from kuaisim.policies.playlists import candidate_tables
from kuaisim.policies.registry import gap_ends
from kuaisim.policies.resolve import resolve
from tests.simulator.shop import DESCRIPTION, shop_log

REWARD = "session/total_reward"
HIDDEN = {"scenario": HiddenInterests(spread=1.5), "history": "none"}


def gain(simulator, better, worse, task="session", users=300, **settings):
    a, b = (
        kuaisim.evaluate(name, simulator, task, users=users, **settings).per_user
        for name in (better, worse)
    )
    return lift(a, b)


def some_way_in(simulator, name, **settings):
    env = kuaisim.make("session", simulator, users=32, autoreset=False, **settings)
    policy, observation = resolve(name, simulator, "session"), env.reset(seed=0)
    for _ in range(3):
        observation = env.step(policy.acting_in(env)(observation)).observation
    return policy, env, observation


def test_a_playlist_shows_everyone_the_same_new_items_whatever_the_feedback(simulator):
    shown = kuaisim.evaluate(
        "playlist", simulator, "session", users=32, trajectories=True, **HIDDEN
    ).trajectories
    assert shown.groupby("item_id")["request"].nunique().eq(1).all()
    assert shown.groupby("request")["item_id"].nunique().eq(6).all()


def test_a_playlist_plans_where_one_ranking_cannot(simulator):
    """With repeats allowed, a ranking either stays on its best items or must pass 50 others."""
    settings = {"scenario": Boredom(threshold=2), "repeats": "allowed"}
    assert gain(simulator, "playlist", "best_fixed", **settings)[REWARD]["low"] > 0


def test_adaptive_lies_between_the_playlist_and_the_oracle(simulator):
    assert gain(simulator, "adaptive", "playlist", **HIDDEN)[REWARD]["low"] > 0
    assert gain(simulator, "myopic_oracle", "adaptive", **HIDDEN)[REWARD]["low"] > 0


def test_adaptive_gains_by_planning(simulator):
    settings = {"scenario": [HiddenInterests(), Boredom(spread=1)], "users": 100}
    assert gain(simulator, "adaptive", "myopic_adaptive", **settings)[REWARD]["low"] > 0


def test_in_a_cold_start_adaptive_reads_the_feedback_and_nothing_hidden(simulator):
    scenarios = [HiddenInterests(), Boredom(spread=1), {"name": "interest_growth", "share": 0.5}]
    policy, env, observation = some_way_in(
        simulator, "adaptive", scenario=scenarios, history="none"
    )
    situation = Situation.in_env(env, observation)
    slates = policy.slates(situation)

    env.reset(seed=1)  # The env now holds other users, with other hidden states.
    situation.batch[:, USER] = situation.batch[:, USER].roll(1)
    assert torch.equal(policy.slates(situation), slates)
    situation.batch[:, FEEDBACK] = situation.batch[:, FEEDBACK].roll(1, 0)
    assert (policy.slates(situation) != slates).any(1).float().mean() > 0.8


@pytest.mark.parametrize("name", ["playlist", "adaptive"])
def test_a_reference_keeps_to_the_candidates_and_shows_none_twice(simulator, name):
    allowed = pd.DataFrame({"item_id": simulator.item_ids[::2]})
    settings = {"users": 16, "candidates": allowed, "scenario": "boredom"}
    result = kuaisim.evaluate(name, simulator, "session", trajectories=True, **settings)
    assert result.trajectories["item_id"].isin(allowed["item_id"]).all()
    assert not result.trajectories.duplicated(["episode", "item_id"]).any()
    assert not any("were replaced" in note for note in result.notes)


def test_a_playlist_plans_with_the_items_that_it_may_show(simulator):
    allowed = pd.DataFrame({"item_id": simulator.item_ids[::3]})
    settings = {"scenario": Boredom(threshold=2), "candidates": allowed, "history": "none"}
    env = kuaisim.make("session", simulator, users=2, initial_temper=6, **settings)
    for table in list(candidate_tables(env))[1:8]:
        assert env.candidates.allows(torch.zeros(3, dtype=torch.int64), table.rows[:3]).all()


def test_adaptive_shows_an_item_again_where_a_repeat_pays():
    shop = kuaisim.fit(shop_log(users=200), **DESCRIPTION)
    env = kuaisim.make("listwise", shop, users=64, autoreset=False, repeats="fitted")
    situation = Situation.in_env(env, env.reset())
    rewards = current_rewards(env, situation)[0]
    adaptive, oracle = (
        rewards.gather(1, resolve(name, shop, "listwise").slates(situation)).mean()
        for name in ("adaptive", "myopic_oracle")
    )
    assert adaptive > 0.9 * oracle


def test_the_gap_rule_finds_the_habits_if_and_else(truth):
    settings = {"scenario": "habit", "sessions": 3, "requests": 2}
    env = kuaisim.make("retention", truth, users=2, action="slate", autoreset=False, **settings)
    observation = env.reset()
    observation[:, GAP] = torch.tensor([1, 5])
    policy = resolve("gap_rule", truth, "retention")
    regular, occasional = policy.actions(Situation.in_env(env, observation))
    assert occasional[1] > 0 > regular[1]  # This is the weight of long views.


def test_gap_closed_runs_between_the_nearest_references():
    everything = {"random", "myopic_oracle", "planner", "playlist", "adaptive"}
    assert gap_ends(everything) == ("playlist", "adaptive")
    assert gap_ends(everything - {"adaptive"}) == ("random", "planner")
    assert gap_ends({"random", "planner", "gap_rule"}) == ("gap_rule", "planner")
    assert gap_ends({"random", "gap_rule"}) is None
