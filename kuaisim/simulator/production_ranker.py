"""The production ranker, whose scores an action's fusion weights combine in the retention task."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.simulator.solvers import logistic_regression

_WINDOW = 50
_PRIOR_ROWS = 3
"""A user's means are shrunk as if the user had this many more rows with a residual of zero."""
_FITTING_ROWS = 100_000


@dataclass(frozen=True)
class ProductionRanker:
    """A logistic regression for each behaviour, far simpler than the response model.

    A score is the item's score, plus a multiple of the dot product of the item's content and the
    user's taste. Taste is the mean content of the user's last items, weighted by their residuals:
    the primary behaviour minus the item's rate of it.
    """

    item_scores: Tensor  # (N, F)
    match_weights: Tensor  # (F,)
    content: Tensor  # (N, D)
    primary_rates: Tensor  # (N,)

    @classmethod
    def fit(cls, train: Dataset, content: Tensor, rates: Tensor, leave_one_out: Tensor) -> Self:
        """Fit from the items' (N, F) `rates` and the rows' (R, F) leave-one-out item rates."""
        rows, primary = train.rows, train.behaviours.primary_index
        chosen = torch.randperm(len(rows), generator=generator(0, "ranker"))[:_FITTING_ROWS]
        past_lengths = train.past_lengths()[chosen, None]
        ages = torch.arange(_WINDOW)
        known = ages < past_lengths
        past = ((chosen - rows.positions[chosen])[:, None] + past_lengths - 1 - ages) * known
        weights = known / (known.sum(1, keepdim=True) + _PRIOR_ROWS)
        residuals = rows.feedback.float() - rates[rows.items]
        taste = _weighted_sum(content, rows.items[past], weights * residuals[past, primary])
        shown = content[rows.items[chosen]]
        match = (taste * shown).sum(1)
        user_residuals = _weighted_sum(residuals, past, weights)

        item_scores = rates.logit()
        match_weights = torch.zeros(rates.shape[1])
        for f, labels in enumerate(rows.feedback[chosen].T):
            if labels.min() == labels.max():
                continue
            # The user's mean residual affects no ranking. It is a control for the other slopes.
            odds = leave_one_out[chosen, f].logit()
            table = torch.column_stack([user_residuals[:, f], match, odds - odds.mean(), shown])
            fitted = logistic_regression(table.double(), labels, solver="newton-cholesky")
            slopes = torch.tensor(fitted.coef_[0]).float()
            item_scores[:, f] = slopes[2] * item_scores[:, f] + content @ slopes[3:]
            match_weights[f] = slopes[1]
        return cls(item_scores, match_weights, content, rates[:, primary].contiguous())

    def scores(
        self, history: Tensor, primary: Tensor, items: Tensor, is_large: bool = False
    ) -> Tensor:
        """Score (B, P) items as (B, F, P), given (B, H) items (-1 pads) and primary labels.

        Unless the catalogue `is_large`, matching all of it is faster than looking up P items.
        """
        taste = self.taste(history, primary)
        if is_large:
            match = taste[:, None] @ embedding(items, self.content).mT
        else:
            match = (taste @ self.content.T).gather(1, items)[:, None]
        return (match * self.match_weights[:, None]).add_(embedding(items, self.item_scores).mT)

    def taste(self, history: Tensor, primary: Tensor) -> Tensor:
        """Return the users' (B, D) taste vectors."""
        known = history >= 0
        history = history.clamp_min(0)
        residuals = (primary - self.primary_rates.take(history.long())) * known
        total = _weighted_sum(self.content, history, residuals)
        return total / (known.sum(1, keepdim=True) + _PRIOR_ROWS)


def _weighted_sum(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
