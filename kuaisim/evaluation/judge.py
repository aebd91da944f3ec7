"""Letting the simulator know what two rankers know, so that it can judge one that knows more.

An item's expected reward is multiplied by `exp(w . x)`. x holds two terms of its standardised rank
for the user under each ranker, and the logarithm of that expected reward. The weights w are fitted
on the test rows, against a simulator that never saw those rows. A ranker that adds nothing gets
weights near zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.core.statistics import Estimate, normal_interval, standard_error, widened
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.row_scores import Pairs, simulator_scores
from kuaisim.evaluation.simulation import EVERYONE, Mask, SimulatedPair, item_rewards

_REFERENCE_ITEMS = 64
"""An item's rank for a user is its place among this many random items."""
_PRIOR_STD, _PRIOR_CHANCE = 0.2, 0.25
"""Before the test rows, a ranker has weights with this chance, and they then have this spread."""
_OWN_PRIOR_STD = 0.5
"""A ranker that knows more also replaces a part of what the simulator believes."""
_TOP = 0.75
"""Ranks above this have a slope of their own, since slates come from there."""
_TOP_SHARE = 0.227
"""The share of normal ranks that are above `_TOP`."""
_NEWTON_STEPS = 30


def with_gains_only(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Drop the negative reward weights, since a factor suits only gains. None if all are so."""
    weights = settings.get("reward_weights")
    if weights is None:
        return settings
    gains = {name: weight for name, weight in weights.items() if weight > 0}
    return settings | {"reward_weights": gains} if gains else None


@dataclass(frozen=True)
class Reference:
    """Random items for each of some users, which give every ranker's scores one scale."""

    users: Tensor
    """(U,) sorted and distinct."""
    items: Tensor
    """(U, M)"""

    @classmethod
    def draw(cls, users: Tensor, n_items: int) -> Self:
        users = users.unique()
        shape = len(users), _REFERENCE_ITEMS
        return cls(users, torch.randint(n_items, shape, generator=generator(0, "reference items")))

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.users.repeat_interleave(_REFERENCE_ITEMS), self.items.flatten())

    def places(self, users: Tensor) -> Tensor:
        return torch.searchsorted(self.users, users.long().contiguous())

    def standardised(self, users: Tensor, scores: Tensor) -> Tensor:
        """Turn the (R,) scores of some pairs, of which `self.pairs` come first, into normal ranks.

        Only the order counts, so a table and a function that rank alike get the same numbers.
        """
        places = self.places(users)
        keys = places * len(scores) + scores.unique(return_inverse=True)[1]
        known = keys[: self.items.numel()].sort().values
        ends = torch.searchsorted(known, keys) + torch.searchsorted(known, keys, right=True)
        beaten = ends.double() / 2 - places * _REFERENCE_ITEMS  # A tie counts as half.
        ranks: Tensor = torch.special.ndtri((beaten + 0.5) / (_REFERENCE_ITEMS + 1))
        return ranks


def _logarithms(expected: Tensor) -> Tensor:
    """The floor keeps an item of which nothing is expected from getting a huge factor."""
    return expected.clamp_min(1e-3 * float(expected.mean()) + 1e-12).log()


def _terms(ranks: Tensor, expected: Tensor) -> Tensor:
    """Return the (R, 5) x: each ranker's rank, each one's excess over `_TOP`, and the logarithm."""
    return torch.cat([ranks, (ranks - _TOP).clamp_min(0), _logarithms(expected)[:, None]], 1)


class Weights(NamedTuple):
    """The posterior of w."""

    mean: Tensor
    covariance: Tensor

    def clarity(self, ranker: int) -> float:
        """Return how many standard deviations a ranker's mean slope is above zero."""
        slope = torch.zeros_like(self.mean)
        slope[ranker], slope[2 + ranker] = 1, _TOP_SHARE
        return float(slope @ self.mean / (slope @ self.covariance @ slope).clamp_min(1e-18).sqrt())


class RankedRows(NamedTuple):
    """R test rows, from which the weights are fitted."""

    ranks: Tensor
    """(R, 2) standardised ranks."""
    expected: Tensor
    """What the simulator expects of each row's reward."""
    rewards: Tensor
    groups: Tensor
    """Labels that are equal for the rows of one user in one context."""
    users: Tensor

    def weights(self, is_free: Sequence[bool]) -> Weights:
        """Average over which rankers have weights. One that is marked false never has."""
        terms = _terms(self.ranks * torch.tensor(is_free), self.expected)
        shift, precision = self._likelihood(terms)
        means, squares, evidence = [], [], []
        for pattern in product(*({False, own} for own in is_free)):
            of_rankers = [_PRIOR_STD * has_weights for has_weights in pattern]
            stds = torch.tensor([*of_rankers, *of_rankers, _OWN_PRIOR_STD * any(pattern)]).double()
            scaled = torch.eye(len(stds)) + precision * stds.outer(stds)
            covariance = scaled.inverse() * stds.outer(stds)
            mean = covariance @ shift
            prior = sum(pattern) * torch.tensor(_PRIOR_CHANCE).logit()
            means.append(mean)
            squares.append(covariance + mean.outer(mean))
            evidence.append(prior + (mean @ shift - scaled.logdet()) / 2)
        chances = torch.stack(evidence).softmax(0)
        mean = chances @ torch.stack(means)
        return Weights(mean, torch.tensordot(chances, torch.stack(squares), 1) - mean.outer(mean))

    def _likelihood(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the b and P of a normal approximation, `exp(b . w - w . P . w / 2)`.

        It is of how each group's reward is shared among its rows, so no user's level counts.
        """
        groups, users = (keys.unique(return_inverse=True)[1] for keys in (self.groups, self.users))
        rewards = self.rewards.clamp_min(0)  # An amount can be negative, as a refund is.
        rewards = rewards * rewards.count_nonzero() / rewards.sum().clamp_min(1e-300)
        offsets = _logarithms(self.expected)
        totals, weights = _sums(groups, rewards)[groups], terms.new_zeros(terms.shape[1])
        step = torch.zeros_like(weights)
        for _ in range(_NEWTON_STEPS):
            weights = weights + step / max(1, 2 * float(step.norm()))
            rates = (offsets + terms @ weights).exp()
            shares = rates / _sums(groups, rates)[groups]
            centred = terms - _sums(groups, shares[:, None] * terms)[groups]
            information = centred.T @ (centred * (totals * shares)[:, None])
            by_user = _sums(users, centred * (rewards - totals * shares)[:, None])
            # A wide prior keeps the weights of two rankers that are alike from running apart.
            step = (information + torch.eye(len(step))).inverse() @ (by_user.sum(0) - weights)
            if step.norm() < 1e-4:
                break
        # Rewards are no Poisson counts, and one user's rows are alike, so the users give the noise.
        dispersion = (by_user.square().sum() + 1) / (information.trace() + 1)
        return (information @ weights + by_user.sum(0)) / dispersion, information / dispersion


class JudgedRewards:
    """How the rewards of episodes that were played would change under some weights.

    Each reward is scaled where it fell. What a policy would then have shown next, and when its user
    would have left, stay as they were.
    """

    def __init__(
        self,
        env: TaskEnv,
        rollouts: Sequence[Trajectories],
        rankers: Sequence[Callable[[Pairs], Tensor]],
    ) -> None:
        """Each of the `rankers` scores given pairs. The rollouts have the same users."""
        self._episodes = len(rollouts[0].users)
        self._paid = [_paid_items(rollout, env) for rollout in rollouts]
        self._reference = reference = Reference.draw(rollouts[0].users, env.simulator.n_items)
        parts = [reference.pairs, *(paid.pairs for paid in self._paid)]
        pairs, sizes = Pairs.of(*parts), [len(part.users) for part in parts]
        ranks = [reference.standardised(pairs.users, ranker(pairs)) for ranker in rankers]
        expected = simulator_scores(env, pairs)[0]
        self._reference_terms, *self._terms = _terms(torch.stack(ranks, 1), expected).split(sizes)
        self._expected = expected[: sizes[0]].clamp_min(1e-12).view(reference.items.shape)

    def __call__(self, weights: Tensor) -> list[Tensor]:
        """Return the (B,) changes in each rollout's sums. Random items keep their mean reward."""
        factors = (self._reference_terms @ weights).exp().view_as(self._expected)
        levels = (self._expected * factors).sum(1) / self._expected.sum(1)
        changes = []
        for paid, terms in zip(self._paid, self._terms, strict=True):
            factors = (terms @ weights).exp() / levels[self._reference.places(paid.pairs.users)]
            total = factors.new_zeros(self._episodes)
            changes.append(total.index_add_(0, paid.episodes, paid.rewards * (factors - 1)))
        return changes


class _PaidItems(NamedTuple):
    pairs: Pairs
    episodes: Tensor
    rewards: Tensor
    """What each adds to its request's L-reward."""


def _paid_items(rollout: Trajectories, env: TaskEnv) -> _PaidItems:
    rewards = item_rewards(rollout, env)
    where = (rewards * rollout.shown[..., None]).nonzero(as_tuple=True)
    pairs = Pairs(rollout.users[where[1]], rollout.slates[where])
    return _PaidItems(pairs, where[1], rewards[where].double() / rewards.shape[2])


def _sums(groups: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(int(groups.max()) + 1, *values.shape[1:]).index_add(0, groups, values)


class JudgedLift:
    """The posterior of a pair's lift in the primary metric, over users, worlds and weights."""

    def __init__(
        self,
        pair: SimulatedPair,
        rewards: JudgedRewards | None = None,
        weights: Weights | None = None,
    ) -> None:
        """With no weights, it is the simulator's own lift."""
        self._pair = pair
        self._changes: list[Tensor] | None = None
        self._deviations: list[list[Tensor]] = []
        if rewards is not None and weights is not None:
            self._changes = rewards(weights.mean)
            variances, axes = torch.linalg.eigh(weights.covariance)
            steps = (axes * variances.clamp_min(0).sqrt()).T
            self._deviations = [rewards(weights.mean + step) for step in steps]

    def among(self, mask: Mask = EVERYONE) -> Estimate:
        """Return the lift in these episodes, with a 95% interval."""
        pair = self._pair
        lift = widened(pair.primary_lift(mask, self._changes), pair.primary_lift_by_world(mask))
        errors = [pair.primary_lift(mask, own)["mean"] - lift["mean"] for own in self._deviations]
        if not standard_error(lift):  # The policies are alike, or there is only one user.
            return lift
        return normal_interval(lift["mean"], math.hypot(standard_error(lift), *errors))
