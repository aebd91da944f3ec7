"""Scoring items, for the algorithms whose action is a slate."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kuaisim.algorithms.common.networks import STATE
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue


class ItemScorer(nn.Module):
    """z(s) . e_i, where e_i is the catalogue's vector with a learned change and a learned bias."""

    vectors: Tensor

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.head = nn.Linear(STATE, VECTOR_WIDTH + 1)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.own = nn.Parameter(torch.zeros(catalogue.n_items, VECTOR_WIDTH + 2))
        # The last two columns meet the user's bias, and the 1 that ends every query.
        vectors = pad(pad(catalogue.item_vectors, (0, 1), value=1), (0, 1))
        self.register_buffer("vectors", vectors, persistent=False)

    def queries(self, state: Tensor) -> Tensor:
        """(B, 34)"""
        return pad(self.head(state), (0, 1), value=1)

    def items(self, items: Tensor | None = None) -> Tensor:
        """(..., 34) for these indices, or (N, 34) for all."""
        if items is None:
            return self.vectors + self.own
        return embedding(items, self.vectors) + embedding(items, self.own)

    def forward(self, state: Tensor, items: Tensor) -> Tensor:
        """(B, K) scores of (B, K) items."""
        return (self.items(items) * self.queries(state)[:, None]).sum(2)

    def explored(self, noise: float, generator: torch.Generator) -> Tensor:
        """`items()` with Gaussian noise on the biases. One draw serves all of a step's users."""
        items = self.items()
        items[:, -1] += noise * torch.randn(len(items), generator=generator)
        return items
