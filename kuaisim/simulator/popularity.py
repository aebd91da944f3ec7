"""Popularity that moves with time: how often each item was chosen lately, and ever."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kuaisim.data.dataset import DAY_MS, Dataset, end_time

_HALF_LIVES = (math.inf, 365, 90, 30, 10, 3, 1, 1 / 3, 1 / 8, 1 / 24)  # Days
_FLOORS = (0.5, 0.05, 0.005)


class Decay(NamedTuple):
    """How rows are counted. The default gives all-time counts."""

    half_life: float = math.inf
    """After this many days, a row counts as half."""
    floor: float = 0.5
    """What every item's count begins with. Where items go stale, most deserve far less."""


@dataclass(frozen=True)
class Timeline:
    """The items, ages and weights of some rows."""

    items: Tensor
    ages: Tensor
    """How many days before the rows' end each was logged."""
    weights: Tensor
    n_items: int

    @classmethod
    def of(cls, dataset: Dataset, rows: Tensor, weights: Tensor | None = None) -> Self:
        """`rows` is an (R,) mask, and `weights` are (R,) too."""
        items = dataset.rows.items[rows]
        weights = torch.ones(len(items)) if weights is None else weights[rows]
        times = dataset.times[rows]
        ages = (end_time(times) - times).clamp_min(0) / DAY_MS
        return cls(items, ages, weights, len(dataset.item_ids))

    def counts(self, half_life: float = math.inf) -> Tensor:
        """Return the (N,) counts as they stand when the rows end."""
        weights = self.weights * (self.ages / -half_life).exp2()
        return self.items.bincount(weights, self.n_items)

    def floored_counts(self, decay: Decay) -> Tensor:
        """Return the (2, N) recent and all-time counts, each with its floor added."""
        return torch.stack([self.counts(each.half_life) + each.floor for each in (decay, Decay())])

    def log_counts(self, decay: Decay) -> Tensor:
        return self.floored_counts(decay).log()


def best_decay(
    forecasts: Iterable[tuple[Timeline, Tensor, Tensor]],
    half_lives: Sequence[float] = _HALF_LIVES,
    floors: Sequence[float] = _FLOORS,
) -> Decay:
    """Return the decay with which the timelines best predict later rows.

    A forecast is a timeline, an (N,) mask of the items that compete, and the later rows' items.
    """
    likelihoods = {Decay(half_life, floor): 0.0 for half_life in half_lives for floor in floors}
    for timeline, known, later in forecasts:
        later = later[known[later]]
        for half_life in half_lives:
            counts = timeline.counts(half_life)
            total, of_later = counts[known].sum(), counts[later]
            for floor in floors:
                shares = (of_later + floor) / (total + floor * known.sum())
                likelihoods[Decay(half_life, floor)] += float(shares.log().double().sum())
    return max(likelihoods, key=likelihoods.__getitem__)
