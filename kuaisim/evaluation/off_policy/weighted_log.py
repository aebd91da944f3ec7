"""Logged requests, with the probabilities that the logging and the target policy give them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Slots = Literal["sequential", "independent"]


class Target(NamedTuple):
    """What the target policy makes of L logged rows."""

    propensities: Array
    """(L,) how likely it is to show each row's item in that row's slot."""
    items: Array
    """(L, M) a draw of what it shows there. With M = 0, it is uniform over the log's items."""

    @classmethod
    def uniform(cls, propensities: Array) -> Self:
        return cls(propensities, np.zeros((len(propensities), 0), np.int32))

    @classmethod
    def of_lists(cls, lists: Array, of_row: Array, items: Array, slots: Array | None) -> Self:
        """The target shows `lists[of_row]`, which are padded with -1, and the log shows `items`.

        Without `slots`, a logged row stands for any one of a list's items.
        """
        if slots is not None:
            shown = lists[of_row, slots]
            return cls((shown == items).astype(float), shown[:, None])
        lengths = (lists >= 0).sum(1)
        matches = sum(column[of_row] == items for column in lists.T)
        # A short list repeats, from a start that differs by row, so its items have equal shares.
        places = np.arange(lists.shape[1]) + np.arange(len(lists))[:, None]
        filled = np.take_along_axis(lists, places % lengths.clip(1)[:, None], 1)
        return cls(matches / lengths[of_row], filled[of_row])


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
    def of_rows(
        cls,
        target: Target,
        *,
        items: Array,
        rewards: Array,
        propensities: Array,
        positions: Array | None,
        users: Array,
        n_items: int,
        slots: Slots | None = None,
        first: Array | None = None,
    ) -> Self:
        """Weigh L logged rows, which come request by request, all requests having as many.

        `users` and `first` have a value for each request, and the others for each row.
        """

        def by_request(values: Array) -> Array:
            return values.reshape(len(users), values.size // len(users))

        return cls(
            items=by_request(items),
            positions=by_request(np.zeros(len(items), np.int8) if positions is None else positions),
            rewards=by_request(rewards),
            ratios=by_request(target.propensities / propensities),
            target_items=by_request(target.items),
            users=users,
            first=first,
            n_items=n_items,
            slots=slots,
        )

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        values: dict[str, Any] = dict(vars(parts[0]))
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
