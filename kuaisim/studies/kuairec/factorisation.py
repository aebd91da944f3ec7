"""A factorisation machine over a user, an item and the tags that the user has confirmed."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

from kuaisim.data.readers.kuairec_labels import Training

_WIDTH, _STEPS, _BATCH, _NEGATIVES = 16, 400, 1024, 512
_LEARNING_RATE, _PRIOR_STD = 0.01, 0.15
"""These were chosen on a held-out tenth of the training positives."""


class Factorisation(nn.Module):
    """score = item bias + (user vector + the confirmed tags' vectors) . item vector"""

    def __init__(self, training: Training) -> None:
        super().__init__()
        n_items, n_tags = training.tags.shape
        self.tags = training.tags.float()
        sizes = (training.n_users, n_tags, n_items, n_tags)
        self.users, self.confirmed, self.items, self.item_tags = (
            nn.Parameter(0.02 * torch.randn(size, _WIDTH)) for size in sizes
        )
        self.biases = nn.Parameter((training.items.bincount(minlength=n_items) + 1.0).log())
        self._fit(training)

    def forward(self, users: Tensor, confirmed: Tensor, items: Tensor) -> Tensor:
        """Return (B, C) scores for (B,) users, their (B, T) confirmed tags and (C,) items."""
        queries = self._queries(users, confirmed)
        return torch.addmm(self.biases[items], queries, self._vectors(items).T)

    def _queries(self, users: Tensor, confirmed: Tensor) -> Tensor:
        return embedding(users, self.users) + confirmed.float() @ self.confirmed

    def _vectors(self, items: Tensor) -> Tensor:
        return embedding(items, self.items) + self.tags[items] @ self.item_tags

    def _fit(self, training: Training) -> None:
        """Fit by sampled softmax. The negatives are random items that have the confirmed tags."""
        optimizer = torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, _STEPS)
        for _ in range(_STEPS):
            rows = torch.randint(len(training.users), (_BATCH,))
            users, items = training.users[rows], training.items[rows]
            others = torch.randint(len(self.tags), (_NEGATIVES,))
            confirmed = self.tags[items] * (torch.rand(_BATCH, self.tags.shape[1]) < 0.5)
            positives = (self._queries(users, confirmed) * self._vectors(items)).sum(1)
            ruled_out = confirmed @ (1 - self.tags[others]).T
            negatives = self(users, confirmed, others) - 1e4 * ruled_out
            logits = torch.column_stack([positives + self.biases[items], negatives])
            prior = (self.users.square().sum() + self.items.square().sum()) / (2 * _PRIOR_STD**2)
            optimizer.zero_grad()
            loss = cross_entropy(logits, torch.zeros_like(items))
            (loss + prior / len(training.users)).backward()
            optimizer.step()
            schedule.step()
        self.requires_grad_(False)
