"""Rows of experience."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Columns = dict[str, Tensor]
"""The fields of a `Batch`, flat, as they are stored and sent."""

EXTRA = "extra/"


@dataclass(frozen=True)
class Batch:
    """R user-steps. The fields that `Step` also has mean the same."""

    observation: Tensor
    action: Tensor
    slate: Tensor
    feedback: Tensor
    reward: Tensor
    immediate_reward: Tensor
    discount: Tensor
    """(R,) the weight of the next state's value: zero after a termination, not a truncation."""
    next_observation: Tensor
    terminated: Tensor
    truncated: Tensor
    session_end: Tensor
    return_day: Tensor
    first: Tensor
    """(R,) false where the row is the same user's next request after the row above it."""
    extras: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.reward)

    def sums_ahead(self, values: Tensor, factors: Tensor | float) -> Tensor:
        """(R,) each row's value, plus its factor times this sum for the same user's next row.

        With `reward` and `discount`, these are the returns to the end of what the batch holds.
        """
        factors = factors * ~self.first.roll(-1)
        reach = 1
        while factors.any():  # Each pass doubles how far ahead a row's sum reaches.
            values = values + factors * values.roll(-reach)
            factors, reach = factors * factors.roll(-reach), 2 * reach
        return values

    def advantages(self, values: Tensor, next_values: Tensor, gae_lambda: float) -> Tensor:
        """(R,) generalised advantage estimates (Schulman et al., 2016)."""
        errors = self.reward + self.discount * next_values - values
        return self.sums_ahead(errors, gae_lambda * self.discount)

    @classmethod
    def of(cls, columns: Mapping[str, Tensor]) -> Self:
        fields = {name: rows for name, rows in columns.items() if not name.startswith(EXTRA)}
        extras = {name.removeprefix(EXTRA): columns[name] for name in columns if name not in fields}
        fields["feedback"] = fields["feedback"].float()
        return cls(**fields, extras=extras)


def take(columns: Mapping[str, Tensor], rows: Tensor) -> Columns:
    return {name: column.index_select(0, rows) for name, column in columns.items()}


def concatenate(parts: Sequence[Mapping[str, Tensor]]) -> Columns:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def split(columns: Mapping[str, Tensor], cuts: int | list[int]) -> list[Columns]:
    """Into that many equal parts, or at those rows."""
    pieces = zip(*(column.tensor_split(cuts) for column in columns.values()), strict=True)
    return [dict(zip(columns, piece, strict=True)) for piece in pieces]
