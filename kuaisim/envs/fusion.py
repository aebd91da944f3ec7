"""Draws each user's candidates, and ranks them by a weighted sum of the platform's scores."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.envs.observation import FEEDBACK, ITEMS
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.response import State

POOL_SIZE = 256
_GROUP = 64
"""Users are scored in groups of this many, whose pools stay in the CPU's cache."""


class CandidatePools:
    """A pool takes one item from each of P strata of the catalogue, rotated by a random offset.

    Its items are therefore distinct, every item is equally likely to be in it, and an item's
    position in it is found without a search.
    """

    def __init__(self, catalogue: Catalogue, size: int) -> None:
        self._ranker, self._primary = catalogue.ranker, catalogue.behaviours.primary_index
        self._n_items = catalogue.n_items
        self.size = min(size, self._n_items)
        edges = torch.arange(self.size + 1) * self._n_items // self.size
        self._starts, self._lengths = edges[:-1], edges.diff()
        self._strata = torch.arange(self.size).repeat_interleave(self._lengths)
        self._wrapped = torch.arange(self._n_items).repeat(2)  # A lookup is faster than `%`.

    def draw(self, observation: Tensor, noise: Tensor) -> State:
        """Turn (B, 1 + P) uniform numbers into (B, P) `items` and their (B, F, P) `scores`."""
        offsets = (noise[:, :1].double() * self._n_items).long()
        within = (noise[:, 1:] * self._lengths.float()).long()
        items = self._wrapped.take(within.add_(self._starts).add_(offsets))
        groups = zip(observation.split(_GROUP), items.split(_GROUP), strict=True)
        scores = torch.cat([self._standardised_scores(*group) for group in groups])
        return {"offsets": offsets, "items": items, "scores": scores}

    def top(self, pools: State, weights: Tensor, observation: Tensor, size: int) -> Tensor:
        """Return (B, size) items, best first. Seen items are used only if too few others remain."""
        fused = pad((weights[:, None] @ pools["scores"])[:, 0], (0, 1), value=-torch.inf)
        seen = observation[:, ITEMS].long()
        positions = self._strata.take(seen - pools["offsets"])  # A negative index wraps round.
        positions = positions.where(pools["items"].gather(1, positions) == seen, self.size)
        fused.scatter_(1, positions, torch.finfo(fused.dtype).min)
        return pools["items"].gather(1, fused[:, :-1].topk(size).indices)

    def _standardised_scores(self, observation: Tensor, items: Tensor) -> Tensor:
        primary = (observation[:, FEEDBACK] >> self._primary & 1).float()
        scores = self._ranker.scores(observation[:, ITEMS], primary, items)
        return torch.layer_norm(scores, [self.size], eps=1e-8)
