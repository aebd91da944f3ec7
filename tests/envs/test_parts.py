"""Noise, ranking and features."""

import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.core.seeding import derive_seed
from kuaisim.envs import rng
from kuaisim.envs.features import Features
from kuaisim.ranking.topk import TopKRanker, top_unseen
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, PADDING, REQUEST, USER, WIDTH
from tests.helpers import generator


def test_noise_is_uniform_and_unrelated_along_every_axis():
    keys = rng.episode_keys(derive_seed(0), torch.arange(4000))
    numbers = rng.uniform(keys, rng.Purpose.FEEDBACK, 48)
    assert 0 < numbers.min() <= numbers.max() < 1
    assert scipy.stats.kstest(numbers.flatten(), "uniform").pvalue > 0.001
    neighbours = [
        numbers.roll(1, 0),
        numbers.roll(1, 1),
        rng.uniform(keys, rng.Purpose.POLICY, 48),
        rng.uniform(rng.next_request(keys), rng.Purpose.FEEDBACK, 48),
    ]
    for other in neighbours:
        bins = ((numbers * 16).long() * 16 + (other * 16).long()).flatten()
        assert scipy.stats.chisquare(torch.bincount(bins)).pvalue > 0.001
    assert torch.equal(rng.uniform(keys, rng.Purpose.FEEDBACK, 5), numbers[:, :5])


@given(st.integers(1, 1500), st.integers(1, 50), st.integers(0, HISTORY), st.integers(0, 99))
def test_ranking_is_exact(n_items, size, seen, seed):
    size, randomness = min(size, n_items), generator(seed)
    queries = torch.randn(3, 4, generator=randomness).double()
    vectors = torch.randn(n_items, 4, generator=randomness).double()
    scores = queries @ vectors.T
    observation = torch.full((3, WIDTH), PADDING, dtype=torch.int32)
    history = scores.topk(min(2 * seen, n_items)).indices[:, ::2]
    observation[:, ITEMS.stop - history.shape[1] : ITEMS.stop] = history
    unseen = min(size, n_items - history.shape[1])
    expected = scores.scatter(1, history, -torch.inf).topk(unseen).indices
    for slates in (
        top_unseen(scores, observation, size),
        TopKRanker(vectors)(queries, observation, size),
    ):
        assert torch.equal(slates[:, :unseen], expected)
        assert all(len(set(slate)) == size and max(slate) < n_items for slate in slates.tolist())


def test_features_by_hand(simulator):
    catalogue = simulator.catalogue
    observation = kuaisim.make("session", simulator, users=2).reset()
    observation[:, ITEMS], observation[:, FEEDBACK], observation[:, REQUEST] = PADDING, 0, 5
    observation[0, ITEMS.stop - 2 : ITEMS.stop] = torch.tensor([0, 9])
    observation[0, FEEDBACK.stop - 1] = 0b11
    observation[1, USER] = PADDING
    known, stranger = Features(catalogue, slate_size=6)(observation)

    vectors, rates = catalogue.item_vectors[[0, 9]], catalogue.item_rates[[0, 9]]
    surprise = torch.tensor([0.0, 1.0]) - rates[:, 0]
    torch.testing.assert_close(known[:32], vectors.sum(0) / 5)
    torch.testing.assert_close(known[32:64], 8 * surprise @ vectors / 5)
    assert known[64].sign() == surprise.sum().sign()
    torch.testing.assert_close(known[71:78], torch.tensor([1, 1, 0, 0, 0, 0, 0]) / 12)
    torch.testing.assert_close(known[78:82], torch.tensor([0.5, 0, 0, 2 / 50]))
    assert torch.equal(known[82:], catalogue.user_attributes.one_hot()[observation[0, USER]])
    assert stranger.nonzero().tolist() == [[78]]
