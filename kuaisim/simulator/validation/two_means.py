"""The two-means baseline. A model has learned personal taste only if it does better than this."""

import torch
from torch import Tensor

from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.solvers import logistic_regression

_USER_PRIOR_ROWS = 10


def two_means(
    rows: Histories, past_lengths: Tensor, valid: Tensor, test: Tensor, catalogue: Catalogue
) -> Tensor:
    """Predict the `test` rows by logistic regression on the item's and the user's mean so far.

    It is fitted on the validation rows, because a training row's label is part of its item's mean.
    """
    first, columns = rows.starts[rows.users], []
    for behaviour, labels in enumerate(rows.feedback.T):
        before = torch.cat([torch.zeros(1, dtype=torch.int64), labels.cumsum(0)])
        positives = before[first + past_lengths] - before[first]
        prior = _USER_PRIOR_ROWS * catalogue.base_rates[behaviour]
        user_mean = (positives + prior) / (past_lengths + _USER_PRIOR_ROWS)
        means = torch.stack([catalogue.item_rates[rows.items, behaviour], user_mean], 1).logit()
        if labels[valid].unique().numel() < 2:
            columns.append(means[test].mean(1).sigmoid())
            continue
        fitted = logistic_regression(means[valid], labels[valid])
        columns.append(torch.tensor(fitted.predict_proba(means[test].numpy())[:, 1]).float())
    return torch.stack(columns, 1)
