"""Lists of item indices, of any lengths, and operations on their padded (B, L) form."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.native.calls import array, call, can_use, empty
from kuaisim.simulator.observation import PADDING

CACHED_PAIRS, GPU_PAIRS = 2**18, 2**26
"""A hot loop takes users in groups of about this many pairs, which stay in the CPU's cache. A GPU
is faster with larger groups."""


class ItemLists:
    """Numbered lists, stored end to end. The list numbered -1 is empty."""

    def __init__(self, owners: Tensor, items: Tensor, n_lists: int) -> None:
        """Put `items[r]` in the list `owners[r]`. `owners` must be sorted."""
        self.counts = owners.bincount(minlength=n_lists + 1)
        self.starts = self.counts.cumsum(0) - self.counts
        self._items = pad(items, (0, 1), value=PADDING)

    def at(self, lists: Tensor, positions: Tensor) -> Tensor:
        """Return the (B, L) items at these positions of (B,) lists, or `PADDING` outside a list."""
        inside = (positions >= 0) & (positions < self.counts[lists, None])
        return self._items[(self.starts[lists, None] + positions).where(inside, -1)]

    def first(self, lists: Tensor, count: int) -> Tensor:
        return self.at(lists, torch.arange(count, device=lists.device))

    def flattened(self, lists: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (R,) items of (B,) lists, after the (R,) row of `lists` that each is from."""
        counts = self.counts[lists]
        rows = torch.repeat_interleave(counts)
        shifts = self.starts[lists] - (counts.cumsum(0) - counts)
        return rows, self._items[torch.arange(len(rows), device=rows.device) + shifts[rows]]


def within(items: Tensor, others: Tensor) -> Tensor:
    """Return whether each of (B, L) items is in the same row of (B, M) others."""
    if can_use(items) and len(items) == len(others):
        (users, length), count = items.shape, others.shape[-1]
        found = empty(torch.bool, users, length)
        lists = array(items, torch.int32, users, length), array(others, torch.int32, users, count)
        call("within", (*lists, found), users, length, count)
        return found
    # On a CPU, integer minima vectorise far better than `==` and `any` do.
    pairs = CACHED_PAIRS if items.device.type == "cpu" else GPU_PAIRS
    group = max(1, pairs // max(1, items.shape[1] * others.shape[1]))
    if len(items) <= group:
        return (items.int().unsqueeze(2) ^ others.int().unsqueeze(1)).abs_().amin(2) == 0
    groups = zip(items.int().split(group), others.int().split(group), strict=True)
    return torch.cat([within(*parts) for parts in groups])


def repeated(items: Tensor) -> Tensor:
    """Return whether each of (B, L) items also comes earlier in its row."""
    values, order = items.sort(stable=True)
    again = pad(values[:, 1:] == values[:, :-1], (1, 0))
    return again.scatter(1, order, again)


def draw_distinct(noise: Tensor, counts: Tensor, excluded: Tensor) -> Tensor:
    """Turn (B, K) noise into distinct numbers below (B, 1) `counts`, or -1 when none is left."""
    padding, excluded = 2**40, excluded.sort().values
    repeated = excluded.diff(prepend=torch.full_like(excluded[:, :1], PADDING)) == 0
    excluded = excluded.masked_fill(repeated, padding)
    drawn = []
    for uniform in noise.split(1, 1):
        excluded = excluded.sort().values
        rank = (uniform * (counts - (excluded < padding).sum(1, keepdim=True))).long()
        # The free number of that rank is one further for each excluded number before it.
        number = rank + (excluded - torch.arange(excluded.shape[1]) <= rank).sum(1, keepdim=True)
        excluded = torch.cat([excluded, number.where(number < counts, padding)], 1)
        drawn.append(number.where(number < counts, PADDING))
    return torch.cat(drawn, 1)
