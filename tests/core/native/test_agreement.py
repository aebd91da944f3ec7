"""The kernels of ranking, draws, features and random numbers give what PyTorch gives."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.softmax import ItemSoftmax
from kuaisim.core.errors import InputError
from kuaisim.core.native.library import using
from kuaisim.envs import rng
from kuaisim.envs.features import Features, TopicFeatures
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import within
from kuaisim.ranking.repeats import RepeatRule
from kuaisim.ranking.scores import item_scores
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import TopKRanker, top_scores, top_unseen
from kuaisim.simulator.observation import FEEDBACK, ITEMS, PADDING, USER, WIDTH
from tests.core.native.both_paths import both, needs_library, random_observations, small_fit
from tests.helpers import generator

pytestmark = needs_library

SEEDS, ROWS = st.integers(0, 2**30), st.integers(0, 27)
N_ITEMS = st.integers(1, 70) | st.integers(60, 1500)
FITS = st.sampled_from([(1, 9), (3, 70), (9, 130), (16, 61)])
SPECIAL = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-44, -3e38])


def random_candidates(n_items, randomness):
    users, items = (torch.rand(12, n_items, generator=randomness) < 0.6).nonzero().T
    return Candidates.of_pairs(users, items, 12, n_items)


@given(ROWS, N_ITEMS, st.integers(0, 300), st.sampled_from([1, 3, 10**6]), st.booleans(), SEEDS)
def test_top_scores_with_ties_and_special_values(rows, n_items, size, levels, is_odd, seed):
    randomness = generator(seed)
    scores = torch.randint(levels, (n_items, rows), generator=randomness).T - levels / 2
    if is_odd:
        picks = torch.randint(8 + seed % 400, scores.shape, generator=randomness)
        scores = SPECIAL[picks % 8].where(picks < 8, scores)
    seen = seen_items(random_observations(rows, n_items, randomness, earlier=seed % 9))
    excluded = torch.randint(-1, n_items, (rows, seed % 4), generator=randomness)
    before = scores.clone()
    assert torch.equal(*both(top_scores, scores, min(size, n_items), seen, excluded))
    torch.testing.assert_close(scores, before, rtol=0, atol=0, equal_nan=True)


@given(ROWS, N_ITEMS, st.integers(0, 70), st.integers(1, 60), st.booleans(), SEEDS)
def test_top_products_of_any_width(rows, n_items, width, size, has_nan, seed):
    randomness = generator(seed)
    # Products of small whole numbers are exact, and often tied.
    queries = torch.randint(-3, 4, (rows, width), generator=randomness).float()
    vectors = torch.randint(-3, 4, (n_items, width), generator=randomness).float()
    if has_nan:
        queries[:1], vectors[seed % n_items] = torch.nan, torch.nan
    observation = random_observations(rows, n_items, randomness, earlier=seed % 9)
    excluded = torch.randint(n_items, (rows, seed % 4), generator=randomness)
    tops = both(TopKRanker(vectors), queries, observation, min(size, n_items), excluded)
    assert torch.equal(*tops)


@given(ROWS, N_ITEMS, st.integers(1, 50), SEEDS)
def test_top_candidates(rows, n_items, size, seed):
    randomness, size = generator(seed), min(size, n_items)
    scores = torch.randint(40, (rows, n_items), generator=randomness).float()
    observation = random_observations(rows, n_items, randomness)
    candidates = random_candidates(n_items, randomness)
    assert torch.equal(*both(top_unseen, scores, observation, size, candidates))


def test_both_refuse_a_catalogue_that_is_smaller_than_the_slate():
    observation = random_observations(2, 5, generator())

    def check():
        with pytest.raises(InputError, match="best 6 items were asked for, and there are 5"):
            top_unseen(torch.zeros(2, 5), observation, 6)
        with pytest.raises(InputError, match="best 6 items"):
            TopKRanker(torch.eye(5))(torch.zeros(2, 5), observation, 6)

    both(check)


@given(ROWS, N_ITEMS, st.integers(1, 70), st.integers(0, 20), st.booleans(), SEEDS)
def test_item_scores_and_two_derivatives(rows, n_items, width, size, learns_vectors, seed):
    randomness = generator(seed)
    queries = torch.randn(width, rows, generator=randomness).T.requires_grad_()
    vectors = torch.randn(n_items, width, generator=randomness).requires_grad_(learns_vectors)
    items = torch.randint(n_items, (rows, size), generator=randomness)
    learned = [queries, vectors][: 1 + learns_vectors]

    def results():
        scores = item_scores(queries, vectors, items)
        first = torch.autograd.grad(scores.sin().sum(), learned, retain_graph=True)
        again = torch.autograd.grad(scores.sin().sum(), queries, create_graph=True)[0]
        return scores, first, torch.autograd.grad(again.mean(1).sum(), learned)

    torch.testing.assert_close(*both(results), atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_vmap_follow_pytorch():
    features = Features(small_fit(3, 70).catalogue, 6)
    first, second = (random_observations(4, 70, generator(seed)) for seed in (0, 1))
    torch.testing.assert_close(torch.jit.trace(features, first)(second), features(second))
    queries, vectors, items = torch.randn(2, 3, 4), torch.randn(9, 4), torch.randint(9, (3, 5))
    mapped = torch.vmap(item_scores, (0, None, None))(queries, vectors, items)
    torch.testing.assert_close(mapped[1], item_scores(queries[1], vectors, items))


@pytest.mark.filterwarnings("ignore")
def test_the_rarer_parts_of_autograd():
    queries, vectors, items = torch.randn(3, 4), torch.randn(9, 4), torch.randint(9, (3, 5))

    def results():
        def scores(*given):
            return item_scores(*given, items)

        learned = queries.clone().requires_grad_()
        scores(learned, vectors).sgn().sum().backward()  # Its gradient has no memory.
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                scores(forward_ad.make_dual(queries, -queries), vectors)
            )
        jacobians = torch.autograd.functional.jacobian(scores, (queries, vectors), vectorize=True)
        return learned.grad, tuple(tangent), jacobians, top_scores(torch._neg_view(queries), 2)

    torch.testing.assert_close(*both(results))


def test_a_scorer_with_its_own_items_scores_by_them():
    class Doubled(ItemScorer):
        def items(self, items=None):
            return 2 * super().items(items)

    scorer, state = Doubled(small_fit(3, 70).catalogue), torch.randn(2, 64)
    torch.testing.assert_close(
        scorer(state, torch.arange(70).expand(2, -1)), scorer.of_all_items(state)
    )


def test_a_mask_or_a_float_is_no_index():
    observation, scores = random_observations(3, 70, generator()), torch.ones(3, 70)
    with pytest.raises(InputError, match="indices"):
        top_unseen(scores, observation, 6, excluded=scores > 0)
    with pytest.raises(IndexError):
        top_unseen(scores, observation, 6, excluded=torch.full((3, 1), 2**32))
    with pytest.raises(TypeError):
        item_scores(torch.ones(3, 3), scores.T, scores)
    with pytest.raises(TypeError):
        Features(small_fit(3, 70).catalogue, 6)(observation.float())


def draws(vectors, queries, observation, noise, size, chosen=None, candidates=None):
    scorer = SimpleNamespace(items=lambda _: vectors)
    softmax = ItemSoftmax(scorer, observation, SimpleNamespace(candidates=candidates), {})
    return softmax.draw(queries, noise, size, chosen)


@given(N_ITEMS, st.integers(1, 40), st.integers(1, 9), st.sampled_from([0, 1, 30]), SEEDS)
def test_softmax_draws(n_items, width, size, sharpness, seed):
    randomness, rows, negatives = generator(seed), 1 + seed % 29, seed % 5
    vectors = torch.randn(n_items, width, generator=randomness)
    queries = sharpness * torch.randn(rows, width, generator=randomness) / width**0.5
    observation = random_observations(rows, n_items, randomness, earlier=seed % 7)
    noise = torch.rand(rows, 2, size + negatives, generator=randomness)
    chosen = torch.randint(n_items, (rows, seed % 3), generator=randomness)
    candidates = random_candidates(n_items, randomness) if seed % 2 else None

    def drawn(shift):
        moved = (noise + shift).clamp(0, 1 - 1e-7)
        return draws(vectors, queries, observation, moved, size, chosen, candidates)

    native, defined = both(drawn, 0)
    with using(None):
        nearby = drawn(-1e-5), drawn(1e-5)
    items, expected, *others = (
        torch.cat([own.items, own.negatives], 1) for own in (native, defined, *nearby)
    )
    assert items.min() >= 0
    assert items.max() < n_items
    # Rounding can move a draw that falls on the edge between two items.
    is_same = (torch.stack(others) == expected).all(2).all(0)
    assert (~is_same).sum() <= 3
    assert torch.equal(items[is_same], expected[is_same])
    is_same &= defined.log_rest.isfinite()  # Otherwise there was nothing to draw.
    torch.testing.assert_close(
        native.log_rest[is_same], defined.log_rest[is_same], atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_diverged_softmax_draws_items_and_shows_the_divergence(value):
    randomness = generator()
    vectors, queries = torch.randn(200, 3, generator=randomness), torch.full((4, 3), value)
    observation, noise = random_observations(4, 200, randomness), torch.rand(4, 2, 9)
    for drawn in both(draws, vectors, queries, observation, noise, 6):
        assert drawn.log_rest.isnan().all()
        assert set(torch.cat([drawn.items, drawn.negatives], 1).flatten().tolist()) < {*range(200)}


@given(FITS, ROWS, st.integers(1, 50), SEEDS)
def test_features(fit, rows, slate_size, seed):
    catalogue = small_fit(*fit).catalogue
    observation = random_observations(rows, catalogue.n_items, generator(seed), seed % 3, fit[0])
    observation[:1, USER] = PADDING
    for features in (Features(catalogue, slate_size), TopicFeatures(catalogue, slate_size, "tag")):
        torch.testing.assert_close(*both(features, observation), atol=1e-4, rtol=1e-4)


@given(FITS, ROWS, st.integers(1, 50), st.integers(0, 90), st.booleans(), SEEDS)
def test_the_rule_for_repeats(fit, rows, size, earlier, replaces, seed):
    catalogue, randomness = small_fit(*fit).catalogue, generator(seed)
    observation = random_observations(rows, catalogue.n_items, randomness, earlier)
    slates = torch.randint(catalogue.n_items, (rows, size), generator=randomness)
    torch.testing.assert_close(*both(RepeatRule(catalogue, replaces), slates, observation, None))


@given(ROWS, st.integers(0, 40), st.integers(1, 40), SEEDS)
def test_within(rows, length, others, seed):
    lists = torch.randint(-1, 60, (rows, length + others), generator=generator(seed))
    assert torch.equal(*both(within, *lists.split([length, others], 1)))


@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.sampled_from(rng.Purpose), st.integers(0, 70))
def test_random_numbers_are_the_very_same(keys, use, count):
    assert torch.equal(*both(rng.uniform, torch.tensor(keys, dtype=torch.int64), use, count))


@pytest.mark.parametrize("item", [-2, 70, 2**31 - 1, -(2**31)])
def test_a_bad_index_is_an_error(item):
    catalogue = small_fit(3, 70).catalogue
    good = random_observations(3, 70, generator())
    bad, queries, vectors = good.clone(), torch.ones(3, 4), torch.ones(70, 4)
    bad[2, ITEMS.start], items, noise = item, torch.full((3, 1), item), torch.rand(3, 2, 1)
    attempts = [
        lambda: top_unseen(torch.ones(3, 70), bad, 6),
        lambda: top_unseen(torch.ones(3, 70), good, 6, excluded=items),
        lambda: TopKRanker(vectors)(queries, bad, 6),
        lambda: draws(vectors, queries, bad, noise, 1),
        lambda: draws(vectors, queries, good, noise, 1, items),
        lambda: item_scores(queries, vectors, items),
        lambda: Features(catalogue, 6)(bad),
        lambda: Features(catalogue, 6)(good.index_fill(1, torch.tensor(USER), item)),
        lambda: Features(catalogue, 6)(good.index_fill(1, torch.tensor(FEEDBACK.start), item)),
        lambda: TopicFeatures(catalogue, 6, "tag")(bad + 2 * (bad == 70)),
        lambda: RepeatRule(catalogue)(items, good, None),
    ]
    for attempt in attempts:
        with pytest.raises(IndexError, match="out of range"):
            attempt()


def test_a_bad_shape_is_an_error():
    catalogue = small_fit(3, 70).catalogue
    observation, vectors = random_observations(3, 70, generator()), torch.ones(70, 4)
    attempts = [
        lambda: top_unseen(torch.ones(4, 70), observation, 6),
        lambda: top_unseen(torch.ones(3, 70, 2), observation, 6),
        lambda: top_unseen(torch.ones(3, 70), observation, 6, excluded=torch.zeros(3).long()),
        lambda: TopKRanker(vectors)(torch.ones(3, 5), observation, 6),
        lambda: TopKRanker(vectors)(torch.ones(9, 4), observation, 6),
        lambda: draws(vectors, torch.ones(3, 5), observation, torch.rand(3, 2, 6), 6),
        lambda: draws(vectors, torch.ones(3, 4), observation, torch.rand(2, 2, 6), 6),
        lambda: draws(vectors, torch.ones(3, 4), observation, torch.rand(3, 2, 5), 6),
        lambda: item_scores(torch.ones(3, 5), vectors, torch.zeros(3, 6).long()),
        lambda: Features(catalogue, 6)(observation[:, : WIDTH - 1]),
        lambda: TopicFeatures(catalogue, 6, "tag")(observation[0]),
        lambda: RepeatRule(catalogue)(torch.zeros(4, 6).long(), observation, None),
    ]
    for attempt in attempts:
        with pytest.raises((ValueError, IndexError, RuntimeError)):
            attempt()
