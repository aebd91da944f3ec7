"""Distributions over slates, whose probabilities are exact.

A slate is drawn slot by slot, without replacement unless the slots are `independent`. A slot's
propensity is the probability of its item, given the items of the earlier slots.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import draw_distinct, repeated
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
