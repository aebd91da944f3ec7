"""How well a fitted model agrees with the log."""

from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.data.split import Split
from kuaisim.simulator.baseline import two_means
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.fitted import FittedModel
from kuaisim.simulator.response import KAPPA, ResponseModel, State, select
from kuaisim.simulator.training import predict, predict_rows

_DRIFT_USERS, _DRIFT_REQUESTS, _DRIFT_SLATE, _DRIFT_PROBES = 2048, 30, 6, 200


def on_test_rows(
    model: FittedModel,
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    generator: torch.Generator,
) -> dict[str, dict[str, float | None]]:
    """Each measure by behaviour, or None where the rows cannot define it."""
    logged = dataset.rows.feedback[split.test].float()
    scores = predict(model, dataset)[split.test]
    marginals = _marginals(model, scores)
    drawn = model.chain.draw(scores, torch.rand(scores.shape, generator=generator))
    primary = dataset.behaviours.primary_index
    measures = {
        "auc": _aucs(logged, marginals),
        "two_means_auc": _aucs(logged, two_means(dataset, split, catalogue)),
        "logged_rate": logged.mean(0),
        "simulated_rate": marginals.mean(0),
        "logged_primary_given": logged[:, primary] @ logged / logged.sum(0),
        "simulated_primary_given": drawn[:, primary] @ drawn / drawn.sum(0),
    }
    return _by_behaviour(measures, dataset)


def on_unbiased_rows(model: FittedModel, dataset: Dataset) -> dict[str, Any] | None:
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
        past_lengths = so_far - (log.lengths.cumsum(0) - log.lengths)[extra.users]

    # After all of their users' logged rows, where none of those can see them.
    order = users.argsort(stable=True)
    items, feedback = torch.cat([log.items, extra.items]), torch.cat([log.feedback, extra.feedback])
    joined = Histories(log.n_users, users[order], items[order], feedback[order])
    seen = torch.cat([torch.zeros_like(log.users), past_lengths])[order]
    marginals = _marginals(model, predict_rows(model, joined, seen)[~is_logged[order]])
    logged = extra.feedback.float()
    measures = {
        "auc": _aucs(logged, marginals),
        "logged_rate": logged.mean(0),
        "simulated_rate": marginals.mean(0),
    }
    return {"rows": len(extra), **_by_behaviour(measures, dataset)}


def drift(model: ResponseModel, dataset: Dataset, generator: torch.Generator) -> dict[str, Any]:
    """Whether users stay themselves while they are shown items drawn from the log.

    A user's propensity is their mean probability of the primary behaviour over fixed probe items.
    """
    users = torch.randperm(dataset.rows.n_users, generator=generator)[:_DRIFT_USERS]
    primary = dataset.behaviours.primary_index

    def logged_items(*shape: int) -> Tensor:
        return dataset.rows.items[torch.randint(len(dataset.rows), shape, generator=generator)]

    def noise(*shape: int) -> Tensor:
        return torch.rand(len(users), *shape, generator=generator)

    probes = logged_items(_DRIFT_PROBES).expand(len(users), -1)

    def propensities(state: State) -> Tensor:
        return model.probabilities(state, probes, primary + 1)[..., primary].mean(1)

    state = select(model.start(dataset.rows), users)
    before = propensities(state)
    for _ in range(_DRIFT_REQUESTS):
        slates = logged_items(len(users), _DRIFT_SLATE)
        feedback = model.draw(state, slates, noise(_DRIFT_SLATE, len(dataset.behaviours)))
        state = model.advance(state, slates, feedback, KAPPA, noise)
    after = propensities(state)
    return {
        "items": _DRIFT_REQUESTS * _DRIFT_SLATE,
        "propensity_before": float(before.mean()),
        "propensity_after": float(after.mean()),
        "correlation": _number(
            torch.cosine_similarity(before - before.mean(), after - after.mean(), 0)
        ),
    }


def _marginals(model: FittedModel, scores: Tensor) -> Tensor:
    return torch.cat([model.chain.marginals(part) for part in scores.split(16_384)])


def _by_behaviour(measures: dict[str, Tensor], dataset: Dataset) -> dict[str, Any]:
    return {
        measure: dict(zip(dataset.behaviours.names, map(_number, values), strict=True))
        for measure, values in measures.items()
    }


def _aucs(labels: Tensor, predictions: Tensor) -> Tensor:
    return torch.tensor(
        [
            roc_auc_score(truth, predicted) if truth.min() < truth.max() else torch.nan
            for truth, predicted in zip(labels.T, predictions.T, strict=True)
        ]
    )


def _number(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None
