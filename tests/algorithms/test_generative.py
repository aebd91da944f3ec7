"""The parts of `sasrec`, `tiger` and `grpo`. Their known answers are in test_known_answers.py."""

from itertools import permutations

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.base import Exploration
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.grpo import GRPO
from kuaisim.algorithms.tiger import Tiger
from kuaisim.algorithms.training.collector import Collector
from kuaisim.policies.saved import SavedPolicy
from kuaisim.ranking.topk import top_unseen
from kuaisim.simulator.observation import FEEDBACK, ITEMS, REQUEST, USER
from tests.helpers import generator, random_slates, train_without_ray, untrained


@pytest.mark.parametrize("env", [{}, {"scenario": "boredom", "leave": "probabilistic"}])
def test_copies_of_a_user_respond_alike_to_the_same_slates(any_simulator, env):
    env = kuaisim.make("session", any_simulator, users=8, **env)
    randomness, sources = generator(), torch.tensor([2, 2, 2, 2, 5, 5, 5, 5])
    env.reset()
    for _ in range(2):
        env.step(random_slates(env, randomness))
    env.branch(sources, renewed=torch.zeros(8, dtype=torch.bool))
    goes_on = torch.ones(8, dtype=torch.bool)
    while goes_on.any():
        step = env.step(random_slates(env, randomness)[sources])
        for values in (step.feedback, step.terminated, step.final_observation):
            assert torch.equal(values[goes_on], values[sources][goes_on])
        goes_on &= ~(step.terminated | step.truncated)


@pytest.mark.parametrize(("users", "steps"), [(12, 1), (10, 4)])
def test_a_group_is_one_request_of_rollouts_that_began_alike(simulator, users, steps):
    env = kuaisim.make("session", simulator, users=users, leave="probabilistic")
    collector = Collector(env, untrained(GRPO, simulator, "session", group_size=4), seed=0)
    first_requests = alone = 0
    for _ in range(20):
        batch = Batch.of(collector.collect(steps))
        starts = batch.observation[::steps]
        assert torch.equal(starts, starts[torch.arange(users) // 4 * 4])
        assert len(batch.slate[::steps].unique(dim=0)) == users
        ends = (batch.terminated | batch.truncated).view(users, steps)
        is_over = (ends.cumsum(1) > ends.long()).flatten()
        rows = torch.arange(len(batch))
        keys = (rows // steps // 4 * steps + rows % steps).where(~is_over, -1 - rows)
        assert torch.equal(keys[:, None] == keys, batch.groups[:, None] == batch.groups)
        first_requests += int((starts[:, REQUEST] == 0).sum())
        alone += int(is_over.sum())
    assert first_requests > users
    assert bool(alone) == (steps > 1)


def test_groups_meet_every_user_even_if_their_number_is_a_multiple_of_the_batch(simulator):
    listed = pd.MultiIndex.from_product([simulator.user_ids[:16], simulator.item_ids[:60]])
    given = {"candidates": listed.to_frame(name=["user_id", "item_id"], index=False), "requests": 1}
    env = kuaisim.make("listwise", simulator, users=8, **given)
    grpo = untrained(GRPO, simulator, "listwise", env=given, group_size=4, encoder="pooled")
    collector = Collector(env, grpo, seed=0)
    met = torch.cat([collector.collect(1)["observation"][:, USER] for _ in range(80)])
    assert len(met.unique()) == 16


def test_advantages_are_standardised_within_a_group_and_a_slot(simulator):
    returns = torch.tensor([[1.0, 5], [3, 5], [9, 9], [0, 0], [0, 1]])
    found = untrained(GRPO, simulator, "session").advantages(returns, torch.tensor([0, 0, 2, 3, 3]))
    expected = torch.tensor([[-1.0, 0], [1, 0], [0, 0], [0, -1], [0, 1]])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("levels", [0, 3])
def test_grpo_draws_unseen_candidates_without_replacement_by_their_probabilities(simulator, levels):
    env = {"candidates": pd.DataFrame({"item_id": simulator.item_ids[:5]}), "slate_size": 2}
    grpo = untrained(GRPO, simulator, "session", env=env, levels=levels, encoder="pooled")
    for weights in grpo._head.parameters():
        weights.data += 0.05 * torch.randn(weights.shape, generator=generator())
    observation = kuaisim.make("session", simulator, users=1).reset()
    observation[:, ITEMS] = -1
    observation[0, ITEMS.stop - 3 : ITEMS.stop] = torch.tensor([4, 4, 99])
    rows = observation.expand(3000, -1)
    with torch.no_grad():
        drawn = grpo.act(rows, Exploration(generator(), None))
        stated = grpo._log_probs(grpo.encoder, grpo._head, rows, drawn).exp()
        if levels:  # An id's probability is not conditioned on what is left.
            left = (
                grpo.decoder.log_probs(grpo.encoder(observation), torch.arange(4)[None]).exp().sum()
            )
            stated /= left - stated.cumsum(1) + stated
    slates, places, counts = drawn.action.unique(dim=0, return_inverse=True, return_counts=True)
    assert {*map(tuple, slates.tolist())} <= {*permutations(range(4), 2)}
    torch.testing.assert_close(stated.prod(1), counts[places] / 3000, atol=0.025, rtol=0)


def test_a_beam_that_holds_every_prefix_finds_the_likeliest_unseen_items(simulator):
    tiger = untrained(Tiger, simulator, "session", levels=2, codebook_size=20)
    observation = kuaisim.make("session", simulator, users=16).reset()
    items = torch.arange(simulator.n_items).expand(16, -1)
    log_probs = tiger.decoder.log_probs(tiger.encoder(observation), items).detach()
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(16))
    assert torch.equal(tiger.act(observation).action, top_unseen(log_probs, observation, 6))


def test_a_saved_tiger_keeps_its_ids_where_clustering_would_give_others(simulator):
    tiger = untrained(Tiger, simulator, "session")
    observation = kuaisim.make("session", simulator, users=16).reset()
    observation[:, ITEMS] = -1
    weights = tiger.state_dict() | {"decoder.codes": tiger.decoder.codes.roll(1, 0)}
    saved = SavedPolicy.assemble("tiger", tiger, weights, {"task": "session", "env": {}})
    assert torch.equal(
        saved.act(observation), (tiger.act(observation).action + 1) % simulator.n_items
    )


def test_the_sasrec_encoder_reads_order_and_feedback_but_not_padding(simulator):
    encoder = untrained(Tiger, simulator, "session").encoder
    observation = kuaisim.make("session", simulator, users=1).reset().repeat(4, 1)
    observation[:, ITEMS], observation[:, FEEDBACK] = -1, 0
    observation[:3, ITEMS.stop - 2 : ITEMS.stop] = torch.tensor([[3, 4], [4, 3], [3, 4]])
    observation[2, FEEDBACK.stop - 1] = 1
    states = encoder(observation)
    assert torch.pdist(states).min() > 1e-4
    encoder.positions.data[:-2] = 9
    torch.testing.assert_close(encoder(observation), states)


def test_a_discount_needs_rollouts_of_several_requests():
    with pytest.raises(kuaisim.InputError, match="Raise steps_per_sync"):
        GRPO.settings_for("session", {"gamma": 0.9})


def test_a_larger_kl_weight_keeps_grpo_nearer_to_its_start(truth):
    def divergence(kl):
        env = kuaisim.make("listwise", truth, users=64)
        grpo = train_without_ray(GRPO, env, 3000, batch_size=64, kl=kl, encoder="pooled")
        return grpo.update(Batch.of(Collector(env, grpo, 0).collect(1)))["kl"]

    assert divergence(kl=10) < 0.1 * divergence(kl=0)
