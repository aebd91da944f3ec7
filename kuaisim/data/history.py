"""All users' logged rows, concatenated into flat tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Histories:
    """R rows of U users, sorted by user and then by time. Users and items are indices.

    Example:
        ```python
        rows = kuaisim.load_simulator("sims/kuairand").histories
        print(rows.select(rows.users == 0).items, rows.lengths.float().mean())
        ```
    """

    n_users: int
    """U, the number of users."""
    users: Tensor
    """(R,) each row's user index."""
    items: Tensor
    """(R,) each row's item index."""
    feedback: Tensor
    """(R, F) booleans."""
    contexts: Tensor | None = None
    """(R, C) codes of `Contexts`, if the log has context columns."""
    amounts: Tensor | None = None
    """(R, A) non-negative outcomes, such as watch time, if the log has any."""

    def __len__(self) -> int:
        return len(self.users)

    def select(self, rows: Tensor | slice) -> Self:
        """Return the rows that an (R,) mask, some indices or a slice picks."""
        columns = {name: column[rows] for name, column in self.tensors().items()}
        return type(self)(self.n_users, **columns)

    def tensors(self) -> dict[str, Tensor]:
        """Return the columns by name, as they are stored."""
        names = ("users", "items", "feedback", "contexts", "amounts")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def groups(self) -> Tensor:
        """Return (R,) labels that are equal for the rows of one user in one context."""
        if self.contexts is None:
            return self.users
        keys = self.users
        for codes in self.contexts.T:
            keys = (keys * (codes.max() + 1) + codes).unique(return_inverse=True)[1]
        return keys

    def by_pair(self) -> tuple[Tensor, Tensor]:
        """Sort the rows by user, item and time.

        Return the (R,) order, and (R - 1,) booleans that say whether each row in that order has the
        same user and item as the next.
        """
        keys, order = (self.users * (self.items.max() + 1) + self.items).sort(stable=True)
        return order, keys[:-1] == keys[1:]

    def first_showings(self) -> Tensor:
        """Return (R,) booleans that mark each user's first row of each item."""
        order, is_same_pair = self.by_pair()
        return is_same_pair.new_ones(len(self)).scatter_(0, order[1:], ~is_same_pair)

    def by_group(self, groups: Tensor) -> Iterator[Tensor]:
        """Yield the indices of each group's rows, given the (U,) group of each user."""
        row_groups = groups[self.users]
        order = row_groups.argsort(stable=True)
        yield from (part for part in order.split(row_groups.bincount().tolist()) if len(part))

    @cached_property
    def lengths(self) -> Tensor:
        """(U,) how many rows each user has."""
        return torch.bincount(self.users, minlength=self.n_users)

    @cached_property
    def positions(self) -> Tensor:
        """(R,) how many of the user's rows come before this one."""
        return torch.arange(len(self)) - self.starts[self.users]

    @cached_property
    def starts(self) -> Tensor:
        """(U,) the index of each user's first row."""
        return self.lengths.cumsum(0) - self.lengths

    @property
    def ages(self) -> Tensor:
        """(R,) how many of the user's rows come after this one."""
        return self.lengths[self.users] - 1 - self.positions
