"""A softmax over the catalogue, without the items that a user may not be shown."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.problem import Problem
from kuaisim.envs.observation import ITEMS, USER

_SCORES_AT_ONCE = 2**24
EXCLUDED = -1e4
"""The logit of an item that cannot be drawn. It is finite, in case too few others are left."""


def user_groups(users: int, problem: Problem) -> list[slice]:
    """Split the users into groups whose scores of the whole catalogue fit in memory."""
    size = max(1, _SCORES_AT_ONCE // problem.catalogue.n_items)
    return [slice(first, first + size) for first in range(0, users, size)]


def log_normaliser(
    queries: Tensor, items: Tensor, observation: Tensor, chosen: Tensor, problem: Problem
) -> Tensor:
    """Return the (B,) logsumexp of the scores of the unseen candidates outside (B, k) `chosen`."""
    seen = observation[:, ITEMS].long()
    excluded = torch.cat([seen.where(seen >= 0, chosen[:, :1]), chosen], 1)
    total: Tensor = _LogSumExp.apply(queries, items, excluded, _allowed(observation, problem))  # type: ignore[no-untyped-call]
    return total


def draw(
    scores: Tensor, observation: Tensor, chosen: Tensor, noise: Tensor, problem: Problem
) -> Tensor:
    """Turn (B,) uniform numbers into (B, 1) unseen candidates that are not among `chosen`."""
    n_items, seen = scores.shape[1], observation[:, ITEMS].long()
    logits = torch.nn.functional.pad(scores, (0, 1))  # The last column is for the padding.
    logits = logits.scatter_(1, torch.cat([seen % (n_items + 1), chosen], 1), EXCLUDED)[:, :-1]
    if (allowed := _allowed(observation, problem)) is not None:
        logits.masked_fill_(~allowed, EXCLUDED)
    totals = logits.softmax(1).cumsum_(1)
    return torch.searchsorted(totals, noise[:, None] * totals[:, -1:]).clamp_max_(n_items - 1)


def _allowed(observation: Tensor, problem: Problem) -> Tensor | None:
    if problem.candidates is None:
        return None
    return problem.candidates.to(observation.device).mask(observation[:, USER])


class _LogSumExp(torch.autograd.Function):
    """Computes logsumexp of `queries @ items.T` without the excluded items, in one (B, N) tensor.

    An item that is false in the optional (B, N) `allowed` is excluded too.
    Autograd would make six, and they would be most of an update's cost.
    """

    @staticmethod
    def forward(
        context: Any, queries: Tensor, items: Tensor, excluded: Tensor, allowed: Tensor | None
    ) -> Tensor:
        weights = (queries @ items.T).scatter_(1, excluded, EXCLUDED)
        if allowed is not None:
            weights.masked_fill_(~allowed, EXCLUDED)
        highest = weights.amax(1, keepdim=True)
        totals = weights.sub_(highest).clamp_min_(-60).exp_().sum(1, keepdim=True)
        context.save_for_backward(queries, items, weights, totals)
        return (highest + totals.log())[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, items, weights, totals = context.saved_tensors
        scale = gradient[:, None] / totals
        return weights @ items * scale, weights.T @ (queries * scale), None, None
