"""Measuring how well a fitted model predicts held-out rows."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.data.split import Split
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.training import predict, predict_rows
from kuaisim.simulator.validation.metrics import auc, behaviour_metrics, finite_or_none, user_auc
from kuaisim.simulator.validation.two_means import two_means

_DRAWS, _DRAWS_PER_ROW = 500_000, 20
"""Feedback is drawn repeatedly, up to either limit, so that rare behaviours occur together."""


def on_validation_rows(model: FittedModel, dataset: Dataset, split: Split) -> dict[str, Any]:
    """Return the metrics for model selection: the `loss` per row, and each behaviour's `auc`."""
    known, valid = dataset.select(~split.test), split.valid[~split.test]
    logged, scores = known.rows.feedback[valid].float(), predict(model, known)[valid]
    aucs = map(auc, logged.T, _marginals(model, scores).T)
    return {
        "loss": model.link.loss_per_row(scores, logged),
        "auc": dict(zip(dataset.behaviours.names, aucs, strict=True)),
    }


def on_test_rows(
    model: FittedModel, dataset: Dataset, split: Split, catalogue: Catalogue, seed: int
) -> dict[str, Any]:
    past_lengths = dataset.past_lengths()
    return _evaluate(model, dataset.rows, past_lengths, split.valid, split.test, catalogue, seed)


def on_unbiased_rows(
    model: FittedModel, dataset: Dataset, split: Split, catalogue: Catalogue, seed: int
) -> dict[str, Any] | None:
    """Evaluate each unbiased row given its user's earlier logged rows, or all if it has no time."""
    if dataset.unbiased is None or not len(dataset.unbiased.rows):
        return None
    log, extra = dataset.rows, dataset.unbiased.rows
    users = torch.cat([log.users, extra.users])
    is_logged, past_lengths = torch.arange(len(users)) < len(log), log.lengths[extra.users]
    if dataset.timed and dataset.unbiased.timed:
        # Sort by user and time. A logged row with the same time sorts later, so it is not counted.
        times = torch.cat([dataset.times, dataset.unbiased.times])
        order = torch.from_numpy(np.lexsort([is_logged, times, users]))
        so_far = is_logged[order].cumsum(0)[order.argsort()][len(log) :]
        past_lengths = so_far - log.starts[extra.users]

    # Put the unbiased rows after their user's logged rows, so that no logged row sees them.
    order = users.argsort(stable=True)
    items, feedback = torch.cat([log.items, extra.items]), torch.cat([log.feedback, extra.feedback])
    joined = Histories(log.n_users, users[order], items[order], feedback[order])
    seen = torch.cat([dataset.past_lengths(), past_lengths])[order]
    valid = torch.cat([split.valid, torch.zeros(len(extra), dtype=torch.bool)])[order]
    report = _evaluate(model, joined, seen, valid, ~is_logged[order], catalogue, seed)
    return {"rows": len(extra), **report}


def session_lengths(dataset: Dataset) -> dict[str, list[int]] | None:
    if not dataset.timed:
        return None
    keys = dataset.session_keys.unique(return_inverse=True)[1]
    lengths = (keys * dataset.rows.n_users + dataset.rows.users).unique(return_counts=True)[1]
    rows, sessions = lengths.unique(return_counts=True)
    return {"rows": rows.tolist(), "sessions": sessions.tolist()}


def _evaluate(
    model: FittedModel,
    rows: Histories,
    past_lengths: Tensor,
    valid: Tensor,
    test: Tensor,
    catalogue: Catalogue,
    seed: int,
) -> dict[str, Any]:
    """Return each metric by behaviour. A baseline's has a prefix, as in `two_means_auc`."""
    names, logged = catalogue.behaviours.names, rows.feedback[test].float()
    users = rows.users[test]

    def predicted(seen: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        scores = predict_rows(model, rows, seen)[test]
        return scores, {
            "": _marginals(model, scores),
            "two_means_": two_means(rows, seen, valid, test, catalogue),
            "item_mean_": catalogue.item_rates[rows.items[test]],
        }

    scores, predictions = predicted(past_lengths)
    # For the per-user AUC, all of a user's test rows are predicted from the history before the
    # first. Otherwise a click would raise the predictions of later rows, and so rank below them.
    firsts = rows.lengths.scatter_reduce(0, users, past_lengths[test], "amin")
    _, from_first = predicted(firsts[rows.users].where(test, past_lengths))
    scores = scores.repeat(min(max(1, _DRAWS // len(scores)), _DRAWS_PER_ROW), 1)
    drawn = model.link.draw(scores, torch.rand(scores.shape, generator=generator(seed, "draws")))
    report: dict[str, dict[str, Any]] = defaultdict(dict)
    for index, name in enumerate(names):
        labels = logged[:, index]
        report["positives"][name] = int(labels.sum())
        report["logged_rate"][name] = labels.mean().item()
        report["simulated_rate"][name] = predictions[""][:, index].mean().item()
        for prefix, probabilities in predictions.items():
            found = behaviour_metrics(labels, probabilities[:, index])
            found["user_auc"] = user_auc(labels, from_first[prefix][:, index], users)
            for metric, value in found.items():
                report[prefix + metric][name] = value
        for key, feedback in (("logged_given", logged), ("simulated_given", drawn)):
            shares = feedback[feedback[:, index] > 0].mean(0)
            report[key][name] = dict(zip(names, map(finite_or_none, shares), strict=True))
    return dict(report)


def _marginals(model: FittedModel, scores: Tensor) -> Tensor:
    return torch.cat([model.link.marginals(part) for part in scores.split(16_384)])
