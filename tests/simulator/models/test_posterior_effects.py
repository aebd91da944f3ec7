"""The tables of random effects agree with the exact solutions that they approximate."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, Normal

from kuaisim.simulator.models.posterior.effects import (
    Covariates,
    Evidence,
    MovingEffects,
    NormalEffects,
    SkewedEffects,
)
from kuaisim.simulator.models.posterior.terms import Derivatives, Factor, MainEffects
from tests.helpers import generator


def observed(effects, precision, rng):
    noise = torch.randn(effects.shape, generator=rng)
    return Evidence(precision, precision * effects + precision.sqrt() * noise)


@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 3))
def test_the_regression_is_the_dense_ridge_solution(seed, entities, slots):
    rng = generator(seed)
    codes = torch.rand(entities, 6, generator=rng).argsort()[:, :slots]
    numbers = torch.randn(entities, 2, generator=rng)
    precision, linear = torch.rand(2, entities, 1, generator=rng)
    found, _ = Covariates(codes, numbers, torch.arange(8)).regress(
        Evidence(precision, linear), torch.zeros(8, 1), torch.full((8, 1), 0.5), steps=12
    )
    dense = torch.cat([torch.zeros(entities, 6).scatter(1, codes, 1.0), numbers], 1)
    dense[:, 0] = 0
    exact = torch.linalg.solve(dense.T @ (precision * dense) + 2 * torch.eye(8), dense.T @ linear)
    torch.testing.assert_close(found, exact, atol=1e-3, rtol=0)


def test_normal_effects_learn_their_prior_and_know_their_own_error():
    rng = generator()
    codes = torch.randint(1, 21, (4000, 1), generator=rng)
    true = 0.8 * torch.randn(21, generator=rng)[codes] + 0.4 * torch.randn(4000, 1, generator=rng)
    evidence = observed(true, 8 * torch.rand(4000, 1, generator=rng), rng)
    groups = torch.tensor([0] * 21 + [1])
    effects = NormalEffects(
        Covariates(codes, torch.ones(4000, 1), groups), 1, std=1.0, may_vanish=True
    )
    for _ in range(15):
        effects.update(evidence)
    assert effects.own_variances.sqrt() == pytest.approx(0.4, abs=0.03)
    assert ((effects.means - true).square() / effects.variances).mean() == pytest.approx(1, abs=0.1)


def test_moving_effects_are_the_exact_posterior_of_their_prior():
    rng, periods = generator(), torch.arange(8)
    correlations = torch.exp(-(periods[:, None] - periods).abs() / 4)
    true = 0.3 * torch.linalg.cholesky(correlations) @ torch.randn(8, 500, generator=rng)
    precision = 30.0 * (torch.rand(8, 500, generator=rng) < 0.7)
    evidence = observed(true, precision, rng)
    effects = MovingEffects.if_supported(evidence)
    for _ in range(2):
        effects.update(evidence)
    assert effects.std == pytest.approx(0.3, rel=0.15)
    exact = (precision.T.diag_embed() + (effects.std**2 * correlations).inverse()).inverse()
    means = (exact @ evidence.linear.T[..., None])[..., 0]
    torch.testing.assert_close(effects.means.T, means, atol=1e-3, rtol=0)
    torch.testing.assert_close(effects.variances.T, exact.diagonal(0, 1, 2), atol=1e-3, rtol=0)


def test_the_marginal_likelihood_is_that_of_a_normal_observation():
    precision, value = torch.tensor(3.0), torch.tensor(0.7)
    found = Evidence(precision, precision * value).log_likelihoods(0.2, torch.tensor(0.5))
    under_prior = MultivariateNormal(torch.tensor([0.2]), torch.tensor([[0.5 + 1 / 3]]))
    expected = under_prior.log_prob(value[None]) - Normal(0, 3**-0.5).log_prob(value)
    assert found == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("kind", [SkewedEffects, MovingEffects])
def test_noise_supports_no_effects(kind):
    rng = generator()
    shape = (2000,) if kind is SkewedEffects else (8, 250)
    noises = (observed(torch.zeros(shape), torch.full(shape, 2.0), rng) for _ in range(30))
    assert all(kind.if_supported(evidence) is None for evidence in noises)


@pytest.mark.parametrize("strength", [0, 0.2, 0.4])
def test_a_factor_that_only_the_features_show_is_found_in_a_sparse_log(strength):
    """With five rows for each user and item, the residuals' leading singular vector is noise."""
    codes, indices = torch.randint(1, 9, (2, 20_000)), torch.randint(20_000, (2, 100_000))
    signs = (2.0 * (codes % 2) - 1).gather(1, indices)
    residuals = (strength * signs.prod(0, keepdim=True)).sigmoid().bernoulli() - 0.5
    groups, ones = torch.tensor([0] * 9 + [1]), torch.ones(20_000, 1)
    sides = [
        MainEffects(index, Covariates(own[:, None], ones, groups), behaviours=1)
        for index, own in zip(indices, codes, strict=True)
    ]
    factor = Factor("factor", *sides)
    derivatives = Derivatives(residuals, torch.full_like(residuals, 0.25), 0 * residuals[0])
    assert factor.try_out(derivatives, lead=0) == (strength > 0)
    assert float(factor.of_rows()[0].std()) == pytest.approx(strength, abs=0.03)
