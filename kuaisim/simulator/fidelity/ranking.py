"""Whether a simulator ranks the test rows as well as the `ordinary` models, user by user."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.core.statistics import half_width, paired_ratios, ratio
from kuaisim.data.dataset import Dataset, Split
from kuaisim.simulator.fidelity import ordinary
from kuaisim.simulator.fidelity.metrics import group_aucs, precisions
from kuaisim.simulator.models.choice import TOP, ChoiceModel
from kuaisim.simulator.report import OrdinaryReport, RankingReport
from kuaisim.simulator.response import select

_MIN_USERS = 30
"""With fewer users than this, an interval over them cannot be trusted."""
_MAX_USERS, _MAX_ROWS = 2**15, 2_000_000
"""A larger log is sampled by user."""
_MAX_SCORES, _SCORES_AT_ONCE, _LISTED_USERS = 2**24, 2**21, 256
"""Every item is scored for as many users as the first allows, or for the last if that is more."""


def of_responses(dataset: Dataset, split: Split, predictions: Tensor) -> RankingReport:
    """Compare per-user AUCs. The `predictions` are of each test row's primary behaviour.

    They must come from a model that has seen none of the test rows.
    """
    rows, primary = dataset.rows, dataset.behaviours.primary_index
    tested = rows.select(split.test)
    sample = _sample(dataset, tested.users[tested.feedback[:, primary]])
    tested, predictions = tested.select(sample[tested.users]), predictions[sample[tested.users]]
    if not len(tested):
        return RankingReport(users=0)
    labels, groups = tested.feedback[:, primary].float(), tested.groups()
    positives = groups.bincount(labels)
    owners = torch.zeros(len(positives), dtype=torch.int64).scatter_(0, groups, tested.users)
    users, places = owners[(positives > 0) & (positives < groups.bincount())].unique(
        return_inverse=True
    )
    if len(users) < _MIN_USERS:
        return RankingReport(len(users))

    def sums(scores: Tensor) -> Tensor:
        return torch.bincount(places, group_aucs(labels, scores, groups))

    others = ordinary.response_scores(dataset, split, sample)
    others = {name: sums(scores) for name, scores in others.items()}
    return _report(sums(predictions), others, places.bincount(), sample)


def of_choices(dataset: Dataset, split: Split, model: ChoiceModel) -> RankingReport:
    """Compare the precision of each user's top new items. The model must not know the test rows."""
    rows, n_items = dataset.rows, len(dataset.item_ids)
    new = rows.select(split.test & rows.first_showings())
    choosers = rows.users[split.test].unique()
    sample = _sample(dataset, choosers)
    users = choosers[sample[choosers]]
    order = torch.randperm(len(users), generator=generator(0, "listed users"))
    users = users[order[: max(_LISTED_USERS, _MAX_SCORES // n_items)]].sort().values
    if len(users) < _MIN_USERS:
        return RankingReport(len(users))

    past, top = rows.select(~split.test), min(TOP, n_items)
    state, lists = model.start(past), []
    for part in users.split(max(1, _SCORES_AT_ONCE // n_items)):
        scores = model.log_choices(select(state, part), None)
        firsts, lengths = past.starts[part].tolist(), past.lengths[part].tolist()
        for own, first, length in zip(scores, firsts, lengths, strict=True):
            own[past.items[first : first + length]] = -torch.inf
        lists.append(scores.topk(top).indices)
    others = ordinary.choice_lists(dataset, split, sample, users, top)
    others = {name: precisions(listed, users, new) for name, listed in others.items()}
    own = precisions(torch.cat(lists), users, new)
    known = rows.select(~split.test & rows.first_showings()).lengths[users]
    chance = (new.lengths[users] / (n_items - known).clamp_min(top)).mean().item()
    return replace(_report(own, others, torch.ones(len(users)), sample), chance=chance)


def _sample(dataset: Dataset, preferred: Tensor) -> Tensor:
    """Return (U,) booleans that mark random users up to the limits, the `preferred` ones first."""
    rows = dataset.rows
    keys = torch.rand(rows.n_users, generator=generator(0, "ordinary models"))
    keys[preferred.unique()] -= 1
    order = keys.argsort(stable=True)[:_MAX_USERS]
    rows_before = rows.lengths[order].cumsum(0) - rows.lengths[order]
    sample = torch.zeros(rows.n_users, dtype=torch.bool)
    sample[order[rows_before < _MAX_ROWS]] = True
    return sample


def _report(
    simulator: Tensor, others: Mapping[str, Tensor], counts: Tensor, sample: Tensor
) -> RankingReport:
    """Each model has a sum of scores for each user, who has `counts` of them."""
    reports = {}
    for name, sums in others.items():
        lead = paired_ratios((simulator, counts), (sums, counts))
        reports[name] = OrdinaryReport(ratio(sums, counts)["mean"], lead["low"], lead["high"])
    score = ratio(simulator, counts)
    sampled_users = None if sample.all() else int(sample.sum())
    return RankingReport(len(counts), score["mean"], half_width(score), reports, sampled_users)
