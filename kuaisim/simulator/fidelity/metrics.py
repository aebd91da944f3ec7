"""Metrics of (R,) predicted probabilities of one behaviour, and the two-means baseline.

An undefined metric is None.
"""

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.report import Accuracy, CalibrationBin
from kuaisim.simulator.solvers import logistic_regression

_BINS, _POSITIVES_PER_BIN = 10, 10


def accuracy(labels: Tensor, predictions: Tensor, for_ranking: Tensor, groups: Tensor) -> Accuracy:
    """Score `predictions`. The per-user AUC uses those `for_ranking`, within each of `groups`."""
    bins = calibration(labels, predictions)
    gaps = (abs(part.predicted - part.logged) * part.rows for part in bins)
    return Accuracy(
        auc=auc(labels, predictions),
        log_loss=binary_cross_entropy(predictions.clamp(1e-7, 1 - 1e-7), labels).item(),
        calibration=bins,
        calibration_error=sum(gaps) / len(labels),
        user_auc=user_auc(labels, for_ranking, groups),
    )


def auc(labels: Tensor, predictions: Tensor) -> float | None:
    from sklearn.metrics import roc_auc_score  # A training worker never needs it.

    return float(roc_auc_score(labels, predictions)) if labels.min() < labels.max() else None


def user_auc(labels: Tensor, predictions: Tensor, users: Tensor) -> float | None:
    """Return the mean AUC of the users who have rows both with and without the behaviour."""
    return finite_or_none(group_aucs(labels, predictions, users).mean())


def group_aucs(labels: Tensor, predictions: Tensor, groups: Tensor) -> Tensor:
    """Return the AUC of each group that has both labels, in the order of the groups' numbers."""
    ranks = pd.Series(predictions.numpy()).groupby(groups.numpy()).rank().to_numpy(float)
    positives = groups.bincount(labels.double())
    pairs = positives * (groups.bincount() - positives)
    won = groups.bincount(torch.tensor(ranks) * labels) - positives * (positives + 1) / 2
    return (won / pairs)[pairs > 0]


def precisions(lists: Tensor, users: Tensor, chosen: Histories) -> Tensor:
    """Return the share of each user's (B, K) listed items that are among their `chosen` rows."""
    keys = lists * chosen.n_users + users[:, None]
    return torch.isin(keys, chosen.items * chosen.n_users + chosen.users).double().mean(1)


def calibration(labels: Tensor, predictions: Tensor) -> list[CalibrationBin]:
    """Group the rows by prediction into up to 10 equal bins. A rare behaviour gets fewer bins."""
    count = min(_BINS, max(1, int(labels.sum()) // _POSITIVES_PER_BIN))
    # The edges are values, so that equal predictions share a bin whatever the order of the rows.
    edges = predictions.sort().values[torch.arange(1, count) * len(labels) // count]
    bins = torch.bucketize(predictions.contiguous(), edges, right=True)
    sums = (bins.bincount(values.double()).tolist() for values in (predictions, labels))
    return [
        CalibrationBin(rows, predicted / rows, logged / rows)
        for rows, predicted, logged in zip(bins.bincount().tolist(), *sums, strict=True)
        if rows
    ]


def finite_or_none(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None


_USER_PRIOR_ROWS = 10


def two_means(
    rows: Histories, past_lengths: Tensor, valid: Tensor, test: Tensor, catalogue: Catalogue
) -> Tensor:
    """Predict the `test` rows by logistic regression on the item's and the user's mean so far.

    It is fitted on the validation rows, because a training row's label is part of its item's mean.
    """
    first = rows.starts[rows.users]
    columns = []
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
