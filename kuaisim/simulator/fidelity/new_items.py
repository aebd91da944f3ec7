"""How well a simulator ranks items that it knows only by their features.

The items are dealt into folds. Each fold's effects are forgotten, and predicted from those of the
others as `Simulator.with_items` would. That needs no further fit.
"""

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.core.statistics import half_width, mean_interval
from kuaisim.data.dataset import Dataset, Split
from kuaisim.simulator.fidelity.metrics import group_aucs
from kuaisim.simulator.models.posterior.model import Posterior
from kuaisim.simulator.models.posterior.new_items import SAMPLED_ITEMS, regression
from kuaisim.simulator.report import NewItemReport

_FOLDS = 5
_MIN_RANKINGS = 30
"""Each fold needs this many users whose test rows of its items differ in their response."""
_MAX_ROWS, _ROWS_AT_ONCE = 500_000, 2**14


def on_held_out_items(dataset: Dataset, split: Split, checked: Posterior) -> NewItemReport | None:
    """Rank each user's test rows within each fold. `checked` must not know the test rows."""
    attributes, primary = dataset.item_attributes, dataset.behaviours.primary_index
    if not attributes.names and attributes.vectors is None:
        return None
    n_items, width = len(dataset.item_ids), len(checked.taste_codes)
    items = torch.randperm(n_items, generator=generator(0, "held-out items"))[:SAMPLED_ITEMS]
    folds = torch.arange(len(items)) % _FOLDS
    places = torch.full((n_items,), -1).index_copy_(0, items, torch.arange(len(items)))
    rows = dataset.rows.select(split.test & (places[dataset.rows.items] >= 0))
    rows = rows.select(rows.users % (1 + len(rows) // _MAX_ROWS) == 0)

    known = checked.item_means[items][:, [*range(width), width + primary]]
    is_learned = torch.cat([checked.taste_codes == 0, torch.tensor([True])])
    # Every fold's regression has its own copy of the columns, so that all run at once.
    copies = known[:, is_learned].repeat(1, _FOLDS)
    is_known = (folds[:, None] != torch.arange(_FOLDS)).repeat_interleave(int(is_learned.sum()), 1)
    means, _ = regression(attributes.select(items), copies, is_known)
    new = known.clone()
    new[:, is_learned] = means[~is_known].view(len(items), -1)

    tastes = checked.user_means[:, :width] * checked.loadings[:width, primary]
    labels, of_rows = rows.feedback[:, primary].float(), places[rows.items]

    def aucs(table: Tensor, fold: int) -> Tensor:
        index = (folds[of_rows] == fold).nonzero()[:, 0]
        if not len(index):
            return torch.zeros(0)
        scores = [
            (tastes[rows.users[part]] * table[of_rows[part], :-1]).sum(1) + table[of_rows[part], -1]
            for part in index.split(_ROWS_AT_ONCE)
        ]
        return group_aucs(labels[index], torch.cat(scores), groups[index])

    if not len(rows):
        return None
    groups = rows.groups()
    as_new, with_rows = ([aucs(table, fold) for fold in range(_FOLDS)] for table in (new, known))
    if min(map(len, as_new)) < _MIN_RANKINGS:
        return None
    score = mean_interval([float(values.mean()) for values in as_new])
    known_score = sum(float(values.mean()) for values in with_rows) / _FOLDS
    return NewItemReport(len(items), score["mean"], half_width(score), known_score)
