"""Measuring how well a fitted model predicts held-out rows."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.data.split import Split
from kuaisim.simulator.amount_fitting import amount_report
from kuaisim.simulator.amounts import AmountModel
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
    model: FittedModel,
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    seed: int,
    amounts: AmountModel | None = None,
) -> dict[str, Any]:
    rows, past_lengths, test = dataset.rows, dataset.past_lengths(), split.test

    def predicted(seen: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        scores = predict_rows(model, rows, seen)[test]
        return scores, {
            "": _marginals(model, scores),
            "two_means_": two_means(rows, seen, split.valid, test, catalogue),
            "item_mean_": catalogue.item_rates[rows.items[test]],
        }

    scores, predictions = predicted(past_lengths)
    # For the per-user AUC, all of a user's test rows are predicted from the history before the
    # first. Otherwise a click would raise the predictions of later rows, and so rank below them.
    firsts = rows.lengths.scatter_reduce(0, rows.users[test], past_lengths[test], "amin")
    _, from_first = predicted(firsts[rows.users].where(test, past_lengths))
    scores = scores.repeat(draws_per_row(len(scores)), 1)
    drawn = model.link.draw(scores, torch.rand(scores.shape, generator=generator(seed, "draws")))
    report = response_metrics(
        tested := rows.select(test), predictions, from_first, drawn, catalogue
    )
    if amounts is not None:
        feedback = drawn.view(-1, *tested.feedback.shape).transpose(0, 1)
        report["amounts"] = amount_report(amounts, dataset.amounts, tested, feedback, seed)
    return report


def draws_per_row(rows: int) -> int:
    return min(max(1, _DRAWS // rows), _DRAWS_PER_ROW)


def session_lengths(dataset: Dataset) -> dict[str, list[int]] | None:
    if not dataset.timed or dataset.anonymous:
        return None
    keys = dataset.session_keys.unique(return_inverse=True)[1]
    lengths = (keys * dataset.rows.n_users + dataset.rows.users).unique(return_counts=True)[1]
    rows, sessions = lengths.unique(return_counts=True)
    return {"rows": rows.tolist(), "sessions": sessions.tolist()}


def response_metrics(
    rows: Histories,
    predictions: dict[str, Tensor],
    for_ranking: dict[str, Tensor],
    drawn: Tensor,
    catalogue: Catalogue,
) -> dict[str, Any]:
    """Return each metric by behaviour. A baseline's has its key as a prefix: `two_means_auc`.

    The per-user AUC uses the predictions `for_ranking`, and compares rows of the same context.
    """
    names, logged, groups = catalogue.behaviours.names, rows.feedback.float(), rows.groups()
    report: dict[str, dict[str, Any]] = defaultdict(dict)
    for index, name in enumerate(names):
        labels = logged[:, index]
        report["positives"][name] = int(labels.sum())
        report["logged_rate"][name] = labels.mean().item()
        report["simulated_rate"][name] = predictions[""][:, index].mean().item()
        for prefix, probabilities in predictions.items():
            found = behaviour_metrics(labels, probabilities[:, index])
            found["user_auc"] = user_auc(labels, for_ranking[prefix][:, index], groups)
            for metric, value in found.items():
                report[prefix + metric][name] = value
        for key, feedback in (("logged_given", logged), ("simulated_given", drawn)):
            shares = feedback[feedback[:, index] > 0].mean(0)
            report[key][name] = dict(zip(names, map(finite_or_none, shares), strict=True))
    return dict(report)


def _marginals(model: FittedModel, scores: Tensor) -> Tensor:
    return torch.cat([model.link.marginals(part) for part in scores.split(16_384)])
