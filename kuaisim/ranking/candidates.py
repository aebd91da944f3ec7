"""The items that a policy may show, for everyone or by user."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.ranking.item_lists import ItemLists


class Candidates:
    """Each user's allowed items, stored as sorted pairs. Users and items are catalogue indices.

    An algorithm has them as `problem.candidates`, and `of_pairs` builds new ones. `users` is always
    a (B,) tensor of integers, on the same device as the candidates.

    Args:
        keys: Each pair as user x N + item, sorted and distinct. With no `n_users`, the items.
        n_users: U, or None if all the users share one list.
        n_items: N.

    Example:
        ```python
        from kuaisim.extend import Candidates

        candidates = Candidates.of_pairs(torch.tensor([0, 0]), torch.tensor([2, 0]), 2, 3)
        print(candidates.mask(torch.tensor([0, 1])))  # [[True, False, True], [False, False, False]]
        ```
    """

    def __init__(self, keys: Tensor, n_users: int | None, n_items: int) -> None:
        """`keys` holds user x N + item, sorted and distinct. With no `n_users`, it holds items."""
        self.by_user = n_users is not None
        self._n_users, self.n_items = n_users, n_items
        self._keys = pad(keys, (0, 1), value=2**62)  # A search never runs past this last key.
        self._lists = ItemLists(keys // n_items, keys % n_items, n_users or 1)
        self._ranked: tuple[Tensor, ItemLists] | None = None
        self._copies: dict[torch.device, Self] = {}

    @classmethod
    def of_pairs(cls, users: Tensor | None, items: Tensor, n_users: int, n_items: int) -> Self:
        """Allow `items[r]` for `users[r]`, or for everyone if `users` is None. Pairs may repeat."""
        if users is None:
            return cls(items.long().unique(), None, n_items)
        return cls((users.long() * n_items + items).unique(), n_users, n_items)

    def __len__(self) -> int:
        """Count the distinct pairs, or the items if they are for everyone."""
        return len(self._keys) - 1

    def to(self, device: torch.device) -> Self:
        """Return the same candidates on `device`. They are copied there only once."""
        if device == self._keys.device:
            return self
        if device not in self._copies:
            keys = self._keys[:-1].to(device)
            self._copies[device] = type(self)(keys, self._n_users, self.n_items)
        return self._copies[device]

    def counts(self, users: Tensor) -> Tensor:
        """Return each user's (B,) number of candidates."""
        return self._lists.counts[self._list_of(users)]

    def mask(self, users: Tensor) -> Tensor:
        """Return (B, N) booleans, true for each user's candidates."""
        lists, rows = self._list_of(users).unique(return_inverse=True)
        mask = torch.zeros(len(lists), self.n_items, dtype=torch.bool, device=users.device)
        mask[self._lists.flattened(lists)] = True
        return mask[rows]

    def allows(self, users: Tensor, items: Tensor) -> Tensor:
        """Return whether each of (B, K) items is among its user's candidates."""
        return self.find(users, items) >= 0

    def find(self, users: Tensor, items: Tensor) -> Tensor:
        """Return the (B, K) index of each pair among all pairs in sorted order, or else -1."""
        keys = (self._list_of(users)[:, None] * self.n_items + items).contiguous()
        found = torch.searchsorted(self._keys, keys)
        return found.where((self._keys[found] == keys) & (items >= 0), -1)

    def positions(self, users: Tensor, items: Tensor) -> Tensor:
        """Return the position of each of (B, K) items in its user's sorted list, or else -1."""
        starts = self._lists.starts[self._list_of(users), None]
        return (self.find(users, items) - starts).clamp_min(-1)

    def at(self, users: Tensor, positions: Tensor) -> Tensor:
        """Return the items at (B, K) positions of the users' sorted lists, or -1 outside a list."""
        return self._lists.at(self._list_of(users), positions)

    def lists(self, users: Tensor) -> list[Tensor]:
        """Return each user's candidates, sorted."""
        return list(
            self._lists.flattened(self._list_of(users))[1].split(self.counts(users).tolist())
        )

    def sample(self, users: Tensor, noise: Tensor) -> Tensor:
        """Turn (B, 1 + P) uniform numbers into (B, P) distinct candidates, each equally likely.

        One item comes from each of P strata of the user's list, which is rotated by a random
        offset. A user with fewer than P candidates gets them all, and -1 in the other places.
        """
        counts, size = self.counts(users)[:, None], noise.shape[1] - 1
        edges = torch.arange(size + 1, device=users.device) * counts // size
        lengths, offsets = edges.diff(), (noise[:, :1].double() * counts).long()
        positions = offsets + edges[:, :-1] + (noise[:, 1:].double() * lengths).long()
        return self.at(users, (positions % counts.clamp_min(1)).where(lengths > 0, -1))

    def best(self, users: Tensor, scores: Tensor, count: int) -> Tensor:
        """Return each user's (B, count) best candidates by (N,) scores, padded with -1."""
        if self._ranked is None or not torch.equal(self._ranked[0], scores):
            order, keys = scores.argsort(descending=True, stable=True), self._keys[:-1]
            items = keys % self.n_items
            ranks = (keys - items + order.argsort()[items]).sort().values % self.n_items
            lists = ItemLists(keys // self.n_items, order[ranks], self._n_users or 1)
            self._ranked = scores.clone(), lists
        return self._ranked[1].first(self._list_of(users), count)

    def _list_of(self, users: Tensor) -> Tensor:
        return users.long() if self.by_user else torch.zeros_like(users, dtype=torch.int64)
