"""All users' logged rows, concatenated into flat tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Histories:
    """R rows of U users, sorted by user and then by time. Users and items are indices."""

    n_users: int
    users: Tensor  # (R,)
    items: Tensor  # (R,)
    feedback: Tensor  # (R, F) booleans
    contexts: Tensor | None = None
    """(R, C) codes of `Contexts`, if the log has context columns."""

    def __len__(self) -> int:
        return len(self.users)

    def select(self, rows: Tensor | slice) -> Self:
        columns = (self.users, self.items, self.feedback)
        contexts = None if self.contexts is None else self.contexts[rows]
        users, items, feedback = (column[rows] for column in columns)
        return type(self)(self.n_users, users, items, feedback, contexts)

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
