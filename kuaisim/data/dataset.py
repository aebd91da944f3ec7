"""A log as a reader gives it, and as everything downstream uses it."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.data.attributes import Attributes
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.history import Histories

SplitRule = Literal["days", "last_rows", "last_share"]


@dataclass(frozen=True)
class Rows:
    """R rows as they were read."""

    user_ids: pd.Index
    item_ids: pd.Index
    table: pd.DataFrame
    """`user` and `item`, as indices into the ids. With timestamps, also `time` (Unix ms) and `day`
    (since 1970), and `session` unless a session is a day."""
    feedback: NDArray[np.bool_]
    """(R, F)"""
    read: dict[str, int]
    """How many `rows`, `users` and `items` the files have."""
    dropped: dict[str, int]
    """How many of those rows are not here, by reason."""
    duplicates: int
    """How many rows repeat an earlier one in every column. They are kept."""

    def __len__(self) -> int:
        return len(self.table)


@dataclass(frozen=True)
class RawLog:
    """What a reader found."""

    name: str
    files: tuple[str, ...]
    behaviours: Behaviours
    rows: Rows
    user_features: pd.DataFrame
    """Indexed by id. A cell holds a category, a list of them or nothing."""
    item_features: pd.DataFrame
    session_rule: str
    split: SplitRule = "days"
    unbiased: Rows | None = None
    """Rows whose items no recommender chose. They judge a fit, and are no part of it."""
    notes: tuple[str, ...] = ()
    """The choices that were made for the user."""


@dataclass(frozen=True)
class Dataset:
    """A filtered log. Users and items are indices into `user_ids` and `item_ids`."""

    name: str
    behaviours: Behaviours
    user_ids: pd.Index
    item_ids: pd.Index
    user_attributes: Attributes
    item_attributes: Attributes
    rows: Histories
    times: Tensor
    """(R,) Unix milliseconds."""
    days: Tensor
    """(R,) days since 1970, by the log's own calendar."""
    session_keys: Tensor
    """(R,) equal for a user's rows of one session."""
    timed: bool
    """If not, all rows are of day 0, and their times only give them an arbitrary order."""
    split: SplitRule
    unbiased: "Dataset | None" = None
    notes: tuple[str, ...] = ()

    def select(self, rows: Tensor) -> Self:
        """The same users and items, with only the rows marked in the (R,) mask."""
        times, days, keys = self.times[rows], self.days[rows], self.session_keys[rows]
        return replace(self, rows=self.rows.select(rows), times=times, days=days, session_keys=keys)

    def past_lengths(self) -> Tensor:
        """(R,) how many of the user's rows have an earlier timestamp: all a prediction sees."""
        positions = self.rows.positions
        first_of_its_time = (positions == 0) | (self.times != self.times.roll(1))
        index = torch.arange(len(positions))
        return positions[(index * first_of_its_time).cummax(0).values]

    def visits(self) -> pd.DataFrame:
        """One row for each user and day: `user`, `day`, `rows`, and the `gap` in days to the next.

        A user's last session has no gap.
        """
        rows = pd.DataFrame({"user": self.rows.users.numpy(), "day": self.days.numpy()})
        sessions = rows.groupby(["user", "day"]).size().rename("rows").reset_index()
        return sessions.assign(gap=sessions.groupby("user")["day"].shift(-1) - sessions["day"])

    def date_range(self) -> tuple[str, str] | None:
        if not self.timed:
            return None
        first, last = (str(np.datetime64(int(day), "D")) for day in self.days.aminmax())
        return first, last
