"""The platform's ranker, whose scores the retention task's weights fuse."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.simulator.logistic import logistic_regression

_WINDOW = 50
_PRIOR_ROWS = 3
"""A user's means are shrunk as if they had this many more rows, all neutral."""
_FITTING_ROWS = 100_000


@dataclass(frozen=True)
class PlatformRanker:
    """A logistic regression for each behaviour, far simpler than the response model.

    A score is the item's own, plus a multiple of the match between the item's content and the
    user's taste. Taste is the mean content of their last items, weighted by surprise: the primary
    behaviour less the item's rate of it.
    """

    item_scores: Tensor
    """(N, F)"""
    match_weights: Tensor
    """(F,)"""
    content: Tensor
    """(N, D)"""
    primary_rates: Tensor
    """(N,)"""

    @classmethod
    def fit(cls, train: Dataset, content: Tensor, rates: Tensor, without_row: Tensor) -> Self:
        """From the items' (N, F) `rates`. `without_row` is (R, F): each row's item's, less it."""
        rows, primary = train.rows, train.behaviours.primary_index
        chosen = torch.randperm(len(rows), generator=generator(0, "ranker"))[:_FITTING_ROWS]
        past_lengths, ages = train.past_lengths()[chosen, None], torch.arange(_WINDOW)
        known = ages < past_lengths
        past = ((chosen - rows.positions[chosen])[:, None] + past_lengths - 1 - ages) * known
        weights = known / (known.sum(1, keepdim=True) + _PRIOR_ROWS)
        surprises = rows.feedback.float() - rates[rows.items]
        taste = _sum(content, rows.items[past], weights * surprises[past, primary])
        shown = content[rows.items[chosen]]
        match, keenness = (taste * shown).sum(1), _sum(surprises, past, weights)

        item_scores, match_weights = rates.logit(), torch.zeros(rates.shape[1])
        for f, labels in enumerate(rows.feedback[chosen].T):
            if labels.min() == labels.max():
                continue
            # The user's keenness moves no ranking. It is here to keep it out of the other slopes.
            odds = without_row[chosen, f].logit()
            table = torch.column_stack([keenness[:, f], match, odds - odds.mean(), shown])
            fitted = logistic_regression(table.double(), labels, solver="newton-cholesky")
            slopes = torch.tensor(fitted.coef_[0]).float()
            item_scores[:, f] = slopes[2] * item_scores[:, f] + content @ slopes[3:]
            match_weights[f] = slopes[1]
        return cls(item_scores, match_weights, content, rates[:, primary].contiguous())

    def scores(self, history: Tensor, primary: Tensor, items: Tensor) -> Tensor:
        """(B, F, P) for (B, P) items, given (B, H) items, -1 for none, and their primary labels."""
        match = (self.taste(history, primary) @ self.content.T).gather(1, items)[:, None]
        return (match * self.match_weights[:, None]).add_(embedding(items, self.item_scores).mT)

    def taste(self, history: Tensor, primary: Tensor) -> Tensor:
        """(B, D)"""
        known, history = history >= 0, history.clamp_min(0)
        surprise = (primary - self.primary_rates.take(history.long())) * known
        return _sum(self.content, history, surprise) / (known.sum(1, keepdim=True) + _PRIOR_ROWS)


def _sum(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
