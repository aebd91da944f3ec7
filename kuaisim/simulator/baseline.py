"""The two-means baseline. Only what a model gains over it can be personal taste."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from kuaisim.data.dataset import Dataset
from kuaisim.data.split import Split
from kuaisim.simulator.catalogue import Catalogue

_USER_PRIOR_ROWS = 10


def two_means(dataset: Dataset, split: Split, catalogue: Catalogue) -> Tensor:
    """(test rows, F) a logistic regression on the item's mean and the user's running mean.

    It is fitted on the validation rows, since on the training rows an item's mean holds the label.
    """
    rows, past_lengths = dataset.rows, dataset.past_lengths()
    first = torch.arange(len(rows)) - rows.positions
    columns = []
    for behaviour, labels in enumerate(rows.feedback.T):
        before = labels.cumsum(0) - labels.long()
        positives = before[first + past_lengths] - before[first]
        prior = _USER_PRIOR_ROWS * catalogue.base_rates[behaviour]
        user_mean = (positives + prior) / (past_lengths + _USER_PRIOR_ROWS)
        means = torch.stack([catalogue.item_rates[rows.items, behaviour], user_mean], 1).logit()
        if labels[split.valid].unique().numel() < 2:
            columns.append(means[split.test].mean(1).sigmoid())
            continue
        fitted = LogisticRegression().fit(means[split.valid].numpy(), labels[split.valid].numpy())
        columns.append(torch.tensor(fitted.predict_proba(means[split.test].numpy())[:, 1]).float())
    return torch.stack(columns, 1)
