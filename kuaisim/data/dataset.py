"""A log as a reader gives it, and as everything downstream uses it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.data.attributes import Attributes
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.history import Histories


@dataclass(frozen=True)
class RawLog:
    """What a reader found, in the log's own ids and order."""

    name: str
    files: tuple[str, ...]
    behaviours: Behaviours
    rows: pd.DataFrame
    """`user_id`, `item_id`, `time` (Unix ms), `day` (since 1970) and a boolean per behaviour."""
    duplicates: int
    """How many rows repeat an earlier one in every column. They are kept."""
    user_features: pd.DataFrame
    """Indexed by id. A cell holds a category, a list of them or nothing."""
    item_features: pd.DataFrame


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

    def select(self, rows: Tensor) -> Self:
        """The same users and items, with only the rows marked in the (R,) mask."""
        return replace(
            self, rows=self.rows.select(rows), times=self.times[rows], days=self.days[rows]
        )

    def past_lengths(self) -> Tensor:
        """(R,) how many of the user's rows have an earlier timestamp: all a prediction sees."""
        positions = self.rows.positions
        first_of_its_time = (positions == 0) | (self.times != self.times.roll(1))
        index = torch.arange(len(positions))
        return positions[(index * first_of_its_time).cummax(0).values]

    def sessions(self) -> pd.DataFrame:
        """One row for each user and day: `user`, `day`, `rows`, and the `gap` in days to the next.

        A user's last session has no gap.
        """
        rows = pd.DataFrame({"user": self.rows.users.numpy(), "day": self.days.numpy()})
        sessions = rows.groupby(["user", "day"]).size().rename("rows").reset_index()
        return sessions.assign(gap=sessions.groupby("user")["day"].shift(-1) - sessions["day"])

    def date_range(self) -> tuple[str, str]:
        first, last = (str(np.datetime64(int(day), "D")) for day in self.days.aminmax())
        return first, last
