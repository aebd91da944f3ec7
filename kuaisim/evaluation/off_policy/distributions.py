"""Distributions over slates, whose probabilities are exact.

A slate is drawn slot by slot, without replacement unless the slots are `independent`. A slot's
propensity is the probability of its item, given the items of the earlier slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Settings
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import draw_distinct, repeated
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import only_candidates, users_at_once
from kuaisim.simulator.observation import PADDING

_LOWEST_LOGIT = -600
"""Below about this, a float64 weight would be 0, and too few items might be left to draw."""


@dataclass(frozen=True)
class SlateDistribution(ABC):
    """With probability `epsilon`, a slot's item is uniform over those that it may hold."""

    users: Tensor
    candidates: Candidates
    epsilon: float
    independent: bool

    def draw(self, size: int, generator: torch.Generator) -> Tensor:
        noise = torch.rand(size, 2, len(self.users), 1, generator=generator, dtype=torch.float64)
        slates, counts = self.users.new_empty(len(self.users), 0), self._counts()
        for slot, (explores, choice) in enumerate(noise):
            taken = self._taken(slates, slot)
            items = self._own_item(slot, taken, choice)
            if self.epsilon:
                places = self.candidates.positions(self.users, taken)
                places = torch.cat([places, torch.full_like(counts, PADDING)], 1)
                uniform = self.candidates.at(self.users, draw_distinct(choice, counts, places))
                items = uniform.where(explores < self.epsilon, items)
            slates = torch.cat([slates, items], 1)
        return slates

    def propensities(self, slates: Tensor) -> Tensor:
        """Return the (B, K) float64 propensities of any slates."""
        is_free = self.candidates.allows(self.users, slates)
        left = self._counts().expand_as(slates)
        if not self.independent:
            is_free &= ~repeated(slates)
            left = left - (is_free.cumsum(1) - is_free.long())
        own = [
            self._own_probability(slot, self._taken(slates, slot), items)
            for slot, items in enumerate(slates.split(1, 1))
        ]
        uniform = is_free.double() / left.clamp_min(1)
        return ((1 - self.epsilon) * torch.cat(own, 1) + self.epsilon * uniform).clamp_max(1)

    def _counts(self) -> Tensor:
        return self.candidates.counts(self.users)[:, None]

    def _taken(self, slates: Tensor, slot: int) -> Tensor:
        return slates[:, : 0 if self.independent else slot]

    @abstractmethod
    def _own_item(self, slot: int, taken: Tensor, noise: Tensor) -> Tensor:
        """Return the (B, 1) items of a slot that does not explore."""

    @abstractmethod
    def _own_probability(self, slot: int, taken: Tensor, items: Tensor) -> Tensor:
        """Return the (B, 1) probabilities that `_own_item` gives these (B, 1) items."""


@dataclass(frozen=True)
class EpsilonGreedy(SlateDistribution):
    """A slot that does not explore takes the best item left of a policy's own (B, K) slates."""

    slates: Tensor

    def _own_item(self, slot: int, taken: Tensor, noise: Tensor) -> Tensor:
        if self.independent or not self.epsilon:
            return self.slates[:, slot, None]
        is_taken = (self.slates[:, :, None] == taken[:, None]).any(2)
        return self.slates.gather(1, is_taken.byte().argmin(1, keepdim=True))

    def _own_probability(self, slot: int, taken: Tensor, items: Tensor) -> Tensor:
        return (items == self._own_item(slot, taken, items)).double()


@dataclass(frozen=True)
class PlackettLuce(SlateDistribution):
    """A slot that does not explore draws one of the items left, in proportion to its weight."""

    weights: Tensor

    @staticmethod
    def weights_of(logits: Tensor, allowed: Tensor) -> Tensor:
        logits = logits.double().masked_fill(~allowed, -torch.inf)
        return (logits - logits.amax(1, keepdim=True)).clamp_min_(_LOWEST_LOGIT).exp_() * allowed

    def _own_item(self, slot: int, taken: Tensor, noise: Tensor) -> Tensor:
        totals = self.weights.scatter(1, taken, 0).cumsum_(1)
        return torch.searchsorted(totals, (1 - noise) * totals[:, -1:])

    def _own_probability(self, slot: int, taken: Tensor, items: Tensor) -> Tensor:
        left = self.weights.scatter(1, taken, 0)
        return left.gather(1, items) / left.sum(1, keepdim=True)


_SEEN_PENALTY = 30
"""Policies skip a user's seen items. In a softmax, such an item's logit falls by at least this."""


class Randomness(Settings):
    """How a policy is made stochastic."""

    epsilon: float = Field(0, ge=0, le=1)
    """The probability that a slot holds a uniformly drawn item."""
    temperature: float | None = Field(None, ge=0.05, le=1000)
    """Slots are drawn from a softmax of the scores, in units of their standard deviation."""
    independent: bool = False
    """Whether the slots are drawn independently, so that a slate may repeat an item."""


def distributions(
    policy: Policy, situation: Situation, randomness: Randomness
) -> Iterator[tuple[Tensor, SlateDistribution]]:
    """Yield groups of the places that are asked about, with the distribution of their slates."""
    catalogue = policy.catalogue
    candidates = situation.candidates
    if candidates is None:
        candidates = Candidates(torch.arange(catalogue.n_items), None, catalogue.n_items)
    shared = candidates, randomness.epsilon, randomness.independent
    if not (policy.draws or randomness.temperature):
        visible = situation.for_ranking(situation.observation)
        slates = only_candidates(
            policy.slates(situation), visible, candidates, catalogue.item_counts
        )
        yield situation.asked, EpsilonGreedy(situation.users, *shared, slates)
        return
    for places in situation.asked.split(users_at_once(catalogue.n_items)):
        group = situation.only(places)
        allowed = candidates.mask(group.users)
        logits = _logits(policy, group, allowed, randomness.temperature or 1)
        yield places, PlackettLuce(group.users, *shared, PlackettLuce.weights_of(logits, allowed))


def _logits(policy: Policy, situation: Situation, allowed: Tensor, temperature: float) -> Tensor:
    scores = policy.scores(situation)
    if scores is None:
        raise InputError(
            "a temperature needs a score for every item, and this policy gives only slates. "
            "Give an epsilon instead."
        )
    logits = (scores if policy.draws else _standardised(scores, allowed)) / temperature
    seen = seen_items(situation.for_ranking(situation.observation)).long()
    penalties = _SEEN_PENALTY / min(1, temperature) * (seen >= 0)
    lowered = logits.gather(1, seen.clamp_min(0)) - penalties
    return logits.scatter_reduce(1, seen.clamp_min(0), lowered, "amin")


def _standardised(scores: Tensor, allowed: Tensor) -> Tensor:
    """An item without a score is put one standard deviation below the lowest."""
    known = scores.double().where(allowed & scores.isfinite(), torch.nan)
    centred = known - known.nanmean(1, keepdim=True)
    standard = centred / centred.square().nanmean(1, keepdim=True).sqrt().clamp_min(1e-30)
    lowest = standard.nan_to_num(0).amin(1, keepdim=True) - 1
    return standard.where(~standard.isnan(), lowest)
