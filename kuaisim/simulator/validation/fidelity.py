"""How well a fitted model agrees with rows that it was not fitted to."""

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
from kuaisim.simulator.validation.metrics import auc, measures, number, user_auc
from kuaisim.simulator.validation.two_means import two_means

_DRAWS, _DRAWS_A_ROW = 500_000, 20
"""Rows are drawn again, up to either limit, so that rare behaviours meet."""


def on_validation_rows(model: FittedModel, dataset: Dataset, split: Split) -> dict[str, Any]:
    """What models and their settings are chosen by: the `loss` a row, and each `auc`."""
    known, valid = dataset.select(~split.test), split.valid[~split.test]
    logged, scores = known.rows.feedback[valid].float(), predict(model, known)[valid]
    aucs = map(auc, logged.T, _marginals(model, scores).T)
    return {
        "loss": model.link.mean_loss(scores, logged),
        "auc": dict(zip(dataset.behaviours.names, aucs, strict=True)),
    }


def on_test_rows(
    model: FittedModel, dataset: Dataset, split: Split, catalogue: Catalogue, seed: int
) -> dict[str, Any]:
    past_lengths = dataset.past_lengths()
    return _judge(model, dataset.rows, past_lengths, split.valid, split.test, catalogue, seed)


def on_unbiased_rows(
    model: FittedModel, dataset: Dataset, split: Split, catalogue: Catalogue, seed: int
) -> dict[str, Any] | None:
    """Each is predicted from its user's earlier rows of the log, or without a time, from all."""
    if dataset.unbiased is None or not len(dataset.unbiased.rows):
        return None
    log, extra = dataset.rows, dataset.unbiased.rows
    users = torch.cat([log.users, extra.users])
    is_logged, past_lengths = torch.arange(len(users)) < len(log), log.lengths[extra.users]
    if dataset.timed and dataset.unbiased.timed:
        # By user and time. A logged row of the same time comes after, so it is not counted.
        times = torch.cat([dataset.times, dataset.unbiased.times])
        order = torch.from_numpy(np.lexsort([is_logged, times, users]))
        so_far = is_logged[order].cumsum(0)[order.argsort()][len(log) :]
        past_lengths = so_far - log.starts[extra.users]

    # After all of their users' logged rows, where none of those can see them.
    order = users.argsort(stable=True)
    items, feedback = torch.cat([log.items, extra.items]), torch.cat([log.feedback, extra.feedback])
    joined = Histories(log.n_users, users[order], items[order], feedback[order])
    seen = torch.cat([dataset.past_lengths(), past_lengths])[order]
    valid = torch.cat([split.valid, torch.zeros(len(extra), dtype=torch.bool)])[order]
    report = _judge(model, joined, seen, valid, ~is_logged[order], catalogue, seed)
    return {"rows": len(extra), **report}


def session_lengths(dataset: Dataset) -> dict[str, list[int]] | None:
    """How many `sessions` have each number of `rows`."""
    if not dataset.timed:
        return None
    keys = dataset.session_keys.unique(return_inverse=True)[1]
    lengths = (keys * dataset.rows.n_users + dataset.rows.users).unique(return_counts=True)[1]
    rows, sessions = lengths.unique(return_counts=True)
    return {"rows": rows.tolist(), "sessions": sessions.tolist()}


def _judge(
    model: FittedModel,
    rows: Histories,
    past_lengths: Tensor,
    valid: Tensor,
    judged: Tensor,
    catalogue: Catalogue,
    seed: int,
) -> dict[str, Any]:
    """Each measure by behaviour. A baseline's has its name in front, as in `two_means_auc`."""
    names, logged = catalogue.behaviours.names, rows.feedback[judged].float()
    users = rows.users[judged]

    def predicted(seen: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        scores = predict_rows(model, rows, seen)[judged]
        return scores, {
            "": _marginals(model, scores),
            "two_means_": two_means(rows, seen, valid, judged, catalogue),
            "item_mean_": catalogue.item_rates[rows.items[judged]],
        }

    scores, predictions = predicted(past_lengths)
    # One user's rows are compared as of their first judged one. Otherwise a click would raise the
    # predictions of the rows after it, and so rank itself below them.
    firsts = rows.lengths.scatter_reduce(0, users, past_lengths[judged], "amin")
    _, at_once = predicted(firsts[rows.users].where(judged, past_lengths))
    scores = scores.repeat(min(max(1, _DRAWS // len(scores)), _DRAWS_A_ROW), 1)
    drawn = model.link.draw(scores, torch.rand(scores.shape, generator=generator(seed, "draws")))
    report: dict[str, dict[str, Any]] = defaultdict(dict)
    for place, name in enumerate(names):
        labels = logged[:, place]
        report["positives"][name] = int(labels.sum())
        report["logged_rate"][name] = labels.mean().item()
        report["simulated_rate"][name] = predictions[""][:, place].mean().item()
        for prefix, probabilities in predictions.items():
            found = measures(labels, probabilities[:, place])
            found["user_auc"] = user_auc(labels, at_once[prefix][:, place], users)
            for measure, value in found.items():
                report[prefix + measure][name] = value
        for key, feedback in (("logged_given", logged), ("simulated_given", drawn)):
            shares = feedback[feedback[:, place] > 0].mean(0)
            report[key][name] = dict(zip(names, map(number, shares), strict=True))
    return dict(report)


def _marginals(model: FittedModel, scores: Tensor) -> Tensor:
    return torch.cat([model.link.marginals(part) for part in scores.split(16_384)])
