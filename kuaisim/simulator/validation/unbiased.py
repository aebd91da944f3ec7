"""Testing a simulator on rows whose items no recommender chose."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.correction import CorrectedResponses, Correction, Responses
from kuaisim.simulator.correction_fitting import split_randomised
from kuaisim.simulator.exposure import ExposureModel
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.response import select
from kuaisim.simulator.stored_log import StoredLog
from kuaisim.simulator.validation.fidelity import draws_per_row, response_metrics
from kuaisim.simulator.validation.two_means import two_means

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
