"""Measuring a fitted model: on held-out rows, logged or randomised, and over a long rollout."""

from functools import partial

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.amounts import AmountModel, amount_report
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.correction import CorrectedResponses, Correction, Responses, split_randomised
from kuaisim.simulator.exposure import ExposureModel
from kuaisim.simulator.fidelity import ranking
from kuaisim.simulator.fidelity.metrics import (
    accuracy,
    finite_or_none,
    two_means,
)
from kuaisim.simulator.models.base import ScoredModel
from kuaisim.simulator.models.results import Predictions, ResponseFit, lengths_before_test
from kuaisim.simulator.report import (
    AmountReport,
    BehaviourReport,
    DriftReport,
    RankingReport,
    SessionLengths,
    UnbiasedReport,
)
from kuaisim.simulator.response import KAPPA, ResponseModel, State, select
from kuaisim.simulator.stored_log import StoredLog

_DRAWS, _DRAWS_PER_ROW = 500_000, 20
"""Feedback is drawn repeatedly, up to either limit, so that rare behaviours occur together."""
_CHUNK_ROWS = 8192


def on_test_rows(
    fit: ResponseFit, log: StoredLog, catalogue: Catalogue, amounts: AmountModel | None, seed: int
) -> tuple[dict[str, BehaviourReport], RankingReport, dict[str, AmountReport] | None]:
    """Return the reports of the behaviours, of the ranking, and of the amounts that are drawn."""
    dataset, test = log.dataset, log.split.test
    rows = dataset.rows

    def with_baselines(predicted: Predictions, seen: Tensor) -> dict[str, Tensor]:
        return {
            "simulator": predicted.marginals(),
            "two_means": two_means(rows, seen, log.split.valid, test, catalogue),
            "item_mean": catalogue.item_rates[rows.items[test]],
        }

    predictions = with_baselines(fit.test, dataset.past_lengths())
    from_first = with_baselines(fit.test_for_ranking, lengths_before_test(dataset, test))
    drawn = fit.test.draw(_draws_per_row(len(fit.test.scores)), generator(seed, "draws"))
    tested = rows.select(test)
    behaviours = _behaviour_reports(tested, predictions, from_first, drawn, catalogue)
    primary = from_first["simulator"][:, dataset.behaviours.primary_index]
    ranked = ranking.of_responses(dataset, log.split, primary)
    if amounts is None:
        return behaviours, ranked, None
    feedback = drawn.view(-1, *tested.feedback.shape).transpose(0, 1)
    return behaviours, ranked, amount_report(amounts, dataset.amounts, tested, feedback, seed)


def amounts_of_choices(
    amounts: AmountModel | None, log: StoredLog, seed: int
) -> dict[str, AmountReport] | None:
    """Check the amounts of a log of positives, on the test rows that are first choices."""
    dataset = log.dataset
    rows = dataset.rows.select(log.split.test & dataset.rows.first_showings())
    if amounts is None or not len(rows):
        return None
    feedback = rows.feedback[:, None].float().expand(-1, _draws_per_row(len(rows)), -1)
    return amount_report(amounts, dataset.amounts, rows, feedback, seed)


def known_item_share(dataset: Dataset, split: Split) -> float | None:
    """Return the share of the test days' primary responses that go to the training days' items."""
    rows = dataset.rows
    items = rows.items[split.test & rows.feedback[:, dataset.behaviours.primary_index]]
    if dataset.split != "days" or not len(items):
        return None
    return float(torch.isin(items, rows.items[split.train].unique()).float().mean())


def session_lengths(dataset: Dataset) -> SessionLengths | None:
    if not dataset.timed or dataset.anonymous:
        return None
    keys = dataset.session_keys.unique(return_inverse=True)[1]
    lengths = (keys * dataset.rows.n_users + dataset.rows.users).unique(return_counts=True)[1]
    rows, sessions = lengths.unique(return_counts=True)
    return SessionLengths(rows.tolist(), sessions.tolist())


def on_unbiased_rows(
    model: ScoredModel,
    log: StoredLog,
    catalogue: Catalogue,
    exposure: ExposureModel,
    correction: Correction | None,
    seed: int,
) -> UnbiasedReport | None:
    """Predict the rows that did not fit the correction, as an env does when an episode begins."""
    dataset = log.dataset
    if dataset.unbiased is None or not len(dataset.unbiased.rows):
        return None
    rows = dataset.unbiased.rows
    if correction is not None:
        rows = split_randomised(dataset)[1] or rows
    state = model.start(dataset.rows)
    factors = exposure.factors(dataset.rows)
    rng = generator(seed, "draws")
    repeats = _draws_per_row(len(rows))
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
            one_each = model.draw_users(given[0], partial(_uniform, rng, len(part)))
            feedback = served.draw(one_each, users, slates, noise, slates >= 0)
            drawn.append(feedback[0].flatten(0, 1))
    predictions = {
        "simulator": corrected,
        "uncorrected": uncorrected,
        "two_means": _two_means(log, rows, catalogue),
        "item_mean": catalogue.item_rates[rows.items],
    }
    behaviours = _behaviour_reports(rows, predictions, predictions, torch.cat(drawn), catalogue)
    return UnbiasedReport(len(rows), behaviours, dataset.randomised)


def _behaviour_reports(
    rows: Histories,
    predictions: dict[str, Tensor],
    for_ranking: dict[str, Tensor],
    drawn: Tensor,
    catalogue: Catalogue,
) -> dict[str, BehaviourReport]:
    """Score each predictor's (R, F) probabilities. The keys are fields of `BehaviourReport`.

    The per-user AUC uses the predictions `for_ranking`, and compares rows of the same context.
    """
    names = catalogue.behaviours.names
    logged = rows.feedback.float()
    groups = rows.groups()

    def shares_given(feedback: Tensor, behaviour: int) -> dict[str, float | None]:
        shares = feedback[feedback[:, behaviour] > 0].mean(0)
        return dict(zip(names, map(finite_or_none, shares), strict=True))

    uncorrected_rates = [None] * len(names)
    if "uncorrected" in predictions:
        uncorrected_rates = predictions["uncorrected"].mean(0).tolist()
    reports = {}
    for index, name in enumerate(names):
        labels = logged[:, index]
        accuracies = {
            predictor: accuracy(labels, table[:, index], for_ranking[predictor][:, index], groups)
            for predictor, table in predictions.items()
        }
        reports[name] = BehaviourReport(
            positives=int(labels.sum()),
            logged_rate=labels.mean().item(),
            simulated_rate=predictions["simulator"][:, index].mean().item(),
            uncorrected_rate=uncorrected_rates[index],
            logged_given=shares_given(logged, index),
            simulated_given=shares_given(drawn, index),
            **accuracies,
        )
    return reports


def _draws_per_row(rows: int) -> int:
    return min(max(1, _DRAWS // rows), _DRAWS_PER_ROW)


def _uniform(rng: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=rng).clamp_min(1e-7)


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

    both = Histories(
        rows.n_users,
        joined(rows.users, extra.users),
        joined(rows.items, extra.items),
        joined(rows.feedback, extra.feedback),
    )
    seen = joined(log.dataset.past_lengths(), rows.lengths[extra.users])
    valid = joined(log.split.valid, torch.zeros(len(extra), dtype=torch.bool))
    return two_means(both, seen, valid, order >= len(rows), catalogue)


_USERS = 512
_SLATE = 6
_PROBES = 64
_REQUESTS = (0, 1, 2, 5, 10, 15, 20, 30, 50, 75, 100)
"""Users are probed after these numbers of requests. The last is an env's longest session."""


def drift(model: ResponseModel, dataset: Dataset, seed: int) -> DriftReport:
    """Show users items drawn from the log, once with the default `kappa` and once with 1.

    A user's propensity is their mean probability of a behaviour over fixed probe items.
    """
    primary, names = dataset.behaviours.primary_index, dataset.behaviours.names
    start = model.start(dataset.rows)
    held, free = (_propensities(model, start, dataset, kappa, seed) for kappa in (KAPPA, 1.0))
    before, after = held[0, :, primary], held[-1, :, primary]
    return DriftReport(
        items=_REQUESTS[-1] * _SLATE,
        propensity_before=float(before.mean()),
        propensity_after=float(after.mean()),
        correlation=finite_or_none(_correlation(before, after)),
        requests=list(_REQUESTS),
        rates=dict(zip(names, held.mean(1).T.tolist(), strict=True)),
        free_rates=dict(zip(names, free.mean(1).T.tolist(), strict=True)),
    )


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Pearson's correlation, which is NaN if either input is constant."""
    first, second = first - first.mean(), second - second.mean()
    return first @ second / (first @ first * (second @ second)).sqrt()


def _propensities(
    model: ResponseModel, start: State, dataset: Dataset, kappa: float, seed: int
) -> Tensor:
    """Return the users' propensities after each of `_REQUESTS`, as (len(_REQUESTS), B, F)."""
    rows = dataset.rows
    behaviours = len(dataset.behaviours)
    rng = generator(seed, "drift")
    users = torch.randperm(rows.n_users, generator=rng)[:_USERS]

    def logged_items(count: int) -> Tensor:
        return rows.items[torch.randint(len(rows), (len(users), count), generator=rng)]

    noise = partial(_uniform, rng, len(users))
    state = select(start, users)
    probes = logged_items(_PROBES)[:1]
    found = []
    for request in range(_REQUESTS[-1] + 1):
        if request in _REQUESTS:
            probabilities = model.probabilities(state, probes.expand(len(users), -1), behaviours)
            found.append(probabilities.mean(1))
        slates = logged_items(_SLATE)
        feedback = model.draw(state, slates, noise(_SLATE, behaviours))
        state = model.advance(state, slates, feedback, kappa, noise)
    return torch.stack(found)
