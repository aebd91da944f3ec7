"""The hidden ground truth behind synthetic logs.

A click's logit is the item's bias, plus the user's bias, plus the dot product of their latent
factors. The other behaviours almost always need a click first.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.data.readers.kuairand import BEHAVIOURS

Platform = Literal["promotes", "random", "personalises", "personalises_wrongly"]

TOPICS = 12
GROUPS = 7
_FACTORS = 6
_F = len(BEHAVIOURS)
TRAITS = _FACTORS + _F
"""A user's or an item's traits are its latent factors, followed by a bias for each behaviour."""

# For each of BEHAVIOURS: its base logit given a click, and the weight of the dot product.
_BASE_LOGITS = (-0.3, 0.7, -3.2, -4.8, -5.5, -5.2, -5.5)
_MATCH_WEIGHTS = (1.0, 0.4, 0.6, 0.3, 0.3, 0.5, -0.8)
_WITHOUT_CLICK = 0.004
"""Without a click, the probability of every other behaviour is multiplied by this."""
_PERSONALISATION = 1.5
"""The weight of the dot product in a personalising platform's choice. It gives about KuaiRand's
gap in log-odds between the click rates of logged and of random items."""


@dataclass(frozen=True)
class SyntheticWorld:
    """Every user's and item's traits, and the observable features that correlate with them."""

    user_traits: Tensor  # (U, TRAITS)
    item_traits: Tensor  # (N, TRAITS)
    groups: NDArray[np.int64]
    """(U,) each user's group. The users of a group have similar factors."""
    topics: NDArray[np.int64]
    """(N,) each item's topic. The items of a topic have similar factors."""
    loyalty: NDArray[np.float64]
    """(U,) the logit of coming back on any one day."""
    exposure: NDArray[np.float64]
    """(N,) the probability that a platform that only promotes picks the item. It favours good
    ones."""
    mistaken_for: NDArray[np.int64]
    """(U,) the other user whose taste a platform that personalises wrongly takes for the user's."""

    @classmethod
    def random(cls, users: int, items: int, rng: np.random.Generator) -> Self:
        groups, topics = rng.integers(GROUPS, size=users), rng.integers(TOPICS, size=items)
        user_factors = rng.normal(size=(GROUPS, _FACTORS))[groups] + 0.7 * rng.normal(
            size=(users, _FACTORS)
        )
        item_factors = rng.normal(size=(TOPICS, _FACTORS))[topics]
        item_factors += 0.4 * rng.normal(size=item_factors.shape)
        item_biases = 0.5 * rng.normal(size=(items, _F))
        user_biases = 0.7 * rng.normal(size=(users, _F))
        exposure = np.exp(0.8 * rng.normal(size=items) + 0.5 * item_biases[:, 0])
        user_factors, item_factors = user_factors / _FACTORS**0.5, 0.7 * item_factors
        loyalty, cycle = rng.normal(0.1, 0.8, size=users), rng.permutation(users)
        return cls(
            user_traits=torch.tensor(np.hstack([user_factors, user_biases])).float(),
            item_traits=torch.tensor(np.hstack([item_factors, item_biases])).float(),
            groups=groups,
            topics=topics,
            loyalty=loyalty,
            exposure=exposure / exposure.sum(),
            mistaken_for=np.roll(cycle, 1)[cycle.argsort()],
        )

    def exposure_of(self, users: NDArray[np.int64], platform: Platform) -> NDArray[np.float64]:
        """(B,) users -> (B, N) the probability that the platform picks each item for them."""
        shape = (len(users), len(self.exposure))
        if platform == "random":
            return np.full(shape, 1 / len(self.exposure))
        if platform == "promotes":
            return np.broadcast_to(self.exposure, shape)
        assumed = users if platform == "personalises" else self.mistaken_for[users]
        factors = _PERSONALISATION * self.user_traits.numpy()[assumed, :_FACTORS]
        item_factors = self.item_traits.numpy()[:, :_FACTORS].T.copy()
        weights = self.exposure * np.exp(np.einsum("bd,dn->bn", factors, item_factors))
        return np.asarray(weights / weights.sum(1, keepdims=True))


def true_probabilities(users: Tensor, items: Tensor, shifts: Tensor | None = None) -> Tensor:
    """(B, TRAITS) users and (B or 1, K, TRAITS) items -> (B, K, F) marginal probabilities.

    Any `shifts` are added to the logits of the first behaviours, and only those are returned.
    """
    probabilities = _probabilities(users, items)
    if shifts is None:
        click = probabilities[..., :1]
        return torch.cat([click, probabilities[..., 1:] * _gate(click)], -1)
    clicked, unclicked = (
        ((share * probabilities[..., : shifts.shape[-1]]).logit() + shifts).sigmoid()
        for share in (1, _WITHOUT_CLICK)
    )
    click = clicked[..., :1]
    return torch.cat([click, unclicked.lerp(clicked, click)[..., 1:]], -1)


def true_feedback(users: Tensor, items: Tensor, noise: Tensor) -> Tensor:
    """Like `true_probabilities`, but draw zeros and ones from (B, K, F) uniform numbers."""
    probabilities = _probabilities(users, items)
    click = (noise[..., :1] < probabilities[..., :1]).float()
    return torch.cat([click, (noise[..., 1:] < probabilities[..., 1:] * _gate(click)).float()], -1)


def _probabilities(users: Tensor, items: Tensor) -> Tensor:
    """Return the probability of a click, and then of each other behaviour given a click."""
    match = items[..., :_FACTORS] @ users[:, :_FACTORS, None]
    biases = users[:, None, _FACTORS:] + items[..., _FACTORS:] + users.new_tensor(_BASE_LOGITS)
    return (biases + match * users.new_tensor(_MATCH_WEIGHTS)).sigmoid()


def _gate(click: Tensor) -> Tensor:
    return click + (1 - click) * _WITHOUT_CLICK
