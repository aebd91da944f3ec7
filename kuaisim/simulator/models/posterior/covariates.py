"""What the users' and the items' effects lie around.

Besides their features, that is how often, where and to whom they were shown. Much of what a logging
policy knew is visible only there. None of it holds a response, so a row cannot predict itself.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.simulator.models.posterior.effects import Covariates

_CONTEXTS = 16
"""The shares of this many of the commonest contexts are covariates."""
_PRIOR_ROWS = 2
"""A mean over a user's or an item's rows is shrunk as if it had this many more at the average."""


def covariates_of(
    dataset: Dataset, known: Tensor, audiences: Tensor | None
) -> tuple[Covariates, Covariates]:
    """Return the users' and the items' covariates, from the rows in the (R,) mask `known`.

    `audiences` are the exposure model's (N, D) item vectors, if the logging policy personalised.
    """
    rows = dataset.rows
    user_counts = rows.users[known].bincount(minlength=rows.n_users)[:, None]
    item_counts = rows.items[known].bincount(minlength=len(dataset.item_ids))[:, None]
    of_users = _showings(rows, known, rows.users, user_counts)
    of_items = _showings(rows, known, rows.items, item_counts)
    if audiences is not None:
        centred = audiences - (item_counts * audiences).sum(0) / item_counts.sum()
        sums = embedding_bag(
            rows.items, centred, rows.starts, mode="sum", per_sample_weights=known.float()
        )
        of_users.append(_scaled(sums / (user_counts + _PRIOR_ROWS)))
        of_items.append(_scaled(centred))
    return design(dataset.user_attributes, of_users), design(dataset.item_attributes, of_items)


def commonest_codes(codes: Tensor, count: int) -> Tensor:
    """Return up to `count` of these context codes, leaving out the commonest context's 0."""
    counts = codes[codes > 0].bincount()
    order = counts.argsort(descending=True, stable=True)[:count]
    return order[counts[order] > 0]


def _showings(rows: Histories, known: Tensor, index: Tensor, counts: Tensor) -> list[Tensor]:
    """Return an intercept, the log of the (E, 1) counts, and the contexts' shares of those rows."""
    # One that has no row yet is not thereby unpopular.
    activity = (counts.log1p() - counts[counts > 0].log1p().mean()) * (counts > 0)
    tables = [torch.ones_like(activity), activity]
    if rows.contexts is None:
        return tables
    shares = []
    for code in commonest_codes(rows.contexts, _CONTEXTS):  # Later rows add no column.
        own = index[(rows.contexts == code).any(1) & known].bincount(minlength=len(counts))[:, None]
        shares.append((own - counts * (own.sum() / counts.sum())) / (counts + _PRIOR_ROWS))
    return [*tables, torch.cat(shares, 1)] if shares else tables


def _scaled(vectors: Tensor) -> Tensor:
    return vectors / (2 * vectors.std(correction=0).clamp_min(1e-6))


def design(attributes: Attributes, numbers: list[Tensor]) -> Covariates:
    """Each feature, and each table of `numbers`, is a group with a prior of its own."""
    if attributes.vectors is not None:
        numbers = [*numbers, attributes.vectors]
    columns = {name: place for place, name in enumerate(attributes.columns, 1)}
    groups = [0, *(columns[name.partition("=")[0]] for name in attributes.names)]
    for place, table in enumerate(numbers, len(columns) + 1):
        groups += [place] * table.shape[1]
    covariates = Covariates(attributes.codes.long(), torch.cat(numbers, 1), torch.tensor(groups))
    covariates.is_wide = attributes.vectors is not None
    return covariates
