"""Tables of random effects, each of which learns its own prior.

The log reaches a table as `Evidence`. The table answers with the mean and the variance of each
effect, and moves its prior towards the one under which that evidence is likeliest.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

MAX_STEP = 1.0
"""An effect moves at most this far in an update, since the evidence holds only near its value."""
_MIN_LOG_BAYES_FACTOR = 4.0
"""Effects are kept if they make the evidence this much likelier. Noise does so once in 400."""


class Evidence(NamedTuple):
    """An effect x has the log-likelihood `linear * x - precision * x^2 / 2`, up to a constant."""

    precision: Tensor
    linear: Tensor

    def log_likelihoods(self, means: Tensor | float, variances: Tensor) -> Tensor:
        """Return each effect's marginal log-likelihood under a normal prior, less that at x = 0."""
        shrinkage = 1 / (1 + self.precision * variances)
        surprise = self.linear - self.precision * means
        at_mean = (self.linear + surprise) * means
        return (at_mean + variances * shrinkage * surprise.square() + shrinkage.log()) / 2


class Covariates:
    """A design matrix with a row for each of E entities, and P columns in groups.

    Its first columns are one-hot features, given as (E, S) `codes` in which 0 is padding. Its last
    are the (E, M) `numbers`. The coefficients of one of the (P,) `groups` share a prior.
    """

    def __init__(self, codes: Tensor, numbers: Tensor, groups: Tensor) -> None:
        self.groups = groups
        self.is_wide = False
        """Whether the coefficients may be many beside the entities. The residuals then understate
        the entities' own variance, unless the degrees of freedom are counted."""
        self.n_entities = len(codes)
        self.n_codes = len(groups) - numbers.shape[1]
        self._codes = codes
        self._numbers = numbers
        entities, slots = codes.nonzero().T
        present, order = codes[entities, slots].sort(stable=True)
        counts = present.bincount(minlength=self.n_codes)
        self._members = entities[order]
        self._starts = counts.cumsum(0) - counts

    def times(self, coefficients: Tensor, squared: bool = False) -> Tensor:
        """Multiply (P, C) coefficients by the matrix, or by its squared entries, to give (E, C)."""
        of_codes = coefficients[: self.n_codes].clone()
        of_codes[0] = 0
        numbers = self._numbers.square() if squared else self._numbers
        total = embedding_bag(self._codes, of_codes, mode="sum")
        return total.addmm_(numbers, coefficients[self.n_codes :])

    def transposed_times(self, values: Tensor, squared: bool = False) -> Tensor:
        numbers = self._numbers.square() if squared else self._numbers
        of_codes = embedding_bag(self._members, values.contiguous(), self._starts, mode="sum")
        return torch.cat([of_codes, numbers.T @ values])

    def regress(
        self, evidence: Evidence, start: Tensor, prior_variances: Tensor, steps: int
    ) -> tuple[Tensor, Tensor]:
        """Take conjugate gradient steps in C ridge regressions, from the (P, C) `start`.

        Return the coefficients, and the variance of each given the others.
        """
        precision, linear = evidence
        variances = 1 / (self.transposed_times(precision, squared=True) + 1 / prior_variances)
        residual = self.transposed_times(linear - precision * self.times(start))
        residual -= start / prior_variances
        coefficients = start
        direction = residual * variances
        norm = (residual * direction).sum(0)
        for _ in range(steps):
            change = self.transposed_times(precision * self.times(direction))
            change += direction / prior_variances
            length = norm / (direction * change).sum(0).clamp_min(1e-30)
            coefficients = coefficients + length * direction
            residual = residual - length * change
            earlier_norm = norm.clamp_min(1e-30)
            norm = (residual.square() * variances).sum(0)
            direction = residual * variances + norm / earlier_norm * direction
        return coefficients, variances


class NormalEffects:
    """(E, C) effects, each normally distributed around a regression on its entity's covariates.

    The variances are learned by MacKay's fixed point, which unlike EM is quick near zero too.
    """

    def __init__(self, covariates: Covariates, columns: int, std: float, may_vanish: bool) -> None:
        """The effects start with this `std`. Unless they `may_vanish`, it has a weak prior there.

        Without that, a small log would be certain that all its items are alike.
        """
        self.covariates = covariates
        self._typical_variance = None if may_vanish else std**2
        self.means = torch.zeros(covariates.n_entities, columns)
        self.variances = torch.zeros_like(self.means)
        self.shrinkage = torch.ones_like(self.means)
        """The share of a change in an entity's regression that its effect follows."""
        self.uncertainties = torch.zeros(len(covariates.groups), columns)
        """(P, C) the variances of the coefficients."""
        self._coefficients = torch.zeros(len(covariates.groups), columns)
        self.own_variances = torch.full((columns,), std**2)
        self.learns_own_variances = True
        n_groups = int(covariates.groups.max()) + 1
        self._group_variances = torch.full((n_groups, columns), (std / 4) ** 2)

    def update(self, evidence: Evidence) -> None:
        covariates, groups = self.covariates, self.covariates.groups
        prior_variances = self._group_variances[groups]
        # The own effects are integrated out of the regression, or the two would converge slowly.
        shrinkage = 1 / (1 + evidence.precision * self.own_variances)
        marginal = Evidence(evidence.precision * shrinkage, evidence.linear * shrinkage)
        self._coefficients, uncertainties = covariates.regress(
            marginal, self._coefficients, prior_variances, steps=3
        )
        centres = covariates.times(self._coefficients)
        surprises = marginal.linear - marginal.precision * centres
        wanted = centres + self.own_variances * surprises
        self.means = self.means + (wanted - self.means).clamp(-MAX_STEP, MAX_STEP)
        of_centres = covariates.times(uncertainties, squared=True)
        self.shrinkage, self.uncertainties = shrinkage, uncertainties
        self.variances = shrinkage * (self.own_variances + shrinkage * of_centres)

        def by_group(values: Tensor) -> Tensor:
            return torch.zeros_like(self._group_variances).index_add_(0, groups, values)

        observed, expected = surprises.square().sum(0), marginal.precision.sum(0)
        if covariates.is_wide:
            taken = (marginal.precision.square() * of_centres).sum(0)
            expected -= taken.minimum(0.9 * expected)
        if self._typical_variance is not None:  # The standard deviation's prior is a Rayleigh.
            observed += 1 / self.own_variances
            expected += 1 / self._typical_variance
            # A rare behaviour's rate rises steeply with a wide variance, so the two would
            # oscillate unless that variance takes shorter steps.
            share = 1 / (2 * self.variances.mean(0)).clamp_min(1)
            observed = expected * (observed / expected) ** share
        if self.learns_own_variances:
            self.own_variances = _rescaled(self.own_variances, observed, expected)
        self._group_variances = _rescaled(
            self._group_variances,
            by_group(self._coefficients.square() / prior_variances),
            by_group((1 - uncertainties / prior_variances).clamp_min(0)),
        )


def _rescaled(variances: Tensor, observed: Tensor, expected: Tensor) -> Tensor:
    ratios = ((observed + 1e-5) / (expected + 1e-5)).clamp(0.4, 2.5)
    return (variances * ratios).clamp(1e-6, 25)


SMALLEST_STD = 0.1
"""Tastes and trends that are smaller than this change no ranking, and are left out."""
_STDS = (0.07, SMALLEST_STD, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8, 1.1, 1.6)
"""A new table's prior starts at the likeliest of these."""
_POINTS, _REACH = 21, 5.0
"""The prior's grid has this many points, within this many standard deviations of zero."""
_PRIOR_EFFECTS = 50
"""The grid's weights are smoothed with this many effects from a normal distribution."""
_EFFECTS_AT_ONCE = 2**16


class SkewedEffects:
    """(E,) effects whose prior has a learned variance, and a shape that is learned on a grid.

    People tend to like a few categories much, and to be indifferent to the rest. A normal prior
    would shrink those favourites too far, and so undervalue every ranker that finds them.
    """

    def __init__(self, size: int, std: float) -> None:
        self.means = torch.zeros(size)
        self.variances = torch.zeros(size)
        self.prior_variance = torch.tensor(std**2)
        self._grid = torch.linspace(-_REACH, _REACH, _POINTS)
        self._normal_weights = (-self._grid.square() / 2).softmax(0)
        self._weights = self._normal_weights

    @classmethod
    def if_supported(cls, evidence: Evidence) -> Self | None:
        """Return a table of zeros if the evidence shows that the effects differ, or else None."""
        seen = Evidence(*(part[evidence.precision > 0] for part in evidence))
        gains = [seen.log_likelihoods(0, torch.tensor(std**2)).double().sum() for std in _STDS]
        gain, best = torch.stack(gains).max(0)
        if _STDS[int(best)] < SMALLEST_STD or gain < _MIN_LOG_BAYES_FACTOR:
            return None
        return cls(len(evidence.linear), _STDS[int(best)])

    def update(self, gradient: Tensor, curvature: Tensor, skew: Tensor, damping: Tensor) -> None:
        """Take the first three derivatives of the rows' log-likelihood at the present means.

        A quadratic would mistake the skew of rare responses for that of the prior. So each effect
        gets the binomial likelihood that has those derivatives. `damping` is at least the
        curvature, and the steps are as short as if it were the curvature.
        """
        seen = curvature.nonzero()[:, 0]
        shrinkage = 1 / (1 + curvature * self.prior_variance)
        surprises = gradient.addcmul(curvature, self.means).mul_(shrinkage)
        self.prior_variance = _rescaled(
            self.prior_variance, surprises.square().sum(), curvature @ shrinkage
        )
        points = self._grid * self.prior_variance.sqrt()

        def likelihoods(effects: Tensor) -> Tensor:
            rates = ((1 - skew[effects] / curvature[effects]) / 2).clamp(0.01, 0.99)
            spreads, variances = rates * (1 - rates), self.variances[effects]
            # The derivatives were averaged over the effect's own posterior, which this undoes.
            slopes = gradient[effects] + variances * skew[effects] / 2
            trials = curvature[effects] / spreads * (variances * (3 * spreads - 0.5)).exp()
            # With fewer trials than positives or negatives, the likelihood would have no bound.
            trials = trials.maximum(slopes / (1 - rates)).maximum(-slopes / rates)
            positives = slopes + trials * rates
            steps = points - self.means[effects, None]
            normalisers = trials[:, None] * (rates[:, None] * steps.expm1()).log1p()
            return (positives[:, None] * steps - normalisers).softmax(1).clamp_min(1e-20)

        sample = likelihoods(seen[:: 1 + len(seen) // _EFFECTS_AT_ONCE])
        for _ in range(10):  # These are steps of EM.
            counts = self._weights * ((1 / (sample @ self._weights)) @ sample)
            counts += _PRIOR_EFFECTS * self._normal_weights
            self._weights = _standardised(counts, self._grid)
        powers = torch.stack([torch.ones(_POINTS), points, points.square()], 1)
        moments = (self._weights @ powers).repeat(len(self.means), 1)
        for effects in seen.split(_EFFECTS_AT_ONCE):
            sums = (likelihoods(effects) * self._weights) @ powers
            moments[effects] = sums / sums[:, :1]
        self.variances = (moments[:, 2] - moments[:, 1].square()).clamp_min(0)
        prior_precision = 1 / self.prior_variance.clamp_min(1e-4)
        share = (curvature + prior_precision) / (damping + prior_precision)
        self.means = self.means + (share * (moments[:, 1] - self.means)).clamp(-MAX_STEP, MAX_STEP)


def _standardised(counts: Tensor, grid: Tensor) -> Tensor:
    """Tilt the grid's counts to the nearest weights that have a mean of 0 and a variance of 1.

    Otherwise the shape would fight the intercept and the learned variance, and could diverge.
    """
    moments = torch.stack([grid, grid.square() - 1], 1)
    weights = counts / counts.sum()
    for _ in range(4):  # These are Newton's steps.
        errors = weights @ moments
        covariance = (moments - errors).T * weights @ (moments - errors)
        tilt = moments @ torch.linalg.solve(covariance + 1e-4 * torch.eye(2), errors)
        weights = (weights.log() - tilt / (tilt.abs().max() / 3).clamp_min(1)).softmax(0)
    return weights


_MEMORIES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""A moving effect's correlation falls to 1/e after one of these numbers of periods."""
_SAMPLED_ENTITIES = 2048


class MovingEffects:
    """(T, E) effects, which follow a stationary AR(1) process over T periods for each entity."""

    def __init__(self, evidence: Evidence) -> None:
        self.means = torch.zeros_like(evidence.linear)
        self.variances = torch.zeros_like(evidence.linear)
        self.std = self._correlation = 0.0
        self._choose_prior(evidence, torch.tensor(_STDS))

    @classmethod
    def if_supported(cls, evidence: Evidence) -> Self | None:
        """Return a table of zeros if the evidence shows that the effects move, or else None."""
        effects = cls(evidence)
        if effects.std < SMALLEST_STD:
            return None
        prior = torch.tensor([[effects.std**2], [effects._correlation]])
        return effects if _marginal_likelihood(evidence, *prior) > _MIN_LOG_BAYES_FACTOR else None

    def update(self, evidence: Evidence) -> None:
        """Run a Kalman filter forwards, and the Rauch-Tung-Striebel smoother backwards."""
        self._choose_prior(evidence, self.std * torch.tensor([0.8, 1, 1.25]))
        correlation = self._correlation
        innovation = self.std**2 * (1 - correlation**2)
        means, variances = torch.empty_like(self.means), self.variances
        mean = torch.zeros_like(means[0])
        variance = mean + self.std**2
        for period, (precision, linear) in enumerate(zip(*evidence, strict=True)):
            variances[period] = variance / (1 + precision * variance)
            means[period] = mean + variances[period] * (linear - precision * mean)
            mean = correlation * means[period]
            variance = correlation**2 * variances[period] + innovation
        for period in reversed(range(len(means) - 1)):
            predicted = correlation**2 * variances[period] + innovation
            gain = correlation * variances[period] / predicted
            means[period] += gain * (means[period + 1] - correlation * means[period])
            variances[period] += gain.square() * (variances[period + 1] - predicted)
        self.means = self.means + means.sub_(self.means).clamp_(-MAX_STEP, MAX_STEP)

    def _choose_prior(self, evidence: Evidence, stds: Tensor) -> None:
        """Choose among these, and the `_MEMORIES`, on the entities with the most evidence."""
        totals = evidence.precision.sum(0)
        entities = totals.topk(min(len(totals), _SAMPLED_ENTITIES)).indices
        sample = Evidence(*(part[:, entities] for part in evidence))
        priors = torch.cartesian_prod(stds.clamp(0.01, 3), (-1 / torch.tensor(_MEMORIES)).exp())
        best = _marginal_likelihood(sample, priors[:, :1].square(), priors[:, 1:]).argmax()
        self.std, self._correlation = priors[best].tolist()


def _marginal_likelihood(evidence: Evidence, prior_variance: Tensor, correlation: Tensor) -> Tensor:
    """Return the log-likelihood of (T, E) evidence under each of (..., 1) AR(1) priors."""
    mean = torch.zeros_like(evidence.linear[0] * prior_variance)
    variance = mean + prior_variance
    total = torch.zeros_like(mean)
    for precision, linear in zip(*evidence, strict=True):
        total += Evidence(precision, linear).log_likelihoods(mean, variance)
        variance = variance / (1 + precision * variance)
        mean = correlation * (mean + variance * (linear - precision * mean))
        variance = correlation**2 * variance + prior_variance * (1 - correlation**2)
    return total.double().sum(-1)
