"""The rule for repeats: which of a slate's items are new, and what replaces a hidden repeat.

A repeat is hidden if the session has shown the item, and neither the history nor the slate says so.
A policy that gives only a slate cannot be asked for its next choices, so they are guessed: they are
the next unseen items by the logged rate of the primary behaviour. Popular items would punish a good
policy, and the best would help a poor one.
"""

import torch
from torch import Tensor

from kuaisim.core.devices import Subset
from kuaisim.core.native.calls import NONE, array, call, can_use, empty
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import repeated, within
from kuaisim.ranking.seen import EARLIER, seen_items
from kuaisim.ranking.topk import top_unseen, users_at_once
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import HISTORY, ITEMS, PADDING, USER, WIDTH


class RepeatRule:
    """Each user's queue goes down from the mean rank of their hidden repeats, and then back up."""

    def __init__(self, catalogue: Catalogue, replaces: bool = True) -> None:
        self._n_items, self._replaces = catalogue.n_items, replaces
        self.queue = catalogue.derived(_by_rate) if replaces else (NONE, NONE)
        self._items, self._ranks = self.queue

    def __call__(
        self, slates: Tensor, observation: Tensor, candidates: Candidates | None
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, K) slates to show, and which of their items are new.

        An item is new unless it is in the history, the session or an earlier slot. `observation`
        has the columns of the session's earlier items.
        """
        if candidates is None and slates.shape[1] <= HISTORY and can_use(slates):
            return self._natively(slates, observation)
        looks_new = ~(within(slates, observation[:, ITEMS]) | repeated(slates))
        if observation.shape[1] == WIDTH:
            return slates, looks_new
        is_hidden = looks_new & within(slates, observation[:, EARLIER])
        shown, rows = slates, Subset(is_hidden.any(1))
        if self._replaces and not rows.is_empty:
            own = rows.of(slates), rows.of(is_hidden), rows.of(observation)
            shown = rows.put(slates, self._replace(*own, candidates))
        return shown, looks_new & ~is_hidden | (shown != slates)

    def _natively(self, slates: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
        (users, size), earlier = slates.shape, max(0, observation.shape[-1] - WIDTH)
        results = empty(torch.int64, users, size), empty(torch.bool, users, size)
        observation = array(observation, torch.int32, users, WIDTH + earlier)
        arrays = *self.queue, observation, array(slates, torch.int64, users, size), *results
        call("repeats", arrays, users, self._n_items, earlier, size)
        return results

    def _replace(
        self, slates: Tensor, is_hidden: Tensor, observation: Tensor, candidates: Candidates | None
    ) -> Tensor:
        """Replace the marked items of (B, K) slates. One stays if its user has no unseen item."""
        turns = is_hidden.cumsum(1)
        total = (self._ranks.take(slates) * is_hidden).sum(1, keepdim=True)
        starts = total // turns[:, -1:].clamp_min(1)
        if candidates is None:
            spare = self._next_items(slates, observation, starts, turns)
        else:
            size = users_at_once(self._n_items)
            groups = zip(
                slates.split(size), observation.split(size), starts.split(size), strict=True
            )
            best = torch.cat([self._next_candidates(*group, candidates) for group in groups])
            spare = best.gather(1, (turns - 1).clamp_min(0))
        return spare.where(is_hidden & (spare != PADDING), slates)

    def _next_items(
        self, slates: Tensor, observation: Tensor, starts: Tensor, turns: Tensor
    ) -> Tensor:
        """Return the n-th free item of each queue for the (B, K) `turns` n, or else `PADDING`."""
        used = torch.cat([slates, observation[:, ITEMS], observation[:, EARLIER]], 1)
        # A queue of this length has K free items, unless it is the whole catalogue.
        length = min(used.shape[1] + slates.shape[1], self._n_items)
        taken = self._places(self._ranks.take(used), starts).clamp_max(length)
        is_free = taken.new_ones(len(used), length + 1).scatter_(1, taken, 0)
        places = torch.searchsorted(is_free.cumsum(1), turns)
        ranks = starts + places
        ranks = ranks.where(ranks < self._n_items, self._n_items - 1 - places)
        return self._items.take(ranks.clamp_min(0)).masked_fill(places >= length, PADDING)

    def _next_candidates(
        self, slates: Tensor, observation: Tensor, starts: Tensor, candidates: Candidates
    ) -> Tensor:
        """Return the first K free candidates of each queue, padded with `PADDING`."""
        scores = -self._places(self._ranks[None, :-1], starts).double()
        items = top_unseen(scores, observation, slates.shape[1], candidates, excluded=slates)
        is_used = within(items, slates) | within(items, seen_items(observation))
        return items.where(candidates.allows(observation[:, USER], items) & ~is_used, PADDING)

    def _places(self, ranks: Tensor, starts: Tensor) -> Tensor:
        """Return where the items of these ranks are in the queues that have (B, 1) `starts`."""
        return torch.where(ranks >= starts, ranks - starts, self._n_items - 1 - ranks)


def _by_rate(catalogue: Catalogue) -> tuple[Tensor, Tensor]:
    """Return the (N,) items, best first, and their ranks. A last rank, for `PADDING`, is -1."""
    rates = catalogue.item_rates[:, catalogue.behaviours.primary_index]
    items = rates.argsort(descending=True, stable=True)
    return items, torch.cat([items.argsort(), items.new_full((1,), -1)])
