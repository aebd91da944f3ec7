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
    """(N,) they sum to 1. An item's rank is by its training positives, and ties share one."""
    n_items = labels.training.judged_items
    counts = labels.training.items.bincount(minlength=n_items)[:n_items]
    weights = {
        "uniform": torch.ones(n_items),
        "popularity": torch.tensor(rankdata(-counts.numpy())) ** -_ZIPF,
        "positivity": labels.positives.sum(0),
    }[exposure].double()
    return weights / weights.sum()


def draw_cells(weights: Tensor, users: int, density: float, seed: int) -> Tensor:
    """(U, N) booleans: that share of the cells, drawn without replacement by their items' weights.

    Cells of no weight come last. With one seed, a density's cells are among a higher one's.
    """
    waits = np.random.default_rng(seed).standard_exponential((users, len(weights)))
    waits /= weights.clamp_min(1e-30).numpy()
    last = max(1, round(density * waits.size)) - 1
    return torch.from_numpy(waits <= np.partition(waits, last, axis=None)[last])
