"""Scores items, for the algorithms whose action is a slate."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kuaisim.algorithms.encoders.base import STATE
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue


class ItemScorer(nn.Module):
    """Scores item i as z(s) . e_i, where e_i is its catalogue vector plus a learned offset."""

    vectors: Tensor

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.head = nn.Linear(STATE, VECTOR_WIDTH + 1)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        # This is the learned offset. Stored policies have it under this name.
        self.own = nn.Parameter(torch.zeros(catalogue.n_items, VECTOR_WIDTH + 2))
        # The last two columns multiply the user's bias and a 1, so the last is the item's bias.
        vectors = pad(pad(catalogue.item_vectors, (0, 1), value=1), (0, 1))
        self.register_buffer("vectors", vectors, persistent=False)

    def queries(self, state: Tensor) -> Tensor:
        """Return z(s), with shape (B, 34)."""
        return pad(self.head(state), (0, 1), value=1)

    def items(self, items: Tensor | None = None) -> Tensor:
        """Return e_i with shape (..., 34) for these indices, or (N, 34) for all items."""
        if items is None:
            return self.vectors + self.own
        return embedding(items, self.vectors) + embedding(items, self.own)

    def forward(self, state: Tensor, items: Tensor) -> Tensor:
        """Return the scores of (B, K) items."""
        return (self.items(items) * self.queries(state)[:, None]).sum(2)

    def noisy_items(self, noise: float, generator: torch.Generator) -> Tensor:
        """Return `items()` with Gaussian noise on the biases. All of a step's users share it."""
        items = self.items()
        items[:, -1] += noise * torch.randn(len(items), generator=generator)
        return items
