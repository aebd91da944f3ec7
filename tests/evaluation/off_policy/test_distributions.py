from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kuaisim.evaluation.off_policy.distributions import EpsilonGreedy, PlackettLuce
from kuaisim.ranking.candidates import Candidates
from tests.helpers import generator

N, ALLOWED = 6, torch.tensor([0, 2, 3, 5])
SLATES = torch.tensor(list(product(range(N), repeat=3)))


def distribution(kind, rows, epsilon, independent, seed=0):
    users, candidates = torch.zeros(rows, dtype=torch.int64), Candidates(ALLOWED, None, N)
    shared = users, candidates, epsilon, independent
    if kind is EpsilonGreedy:
        best = ALLOWED[torch.randperm(4, generator=generator(seed))[:3]]
        return EpsilonGreedy(*shared, best.expand(rows, -1))
    logits = torch.randn(N, generator=generator(seed)).expand(rows, -1)
    return PlackettLuce(*shared, PlackettLuce.weights_of(logits, candidates.mask(users)))


@given(
    st.sampled_from([EpsilonGreedy, PlackettLuce]),
    st.floats(0, 1),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_probabilities_of_all_slates_sum_to_one(kind, epsilon, independent, seed):
    found = distribution(kind, len(SLATES), epsilon, independent, seed).propensities(SLATES).prod(1)
    assert found.sum() == pytest.approx(1, abs=1e-12)
    assert not found[~torch.isin(SLATES, ALLOWED).all(1)].any()


@pytest.mark.parametrize("kind", [EpsilonGreedy, PlackettLuce])
@pytest.mark.parametrize("epsilon", [0, 0.4])
@pytest.mark.parametrize("independent", [False, True])
def test_a_slate_is_drawn_as_often_as_its_propensities_say(kind, epsilon, independent):
    stated = distribution(kind, len(SLATES), epsilon, independent).propensities(SLATES).prod(1)
    draws = distribution(kind, 50_000, epsilon, independent).draw(3, generator())
    counts = (draws @ torch.tensor([N * N, N, 1])).bincount(minlength=len(SLATES))
    assert ((counts - 50_000 * stated).abs() <= 4 * (50_000 * stated * (1 - stated)).sqrt()).all()
