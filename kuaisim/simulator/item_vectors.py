"""The public vectors of the items, by which policies tell them apart.

They come from small fits of their own on the training rows, never from the simulator's weights.
They do not depend on the fit's seed or response model.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kuaisim.core.seeding import seeded
from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.simulator.exposure import Block, TwoTowers, train_towers

VECTOR_WIDTH = 32
_CHUNK_ITEMS = 8192
"""The number of items whose one-hot features are in memory at once."""
_TOWER_EPOCHS = 4
_SWEEPS = 8
_USER_STD, _ITEM_STD, _CONTEXT_STD = 0.7, 0.4, 2.0
"""The priors of the additive model that gives an item's quality."""


def item_vectors(train: Dataset, base_rates: Tensor, rates: Tensor, collaborative: bool) -> Tensor:
    """Return (N, 32) principal components of quality, popularity, audience and features.

    Without `collaborative`, there is no audience, and quality is the item's smoothed `rates`.
    """
    popularity = train.rows.items.bincount(minlength=len(rates)).float().log1p()[:, None]
    # An item's rates of the rarer behaviours are mostly noise.
    commonest = base_rates.argsort(descending=True, stable=True)[:3]
    if not collaborative:
        numbers = _standardised(torch.cat([rates[:, commonest].logit(), popularity], 1))
        return principal_components(numbers, train.item_attributes)
    quality = _quality(train.rows, base_rates, commonest, len(rates))
    audience = _audience(train)
    numbers = _standardised(torch.cat([quality, popularity], 1))
    narrowness = audience.square().sum(1, keepdim=True)
    narrowness /= narrowness.std(correction=0).clamp_min(1)
    return principal_components(
        torch.cat([numbers, audience, narrowness], 1), train.item_attributes
    )


def _quality(rows: Histories, base_rates: Tensor, behaviours: Tensor, n_items: int) -> Tensor:
    """Return each item's effect on the log-odds, apart from those of the user and the context."""
    labels = rows.feedback[:, behaviours].float()
    logits = base_rates[behaviours].logit().expand_as(labels).clone()
    contexts = () if rows.contexts is None else rows.contexts.T.long()
    factors = [(codes, int(codes.max()) + 1, _CONTEXT_STD) for codes in contexts]
    factors += [(rows.users, rows.n_users, _USER_STD), (rows.items, n_items, _ITEM_STD)]
    effects = [torch.zeros(size, len(behaviours)) for _, size, _ in factors]
    for _ in range(_SWEEPS):  # Each factor in turn takes a bounded Newton step.
        for (codes, _, std), effect in zip(factors, effects, strict=True):
            fitted = logits.sigmoid()
            gradient = (-effect / std**2).index_add_(0, codes, labels - fitted)
            curvature = torch.full_like(effect, std**-2).index_add_(0, codes, fitted * (1 - fitted))
            step = (gradient / curvature).clamp(-1, 1)
            effect += step
            logits += step.index_select(0, codes)
    return effects[-1]


@torch.enable_grad()
def _audience(train: Dataset) -> Tensor:
    """Return vectors that are near for items shown to the same users, in units of log-odds."""
    rows, primary = train.rows, train.behaviours.primary_index
    with seeded(0, "item vectors"):
        towers = TwoTowers(train.user_attributes, train.item_attributes, primary)
        distinct = rows.select(rows.first_showings())
        for _ in train_towers(towers, distinct, Block.of(train), epochs=_TOWER_EPOCHS):
            pass
    towers.requires_grad_(False)
    variances, axes = torch.linalg.eigh(towers.queries(rows).T.cov(correction=0))
    vectors: Tensor = towers.vectors() @ axes * variances.clamp_min(0).sqrt()
    return vectors - vectors.mean(0)


def _standardised(numbers: Tensor) -> Tensor:
    return (numbers - numbers.mean(0)) / numbers.std(0, correction=0).clamp_min(1e-3)


def content_vectors(items: Attributes, fitted: int | None = None) -> Tensor:
    """Return (N, 32) unit vectors of the items' features. They are zero if there are none."""
    return normalize(principal_components(torch.zeros(len(items.codes), 0), items, fitted))


def principal_components(numbers: Tensor, items: Attributes, fitted: int | None = None) -> Tensor:
    """Project (N, C) numbers and the features to (N, 32), padding with zeros if needed.

    The axes are those of the first `fitted` items, or by default of all.
    """
    fitted = fitted or len(numbers)
    if items.vectors is not None:
        numbers = torch.cat([numbers, items.vectors], 1)

    def tables(count: int) -> Iterator[Tensor]:
        for first in range(0, count, _CHUNK_ITEMS):
            part = slice(first, min(count, first + _CHUNK_ITEMS))
            yield torch.cat([numbers[part], items.one_hot(part)], 1)

    mean = torch.stack([table.mean(0) * (len(table) / fitted) for table in tables(fitted)]).sum(0)
    products = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for table in tables(fitted):
        centred = (table - mean).double()
        products += centred.T @ centred
    axes = torch.linalg.eigh(products).eigenvectors.flip(1)[:, :VECTOR_WIDTH]
    components = torch.zeros(len(numbers), VECTOR_WIDTH)
    if axes.numel():
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        for part, table in zip(components.split(_CHUNK_ITEMS), tables(len(numbers)), strict=True):
            part[:, : axes.shape[1]] = (table - mean).double() @ axes
    return components
