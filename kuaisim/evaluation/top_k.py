"""Recall and NDCG on a simulator's test rows, as recommender libraries measure them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.statistics import Estimate, mean_interval
from kuaisim.data.history import Histories
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.item_lists import ItemLists
from kuaisim.simulator.observation import WIDTH
from kuaisim.simulator.simulator import Simulator

_MOST_SKIPPED = 500
"""A slate of new items skips this many of a user's latest rows."""


@dataclass(frozen=True)
class Difference:
    a: Estimate
    b: Estimate
    lift: Estimate
    """B minus A, paired by user."""

    @classmethod
    def of(cls, a: Tensor, b: Tensor) -> Self:
        return cls(*(mean_interval(values.numpy()) for values in (a, b, b - a)))


@dataclass(frozen=True)
class TopK:
    """Each policy's first slate of new items, against what its user did in the test rows.

    An item is relevant if a test row has it with the primary behaviour, and no earlier row has it.
    """

    k: int
    users: int
    recall: Difference
    ndcg: Difference
    logged: Difference
    """The share of a slate's items that its user met in the test rows, with any response."""
    precision: Difference
    """The share that are relevant."""


def new_slates(
    policy: Policy, simulator: Simulator, task: str, settings: dict[str, Any], users: Tensor
) -> Tensor:
    """Return the (B, K) first slates of these users, from the items that they have no row of."""
    settings = settings | {"scenario": None, "rho": 0, "candidates": None, "repeats": "ignored"}
    env = evaluation_env(policy, simulator, task, "evaluation", users, **settings).env
    situation, past = Situation.in_env(env, env.reset()), simulator.histories
    lengths = past.lengths[users, None]
    positions = lengths - torch.arange(min(_MOST_SKIPPED, int(lengths.max())), 0, -1)
    seen = ItemLists(past.users, past.items, past.n_users).at(users, positions)
    batch = torch.cat([situation.batch[:, :WIDTH], seen.int()], 1)
    return policy.slates(replace(situation, batch=batch))


def found_in(rows: Histories, values: Tensor, users: Tensor, slates: Tensor) -> Tensor:
    """Return the (R,) values of distinct rows at the (B, K) items of (B,) users, or else zero."""
    known = pd.Series(values.double().numpy(), (rows.users.long() * 2**32 + rows.items).numpy())
    keys = users.long()[:, None] * 2**32 + slates
    found = known.reindex(keys.flatten().numpy(), fill_value=0)
    return torch.tensor(found.to_numpy()).view(slates.shape)


def top_k(rows: Histories, labels: Tensor, users: Tensor, slates: list[Tensor]) -> TopK:
    """Score two policies' slates. Each of the users has a row whose (R,) label is true."""
    k = slates[0].shape[1]
    relevant = rows.users[labels].bincount(minlength=rows.n_users)[users]
    discounts = 1 / torch.arange(2, k + 2).double().log2()
    ideal = discounts.cumsum(0)[relevant.clamp_max(k) - 1]
    hits = [found_in(rows, labels, users, own) for own in slates]
    met = [found_in(rows, torch.ones(len(rows)), users, own) for own in slates]
    return TopK(
        k=k,
        users=len(users),
        recall=Difference.of(*(own.sum(1) / relevant for own in hits)),
        ndcg=Difference.of(*(own @ discounts / ideal for own in hits)),
        logged=Difference.of(*(own.mean(1) for own in met)),
        precision=Difference.of(*(own.mean(1) for own in hits)),
    )
