"""Drawing the entries of the matrix that an ordinary log would have, and estimating the rest."""

from typing import Literal, get_args

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.data.readers.kuairec import Labels

Exposure = Literal["uniform", "popularity", "positivity"]
EXPOSURES: tuple[Exposure, ...] = get_args(Exposure)
_ZIPF = 0.5


def item_weights(labels: Labels, exposure: Exposure) -> Tensor:
    """Return (N,) weights that sum to 1. Items rank by training positives; ties share a rank."""
    n_items = labels.training.judged_items
    counts = labels.training.items.bincount(minlength=n_items)[:n_items]
    weights = {
        "uniform": torch.ones(n_items),
        "popularity": torch.tensor(rankdata(-counts.numpy())) ** -_ZIPF,
        "positivity": labels.positives.sum(0),
    }[exposure].double()
    return weights / weights.sum()


def draw_entries(weights: Tensor, users: int, density: float, seed: int) -> Tensor:
    """Draw `density` of the entries by their items' weights, and return them as a (U, N) mask.

    Entries of no weight come last. With one seed, a density's entries are among a higher one's.
    """
    # The entries with the smallest such keys are a weighted sample without replacement.
    keys = np.random.default_rng(seed).standard_exponential((users, len(weights)))
    keys /= weights.clamp_min(1e-30).numpy()
    last = max(1, round(density * keys.size)) - 1
    return torch.from_numpy(keys <= np.partition(keys, last, axis=None)[last])


Imputation = Literal["mf", "exposure_mf"]
IMPUTATIONS: tuple[Imputation, ...] = get_args(Imputation)
_RANK, _ROUNDS = 4, 5
_RIDGE, _BIAS_RIDGE = 6.0, 1.0
"""These and the rank were chosen on a held-out tenth of the drawn entries."""
_MIN_PROPENSITY = 0.01


def estimate_probabilities(
    seen: Tensor, drawn: Tensor, imputation: Imputation, generator: torch.Generator
) -> Tensor:
    """Return (U, N) probabilities of a positive, from those `seen` among the `drawn` entries.

    The exposure-aware form weighs an entry by the inverse of the share of its item's entries that
    were drawn (Schnabel et al., 2016).
    """
    weights = drawn.float()
    labels = seen.float()
    if imputation == "exposure_mf":
        weights = weights / weights.mean(0).clamp_min(_MIN_PROPENSITY)
        weights *= drawn.sum() / weights.sum()
    labels *= weights
    rate = (labels.sum() + 0.5) / (weights.sum() + 1)

    def initial_factors(axis: int) -> Tensor:
        """Return a random vector and a bias, side by side, for each user or each item."""
        rates = (labels.sum(axis) + 1) / (weights.sum(axis) + 1 / rate)
        vectors = 0.3 * torch.randn(len(rates), _RANK, generator=generator)
        return torch.column_stack([vectors, rates.logit() - rate.logit()])

    users, items = initial_factors(1), initial_factors(0)
    users[:, :_RANK] = 0
    transposed = labels.T.contiguous(), weights.T.contiguous()
    for _ in range(_ROUNDS):
        users = _newton_step(users, items, labels, weights, rate.logit())
        items = _newton_step(items, users, *transposed, rate.logit())
    return _probabilities(users, items, rate.logit())


def fill(seen: Tensor, drawn: Tensor, probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a label for each missing entry. A threshold would keep only the likeliest positives."""
    return seen | (~drawn & (torch.rand(seen.shape, generator=generator) < probabilities))


def _probabilities(rows: Tensor, columns: Tensor, base: Tensor) -> Tensor:
    return torch.addmm(columns[:, -1] + base, rows, _inputs(columns).T).sigmoid_()


def _inputs(factors: Tensor) -> Tensor:
    return pad(factors[:, :-1], (0, 1), value=1)


def _newton_step(
    rows: Tensor, columns: Tensor, labels: Tensor, weights: Tensor, base: Tensor
) -> Tensor:
    """Move each row's factors towards its ridge logistic regression on the columns' factors."""
    probabilities = _probabilities(rows, columns, base)
    inputs = _inputs(columns)
    expected = probabilities * weights
    ridge = torch.tensor([_RIDGE] * _RANK + [_BIAS_RIDGE])
    gradient = expected @ inputs - labels @ inputs + ridge * rows
    products = (inputs[:, :, None] * inputs[:, None]).flatten(1)
    curvature = expected.addcmul_(expected, probabilities, value=-1) @ products
    hessian = curvature.view(-1, _RANK + 1, _RANK + 1) + ridge.diag()
    step: Tensor = torch.linalg.solve(hessian, gradient)
    return rows - step.renorm(2, dim=0, maxnorm=1)  # A long step can overshoot.
