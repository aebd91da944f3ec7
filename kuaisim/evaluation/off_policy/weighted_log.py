"""Logged requests, with the probabilities that the logging and the target policy give them."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Slots = Literal["sequential", "independent"]


@dataclass(frozen=True)
class WeightedLog:
    """R requests of K slots. Where it is not known how slots were drawn, each row is a request."""

    items: Array
    """(R, K) item indices, below `n_items`."""
    positions: Array
    """(R, K) each item's slot in what the user saw."""
    rewards: Array
    ratios: Array
    """(R, K) the target's propensity of each item, over the logging policy's."""
    target_items: Array
    """(R, M) a draw of what the target shows in these slots, where `n_items` is any other item.

    With M = 0, the target is uniform over the items of `items`.
    """
    users: Array
    """(R,) non-negative labels. The requests of one user are not independent."""
    first: Array | None
    """(R,) true where an episode begins, if the requests are whole episodes in order."""
    n_items: int
    slots: Slots | None
    """How the logging policy drew a slate, if that is known."""

    def __len__(self) -> int:
        return len(self.users)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        values: dict[str, Any] = {it.name: getattr(parts[0], it.name) for it in fields(cls)}
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                values[name] = np.concatenate([getattr(part, name) for part in parts])
        return cls(**values)

    def unweighted(self) -> Self:
        """Return the same rows with the logging policy as their target."""
        return replace(self, ratios=np.ones_like(self.ratios), target_items=self.items)

    def item_counts(self) -> Array:
        """Return how often the log shows each item. The last entry is for any other, and is 0."""
        return np.bincount(self.items.ravel(), minlength=self.n_items + 1)

    def target_shares(self) -> Array:
        """Return each item's share of all that the target shows, likewise."""
        if self.target_items.size:
            counts = np.bincount(self.target_items.ravel(), minlength=self.n_items + 1)
        else:
            counts = np.sign(self.item_counts())
        return np.asarray(counts / counts.sum())


def listed_propensities(
    lists: Array, of_row: Array, items: Array, slots: Array | None
) -> tuple[Array, Array]:
    """Return a target's (R,) propensities of logged items, and its `target_items`.

    The target shows `lists[of_row]`, which are padded with -1. Without `slots`, a logged row stands
    for any one of a list's items.
    """
    if slots is not None:
        shown = lists[of_row, slots]
        return (shown == items).astype(float), shown[:, None]
    lengths = (lists >= 0).sum(1)
    matches = sum(column[of_row] == items for column in lists.T)
    # A short list repeats, from a start that differs by row, so that its items have equal shares.
    places = np.arange(lists.shape[1]) + np.arange(len(lists))[:, None]
    filled = np.take_along_axis(lists, places % lengths.clip(1)[:, None], 1)
    return matches / lengths[of_row], filled[of_row]
