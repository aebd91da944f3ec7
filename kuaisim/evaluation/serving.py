"""Ranking any number of items with a policy that was trained to give one slate."""

from collections.abc import Iterator
from typing import TYPE_CHECKING
from warnings import warn

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import ResultWarning
from kuaisim.envs.candidates import Candidates
from kuaisim.envs.fusion import CandidatePools
from kuaisim.envs.item_lists import repeated
from kuaisim.envs.observation import USER, first_observations
from kuaisim.evaluation.requests import ItemSets, ServingRequests

if TYPE_CHECKING:
    from kuaisim.evaluation.policy import Policy

_GROUP_PAIRS = 2**20
"""Users are served in groups of about this many user-item pairs."""


class _RowCandidates(Candidates):
    """The candidates of a few distinct users, one of whom may be unknown."""

    def __init__(self, users: Tensor, allowed: Tensor) -> None:
        super().__init__(allowed.flatten().nonzero()[:, 0], *allowed.shape)
        self._users, self._rows = users.long().sort()

    def _list_of(self, users: Tensor) -> Tensor:
        return self._rows[torch.searchsorted(self._users, users.long())]


@torch.no_grad()
def rank(policy: "Policy", requests: ServingRequests, k: int, may_repeat: bool) -> list[Tensor]:
    """Return each user's best `k` items, or all that they may get if those are fewer.

    Items of the history come after all the others, unless `may_repeat` is true.
    """
    n_items, histories = policy.catalogue.n_items, requests.histories
    observations = first_observations(histories)
    observations[:, USER] = requests.users  # Its -1 marks an unknown user there too.
    seen, found = ItemSets(histories.users, histories.items), {}
    for rows in _groups(policy, requests.users):
        allowed = torch.ones(len(rows), n_items, dtype=torch.bool)
        if requests.candidates:
            allowed &= requests.candidates.mask(rows, n_items)
        if requests.excluded:
            allowed &= ~requests.excluded.mask(rows, n_items)
        had = seen.mask(rows, n_items) & (not may_repeat)
        tiers = allowed & ~had, allowed & had
        ranker = _by_slates if policy.action_kind == "slate" else _by_scores
        counts = [tiers[0].sum(1).clamp_max(k)]
        counts.append(tiers[1].sum(1).minimum(k - counts[0]))
        lists = [
            ranker(policy, observations[rows], tier, count) if count.any() else rows[:, None][:, :0]
            for tier, count in zip(tiers, counts, strict=True)
        ]
        for place, row in enumerate(rows.tolist()):
            found[row] = torch.cat(
                [it[place, : n[place]] for it, n in zip(lists, counts, strict=True)]
            )
    return [found[row] for row in requests.order]


def _groups(policy: "Policy", users: Tensor) -> Iterator[Tensor]:
    """Candidates are kept by user index, so a slate policy takes one unknown user at a time."""
    turns = pd.Series(users.numpy()).groupby(users.numpy()).cumcount().to_numpy()
    turn_of = torch.tensor(turns) * (policy.action_kind == "slate")
    for turn in turn_of.unique():
        yield from (
            (turn_of == turn)
            .nonzero()[:, 0]
            .split(max(1, _GROUP_PAIRS // policy.catalogue.n_items))
        )


def _by_scores(policy: "Policy", observation: Tensor, allowed: Tensor, counts: Tensor) -> Tensor:
    catalogue, action = policy.catalogue, policy.act(observation)
    if policy.action_kind == "hyper":
        scores = action @ catalogue.item_vectors.T
    else:  # With no noise, a pool of the whole catalogue is in the catalogue's order.
        noise = torch.zeros(len(observation), 1 + catalogue.n_items)
        pools = CandidatePools(catalogue, catalogue.n_items).draw(observation, noise)
        scores = (action[:, None] @ pools["scores"])[:, 0]
    return scores.masked_fill(~allowed, -torch.inf).topk(int(counts.max())).indices


def _by_slates(policy: "Policy", observation: Tensor, allowed: Tensor, counts: Tensor) -> Tensor:
    """Ask for a slate, and then for more among the items that are left, until there are enough."""
    left, size = allowed.clone(), int(counts.max())
    ranked = torch.zeros(len(left), size + policy.slate_size, dtype=torch.int64)
    filled, acting = torch.zeros_like(counts), policy.restricted(None)
    while (waiting := filled < counts).any():
        slates = acting.act(observation).long()
        usable = left.gather(1, slates) & ~repeated(slates) & waiting[:, None]
        if acting.candidates is None:  # The plain slate is kept only if all of it may be shown.
            usable &= usable.all(1, keepdim=True)
        elif not usable.any():
            warn(_IGNORES_CANDIDATES, ResultWarning, stacklevel=5)
            scores = policy.catalogue.item_counts.masked_fill(~left, -1)
            slates = scores.topk(min(policy.slate_size, left.shape[1])).indices
            usable = left.gather(1, slates) & waiting[:, None]
        rows, slots = usable.nonzero().T
        ranked[rows, filled[rows] + usable.cumsum(1)[rows, slots] - 1] = slates[rows, slots]
        left[rows, slates[rows, slots]] = False
        if ((filled := filled + usable.sum(1)) < counts).any():
            acting = policy.restricted(_RowCandidates(observation[:, USER], left))
    return ranked


_IGNORES_CANDIDATES = (
    "The policy gave no further item that may be shown, so the list goes on with popular ones. "
    "Its algorithm must rank within `problem.candidates` to avoid that."
)
