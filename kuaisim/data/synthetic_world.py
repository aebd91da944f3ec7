"""The hidden ground truth behind synthetic logs.

A click's logit is the item's quality, plus the user's eagerness, plus the match between their
taste and the item's flavour. The other behaviours almost always need a click first.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.data.readers.kuairand import BEHAVIOURS

TOPICS = 12
GROUPS = 7
_TASTE = 6
_F = len(BEHAVIOURS)
TRAITS = _TASTE + _F
"""A user's or an item's traits: a taste or flavour vector, then a bias for each behaviour."""

# In the order of BEHAVIOURS: the logit after a click, and how much of the match it takes.
_BASE_LOGITS = (-0.3, 0.7, -3.2, -4.8, -5.5, -5.2, -5.5)
_MATCH_WEIGHTS = (1.0, 0.4, 0.6, 0.3, 0.3, 0.5, -0.8)
_WITHOUT_CLICK = 0.004
"""What is left of another behaviour's probability when there was no click."""


@dataclass(frozen=True)
class SyntheticWorld:
    """Every user's and item's traits, and the features that hint at them."""

    user_traits: Tensor
    """(U, TRAITS)"""
    item_traits: Tensor
    """(N, TRAITS)"""
    groups: NDArray[np.int64]
    """(U,) users of one group have similar tastes."""
    topics: NDArray[np.int64]
    """(N,) items of one topic have similar flavours."""
    loyalty: NDArray[np.float64]
    """(U,) the logit of coming back on any one day."""
    exposure: NDArray[np.float64]
    """(N,) the probability that the logging platform picks the item. It favours good ones."""

    @classmethod
    def random(cls, users: int, items: int, rng: np.random.Generator) -> Self:
        groups, topics = rng.integers(GROUPS, size=users), rng.integers(TOPICS, size=items)
        tastes = rng.normal(size=(GROUPS, _TASTE))[groups] + 0.7 * rng.normal(size=(users, _TASTE))
        flavours = rng.normal(size=(TOPICS, _TASTE))[topics]
        flavours += 0.4 * rng.normal(size=flavours.shape)
        quality = 0.5 * rng.normal(size=(items, _F))
        eagerness = 0.7 * rng.normal(size=(users, _F))
        exposure = np.exp(0.8 * rng.normal(size=items) + 0.5 * quality[:, 0])
        return cls(
            user_traits=torch.tensor(np.hstack([tastes / _TASTE**0.5, eagerness])).float(),
            item_traits=torch.tensor(np.hstack([0.7 * flavours, quality])).float(),
            groups=groups,
            topics=topics,
            loyalty=rng.normal(0.1, 0.8, size=users),
            exposure=exposure / exposure.sum(),
        )


def true_probabilities(users: Tensor, items: Tensor) -> Tensor:
    """(B, TRAITS) users and (B or 1, K, TRAITS) items -> (B, K, F) marginal probabilities."""
    probabilities = _probabilities(users, items)
    click = probabilities[..., :1]
    return torch.cat([click, probabilities[..., 1:] * _gate(click)], -1)


def true_feedback(users: Tensor, items: Tensor, noise: Tensor) -> Tensor:
    """The same, with (B, K, F) uniform numbers -> (B, K, F) float zeros and ones."""
    probabilities = _probabilities(users, items)
    click = (noise[..., :1] < probabilities[..., :1]).float()
    return torch.cat([click, (noise[..., 1:] < probabilities[..., 1:] * _gate(click)).float()], -1)


def _probabilities(users: Tensor, items: Tensor) -> Tensor:
    """The probability of a click, then of each other behaviour given one."""
    match = items[..., :_TASTE] @ users[:, :_TASTE, None]
    biases = users[:, None, _TASTE:] + items[..., _TASTE:] + users.new_tensor(_BASE_LOGITS)
    return (biases + match * users.new_tensor(_MATCH_WEIGHTS)).sigmoid()


def _gate(click: Tensor) -> Tensor:
    return click + (1 - click) * _WITHOUT_CLICK
