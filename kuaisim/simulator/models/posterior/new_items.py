"""What an item's features alone say of it, which is all that is known of a new item.

The fit's own priors do not answer that. They also lie around how often and to whom an item was
shown, which takes over much of what its features would tell. So the fitted items' effects are
regressed on their features again.
"""

import torch
from torch import Tensor

from kuaisim.data.attributes import Attributes
from kuaisim.simulator.models.posterior.covariates import design
from kuaisim.simulator.models.posterior.effects import Evidence, NormalEffects
from kuaisim.simulator.models.posterior.model import Posterior

SAMPLED_ITEMS = 2**15
_UPDATES = 30
_PRECISION = 1e4
"""The values count as exact, in units of their standard deviation."""


def regression(items: Attributes, values: Tensor, is_known: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means and variances that the features give to the (E, C) values not known."""
    weights = is_known / is_known.sum(0).clamp_min(1)
    centres = (weights * values).sum(0)
    stds = (weights * (values - centres).square()).sum(0).sqrt()
    precision = _PRECISION * is_known
    evidence = Evidence(precision, precision * (values - centres) / stds.clamp_min(1e-12))
    covariates = design(items, [torch.ones(len(values), 1)])
    covariates.is_wide = True
    effects = NormalEffects(covariates, values.shape[1], std=1.0, may_vanish=False)
    for _ in range(_UPDATES):
        effects.update(evidence)
    return centres + stds * effects.means, stds.square() * effects.variances


def predicted(fitted: Attributes, new: Attributes, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the new items' means and variances of a table whose first rows are the fitted's."""
    sample = torch.arange(0, len(fitted.codes), 1 + len(fitted.codes) // SAMPLED_ITEMS)
    known = values[sample].reshape(len(sample), -1)
    table = torch.cat([known, known.new_zeros(len(new.codes), known.shape[1])])
    is_known = (torch.arange(len(table)) < len(sample))[:, None].expand_as(table)
    means, variances = regression(fitted.select(sample).joined(new), table, is_known)
    shape = (len(new.codes), *values.shape[1:])
    return means[len(sample) :].view(shape), variances[len(sample) :].view(shape)


def fresh_means(posterior: Posterior) -> Tensor:
    """Return `item_means` as they would be if every item were in its first day."""
    means = posterior.item_means.clone()
    means[:, len(posterior.taste_codes) :] -= posterior.item_ageing
    return means


def with_new_items(posterior: Posterior, fitted: Attributes, new: Attributes) -> Posterior:
    """Add a row for each new item. Its variance is that of the fitted items' means around the
    regression, plus their own mean variance."""
    is_taste = torch.cat([posterior.taste_codes > 0, torch.zeros_like(posterior.skews).bool()])
    means, variances = torch.zeros(2, len(new.codes), len(is_taste))
    means[:, ~is_taste], variances[:, ~is_taste] = predicted(
        fitted, new, fresh_means(posterior)[:, ~is_taste]
    )
    variances += posterior.item_stds[: len(fitted.codes)].square().mean(0)
    terms = posterior.terms[: len(is_taste)]
    for term in terms[is_taste].unique():  # These are the weights of `Taste.design`.
        columns = (terms == term).nonzero()[:, 0]
        marks = (new.codes[..., None] == posterior.taste_codes[columns]).any(1)
        means[:, columns] = marks / marks.sum(1, keepdim=True).clamp_min(1).sqrt()
    ones = torch.ones(len(means), len(posterior.skews))
    return posterior._replace(
        item_means=torch.cat([posterior.item_means, means]),
        item_stds=torch.cat([posterior.item_stds, variances.sqrt()]),
        item_shrinkage=torch.cat([posterior.item_shrinkage, ones]),
        item_ageing=torch.cat([posterior.item_ageing, 0 * ones]),
    )
