"""Draws each user's pool of items, and ranks it by a weighted sum of the ranker's scores."""

import torch
from torch import Tensor

from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import first_unseen, top_scores
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import FEEDBACK, ITEMS, PADDING, USER
from kuaisim.simulator.response import State

POOL_SIZE = 256
_GROUP = 64
"""Users are scored in groups of this many, whose pools stay in the CPU's cache."""


class Pools:
    """A pool takes one item from each of P strata of the catalogue, rotated by a random offset.

    Its items are therefore distinct, every item is equally likely to be in it, and an item's
    position in it is found without a search. With `candidates`, the strata are of the user's
    candidates, and -1 pads the pool of a user who has fewer than P.
    """

    def __init__(self, catalogue: Catalogue, size: int, is_large: bool = False) -> None:
        self._is_large = is_large
        self._ranker, self._primary = catalogue.ranker, catalogue.behaviours.primary_index
        self._n_items = catalogue.n_items
        self.size = min(size, self._n_items)
        edges = torch.arange(self.size + 1) * self._n_items // self.size
        self._starts, self._lengths = edges[:-1], edges.diff()
        self._strata = torch.arange(self.size).repeat_interleave(self._lengths)
        self._wrapped = torch.arange(self._n_items).repeat(2)  # A lookup is faster than `%`.

    def draw(
        self, observation: Tensor, noise: Tensor, candidates: Candidates | None = None
    ) -> State:
        """Turn (B, 1 + P) uniform numbers into (B, P) `items` and their (B, F, P) `scores`."""
        offsets = (noise[:, :1].double() * self._n_items).long()
        items = offsets.new_empty(len(noise), self.size)
        size = _GROUP if items.device.type == "cpu" else 2**12
        scores = noise.new_empty(len(items), len(self._ranker.match_weights), self.size)
        for first in range(0, len(items), size):
            rows = slice(first, first + size)
            if candidates is None:
                within = (noise[rows, 1:] * self._lengths.float()).long()
                items[rows] = self._wrapped.take(within.add_(self._starts).add_(offsets[rows]))
                scores[rows] = self._standardised_scores(observation[rows], items[rows])
            else:
                items[rows] = candidates.sample(observation[rows, USER], noise[rows])
                scores[rows] = self._padded_scores(observation[rows], items[rows])
        return {"offsets": offsets, "items": items, "scores": scores}

    def top(
        self,
        pools: State,
        weights: Tensor,
        observation: Tensor,
        size: int,
        candidates: Candidates | None = None,
    ) -> Tensor:
        """Return (B, size) items, best first. Seen items are used only if too few others remain."""
        fused = (weights[:, None] @ pools["scores"])[:, 0]
        seen = seen_items(observation).long()
        if candidates is not None:
            fused = fused.masked_fill(pools["items"] < 0, -torch.inf)
            best = top_scores(fused, min(seen.shape[1] + size, self.size))
            return first_unseen(pools["items"].gather(1, best), observation, size, candidates)
        positions = self._strata.take(seen - pools["offsets"])  # A negative index wraps round.
        positions = positions.where(pools["items"].gather(1, positions) == seen, PADDING)
        return pools["items"].gather(1, top_scores(fused, size, positions))

    def _standardised_scores(self, observation: Tensor, items: Tensor) -> Tensor:
        return torch.layer_norm(self._scores(observation, items), [self.size], eps=1e-8)

    def _padded_scores(self, observation: Tensor, items: Tensor) -> Tensor:
        """Standardise the scores over a pool's real items. Its padding scores zero."""
        real = (items >= 0)[:, None]
        scores, counts = self._scores(observation, items.clamp_min(0)), real.sum(2, keepdim=True)
        counts = counts.clamp_min(1)
        centred = (scores - (scores * real).sum(2, keepdim=True) / counts) * real
        return centred * (centred.square().sum(2, keepdim=True) / counts + 1e-8).rsqrt()

    def _scores(self, observation: Tensor, items: Tensor) -> Tensor:
        primary = (observation[:, FEEDBACK] >> self._primary & 1).float()
        return self._ranker.scores(observation[:, ITEMS], primary, items, self._is_large)
