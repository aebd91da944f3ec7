"""Which cells of the small matrix an ordinary log would have shown."""

from typing import Literal, get_args

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from kuaisim.data.readers.kuairec_labels import Labels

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


def draw_cells(weights: Tensor, users: int, density: float, seed: int) -> Tensor:
    """Draw a (U, N) mask of `density` of the cells, by their items' weights, without replacement.

    Cells of no weight come last. With one seed, a density's cells are among a higher one's.
    """
    keys = np.random.default_rng(seed).standard_exponential((users, len(weights)))
    keys /= weights.clamp_min(1e-30).numpy()
    last = max(1, round(density * keys.size)) - 1
    return torch.from_numpy(keys <= np.partition(keys, last, axis=None)[last])
