"""Slot PPO's first stage: what it learns of topics, and what it shortlists."""

import pytest
import torch

import kuaisim
from kuaisim.algorithms.common.topics import TopicInterests
from kuaisim.algorithms.slot_ppo import SlotPPO
from kuaisim.envs.metrics import lift
from kuaisim.extend import FEEDBACK, HiddenInterests, TopicFeatures
from kuaisim.ranking.seen import seen_items
from tests.helpers import generator, random_slates, train_without_ray


@pytest.mark.parametrize("seed", range(3))
def test_the_shortlist_has_the_best_unseen_items_of_each_topic(simulator, seed):
    randomness, env = generator(seed), kuaisim.make("session", simulator, users=8)
    env.reset(seed=seed)
    observation = env.step(random_slates(env, randomness)).observation
    interests = TopicInterests(TopicFeatures(simulator.catalogue, 6, "tag"), primary=0)
    interests.weights.data.normal_(generator=randomness)
    queries, vectors = (torch.randn(n, 4, generator=randomness) for n in (8, simulator.n_items))
    found = interests.shortlist(queries, vectors, observation, 12, 2)

    topics = interests.features.topics[:-1]
    scores = queries @ vectors.T + interests(observation)[:, topics]
    for row, seen, items in zip(scores, seen_items(observation), found, strict=True):
        expected, room = [], [2] * (int(topics.max()) + 1)
        for item in row.argsort(descending=True).tolist():
            if item not in seen and room[topics[item]]:
                room[topics[item]] -= 1
                expected.append(item)
        assert items.tolist() == expected[:12]


@pytest.mark.learning
def test_slot_ppo_learns_to_adapt_and_loses_that_with_shuffled_feedback(simulator):
    settings = {"scenario": HiddenInterests(spread=1.5), "history": "none", "initial_temper": 12}
    learned = train_without_ray(SlotPPO, kuaisim.make("session", simulator, **settings), 80_000)

    def shuffled(observation):
        observation = observation.clone()
        observation[:, FEEDBACK] = observation[:, FEEDBACK].roll(1, 0)
        return learned.act(observation).action

    playlist, adapting, misled = (
        kuaisim.evaluate(policy, simulator, "session", users=512, **settings).per_user
        for policy in ("playlist", lambda seen: learned.act(seen).action, shuffled)
    )
    gain, rest = (lift(each, playlist)["session/total_reward"] for each in (adapting, misled))
    assert gain["low"] > 0
    assert rest["mean"] < gain["mean"] / 3  # The users' profiles still say a little.
