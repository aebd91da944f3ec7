"""Measuring how well a fitted model predicts held-out rows, logged or randomised."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.amounts import AmountModel, amount_report
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.correction import CorrectedResponses, Correction, Responses
from kuaisim.simulator.correction_fitting import split_randomised
from kuaisim.simulator.exposure import ExposureModel
from kuaisim.simulator.fidelity.metrics import (
    auc,
    behaviour_metrics,
    finite_or_none,
    two_means,
    user_auc,
)
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.training import predict, predict_rows
from kuaisim.simulator.response import select
from kuaisim.simulator.simulator import StoredLog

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


_CHUNK_ROWS = 8192


def on_unbiased_rows(
    model: FittedModel,
    log: StoredLog,
    catalogue: Catalogue,
    exposure: ExposureModel,
    correction: Correction | None,
    seed: int,
) -> dict[str, Any] | None:
    """Predict the rows that did not fit the correction, as an env does when an episode begins."""
    dataset = log.dataset
    if dataset.unbiased is None or not len(rows := dataset.unbiased.rows):
        return None
    if correction is not None:
        rows = split_randomised(dataset)[1] or rows
    state, factors = model.start(dataset.rows), exposure.factors(dataset.rows)
    rng, repeats = generator(seed, "draws"), draws_per_row(len(rows))
    corrected, uncorrected = torch.empty(2, *rows.feedback.shape)
    drawn = []

    def responses(share: float, context: Tensor) -> Responses:
        if correction is None:
            return Responses(model)
        scaled = correction.scaled(share)
        return CorrectedResponses(model, scaled, factors, exposure.popularity, context)

    for context, index in _by_context(rows):
        plain, served = responses(0, context), responses(1, context)
        for part in index.split(_CHUNK_ROWS):
            users, items = rows.users[part], rows.items[part, None]
            given = (select(state, users), users)
            uncorrected[part] = plain.probabilities(*given, items, model.behaviours)[:, 0]
            corrected[part] = served.probabilities(*given, items, model.behaviours)[:, 0]
            noise = torch.rand(len(part), repeats, model.behaviours, generator=rng)
            slates = items.repeat(1, repeats)
            feedback = served.draw(*given, slates, noise, slates >= 0)
            drawn.append(feedback[0].flatten(0, 1))
    predictions = {
        "": corrected,
        "uncorrected_": uncorrected,
        "two_means_": _two_means(log, rows, catalogue),
        "item_mean_": catalogue.item_rates[rows.items],
    }
    return {
        "rows": len(rows),
        "randomised": dataset.randomised,
        "uncorrected_rate": dict(
            zip(dataset.behaviours.names, uncorrected.mean(0).tolist(), strict=True)
        ),
        **response_metrics(rows, predictions, predictions, torch.cat(drawn), catalogue),
    }


def _by_context(rows: Histories) -> list[tuple[Tensor, Tensor]]:
    """List each context's (C,) codes with the indices of its rows."""
    if rows.contexts is None:
        return [(torch.zeros(0, dtype=torch.int64), torch.arange(len(rows)))]
    contexts, which, counts = rows.contexts.unique(dim=0, return_inverse=True, return_counts=True)
    return list(zip(contexts, which.argsort(stable=True).split(counts.tolist()), strict=True))


def _two_means(log: StoredLog, extra: Histories, catalogue: Catalogue) -> Tensor:
    """Put the extra rows after their user's logged rows, so that each sees all of those."""
    rows = log.dataset.rows
    order = torch.cat([rows.users, extra.users]).argsort(stable=True)

    def joined(logged: Tensor, others: Tensor) -> Tensor:
        return torch.cat([logged, others])[order]

    columns = (
        joined(getattr(rows, it), getattr(extra, it)) for it in ("users", "items", "feedback")
    )
    seen = joined(log.dataset.past_lengths(), rows.lengths[extra.users])
    valid = joined(log.split.valid, torch.zeros(len(extra), dtype=torch.bool))
    return two_means(Histories(rows.n_users, *columns), seen, valid, order >= len(rows), catalogue)
