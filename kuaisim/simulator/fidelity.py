"""How well a fitted model agrees with the log."""

from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from kuaisim.data.dataset import Dataset
from kuaisim.data.split import Split
from kuaisim.simulator.baseline import two_means
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.fitted import FittedModel
from kuaisim.simulator.response import KAPPA, ResponseModel, State, select
from kuaisim.simulator.training import predict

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
    marginals = torch.cat([model.chain.marginals(part) for part in scores.split(16_384)])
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
    return {
        measure: dict(zip(dataset.behaviours.names, map(_number, values), strict=True))
        for measure, values in measures.items()
    }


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


def _aucs(labels: Tensor, predictions: Tensor) -> Tensor:
    return torch.tensor(
        [
            roc_auc_score(truth, predicted) if truth.min() < truth.max() else torch.nan
            for truth, predicted in zip(labels.T, predictions.T, strict=True)
        ]
    )


def _number(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None
