"""The exposure model: which items the platform shows to which user.

The probability that a row of user u shows item i is proportional to p(i) x exp(query . vector),
where p(i) is the item's share of the log. `exposure_fitting` trains it.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories

WIDTH = 32
_PRIOR_ROWS = 2
"""A user's mean vectors are shrunk as if the user had this many more rows, with a zero vector."""
_ID_STD, _ITEM_FEATURE_STD, _USER_FEATURE_STD = 0.35, 0.3, 0.05
"""The standard deviations of the embeddings' Gaussian priors."""
_SAMPLE = 4096
"""A sum over more users or items than this is estimated from a sample of this size."""


@dataclass(frozen=True)
class Block:
    """Users and items whose rows were cut out of the log, so that their absence says nothing."""

    users: Tensor  # (U,) booleans
    items: Tensor  # (N,) booleans

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        users = torch.zeros(len(dataset.user_ids), dtype=torch.bool)
        items = torch.zeros(len(dataset.item_ids), dtype=torch.bool)
        if dataset.unbiased is not None and not dataset.randomised:
            users[dataset.unbiased.rows.users] = items[dataset.unbiased.rows.items] = True
        return cls(users, items)

    def log_boosts(self, rows: Histories) -> Tensor:
        """Return the (N,) logs of what the items' counts would be multiplied by without the cut."""
        outside = ~self.users[rows.users]
        others = outside & ~self.items[rows.items]
        return self.items * (1 + (~outside).sum() / others.sum().clamp_min(1)).log()


class TwoTowers(nn.Module):
    """Embeds an item from its id and features, and a user from their profile and logged items."""

    user_codes: Tensor
    item_codes: Tensor

    def __init__(self, users: Attributes, items: Attributes, primary: int) -> None:
        super().__init__()
        self._primary = primary
        self.item_ids = nn.Parameter(0.02 * torch.randn(len(items.codes), WIDTH))
        self.item_features = nn.Parameter(0.05 * torch.randn(len(items.names) + 1, WIDTH))
        self.user_features = nn.Parameter(0.02 * torch.randn(len(users.names) + 1, WIDTH))
        self.of_history = nn.Linear(2 * WIDTH, WIDTH)
        with torch.no_grad():
            self.of_history.weight.copy_(torch.eye(WIDTH, 2 * WIDTH))
            self.of_history.bias.zero_()
        self.register_buffer("user_codes", users.codes, persistent=False)
        self.register_buffer("item_codes", items.codes, persistent=False)

    def vectors(self, items: Tensor | None = None) -> Tensor:
        """Return the (R, WIDTH) vectors of these items, or (N, WIDTH) for all."""
        codes = self.item_codes if items is None else self.item_codes[items]
        own = self.item_ids if items is None else embedding(items, self.item_ids)
        return own + embedding_bag(codes, self.item_features, mode="sum", padding_idx=0)

    def queries(self, rows: Histories) -> Tensor:
        """Return the (U, WIDTH) queries of all users, given their rows."""
        vectors, sums, counts = self.vectors(), [], []
        for weights in self._weights(rows).T:
            sums.append(
                embedding_bag(
                    rows.items, vectors, rows.starts, mode="sum", per_sample_weights=weights
                )
            )
            counts.append(torch.zeros(rows.n_users).index_add_(0, rows.users, weights))
        means = torch.stack(sums, 1) / (torch.stack(counts, 1)[..., None] + _PRIOR_ROWS)
        history: Tensor = self.of_history(means.flatten(1))
        return self._profiles(torch.arange(rows.n_users)) + history

    def leave_one_out(self, rows: Histories) -> tuple[Tensor, Tensor]:
        """Return each row's item vector, and its user's query given their other rows."""
        users, owners = rows.users.unique_consecutive(return_inverse=True)
        vectors, weights = self.vectors(rows.items), self._weights(rows)[..., None]
        own = vectors[:, None] * weights
        sums, counts = (
            it.new_zeros(len(users), *it.shape[1:]).index_add(0, owners, it).index_select(0, owners)
            - it
            for it in (own, weights)
        )
        history = self.of_history((sums / (counts + _PRIOR_ROWS)).flatten(1))
        return vectors, self._profiles(users).index_select(0, owners) + history

    def log_prior(self) -> Tensor:
        return -0.5 * (
            self.item_ids.square().sum() / _ID_STD**2
            + self.item_features.square().sum() / _ITEM_FEATURE_STD**2
            + self.user_features.square().sum() / _USER_FEATURE_STD**2
        )

    def _weights(self, rows: Histories) -> Tensor:
        """Return (R, 2) weights: of the mean of the shown items, and of the positive ones."""
        return torch.stack([torch.ones(len(rows)), rows.feedback[:, self._primary].float()]).T

    def _profiles(self, users: Tensor) -> Tensor:
        return embedding_bag(self.user_codes[users], self.user_features, mode="sum", padding_idx=0)


class ExposureModel(nn.Module):
    """The fitted towers, with the tables that turn their scores into match and popularity."""

    sharpness: Tensor
    """It scales the towers' scores. It is zero if they are no better than popularity alone."""
    log_shares: Tensor
    """(N,) log p(i)."""
    popularity: Tensor
    """(N,) log p(i), less its mean over the logged rows."""
    user_offsets: Tensor
    """(U,) what turns a user's scores into log p(i | u) - log p(i)."""
    item_offsets: Tensor
    """(N,) what centres that on the users who are shown the item, which makes it the match."""

    def __init__(self, towers: TwoTowers) -> None:
        super().__init__()
        self.towers = towers
        self.register_buffer("sharpness", torch.zeros(()))
        self.register_buffer("user_offsets", torch.zeros(len(towers.user_codes)))
        for name in ("log_shares", "popularity", "item_offsets"):
            self.register_buffer(name, torch.zeros(len(towers.item_codes)))

    def factors(self, rows: Histories) -> tuple[Tensor, Tensor]:
        """Return (U, WIDTH + 2) and (N, WIDTH + 2) factors, whose dot product is the match."""
        queries, vectors = self.sharpness * self.towers.queries(rows), self.towers.vectors()
        return (
            torch.column_stack([queries, self.user_offsets, torch.ones(len(queries))]),
            torch.column_stack([vectors, torch.ones(len(vectors)), self.item_offsets]),
        )

    def logits(self, match: Tensor) -> Tensor:
        """Turn a (B, N) match into log p(i | u)."""
        return match + (self.log_shares - self.item_offsets)


def weighted_sample(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices and their log weights, which stand for a distribution with these counts."""
    if len(counts) <= _SAMPLE:
        return torch.arange(len(counts)), (counts / counts.sum()).log()
    shares = counts.double().cumsum(0) / counts.double().sum()
    drawn = torch.searchsorted(shares, (torch.arange(_SAMPLE) + 0.5) / _SAMPLE)
    return drawn, torch.full((_SAMPLE,), -math.log(_SAMPLE))
